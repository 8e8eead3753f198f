"""Split a step into padded micro-batches, each of which is as wide as its own longest sequence."""

import bisect
import itertools
import math
from collections.abc import Sequence

from zerotune.data.example import Example


def padded_tokens(examples: Sequence[Example]) -> int:
    """The tokens that these examples take as one rectangle."""
    rows = sum(len(example.sequences) for example in examples)
    width = max((example.longest for example in examples), default=0)
    return rows * width


def padded_rounds(examples: Sequence[Example], ranks: int, budget: int, cap: int | None) -> list[list[list[int]]]:
    """The examples of each micro-batch, as `result[round][rank]`. The limits are those of `balance`.

    Examples of similar length go together: in the fewest rounds, and then as evenly as those allow.
    """
    order = sorted(range(len(examples)), key=lambda index: -examples[index].longest)
    rows_before = [0, *itertools.accumulate(len(examples[index].sequences) for index in order)]
    most_examples = cap or len(order)

    def cuts(most_tokens: int) -> list[int]:
        """The boundaries of the micro-batches, from 0 to `len(order)`, if each is as large as the limits allow."""
        boundaries = [0]
        while boundaries[-1] < len(order):
            start = boundaries[-1]
            width = examples[order[start]].longest  # The order is longest first, so no later example is wider.
            end_by_tokens = bisect.bisect_right(rows_before, rows_before[start] + most_tokens // width) - 1
            end = min(end_by_tokens, start + most_examples)
            boundaries.append(max(start + 1, end))  # An example over the budget runs alone.
        return boundaries

    bin_count = math.ceil((len(cuts(budget)) - 1) / ranks) * ranks

    def fits(most_tokens: int) -> bool:
        return len(cuts(most_tokens)) - 1 <= bin_count

    # The smallest budget that needs no further round makes the micro-batches even. False sorts before True.
    smallest_budget = bisect.bisect_left(range(budget), True, key=fits)
    bins = [order[start:end] for start, end in itertools.pairwise(cuts(smallest_budget))]
    while len(bins) < bin_count:
        bins.append([])
    return [bins[start : start + ranks] for start in range(0, bin_count, ranks)]
