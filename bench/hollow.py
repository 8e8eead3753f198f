"""Run PyTorch code at any size without computing: large tensors are allocated and counted, but never touched.

Untouched pages take no memory, so one process can hold a rank of a 70B model. Small tensors are computed as usual,
which lets DeepSpeed and transformers read the values that steer them. Of the kernels' own workspaces, only that of
flash attention is counted.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import GraphModule
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_map_only, tree_unflatten

_LARGE = 1 << 20
_BLOCK = 512  # The CUDA allocator rounds each tensor up to this.
_MAY_OUTGROW_INPUTS = ("new_", "mm", "addmm", "bmm", "_scaled_mm", "_flash")


def _is_large(tensor: Tensor) -> bool:
    return tensor.untyped_storage().nbytes() >= _LARGE


def _tensors(*trees: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def _like(tensor: Tensor, device: str) -> Tensor:
    made = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    if made.dtype in (torch.int32, torch.int64):
        return made.zero_()  # Zero is a valid index.
    return made if _is_large(made) else made.fill_(made.is_floating_point())  # One can be divided by.


class _Layout(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype


@functools.lru_cache(maxsize=None, typed=True)
def _on_meta(operator: OpOverload, structure: TreeSpec, *layouts: object) -> tuple[list[object], Any]:
    """An operator's flat inputs and its results. Meta kernels are slow, and every layer repeats the same calls."""
    leaves = [
        torch.empty_strided(leaf.shape, leaf.stride, dtype=leaf.dtype, device="meta")
        if isinstance(leaf, _Layout)
        else leaf
        for leaf in layouts
    ]
    args, kwargs = tree_unflatten(leaves, structure)
    if any(argument.name == "device" for argument in operator._schema.arguments):
        kwargs["device"] = torch.device("meta")
    return leaves, operator(*args, **kwargs)


def _without_computing(operator: OpOverload, args: Any, kwargs: dict[str, object]) -> Any:
    leaves, structure = tree_flatten((args, kwargs))
    layouts = (_Layout(leaf.shape, leaf.stride(), leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
    stand_ins, results = _on_meta(operator, structure, *layouts)
    originals = dict(zip(map(id, stand_ins), leaves, strict=True))
    return tree_map_only(
        Tensor, lambda made: originals[id(made)] if id(made) in originals else _like(made, "cpu"), results
    )


def _may_outgrow(operator: OpOverload, inputs: list[Tensor]) -> bool:
    broadcasts = torch.Tag.pointwise in operator.tags and len({tensor.shape for tensor in inputs if tensor.dim()}) > 1
    is_expanded = any(tensor.nbytes >= _LARGE for tensor in inputs)
    return broadcasts or is_expanded or operator.__name__.startswith(_MAY_OUTGROW_INPUTS)


def _run(operator: OpOverload, args: Any, kwargs: dict[str, object]) -> Any:
    inputs = _tensors(args, kwargs)
    is_on_meta = any(tensor.is_meta for tensor in inputs) or kwargs.get("device") == torch.device("meta")
    if is_on_meta or operator.is_view or torch.Tag.inplace_view in operator.tags or operator.namespace == "profiler":
        return operator(*args, **kwargs)
    if operator is torch.ops.aten._unsafe_view.default:
        return operator(*args, **kwargs)
    if operator.namespace == "c10d":  # The fake group copies inputs to outputs, so it gets nothing to copy.
        if operator is torch.ops.c10d.alltoall_base_.default:
            output, sent, group, _, _, *others = args
            return operator(output.new_empty(0), sent.new_empty(0), group, [], [], *others, **kwargs)
        args = tree_map_only(
            Tensor, lambda tensor: tensor.new_empty(0) if any(map(_is_large, inputs)) else tensor, args
        )
        return operator(*args, **kwargs)
    if operator is torch.ops.aten._scaled_mm.out:  # Only the form without `out` has a meta kernel to check the shapes.
        others = {name: value for name, value in kwargs.items() if name != "out"}
        _without_computing(torch.ops.aten._scaled_mm.default, args, others)
        return kwargs["out"]
    if operator is torch.ops.aten._local_scalar_dense.default:
        return 0 if _is_large(args[0]) else operator(*args)
    if any(map(_is_large, inputs)) or not inputs or _may_outgrow(operator, inputs):
        results = _without_computing(operator, args, kwargs)
        if any(map(_is_large, _tensors(inputs, results))) or operator.__name__.startswith("_flash"):
            return results
    return operator(*args, **kwargs)


def _workspace(operator: OpOverload, args: Any) -> int:
    """FlashAttention-2's backward pass sums the queries' gradient in fp32, and has the keys' for each query head."""
    if operator is not torch.ops.aten._flash_attention_backward.default:
        return 0
    _, query, key, *_ = args
    groups = query.shape[-2] // key.shape[-2]
    for_each_query_head = 2 * groups * key.nbytes if groups > 1 else 0
    return int(4 * query.numel() + for_each_query_head)


class Hollow(TorchDispatchMode):
    """Tracks the bytes of all tensors that are alive, and their peak."""

    def __init__(self) -> None:
        super().__init__()
        self.alive = self.peak = 0
        self.host = 0
        self.is_counting = self.is_hollow = True
        self.known: set[int] = set()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, operator: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> Any:
        results = _run(operator, args, kwargs or {}) if self.is_hollow else operator(*args, **kwargs or {})
        if self.is_counting:
            self.count(results)
            self.peak = max(self.peak, self.alive + _workspace(operator, args))
        return results

    def count(self, results: object) -> None:
        for storage in (tensor.untyped_storage() for tensor in _tensors(results) if not tensor.is_meta):
            if id(storage) not in self.known:
                size = -(-storage.nbytes() // _BLOCK) * _BLOCK
                self.known.add(id(storage))
                self.alive += size
                weakref.finalize(storage, self._freed, id(storage), size)
        self.peak = max(self.peak, self.alive)

    def _freed(self, key: int, size: int) -> None:
        self.known.discard(key)
        self.alive -= size

    def on_host(self, allocate: Callable[..., Tensor], *args: object) -> Tensor:
        """Allocate a tensor that lasts to the end, and count it as `host` memory."""
        self.is_counting = False
        tensor = allocate(*args)
        self.is_counting = True
        self.known.add(id(tensor.untyped_storage()))
        weakref.finalize(tensor.untyped_storage(), self.known.discard, id(tensor.untyped_storage()))
        self.host += tensor.nbytes
        return tensor

    def take_peak(self) -> int:
        """The peak since the last call."""
        peak, self.peak = self.peak, self.alive
        return peak

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """For a check that compares values."""
        self.is_hollow = False
        try:
            yield
        finally:
            self.is_hollow = True

    def as_compiled(self, graph: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        """A compiler for AOTAutograd. As in a fused kernel, only the graph's outputs take memory."""

        def kernel(inputs: list[Any]) -> Any:
            self.is_counting = False
            results = graph(*inputs)
            self.is_counting = True
            self.count(results)
            inputs.clear()
            return results

        kernel._boxed_call = True  # type: ignore[attr-defined]
        return kernel
