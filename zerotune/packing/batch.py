"""The collator, which alone knows the layout of a micro-batch: one packed row, or a padded rectangle."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from zerotune.data.example import Example, TokenSequence


def _moved(value: object, device: torch.device) -> object:
    if isinstance(value, dict):
        return {key: _moved(item, device) for key, item in value.items()}
    if isinstance(value, Tensor) and value.is_cpu and device.type == "cuda":
        return value.pin_memory().to(device, non_blocking=True)  # Only a copy from pinned memory is asynchronous.
    return value.to(device) if isinstance(value, Tensor | _Tensors) else value


@dataclass(frozen=True)
class _Tensors:
    def to(self, device: torch.device) -> Self:
        return replace(self, **{field.name: _moved(getattr(self, field.name), device) for field in fields(self)})


@dataclass(frozen=True)
class Spans(_Tensors):
    """Which tokens of a packed row attend to which, in the form of flash attention's varlen interface.

    The queries of span i see the keys of span i, causally, with the last query aligned to the last key. An example's
    first sequence is one span. Each later sequence is a span whose queries are only its completion, and whose keys are
    the shared prompt followed by that completion. All attention back ends read these same tensors.
    """

    query_lengths: list[int]
    key_lengths: list[int]
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    key_index: Tensor | None
    """The position in the row of each key. It is None if nothing is shared, and the keys are the row itself."""


@dataclass(frozen=True)
class Batch(_Tensors):
    """A micro-batch as tensors. Positions are indices into the flattened `input_ids`."""

    input_ids: Tensor  # [1, tokens] if packed, and [sequences, longest] if padded
    position_ids: Tensor | None
    attention_mask: Tensor | None
    spans: Spans | None
    predictors: Tensor  # [targets]: the position whose hidden state predicts each target
    targets: Tensor  # [targets]: their token ids
    extras: dict[str, Tensor]  # [targets, ...] each
    sequence_of_target: Tensor  # [targets]
    example_of_sequence: Tensor  # [sequences]
    sequences_of_side: dict[str, Tensor]
    score_positions: Tensor  # [sequences]: where a score head reads the hidden state
    example_of_token: Tensor  # [tokens]: padding and repeats of a prompt have the index `examples`
    examples: int


def _cumulative(lengths: list[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def _joined(parts: list[np.ndarray]) -> Tensor:
    """Concatenate, as int64 or fp32."""
    whole = np.concatenate(parts)
    return torch.from_numpy(whole.astype(np.float32 if whole.dtype.kind == "f" else np.int64))


def _extra(name: str, sequences: list[TokenSequence]) -> Tensor:
    if any(len(sequence.extras.get(name, ())) != sequence.targets for sequence in sequences):
        raise ValueError(f"the extra {name} must have one entry for each target of every sequence")
    return _joined([sequence.extras[name] for sequence in sequences])


def _by_side(sequences: list[TokenSequence]) -> dict[str, Tensor]:
    sides = np.array([sequence.side for sequence in sequences])
    return {str(side): torch.from_numpy(np.flatnonzero(sides == side)) for side in np.unique(sides)}


def collate(examples: Sequence[Example], packed: bool, pad_id: int | None = None) -> Batch:
    """Lay the examples out. If `packed`, there is no padding, and an example's prompt appears once.

    As in transformers, a sequence's score is read at its last token that is not `pad_id`.
    """
    sequences = [sequence for example in examples for sequence in example.sequences]
    width = max(map(len, sequences))
    size = sum(example.tokens for example in examples) if packed else width * len(sequences)
    ids, positions, owners = np.full(size, pad_id or 0), np.zeros(size, np.int64), np.full(size, len(examples))
    keys, query_lengths, predictors, targets, score_positions = [], [], [], [], []
    end = 0
    for number, example in enumerate(examples):
        prompt = end + np.arange(example.prompt_length)
        for index, sequence in enumerate(example.sequences):
            shared = prompt if packed and index else prompt[:0]
            if not np.array_equal(ids[shared], sequence.input_ids[: len(shared)]):
                raise ValueError(f"the sequences of {example.origin} differ within the example's prompt_length")
            own = end + np.arange(len(sequence) - len(shared))
            where = np.concatenate([shared, own])  # The position in the row of each of the sequence's tokens.
            ids[where], positions[where] = sequence.input_ids, np.arange(len(where))
            owners[where[example.prompt_length if index else 0 :]] = number
            keys.append(where)
            query_lengths.append(len(own))
            predictors.append(where[:-1][sequence.loss_mask[1:]])
            targets.append(sequence.input_ids[sequence.loss_mask])
            score_positions.append(where[np.flatnonzero(sequence.input_ids != pad_id).max(initial=0)])
            end += len(own) if packed else width

    key_lengths = [len(sequence) for sequence in sequences]
    key_index = None if key_lengths == query_lengths else _joined(keys)
    spans = Spans(query_lengths, key_lengths, _cumulative(query_lengths), _cumulative(key_lengths), key_index)
    return Batch(
        input_ids=torch.from_numpy(ids).view(-1, size if packed else width),
        position_ids=torch.from_numpy(positions)[None] if packed else None,
        attention_mask=None if packed else (torch.arange(width) < torch.tensor(key_lengths)[:, None]).long(),
        spans=spans if packed else None,
        predictors=_joined(predictors),
        targets=_joined(targets),
        extras={name: _extra(name, sequences) for name in sequences[0].extras},
        sequence_of_target=torch.repeat_interleave(torch.tensor([len(tokens) for tokens in targets])),
        example_of_sequence=torch.repeat_interleave(torch.tensor([len(example.sequences) for example in examples])),
        sequences_of_side=_by_side(sequences),
        score_positions=torch.tensor(np.array(score_positions)),
        example_of_token=torch.from_numpy(owners),
        examples=len(examples),
    )


def budgeted_tokens(examples: Sequence[Example], padded: bool) -> list[int]:
    """What each example counts against the token budget. A padded sequence may become as long as the longest."""
    longest = max(example.longest for example in examples)
    return [longest * len(example.sequences) if padded else example.tokens for example in examples]
