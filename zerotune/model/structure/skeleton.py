"""A model's structure, which can be inspected on the meta device without any weights."""

import re

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from zerotune.distributed.parameters import shape_of, size_of
from zerotune.errors import UserError


def _parameter_count(module: nn.Module) -> int:
    return sum(map(size_of, module.parameters()))


def _stacks(model: nn.Module) -> list[nn.ModuleList]:
    return [module for module in model.modules() if isinstance(module, nn.ModuleList)]


def decoder_layers(model: nn.Module) -> list[nn.Module]:
    """The model's repeated blocks, found as the `ModuleList` that holds the most weights. A tower's come last."""
    stacks = []
    if isinstance(model, PreTrainedModel) and model.config.get_text_config() is not model.config:
        stacks = _stacks(text_decoder(model))
    stacks = stacks or _stacks(model)
    if not stacks:
        return []
    largest = max(stacks, key=_parameter_count)
    return list(largest)


def layer_configs(model: PreTrainedModel) -> list[PreTrainedConfig]:
    """The config of each decoder layer. In some models they differ, in the head size for one."""
    text = model.config.get_text_config()
    if text.is_heterogeneous:
        return list(text.per_layer_config)
    return [text] * len(decoder_layers(model))


def text_decoder(model: PreTrainedModel) -> PreTrainedModel:
    """The innermost model that has the token embeddings."""
    embedding = model.get_input_embeddings()
    holders = [inner for inner in model.modules() if isinstance(inner, PreTrainedModel) and holds(inner, embedding)]
    return holders[-1]  # `modules` lists a module before the ones inside it.


def holds(module: nn.Module, part: nn.Module | None) -> bool:
    """Whether `part` is the module or is inside it."""
    return any(inner is part for inner in module.modules())


def body(model: PreTrainedModel) -> PreTrainedModel:
    """The model without its head."""
    if model.base_model is model:  # transformers falls back to the model itself if its prefix names no attribute.
        return text_decoder(model)
    return model.base_model


def recurrent_modules(model: nn.Module) -> list[nn.Module]:
    """The modules that mix tokens outside attention. Every known kind has a convolution."""
    recurrent = []
    for layer in decoder_layers(model):
        for module in layer.modules():
            if any(isinstance(child, nn.Conv1d) for child in module.children()):
                recurrent.append(module)
    return recurrent


def weight_shape(parameter: torch.Tensor) -> torch.Size:
    """The shape that the parameter has in the model's maths, however it is sharded or quantized."""
    quant_state = getattr(parameter, "quant_state", None)
    if quant_state is not None:
        return quant_state.shape
    return shape_of(parameter)


def fused_weights(module: nn.Module) -> list[str]:
    """The names of the module's own parameters that hold one matrix for each of an MoE's experts."""
    if "expert" not in type(module).__name__.lower():
        return []
    return [name for name, parameter in module.named_parameters(recurse=False) if len(weight_shape(parameter)) == 3]


def freeze_unmatched(model: nn.Module, pattern: str) -> None:
    """Freeze every parameter whose name has no match of the regular expression."""
    # A tied parameter is listed under each of its names, so that a match of any one keeps it trainable.
    trainable = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter.requires_grad:
            trainable[name] = parameter
    wanted = {id(parameter) for name, parameter in trainable.items() if re.search(pattern, name)}
    if not wanted:
        without_numbers = [re.sub(r"\.\d+\.", ".N.", name) for name in trainable]
        kinds = ", ".join(dict.fromkeys(without_numbers))
        raise UserError(f"--trainable {pattern} matches no parameter. The names are: {kinds}.")
    for parameter in trainable.values():
        parameter.requires_grad_(id(parameter) in wanted)
