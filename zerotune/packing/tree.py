"""Lay sequences out in one row of tokens, so that each common prefix appears once.

Sorting the sequences puts them in the depth-first order of their prefix tree. Each then adds to the row only the tokens
that it does not have in common with the one before it:

    sequences   A B C D      row        A B C D E F G
                A B C E      branches   A B C D          at depth 0
                A B F G                         E        at depth 3
                                                  F G    at depth 2
"""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from zerotune.data.prefixes import Ids, depth_first
from zerotune.packing.slots import SlotPath

Layout = Literal["tree", "flat", "padded"]
"""One row with shared prefixes, one row with every sequence whole, or a rectangle with a row for each sequence."""


class Branch(NamedTuple):
    """Consecutive tokens of the row that continue one another."""

    path: SlotPath
    """The slots from the root of the tree to the end of the branch. The branch's own come last."""
    depth: int
    """The number of tokens before the branch, which belong to earlier branches."""

    @property
    def start(self) -> int:
        return self.path.slot(self.depth)

    @property
    def tokens(self) -> int:
        return len(self.path) - self.depth


class RowLayout(NamedTuple):
    """Where the tokens of some sequences lie in a micro-batch."""

    slots: list[SlotPath]
    """For each sequence, the slot of each of its tokens."""
    depths: list[int]
    """For each sequence, the number of its tokens that an earlier one has placed."""
    branches: list[Branch]
    size: int
    """The number of slots, including any padding."""


def _placement_order(sequences: Sequence[Ids], layout: Layout) -> Iterator[tuple[int, int]]:
    """Each sequence's index, with the number of tokens that it shares with the one before."""
    if layout == "tree":
        return depth_first(sequences)
    return ((index, 0) for index in range(len(sequences)))


def place(sequences: Sequence[Ids], layout: Layout) -> RowLayout:
    """Give every token of the sequences a slot."""
    width = max(map(len, sequences))
    size = 0
    path = SlotPath()  # The slots of the sequence that was placed last.
    slots = [path] * len(sequences)
    depths = [0] * len(sequences)
    branches: list[Branch] = []
    for index, depth in _placement_order(sequences, layout):
        new_tokens = len(sequences[index]) - depth
        depth_of_branch = depth
        # If the previous sequence is a prefix of this one, its branch grows.
        if 0 < depth == len(path):
            depth_of_branch = branches.pop().depth
        path = path.prefix(depth).extended(size, new_tokens)
        slots[index] = path
        depths[index] = depth
        branches.append(Branch(path, depth_of_branch))
        size += width if layout == "padded" else new_tokens
    return RowLayout(slots, depths, branches, size)


def layout_of(is_packed: bool, shares_prefixes: bool) -> Layout:
    """Only a packed row can share prefixes."""
    if not is_packed:
        return "padded"
    return "tree" if shares_prefixes else "flat"
