"""Run a recurrent layer's scan over a prefix tree. Each node starts from the final state of its parent."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from zerotune.packing.scan import Level
from zerotune.packing.schedule import AttentionSchedule


def _initial_states(finals: Tensor | None, parents: Tensor | None) -> Tensor | None:
    """Each node's initial state, from the final states of the level before. Roots have none."""
    if finals is None or parents is None:
        return None
    return finals.index_select(0, parents)


def in_batches(schedule: AttentionSchedule, run: Callable[..., Any], rows: Sequence[Tensor]) -> Tensor:
    """`rows` and the result are [tokens, ...]. `run` maps [nodes, tokens, ...] tensors and initial states to outputs
    and final states.

    A token whose inputs are all zero must leave the state as it is, because that is how nodes are padded.
    """
    scan = schedule.scan
    sizes = []
    for level in scan.levels:
        for batch in level:
            sizes.append(batch.count * batch.width)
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
    return scan.gather.collect(torch.cat(outputs))


def by_level(
    schedule: AttentionSchedule,
    run: Callable[[Level, Sequence[Tensor], Tensor | None], tuple[Tensor, Tensor]],
    rows: Sequence[Tensor],
) -> Tensor:
    """For a varlen kernel. `run` is given a level, its [1, tokens, ...] tensors, and its nodes' initial states."""
    scan = schedule.varlen_scan
    sizes = [level.tokens for level in scan.levels]
    split_rows = [row.index_select(0, scan.gather.slots).split(sizes) for row in rows]
    inputs = zip(*split_rows, strict=True)
    outputs = []
    final: Tensor | None = None
    for level, parts in zip(scan.levels, inputs, strict=True):
        initial = _initial_states(final, level.parents)
        output, final = run(level, [part[None] for part in parts], initial)
        outputs.append(output[0])
    return scan.gather.collect(torch.cat(outputs))
