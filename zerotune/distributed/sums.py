"""A sum over a group of ranks that autograd can differentiate, for use in the middle of a forward pass."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zerotune.distributed import groups

_Summing = Callable[[Tensor, torch.dtype, int], Tensor]


def _all_reduced(tensor: Tensor, dtype: torch.dtype, group_size: int) -> Tensor:
    total = tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)
    dist.all_reduce(total, group=groups.of_size(group_size))
    return total.to(tensor.dtype)


_forward_sum = ContextVar[_Summing]("forward_sum", default=_all_reduced)


@contextlib.contextmanager
def _summing_with(function: _Summing) -> Iterator[None]:
    token = _forward_sum.set(function)
    try:
        yield
    finally:
        _forward_sum.reset(token)


def recorded_and_replayed() -> tuple[contextlib.AbstractContextManager[None], contextlib.AbstractContextManager[None]]:
    """Contexts for a checkpointed layer's forward pass and its recomputation, which then waits for no other rank."""
    totals: list[Tensor] = []

    def record(tensor: Tensor, dtype: torch.dtype, group_size: int) -> Tensor:
        totals.append(_all_reduced(tensor, dtype, group_size))
        return totals[-1].detach()

    return _summing_with(record), _summing_with(lambda *_: totals.pop(0))


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group_size: int) -> Tensor:
        ctx.group_size = group_size
        return _forward_sum.get()(tensor, tensor.dtype, group_size)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        # Each rank holds a part of the gradient. They are added in fp32, whatever the run's precision.
        return _all_reduced(upstream, torch.float32, ctx.group_size), None


def summed_over_ranks(tensor: Tensor, group_size: int) -> Tensor:
    """Each rank's tensor gets the gradients of all the group's losses, so every rank must run the backward pass too."""
    return _Sum.apply(tensor, group_size)


def joined_over_ranks(own: Tensor, start: int, length: int, group_size: int) -> Tensor:
    """A tensor of `length` rows, of which each rank has some consecutive ones. This rank's begin at `start`."""
    zeros_before = own.new_zeros(start, *own.shape[1:])
    zeros_after = own.new_zeros(length - start - len(own), *own.shape[1:])
    # Each rank has zeros where the others have their rows, so the sum all-gathers parts of any lengths.
    return summed_over_ranks(torch.cat([zeros_before, own, zeros_after]), group_size)
