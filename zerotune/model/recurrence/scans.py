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
    widths = [tensor.shape[1] for tensor in flat]
    # A scan needs every token of the prefix. The tensors travel side by side, so that one collective serves them all.
    parts = schedule.piece.whole(torch.cat(flat, 1)).split(widths, 1)
    rows = []
    for part, like in zip(parts, tensors, strict=True):
        # Concatenating has promoted the tensors to one dtype.
        rows.append(part.unflatten(1, like.shape[1:]).to(like.dtype))
    return rows


def own_tokens(schedule: AttentionSchedule, row: Tensor) -> Tensor:
    """The inverse of `whole_row`."""
    piece = schedule.piece
    if not piece:
        return row
    return torch.cat([row[piece.start : piece.end], row[piece.common_prefix :]])


def _initial_states(finals: Tensor | None, parents: Tensor | None) -> Tensor | None:
    """Each node's initial state, from the final states of the level before. Roots have none."""
    if finals is None or parents is None:
        return None
    return finals.index_select(0, parents)


def in_batches(schedule: AttentionSchedule, run: Callable[..., Any], tensors: Sequence[Tensor]) -> Tensor:
    """`run` maps [nodes, tokens, ...] tensors and initial states to outputs and final states.

    A token whose inputs are all zero must leave the state as it is, because that is how nodes are padded.
    """
    scan = schedule.scan
    sizes = []
    for level in scan.levels:
        for batch in level:
            sizes.append(batch.count * batch.width)
    rows = whole_row(schedule, [tensor[0] for tensor in tensors])
    # Each row is split once, because slicing it for every batch would allocate a whole gradient each time.
    split_rows = [scan.gather.spread(row).split(sizes) for row in rows]
    inputs = zip(*split_rows, strict=True)
    outputs = []
    finals: list[Tensor] = []
    for level in scan.levels:
        before = torch.cat(finals) if finals else None
        finals = []
        for batch in level:
            initial = _initial_states(before, batch.parents)
            parts = [part.unflatten(0, (batch.count, batch.width)) for part in next(inputs)]  # [nodes, tokens, ...]
            output, final = run(*parts, initial)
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
    split_rows = [row.index_select(0, scan.gather.slots).split(sizes) for row in rows]
    inputs = zip(*split_rows, strict=True)
    outputs = []
    final: Tensor | None = None
    for level, parts in zip(scan.levels, inputs, strict=True):
        initial = _initial_states(final, level.parents)
        output, final = run(level, [part[None] for part in parts], initial)
        outputs.append(output[0])
    return own_tokens(schedule, scan.gather.collect(torch.cat(outputs)))[None]
