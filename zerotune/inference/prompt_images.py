"""The images of prompts that are being sampled from: in a paged prefill, and in a padded batch."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from zerotune.attention.paged import PrefillPass
from zerotune.data.images.record import StoredImage
from zerotune.episodes.turn import TurnRequest
from zerotune.model.vision.reader import ImageReader
from zerotune.packing.images import looking_ahead, runs_of
from zerotune.packing.schedule import call_of

_AXES = 3


@dataclass
class PrefillImages:
    """Those of the pieces of one prefill."""

    tokens: int = 0
    features: list[tuple[StoredImage, int]] = field(default_factory=list)
    """Each image, with the number of its first placeholders that the cache already has."""
    runs: list[range] = field(default_factory=list)
    """The places in the pass of each run of placeholders."""
    rope_positions: list[tuple[int, np.ndarray]] = field(default_factory=list)
    """For each piece that has positions of its own, its place in the pass and those positions."""

    def add(self, request: TurnRequest, piece: range, rope_positions: np.ndarray | None) -> None:
        """Add the next piece, which may begin inside an image but does not end inside one."""
        for span in request.images:
            if span.start < piece.stop and span.end > piece.start:
                positions = span.placeholder_positions(np.asarray(request.prompt))
                new = positions[positions >= piece.start]
                self.features.append((span.image, len(positions) - len(new)))
                self.runs += runs_of(new - piece.start + self.tokens)
        if rope_positions is not None:
            self.rope_positions.append((self.tokens, rope_positions[:, piece.start : piece.stop]))
        self.tokens += len(piece)


def _features(reader: ImageReader, wanted: Sequence[tuple[StoredImage, int]]) -> Tensor | None:
    """Each image's features from a placeholder on, end to end. An image that comes twice is computed once."""
    images = list({image.digest: image for image, _ in wanted}.values())
    features = reader.features(images)
    if features is None or not images:
        return features
    parts = features.split([image.placeholders for image in images], 1)
    by_digest = {image.digest: part for image, part in zip(images, parts, strict=True)}
    return torch.cat([by_digest[image.digest][:, first:] for image, first in wanted], 1)


@dataclass(frozen=True)
class PromptImages:
    """A model's way of reading images, for its paged prefills."""

    reader: ImageReader
    two_way_layers: Collection[int]

    def rope_positions(self, request: TurnRequest) -> np.ndarray | None:
        """[axes, tokens], or None if the prompt has plain positions."""
        positions_of = self.reader.rope_positions
        return positions_of(request.as_sequence()) if positions_of and request.images else None

    def inputs(self, images: PrefillImages, packing: PrefillPass) -> dict[str, object]:
        """The model's further arguments. The pass is told where its images are."""
        inputs: dict[str, object] = {}
        device = packing.position_ids.device
        if images.rope_positions:
            positions = packing.position_ids.repeat(_AXES, 1)
            for start, own in images.rope_positions:
                positions[:, start : start + own.shape[1]] = torch.from_numpy(own).to(device)
            inputs["position_ids"] = positions[:, None]
        features = _features(self.reader, images.features) if images.features else None
        if features is not None:
            inputs |= self.reader.tower.as_input(features)
        spans = [span for run in images.runs if (span := looking_ahead(run, run))]
        if spans and self.two_way_layers:
            packing.ahead = replace(call_of(spans, causal=True), looks_ahead=True).to(device)
            packing.two_way_layers = self.two_way_layers
        return inputs


def padded_inputs(reader: ImageReader, ids: Tensor, requests: Sequence[TurnRequest]) -> dict[str, object]:
    """The model's further arguments for a batch with a row for each request. A tower in the model always runs."""
    images = [span.image for request in requests for span in request.images]
    features = _features(reader, [(image, 0) for image in images])
    if features is None or not images:
        return {}
    return reader.tower.as_input(features) | reader.for_own_masks(ids, images)
