"""What is done to the decoder layers: gathering and releasing their weights, gradient checkpointing, ZeRO-3 leaves."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from zerotune.model.shape import decoder_layers


def gathered(parameters: Iterable[torch.Tensor], writes: bool = False) -> contextlib.AbstractContextManager[Any]:
    """Whole tensors under ZeRO-3, and nothing to do otherwise. With `writes`, the first rank's changes are kept."""
    if not (sharded := list({id(each): each for each in parameters if hasattr(each, "ds_id")}.values())):
        return contextlib.nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(sharded, modifier_rank=0 if writes else None)


@contextlib.contextmanager
def runnable(model: nn.Module) -> Iterator[None]:
    """Let a sharded model run, a layer at a time, before it has an engine. An exception leaves nothing gathered."""
    layers = decoder_layers(model)
    inside = {id(parameter) for layer in layers for parameter in layer.parameters()}
    current = contextlib.ExitStack()

    def enter(layer: nn.Module, _: Any) -> None:
        current.close()
        current.enter_context(gathered(layer.parameters()))

    with contextlib.ExitStack() as stack:
        stack.enter_context(gathered(each for each in model.parameters() if id(each) not in inside))
        stack.enter_context(current)
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(enter))
        yield


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # Reentrant checkpointing would detach an MoE's router loss. The check is off because it compares the shapes of
    # saved weights, which ZeRO-3 empties between uses.
    return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False, determinism_check="none")


def _plain_linear(module: nn.Linear, hidden: torch.Tensor) -> torch.Tensor:
    """ZeRO-3 swaps F.linear for one that saves its inputs after the product. PyTorch's saves them before, which lets
    recomputation stop short of a layer's last product, a quarter of its work."""
    return torch._C._nn.linear(hidden, module.weight, module.bias)


def recompute_first(model: nn.Module, count: int) -> None:
    """The first layers' activations would be held longest, so theirs are the ones to recompute."""
    for layer in decoder_layers(model)[:count]:
        layer.forward = functools.partial(_recomputed, layer.forward)
        for module in layer.modules():
            if type(module) is nn.Linear:
                module.forward = functools.partial(_plain_linear, module)  # type: ignore[method-assign]


class _ViewOfWeight(NamedTuple):
    weight: torch.Tensor
    size: torch.Size
    stride: tuple[int, ...]
    offset: int


def _pack(tensor: torch.Tensor) -> torch.Tensor | _ViewOfWeight:
    weight = tensor if tensor._base is None else tensor._base
    if hasattr(weight, "ds_id") and weight.dtype == tensor.dtype:
        offset = int(tensor.storage_offset() - weight.storage_offset())
        return _ViewOfWeight(weight, tensor.shape, tensor.stride(), offset)
    return tensor.detach()  # An operation that saves its own output would otherwise keep itself alive.


def _unpack(saved: torch.Tensor | _ViewOfWeight) -> torch.Tensor:
    if isinstance(saved, torch.Tensor):
        return saved
    return saved.weight.data.as_strided(saved.size, saved.stride, saved.weight.storage_offset() + saved.offset)


def _without_saved_views(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with torch.autograd.graph.saved_tensors_hooks(_pack, _unpack):
        return forward(*args, **kwargs)


def release_saved_views(model: nn.Module, first: int) -> None:
    """Keep autograd from holding gathered weights, in the layers from `first` on, which have no checkpointing.

    ZeRO-3 releases a weight by emptying the parameter, which frees nothing while autograd has saved a view of it, such
    as an MoE's transposed experts. So only the view's layout is saved, and the view is taken again once ZeRO-3 has
    gathered the weight for the backward pass.
    """
    for layer in decoder_layers(model)[first:]:
        layer.forward = functools.partial(_without_saved_views, layer.forward)


def _track_input(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    tracked = args[0].requires_grad or not torch.is_grad_enabled()
    return args if tracked else (args[0].detach().requires_grad_(), *args[1:])


def make_leaves(model: nn.Module) -> None:
    """One gather and one set of hooks a layer, not one for each linear module in it; an MoE block needs that anyway."""
    from deepspeed.utils import set_z3_leaf_module

    for layer in decoder_layers(model):
        set_z3_leaf_module(layer, True)
        if any(parameter.requires_grad for parameter in layer.parameters()):
            # A leaf's gradients are reduced when its input's is ready. With frozen embeddings the input has none,
            # and they would be reduced before they exist.
            layer.register_forward_pre_hook(_track_input)
