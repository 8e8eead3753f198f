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


class SourceLayout:
    """Maps a model's tensors back to the source's. Without the source's keys, it gives the hub's usual layout."""

    def __init__(self, model: PreTrainedModel, keys: Iterable[str] | None) -> None:
        self.model = model
        self.renamed: dict[str, list[str]] = defaultdict(list)
        """For each of the model's tensors that is stored as it is, its keys in the source."""
        self.converted: dict[str, Conversion] = {}
        self.not_loaded: list[str] = []
        """The source's tensors that the model does not have, such as towers and multi-token-prediction heads."""
        if keys is None:
            return
        conversions, tensors = get_model_conversion_mapping(model), model.state_dict(keep_vars=True)
        renamings, converters = ([one for one in conversions if isinstance(one, kind)] for kind in _KINDS)
        first_name = {id(tensor): name for name, tensor in reversed(tensors.items())}  # Tied tensors have several.
        targets_of = {pattern: one.target_patterns for one in converters for pattern in one.source_patterns}
        for key in keys:
            name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, tensors)
            if name not in tensors and key in tensors:
                name, pattern = key, None
            if name not in tensors:
                self.not_loaded.append(key)
            elif pattern is None:
                self.renamed[first_name[id(tensors[name])]].append(key)
            else:
                targets = (name.replace(targets_of[pattern][0], target) for target in targets_of[pattern])
                self.converted[key] = Conversion(pattern, tuple(target for target in targets if target in tensors))
        model._weight_conversions = [conversion for conversion in conversions if conversion.was_used()]

    def restore(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Some of the model's tensors as the source has them. No two of the results share memory."""
        converted = {name: tensor for name, tensor in weights.items() if name not in self.renamed}
        restored = {
            name: tensor.contiguous() if tensor._base is None else tensor.clone(memory_format=torch.contiguous_format)
            for name, tensor in revert_weight_conversion(self.model, converted).items()
        }
        for name, tensor in weights.items():
            for copy, key in enumerate(self.renamed.get(name, ())):
                restored[key] = tensor.clone() if copy else tensor.contiguous()
        return restored


_KINDS = (WeightRenaming, WeightConverter)
