"""Where the images of some sequences lie in a micro-batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from zerotune.data.example import TokenSequence
from zerotune.data.images.record import StoredImage, distinct
from zerotune.packing.dense import Span
from zerotune.packing.shard import RowShard
from zerotune.packing.tensors import Movable
from zerotune.packing.tree import RowLayout

RopePositions = Callable[[TokenSequence], np.ndarray]
"""For a model with mRoPE, it gives the [axes, tokens] positions of a sequence."""

_NO_IMAGE = -1


@dataclass(frozen=True)
class BatchImages(Movable):
    """The images of the tokens that one rank computes."""

    distinct: list[StoredImage]
    features: Tensor  # [placeholders]: each one's index among the features of the distinct images, laid end to end
    in_order: list[StoredImage]
    """The image of each span, sequence by sequence."""
    rope_positions: Tensor | None  # [axes, 1, tokens], for a packed row of a model with mRoPE


def runs_of(places: np.ndarray) -> list[range]:
    """Rising numbers as runs of consecutive ones."""
    runs = np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)
    return [range(run[0], run[-1] + 1) for run in runs]


def placeholder_runs(sequences: Sequence[TokenSequence], row: RowLayout) -> list[range]:
    """The slots of each run of placeholder tokens in the row. An image with separators has several."""
    runs = []
    for sequence, slots, depth in zip(sequences, row.slots, row.depths, strict=True):
        for span in sequence.images:
            if span.start >= depth:
                runs += runs_of(slots.at(span.placeholder_positions(sequence.input_ids)))
    return runs


def looking_ahead(run: range, queries: range) -> Span | None:
    """The span in which these queries of a run attend to its later tokens. Reversed, that is causal attention."""
    first = max(run.start, queries.start)
    end = min(run.stop - 1, queries.stop)  # The run's last token has nothing ahead of it.
    if first >= end:
        return None
    return Span(queries=np.arange(end - 1, first - 1, -1), keys=np.arange(run.stop - 1, first, -1))


def _rope_positions(sequences: Sequence[TokenSequence], row: RowLayout, positions_of: RopePositions) -> Tensor:
    """[slots, axes]. A token's position depends only on the tokens up to its image's end, so prefixes agree."""
    by_sequence = list(map(positions_of, sequences))
    positions = np.zeros((row.size, len(by_sequence[0])), np.int64)
    for own, slots, depth in zip(by_sequence, row.slots, row.depths, strict=True):
        positions[slots[depth:]] = own[:, depth:].T
    return torch.from_numpy(positions)


def batch_images(
    sequences: Sequence[TokenSequence], row: RowLayout, shard: RowShard | None, positions_of: RopePositions | None
) -> BatchImages | None:
    """None if no sequence has an image. A rank with a shard gets only the images that reach into its tokens."""
    spans = [span for sequence in sequences for span in sequence.images]
    if not spans:
        return None
    images = distinct(spans)
    index_of = {image.digest: index for index, image in enumerate(images)}
    # For each slot, the index of its image and its index among that image's placeholders.
    sources = np.full((row.size, 2), _NO_IMAGE)
    for sequence, slots, depth in zip(sequences, row.slots, row.depths, strict=True):
        for span in sequence.images:
            if span.start >= depth:
                placeholders = slots.at(span.placeholder_positions(sequence.input_ids))
                sources[placeholders, 0] = index_of[span.image.digest]
                sources[placeholders, 1] = np.arange(len(placeholders))

    positions = _rope_positions(sequences, row, positions_of) if positions_of else None
    if shard:
        sources = shard.own(torch.from_numpy(sources)).numpy()
        positions = None if positions is None else shard.own(positions)
    image_indices, within_image = sources[sources[:, 0] != _NO_IMAGE].T
    needed, among_needed = np.unique(image_indices, return_inverse=True)
    own_images = [images[index] for index in needed]
    starts = np.cumsum([0, *(image.placeholders for image in own_images)])
    return BatchImages(
        distinct=own_images,
        features=torch.from_numpy(starts[among_needed] + within_image),
        in_order=[span.image for span in spans],
        rope_positions=None if positions is None else positions.T[:, None].contiguous(),
    )
