"""Restore an adapter that trains the embeddings of more tokens than its checkpoint has."""

from collections.abc import Collection, Mapping

from torch import Tensor

from zerotune.checkpoint.shards import Reader
from zerotune.formats import TensorEntry

_ROWS = ".trainable_tokens_delta."
"""peft's parameter for the rows that train. A new adapter has them in the order of their token ids."""


class GrowingReader:
    """Reads each stored row into its new place. A new row keeps its starting weights, and optimizer state of zero."""

    def __init__(
        self, reader: Reader, tensors: Mapping[str, TensorEntry], stored_rows: Collection[int], rows: Collection[int]
    ) -> None:
        self.reader = reader
        self.tensors = tensors
        self.new_places = [sorted(rows).index(token) for token in sorted(stored_rows)]

    def read_into(self, target: Tensor, name: str, kind: str, start: int) -> None:
        """As `Reader.read_into`, with `start` counted in the larger adapter."""
        if _ROWS not in name:
            self.reader.read_into(target, name, kind, start)
            return
        for old_place, new_place in enumerate(self.new_places):
            _, width = self.tensors[name]["shape"]
            # The overlap of the row and the wanted range is counted in elements of the flattened parameter.
            low = max(start, new_place * width)
            high = min(start + len(target), (new_place + 1) * width)
            if low < high:
                stored_low = low + (old_place - new_place) * width
                self.reader.read_into(target[low - start : high - start], name, kind, stored_low)
