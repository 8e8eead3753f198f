"""Read a checkpoint into an adapter that trains the embeddings of more tokens than the checkpoint has."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path

from torch import Tensor
from typing_extensions import override

from zerotune.checkpoint.shards import Reader
from zerotune.checkpoint.stored import ADAPTER_CONFIG, DESCRIPTION, Checkpoint
from zerotune.formats import TensorEntry
from zerotune.model.lora import stored_adapter
from zerotune.model.lora.adapters import Adapter

_ROWS = ".trainable_tokens_delta."
"""peft's parameter for the rows that train. A new adapter has them in the order of their token ids."""


class GrowingReader(Reader):
    """Reads each stored row into its new place, and leaves the target's values of a new row as they are."""

    def __init__(
        self, folder: Path, tensors: Mapping[str, TensorEntry], stored_rows: Collection[int], rows: Collection[int]
    ) -> None:
        super().__init__(folder)
        self.tensors = tensors
        self.new_places = [sorted(rows).index(token) for token in sorted(stored_rows)]

    @override
    def read_into(self, target: Tensor, name: str, kind: str, start: int = 0) -> None:
        if _ROWS not in name:
            super().read_into(target, name, kind, start)
            return
        for old_place, new_place in enumerate(self.new_places):
            _, width = self.tensors[name]["shape"]
            # The overlap of the row and the wanted range is counted in elements of the flattened parameter.
            low = max(start, new_place * width)
            high = min(start + len(target), (new_place + 1) * width)
            if low < high:
                stored_low = low + (old_place - new_place) * width
                super().read_into(target[low - start : high - start], name, kind, stored_low)


def rows_in(checkpoint: Checkpoint) -> set[int]:
    """The tokens whose embeddings the checkpoint's adapter trains."""
    config = json.loads((checkpoint.path / DESCRIPTION / ADAPTER_CONFIG).read_bytes())
    return stored_adapter.trained_rows(config.get("trainable_token_indices"))


def open_for(checkpoint: Checkpoint, adapter: Adapter | None) -> Reader:
    """A reader of the checkpoint for a model with this adapter, which may have gained rows since."""
    if adapter:
        stored_rows = rows_in(checkpoint)
        if stored_rows < adapter.rows:
            return GrowingReader(checkpoint.path, checkpoint.state()["tensors"], stored_rows, adapter.rows)
    return Reader(checkpoint.path)
