"""The prefixes that token sequences have in common."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]
_BLOCK = 4096


def common_length(first: Ids, second: Ids) -> int:
    """The number of tokens that both sequences start with."""
    length = min(len(first), len(second))
    if not length:
        return 0
    differs = first[:length] != second[:length]
    position = int(differs.argmax())
    return position if differs[position] else length


def _sort_keys(sequences: Sequence[Ids]) -> list[list[bytes]]:
    """Each sequence's bytes in blocks. Those that it has in common with the one before are not copied again."""
    keys: list[list[bytes]] = []
    dtype = np.result_type(*{sequence.dtype for sequence in sequences})  # The keys of images are wider than ids.
    for index, sequence in enumerate(sequences):
        key = []
        if index and len(sequence) > _BLOCK:
            key = keys[-1][: common_length(sequences[index - 1], sequence) // _BLOCK]
        for start in range(len(key) * _BLOCK, len(sequence), _BLOCK):
            key.append(np.asarray(sequence[start : start + _BLOCK], dtype).tobytes())
        keys.append(key)
    return keys


def depth_first(sequences: Sequence[Ids]) -> Iterator[tuple[int, int]]:
    """Each sequence's index in depth-first order, with the length of the prefix that it shares with the one before."""
    # Sorting by bytes is not sorting by ids, but it too makes neighbours of the sequences that share a prefix.
    order = sorted(range(len(sequences)), key=_sort_keys(sequences).__getitem__)
    previous = sequences[0][:0]
    for index in order:
        yield index, common_length(previous, sequences[index])
        previous = sequences[index]
