"""Attention over a prefix tree: run the calls of a schedule, and merge their results.

Softmax attention over two sets of keys is the mean of the two outputs, weighted by exp(log-sum-exp). An attention sink
is one more such set, with a single logit and an output of zero, so every back end supports sinks.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zerotune.attention.base import QKV, Attended, AttentionVariant, Backend
from zerotune.packing.schedule import AttentionSchedule, Call, Copies, Reach
from zerotune.packing.shard import ALL_HEADS

GROUP_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 28, "meta": 1 << 28}
"""Queries with more elements than this attend in groups of heads. Each group still keeps a whole device busy."""
_FEW_COPIES = 1.125
"""A call's copied keys are saved for the backward pass if they are at most this many times the row's keys."""


def _take(tensor: Tensor, slots: slice | Tensor) -> Tensor:
    if isinstance(slots, slice):
        return tensor[slots]
    return tensor.index_select(0, slots)


def _of_call(operands: QKV, call: Call) -> QKV:
    return QKV(_take(operands.query, call.queries), _take(operands.key, call.keys), _take(operands.value, call.keys))


def merge_into(output: Tensor, lse: Tensor, slots: slice | Tensor, part: Attended) -> None:
    """Add one more set of keys to the `output` and the `lse` of these queries, in place."""
    before = _take(lse, slots)
    # The part's share of the softmax is exp(part) / (exp(before) + exp(part)), which is sigmoid(part - before).
    output[slots] = _take(output, slots).lerp_(part.output.float(), (part.lse - before).sigmoid()[..., None])
    lse[slots] = torch.logaddexp(before, part.lse)


def _summed_over_copies(gradient: Tensor, copies: Copies) -> Tensor:
    """The gradient of each of the row's keys or values. It takes one pass, sums in fp32, and uses no atomics."""
    summed = F.embedding_bag(copies.places, gradient.flatten(1), copies.starts, mode="sum")  # [tokens, heads x size]
    return summed.unflatten(1, gradient.shape[1:])


def _variant_of(call: Call, variant: AttentionVariant) -> AttentionVariant:
    return variant._replace(window=None) if call.looks_ahead else variant


class _Step(NamedTuple):
    """A call, with what its backward pass needs."""

    backend: Backend
    call: Call
    rng: Sequence[Tensor] = ()


def _attend(
    steps: Sequence[_Step], operands: QKV, variant: AttentionVariant, sinks: Tensor | None
) -> tuple[Tensor, Tensor, list[_Step]]:
    """The output and the log-sum-exp over all calls, and the steps with their random states."""
    if len(steps) == 1 and sinks is None:
        # With nothing to merge, the kernel's output is the result, and no fp32 copy of it is needed.
        backend, call, _ = steps[0]
        output, lse, rng = backend.forward(_of_call(operands, call), call, variant)
        return output, lse, [_Step(backend, call, rng)]

    # The causal calls write each query once before any other call has it, so these need not be initialized.
    lse = operands.query.new_empty(operands.query.shape[:2], dtype=torch.float32)
    output = lse.new_empty(*lse.shape, operands.value.shape[-1])
    done = []
    for backend, call, _ in steps:
        part = backend.forward(_of_call(operands, call), call, _variant_of(call, variant))
        done.append(_Step(backend, call, part.rng))
        if call.causal and not call.looks_ahead:
            output[call.queries] = part.output
            lse[call.queries] = part.lse
        else:
            merge_into(output, lse, call.queries, part)
    if sinks is not None:
        # A sink's output is zero, so merging it only scales the output by the keys' share of the softmax.
        output.mul_((lse - sinks).sigmoid()[..., None])
        lse = torch.logaddexp(lse, sinks)
    return output.to(operands.value.dtype), lse, done


def _gradients(
    steps: Sequence[_Step], upstream: Tensor, operands: QKV, result: Attended, variant: AttentionVariant
) -> Sequence[Tensor]:
    """The gradients of the operands. They may be in fp32."""

    def gradients_of(backend: Backend, call: Call, rng: Sequence[Tensor]) -> Sequence[Tensor]:
        # With the merged output and log-sum-exp, a kernel's backward pass gives its call's share of each gradient.
        merged = Attended(_take(result.output, call.queries), _take(result.lse, call.queries), rng)
        own_upstream = _take(upstream, call.queries)
        return backend.backward(own_upstream, _of_call(operands, call), merged, call, _variant_of(call, variant))

    first_call = steps[0].call
    if first_call.copies:  # Only a row's single call has `copies`.
        to_query, to_key_copies, to_value_copies = gradients_of(*steps[0])
        to_key = _summed_over_copies(to_key_copies, first_call.copies)
        to_value = _summed_over_copies(to_value_copies, first_call.copies)
        return [to_query, to_key, to_value]
    has_every_key_once = isinstance(first_call.keys, slice) and first_call.keys == slice(0, len(operands.key))
    if len(steps) == 1 and has_every_key_once:
        return gradients_of(*steps[0])

    # A token may take part in several calls, so its gradients are summed, in fp32.
    totals = [torch.zeros_like(operand, dtype=torch.float32) for operand in operands]
    for backend, call, rng in steps:
        places = (call.queries, call.keys, call.keys)
        for total, slots, part in zip(totals, places, gradients_of(backend, call, rng), strict=True):
            if isinstance(slots, slice):
                total[slots].add_(part)
            else:
                total.index_add_(0, slots, part.float())
    return totals


def _gradient_of_sinks(sinks: Tensor, upstream: Tensor, result: Attended) -> Tensor:
    """The softmax's backward pass for a key whose value is zero, summed over the tokens: [heads]."""
    return -((sinks - result.lse).exp() * (upstream.float() * result.output).sum(-1)).sum(0)


class _TreeAttention(torch.autograd.Function):
    """Saves only the row's own tensors. The keys that a call copies are copied again in the backward pass,
    unless there are hardly more of them than the row has."""

    @staticmethod
    def forward(
        ctx: Any, steps: Sequence[_Step], variant: AttentionVariant, sinks: Tensor | None, *tensors: Tensor
    ) -> Tensor:
        operands = QKV(*tensors)
        backend, call, _ = steps[0]
        if call.copies and sum(call.key_lengths) <= _FEW_COPIES * len(operands.key):
            # The copies are saved in place of the row's keys, so the backward pass takes them as they are.
            operands = QKV(operands.query, _take(operands.key, call.keys), _take(operands.value, call.keys))
            steps = [_Step(backend, replace(call, keys=slice(0, len(operands.key))))]
        output, lse, ctx.steps = _attend(steps, operands, variant, sinks)
        ctx.variant = variant
        ctx.save_for_backward(output, lse, sinks, *operands)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        output, lse, sinks, *tensors = ctx.saved_tensors
        result = Attended(output, lse)
        upstream = upstream.contiguous()
        totals = _gradients(ctx.steps, upstream, QKV(*tensors), result, ctx.variant)
        to_sinks = None if sinks is None else _gradient_of_sinks(sinks, upstream, result)
        return None, None, to_sinks, *(total.to(output.dtype) for total in totals)


def _head_groups(operands: QKV) -> list[tuple[slice, slice]]:
    """Groups of query heads with their key heads, each of a bounded size as far as the heads allow."""
    query, key, _ = operands
    key_heads = key.shape[1]
    queries_per_key = query.shape[1] // key_heads
    size = max(1, GROUP_ELEMENTS[query.device.type] * key_heads // query.numel())
    groups = []
    for start in range(0, key_heads, size):
        end = start + size
        groups.append((slice(start * queries_per_key, end * queries_per_key), slice(start, end)))
    return groups


def _of_heads(operands: QKV, heads: slice, key_heads: slice) -> QKV:
    query, key, value = operands
    return QKV(query[:, heads].contiguous(), key[:, key_heads].contiguous(), value[:, key_heads].contiguous())


class _InHeadGroups(torch.autograd.Function):
    """For a long row. The kernels' buffers, the copied keys and the fp32 sums take several times the operands' memory,
    so they exist for one group of heads at a time."""

    @staticmethod
    def forward(
        ctx: Any, steps: Sequence[_Step], variant: AttentionVariant, sinks: Tensor | None, *tensors: Tensor
    ) -> Tensor:
        operands = QKV(*tensors)
        lse = operands.query.new_empty(operands.query.shape[:2], dtype=torch.float32)
        output = operands.value.new_empty(*lse.shape, operands.value.shape[-1])
        ctx.groups = []
        for heads, key_heads in _head_groups(operands):
            group_sinks = None if sinks is None else sinks[heads]
            group_operands = _of_heads(operands, heads, key_heads)
            output[:, heads], lse[:, heads], done = _attend(steps, group_operands, variant, group_sinks)
            ctx.groups.append((heads, key_heads, done))
        ctx.variant = variant
        ctx.save_for_backward(output, lse, sinks, *operands)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        output, lse, sinks, *tensors = ctx.saved_tensors
        operands = QKV(*tensors)
        to_query, to_key, to_value = map(torch.empty_like, operands)
        to_sinks = None if sinks is None else torch.empty_like(sinks)
        for heads, key_heads, steps in ctx.groups:
            result = Attended(output[:, heads].contiguous(), lse[:, heads].contiguous())
            group_upstream = upstream[:, heads].contiguous()
            to_query[:, heads], to_key[:, key_heads], to_value[:, key_heads] = _gradients(
                steps, group_upstream, _of_heads(operands, heads, key_heads), result, ctx.variant
            )
            if to_sinks is not None:
                to_sinks[heads] = _gradient_of_sinks(sinks[heads], group_upstream, result)
        return None, None, to_sinks, to_query, to_key, to_value


def tree_attention(
    backend: Backend,
    operands: QKV,
    schedule: AttentionSchedule,
    variant: AttentionVariant,
    sinks: Tensor | None = None,
    dense_backend: Backend | None = None,
    is_two_way: bool = False,
) -> Tensor:
    """Each token attends to the path that leads to it. Returns [tokens, heads, size].

    `sinks` has one logit per head, which takes part in the softmax but has no value vector.
    `dense_backend` takes the large blocks of long spans, if it supports the variant.
    With `is_two_way`, an image's tokens also attend to its later ones.
    """
    # A window or a chunk that holds the longest sequence hides nothing, so the calls for full attention will do.
    if variant.window and variant.window >= schedule.longest:
        variant = variant._replace(window=None)
    if variant.chunk and variant.chunk >= schedule.longest:
        variant = variant._replace(chunk=None)
    if sinks is not None:
        sinks = sinks.to(torch.float32, copy=True)  # ZeRO-3 empties the parameter itself between the two passes.

    def attend(tensors: Sequence[Tensor], heads: slice) -> Tensor:
        qkv = QKV(*(tensor.contiguous() for tensor in tensors))
        dense = dense_backend if dense_backend and dense_backend.accepts(qkv, variant) else None
        calls = schedule.calls(Reach(variant.window, variant.chunk, dense is not None, is_two_way))
        steps = [_Step(dense if dense and call.is_dense else backend, call) for call in calls]
        function = _InHeadGroups if len(_head_groups(qkv)) > 1 else _TreeAttention
        return function.apply(steps, variant, None if sinks is None else sinks[heads], *qkv)

    shard = schedule.shard
    if shard and not shard.is_whole_row:
        # The queries stay with their rank, and need only the other pieces of the common prefix's keys and values.
        return attend([operands.query, *shard.side_by_side(operands[1:])], ALL_HEADS)
    return schedule.mixed(attend, operands)
