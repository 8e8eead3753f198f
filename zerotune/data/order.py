"""Which examples each step takes: a pure function of the seed, so resuming needs only a step number."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from zerotune.data.needs import Sampling
from zerotune.options.sections import Benchmarking, General

Keys = NDArray[np.int64]
_SHUFFLE_STREAM = 0  # The draws in selection.py use the streams from 1 on.


def shuffled(count: int, *seed: int) -> Keys:
    """A permutation of `range(count)` that depends only on the seed."""
    words: list[int] = []
    for number in seed:
        words += divmod(number, 2**32)  # RandomState takes its seed in 32-bit words.
    # RandomState's stream is frozen across NumPy versions and Generator's is not: a resumed run needs the same draw.
    return np.random.RandomState(words).permutation(count)


def _steps_to_measure(benchmarking: Benchmarking) -> int:
    """The number of steps after which both the benchmark and the profile are complete."""
    windows = (
        (benchmarking.bench_start, benchmarking.bench_steps),
        (benchmarking.profile_start, benchmarking.profile_steps),
    )
    return max(start + steps for start, steps in windows if start >= 0)


@dataclass(frozen=True)
class Step:
    """The examples of one optimizer step, as keys."""

    number: int
    """The first step is number 1."""
    keys: Keys
    epoch: float
    """Epochs completed once this step is done."""
    samples_seen: int


@dataclass(frozen=True)
class Cycle:
    """The steps that train on prompts which are sampled together. They take its batches in turn, perhaps repeatedly."""

    first: int
    """The number of its first step."""
    batches: list[Keys]
    steps: int


class DataOrder:
    """The number of steps in a run, and the examples of each."""

    def __init__(
        self,
        keys: Keys,
        options: General,
        shuffles: bool = True,
        benchmarking: Benchmarking | None = None,
        sampling: Sampling | None = None,
    ) -> None:
        self.sampling = sampling
        self.batches_per_cycle = sampling.steps_per_generation if sampling else 1
        self.iterations = sampling.iterations if sampling else 1
        self.keys = keys
        self.batch_size = options.batch_size
        self.seed = options.seed if shuffles else None
        self.follows_trainer = options.follow_trainer
        self.rearranged: dict[int, Keys] = {}
        """For an epoch during which the data changed, its order as positions in `keys`."""
        self.drops_last = options.drop_last
        self.batches_per_epoch = math.ceil(len(keys) / options.batch_size)
        if options.drop_last:
            self.batches_per_epoch = max(1, len(keys) // options.batch_size)  # An epoch's only step is kept.
        self.steps_per_epoch = self.batches_per_epoch * self.iterations
        self._latest: tuple[int, Keys] | None = None
        # Rounding first keeps a floating-point error, as in 1.1 * 50, from adding a step.
        by_epochs = math.ceil(round(options.num_train_epochs * self.steps_per_epoch, 6))
        self.total = options.max_steps if options.max_steps > 0 else max(1, by_epochs)
        if benchmarking and benchmarking.is_on:
            needed = _steps_to_measure(benchmarking)
            if benchmarking.bench_start >= 0 and options.max_steps < 0:
                # A benchmark continues into further epochs until it has its steps. Only --max_steps ends it sooner.
                self.total = needed
            else:
                self.total = min(needed, self.total)

    def of_other_examples(self, count: int, rearranged: dict[int, Keys]) -> "DataOrder":
        """The order that the same seed and batch size give to this many examples, whose keys count from 0."""
        options = General(batch_size=self.batch_size, follow_trainer=self.follows_trainer, drop_last=self.drops_last)
        other = DataOrder(np.arange(count), options, sampling=self.sampling)
        other.seed = self.seed
        other.rearranged = rearranged
        return other

    def _as_in_trl(self, seed: int, epoch: int) -> Keys:
        import torch

        if not self.drops_last:  # accelerate's SeedableRandomSampler seeds each epoch.
            return torch.randperm(len(self.keys), generator=torch.Generator().manual_seed(seed + epoch)).numpy()
        # The trainers that sample always drop the last step, and draw all epochs from one generator.
        generator = torch.Generator().manual_seed(seed)
        for _ in range(epoch):
            torch.randperm(len(self.keys), generator=generator)
        return torch.randperm(len(self.keys), generator=generator).numpy()

    def of_epoch(self, epoch: int) -> Keys:
        """The keys in the order in which this epoch, counted from 0, takes them."""
        if epoch in self.rearranged:
            return self.keys[self.rearranged[epoch]]
        if self.seed is None:
            return self.keys
        if self.follows_trainer:
            return self.keys[self._as_in_trl(self.seed, epoch)]
        return self.keys[shuffled(len(self.keys), self.seed, _SHUFFLE_STREAM, epoch)]

    def _batches_of_cycle(self, index: int) -> range:
        """The batches of the cycle that has the step with this index in its epoch. An epoch's last may have fewer."""
        first = index // (self.batches_per_cycle * self.iterations) * self.batches_per_cycle
        return range(first, min(first + self.batches_per_cycle, self.batches_per_epoch))

    def examples_taken(self, steps: int) -> int:
        """How many of an epoch's examples its first steps have trained on or sampled."""
        if not steps:
            return 0
        return self._batches_of_cycle(steps - 1).stop * self.batch_size

    def _batch(self, order: Keys, index: int) -> Keys:
        return order[index * self.batch_size : (index + 1) * self.batch_size]

    def cycle(self, step: int) -> Cycle:
        """The cycle that this step belongs to."""
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        if self._latest is None or self._latest[0] != epoch:
            self._latest = (epoch, self.of_epoch(epoch))
        batches = self._batches_of_cycle(index)
        first = epoch * self.steps_per_epoch + batches.start * self.iterations + 1
        keys = [self._batch(self._latest[1], batch) for batch in batches]
        return Cycle(first, keys, len(batches) * self.iterations)

    def steps(self, after: int = 0) -> Iterator[Step]:
        """The steps that follow step `after`."""
        order = None
        for done in range(after, self.total):
            epoch, index = divmod(done, self.steps_per_epoch)
            if order is None or index == 0:
                order = self.of_epoch(epoch)
            batches = self._batches_of_cycle(index)
            in_cycle = index - batches.start * self.iterations
            per_epoch = min(len(order), self.batches_per_epoch * self.batch_size)
            batches_seen = batches.start + min(in_cycle + 1, len(batches))
            yield Step(
                number=done + 1,
                keys=self._batch(order, batches[in_cycle % len(batches)]),
                epoch=epoch + (index + 1) / self.steps_per_epoch,
                samples_seen=epoch * per_epoch + min(batches_seen * self.batch_size, len(order)),
            )

    def visited(self, after: int = 0) -> Keys:
        """The distinct examples of the steps after this one, in the order in which they are first met."""
        seen: dict[int, None] = {}  # Unlike a set, a dict keeps its order.
        distinct = len(np.unique(self.keys))
        for step in self.steps(after):
            seen.update(dict.fromkeys(step.keys.tolist()))
            repeats_itself = self.seed is None and step.number - after >= 2 * self.steps_per_epoch
            if len(seen) == distinct or repeats_itself:
                break
        return np.fromiter(seen, np.int64)
