"""Split one step's examples into few, full micro-batches of similar cost, by a greedy heuristic.

Under ZeRO-3 every micro-batch gathers the whole model, and every rank waits for the slowest.
"""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

_BALANCING_MOVES = 16


@dataclass
class _Bin:
    members: list[int] = field(default_factory=list)
    tokens: int = 0
    cost: float = 0.0


@dataclass(frozen=True)
class _Packer:
    tokens: Sequence[int]
    costs: Sequence[float]
    budget: int
    cap: int

    def has_room(self, bin: _Bin, new: int, leaving: int | None = None) -> bool:
        count = len(bin.members) - (leaving is not None)
        tokens = bin.tokens - (0 if leaving is None else self.tokens[leaving])
        return count == 0 or (count < self.cap and tokens + self.tokens[new] <= self.budget)

    def move(self, index: int, source: _Bin | None, target: _Bin) -> None:
        if source:
            source.members.remove(index)
            source.tokens, source.cost = source.tokens - self.tokens[index], source.cost - self.costs[index]
        target.members.append(index)
        target.tokens, target.cost = target.tokens + self.tokens[index], target.cost + self.costs[index]

    def assign(self, count: int) -> list[_Bin] | None:
        """Put the examples into `count` bins, longest first, each into the lightest with room.

        None if one does not fit.
        """
        bins = [_Bin() for _ in range(count)]
        lightest = [(0.0, number) for number in range(count)]
        for index in sorted(range(len(self.tokens)), key=lambda index: -self.tokens[index]):
            tried = []
            while lightest and not self.has_room(bins[lightest[0][1]], index):
                tried.append(heapq.heappop(lightest))
            if not lightest:
                return None
            number = lightest[0][1]
            self.move(index, None, bins[number])
            heapq.heapreplace(lightest, (bins[number].cost, number))
            for entry in tried:
                heapq.heappush(lightest, entry)
        return bins

    def even_out(self, heavy: _Bin, light: _Bin) -> bool:
        """Make the one move or swap that brings two bins closest, if any does."""
        gap = heavy.cost - light.cost
        trades = [
            (abs(gap - 2 * (self.costs[given] - (0 if taken is None else self.costs[taken]))), given, taken)
            for given in heavy.members[-32:]
            for taken in (None, *light.members[-32:])
            if self.has_room(light, given, taken) and (taken is None or self.has_room(heavy, taken, given))
        ]
        left, given, taken = min(trades, key=lambda trade: trade[0], default=(gap, 0, None))
        if left >= 0.99 * gap:
            return False
        self.move(given, heavy, light)
        if taken is not None:
            self.move(taken, light, heavy)
        return True


def pack(
    tokens: Sequence[int], costs: Sequence[float], ranks: int, budget: int, cap: int | None = None
) -> list[list[list[int]]]:
    """The indices of the examples in each micro-batch, as `result[round][rank]`. A rank's list may be empty.

    A micro-batch has at most `budget` tokens and `cap` examples. An example that is over the budget runs alone.
    """
    packer = _Packer(tokens, costs, budget, cap or len(tokens))
    least = max(
        sum(min(count, budget) for count in tokens) / budget,
        len(tokens) / packer.cap,
        sum(2 * count > budget for count in tokens),
    )
    rounds = math.ceil(least / ranks)
    while (bins := packer.assign(rounds * ranks)) is None:
        rounds += 1
    bins.sort(key=lambda bin: -bin.cost)  # Bins of similar cost run in the same round.
    plan = []
    for start in range(0, len(bins), ranks):
        together = bins[start : start + ranks]
        for _ in range(_BALANCING_MOVES if ranks > 1 else 0):
            together.sort(key=lambda bin: -bin.cost)
            if not packer.even_out(together[0], together[-1]):
                break
        plan.append([sorted(bin.members) for bin in together])
    return plan
