"""Attention over a prefix tree: run the calls of a schedule, and merge their results.

Softmax attention over two sets of keys is the mean of the two outputs, weighted by exp(log-sum-exp). An attention sink
is one more such set, with a single logit and an output of zero, so every back end supports sinks.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zerotune.attention.base import QKV, Attended, AttentionVariant, Backend
from zerotune.packing.schedule import AttentionSchedule, Call, Copies, Reach

_FEW_COPIES = 1.125


def _take(tensor: Tensor, slots: slice | Tensor) -> Tensor:
    return tensor[slots] if isinstance(slots, slice) else tensor.index_select(0, slots)


def _of_call(operands: QKV, call: Call) -> QKV:
    return QKV(*map(_take, operands, (call.queries, call.keys, call.keys)))


def _merge(output: Tensor, lse: Tensor, slots: slice | Tensor, part: Attended) -> None:
    before = _take(lse, slots)
    output[slots] = _take(output, slots).lerp_(part.output.float(), (part.lse - before).sigmoid()[..., None])
    lse[slots] = torch.logaddexp(before, part.lse)


def _summed_over_copies(gradient: Tensor, copies: Copies) -> Tensor:
    """The gradient of each of the row's keys or values. It takes one pass, sums in fp32, and uses no atomics."""
    return F.embedding_bag(copies.places, gradient.flatten(1), copies.starts, mode="sum").unflatten(
        1, gradient.shape[1:]
    )


class _TreeAttention(torch.autograd.Function):
    """Saves only the row's own tensors. The keys that a call copies are copied again in the backward pass,
    unless there are hardly more of them than the row has."""

    @staticmethod
    def forward(
        ctx: Any,
        backends: Sequence[Backend],
        calls: Sequence[Call],
        variant: AttentionVariant,
        sinks: Tensor | None,
        *tensors: Tensor,
    ) -> Tensor:
        operands, rng = QKV(*tensors), []
        if len(calls) == 1 and sinks is None:
            own = _of_call(operands, calls[0])
            output, lse, own_rng = backends[0].forward(own, calls[0], variant)
            rng.append(own_rng)
            if calls[0].copies and len(own.key) <= _FEW_COPIES * len(operands.key):
                # The copies are saved in place of the row's keys, so the backward pass takes them as they are.
                operands = own
                calls = [replace(calls[0], keys=slice(0, len(own.key)))]
        else:
            lse = operands.query.new_empty(operands.query.shape[:2], dtype=torch.float32)
            output = lse.new_empty(*lse.shape, operands.value.shape[-1])
            for backend, call in zip(backends, calls, strict=True):
                part = backend.forward(_of_call(operands, call), call, variant)
                rng.append(part.rng)
                if call.causal:
                    output[call.queries], lse[call.queries] = part.output, part.lse
                else:
                    _merge(output, lse, call.queries, part)
            if sinks is not None:
                output, lse = output.mul_((lse - sinks).sigmoid()[..., None]), torch.logaddexp(lse, sinks)
            output = output.to(operands.value.dtype)
        ctx.steps = list(zip(backends, calls, rng, strict=True))
        ctx.variant = variant
        ctx.save_for_backward(output, lse, sinks, *operands)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        output, lse, sinks, *tensors = ctx.saved_tensors
        operands, upstream = QKV(*tensors), upstream.contiguous()

        def gradients_of(backend: Backend, call: Call, rng: Sequence[Tensor]) -> Sequence[Tensor]:
            merged = Attended(_take(output, call.queries), _take(lse, call.queries), rng)
            own = _of_call(operands, call)
            return backend.backward(_take(upstream, call.queries), own, merged, call, ctx.variant)

        first = ctx.steps[0][1]
        has_every_key_once = isinstance(first.keys, slice) and first.keys == slice(0, len(operands.key))
        totals: Sequence[Tensor]
        if first.copies:
            to_query, *to_copies = gradients_of(*ctx.steps[0])
            totals = [to_query, *(_summed_over_copies(gradient, first.copies) for gradient in to_copies)]
        elif len(ctx.steps) == 1 and has_every_key_once:
            totals = gradients_of(*ctx.steps[0])
        else:
            totals = [torch.zeros_like(operand, dtype=torch.float32) for operand in operands]
            for backend, call, rng in ctx.steps:
                places = (call.queries, call.keys, call.keys)
                for total, slots, part in zip(totals, places, gradients_of(backend, call, rng), strict=True):
                    if isinstance(slots, slice):
                        total[slots].add_(part)
                    else:
                        total.index_add_(0, slots, part.float())
        to_sinks = None
        if sinks is not None:
            to_sinks = -((sinks - lse).exp() * (upstream.float() * output).sum(-1)).sum(0)
        return None, None, None, to_sinks, *(total.to(operands.query.dtype) for total in totals)


def tree_attention(
    backend: Backend,
    operands: QKV,
    schedule: AttentionSchedule,
    variant: AttentionVariant,
    sinks: Tensor | None = None,
    dense_backend: Backend | None = None,
) -> Tensor:
    """Each token attends to the path that leads to it. Returns [tokens, heads, size].

    `sinks` has one logit per head, which takes part in the softmax but has no value vector.
    `dense_backend` takes the large blocks of long spans, if it supports the variant.
    """
    if variant.window and variant.window >= schedule.longest:
        variant = variant._replace(window=None)
    if variant.chunk and variant.chunk >= schedule.longest:
        variant = variant._replace(chunk=None)
    if sinks is not None:
        sinks = sinks.to(torch.float32, copy=True)  # ZeRO-3 empties the parameter itself between the two passes.
    if schedule.piece:
        sizes = [operand.shape[-1] for operand in operands[1:]]
        operands = QKV(operands.query, *schedule.piece.whole(torch.cat(operands[1:], -1)).split(sizes, -1))
    tensors = (operand.contiguous() for operand in operands)
    has_dense_kernel = dense_backend is not None and dense_backend.accepts(operands, variant)
    calls = schedule.calls(Reach(variant.window, variant.chunk, has_dense_kernel))
    backends = [dense_backend if call.is_dense else backend for call in calls]
    return _TreeAttention.apply(backends, calls, variant, sinks, *tensors)
