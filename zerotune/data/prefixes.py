"""The prefixes that token sequences have in common."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]


def common_length(first: Ids, second: Ids) -> int:
    """The number of tokens that both sequences start with."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    if len(differences):
        return int(differences[0])
    return length


def depth_first(sequences: Sequence[Ids]) -> Iterator[tuple[int, int]]:
    """Each sequence's index in depth-first order, with the length of the prefix that it shares with the one before."""
    # Sorting by bytes is not sorting by ids, but it too makes neighbours of the sequences that share a prefix.
    order = sorted(range(len(sequences)), key=lambda index: np.asarray(sequences[index], np.int32).tobytes())
    previous = sequences[0][:0]
    for index in order:
        yield index, common_length(previous, sequences[index])
        previous = sequences[index]
