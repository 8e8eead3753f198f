"""How many tokens the data puts on a rank, at any token budget, without packing any step."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from zerotune.data.corpus import Corpus
from zerotune.data.order import DataOrder, Keys

_MOST_STEPS, _MOST_EXAMPLES = 50_000, 1_000_000


class Share(NamedTuple):
    """The busiest rank's part of a mean step."""

    tokens: float
    micro_batches: float


@dataclass(frozen=True, eq=False)
class DataSizes:
    """The sizes of the examples in the run's first steps, in their order."""

    lengths: Keys
    """Tokens in each example."""
    widths: Keys
    """Tokens in each example's longest sequence."""
    sequences: Keys
    """The number of sequences in each example."""
    starts: Keys
    """The index of each step's first example."""
    longest: int
    """Tokens in the largest example of the whole run, which runs whole whatever the budget."""
    target_share: float
    examples: int
    """The number of training examples."""

    @classmethod
    def of(cls, corpus: Corpus, order: DataOrder) -> "DataSizes":
        """Collect the sizes from the corpus's statistics, without reading any tokens."""
        lengths, widths, sequences, targets = map(corpus.pool.column, ("tokens", "longest", "sequences", "targets"))
        count = max(1, min(_MOST_STEPS, _MOST_EXAMPLES // order.batch_size))
        steps = [step.keys for step in itertools.islice(order.steps(), count)]
        keys = np.concatenate(steps)
        return cls(
            lengths=lengths[keys],
            widths=widths[keys],
            sequences=sequences[keys],
            starts=np.cumsum([0, *map(len, steps[:-1])]),
            longest=int(lengths[keys if len(steps) == order.total else corpus.train].max()),
            target_share=float(targets[corpus.train].sum() / lengths[corpus.train].sum()),
            examples=len(corpus.train),
        )

    def rebatched(self, batch_size: int) -> "DataSizes":
        """The same examples in whole steps of another size."""
        count = max(1, len(self.lengths) // batch_size) * batch_size
        lengths, widths, sequences = (np.resize(sizes, count) for sizes in (self.lengths, self.widths, self.sequences))
        starts = np.arange(0, count, batch_size)
        return replace(self, lengths=lengths, widths=widths, sequences=sequences, starts=starts)

    def truncated(self, limit: int) -> "DataSizes":
        """The same examples, truncated to this many tokens per sequence."""
        lengths = np.minimum(self.lengths, limit * self.sequences)
        longest = min(self.longest, limit * int(self.sequences.max()))
        return replace(self, lengths=lengths, widths=np.minimum(self.widths, limit), longest=longest)

    @functools.cached_property
    def padded(self) -> "DataSizes":
        """As the padded path counts tokens: every sequence may be as long as its step's longest."""
        widths = np.repeat(np.maximum.reduceat(self.widths, self.starts), self._sizes)
        lengths = widths * self.sequences
        return replace(
            self,
            lengths=lengths,
            widths=widths,
            longest=max(self.longest, int(lengths.max())),
            target_share=self.target_share * float(self.lengths.sum() / lengths.sum()),
        )

    @functools.cached_property
    def _sizes(self) -> Keys:
        return np.diff(self.starts, append=len(self.lengths))

    @functools.cached_property
    def _step_longest(self) -> Keys:
        return np.maximum.reduceat(self.lengths, self.starts)

    @functools.cached_property
    def step_tokens(self) -> Keys:
        """The tokens in each step, over all ranks."""
        return np.add.reduceat(self.lengths, self.starts)

    @functools.cached_property
    def mean_length(self) -> float:
        return float(self.lengths.mean())

    @functools.cached_property
    def sequence_length(self) -> float:
        """The length of the sequence that a token is in, averaged over all tokens."""
        return float(np.average(self.widths, weights=self.lengths))

    @functools.cached_property
    def _budgeted_tokens(self) -> Callable[[int], Keys]:
        """Each step's tokens, given a budget. A longer example runs alone, and so counts as one full budget."""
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
        """The busiest rank's part of a mean step."""
        tokens = np.maximum(self.step_tokens / ranks, self._step_longest)
        return Share(float(tokens.mean()), float(self._rounds(budget, ranks, cap).mean()))
