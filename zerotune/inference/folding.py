"""Fold LoRA into copies of the base weights while sampling, so that a decoding step has one matmul per module."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zerotune.distributed import patches
from zerotune.model.structure.skeleton import decoder_layers
from zerotune.model.transforms.linear import linear_modules, projection_of


def _folded_forward(weight: Tensor, bias: Tensor | None, _: Callable[..., Tensor], hidden: Tensor) -> Tensor:
    return F.linear(hidden, weight, bias)


@contextlib.contextmanager
def folded(model: nn.Module) -> Iterator[None]:
    """The weights must be whole. The model's own stay untouched, since undoing a merge would not restore their bits."""
    with contextlib.ExitStack() as stack:
        for layer in decoder_layers(model):
            for module in linear_modules(layer):
                weight, bias, _, adapter, dequantize, to_fp8 = projection_of(module)
                if adapter is None or dequantize or to_fp8:
                    continue
                # The sum is taken in fp32, so that it is rounded only once.
                merged = torch.addmm(weight.float(), adapter.b.float(), adapter.a.float(), alpha=adapter.scale)
                copy = nn.Parameter(merged.to(weight.dtype), requires_grad=False)
                stack.enter_context(patches.forward_wrapped(module, functools.partial(_folded_forward, copy, bias)))
        yield
