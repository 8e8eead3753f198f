"""Divide the prefix that all sequences of a step have in common among the ranks, so that it is computed only once.

Each rank computes one piece of it in front of its own tokens. Slots still count the whole row, and the ranks
exchange whatever is needed of the other pieces: each layer's keys and values, and the last hidden states.

    whole row   P P P P a a b        rank 0 computes   P . . . a a b
                P P P P c            rank 1 computes   . P P P c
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

_SHORTEST_COMMON_PREFIX = 64
"""Dividing a prefix costs an exchange in every layer, which fewer tokens than this do not repay."""
_LEAST_SAVING = 0.05
"""For the same reason, dividing it must save this fraction of the slowest rank's FLOPs."""
_OWN_TOKENS = 2
"""No row is shorter than this, because compiled kernels are specialized for a length of one."""


class PrefixPiece(NamedTuple):
    """One rank's part of the common prefix: the positions from `start` up to `end`. It may be empty."""

    start: int
    end: int
    common_prefix: int
    """The length of the whole prefix."""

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
        after_prefix = [Branch(path, self.common_prefix), *branches[1:]]
        if self.start < self.end:
            piece = Branch(path[: self.end], self.start)
            return [[piece], after_prefix]
        return [after_prefix]

    def whole(self, computed: Tensor) -> Tensor:
        """[computed tokens, ...] -> [the whole row's tokens, ...]. It is a collective, in both passes."""
        length = self.end - self.start
        piece, after_prefix = computed.split([length, len(computed) - length])
        zeros_before = piece.new_zeros(self.start, *piece.shape[1:])
        zeros_after = piece.new_zeros(self.common_prefix - self.end, *piece.shape[1:])
        # Each rank has zeros where the others have their pieces, so the sum all-gathers pieces of any lengths.
        prefix = summed_over_ranks(torch.cat([zeros_before, piece, zeros_after]))  # [common_prefix, ...]
        return torch.cat([prefix, after_prefix])


class RankShare(NamedTuple):
    """What one rank computes in one micro-batch."""

    members: list[int]
    tokens: int
    flops: float
    piece: PrefixPiece | None = None


def common_prefix_length(examples: Sequence[Example]) -> int:
    """The length of the examples' common prefix, or 0 if it is too short to divide."""
    prefix = examples[0].sequences[0].input_ids
    for example in examples:
        for sequence in example.sequences:
            length = common_length(prefix, sequence.input_ids[:-_OWN_TOKENS])
            if length < _SHORTEST_COMMON_PREFIX:
                return 0
            prefix = prefix[:length]
    return len(prefix)


def dummy_example(examples: Sequence[Example], piece: PrefixPiece | None) -> Example:
    """The smallest example that an idle rank can run. It holds the common prefix if the rank has a piece of that."""
    ids = examples[0].sequences[0].input_ids
    prompt_length = piece.common_prefix + 1 if piece else 1
    return Example.of(ids[:prompt_length], ids[:1])


def _level(loads: Sequence[float], extra: float) -> float:
    """The level to which `extra` fills the lowest loads up, as water would."""
    # Spreading it over the lowest `count` loads never gives less than the true level, and the right count gives that.
    totals = itertools.accumulate(sorted(loads))
    return min((extra + total) / count for count, total in enumerate(totals, start=1))


def _piece_boundaries(loads: Sequence[float], level: float, common_prefix: int, counter: FlopCounter) -> list[int]:
    """Where to cut the prefix so that each rank's piece fills its load up to the level. The last rank gets the rest."""
    boundaries = [0]
    assigned_flops: float = 0
    for load in loads[:-1]:
        assigned_flops += max(0, level - load)
        # Later tokens attend to more keys and so cost more, which is why the position has to be searched for.
        position = bisect.bisect_left(range(common_prefix), assigned_flops, key=lambda end: counter.layer_flops(0, end))
        boundaries.append(position)
    return [*boundaries, common_prefix]


def shares_of(
    bins: Sequence[Bin], examples: Sequence[Example], common_prefix: int, counter: FlopCounter
) -> list[RankShare]:
    """Each rank's share of one round. To even the ranks out, those with less work get more of the common prefix."""
    undivided = [RankShare(sorted(bin.members), bin.tokens, bin.flops) for bin in bins]
    if not common_prefix:
        return undivided

    # The ranks meet in every layer, so it is the work in the layers that must be even, whatever their heads have to do.
    prefix_flops = counter.layer_flops(0, common_prefix)
    head_flops = []
    loads = []  # Each rank's FLOPs in the layers, without the prefix.
    for bin in bins:
        targets = sum(examples[index].targets for index in bin.members)
        head = counter.head_flops(targets)
        head_flops.append(head)
        loads.append(bin.flops - head - prefix_flops if bin.members else 0)
    level = _level(loads, prefix_flops)
    slowest_if_divided = max(level, *loads) + max(head_flops)
    slowest_if_undivided = max(bin.flops for bin in bins)
    if slowest_if_divided > (1 - _LEAST_SAVING) * slowest_if_undivided:
        return undivided

    boundaries = _piece_boundaries(loads, level, common_prefix, counter)
    shares = []
    for rank, share in enumerate(undivided):
        piece = PrefixPiece(boundaries[rank], boundaries[rank + 1], common_prefix)
        # A rank without examples has no tokens so far, but computes its piece too.
        tokens = max(share.tokens, common_prefix) - piece.skipped
        flops = loads[rank] + head_flops[rank] + counter.layer_flops(piece.start, piece.end)
        shares.append(RankShare(share.members, tokens, flops, piece))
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
            flops = sum(work[index].flops for index in members)
            return RankShare(sorted(members), tokens, flops)

        return [list(map(share, bins)) for bins in padded_rounds(examples, ranks, budget, cap)]

    common_prefix = 0
    if divides_common_prefix and layout == "tree":
        common_prefix = common_prefix_length(examples)
    rounds = balance(work_of(examples, layout, counter), ranks, budget, cap)
    return [shares_of(bins, examples, common_prefix, counter) for bins in rounds]
