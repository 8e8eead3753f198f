"""What one of PyTorch's operators would cost on a GPU: its bytes, its FLOPs, and whether the host waits for it."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

_NO_KERNEL = {
    "empty",
    "empty_like",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
    "_unsafe_view",
    "set_",
    "resize_",
}
_READS_ONLY_SHAPES = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_OVERWRITES = {"copy_", "fill_", "zero_", "_foreach_zero_", "_foreach_copy_", "normal_", "bernoulli_"}
_GATHERS = {"index_select", "embedding", "gather", "index"}
"""These read only as much of their first argument as they write."""
_SCATTERS = {"index_put_", "index_add_", "index_fill_", "index_copy_", "scatter_", "scatter_add_"}
"""These touch only as much of their first argument as their other arguments hold."""
_WAITS = {
    "_local_scalar_dense",
    "nonzero",
    "masked_select",
    "equal",
    "_unique2",
    "unique_dim",
    "bincount",
    "lift_fresh",
}
"""`lift_fresh` makes a tensor of Python numbers. Copying that to a GPU waits for the GPU's queue."""
_MATMUL_OPERANDS = {"mm": 0, "bmm": 0, "_scaled_mm": 0, "_grouped_mm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1}
"""For each matmul, the index of its left operand."""


class MatmulShape(NamedTuple):
    rows: int
    inner: int
    columns: int
    is_fp8: bool

    @property
    def flops(self) -> float:
        return 2.0 * self.rows * self.inner * self.columns


def name_of(operator: OpOverload) -> str:
    return str(operator._overloadpacket.__name__)


def size_of(*values: object) -> int:
    """The bytes of the tensors' distinct elements. An expanded dimension repeats the same ones."""
    total = 0
    for tensor in tree_leaves(values):
        if isinstance(tensor, Tensor):
            sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride or not size)
            total += math.prod(sizes) * tensor.element_size()
    return total


def launches_a_kernel(operator: OpOverload) -> bool:
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    return not is_view and operator.namespace != "profiler" and name_of(operator) not in _NO_KERNEL


def makes_the_host_wait(operator: OpOverload, args: Any, kwargs: dict[str, Any]) -> bool:
    name = name_of(operator)
    if name in ("index", "index_put_", "index_put"):  # The size of a masked selection is known only on the device.
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return name in _WAITS


def bytes_moved(operator: OpOverload, args: Any, kwargs: dict[str, Any], results: object) -> int:
    """Each input is read once and each output written once, which is the least that the kernel can do."""
    name = name_of(operator)
    if name in _READS_ONLY_SHAPES:
        return size_of(results)
    if name in _GATHERS:
        return size_of(args[1:]) + 2 * size_of(results)
    if name in _SCATTERS:
        return 3 * size_of(args[1:])
    if name in _OVERWRITES or kwargs.get("beta") == 0:
        return size_of(args)
    parameters = operator._schema.arguments
    values = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    written = [values.get(one.name) for one in parameters if one.alias_info and one.alias_info.is_write]
    read = [values.get(one.name) for one in parameters if not one.is_out]
    return size_of(read) + size_of(written or results)


def matmul_shape(operator: OpOverload, args: Any) -> MatmulShape | None:
    """None for any other operator. A batch or a group of matmuls counts as one with all their rows."""
    first = _MATMUL_OPERANDS.get(name_of(operator))
    if first is None:
        return None
    left, right = args[first : first + 2]
    return MatmulShape(math.prod(left.shape[:-1]), left.shape[-1], right.shape[-1], left.element_size() == 1)


def attention_flops(operator: OpOverload, args: Any, kwargs: dict[str, Any]) -> float | None:
    """None for any other operator. The forward pass has two matmuls, and the backward pass five."""
    name = name_of(operator)
    if name not in ("_flash_attention_forward", "_flash_attention_backward"):
        return None
    values = dict(zip((parameter.name for parameter in operator._schema.arguments), args, strict=False)) | kwargs
    window = values.get("window_size_left")
    pairs = 0
    for queries, keys in zip(*(np.diff(values[side].numpy()) for side in ("cum_seq_q", "cum_seq_k")), strict=True):
        visible = np.arange(keys - queries + 1, keys + 1) if values["is_causal"] else np.full(queries, keys)
        pairs += int(np.minimum(visible, keys if window is None else window + 1).sum())
    matmuls = 2 if name.endswith("forward") else 5
    return 2.0 * matmuls * pairs * values["query"].shape[1:].numel()
