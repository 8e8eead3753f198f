"""The collator, which turns examples into the tensors of a micro-batch. Objectives never see its layout."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from zerotune.data.example import Example, TokenSequence
from zerotune.packing.common_prefix import PrefixPiece
from zerotune.packing.schedule import AttentionSchedule
from zerotune.packing.tensors import Movable, joined
from zerotune.packing.tree import Branch, Layout, RowLayout, Slots, place


@dataclass(frozen=True)
class TokenGroups(Movable):
    """The tokens that a router's load is measured over: each sequence, or both sides of a pair with its prompt once."""

    slots: Tensor  # The slots of each group in turn.
    starts: Tensor  # [groups]: where each begins in `slots`
    weights: Tensor  # [groups]: they add up to 1 for each whole example


@dataclass(frozen=True)
class Batch(Movable):
    """A micro-batch as tensors. A slot is an index into the flattened `input_ids`, or into the result of `by_slot`.

    Where sequences share a target token, the LM head predicts it once. So there may be fewer predictions than targets.
    """

    input_ids: Tensor  # [1, tokens] if packed, and [sequences, longest] if padded
    position_ids: Tensor | None
    attention_mask: Tensor | None
    schedule: AttentionSchedule | None
    predictors: Tensor  # [predictions]: the slot whose hidden state makes each prediction
    predicted_ids: Tensor  # [predictions]
    multiplicity: Tensor  # [predictions]: the number of targets that each one serves
    prediction_of_target: Tensor  # [targets]
    target_of_prediction: Tensor  # [predictions]: the first target that each one serves
    extras: dict[str, Tensor]  # [targets, ...] each
    sequence_of_target: Tensor  # [targets]
    example_of_sequence: Tensor  # [sequences]
    sequences_of_side: dict[str, Tensor]
    score_slots: Tensor  # [sequences]: where a score head reads the hidden state
    groups: TokenGroups
    branches: list[Branch]
    """The tokens that this rank computes."""

    def by_slot(self, per_token: Tensor) -> Tensor:
        """[computed tokens, ...] -> [slots, ...]. If the ranks have divided the common prefix, this is a collective."""
        if self.schedule and self.schedule.piece:
            return self.schedule.piece.whole(per_token)
        return per_token


def _extra(name: str, sequences: list[TokenSequence]) -> Tensor:
    if any(len(sequence.extras.get(name, ())) != sequence.targets for sequence in sequences):
        raise ValueError(f"the extra {name} must have one entry for each target of every sequence")
    return joined([sequence.extras[name] for sequence in sequences])


def _by_side(sequences: list[TokenSequence]) -> dict[str, Tensor]:
    sides = np.array([sequence.side for sequence in sequences])
    return {str(side): torch.from_numpy(np.flatnonzero(sides == side)) for side in np.unique(sides)}


def _token_groups(examples: Sequence[Example], slots: list[Slots]) -> TokenGroups:
    groups: list[Slots] = []
    weights: list[float] = []
    remaining = iter(slots)
    for example in examples:
        example_groups = list(itertools.islice(remaining, len(example.sequences)))
        if example.sequences[0].side:
            # The sides of a pair make one group, in which only the first keeps the prompt.
            other_answers = [side[example.prompt_length :] for side in example_groups[1:]]
            example_groups = [np.concatenate([example_groups[0], *other_answers])]
        groups += example_groups
        weights += [example.fraction / len(example_groups)] * len(example_groups)
    starts = np.cumsum([0, *map(len, groups[:-1])])
    return TokenGroups(joined(groups), torch.from_numpy(starts), torch.tensor(weights))


class _ModelInputs(NamedTuple):
    """The fields of a `Batch` that depend on whether it is padded or packed."""

    input_ids: Tensor
    position_ids: Tensor | None
    attention_mask: Tensor | None
    schedule: AttentionSchedule | None


def _model_inputs(ids: np.ndarray, row: RowLayout, layout: Layout, piece: PrefixPiece | None) -> _ModelInputs:
    """A padded batch needs an attention mask. A packed row needs positions and an attention schedule instead."""
    input_ids = torch.from_numpy(piece.of(ids) if piece else ids)
    if layout == "padded":
        is_token = np.zeros(row.size, np.int64)
        for slots in row.slots:
            is_token[slots] = 1
        shape = (len(row.slots), -1)  # [sequences, longest]
        return _ModelInputs(input_ids.view(shape), None, torch.from_numpy(is_token).view(shape), None)

    positions = np.zeros(row.size, np.int64)
    for slots in row.slots:
        positions[slots] = np.arange(len(slots))
    if piece:
        positions = piece.of(positions)
    schedule = AttentionSchedule.of(row.branches, piece)
    return _ModelInputs(input_ids.view(1, -1), torch.from_numpy(positions)[None], None, schedule)


def collate(
    examples: Sequence[Example], layout: Layout, pad_id: int | None = None, piece: PrefixPiece | None = None
) -> Batch:
    """Lay the examples out. As in transformers, a sequence's score is read at its last token that is not `pad_id`."""
    sequences = [sequence for example in examples for sequence in example.sequences]
    row = place([sequence.input_ids for sequence in sequences], layout)
    ids = np.full(row.size, pad_id or 0)  # [slots]
    predictors = []
    targets = []
    score_slots = []
    for sequence, slots in zip(sequences, row.slots, strict=True):
        ids[slots] = sequence.input_ids
        # A target is predicted by the token before it in its sequence, which need not be the one before it in the row.
        predictors.append(slots[:-1][sequence.loss_mask[1:]])
        targets.append(slots[sequence.loss_mask])
        last_position = np.flatnonzero(sequence.input_ids != pad_id).max(initial=0)
        score_slots.append(slots[last_position])
    # Targets in the same slot have the same prefix and the same token, so one prediction serves them all.
    predicted_slots, first_targets, prediction_of_target, multiplicity = np.unique(
        np.concatenate(targets), return_index=True, return_inverse=True, return_counts=True
    )

    inputs = _model_inputs(ids, row, layout, piece)
    computed_branches = row.branches
    if piece:
        computed_branches = list(itertools.chain.from_iterable(piece.trees(row.branches)))
    return Batch(
        input_ids=inputs.input_ids,
        position_ids=inputs.position_ids,
        attention_mask=inputs.attention_mask,
        schedule=inputs.schedule,
        predictors=joined(predictors)[first_targets],
        predicted_ids=torch.from_numpy(ids[predicted_slots]),
        multiplicity=torch.from_numpy(multiplicity).float(),
        prediction_of_target=torch.from_numpy(prediction_of_target),
        target_of_prediction=torch.from_numpy(first_targets),
        extras={name: _extra(name, sequences) for name in sequences[0].extras},
        # Given only counts, `repeat_interleave` repeats their indices: [2, 1] becomes [0, 0, 1].
        sequence_of_target=torch.repeat_interleave(torch.tensor([len(slots) for slots in targets])),
        example_of_sequence=torch.repeat_interleave(torch.tensor([len(example.sequences) for example in examples])),
        sequences_of_side=_by_side(sequences),
        score_slots=torch.tensor(np.array(score_slots)),
        groups=_token_groups(examples, row.slots),
        branches=computed_branches,
    )
