"""The rewards that `trl grpo` knows by name, so that its recipes run without TRL."""

from collections.abc import Callable, Sequence

from zerotune.formats import Json

_OPENING = "<think>"
_CLOSING = "</think>"
# `trl grpo` fixes these two.
_LONGEST = 1280
_SOFT_RANGE = 256


def _answer(completion: str | list[Json]) -> str:
    return completion if isinstance(completion, str) else str(completion[0]["content"])


def _is_equivalent(solution: object, answer: str) -> float | None:
    """None if the solution itself cannot be read."""
    from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

    expected = parse(str(solution))
    if not expected:
        return None
    # Only an answer that is marked as such counts, and one in \\boxed comes first.
    marked = LatexExtractionConfig(
        normalization_config=LatexNormalizationConfig(units=True),
        boxed_match_priority=0,
        try_extract_without_anchor=False,
    )
    return float(verify(expected, parse(answer, [marked], extraction_mode="first_match")))


def accuracy_reward(completions: Sequence[str | list[Json]], solution: Sequence[object]) -> list[float | None]:
    """1 for an answer that equals the column `solution` mathematically, and otherwise 0."""
    return list(map(_is_equivalent, solution, map(_answer, completions)))


def reasoning_accuracy_reward(completion_texts: Sequence[str], solution: Sequence[object]) -> list[float | None]:
    """The same for what follows the reasoning. A completion that never ends its reasoning gets 0."""
    rewards = []
    for text, expected in zip(completion_texts, solution, strict=True):
        _, closing, answer = text.rpartition(_CLOSING)
        rewards.append(_is_equivalent(expected, answer) if closing else 0.0)
    return rewards


def think_format_reward(completion_texts: Sequence[str]) -> list[float]:
    """1 for a completion that begins with its only reasoning block and closes it, and otherwise 0."""
    return [
        float(text.startswith(_OPENING) and text.count(_OPENING) == 1 and _CLOSING in text) for text in completion_texts
    ]


def get_soft_overlong_punishment(completion_ids: Sequence[Sequence[int]]) -> list[float]:
    """DAPO's length penalty (Yu et al. 2025). It falls from 0 to -1 over the last 256 of 1,280 tokens."""
    rooms = [(_LONGEST - len(ids)) / _SOFT_RANGE for ids in completion_ids]
    return [min(1.0, max(0.0, room)) - 1 for room in rooms]


NEEDING_MATH_VERIFY = (accuracy_reward, reasoning_accuracy_reward)
BUILT_IN: dict[str, Callable[..., object]] = {
    function.__name__: function
    for function in (*NEEDING_MATH_VERIFY, think_format_reward, get_soft_overlong_punishment)
}
