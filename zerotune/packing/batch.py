"""The collator, which turns examples into the tensors of a micro-batch. Objectives never see its layout."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from zerotune.data.example import Example, TokenSequence
from zerotune.distributed.sums import joined_over_ranks, summed_over_ranks
from zerotune.packing.images import BatchImages, RopePositions, batch_images, placeholder_runs
from zerotune.packing.schedule import AttentionSchedule
from zerotune.packing.shard import RowShard
from zerotune.packing.slots import SlotPath, Slots
from zerotune.packing.tensors import Movable, joined
from zerotune.packing.tree import Branch, Layout, RowLayout, place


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
    If ranks divide the whole row, each makes only the predictions of its own tokens, and the methods below join them.
    """

    input_ids: Tensor  # [1, tokens] if packed, and [sequences, longest] if padded
    position_ids: Tensor | None
    attention_mask: Tensor | None
    schedule: AttentionSchedule | None
    predictors: Tensor  # [predictions]: the row of `for_head` that makes each prediction
    predicted_ids: Tensor  # [predictions]
    multiplicity: Tensor  # [predictions]: the number of targets that each one serves
    target_of_prediction: Tensor  # [predictions]: the first target that each one serves
    own_predictions: range
    """This rank's among the row's. If there is none, the tensors above hold a filler with a multiplicity of 0."""
    row_predictions: int
    prediction_of_target: Tensor  # [targets]: an index into the row's predictions
    extras: dict[str, Tensor]  # [targets, ...] each
    sequence_of_target: Tensor  # [targets]
    example_of_sequence: Tensor  # [sequences]
    sequences_of_side: dict[str, Tensor]
    score_slots: Tensor  # [sequences]: where a score head reads the hidden state
    groups: TokenGroups | None
    branches: list[Branch]
    """The tokens that this rank computes."""
    images: BatchImages | None = None

    @property
    def shard(self) -> RowShard | None:
        return self.schedule.shard if self.schedule else None

    @property
    def whole_row_shard(self) -> RowShard | None:
        """The shard, if a group of ranks has this one row. The methods below are then collectives."""
        if self.shard and self.shard.is_whole_row:
            return self.shard
        return None

    def by_slot(self, per_token: Tensor) -> Tensor:
        """[computed tokens, ...] -> [slots, ...]. With any shard, this is a collective."""
        if self.shard:
            return self.shard.whole(per_token)
        return per_token

    def for_head(self, hidden: Tensor) -> Tensor:
        """The last hidden states that this rank's head reads. Those of a common prefix may serve every rank."""
        if self.whole_row_shard:
            return hidden
        return self.by_slot(hidden)

    def total(self, own: Tensor) -> Tensor:
        """A sum over the row's predictions, from the sum over this rank's."""
        shard = self.whole_row_shard
        if shard:
            return summed_over_ranks(own, shard.ranks)
        return own

    def per_target(self, per_prediction: Tensor) -> Tensor:
        """[predictions, ...] -> [targets, ...]"""
        shard = self.whole_row_shard
        if shard:
            own = self.own_predictions
            without_filler = per_prediction[: len(own)]
            per_prediction = joined_over_ranks(without_filler, own.start, self.row_predictions, shard.ranks)
        return per_prediction.index_select(0, self.prediction_of_target)

    def at_scores(self, hidden: Tensor) -> Tensor:
        """[sequences, hidden]: the states that a score head reads, from the result of `for_head`."""
        shard = self.whole_row_shard
        if not shard:
            return hidden[self.score_slots]
        places = self.score_slots - shard.start
        nearest = places.clamp(0, len(hidden) - 1)
        return self.total(torch.where((places == nearest)[:, None], hidden[nearest], 0))


def _extra(name: str, sequences: list[TokenSequence]) -> Tensor:
    if any(len(sequence.extras.get(name, ())) != sequence.targets for sequence in sequences):
        raise ValueError(f"the extra {name} must have one entry for each target of every sequence")
    return joined([sequence.extras[name] for sequence in sequences])


def _by_side(sequences: list[TokenSequence]) -> dict[str, Tensor]:
    sides = np.array([sequence.side for sequence in sequences])
    return {str(side): torch.from_numpy(np.flatnonzero(sides == side)) for side in np.unique(sides)}


def _token_groups(examples: Sequence[Example], slots: list[SlotPath]) -> TokenGroups:
    groups: list[Slots] = []
    weights: list[float] = []
    remaining = iter(slots)
    for example in examples:
        example_groups = [path[:] for path in itertools.islice(remaining, len(example.sequences))]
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


def _model_inputs(
    ids: np.ndarray, row: RowLayout, layout: Layout, shard: RowShard | None, image_runs: list[range]
) -> _ModelInputs:
    """A padded batch needs an attention mask. A packed row needs positions and an attention schedule instead."""
    input_ids = torch.from_numpy(ids)
    if layout == "padded":
        is_token = np.zeros(row.size, np.int64)
        for slots in row.slots:
            is_token[slots[:]] = 1
        shape = (len(row.slots), -1)  # [sequences, longest]
        return _ModelInputs(input_ids.view(shape), None, torch.from_numpy(is_token).view(shape), None)

    position_ids = torch.cat([torch.arange(depth, len(path)) for path, depth in row.branches])
    if shard:
        input_ids = shard.own(input_ids)
        position_ids = shard.own(position_ids)
    schedule = AttentionSchedule.of(row.branches, shard, image_runs)
    return _ModelInputs(input_ids[None], position_ids[None], None, schedule)


class _Predictions(NamedTuple):
    """The fields of a `Batch` that have the same names, with each prediction's slot in place of its token."""

    predictors: Slots
    predicted_slots: Slots
    multiplicity: np.ndarray
    target_of_prediction: np.ndarray
    prediction_of_target: np.ndarray
    own: range

    @classmethod
    def of(cls, predictors: Slots, targets: Slots) -> "_Predictions":
        """Targets in the same slot have the same prefix and the same token, so one prediction serves them all."""
        slots, first_targets, prediction_of_target, multiplicity = np.unique(
            targets, return_index=True, return_inverse=True, return_counts=True
        )
        own = range(len(slots))
        return cls(predictors[first_targets], slots, multiplicity, first_targets, prediction_of_target, own)

    def within(self, shard: RowShard) -> "_Predictions":
        """Those that this rank's piece of the row makes."""
        order = self.predictors.argsort(kind="stable")  # In this order, each rank's predictions are consecutive.
        own = range(*self.predictors[order].searchsorted([shard.start, shard.end]))
        prediction_of_target = order.argsort()[self.prediction_of_target]
        if not own:
            # Under ZeRO-3 every rank must give the head's weights a gradient, even if it is zero.
            filler = np.zeros(1, np.int64)
            return _Predictions(filler, filler, filler, filler, prediction_of_target, own)
        chosen = order[own.start : own.stop]
        return _Predictions(
            predictors=self.predictors[chosen] - shard.start,
            predicted_slots=self.predicted_slots[chosen],
            multiplicity=self.multiplicity[chosen],
            target_of_prediction=self.target_of_prediction[chosen],
            prediction_of_target=prediction_of_target,
            own=own,
        )


def _last_token(ids: np.ndarray, pad_id: int | None) -> int:
    """The last position that does not hold `pad_id`."""
    if ids[-1] != pad_id:
        return len(ids) - 1
    return int(np.flatnonzero(ids != pad_id).max(initial=0))


def collate(
    examples: Sequence[Example],
    layout: Layout,
    pad_id: int | None = None,
    shard: RowShard | None = None,
    with_groups: bool = True,
    rope_positions: RopePositions | None = None,
) -> Batch:
    """Lay the examples out. As in transformers, a sequence's score is read at its last token that is not `pad_id`.

    The token groups list every token of every sequence, so they are left out where no router loss reads them.
    """
    sequences = [sequence for example in examples for sequence in example.sequences]
    row = place([sequence.keys for sequence in sequences], layout)
    ids = np.full(row.size, pad_id or 0)  # [slots]
    predictors = []
    targets = []
    score_slots = []
    for sequence, slots, depth in zip(sequences, row.slots, row.depths, strict=True):
        ids[slots[depth:]] = sequence.input_ids[depth:]
        positions = np.flatnonzero(sequence.loss_mask)
        # A target is predicted by the token before it in its sequence, which need not be the one before it in the row.
        predictors.append(slots.at(positions - 1))
        targets.append(slots.at(positions))
        score_slots.append(slots.slot(_last_token(sequence.input_ids, pad_id)))
    in_row = _Predictions.of(np.concatenate(predictors), np.concatenate(targets))
    predictions = in_row.within(shard) if shard and shard.is_whole_row else in_row

    inputs = _model_inputs(ids, row, layout, shard, placeholder_runs(sequences, row))
    computed_branches = row.branches
    if shard:
        computed_branches = list(itertools.chain.from_iterable(shard.trees(row.branches)))
    return Batch(
        input_ids=inputs.input_ids,
        position_ids=inputs.position_ids,
        attention_mask=inputs.attention_mask,
        schedule=inputs.schedule,
        predictors=torch.from_numpy(predictions.predictors),
        predicted_ids=torch.from_numpy(ids[predictions.predicted_slots]),
        multiplicity=torch.from_numpy(predictions.multiplicity).float(),
        target_of_prediction=torch.from_numpy(predictions.target_of_prediction),
        own_predictions=predictions.own,
        row_predictions=len(in_row.own),
        prediction_of_target=torch.from_numpy(predictions.prediction_of_target),
        extras={name: _extra(name, sequences) for name in sequences[0].extras},
        # Given only counts, `repeat_interleave` repeats their indices: [2, 1] becomes [0, 0, 1].
        sequence_of_target=torch.repeat_interleave(torch.tensor([len(slots) for slots in targets])),
        example_of_sequence=torch.repeat_interleave(torch.tensor([len(example.sequences) for example in examples])),
        sequences_of_side=_by_side(sequences),
        score_slots=torch.tensor(np.array(score_slots)),
        groups=_token_groups(examples, row.slots) if with_groups else None,
        branches=computed_branches,
        images=batch_images(sequences, row, shard, None if layout == "padded" else rope_positions),
    )
