"""Split a step into padded micro-batches, each of which is as wide as its own longest sequence."""

import bisect
import itertools
import math
from collections.abc import Sequence

from zerotune.data.example import Example


def padded_tokens(examples: Sequence[Example]) -> int:
    """The tokens that these examples take as one rectangle."""
    return sum(len(example.sequences) for example in examples) * max((one.longest for one in examples), default=0)


def padded_rounds(examples: Sequence[Example], ranks: int, budget: int, cap: int | None) -> list[list[list[int]]]:
    """The examples of each micro-batch, as `result[round][rank]`. The limits are those of `balance`.

    Examples of similar length go together: in the fewest rounds, and then as evenly as those allow.
    """
    order = sorted(range(len(examples)), key=lambda index: -examples[index].longest)
    rows = [0, *itertools.accumulate(len(examples[index].sequences) for index in order)]

    def cuts(most_tokens: int) -> list[int]:
        starts = [0]
        while (start := starts[-1]) < len(order):
            end = bisect.bisect_right(rows, rows[start] + most_tokens // examples[order[start]].longest) - 1
            starts.append(max(start + 1, min(end, start + (cap or len(order)))))
        return starts

    count = math.ceil((len(cuts(budget)) - 1) / ranks) * ranks
    least = bisect.bisect_left(range(budget), True, key=lambda tokens: len(cuts(tokens)) - 1 <= count)
    bins = [order[start:end] for start, end in itertools.pairwise(cuts(least))]
    bins += [[] for _ in range(count - len(bins))]
    return [bins[start : start + ranks] for start in range(0, count, ranks)]
