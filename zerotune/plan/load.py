"""How many tokens the data puts on a rank, at any token budget, without packing any step."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from zerotune.data.corpus import Corpus
from zerotune.data.order import Keys, Schedule

_MOST_STEPS, _MOST_EXAMPLES = 50_000, 1_000_000


class Share(NamedTuple):
    """The busiest rank's part of a mean step."""

    tokens: float
    micro_batches: float


@dataclass(frozen=True, eq=False)
class Load:
    """The sizes of the examples in the run's first steps, in their order."""

    lengths: Keys
    """Tokens in each example."""
    widths: Keys
    """Tokens in each example's longest sequence."""
    sequences: Keys
    """Two for a pair, and otherwise one."""
    starts: Keys
    """The index of each step's first example."""
    longest: int
    """Tokens in the largest example of the whole run, which runs whole whatever the budget."""
    learned_share: float
    examples: int
    """In the training data."""

    @classmethod
    def of(cls, corpus: Corpus, schedule: Schedule) -> "Load":
        lengths, context, first, learned = map(corpus.pool.column, ("length", "context", "first", "targets"))
        count = max(1, min(_MOST_STEPS, _MOST_EXAMPLES // schedule.batch_size))
        steps = [step.keys for step in itertools.islice(schedule.steps(), count)]
        keys = np.concatenate(steps)
        return cls(
            lengths=lengths[keys].astype(np.int64),
            widths=np.maximum(context + first, lengths - first)[keys].astype(np.int64),
            sequences=1 + (context + first < lengths)[keys],
            starts=np.cumsum([0, *map(len, steps[:-1])]),
            longest=int(lengths[keys if len(steps) == schedule.total else corpus.train].max()),
            learned_share=float(learned[corpus.train].sum() / lengths[corpus.train].sum()),
            examples=len(corpus.train),
        )

    def rebatched(self, batch_size: int) -> "Load":
        """The same examples in whole steps of another size."""
        count = max(1, len(self.lengths) // batch_size) * batch_size
        lengths, widths, sequences = (np.resize(sizes, count) for sizes in (self.lengths, self.widths, self.sequences))
        starts = np.arange(0, count, batch_size)
        return replace(self, lengths=lengths, widths=widths, sequences=sequences, starts=starts)

    def truncated(self, limit: int) -> "Load":
        """With no sequence longer than the limit."""
        lengths = np.minimum(self.lengths, limit * self.sequences)
        longest = min(self.longest, limit * int(self.sequences.max()))
        return replace(self, lengths=lengths, widths=np.minimum(self.widths, limit), longest=longest)

    @functools.cached_property
    def padded(self) -> "Load":
        """As the padded path counts tokens: every sequence may be as long as its step's longest."""
        widths = np.repeat(np.maximum.reduceat(self.widths, self.starts), self._sizes)
        lengths = widths * self.sequences
        return replace(
            self,
            lengths=lengths,
            widths=widths,
            longest=max(self.longest, int(lengths.max())),
            learned_share=self.learned_share * float(self.lengths.sum() / lengths.sum()),
        )

    @functools.cached_property
    def _sizes(self) -> Keys:
        return np.diff(self.starts, append=len(self.lengths))

    @functools.cached_property
    def _step_longest(self) -> Keys:
        return np.maximum.reduceat(self.lengths, self.starts)

    @functools.cached_property
    def step_tokens(self) -> Keys:
        """Over all ranks."""
        return np.add.reduceat(self.lengths, self.starts)

    @functools.cached_property
    def mean_length(self) -> float:
        return float(self.lengths.mean())

    @functools.cached_property
    def sequence_length(self) -> float:
        """Of the sequence that a token is in, on average over the tokens."""
        return float(np.average(self.widths, weights=self.lengths))

    @functools.cached_property
    def _budgeted_tokens(self) -> Callable[[int], Keys]:
        """Of each step, at a budget. An example that is longer runs alone, and so fills just one micro-batch."""
        return functools.cache(lambda budget: np.add.reduceat(np.minimum(self.lengths, budget), self.starts))

    def _rounds(self, budget: int, ranks: int, cap: int | None) -> Keys:
        """A step is split into the fewest rounds of one micro-batch per rank that fit the budget and the cap."""
        needed = np.maximum(self._budgeted_tokens(budget) / budget, self._sizes / (cap or self._sizes))
        return np.ceil(np.minimum(needed, self._sizes) / ranks).astype(np.int64)

    def micro_batch(self, budget: int, ranks: int, cap: int | None) -> float:
        """Tokens in the largest micro-batch. Examples do not divide evenly, for which half a mean one is allowed."""
        parts = ranks * self._rounds(budget, ranks, cap)
        tokens = self.step_tokens / parts + (parts > 1) * self.step_tokens / self._sizes / 2
        return float(max(self.longest, min(budget, tokens.max())))

    def share(self, budget: int, ranks: int, cap: int | None) -> Share:
        tokens = np.maximum(self.step_tokens / ranks, self._step_longest)
        return Share(float(tokens.mean()), float(self._rounds(budget, ranks, cap).mean()))
