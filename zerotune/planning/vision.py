"""What images add to a rank's memory and work. Everything here is 0 for a run without images."""

import functools
from typing import NamedTuple

import numpy as np

from zerotune.engine.config import pinned_size
from zerotune.model.sizes import ModelSizes
from zerotune.model.tower_sizes import ImageCost, TowerSizes
from zerotune.model.vision.prefetch import MOST_HELD
from zerotune.planning.data_sizes import DataSizes
from zerotune.planning.scenario import Scenario

_FEATURE_COPIES = 2  # They are laid end to end, and then in the order of the row's placeholders.


class TowerMemory(NamedTuple):
    """The bytes of a micro-batch's images."""

    kept: float = 0.0
    """While the language model runs."""
    peak: float = 0.0
    """While the tower runs. The language model then holds no activations."""


def frozen_parameters(sizes: ModelSizes) -> int:
    """Those of a model's frozen tower, which each rank holds whole."""
    return sizes.tower.frozen_parameters if sizes.tower else 0


def frozen_weights(scenario: Scenario) -> float:
    """The bytes of the frozen towers that stay loaded."""
    resident = [scenario.sizes, *scenario.others] if scenario.keeps_others else [scenario.sizes]
    return sum(map(frozen_parameters, resident)) * scenario.element_bytes


def _one_pass(scenario: Scenario, tokens: float) -> ImageCost:
    """The most that the images of a micro-batch of this many tokens cost, in one pass of the tower."""
    tower = scenario.sizes.tower
    images = scenario.data.images
    if not tower or not images:
        return ImageCost()
    placeholders = scenario.data.image_tokens_in(tokens)
    # Small images cost more per placeholder if the processor pads them, and large ones if attention has a mask.
    costs = [tower.cost_together(size, max(1, placeholders / size)) for size in (images.mean, images.largest)]
    return ImageCost(*map(max, *costs))


def one_image(scenario: Scenario) -> float:
    """The tower's peak on the largest image, without gradients."""
    tower = scenario.sizes.tower
    images = scenario.data.images
    if not tower or not images:
        return 0.0
    cost = tower.cost(images.largest)
    return cost.pixels + cost.transient


def without_gradients(scenario: Scenario, tokens: float) -> float:
    """The tower's peak for a micro-batch without gradients. Only a tower that trains takes its images together."""
    cost = _one_pass(scenario, tokens)
    if scenario.sizes.tower and scenario.sizes.tower.trains:
        return cost.pixels + cost.transient
    return one_image(scenario) + _FEATURE_COPIES * cost.features


def in_training(scenario: Scenario, tokens: float) -> TowerMemory:
    """The memory for the images of a training micro-batch."""
    tower = scenario.sizes.tower
    if not tower:
        return TowerMemory()
    cost = _one_pass(scenario, tokens)
    features = _FEATURE_COPIES * cost.features
    if not tower.trains:
        return TowerMemory(features, without_gradients(scenario, tokens))
    peak = training_peak(cost, is_checkpointed=scenario.execution.checkpointed_layers > 0)
    saved = cost.saved_if_checkpointed if scenario.execution.checkpointed_layers else cost.saved
    return TowerMemory(saved + features, peak + features)


def training_peak(cost: ImageCost, is_checkpointed: bool) -> int:
    """The peak of a tower's two passes. A layer's gradients are allowed half as much as its forward pass takes."""
    gradients = min(cost.transient, cost.saved_by_a_layer or cost.transient) // 2
    if is_checkpointed:
        return cost.saved_if_checkpointed + cost.saved_by_a_layer + gradients
    return cost.saved + gradients


def prefetched(scenario: Scenario) -> float:
    """The host memory for the pixels or cached features that a rank prepares ahead, for each model that is loaded."""
    tower = scenario.sizes.tower
    images = scenario.data.images
    if not tower or not tower.probes or not images:
        return 0.0

    def held(placeholders: int) -> int:
        cost = tower.cost(placeholders)
        size = max(cost.pixels, cost.features)
        return pinned_size(size) if scenario.device.is_gpu else size

    # The present step and the next are prepared.
    count = min(MOST_HELD, 2 * scenario.data.most_images_in_a_step)
    readers = 1 + len(scenario.others) if scenario.keeps_others else 1
    return readers * (held(images.largest) + max(0, count - 1) * held(images.mean))


@functools.lru_cache(maxsize=16)
def _busiest_ranks_flops(tower: TowerSizes, data: DataSizes, ranks: int) -> tuple[float, float]:
    """The forward and the backward FLOPs in a mean step. An example's images count as equal in size."""
    images = data.images
    assert images is not None
    sizes, size_of_example = np.unique(images.tokens // np.maximum(1, images.counts), return_inverse=True)
    costs = [tower.cost(size) for size in sizes.tolist()]
    by_size = np.array([(cost.forward_flops, cost.backward_flops) for cost in costs], np.float64)
    by_example = by_size[size_of_example] * images.counts[:, None]  # [examples, 2]
    # However many ranks there are, one of them gets the step's costliest example.
    busiest = np.maximum(np.add.reduceat(by_example, data.starts) / ranks, np.maximum.reduceat(by_example, data.starts))
    forward, backward = busiest.mean(0).tolist()
    return forward, backward


def step_flops(scenario: Scenario, micro_batches: float) -> float:
    """The FLOPs of all towers on the busiest rank, in a mean step of the run and with any recomputation."""
    tower = scenario.sizes.tower
    images = scenario.data.images
    if not tower or not images:
        return 0.0
    forward, backward = _busiest_ranks_flops(tower, scenario.data, scenario.ranks)
    needs = scenario.settings.needs
    assert needs is not None
    is_own_reference = needs.reference and not needs.reference_model
    # Another model's tower is weighed by its size. A copy of this model counts among this tower's own passes.
    others = sum(sizes.tower.parameters for sizes in scenario.others if sizes.tower)
    if is_own_reference and scenario.sampling and not scenario.spec.uses_lora:
        others -= tower.parameters
    other_passes = others / tower.parameters
    if not scenario.sampling:  # The other models' outputs are kept.
        other_passes *= images.first_epoch_fraction
    reference_passes = 0.0
    if is_own_reference:
        reference_passes = 1 if scenario.sampling else images.first_epoch_fraction
    passes = 1 + reference_passes + bool(scenario.sampling) + needs.inference_passes
    if not tower.trains:
        if tower.cache_suffices:
            passes = images.first_epoch_fraction
        return forward * (passes + other_passes)

    passes += scenario.execution.checkpointed_layers > 0
    count = max(1.0, images.counts.sum() / len(scenario.data.starts) / scenario.ranks / micro_batches)
    alone = count * tower.cost(images.mean).forward_flops
    crowding = tower.cost_together(images.mean, count).forward_flops / alone if alone else 1.0
    return (forward * passes + backward) * crowding + forward * other_passes
