"""Episodes of an agent with a calculator, as hooks are given them."""

SYSTEM = {"role": "system", "content": "You are careful with numbers. " * 40}
QUESTION = {"role": "user", "content": "What is 17 * 23?"}
TOOLS = [{"type": "function", "function": {"name": "multiply", "description": "The product of a and b."}}]


def episode(index, reward=1.0, advantage=0.0, answer="391", **changes):
    call = {"type": "function", "function": {"name": "multiply", "arguments": {"a": 17, "b": 23}}}
    turns = [
        {"role": "assistant", "content": "", "reasoning_content": "I need the tool.", "tool_calls": [call]},
        {"role": "tool", "name": "multiply", "content": "391.0"},
        {"role": "assistant", "content": answer},
    ]
    return {
        "row": 7,
        "index": index,
        "source": "sums.jsonl",
        "columns": {"gold": 391},
        "messages": [SYSTEM, QUESTION, *turns],
        "prompt_messages": 2,
        "tools": TOOLS,
        "rewards": {"is_correct": reward},
        "reward": reward,
        "advantage": advantage,
        "extra": {},
        "truncated": False,
        "ending": "stop",
        "failures": 0,
        "sequences": [{"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}],
        "sampler_logps": [-0.5, -0.25],
    } | changes
