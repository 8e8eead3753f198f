"""Which tokens of a row a rank computes, if a group of ranks divides some of the row among them.

The divided tokens come first. Each rank computes a consecutive piece of them, and then any tokens that only its own row
has. Slots still count the whole row.

    a common prefix    rank 0   P . . . a a b        a long row    rank 0   A B C D . . . .
                       rank 1   . P P P c                          rank 1   . . . . E F G H

For a common prefix, every rank gathers what mixes tokens, such as keys and values. A long row would not fit that way,
so there the ranks exchange heads for tokens.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from zerotune.distributed import head_exchange
from zerotune.distributed.sums import joined_over_ranks
from zerotune.packing.slots import Slots
from zerotune.packing.tree import Branch

FEWEST_TOKENS = 2
"""No rank computes fewer tokens than this, because compiled kernels are specialized for a length of one."""
ALL_HEADS = slice(None)
Mixer = Callable[[Sequence[Tensor], slice], Tensor]
"""It mixes the tokens of [tokens, heads, ...] tensors within each head. The slice says which of all heads they have."""


class RowShard(NamedTuple):
    """One rank's piece of the divided tokens. A piece of a common prefix may be empty."""

    boundaries: tuple[int, ...]
    """The slot at which each rank's piece begins, and then the number of divided tokens."""
    rank: int
    """This rank's place in its group."""
    is_whole_row: bool = False
    """Whether the group has one row, all of which is divided."""

    @classmethod
    def of_whole_row(cls, tokens: int, ranks: int, rank: int) -> "RowShard":
        """Attention is divided by heads and all else costs the same for each token, so the pieces are equal."""
        return cls(tuple(tokens * index // ranks for index in range(ranks + 1)), rank, is_whole_row=True)

    @property
    def ranks(self) -> int:
        return len(self.boundaries) - 1

    @property
    def start(self) -> int:
        return self.boundaries[self.rank]

    @property
    def end(self) -> int:
        return self.boundaries[self.rank + 1]

    @property
    def divided(self) -> int:
        """The number of tokens in all pieces."""
        return self.boundaries[-1]

    @property
    def skipped(self) -> int:
        """The number of tokens that other ranks compute."""
        return self.divided - (self.end - self.start)

    def own(self, row: Tensor) -> Tensor:
        """The entries of a whole row that this rank computes."""
        return torch.cat([row[self.start : self.end], row[self.divided :]])

    def whole(self, computed: Tensor) -> Tensor:
        """The inverse of `own`. It is a collective, in both passes."""
        length = self.end - self.start
        piece, undivided = computed.split([length, len(computed) - length])
        return torch.cat([joined_over_ranks(piece, self.start, self.divided, self.ranks), undivided])

    def places(self, slots: Slots) -> Slots:
        """Where these slots of the whole row lie among those that this rank computes."""
        return slots - np.where(slots < self.divided, self.start, self.skipped)

    def trees(self, branches: Sequence[Branch]) -> list[list[Branch]]:
        """What this rank computes of a row's branches: its piece, and what is not divided. Neither list is empty."""
        trees = []
        for start, end in [(self.start, self.end), (self.divided, branches[-1].start + branches[-1].tokens)]:
            tree = []
            for branch in branches:
                # A branch's slots are consecutive, so they differ from its positions by a constant.
                offset = branch.depth - branch.start
                first = max(branch.depth, start + offset)
                stop = min(len(branch.path), end + offset)
                if first < stop:
                    tree.append(Branch(branch.path.prefix(stop), first))
            if tree:
                trees.append(tree)
        return trees

    def side_by_side(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """`whole` for several tensors, in one collective."""
        flat = [tensor.flatten(1) for tensor in tensors]
        widths = [tensor.shape[1] for tensor in flat]
        parts = self.whole(torch.cat(flat, 1)).split(widths, 1)
        rows = []
        for part, like in zip(parts, tensors, strict=True):
            # Concatenating has promoted the tensors to one dtype.
            rows.append(part.unflatten(1, like.shape[1:]).to(like.dtype))
        return rows

    def mixed(self, mixer: Mixer, tensors: Sequence[Tensor]) -> Tensor:
        """This rank's tokens of what the mixer gives on the whole row. It is a collective, in both passes."""
        if not self.is_whole_row:
            return self.own(mixer(self.side_by_side(tensors), ALL_HEADS))
        tokens = [end - start for start, end in itertools.pairwise(self.boundaries)]
        return head_exchange.by_heads(mixer, tensors, tokens, self.rank)


class RankShare(NamedTuple):
    """What one rank computes in one micro-batch."""

    members: list[int]
    tokens: int
    flops: float
    shard: RowShard | None = None
