"""What a decoder layer keeps for the backward pass: gradient checkpointing, and no views of gathered weights."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer, PreTrainedModel

from zerotune.distributed import patches
from zerotune.distributed.parameters import is_sharded
from zerotune.distributed.sums import recorded_and_replayed
from zerotune.model.structure import towers
from zerotune.model.structure.skeleton import decoder_layers


def _checkpointed(forward: Callable[..., object], *args: object, **kwargs: object) -> object:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # Reentrant checkpointing would detach an MoE's router loss. The check is off because it compares the shapes of
    # saved weights, which ZeRO-3 empties between uses.
    layer = functools.partial(forward, **kwargs)
    return checkpoint(layer, *args, use_reentrant=False, determinism_check="none", context_fn=recorded_and_replayed)


def checkpoint_first(model: nn.Module, count: int) -> None:
    """Turn on gradient checkpointing in the first `count` layers, whose activations would be held longest."""
    for layer in decoder_layers(model)[:count]:
        patches.wrap_forward(layer, _checkpointed)


def checkpoint_tower(model: PreTrainedModel) -> None:
    """Turn on gradient checkpointing in the layers of a vision tower that trains, which sees many patches per token."""
    for tower in towers.of_images(model).values():
        for layer in tower.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                patches.wrap_forward(layer, _checkpointed)


class _ViewOfWeight(NamedTuple):
    weight: torch.Tensor
    size: torch.Size
    stride: tuple[int, ...]
    offset: int


def _pack(tensor: torch.Tensor) -> torch.Tensor | _ViewOfWeight:
    weight = tensor if tensor._base is None else tensor._base
    if is_sharded(weight) and weight.dtype == tensor.dtype:
        offset = int(tensor.storage_offset() - weight.storage_offset())
        return _ViewOfWeight(weight, tensor.shape, tensor.stride(), offset)
    return tensor.detach()  # An operation that saves its own output would otherwise keep itself alive.


def _unpack(saved: torch.Tensor | _ViewOfWeight) -> torch.Tensor:
    if isinstance(saved, torch.Tensor):
        return saved
    # The weight may have been gathered to another place since, which is why the saved offset is relative to it.
    offset = saved.weight.storage_offset() + saved.offset
    return saved.weight.data.as_strided(saved.size, saved.stride, offset)


def _without_saved_views(forward: Callable[..., object], *args: object, **kwargs: object) -> object:
    with torch.autograd.graph.saved_tensors_hooks(_pack, _unpack):
        return forward(*args, **kwargs)


def release_saved_views(model: nn.Module, first: int) -> None:
    """Keep autograd from holding gathered weights, in the layers from `first` on, which have no checkpointing.

    ZeRO-3 releases a weight by emptying the parameter, which frees nothing while autograd has saved a view of it, such
    as an MoE's transposed experts. So only the view's layout is saved, and the view is taken again once ZeRO-3 has
    gathered the weight for the backward pass.
    """
    for layer in decoder_layers(model)[first:]:
        patches.wrap_forward(layer, _without_saved_views)
