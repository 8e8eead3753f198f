"""Linear layers that read one input, with their LoRA adapters, as a single operation.

peft computes `x W' + (x A') B' * s`, which passes over the wide output five times, and autograd then adds one input
gradient for each matmul. Here the low-rank product is written first, and the base matmul adds to it as it writes its
own result. The backward pass accumulates all input gradients in the same way. Layers with one input, such as query,
key and value, also share the matmul with their stacked A matrices, and the one for those matrices' gradients.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zerotune.kernels import fp8


class LoraFactors(NamedTuple):
    """A LoRA adapter."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float
    dropout: float


class Projection(NamedTuple):
    """A linear layer. It holds the parameters themselves, which ZeRO-3 gathers again for the backward pass."""

    weight: Tensor
    bias: Tensor | None
    width: int
    """The number of outputs."""
    adapter: LoraFactors | None = None
    dequantize: Callable[[Tensor], Tensor] | None = None
    """For a weight in 4 bits."""
    to_fp8: fp8.Quantizer | None = None
    """With it, the matmuls with the weight run in fp8. The adapter and the weight's own gradient never do."""

    def matrix(self) -> Tensor:
        """The [outputs, inputs] weight."""
        if self.dequantize:
            return self.dequantize(self.weight)
        return self.weight

    def parameters(self) -> tuple[Tensor | None, ...]:
        """The weight, the bias, A and B."""
        if self.adapter is None:
            return self.weight, self.bias, None, None
        return self.weight, self.bias, self.adapter.a, self.adapter.b


# These are the places in `Projection.parameters`.
_PARAMETER_COUNT = 4
_WEIGHT, _BIAS, _A, _B = range(_PARAMETER_COUNT)


class _Stack(NamedTuple):
    """Adapters that read the same values, by the index of their projection."""

    adapters: dict[int, LoraFactors]

    def a(self) -> Tensor:
        """The [ranks, inputs] stack of the A matrices."""
        matrices = [adapter.a for adapter in self.adapters.values()]
        if len(matrices) > 1:
            return torch.cat(matrices)
        return matrices[0]

    def split(self, stacked: Tensor, dim: int) -> Iterator[tuple[int, LoraFactors, Tensor]]:
        """Each adapter's part of a tensor that has all their ranks along this dimension."""
        ranks = [len(adapter.a) for adapter in self.adapters.values()]
        parts = stacked.split(ranks, dim)
        return zip(self.adapters.keys(), self.adapters.values(), parts, strict=True)

    @property
    def dropout(self) -> float:
        return next(iter(self.adapters.values())).dropout


class _LowRank(NamedTuple):
    """What the forward pass has computed for a stack."""

    inputs: Tensor  # [tokens, inputs], after dropout
    kept: Tensor | None  # The dropout mask.
    values: Tensor  # [tokens, ranks]


def _stacks(projections: Sequence[Projection]) -> list[_Stack]:
    adapters = {index: projection.adapter for index, projection in enumerate(projections) if projection.adapter}
    if not adapters:
        return []
    if any(adapter.dropout for adapter in adapters.values()):
        # As in peft, each adapter draws its own mask.
        return [_Stack({index: adapter}) for index, adapter in adapters.items()]
    return [_Stack(adapters)]


def _low_rank(rows: Tensor, stack: _Stack) -> _LowRank:
    kept = None
    if stack.dropout:
        rows, kept = torch.native_dropout(rows, stack.dropout, train=True)
    return _LowRank(rows, kept, rows @ stack.a().T)


def _scaled_product(left: Tensor, right: Tensor, scale: float) -> Tensor:
    """The matmul applies the scale as it writes its result."""
    return left.new_empty(len(left), right.shape[1]).addmm_(left, right, beta=0, alpha=scale)


def _fill(
    outputs: Sequence[Tensor], rows: Tensor, projections: Sequence[Projection], low_ranks: dict[int, Tensor]
) -> None:
    """The forward pass's wide matmuls."""
    rows_in_fp8 = None
    for index, (output, projection) in enumerate(zip(outputs, projections, strict=True)):
        adapter = projection.adapter
        if projection.to_fp8:
            # An fp8 matmul cannot add to its output, so it comes first.
            rows_in_fp8 = rows_in_fp8 or projection.to_fp8(rows)
            fp8.matmul(rows_in_fp8, projection.to_fp8(projection.matrix()), output)
            if projection.bias is not None:
                output.add_(projection.bias)
            if adapter:
                output.addmm_(low_ranks[index], adapter.b.T, alpha=adapter.scale)
        elif adapter:
            _linear(low_ranks[index], adapter.b, projection.bias, adapter.scale, output)
            output.addmm_(rows, projection.matrix().T)
        else:
            _linear(rows, projection.matrix(), projection.bias, 1.0, output)


def _linear(rows: Tensor, matrix: Tensor, bias: Tensor | None, scale: float, output: Tensor) -> None:
    if bias is None:
        output.addmm_(rows, matrix.T, beta=0, alpha=scale)
    else:
        torch.addmm(bias, rows, matrix.T, alpha=scale, out=output)


def _add_through_adapters(total: Tensor | None, to_low_rank: Tensor, stack: _Stack, kept: Tensor | None) -> Tensor:
    """Add a stack's part of the input gradient to the total so far."""
    # Dropout has scaled the inputs that it kept by 1 / (1 - p).
    part = _scaled_product(to_low_rank, stack.a(), 1 / (1 - stack.dropout))  # [tokens, inputs]
    if total is None:
        if kept is not None:
            part.mul_(kept)
        return part
    if kept is None:
        return total.add_(part)
    return total.addcmul_(part, kept)


def _add_through_weight(total: Tensor | None, upstream: Tensor, projection: Projection) -> Tensor:
    """Add a base matmul's part of the input gradient to the total so far."""
    matrix = projection.matrix()
    if projection.to_fp8:
        part = upstream.new_empty(len(upstream), matrix.shape[1])
        fp8.matmul(projection.to_fp8(upstream), projection.to_fp8(matrix.T), part)
        if total is None:
            return part
        return total.add_(part)
    if total is None:
        return upstream @ matrix
    return total.addmm_(upstream, matrix)


class _Projections(torch.autograd.Function):
    """The forward pass only saves tensors and allocates the outputs, which `project` then fills.

    Gradient checkpointing stops recomputing once the last tensor has been saved. This order lets it skip the layer's
    last matmul, which is a quarter of its work.
    """

    @staticmethod
    def forward(
        ctx: Any, projections: Sequence[Projection], low_ranks: Sequence[_LowRank], rows: Tensor, *_: Tensor | None
    ) -> tuple[Tensor, ...]:
        ctx.projections = projections
        trains_a_weight = any(projection.weight.requires_grad for projection in projections)
        saved: list[Tensor | None] = []
        for low_rank in low_ranks:
            saved.extend(low_rank)
        # Only a weight's gradient reads these rows. Each stack has saved its inputs itself.
        ctx.save_for_backward(rows if trains_a_weight else None, *saved)
        return tuple(rows.new_empty(len(rows), projection.width) for projection in projections)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        projections = ctx.projections
        rows, *saved = ctx.saved_tensors
        wants_rows = ctx.needs_input_grad[2]
        to_rows = None
        to_parameters: list[list[Tensor | None]] = [[None] * _PARAMETER_COUNT for _ in projections]

        saved_per_stack = len(_LowRank._fields)
        for number, stack in enumerate(_stacks(projections)):
            start = number * saved_per_stack
            low_rank = _LowRank(*saved[start : start + saved_per_stack])
            to_low_rank = torch.empty_like(low_rank.values)  # [tokens, ranks]
            for index, adapter, part in stack.split(to_low_rank, dim=1):
                part.addmm_(upstream[index], adapter.b, beta=0, alpha=adapter.scale)
            for index, adapter, values in stack.split(low_rank.values, dim=1):
                to_parameters[index][_B] = _scaled_product(upstream[index].T, values, adapter.scale)
            # One [ranks, inputs] matmul gives the gradients of all the stack's A matrices.
            for index, _, to_a in stack.split(to_low_rank.T @ low_rank.inputs, dim=0):
                to_parameters[index][_A] = to_a
            if wants_rows:
                to_rows = _add_through_adapters(to_rows, to_low_rank, stack, low_rank.kept)

        for projection, to_output, gradients in zip(projections, upstream, to_parameters, strict=True):
            if wants_rows:
                to_rows = _add_through_weight(to_rows, to_output, projection)
            if projection.weight.requires_grad:
                gradients[_WEIGHT] = to_output.T @ rows
            if projection.bias is not None and projection.bias.requires_grad:
                gradients[_BIAS] = to_output.sum(0)
        return None, None, to_rows, *itertools.chain.from_iterable(to_parameters)


def project(hidden: Tensor, projections: Sequence[Projection]) -> list[Tensor]:
    """The output of each projection for the same [..., inputs] tensor."""
    rows = hidden.reshape(-1, hidden.shape[-1])  # [tokens, inputs]
    stacks = _stacks(projections)
    with torch.no_grad():
        low_ranks = [_low_rank(rows, stack) for stack in stacks]
    # Autograd tracks only a function's tensor arguments, so the parameters are passed again on their own.
    parameters: list[Tensor | None] = []
    for projection in projections:
        parameters.extend(projection.parameters())
    outputs = _Projections.apply(projections, low_ranks, rows, *parameters)

    with torch.no_grad():
        by_projection = {}
        for stack, low_rank in zip(stacks, low_ranks, strict=True):
            for index, _, values in stack.split(low_rank.values, dim=1):
                by_projection[index] = values
        _fill([output.detach() for output in outputs], rows, projections, by_projection)
    return [output.view(*hidden.shape[:-1], output.shape[1]) for output in outputs]
