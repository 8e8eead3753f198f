"""The reward function of the GRPO demo."""


def is_exact(completions: list[list[dict[str, str]]], answer: list[str], **columns: object) -> list[float]:
    """1 if the whole reply is the right number, and otherwise 0."""
    return [float(reply[0]["content"].strip() == sum) for reply, sum in zip(completions, answer, strict=True)]
