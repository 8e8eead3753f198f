"""Give a model the images of its tokens, in training and in sampling."""

import functools
import inspect
import os
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import PreTrainedModel

from zerotune.data.example import TokenSequence
from zerotune.data.images.processor import GRID, TOKEN_TYPES, ImageProcessor, Processed
from zerotune.data.images.record import StoredImage
from zerotune.distributed import device as devices
from zerotune.distributed import meters, patches
from zerotune.model.structure.skeleton import body
from zerotune.model.vision.feature_cache import FeatureCache
from zerotune.model.vision.prefetch import ImagePrefetcher
from zerotune.model.vision.tower import Pixels, Tower, stacked
from zerotune.packing.batch import Batch
from zerotune.packing.images import BatchImages, RopePositions

_MOST_THREADS = 8
_PROBE_SIZES = ((128, 64), (48, 112))


def probe_images(processor: ImageProcessor) -> list[Processed]:
    """Two pictures of noise, of different shapes and as small as the processor allows."""
    random = np.random.RandomState(0)
    processed = []
    for width, height in _PROBE_SIZES:
        picture = Image.fromarray(random.randint(0, 256, (height, width, 3), np.uint8))
        processed.append(processor.process(picture, processor.settings_for(width * height)))
    return processed


class ImageReader:
    """A model's processor and tower.

    A frozen tower is a model of its own, whole on each rank, and runs on one image at a time, so that an image's
    features do not depend on what else is in a step. A tower that trains is part of the model, and so may be sharded.
    It runs exactly once for each micro-batch on every rank.
    """

    def __init__(self, model: PreTrainedModel, processor: ImageProcessor, tower: Tower) -> None:
        self.processor = processor
        self.tower = tower
        self.cache: FeatureCache | None = None
        """A run gives a frozen tower one."""
        self.placeholder = processor.placeholder
        self.is_in_model = tower.model is model
        self.probes = probe_images(processor)
        self._body = body(model)
        self._accepted = inspect.signature(self._body.forward).parameters.keys()
        threads = 1  # On a CPU, the model needs the cores.
        if tower.device.type == "cuda":
            threads = min(_MOST_THREADS, max(1, len(os.sched_getaffinity(0)) // devices.local_ranks()))
        self._prefetcher = ImagePrefetcher(self._prepare, threads)

    def _prepare(self, image: StoredImage) -> Tensor | Pixels:
        """The image's features if they are known, and otherwise its pixels."""
        features = self.cache.read(image.digest) if self.cache else None
        if features is not None:
            return self._for_the_device(features)
        return {name: self._for_the_device(tensor) for name, tensor in self.processor.pixels(image).items()}

    def _for_the_device(self, tensor: Tensor) -> Tensor:
        if tensor.is_floating_point():
            tensor = tensor.to(self.tower.dtype)
        if self.tower.device.type != "cuda":
            return tensor
        devices.use_in_this_thread(self.tower.device)
        return tensor.pin_memory()

    def expect(self, images: Iterable[StoredImage]) -> None:
        """Have background threads decode these images, which will be needed in this order."""
        self._prefetcher.expect(images)

    def _take(self, image: StoredImage) -> Tensor | Pixels:
        with torch.profiler.record_function(meters.WAITING_FOR_DATA):
            return self._prefetcher.take(image)

    @torch.no_grad()
    def _computed(self, pixels: Pixels) -> Tensor:
        # Sampling has a linear function of its own, which rounds differently. A resume may compute an image elsewhere.
        with patches.linear_replaced(torch._C._nn.linear):
            return self.tower(pixels)

    def _frozen_features(self, image: StoredImage) -> Tensor:
        prepared = self._take(image)
        if not isinstance(prepared, Tensor):
            compute = functools.partial(self._computed, prepared)
            prepared = self.cache.computed_once(image.digest, compute) if self.cache else compute()
        return prepared.to(self.tower.device, self.tower.dtype, non_blocking=True)

    def features(self, images: Sequence[StoredImage]) -> Tensor | None:
        """[levels, placeholders, hidden] for these images, end to end. A tower in the model runs even for none."""
        if not self.is_in_model:
            return torch.cat(list(map(self._frozen_features, images)), 1) if images else None
        if not images:
            # The other ranks need this one's shards, and its zero gradients at the same point of the backward pass.
            return self.tower(self.probes[0].pixels)[:, :0]
        pixels = [prepared for prepared in map(self._take, images) if not isinstance(prepared, Tensor)]
        return self.tower(stacked(pixels))

    @property
    def rope_positions(self) -> RopePositions | None:
        """None unless the model has mRoPE."""
        return self._rope_positions if hasattr(self._body, "get_rope_index") else None

    def _rope_positions(self, sequence: TokenSequence) -> np.ndarray:
        # The model's code would divide this into the three axes of time, height and width all the same.
        if not sequence.images:
            return np.tile(np.arange(len(sequence)), (3, 1))
        ids = torch.from_numpy(sequence.input_ids.astype(np.int64))[None]
        grids = torch.tensor([span.image.grid for span in sequence.images])
        types = (ids == self.placeholder).int()
        positions, _ = self._body.get_rope_index(ids, mm_token_type_ids=types, image_grid_thw=grids)
        return positions[:, 0].numpy()

    def for_own_masks(self, input_ids: Tensor, images: Sequence[StoredImage]) -> dict[str, object]:
        """The arguments from which the model makes the masks and the positions of a padded batch by itself."""
        inputs: dict[str, object] = {}
        for name in TOKEN_TYPES:
            if name in self._accepted and name in self.probes[0].tokens:
                inputs[name] = (input_ids == self.placeholder).long()
        if GRID in self._accepted:
            inputs[GRID] = input_ids.new_tensor([image.grid for image in images])
        return inputs

    def with_features(self, batch: Batch, features: Tensor) -> dict[str, object]:
        """The model's further arguments for a batch, given the features of its distinct images."""
        images: BatchImages | None = batch.images
        if images is None:
            return self.tower.as_input(features)
        return self.tower.as_input(features.index_select(1, images.features)) | self._positions(batch, images)

    def _positions(self, batch: Batch, images: BatchImages) -> dict[str, object]:
        if batch.schedule is None:
            return self.for_own_masks(batch.input_ids, images.in_order)
        return {} if images.rope_positions is None else {"position_ids": images.rope_positions}

    def inputs(self, batch: Batch) -> dict[str, object]:
        """The model's further arguments for a batch. With a sharded tower, this is a collective."""
        features = self.features(batch.images.distinct if batch.images else [])
        if features is not None:
            return self.with_features(batch, features)
        # A rank's piece of a row may lie after the images, which have moved its positions.
        return self._positions(batch, batch.images) if batch.images else {}

    def close(self) -> None:
        """End the threads, and delete the cached features."""
        self._prefetcher.close()
        if self.cache:
            self.cache.close()
