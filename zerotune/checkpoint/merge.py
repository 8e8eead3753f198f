"""Merge an adapter into its base model, in fp32 one matrix at a time."""

import copy
import functools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from zerotune.checkpoint import carried, rounding
from zerotune.checkpoint.rounding import ExportDtypes, TensorUpdate
from zerotune.distributed.parameters import stored_tensors
from zerotune.model.loading.blueprint import has_same_type, skeleton
from zerotune.model.loading.load import load_base, load_config
from zerotune.model.lora import stored_adapter
from zerotune.model.source import weights_files
from zerotune.model.source.layout import SourceLayout
from zerotune.model.source.weights import WeightSource
from zerotune.model.source.weights_files import Unread
from zerotune.options.resolved import ModelSpec

_CPU = torch.device("cpu")


class Merged(NamedTuple):
    """A merged model in memory."""

    model: PreTrainedModel
    source: WeightSource
    layout: SourceLayout
    dtypes: ExportDtypes
    has_score_head: bool

    @property
    def has_own_head(self) -> bool:
        head = self.model.get_output_embeddings()
        return head is not None and head.weight is not self.model.get_input_embeddings().weight

    def write(self, target: Path, limit: int) -> None:
        """Write its weights under the source's names, in files of at most `limit` bytes."""
        itemsize = self.dtypes.to_load_in.itemsize
        tensors = stored_tensors(self.model, with_frozen=True)
        model_tensors = {name: Unread(tensor.numel() * itemsize, tensor.detach) for name, tensor in tensors.items()}
        unchanged = {}
        for key in carried.not_loaded(self.layout, self.has_score_head):
            read = functools.partial(self.source.__getitem__, key)
            unchanged[key] = Unread(self.source.header(key).nbytes, read)
        weights_files.write(target, self.layout, model_tensors, unchanged, self.dtypes.cast, limit)


def _layout(model: PreTrainedModel, config: PreTrainedConfig, source: WeightSource) -> SourceLayout:
    return SourceLayout(model, source if has_same_type(model, config) else None)


def _exact_base(config: PreTrainedConfig, spec: ModelSpec, source: WeightSource, usual: torch.dtype) -> PreTrainedModel:
    """The base model with every value as it is stored, in as little memory as that allows."""
    unusual = {key for key, dtype in source.dtypes().items() if dtype.is_floating_point and dtype != usual}
    # Only a renamed tensor can be copied from the source below. A converted one must be loaded in fp32 to stay exact.
    converted = _layout(skeleton(config, spec), config, source).converted
    has_unusual_conversion = not unusual.isdisjoint(converted)
    needs_fp32 = has_unusual_conversion or stored_adapter.rewrites_base(stored_adapter.read_config(spec))
    dtype = torch.float32 if needs_fp32 else usual
    model, _ = load_base(config, spec, _CPU, dtype, None)
    tensors = model.state_dict(keep_vars=True)
    for name, keys in _layout(model, config, source).renamed.items():
        key = keys[0]
        if key in unusual:
            exact = tensors[name].float()
            # The sizes may differ, because an embedding may have been resized.
            exact.flatten()[: source[key].numel()] = source[key].flatten()[: exact.numel()]
            tensors[name].data = exact.detach()
    return model


def _adapted_weights(layer: Any) -> list[nn.Parameter]:
    return list(layer.get_base_layer().parameters(recurse=False))


def _merge_in_fp32(layer: Any) -> None:
    layer.float()
    layer.merge()


def _changes(model: nn.Module, merged_layers: list[Any], before: dict[Tensor, Tensor]) -> Iterator[TensorUpdate]:
    """Those of the layers that are merged so far, and those of the modules that trained in full."""
    pairs = []
    for layer in merged_layers:
        for weight in _adapted_weights(layer):
            pairs.append((before[weight], weight))
    for module in model.modules():
        copies = getattr(module, "modules_to_save", None)
        if isinstance(copies, nn.ModuleDict):
            pairs += zip(module.original_module.parameters(), copies["default"].parameters(), strict=True)  # type: ignore[union-attr]
    return (TensorUpdate(old, new, new.numel()) for old, new in pairs)


def _values_before_adapter(model: PreTrainedModel, spec: ModelSpec, usual: torch.dtype) -> dict[Tensor, Tensor]:
    """Each parameter's present values, against which the update is measured."""
    # Loading an adapter leaves the memory of these values alone, unless it rewrites the base weights.
    if stored_adapter.rewrites_base(stored_adapter.read_config(spec)):
        return {weight: weight.data.to(usual, copy=True) for weight in model.parameters()}
    return {weight: weight.data for weight in model.parameters()}


@torch.no_grad()
def merged(spec: ModelSpec, precision: torch.dtype, chosen: torch.dtype | None) -> Merged:
    """Merge the spec's stored adapter. Quantized tensors are dequantized to `precision`, and `chosen` is for all."""
    from peft.tuners.lora import LoraLayer

    config = load_config(spec)
    source = WeightSource(spec.name, spec.revision, config, precision)
    usual = rounding.commonest(map(source.header, source))
    model = _exact_base(config, spec, source, usual)
    head = model.get_output_embeddings()
    embedding = model.get_input_embeddings()
    was_tied = head is not None and head.weight is embedding.weight

    before = _values_before_adapter(model, spec, usual)
    wrapped = stored_adapter.load(model, spec).wrapped
    if was_tied:  # Otherwise an update of either would go into both.
        head.weight = nn.Parameter(head.weight.detach().clone())
        before[head.weight] = before[embedding.weight]

    # A sample is merged first, which shows whether all the others must stay in fp32 too.
    layers = [module for module in model.modules() if isinstance(module, LoraLayer)]
    sample = rounding.sample_of(layers)
    for layer in sample:
        for weight in _adapted_weights(layer):
            # A weight that is already in fp32 is merged in place.
            before[weight] = before[weight].clone()
    for layer in sample:
        _merge_in_fp32(layer)
    dtypes = ExportDtypes(source.dtypes(), usual, chosen).keeping(_changes(model, sample, before))
    before.clear()  # Otherwise it would keep each weight's old values in memory beside the merged ones.

    for layer in layers:
        if layer in sample:
            continue
        # Each layer is cast back at once, so that the whole model is in fp32 only if the export needs that.
        narrow = [weight for weight in _adapted_weights(layer) if chosen or weight.dtype == usual]
        _merge_in_fp32(layer)
        for weight in narrow:
            weight.data = weight.data.to(dtypes.to_load_in)
    config_as_loaded = copy.deepcopy(model.config)  # peft unties it on seeing the head's copy, which may yet be equal.
    with warnings.catch_warnings(action="ignore"):  # peft warns of the untying, and of layers merged already.
        wrapped.merge_and_unload()
    model.config = config_as_loaded

    head = model.get_output_embeddings()
    embedding = model.get_input_embeddings()
    if was_tied and torch.equal(head.weight, embedding.weight):
        head.weight = embedding.weight
    return Merged(model, source, _layout(model, config, source), dtypes, spec.has_score_head)
