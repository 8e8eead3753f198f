"""A sum over all ranks that autograd can differentiate, for use in the middle of a forward pass."""

import functools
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


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return _all_reduced(tensor, tensor.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return _all_reduced(upstream, torch.float32)


def summed_over_ranks(tensor: Tensor) -> Tensor:
    """Each rank's tensor gets the gradients of all ranks' losses, so every rank must run the backward pass too."""
    return _Sum.apply(tensor)
