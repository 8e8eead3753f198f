"""How a model's tensors are named and laid out in the checkpoint that it came from.

transformers renames tensors as it loads them, fuses an MoE's experts, and skips what its class does not have.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key, revert_weight_conversion


class Conversion(NamedTuple):
    """How a stored tensor is fused with others, split or transposed as it loads."""

    pattern: str
    """The pattern of transformers' converter that its name matches. A `*` stands for an expert's number."""
    targets: tuple[str, ...]
    """The model's tensors that it goes into."""


def _compact(tensor: Tensor) -> Tensor:
    """The tensor as a contiguous one. A view, such as one expert of a fused weight, gets memory of its own."""
    if tensor._base is None:
        return tensor.contiguous()
    return tensor.clone(memory_format=torch.contiguous_format)


class SourceLayout:
    """Maps a model's tensors back to the source's. Without the source's keys, it gives the hub's usual layout."""

    def __init__(self, model: PreTrainedModel, keys: Iterable[str] | None) -> None:
        self.model = model
        self.renamed: dict[str, list[str]] = defaultdict(list)
        """For each of the model's tensors that is stored as it is, its keys in the source."""
        self.converted: dict[str, Conversion] = {}
        self.not_loaded: list[str] = []
        """The source's tensors that the model does not have, such as towers and multi-token-prediction heads."""
        if keys is not None:
            self._match(keys)

    def _match(self, keys: Iterable[str]) -> None:
        """Find where each of the source's keys goes, by the rules that transformers loads it with."""
        conversions = get_model_conversion_mapping(self.model)
        tensors = self.model.state_dict(keep_vars=True)
        renamings = [conversion for conversion in conversions if isinstance(conversion, WeightRenaming)]
        converters = [conversion for conversion in conversions if isinstance(conversion, WeightConverter)]
        first_names: dict[int, str] = {}
        for name, tensor in tensors.items():
            first_names.setdefault(id(tensor), name)  # Tied tensors have several.
        target_patterns = {}
        for converter in converters:
            for source_pattern in converter.source_patterns:
                target_patterns[source_pattern] = converter.target_patterns

        for key in keys:
            name, pattern = rename_source_key(key, renamings, converters, self.model.base_model_prefix, tensors)
            if name not in tensors and key in tensors:  # The key is already as the model has it.
                name = key
                pattern = None
            if name not in tensors:
                self.not_loaded.append(key)
            elif pattern is None:
                self.renamed[first_names[id(tensors[name])]].append(key)
            else:
                # A tensor that is split has several targets, and `name` is only that of the first.
                first_target = target_patterns[pattern][0]
                targets = [name.replace(first_target, target) for target in target_patterns[pattern]]
                self.converted[key] = Conversion(pattern, tuple(target for target in targets if target in tensors))
        # `revert_weight_conversion` undoes what is listed here, so it must be only what this source has needed.
        self.model._weight_conversions = [conversion for conversion in conversions if conversion.was_used()]

    def restore(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Some of the model's tensors as the source has them. No two of the results share memory."""
        converted = {name: tensor for name, tensor in weights.items() if name not in self.renamed}
        restored = {name: _compact(tensor) for name, tensor in revert_weight_conversion(self.model, converted).items()}
        for name, tensor in weights.items():
            for index, key in enumerate(self.renamed.get(name, ())):
                if index == 0:
                    restored[key] = tensor.contiguous()
                else:
                    restored[key] = tensor.clone()  # safetensors refuses to store tensors that share memory.
        return restored
