"""Split one step's examples into few, full micro-batches of similar cost, in near-linear time.

Under ZeRO-3 every micro-batch gathers the whole model, and every rank waits for the slowest. A round is one micro-batch
on every rank. Two greedy heuristics propose rounds, and the proposal that would finish sooner is taken:

- Cutting the depth-first order into runs keeps examples with a common prefix together.
- Dealing the examples out, longest first, fills the micro-batches better when they share little.
"""

import bisect
import heapq
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from zerotune.packing.work import Bin, ExampleWork

_ROUND_OVERHEAD_TOKENS = 128
"""What a further round is assumed to cost by itself, for gathering the weights and reducing the gradients."""
_TRADES_PER_ROUND, _CANDIDATES_PER_TRADE, _BISECTIONS = 16, 16, 12

Rounds = list[list[Bin]]


@dataclass(frozen=True)
class _Packer:
    work: Sequence[ExampleWork]
    ranks: int
    budget: int
    cap: int

    def _bin(self, members: Iterable[int] = ()) -> Bin:
        bin = Bin(self.work)
        for index in members:
            bin.add(index)
        return bin

    def _is_allowed(self, members: int, tokens: int) -> bool:
        return members <= 1 or (members <= self.cap and tokens <= self.budget)

    def in_runs(self) -> list[Bin]:
        """Cut the depth-first order into runs: the fewest rounds of them, and then the most even in cost."""
        order = sorted(range(len(self.work)), key=lambda index: self.work[index].order)
        alone = [self.work[index].beyond() for index in order]
        added = (self.work[index].beyond(self.work[before].shared) for before, index in itertools.pairwise(order))
        token_sums, flop_sums = (list(itertools.accumulate(column)) for column in zip(alone[0], *added, strict=True))

        def cuts(most_flops: float) -> list[int]:
            starts = [0]
            while (start := starts[-1]) < len(order):
                by_tokens = bisect.bisect_right(token_sums, token_sums[start] + self.budget - alone[start][0])
                by_flops = bisect.bisect_right(flop_sums, flop_sums[start] + most_flops - alone[start][1])
                starts.append(max(start + 1, min(by_tokens, by_flops, start + self.cap)))
            return starts

        best = cuts(math.inf)
        count = math.ceil((len(best) - 1) / self.ranks) * self.ranks
        low, high = 0.0, max(alone[a][1] + flop_sums[b - 1] - flop_sums[a] for a, b in itertools.pairwise(best))
        for _ in range(_BISECTIONS):
            if len(starts := cuts(middle := (low + high) / 2)) - 1 <= count:
                best, high = starts, middle
            else:
                low = middle
        bins = [self._bin(order[start:end]) for start, end in itertools.pairwise(best)]
        return bins + [self._bin() for _ in range(count - len(bins))]

    def _deal(self, order: list[int], count: int) -> list[Bin] | None:
        """Put each example into the emptiest of `count` bins. Returns None if one does not fit there."""
        bins = [self._bin() for _ in range(count)]
        emptiest = [(0, number) for number in range(count)]
        for index in order:
            if not emptiest:
                return None
            bin = bins[number := heapq.heappop(emptiest)[1]]
            bin.add(index)
            if not self._is_allowed(len(bin.members), bin.tokens):
                return None
            if len(bin.members) < self.cap:
                heapq.heappush(emptiest, (bin.tokens, number))
        return bins

    def longest_first(self, most_rounds: int) -> list[Bin] | None:
        """Deal the examples out to the fewest rounds that hold them. Returns None if `most_rounds` do not."""
        order = sorted(range(len(self.work)), key=lambda index: -self.work[index].beyond()[0])
        tokens = sum(min(work.tokens, self.budget) for work in self.work)
        low, high, best = max(1, math.ceil(tokens / self.budget / self.ranks)), most_rounds, None
        while low <= high:
            rounds = (low + high) // 2
            if bins := self._deal(order, rounds * self.ranks):
                best, high = bins, rounds - 1
            else:
                low = rounds + 1
        return best

    def _best_trade(self, heavy: Bin, light: Bin) -> tuple[int, int | None] | None:
        """The move or swap that promises to lower the costlier bin most, as the example given and the one taken."""

        def candidates(source: Bin, target: Bin) -> list[tuple[int, tuple[int, float], tuple[int, float]]]:
            spread = source.members[:: math.ceil(len(source.members) / _CANDIDATES_PER_TRADE) or 1]
            return [(index, source.to_remove(index), target.to_add(index)) for index in spread]

        best, lowest = None, heavy.flops
        for (given, saved, added), (taken, freed, returned) in itertools.product(
            candidates(heavy, light), [(None, (0, 0), (0, 0)), *candidates(light, heavy)]
        ):
            cost = max(heavy.flops - saved[1] + returned[1], light.flops + added[1] - freed[1])
            if (
                cost < lowest
                and self._is_allowed(len(light.members) + (taken is None), light.tokens + added[0] - freed[0])
                and self._is_allowed(len(heavy.members) - (taken is None), heavy.tokens + returned[0] - saved[0])
            ):
                best, lowest = (given, taken), cost
        return best

    def _even_out(self, heavy: Bin, light: Bin) -> bool:
        """Make the best trade between two bins, and return whether there was one."""
        before = heavy.flops
        if before - light.flops < 0.01 * before or not (trade := self._best_trade(heavy, light)):
            return False
        given, taken = trade
        moves = [(given, heavy, light)] if taken is None else [(given, heavy, light), (taken, light, heavy)]
        for index, source, target in moves:
            source.remove(index)
            target.add(index)
        # The two examples of a swap may share a prefix with each other, in which case the promise was too good.
        if all(bin.flops < before and self._is_allowed(len(bin.members), bin.tokens) for bin in (heavy, light)):
            return True
        for index, source, target in moves:
            target.remove(index)
            source.add(index)
        return False

    def as_rounds(self, bins: list[Bin]) -> Rounds:
        """Bins of similar cost run in the same round, and are then evened out by trading examples."""
        bins = sorted(bins, key=lambda bin: -bin.flops)
        rounds = [bins[start : start + self.ranks] for start in range(0, len(bins), self.ranks)]
        for together in rounds:
            for _ in range(_TRADES_PER_ROUND):
                together.sort(key=lambda bin: -bin.flops)
                if not self._even_out(together[0], together[-1]):
                    break
        return rounds


def balance(work: Sequence[ExampleWork], ranks: int, budget: int, cap: int | None = None) -> Rounds:
    """The micro-batches, as `result[round][rank]`. Some may be empty.

    Each computes at most `budget` tokens and has at most `cap` examples. An example over the budget runs alone.
    """
    packer = _Packer(work, ranks, budget, cap or len(work))
    runs = packer.in_runs()
    overhead = _ROUND_OVERHEAD_TOKENS * sum(bin.flops for bin in runs) / sum(bin.tokens for bin in runs)
    proposals = [packer.as_rounds(bins) for bins in (packer.longest_first(len(runs) // ranks), runs) if bins]
    return min(proposals, key=lambda rounds: sum(overhead + max(bin.flops for bin in bins) for bins in rounds))
