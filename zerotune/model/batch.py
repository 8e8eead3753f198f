"""A micro-batch as tensors: one flat row, or a padded rectangle for models that need one."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from zerotune.data.example import Example


@dataclass(frozen=True)
class _Tensors:
    def to(self, device: torch.device) -> Self:
        def moved(value: Any) -> Any:
            if isinstance(value, Tensor) and value.is_cpu and device.type == "cuda":  # pinned, the copy does not block
                return value.pin_memory().to(device, non_blocking=True)
            return value.to(device) if isinstance(value, Tensor | _Tensors) else value

        return replace(self, **{field.name: moved(getattr(self, field.name)) for field in fields(self)})


@dataclass(frozen=True)
class Spans(_Tensors):
    """Who attends to whom in a flat row. Span i's queries see span i's keys, causally, aligned at their ends.

    An example's context and first continuation are one span. A later continuation is a span of its own, whose keys are
    the context's followed by its own. All three attention back ends read these same tensors.
    """

    query_lengths: list[int]
    key_lengths: list[int]
    query_bounds: Tensor
    key_bounds: Tensor
    key_index: Tensor | None
    """Where in the row each key comes from. None where the keys are the row itself."""


@dataclass(frozen=True)
class Batch(_Tensors):
    """A "sequence" is a context with one continuation. Indices are into the flattened `input_ids`."""

    input_ids: Tensor  # [1, tokens], or [sequences, longest]
    position_ids: Tensor | None
    attention_mask: Tensor | None
    spans: Spans | None
    predictors: Tensor  # [targets] the position before each learned token
    targets: Tensor  # [targets]
    sequence_of_target: Tensor  # [targets]
    targets_per_sequence: Tensor  # [sequences]
    last: Tensor  # [sequences] where a reward is read
    example_of_token: Tensor  # [tokens] padding and a repeated context belong to one past the last example
    examples: int


def _bounds(lengths: list[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def _joined(parts: list[Any]) -> Tensor:
    return torch.from_numpy(np.concatenate(parts).astype(np.int64))


def collate(examples: Sequence[Example], packed: bool, pad_id: int | None = None) -> Batch:
    """`pad_id` is the model's: as in transformers, a reward is read at the last token that is not that one."""
    width = max(example.longest for example in examples)
    size = sum(example.tokens if packed else width * len(example.continuations) for example in examples)
    ids, positions, owners = np.full(size, pad_id or 0), np.zeros(size, np.int64), np.full(size, len(examples))
    keys, query_lengths, predictors, targets, last = [], [], [], [], []
    at = 0
    for number, example in enumerate(examples):
        context, start = len(example.context), at
        for index, (continuation, learned) in enumerate(example.continuations):
            shares = packed and index > 0
            start = start if packed else at
            own = (at if shares else at + context) + np.arange(len(continuation))
            where = np.concatenate([start + np.arange(context), own])  # the whole sequence's places in the row
            sequence = np.concatenate([example.context, continuation])
            ids[where], positions[where] = sequence, np.arange(len(where))
            owners[own if index else where] = number
            keys.append(where)
            query_lengths.append(len(own if shares else where))
            predictors.append(where[context - 1 : -1][learned])
            targets.append(continuation[learned])
            last.append(where[np.flatnonzero(sequence != pad_id).max(initial=0)])
            at += query_lengths[-1] if packed else width

    key_lengths, counts = [len(each) for each in keys], torch.tensor([len(each) for each in targets])
    key_index = None if key_lengths == query_lengths else _joined(keys)
    spans = Spans(query_lengths, key_lengths, _bounds(query_lengths), _bounds(key_lengths), key_index)
    return Batch(
        input_ids=torch.from_numpy(ids).view(-1, size if packed else width),
        position_ids=torch.from_numpy(positions)[None] if packed else None,
        attention_mask=None if packed else (torch.arange(width) < torch.tensor(key_lengths)[:, None]).long(),
        spans=spans if packed else None,
        predictors=_joined(predictors),
        targets=_joined(targets),
        sequence_of_target=torch.repeat_interleave(counts),
        targets_per_sequence=counts,
        last=torch.tensor(np.array(last)),
        example_of_token=torch.from_numpy(owners),
        examples=len(examples),
    )
