"""The collator, which turns examples into the tensors of a micro-batch. Objectives never see its layout."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from zerotune.data.example import Example, TokenSequence
from zerotune.packing.common_prefix import PrefixPiece
from zerotune.packing.schedule import AttentionSchedule
from zerotune.packing.tensors import Movable, joined
from zerotune.packing.tree import Branch, Layout, Slots, place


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
        return self.schedule.piece.whole(per_token) if self.schedule and self.schedule.piece else per_token


def _extra(name: str, sequences: list[TokenSequence]) -> Tensor:
    if any(len(sequence.extras.get(name, ())) != sequence.targets for sequence in sequences):
        raise ValueError(f"the extra {name} must have one entry for each target of every sequence")
    return joined([sequence.extras[name] for sequence in sequences])


def _by_side(sequences: list[TokenSequence]) -> dict[str, Tensor]:
    sides = np.array([sequence.side for sequence in sequences])
    return {str(side): torch.from_numpy(np.flatnonzero(sides == side)) for side in np.unique(sides)}


def _token_groups(examples: Sequence[Example], slots: list[Slots]) -> TokenGroups:
    groups, weights, remaining = list[Slots](), list[float](), iter(slots)
    for example in examples:
        own = [next(remaining) for _ in example.sequences]
        if example.sequences[0].side:
            own = [np.concatenate([own[0], *(where[example.prompt_length :] for where in own[1:])])]
        groups += own
        weights += [example.fraction / len(own)] * len(own)
    starts = np.cumsum([0, *map(len, groups[:-1])])
    return TokenGroups(joined(groups), torch.from_numpy(starts), torch.tensor(weights))


def collate(
    examples: Sequence[Example], layout: Layout, pad_id: int | None = None, piece: PrefixPiece | None = None
) -> Batch:
    """Lay the examples out. As in transformers, a sequence's score is read at its last token that is not `pad_id`."""
    sequences = [sequence for example in examples for sequence in example.sequences]
    slots, branches, size = place([sequence.input_ids for sequence in sequences], layout)
    ids, positions, is_token = np.full(size, pad_id or 0), np.zeros(size, np.int64), np.zeros(size, np.int64)
    predictors, targets, score_slots = [], [], []
    for sequence, where in zip(sequences, slots, strict=True):
        ids[where], positions[where], is_token[where] = sequence.input_ids, np.arange(len(where)), 1
        predictors.append(where[:-1][sequence.loss_mask[1:]])
        targets.append(where[sequence.loss_mask])
        score_slots.append(where[np.flatnonzero(sequence.input_ids != pad_id).max(initial=0)])
    predicted, first, prediction_of_target, multiplicity = np.unique(
        np.concatenate(targets), return_index=True, return_inverse=True, return_counts=True
    )

    is_padded = layout == "padded"
    rows = len(sequences) if is_padded else 1
    return Batch(
        input_ids=torch.from_numpy(piece.of(ids) if piece else ids).view(rows, -1),
        position_ids=None if is_padded else torch.from_numpy(piece.of(positions) if piece else positions)[None],
        attention_mask=torch.from_numpy(is_token).view(rows, -1) if is_padded else None,
        schedule=None if is_padded else AttentionSchedule.of(branches, piece),
        predictors=joined(predictors)[first],
        predicted_ids=torch.from_numpy(ids[predicted]),
        multiplicity=torch.from_numpy(multiplicity).float(),
        prediction_of_target=torch.from_numpy(prediction_of_target),
        target_of_prediction=torch.from_numpy(first),
        extras={name: _extra(name, sequences) for name in sequences[0].extras},
        sequence_of_target=torch.repeat_interleave(torch.tensor([len(tokens) for tokens in targets])),
        example_of_sequence=torch.repeat_interleave(torch.tensor([len(example.sequences) for example in examples])),
        sequences_of_side=_by_side(sequences),
        score_slots=torch.tensor(np.array(score_slots)),
        groups=_token_groups(examples, slots),
        branches=list(itertools.chain(*piece.trees(branches))) if piece else branches,
    )
