"""A tool, a reward and the data with which a small model learns to use a calculator. Run it to print the rows."""

import json
import random
import re

# SmolLM2 has never been taught to call tools, so the prompt shows one call.
WORKED_EXAMPLE = [
    {"role": "user", "content": "What is 12 times 34?"},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "function": {"name": "multiply", "arguments": {"a": 12, "b": 34}}}],
    },
    {"role": "tool", "name": "multiply", "content": "408"},
    {"role": "assistant", "content": "It is 408."},
]


def multiply(a: int, b: int) -> int:
    """Multiply two numbers.

    Args:
        a: The first number.
        b: The second number.
    """
    return int(a) * int(b)


def is_right(completions: list[list[dict]], product: list[int]) -> list[float]:
    """1 if the last number in the model's last message is the product, and otherwise 0."""
    rewards = []
    for messages, expected in zip(completions, product, strict=True):
        numbers = re.findall(r"\d+", messages[-1]["content"].replace(",", ""))
        rewards.append(float(numbers[-1:] == [str(expected)]))
    return rewards


if __name__ == "__main__":
    generator = random.Random(0)
    for _ in range(200):
        a = generator.randint(100, 999)
        b = generator.randint(11, 99)
        question = {"role": "user", "content": f"What is {a} times {b}?"}
        print(json.dumps({"prompt": [*WORKED_EXAMPLE, question], "product": a * b}))
