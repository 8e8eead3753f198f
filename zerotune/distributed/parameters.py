"""Parameters under ZeRO-3, where a parameter's own tensor is empty and each rank holds a shard of its values."""

import contextlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zerotune.formats import Json


class Fragment(NamedTuple):
    """A range of a flattened parameter, and where it lies in a flat buffer."""

    name: str
    start: int
    """The index of the range's first element in the parameter."""
    length: int
    offset: int
    """The index of that element in the buffer."""


def is_sharded(parameter: Tensor) -> bool:
    """Whether ZeRO-3 manages the parameter."""
    return hasattr(parameter, "ds_id")


def shape_of(parameter: Tensor) -> torch.Size:
    """The shape of the whole parameter, sharded or not."""
    return getattr(parameter, "ds_shape", parameter.shape)


def size_of(parameter: Tensor) -> int:
    """The number of elements in the whole parameter, sharded or not."""
    return shape_of(parameter).numel()


def stored_tensors(model: nn.Module, with_frozen: bool) -> dict[str, Tensor]:
    """The parameters that train and, `with_frozen`, the other parameters and the persistent buffers too."""
    if not with_frozen:
        return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    persistent = model.state_dict(keep_vars=True)
    tensors: dict[str, Tensor] = dict(model.named_parameters())
    for name, buffer in model.named_buffers():
        if name in persistent:
            tensors[name] = buffer
    return tensors


def local_part(parameter: Tensor, takes_unsharded: bool) -> tuple[Tensor, int]:
    """This rank's elements of the flattened parameter, and the index of the first.

    A parameter that is not sharded is returned whole if the rank `takes_unsharded`, and otherwise empty.
    """
    if not is_sharded(parameter):
        values = parameter.data.flatten()
        return (values if takes_unsharded else values[:0]), 0
    shard = parameter.ds_tensor  # type: ignore[attr-defined]
    # With expert parallelism, an expert is sharded only among the ranks that hold it.
    start = torch.distributed.get_rank(getattr(parameter, "ds_process_group", None)) * shard.numel()
    # The last shards are padded to the length of the others.
    return shard.data[: max(0, size_of(parameter) - start)], start


def gathered(parameters: Iterable[Tensor], writes: bool = False) -> contextlib.AbstractContextManager[object]:
    """In this block the parameters are whole. With `writes`, the first rank's changes to them are kept."""
    sharded = {id(tensor): tensor for tensor in parameters if is_sharded(tensor)}  # A tied weight counts once.
    if not sharded:
        return contextlib.nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(list(sharded.values()), modifier_rank=0 if writes else None)


def shard(parameter: nn.Parameter, config: Json) -> None:
    """Shard one parameter that already has its values."""
    import deepspeed

    deepspeed.zero.Init(module=nn.ParameterList([parameter]), config_dict_or_path=config)


def free(parameter: Tensor) -> None:
    """Give up the parameter's memory for good. DeepSpeed's hooks and registries would otherwise keep it alive."""
    for tensor in (parameter, getattr(parameter, "ds_tensor", None)):
        if tensor is not None:
            tensor.data = tensor.new_empty(0)


class _Tracked(torch.autograd.Function):
    """Makes a tensor require a gradient. As a leaf, it would stay in memory until the end of the backward pass."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, leaf: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, None]:
        return None, None


def _track_input(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    hidden, *others = args
    if hidden.requires_grad or not torch.is_grad_enabled():
        return args
    return _Tracked.apply(hidden, hidden.new_empty(0).requires_grad_()), *others


def make_leaf(layer: nn.Module) -> None:
    """Make ZeRO-3 gather the layer as one unit, with one set of hooks, and not each linear module in it separately."""
    from deepspeed.utils import set_z3_leaf_module

    set_z3_leaf_module(layer, True)
    if any(parameter.requires_grad for parameter in layer.parameters()):
        # A leaf's gradients are reduced when the gradient of its input is ready. With frozen embeddings the input has
        # none, and they would be reduced before they exist.
        layer.register_forward_pre_hook(_track_input)
