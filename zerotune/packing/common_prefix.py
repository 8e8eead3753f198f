"""Divide a step's common prefix, which all of its sequences have, among the ranks, so that it is computed once.

Each rank computes one piece of it in front of its own tokens. Slots still count the whole row, and the ranks
exchange whatever is needed of the other pieces: each layer's keys and values, and the last hidden states.

    whole row   T T T T a a b        rank 0 computes   T . . . a a b
                T T T T c            rank 1 computes   . T T T c
"""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from zerotune.data.example import Example
from zerotune.data.prefixes import common_length
from zerotune.distributed.sums import summed_over_ranks
from zerotune.packing.balance import balance
from zerotune.packing.padded import padded_rounds, padded_tokens
from zerotune.packing.tree import Branch, Layout, Slots
from zerotune.packing.work import Bin, FlopCounter, work_of

_SHORTEST_COMMON_PREFIX, _LEAST_SAVING = 64, 0.05
"""An exchange in every layer must be paid for: by this many tokens, and this fraction of the slowest rank's FLOPs."""
_OWN_TOKENS = 2
"""No row is shorter than this, because compiled kernels are specialized for a length of one."""


class PrefixPiece(NamedTuple):
    """The positions from `start` up to `end` of a common prefix of `common_prefix` tokens. It may be empty."""

    start: int
    end: int
    common_prefix: int

    @property
    def skipped(self) -> int:
        """The number of tokens that other ranks compute."""
        return self.common_prefix - (self.end - self.start)

    def of(self, row: np.ndarray) -> np.ndarray:
        """The entries of a whole row that this rank computes."""
        return np.concatenate([row[self.start : self.end], row[self.common_prefix :]])

    def places(self, slots: Slots) -> Slots:
        """Where these slots of the whole row lie among those that this rank computes."""
        return slots - np.where(slots < self.common_prefix, self.start, self.skipped)

    def trees(self, branches: Sequence[Branch]) -> list[list[Branch]]:
        """What this rank computes of a row's branches: its piece, unless that is empty, and all after the prefix."""
        path = branches[0].path
        below = [Branch(path, self.common_prefix), *branches[1:]]
        return [[Branch(path[: self.end], self.start)], below] if self.start < self.end else [below]

    def whole(self, computed: Tensor) -> Tensor:
        """[computed tokens, ...] -> [the whole row's tokens, ...]. It is a collective, in both passes."""
        own, below = computed.split([self.end - self.start, len(computed) - (self.end - self.start)])
        before, after = (own.new_zeros(count, *own.shape[1:]) for count in (self.start, self.common_prefix - self.end))
        return torch.cat([summed_over_ranks(torch.cat([before, own, after])), below])


class RankShare(NamedTuple):
    """What one rank computes in one micro-batch."""

    members: list[int]
    tokens: int
    flops: float
    piece: PrefixPiece | None = None


def common_prefix_length(examples: Sequence[Example]) -> int:
    """The length of the examples' common prefix, or 0 if it is too short to divide."""
    common_prefix = examples[0].sequences[0].input_ids
    for sequence in (sequence for example in examples for sequence in example.sequences):
        common_prefix = common_prefix[: common_length(common_prefix, sequence.input_ids[:-_OWN_TOKENS])]
        if len(common_prefix) < _SHORTEST_COMMON_PREFIX:
            return 0
    return len(common_prefix)


def dummy_example(examples: Sequence[Example], piece: PrefixPiece | None) -> Example:
    """The least that a rank without examples can run, which includes the common prefix if it has a piece to compute."""
    ids = examples[0].sequences[0].input_ids
    return Example.of(ids[: piece.common_prefix + 1 if piece else 1], ids[:1])


def _level(loads: Sequence[float], extra: float) -> float:
    """The level to which `extra` fills the lowest loads up."""
    return min((extra + total) / count for count, total in enumerate(itertools.accumulate(sorted(loads)), 1))


def shares_of(
    bins: Sequence[Bin], examples: Sequence[Example], common_prefix: int, counter: FlopCounter
) -> list[RankShare]:
    """Each rank's share of one round. Ranks with less work of their own get more of the prefix, which evens them out."""
    undivided = [RankShare(sorted(bin.members), bin.tokens, bin.flops) for bin in bins]
    if not common_prefix:
        return undivided
    # The ranks meet in every layer, so it is the work in the layers that must be even, whatever their heads have to do.
    heads = [counter.head_flops(sum(examples[index].targets for index in bin.members)) for bin in bins]
    common_prefix_flops = counter.layer_flops(0, common_prefix)
    loads = [
        bin.flops - head - common_prefix_flops if bin.members else 0 for bin, head in zip(bins, heads, strict=True)
    ]
    level = _level(loads, common_prefix_flops)
    if max(level, *loads) + max(heads) > (1 - _LEAST_SAVING) * max(bin.flops for bin in bins):
        return undivided
    cuts = [
        bisect.bisect_left(range(common_prefix), flops, key=lambda end: counter.layer_flops(0, end))
        for flops in itertools.accumulate(max(0, level - load) for load in loads[:-1])
    ]
    shares = []
    for share, load, head, span in zip(
        undivided, loads, heads, itertools.pairwise([0, *cuts, common_prefix]), strict=True
    ):
        piece, flops = PrefixPiece(*span, common_prefix), load + head + counter.layer_flops(*span)
        shares.append(RankShare(share.members, max(share.tokens, common_prefix) - piece.skipped, flops, piece))
    return shares


def split_step(
    examples: Sequence[Example],
    layout: Layout,
    counter: FlopCounter,
    ranks: int,
    budget: int,
    cap: int | None,
    divides_common_prefix: bool,
) -> list[list[RankShare]]:
    """What each rank computes in each micro-batch, as `result[round][rank]`. The limits are those of `balance`."""
    if layout == "padded":
        work = work_of(examples, "flat", counter)

        def share(members: list[int]) -> RankShare:
            tokens = padded_tokens([examples[index] for index in members])
            return RankShare(sorted(members), tokens, sum(work[index].flops for index in members))

        return [list(map(share, bins)) for bins in padded_rounds(examples, ranks, budget, cap)]
    common_prefix = common_prefix_length(examples) if divides_common_prefix and layout == "tree" else 0
    rounds = balance(work_of(examples, layout, counter), ranks, budget, cap)
    return [shares_of(bins, examples, common_prefix, counter) for bins in rounds]
