"""Split one step's examples into few, full micro-batches of similar cost, in near-linear time.

Under ZeRO-3 every micro-batch gathers the whole model, and every rank waits for the slowest. A round is one micro-batch
on every rank. Two greedy heuristics propose rounds, and the proposal that would finish sooner is taken:

- Cutting the depth-first order into runs keeps examples with a common prefix together.
- Assigning the examples one by one, longest first, fills the micro-batches better when they share little.
"""

import bisect
import heapq
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from zerotune.packing.work import Bin, ExampleWork

_ROUND_OVERHEAD_TOKENS = 128
"""What a further round is assumed to cost by itself, for gathering the weights and reducing the gradients."""
_TRADES_PER_ROUND = 16
_CANDIDATES_PER_TRADE = 16
_BISECTIONS = 12
_TOLERATED_IMBALANCE = 0.01
"""Two bins whose FLOPs differ by less than this fraction are not evened out."""

Rounds = list[list[Bin]]


class _Candidate(NamedTuple):
    """An example that could move to another bin, with what its own bin would save and what the other would gain."""

    example: int
    saved_tokens: int
    saved_flops: float
    added_tokens: int
    added_flops: float


_NO_EXAMPLE = _Candidate(-1, 0, 0, 0, 0)


def _candidates(source: Bin, target: Bin) -> list[_Candidate]:
    """An evenly spaced sample of the source's examples, so that a trade need not try every pair."""
    stride = math.ceil(len(source.members) / _CANDIDATES_PER_TRADE) or 1
    return [_Candidate(index, *source.to_remove(index), *target.to_add(index)) for index in source.members[::stride]]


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

    def _running_totals(self, order: list[int]) -> tuple[list[int], list[float]]:
        """The cumulative tokens and FLOPs in this order, where each example shares what it can with the one before."""
        tokens, flops = self.work[order[0]].beyond()
        token_sums = [tokens]
        flop_sums = [flops]
        for previous, index in itertools.pairwise(order):
            tokens, flops = self.work[index].beyond(self.work[previous].shared)
            token_sums.append(token_sums[-1] + tokens)
            flop_sums.append(flop_sums[-1] + flops)
        return token_sums, flop_sums

    def in_runs(self) -> list[Bin]:
        """Cut the depth-first order into runs: the fewest rounds of them, and then the most even in cost."""
        order = sorted(range(len(self.work)), key=lambda index: self.work[index].order)
        # A run costs what its first example costs alone, plus the growth of the running totals over the others.
        alone = [self.work[index].beyond() for index in order]
        token_sums, flop_sums = self._running_totals(order)

        def cuts(most_flops: float) -> list[int]:
            """The boundaries of the runs, from 0 to `len(order)`, if each run is as long as the limits allow."""
            boundaries = [0]
            while boundaries[-1] < len(order):
                start = boundaries[-1]
                first_tokens, first_flops = alone[start]
                end_by_tokens = bisect.bisect_right(token_sums, token_sums[start] + self.budget - first_tokens)
                end_by_flops = bisect.bisect_right(flop_sums, flop_sums[start] + most_flops - first_flops)
                end = min(end_by_tokens, end_by_flops, start + self.cap)
                boundaries.append(max(start + 1, end))  # An example over a limit runs alone.
            return boundaries

        def run_flops(start: int, end: int) -> float:
            _, first_flops = alone[start]
            return first_flops + flop_sums[end - 1] - flop_sums[start]

        best = cuts(math.inf)
        bin_count = math.ceil((len(best) - 1) / self.ranks) * self.ranks
        # Bisect for the lowest limit on a run's FLOPs that needs no further round.
        low = 0.0
        high = max(run_flops(start, end) for start, end in itertools.pairwise(best))
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            boundaries = cuts(middle)
            if len(boundaries) - 1 <= bin_count:
                best = boundaries
                high = middle
            else:
                low = middle
        bins = [self._bin(order[start:end]) for start, end in itertools.pairwise(best)]
        while len(bins) < bin_count:
            bins.append(self._bin())
        return bins

    def _assign(self, order: list[int], count: int) -> list[Bin] | None:
        """Put each example into the emptiest of `count` bins. Returns None if one does not fit there."""
        bins = [self._bin() for _ in range(count)]
        # This is a heap of (tokens, bin number), for the bins that are still under the cap.
        emptiest = [(0, number) for number in range(count)]
        for index in order:
            if not emptiest:
                return None
            _, number = heapq.heappop(emptiest)
            bin = bins[number]
            bin.add(index)
            if not self._is_allowed(len(bin.members), bin.tokens):
                return None
            if len(bin.members) < self.cap:
                heapq.heappush(emptiest, (bin.tokens, number))
        return bins

    def longest_first(self, most_rounds: int) -> list[Bin] | None:
        """Assign the examples to the fewest rounds that hold them. Returns None if `most_rounds` do not."""
        order = sorted(range(len(self.work)), key=lambda index: -self.work[index].beyond()[0])
        # No packing avoids the tokens that an example shares with no other, which bounds the rounds from below.
        private_tokens = sum(min(work.tokens, self.budget) for work in self.work)
        low = max(1, math.ceil(private_tokens / self.budget / self.ranks))
        high = most_rounds
        best = None
        while low <= high:
            rounds = (low + high) // 2
            bins = self._assign(order, rounds * self.ranks)
            if bins:
                best = bins
                high = rounds - 1
            else:
                low = rounds + 1
        return best

    def _allows_trade(self, heavy: Bin, light: Bin, given: _Candidate, taken: _Candidate) -> bool:
        """Whether both bins promise to stay within the limits."""
        net_moved = 1 if taken is _NO_EXAMPLE else 0
        light_tokens = light.tokens + given.added_tokens - taken.saved_tokens
        if not self._is_allowed(len(light.members) + net_moved, light_tokens):
            return False
        heavy_tokens = heavy.tokens + taken.added_tokens - given.saved_tokens
        return self._is_allowed(len(heavy.members) - net_moved, heavy_tokens)

    def _best_trade(self, heavy: Bin, light: Bin) -> tuple[_Candidate, _Candidate] | None:
        """The move or swap that promises to lower the costlier bin most, as the example given and the one taken."""
        to_give = _candidates(heavy, light)
        to_take = [_NO_EXAMPLE, *_candidates(light, heavy)]  # Taking nothing back makes the trade a plain move.
        best = None
        lowest_cost = heavy.flops
        for given, taken in itertools.product(to_give, to_take):
            heavy_flops = heavy.flops - given.saved_flops + taken.added_flops
            light_flops = light.flops + given.added_flops - taken.saved_flops
            cost = max(heavy_flops, light_flops)
            if cost < lowest_cost and self._allows_trade(heavy, light, given, taken):
                best = (given, taken)
                lowest_cost = cost
        return best

    def _even_out(self, heavy: Bin, light: Bin) -> bool:
        """Make the best trade between two bins, and return whether there was one."""
        before = heavy.flops
        if before - light.flops < _TOLERATED_IMBALANCE * before:
            return False
        trade = self._best_trade(heavy, light)
        if trade is None:
            return False
        given, taken = trade
        moves = [(given.example, heavy, light)]
        if taken is not _NO_EXAMPLE:
            moves.append((taken.example, light, heavy))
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
        for round_bins in rounds:
            for _ in range(_TRADES_PER_ROUND):
                round_bins.sort(key=lambda bin: -bin.flops)
                if not self._even_out(round_bins[0], round_bins[-1]):
                    break
        return rounds


def balance(work: Sequence[ExampleWork], ranks: int, budget: int, cap: int | None = None) -> Rounds:
    """The micro-batches, as `result[round][rank]`. Some may be empty.

    Each computes at most `budget` tokens and has at most `cap` examples. An example over the budget runs alone.
    """
    packer = _Packer(work, ranks, budget, cap or len(work))
    runs = packer.in_runs()
    total_flops = sum(bin.flops for bin in runs)
    total_tokens = sum(bin.tokens for bin in runs)
    overhead_flops = _ROUND_OVERHEAD_TOKENS * total_flops / total_tokens

    def round_cost(bins: list[Bin]) -> float:
        # Every rank waits for the slowest.
        return overhead_flops + max(bin.flops for bin in bins)

    proposals = []
    if assigned := packer.longest_first(most_rounds=len(runs) // ranks):
        proposals.append(packer.as_rounds(assigned))
    proposals.append(packer.as_rounds(runs))
    return min(proposals, key=lambda rounds: sum(map(round_cost, rounds)))
