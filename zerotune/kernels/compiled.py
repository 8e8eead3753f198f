"""Pure tensor functions, compiled once for any number of tokens.

Only functions without gradients are compiled, and a backward pass is one more such function. So a kernel is the same
with and without gradients, ZeRO-3's hooks stay outside the graphs, and what autograd saves is not left to the compiler.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

INDUCTOR_OPTIONS: dict[str, Any] = {
    # The mixed-order reduction would compile a norm's backward pass again at certain token counts.
    "triton.mix_order_reduction": False,
    # Otherwise Inductor times several block sizes for a reduction, so the order of its sum may change on a resume.
    "deterministic": True,
}
_MOST_GRAPHS = 128
"""A function has a graph for each width, dtype and constant that it is called with."""


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False, options=INDUCTOR_OPTIONS)


def run_compiled(function: Callable[..., Any], *arguments: object) -> Any:
    """Call the function as fused kernels, without gradients.

    The first dimension of a tensor counts tokens, unless the tensor has only one dimension, as a norm's weight does.
    """
    # Detaching makes new tensor objects, so that a graph is not tied to a parameter whose storage ZeRO-3 swaps.
    arguments = tuple(value.detach() if isinstance(value, Tensor) else value for value in arguments)
    per_token = [value for value in arguments if isinstance(value, Tensor) and value.dim() > 1]
    with torch.no_grad():
        # Dynamo would compile a graph of its own for a single token, and meta tensors have no kernels to fuse.
        if len(per_token[0]) < 2 or per_token[0].is_meta:
            return function(*arguments)
        for tensor in per_token:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        with torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS):
            return _compiled(function)(*arguments)


def _gradients(
    function: Callable[..., tuple[Tensor, ...]], wanted: tuple[bool, ...], *arguments: Any
) -> tuple[Tensor, ...]:
    """The gradients of the `wanted` inputs. The arguments are the inputs, and then the outputs' gradients."""
    inputs = arguments[: len(wanted)]
    upstream = arguments[len(wanted) :]

    def of_wanted(*variables: Tensor) -> tuple[Tensor, ...]:
        # `vjp` differentiates all of a function's arguments, so the other inputs are filled in here.
        remaining = iter(variables)
        all_inputs = []
        for index, value in enumerate(inputs):
            if wanted[index]:
                all_inputs.append(next(remaining))
            else:
                all_inputs.append(value)
        return function(*all_inputs)

    variables = [value for index, value in enumerate(inputs) if wanted[index]]
    backward = torch.func.vjp(of_wanted, *variables)[1]
    return backward(upstream)


def run_backward(
    function: Callable[..., tuple[Tensor, ...]],
    inputs: Sequence[object],
    wanted: tuple[bool, ...],
    upstream: Sequence[Tensor],
) -> list[Tensor | None]:
    """The gradient of each input that is `wanted`, from those of the function's outputs, as fused kernels."""
    gradients = iter(run_compiled(_gradients, function, wanted, *inputs, *upstream))
    return [next(gradients) if is_wanted else None for is_wanted in wanted]


class _Fused(torch.autograd.Function):
    """Saves only the inputs. The backward kernel recomputes what else it needs, which is cheaper than reading it."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., tuple[Tensor, ...]], *inputs: object) -> tuple[Tensor, ...]:
        ctx.function = function
        # Only tensors can be saved, so the inputs go into two lists, each with None in the other's places.
        tensors: list[Tensor | None] = []
        ctx.constants = []
        for value in inputs:
            if isinstance(value, Tensor):
                tensors.append(value)
                ctx.constants.append(None)
            else:
                tensors.append(None)
                ctx.constants.append(value)
        ctx.save_for_backward(*tensors)
        return run_compiled(function, *inputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs = []
        for tensor, constant in zip(ctx.saved_tensors, ctx.constants, strict=True):
            inputs.append(constant if tensor is None else tensor)
        return None, *run_backward(ctx.function, inputs, ctx.needs_input_grad[1:], upstream)


def run_fused(function: Callable[..., tuple[Tensor, ...]], *inputs: object) -> tuple[Tensor, ...]:
    """`run_compiled` with gradients, for a function that returns a tuple of tensors."""
    return _Fused.apply(function, *inputs)
