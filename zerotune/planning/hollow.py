"""Tensors with shapes and no values, which mix with real ones.

A vision tower cannot run on the meta device, because it reads the values of its grids, masks and position ids. With
hollow weights, all that depends on a weight is hollow too, and the rest is really computed.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

_aten = torch.ops.aten
_FACTORIES = (_aten.full, _aten.zeros, _aten.ones, _aten.empty)
_MOST_REAL_ELEMENTS = 1 << 22
"""A larger new tensor of floats, such as an additive attention mask, is made hollow."""


class Hollow(Tensor):
    """It claims to be on the CPU, so that the tensors which a model makes on its device are real."""

    meta: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, meta: Tensor) -> "Hollow":
        """Wrap a tensor on the meta device."""
        hollow = Tensor._make_wrapper_subclass(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=torch.device("cpu")
        )
        hollow.meta = meta
        return hollow

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return run(operator, args, kwargs or {})


def _on_meta(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Hollow):
        return tensor.meta
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _is_large_and_new(operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if operator.overloadpacket not in _FACTORIES:
        return False
    dtype = kwargs.get("dtype") or torch.float32
    return dtype.is_floating_point and torch.Size(args[0]).numel() > _MOST_REAL_ELEMENTS


def run(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an ATen operator: on shapes alone if any argument is hollow, and otherwise as usual."""
    has_hollow = any(isinstance(argument, Hollow) for argument in tree_leaves((args, kwargs)))
    if not has_hollow and not _is_large_and_new(operator, args, kwargs):
        return operator(*args, **kwargs)
    meta_args, meta_kwargs = tree_map_only(Tensor, _on_meta, (list(args), kwargs))
    if "device" in meta_kwargs:
        meta_kwargs["device"] = torch.device("meta")
    if operator is _aten.index.Tensor:  # The result's shape depends on the values of a mask.
        meta_args[1] = tree_map_only(Hollow, _on_meta, args[1])
    result = operator(*meta_args, **meta_kwargs)
    if result is meta_args[0]:  # The operator works in place.
        return args[0]
    return tree_map_only(Tensor, Hollow, result)


def storage_of(tensor: Tensor) -> torch.UntypedStorage:
    """What stands for the tensor's memory. Its views have the same."""
    if isinstance(tensor, Hollow):
        return tensor.meta.untyped_storage()
    return tensor.untyped_storage()


def hollow_out(skeleton: nn.Module, dtype: torch.dtype) -> None:
    """Replace a module's meta tensors by hollow ones, and give its parameters this dtype."""
    for module in skeleton.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            hollow = Hollow(parameter.detach().to(dtype))
            module.register_parameter(name, nn.Parameter(hollow, parameter.requires_grad))
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.is_meta:
                module.register_buffer(name, Hollow(buffer))
