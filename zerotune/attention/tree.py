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
"""A call's copied keys are saved for the backward pass if they are at most this many times the row's keys."""


def _take(tensor: Tensor, slots: slice | Tensor) -> Tensor:
    if isinstance(slots, slice):
        return tensor[slots]
    return tensor.index_select(0, slots)


def _of_call(operands: QKV, call: Call) -> QKV:
    return QKV(_take(operands.query, call.queries), _take(operands.key, call.keys), _take(operands.value, call.keys))


def _merge(output: Tensor, lse: Tensor, slots: slice | Tensor, part: Attended) -> None:
    """Add one more set of keys to the `output` and the `lse` of these queries, in place."""
    before = _take(lse, slots)
    # The part's share of the softmax is exp(part) / (exp(before) + exp(part)), which is sigmoid(part - before).
    output[slots] = _take(output, slots).lerp_(part.output.float(), (part.lse - before).sigmoid()[..., None])
    lse[slots] = torch.logaddexp(before, part.lse)


def _summed_over_copies(gradient: Tensor, copies: Copies) -> Tensor:
    """The gradient of each of the row's keys or values. It takes one pass, sums in fp32, and uses no atomics."""
    summed = F.embedding_bag(copies.places, gradient.flatten(1), copies.starts, mode="sum")  # [tokens, heads x size]
    return summed.unflatten(1, gradient.shape[1:])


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
        operands = QKV(*tensors)
        rng = []
        if len(calls) == 1 and sinks is None:
            # With nothing to merge, the kernel's output is the result, and no fp32 copy of it is needed.
            call = calls[0]
            call_operands = _of_call(operands, call)
            output, lse, call_rng = backends[0].forward(call_operands, call, variant)
            rng.append(call_rng)
            if call.copies and len(call_operands.key) <= _FEW_COPIES * len(operands.key):
                # The copies are saved in place of the row's keys, so the backward pass takes them as they are.
                operands = call_operands
                calls = [replace(call, keys=slice(0, len(call_operands.key)))]
        else:
            # The causal calls write each query once before any other call has it, so these need not be initialized.
            lse = operands.query.new_empty(operands.query.shape[:2], dtype=torch.float32)
            output = lse.new_empty(*lse.shape, operands.value.shape[-1])
            for backend, call in zip(backends, calls, strict=True):
                part = backend.forward(_of_call(operands, call), call, variant)
                rng.append(part.rng)
                if call.causal:
                    output[call.queries] = part.output
                    lse[call.queries] = part.lse
                else:
                    _merge(output, lse, call.queries, part)
            if sinks is not None:
                # A sink's output is zero, so merging it only scales the output by the keys' share of the softmax.
                output.mul_((lse - sinks).sigmoid()[..., None])
                lse = torch.logaddexp(lse, sinks)
            output = output.to(operands.value.dtype)
        ctx.steps = list(zip(backends, calls, rng, strict=True))
        ctx.variant = variant
        ctx.save_for_backward(output, lse, sinks, *operands)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        output, lse, sinks, *tensors = ctx.saved_tensors
        operands = QKV(*tensors)
        upstream = upstream.contiguous()

        def gradients_of(backend: Backend, call: Call, rng: Sequence[Tensor]) -> Sequence[Tensor]:
            # With the merged output and log-sum-exp, a kernel's backward pass gives its call's share of each gradient.
            merged = Attended(_take(output, call.queries), _take(lse, call.queries), rng)
            call_operands = _of_call(operands, call)
            return backend.backward(_take(upstream, call.queries), call_operands, merged, call, ctx.variant)

        _, first_call, _ = ctx.steps[0]
        has_every_key_once = isinstance(first_call.keys, slice) and first_call.keys == slice(0, len(operands.key))
        totals: Sequence[Tensor]
        if first_call.copies:  # Only a row's single call has `copies`.
            to_query, to_key_copies, to_value_copies = gradients_of(*ctx.steps[0])
            to_key = _summed_over_copies(to_key_copies, first_call.copies)
            to_value = _summed_over_copies(to_value_copies, first_call.copies)
            totals = [to_query, to_key, to_value]
        elif len(ctx.steps) == 1 and has_every_key_once:
            totals = gradients_of(*ctx.steps[0])
        else:
            # A token may take part in several calls, so its gradients are summed, in fp32.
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
            # This is the softmax's backward pass for a key whose value is zero, summed over the tokens: [heads].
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
    # A window or a chunk that holds the longest sequence hides nothing, so the calls for full attention will do.
    if variant.window and variant.window >= schedule.longest:
        variant = variant._replace(window=None)
    if variant.chunk and variant.chunk >= schedule.longest:
        variant = variant._replace(chunk=None)
    if sinks is not None:
        sinks = sinks.to(torch.float32, copy=True)  # ZeRO-3 empties the parameter itself between the two passes.
    if schedule.piece:
        # The queries need the other ranks' pieces of the common prefix. Keys and values share one collective.
        sizes = [operands.key.shape[-1], operands.value.shape[-1]]
        whole = schedule.piece.whole(torch.cat([operands.key, operands.value], -1))
        key, value = whole.split(sizes, -1)
        operands = QKV(operands.query, key, value)
    has_dense_kernel = dense_backend is not None and dense_backend.accepts(operands, variant)
    calls = schedule.calls(Reach(variant.window, variant.chunk, has_dense_kernel))
    backends = [dense_backend if call.is_dense else backend for call in calls]
    tensors = [operand.contiguous() for operand in operands]
    return _TreeAttention.apply(backends, calls, variant, sinks, *tensors)
