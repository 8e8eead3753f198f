"""The reward of the GRPO comparison."""


def arbitrary(completion_ids: list[list[int]], **columns: object) -> list[float]:
    """It costs nothing, and differs within every group, so that zerotune can skip none."""
    return [sum(ids) % 1009 / 1009 for ids in completion_ids]
