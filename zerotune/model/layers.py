"""What is done to the decoder layers: gathering them by hand, recomputing them, and making each a ZeRO-3 leaf."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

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
