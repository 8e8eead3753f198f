"""A layer of the KV cache that is written in place. transformers' own copies all of its keys for every new token."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicLayer

_SPARE_POSITIONS = 256


class InPlaceLayer(DynamicLayer):
    """Its keys and values are views of buffers that have room for further tokens."""

    keys: Tensor
    values: Tensor

    def __init__(self, filled: DynamicLayer, longest: int) -> None:
        self.__dict__.update(vars(filled))
        self.longest = longest
        self.buffers = [self.keys, self.values]

    def _appended(self, index: int, old: Tensor, new: Tensor) -> Tensor:
        start = old.shape[-2]  # Keys and values are [rows, heads, positions, head_dim].
        end = start + new.shape[-2]
        buffer = self.buffers[index]
        # After a batch has grown, its keys and values are new tensors, and no longer views of the buffers.
        if buffer.shape[-2] < end or buffer.data_ptr() != old.data_ptr():
            length = max(end, min(end + _SPARE_POSITIONS, self.longest))
            buffer = old.new_empty((*old.shape[:-2], length, old.shape[-1]))
            self.buffers[index] = buffer
            buffer[..., :start, :] = old
        buffer[: len(old), ..., start:end, :] = new
        return buffer[: len(old), ..., :end, :]

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Append the new keys and values, and return all of them."""
        self.keys = self._appended(0, self.keys, key_states)
        self.values = self._appended(1, self.values, value_states)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Make the batch consist of these of its rows. Unless it grows, only the rows that move are copied."""
        count = len(beam_idx)
        if count > len(self.keys):
            super().reorder_cache(beam_idx)
            return
        moved = (beam_idx != torch.arange(count, device=beam_idx.device)).nonzero()[:, 0]
        sources = beam_idx[moved]
        # Indexing with a tensor copies, so a row may be both a source and a destination.
        self.keys[moved] = self.keys[sources]
        self.values[moved] = self.values[sources]
        self.keys = self.keys[:count]
        self.values = self.values[:count]


def write_in_place(cache: object, longest: int) -> None:
    """Replace the layers of full attention in a cache that holds the prompts. Other kinds of layer stay as they are."""
    layers = getattr(cache, "layers", [])
    for index, layer in enumerate(layers):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            layers[index] = InPlaceLayer(layer, longest)
