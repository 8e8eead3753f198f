"""The reward of gsm8k_grpo.yaml."""

import re


def _last_number(text: str) -> float | None:
    numbers = re.findall(r"-?\d+(?:\.\d+)?", text.replace(",", ""))
    return float(numbers[-1]) if numbers else None


def is_correct(completions: list[str], answer: list[str], **columns: object) -> list[float]:
    """1 if the completion's last number is that of the data set's solution, and otherwise 0."""
    return [float(_last_number(ours) == _last_number(right)) for ours, right in zip(completions, answer, strict=True)]
