"""A sum over all ranks that autograd can differentiate, for use in the middle of a forward pass."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zerotune.distributed import gloo


@functools.cache
def group() -> gloo.Group:
    """A process group for these sums alone. In the default one, each would wait behind ZeRO-3's prefetches."""
    from deepspeed.constants import default_pg_timeout

    if dist.get_backend() == "gloo" or dist.get_world_size() == 1:
        return gloo.new_group()
    return dist.new_group(timeout=default_pg_timeout)


def _all_reduced(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    total = tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)
    dist.all_reduce(total, group=group())
    return total.to(tensor.dtype)


_forward_sum = ContextVar[Callable[[Tensor, torch.dtype], Tensor]]("forward_sum", default=_all_reduced)


@contextlib.contextmanager
def _summing_with(function: Callable[[Tensor, torch.dtype], Tensor]) -> Iterator[None]:
    token = _forward_sum.set(function)
    try:
        yield
    finally:
        _forward_sum.reset(token)


def recorded_and_replayed() -> tuple[contextlib.AbstractContextManager[None], contextlib.AbstractContextManager[None]]:
    """Contexts for a checkpointed layer's forward pass and its recomputation, which then waits for no other rank."""
    totals: list[Tensor] = []

    def record(tensor: Tensor, dtype: torch.dtype) -> Tensor:
        totals.append(_all_reduced(tensor, dtype))
        return totals[-1].detach()

    return _summing_with(record), _summing_with(lambda *_: totals.pop(0))


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return _forward_sum.get()(tensor, tensor.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        # Each rank holds a part of the gradient. They are added in fp32, whatever the run's precision.
        return _all_reduced(upstream, torch.float32)


def summed_over_ranks(tensor: Tensor) -> Tensor:
    """Each rank's tensor gets the gradients of all ranks' losses, so every rank must run the backward pass too."""
    return _Sum.apply(tensor)
