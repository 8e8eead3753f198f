"""Attention over a prefix tree: run the calls of a schedule, and merge their results.

Softmax attention over two sets of keys is the mean of the two outputs, weighted by exp(log-sum-exp). An attention sink
is one more such set, with a single logit and an output of zero, so every back end supports sinks.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from zerotune.attention.base import Attended, AttentionVariant, Backend, Operands
from zerotune.packing.schedule import Call, Schedule


def _take(tensor: Tensor, slots: slice | Tensor) -> Tensor:
    return tensor[slots] if isinstance(slots, slice) else tensor.index_select(0, slots)


def _of_call(operands: Operands, call: Call) -> Operands:
    return Operands(*map(_take, operands, (call.queries, call.keys, call.keys)))


def _merge(output: Tensor, lse: Tensor, slots: slice | Tensor, part: Attended) -> None:
    before = _take(lse, slots)
    output[slots] = _take(output, slots).lerp_(part.output.float(), (part.lse - before).sigmoid()[..., None])
    lse[slots] = torch.logaddexp(before, part.lse)


class _TreeAttention(torch.autograd.Function):
    """Saves only the row's own tensors. The keys that a call copies are copied again in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        calls: Sequence[Call],
        variant: AttentionVariant,
        sinks: Tensor | None,
        *tensors: Tensor,
    ) -> Tensor:
        operands, rng = Operands(*tensors), []
        if len(calls) == 1 and sinks is None:
            output, lse, own_rng = backend.forward(_of_call(operands, calls[0]), calls[0], variant)
            rng.append(own_rng)
        else:
            lse = operands.query.new_empty(operands.query.shape[:2], dtype=torch.float32)
            output = lse.new_empty(*lse.shape, operands.value.shape[-1])
            for call in calls:
                part = backend.forward(_of_call(operands, call), call, variant)
                rng.append(part.rng)
                if call.causal:
                    output[call.queries], lse[call.queries] = part.output, part.lse
                else:
                    _merge(output, lse, call.queries, part)
            if sinks is not None:
                output, lse = output.mul_((lse - sinks).sigmoid()[..., None]), torch.logaddexp(lse, sinks)
            output = output.to(operands.value.dtype)
        ctx.backend, ctx.calls, ctx.variant, ctx.rng = backend, calls, variant, rng
        ctx.save_for_backward(output, lse, sinks, *operands)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        output, lse, sinks, *tensors = ctx.saved_tensors
        operands, upstream = Operands(*tensors), upstream.contiguous()

        def gradients_of(call: Call, rng: Sequence[Tensor]) -> Sequence[Tensor]:
            merged = Attended(_take(output, call.queries), _take(lse, call.queries), rng)
            own = _of_call(operands, call)
            return ctx.backend.backward(_take(upstream, call.queries), own, merged, call, ctx.variant)

        keys = ctx.calls[0].keys
        if len(ctx.calls) == 1 and isinstance(keys, slice) and keys == slice(0, len(operands.key)):
            totals = gradients_of(ctx.calls[0], ctx.rng[0])
        else:
            totals = [torch.zeros_like(operand, dtype=torch.float32) for operand in operands]
            for call, rng in zip(ctx.calls, ctx.rng, strict=True):
                places = (call.queries, call.keys, call.keys)
                for total, slots, part in zip(totals, places, gradients_of(call, rng), strict=True):
                    if isinstance(slots, slice):
                        total[slots].add_(part)
                    else:
                        total.index_add_(0, slots, part.float())
        to_sinks = None
        if sinks is not None:
            to_sinks = -((sinks - lse).exp() * (upstream.float() * output).sum(-1)).sum(0)
        return None, None, None, to_sinks, *(total.to(operands.query.dtype) for total in totals)


def tree_attention(
    backend: Backend, operands: Operands, schedule: Schedule, variant: AttentionVariant, sinks: Tensor | None = None
) -> Tensor:
    """Each token attends to the path that leads to it. Returns [tokens, heads, size].

    `sinks` has one logit per head, which takes part in the softmax but has no value vector.
    """
    if variant.window and variant.window >= schedule.longest:
        variant = variant._replace(window=None)
    if variant.chunk and variant.chunk >= schedule.longest:
        variant = variant._replace(chunk=None)
    if sinks is not None:
        sinks = sinks.to(torch.float32, copy=True)  # ZeRO-3 empties the parameter itself between the two passes.
    if schedule.piece:
        sizes = [operand.shape[-1] for operand in operands[1:]]
        operands = Operands(operands.query, *schedule.piece.whole(torch.cat(operands[1:], -1)).split(sizes, -1))
    tensors = (operand.contiguous() for operand in operands)
    return _TreeAttention.apply(backend, schedule.calls(variant.window, variant.chunk), variant, sinks, *tensors)
