"""A vision tower's size, and what an image costs it. `planning/tower_run.py` measures those costs."""

import bisect
from dataclasses import dataclass
from typing import NamedTuple


class ImageCost(NamedTuple):
    """What one pass of the tower takes. Memory is in bytes, in the run's precision."""

    forward_flops: int = 0
    backward_flops: int = 0
    pixels: int = 0
    """The bytes of its arguments."""
    features: int = 0
    transient: int = 0
    """The peak of a pass that saves nothing for a backward pass."""
    saved: int = 0
    """What it saves for the backward pass without gradient checkpointing."""
    saved_if_checkpointed: int = 0
    saved_by_a_layer: int = 0
    """The most that one layer saves, and so holds while it is recomputed."""


class CostedImage(NamedTuple):
    """An image whose cost has been measured."""

    placeholders: int
    cost: ImageCost


@dataclass(frozen=True)
class TowerSizes:
    """The vision tower of a run that reads images, with its projector."""

    parameters: int
    trains: bool
    """If so, the tower is part of the model, whose sizes count it. Otherwise each rank holds it whole."""
    probes: tuple[CostedImage, ...] = ()
    """Some of the data's images, by rising placeholders. Without any, all costs are 0."""
    interference: CostedImage = CostedImage(1, ImageCost())
    """What two images of this size cost together beyond their own costs. Pixtral, for one, masks attention between
    the images of a pass, and does not skip it."""
    cache_suffices: bool = False
    """Whether a frozen tower's features can be expected in the cache when their image comes again."""

    @property
    def frozen_parameters(self) -> int:
        return 0 if self.trains else self.parameters

    def cost(self, placeholders: int) -> ImageCost:
        """An image's cost, in whole numbers so that all ranks agree.

        The cost per placeholder is interpolated between the probes. That is exact for a sum of a linear and a
        quadratic term, as matmuls and attention are.
        """
        if not self.probes:
            return ImageCost()
        index = bisect.bisect_left(self.probes, placeholders, key=lambda probe: probe.placeholders)
        low = self.probes[max(0, index - 1)]
        high = self.probes[min(index, len(self.probes) - 1)]
        if low is high:
            return ImageCost(*(amount * placeholders // low.placeholders for amount in low.cost))
        low_weight = (high.placeholders - placeholders) * high.placeholders
        high_weight = (placeholders - low.placeholders) * low.placeholders
        divisor = (high.placeholders - low.placeholders) * low.placeholders * high.placeholders
        amounts = []
        for below, above in zip(low.cost, high.cost, strict=True):
            amounts.append(placeholders * (below * low_weight + above * high_weight) // divisor)
        return ImageCost(*amounts)

    def cost_together(self, placeholders: int, images: float) -> ImageCost:
        """The cost of one pass over this many images of one size."""
        pairs = max(0, images * (images - 1) / 2) * (placeholders / self.interference.placeholders) ** 2
        terms = zip(self.cost(placeholders), self.interference.cost, strict=True)
        return ImageCost(*(round(own * images + between * pairs) for own, between in terms))

    def flops(self, placeholders: int) -> int:
        """An image's FLOPs in training, without recomputation."""
        cost = self.cost(placeholders)
        return cost.forward_flops + cost.backward_flops
