"""Where a sequence's tokens lie in a micro-batch."""

import bisect
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Slots = NDArray[np.int64]
"""Indices into a micro-batch's flattened tokens."""


@dataclass(frozen=True, slots=True)
class SlotPath:
    """The slot of each position of a sequence, as runs of consecutive slots.

    A long chat has thousands of sequences that share nearly all of their tokens, so an array for each would take
    memory in proportion to the square of its length.
    """

    boundaries: tuple[int, ...] = (0,)
    """The position at which each run begins, and then the length."""
    offsets: tuple[int, ...] = ()
    """For each run, a token's slot minus its position."""

    def __len__(self) -> int:
        return self.boundaries[-1]

    def prefix(self, length: int) -> "SlotPath":
        """The path of the first tokens."""
        runs = bisect.bisect_left(self.boundaries, length)
        return SlotPath((*self.boundaries[:runs], length), self.offsets[:runs])

    def extended(self, first_slot: int, count: int) -> "SlotPath":
        """The path with further tokens in consecutive slots."""
        return SlotPath((*self.boundaries, len(self) + count), (*self.offsets, first_slot - len(self)))

    def slot(self, position: int) -> int:
        """The slot of one position."""
        return position + self.offsets[bisect.bisect_right(self.boundaries, position) - 1]

    def at(self, positions: NDArray[np.int64]) -> Slots:
        """The slots of these positions."""
        runs = np.searchsorted(self.boundaries, positions, side="right") - 1
        return positions + np.array(self.offsets, np.int64)[runs]

    def __getitem__(self, positions: slice) -> Slots:
        start, stop, _ = positions.indices(len(self))
        run = bisect.bisect_right(self.boundaries, start) - 1
        if start < stop and stop <= self.boundaries[run + 1]:  # Most slices lie within one run.
            return np.arange(start + self.offsets[run], stop + self.offsets[run])
        return self.at(np.arange(start, stop))
