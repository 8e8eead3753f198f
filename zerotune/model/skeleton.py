"""A model's structure, which can be inspected on the meta device without any weights."""

import copy
import re

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedConfig, PreTrainedModel

from zerotune.distributed.parameters import size_of
from zerotune.errors import UserError


def model_class(has_score_head: bool) -> type[AutoModelForCausalLM] | type[AutoModelForSequenceClassification]:
    """The auto class of transformers that loads a model with this kind of head."""
    return AutoModelForSequenceClassification if has_score_head else AutoModelForCausalLM


def skeleton(config: PreTrainedConfig, has_score_head: bool, trust_remote_code: bool) -> PreTrainedModel:
    """The model on the meta device. It has every parameter's name and shape, and takes no memory."""
    with torch.device("meta"):
        return model_class(has_score_head).from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)


def decoder_layers(model: nn.Module) -> list[nn.Module]:
    """The model's repeated blocks, found as the `ModuleList` that holds the most weights."""
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return list(max(stacks, key=lambda stack: sum(map(size_of, stack.parameters())), default=[]))


def has_recurrent_state(model: nn.Module) -> bool:
    """Whether any layer is recurrent, judging by its modules: every known kind of recurrent layer has a convolution."""
    convolves = any(isinstance(module, nn.Conv1d) for layer in decoder_layers(model) for module in layer.modules())
    return convolves or getattr(model, "_is_stateful", False)


def freeze_unmatched(model: nn.Module, pattern: str) -> None:
    """Freeze every parameter whose name has no match of the regular expression."""
    named = list(model.named_parameters(remove_duplicate=False))
    wanted = {id(parameter) for name, parameter in named if re.search(pattern, name)}
    if not wanted:
        kinds = ", ".join(dict.fromkeys(re.sub(r"\.\d+\.", ".N.", name) for name, _ in named))
        raise UserError(f"--trainable {pattern} matches no parameter. The names are: {kinds}.")
    for _, parameter in named:
        parameter.requires_grad_(id(parameter) in wanted)
