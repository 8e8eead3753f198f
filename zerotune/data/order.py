"""Which examples each step takes: a pure function of the seed, so resuming needs only a step number."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from zerotune.options.sections import Benchmarking, General

Keys = NDArray[np.int64]


def shuffled(count: int, *seed: int) -> Keys:
    """A permutation of `range(count)` that depends only on the seed."""
    # RandomState's stream is frozen across NumPy versions and Generator's is not: a resumed run needs the same draw.
    return np.random.RandomState([part for number in seed for part in divmod(number, 2**32)]).permutation(count)


@dataclass(frozen=True)
class Step:
    """The examples of one optimizer step, as keys."""

    number: int
    """The first step is number 1."""
    keys: Keys
    epoch: float
    """Epochs completed once this step is done."""
    samples_seen: int


class DataOrder:
    """The number of steps in a run, and the examples of each."""

    def __init__(
        self, keys: Keys, options: General, shuffles: bool = True, benchmarking: Benchmarking | None = None
    ) -> None:
        self.keys, self.batch_size = keys, options.batch_size
        self.seed = options.seed if shuffles else None
        self.follows_trainer = options.follow_trainer
        self.rearranged: dict[int, Keys] = {}
        """For an epoch during which the data changed, its order as positions in `keys`."""
        self.steps_per_epoch = math.ceil(len(keys) / options.batch_size)  # The last, smaller step is kept.
        by_epochs = math.ceil(round(options.num_train_epochs * self.steps_per_epoch, 6))
        self.total = options.max_steps if options.max_steps > 0 else max(1, by_epochs)
        if benchmarking and benchmarking.is_on:
            windows = (
                (benchmarking.bench_start, benchmarking.bench_steps),
                (benchmarking.profile_start, benchmarking.profile_steps),
            )
            needed = max(start + steps for start, steps in windows if start >= 0)
            # A benchmark continues into further epochs until it has its steps. Only --max_steps ends it sooner.
            self.total = needed if benchmarking.bench_start >= 0 and options.max_steps < 0 else min(needed, self.total)

    def of_other_examples(self, count: int, rearranged: dict[int, Keys]) -> "DataOrder":
        """The order that the same seed and batch size give to this many examples, whose keys count from 0."""
        other = DataOrder(np.arange(count), General(batch_size=self.batch_size, follow_trainer=self.follows_trainer))
        other.seed, other.rearranged = self.seed, rearranged
        return other

    def of_epoch(self, epoch: int) -> Keys:
        """The keys in the order in which this epoch, counted from 0, takes them."""
        if epoch in self.rearranged:
            return self.keys[self.rearranged[epoch]]
        if self.seed is None:
            return self.keys
        if self.follows_trainer:
            import torch

            generator = torch.Generator().manual_seed(self.seed + epoch)  # This is accelerate's SeedableRandomSampler.
            return self.keys[torch.randperm(len(self.keys), generator=generator).numpy()]
        return self.keys[shuffled(len(self.keys), self.seed, 0, epoch)]

    def steps(self, after: int = 0) -> Iterator[Step]:
        """The steps that follow step `after`."""
        order = None
        for done in range(after, self.total):
            epoch, index = divmod(done, self.steps_per_epoch)
            if order is None or index == 0:
                order = self.of_epoch(epoch)
            end = min((index + 1) * self.batch_size, len(order))
            keys = order[index * self.batch_size : end]
            yield Step(done + 1, keys, epoch + (index + 1) / self.steps_per_epoch, epoch * len(order) + end)

    def visited(self, after: int = 0) -> Keys:
        """The distinct examples of the steps after this one, in the order in which they are first met."""
        seen: dict[int, None] = {}
        for step in self.steps(after):
            seen.update(dict.fromkeys(step.keys.tolist()))
            if step.number - after >= 2 * self.steps_per_epoch:  # These steps span a whole epoch.
                break
        return np.fromiter(seen, np.int64)
