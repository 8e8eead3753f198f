"""Which examples each step takes: a pure function of the seed, so resuming needs only a step number."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from zerotune.options import Options

Keys = NDArray[np.int64]


def shuffled(count: int, *seed: int) -> Keys:
    # RandomState's stream is frozen across NumPy versions and Generator's is not: a resumed run needs the same draw.
    return np.random.RandomState([part for each in seed for part in divmod(each, 2**32)]).permutation(count)


@dataclass(frozen=True)
class Step:
    number: int
    """From 1."""
    keys: Keys
    epoch: float
    """Epochs completed once this step is done."""
    samples_seen: int


class Schedule:
    def __init__(self, keys: Keys, options: Options) -> None:
        self.keys, self.batch_size = keys, options.batch_size
        self.seed = None if options.no_shuffle else options.seed
        self.rearranged: dict[int, Keys] = {}
        """For an epoch during which the data changed, its order as positions in `keys`."""
        self.steps_per_epoch = math.ceil(len(keys) / options.batch_size)  # the last, smaller step is kept
        by_epochs = math.ceil(round(options.num_train_epochs * self.steps_per_epoch, 6))
        self.total = options.max_steps if options.max_steps > 0 else max(1, by_epochs)
        if options.measuring:
            windows = ((options.bench_start, options.bench_steps), (options.profile_start, options.profile_steps))
            needed = max(start + steps for start, steps in windows if start >= 0)
            # A benchmark goes on into further epochs until it has its steps; only --max_steps cuts it short.
            self.total = needed if options.bench_start >= 0 and options.max_steps < 0 else min(needed, self.total)

    def order(self, epoch: int) -> Keys:
        """The keys in the order in which this epoch, counted from 0, takes them."""
        if epoch in self.rearranged:
            return self.keys[self.rearranged[epoch]]
        return self.keys if self.seed is None else self.keys[shuffled(len(self.keys), self.seed, 0, epoch)]

    def steps(self, after: int = 0) -> Iterator[Step]:
        order = None
        for done in range(after, self.total):
            epoch, index = divmod(done, self.steps_per_epoch)
            if order is None or index == 0:
                order = self.order(epoch)
            end = min((index + 1) * self.batch_size, len(order))
            keys = order[index * self.batch_size : end]
            yield Step(done + 1, keys, epoch + (index + 1) / self.steps_per_epoch, epoch * len(order) + end)

    def visited(self, after: int = 0) -> Keys:
        """The distinct examples of the steps after this one, in the order in which they are first met."""
        seen: dict[int, None] = {}
        for step in self.steps(after):
            seen.update(dict.fromkeys(step.keys.tolist()))
            if step.number - after >= 2 * self.steps_per_epoch:  # a whole epoch lies within
                break
        return np.fromiter(seen, np.int64)
