"""A model's structure, which can be inspected on the meta device without any weights."""

import re

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from zerotune.distributed.parameters import shape_of, size_of
from zerotune.errors import UserError


def decoder_layers(model: nn.Module) -> list[nn.Module]:
    """The model's repeated blocks, found as the `ModuleList` that holds the most weights."""
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return list(max(stacks, key=lambda stack: sum(map(size_of, stack.parameters())), default=[]))


def layer_configs(model: PreTrainedModel) -> list[PreTrainedConfig]:
    """The config of each decoder layer. In some models they differ, in the head size for one."""
    text = model.config.get_text_config()
    return list(text.per_layer_config) if text.is_heterogeneous else [text] * len(decoder_layers(model))


def text_decoder(model: PreTrainedModel) -> PreTrainedModel:
    """The innermost model that has the token embeddings."""
    embedding = model.get_input_embeddings()
    return [inner for inner in model.modules() if isinstance(inner, PreTrainedModel) and holds(inner, embedding)][-1]


def holds(module: nn.Module, part: nn.Module | None) -> bool:
    """Whether `part` is the module or is inside it."""
    return any(inner is part for inner in module.modules())


def body(model: PreTrainedModel) -> PreTrainedModel:
    """The model without its head."""
    return text_decoder(model) if model.base_model is model else model.base_model


def recurrent_modules(model: nn.Module) -> list[nn.Module]:
    """The modules that mix tokens outside attention. Every known kind has a convolution."""
    modules = (module for layer in decoder_layers(model) for module in layer.modules())
    return [module for module in modules if any(isinstance(child, nn.Conv1d) for child in module.children())]


def weight_shape(parameter: torch.Tensor) -> torch.Size:
    """The shape that the parameter has in the model's maths, however it is sharded or quantized."""
    return state.shape if (state := getattr(parameter, "quant_state", None)) is not None else shape_of(parameter)


def fused_weights(module: nn.Module) -> list[str]:
    """The names of the module's own parameters that hold one matrix for each of an MoE's experts."""
    if "expert" not in type(module).__name__.lower():
        return []
    return [name for name, parameter in module.named_parameters(recurse=False) if len(weight_shape(parameter)) == 3]


def freeze_unmatched(model: nn.Module, pattern: str) -> None:
    """Freeze every parameter whose name has no match of the regular expression."""
    named = [item for item in model.named_parameters(remove_duplicate=False) if item[1].requires_grad]
    wanted = {id(parameter) for name, parameter in named if re.search(pattern, name)}
    if not wanted:
        kinds = ", ".join(dict.fromkeys(re.sub(r"\.\d+\.", ".N.", name) for name, _ in named))
        raise UserError(f"--trainable {pattern} matches no parameter. The names are: {kinds}.")
    for _, parameter in named:
        parameter.requires_grad_(id(parameter) in wanted)
