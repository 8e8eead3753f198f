"""Run a recurrent layer's scan over a prefix tree. Each node starts from the final state of its parent."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from zerotune.packing.scan import Level
from zerotune.packing.schedule import AttentionSchedule


def whole_row(schedule: AttentionSchedule, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Add the other ranks' pieces of the common prefix to [tokens, ...] tensors, in one exchange."""
    if not schedule.piece:
        return list(tensors)
    flat = [tensor.flatten(1) for tensor in tensors]
    parts = schedule.piece.whole(torch.cat(flat, 1)).split([tensor.shape[1] for tensor in flat], 1)
    return [part.unflatten(1, like.shape[1:]).to(like.dtype) for part, like in zip(parts, tensors, strict=True)]


def own_tokens(schedule: AttentionSchedule, row: Tensor) -> Tensor:
    """The inverse of `whole_row`."""
    piece = schedule.piece
    return torch.cat([row[piece.start : piece.end], row[piece.common_prefix :]]) if piece else row


def in_batches(schedule: AttentionSchedule, run: Callable[..., Any], tensors: Sequence[Tensor]) -> Tensor:
    """`run` maps [nodes, tokens, ...] tensors and initial states to outputs and final states.

    A token whose inputs are all zero must leave the state as it is, because that is how nodes are padded.
    """
    scan = schedule.scan
    sizes = [batch.count * batch.width for level in scan.levels for batch in level]
    rows = whole_row(schedule, [tensor[0] for tensor in tensors])
    inputs = zip(*(scan.gather.spread(row).split(sizes) for row in rows), strict=True)
    outputs = []
    finals: list[Tensor] = []
    for level in scan.levels:
        before = torch.cat(finals) if finals else None
        finals = []
        for batch in level:
            initial = None if before is None or batch.parents is None else before.index_select(0, batch.parents)
            output, final = run(*(part.unflatten(0, (batch.count, batch.width)) for part in next(inputs)), initial)
            outputs.append(output.flatten(0, 1))
            finals.append(final)
    return own_tokens(schedule, scan.gather.collect(torch.cat(outputs)))[None]


def by_level(
    schedule: AttentionSchedule,
    run: Callable[[Level, Sequence[Tensor], Tensor | None], tuple[Tensor, Tensor]],
    tensors: Sequence[Tensor],
) -> Tensor:
    """For a varlen kernel. `run` is given a level, its [1, tokens, ...] tensors, and its nodes' initial states."""
    scan = schedule.varlen_scan
    sizes = [level.tokens for level in scan.levels]
    rows = whole_row(schedule, [tensor[0] for tensor in tensors])
    inputs = zip(*(row.index_select(0, scan.gather.slots).split(sizes) for row in rows), strict=True)
    outputs = []
    final: Tensor | None = None
    for level, parts in zip(scan.levels, inputs, strict=True):
        initial = None if final is None or level.parents is None else final.index_select(0, level.parents)
        output, final = run(level, [part[None] for part in parts], initial)
        outputs.append(output[0])
    return own_tokens(schedule, scan.gather.collect(torch.cat(outputs)))[None]
