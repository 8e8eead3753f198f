"""How many tokens the data puts on a rank, at any token budget, without packing any step."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from zerotune.data.corpus import Corpus
from zerotune.data.order import DataOrder, Keys
from zerotune.packing.overlap import Overlap, sampled_steps
from zerotune.packing.split import Division
from zerotune.planning.image_sizes import ImageSizes

# Only a run's first steps are looked at, which bounds the time that planning takes.
_MOST_STEPS = 50_000
_MOST_EXAMPLES = 1_000_000


class RankLoad(NamedTuple):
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
    """Tokens in the largest example of the whole run."""
    target_share: float
    examples: int
    """The number of training examples."""
    prompt_share: float = 0.0
    """The fraction of `lengths` that is computed again if the sequences of an example do not share their prompt."""
    overlap: Overlap = Overlap()
    """What a micro-batch saves by computing the examples' common prefixes once."""
    longest_part: int | None = None
    """Tokens in the longest sequence of the whole run, if an example over the budget is taken apart."""
    longest_in_evaluation: int = 0
    """The most tokens of the eval set that must run together."""
    images: ImageSizes | None = None

    @classmethod
    def of(cls, corpus: Corpus, order: DataOrder, is_divisible: bool = False) -> "DataSizes":
        """Collect the sizes from the corpus's statistics. Tokens are read only for a sample of the steps."""
        lengths = corpus.pool.sizes("tokens")
        widths = corpus.pool.sizes("longest")
        sequences = corpus.pool.sizes("sequences")
        targets = corpus.pool.sizes("targets")
        step_count = max(1, min(_MOST_STEPS, _MOST_EXAMPLES // order.batch_size))
        steps = [step.keys for step in itertools.islice(order.steps(), step_count)]
        keys = np.concatenate(steps)
        repeated_prompts = (corpus.pool.sizes("unshared_tokens") - lengths)[keys]
        # If the run goes on beyond these steps, any training example may come up.
        visited = keys if len(steps) == order.total and not corpus.is_sample else corpus.train
        together = widths if is_divisible else lengths
        growth = corpus.longest / corpus.longest_found  # A stream's later rows may be longer than its sample's.
        first_epoch_fraction = 1 if corpus.is_sample else min(1, order.steps_per_epoch / order.total)
        return cls(
            lengths=lengths[keys],
            widths=widths[keys],
            sequences=sequences[keys],
            starts=np.cumsum([0, *map(len, steps[:-1])]),
            longest=round(growth * int(lengths[visited].max())),
            target_share=float(targets[corpus.train].sum() / lengths[corpus.train].sum()),
            examples=len(corpus.train),
            prompt_share=float(repeated_prompts.sum() / lengths[keys].sum()),
            overlap=Overlap.of(sampled_steps(corpus, order)),
            longest_part=round(growth * int(widths[visited].max())) if is_divisible else None,
            longest_in_evaluation=int(together[corpus.eval].max(initial=0)),
            images=ImageSizes.of(corpus, keys, first_epoch_fraction),
        )

    @property
    def smallest_budget(self) -> int:
        """The most tokens that must run together, whatever the budget."""
        return self.longest_part or self.longest

    def rebatched(self, batch_size: int) -> "DataSizes":
        """The same examples in whole steps of another size."""
        count = max(1, len(self.lengths) // batch_size) * batch_size
        return replace(
            self,
            lengths=np.resize(self.lengths, count),
            widths=np.resize(self.widths, count),
            sequences=np.resize(self.sequences, count),
            starts=np.arange(0, count, batch_size),
            images=self.images and self.images.resized(count),
        )

    def truncated(self, limit: int) -> "DataSizes":
        """The same examples, truncated to this many tokens per sequence."""
        lengths = np.minimum(self.lengths, limit * self.sequences)
        longest = min(self.longest, limit * int(self.sequences.max()))
        fraction, typical, universal = self.overlap
        return replace(
            self,
            lengths=lengths,
            widths=np.minimum(self.widths, limit),
            longest=longest,
            overlap=Overlap(fraction, min(typical, limit), min(universal, limit)),
            longest_part=self.longest_part and min(self.longest_part, limit),
            longest_in_evaluation=min(self.longest_in_evaluation, limit * int(self.sequences.max())),
        )

    def with_smaller_images(self, placeholders: int) -> "DataSizes":
        """The same examples, if no image had more placeholders than this."""
        assert self.images is not None
        images = self.images.limited(placeholders)
        saved = self.images.tokens - images.tokens
        lengths = self.lengths - saved
        widths = np.maximum(1, self.widths - saved)
        # The examples that are not listed here are taken to lose as much as the longest that are.
        off_longest = int(self.lengths.max() - lengths.max())
        off_widest = int(self.widths.max() - widths.max())
        fraction, typical, universal = self.overlap
        return replace(
            self,
            lengths=lengths,
            widths=widths,
            longest=self.longest - off_longest,
            target_share=min(1.0, self.target_share * float(self.lengths.sum() / lengths.sum())),
            overlap=Overlap(fraction, min(typical, float(widths.mean())), min(universal, int(widths.min()))),
            longest_part=self.longest_part and self.longest_part - off_widest,
            longest_in_evaluation=max(0, self.longest_in_evaluation - off_longest),
            images=images,
        )

    @functools.cached_property
    def most_images_in_a_step(self) -> int:
        return int(np.add.reduceat(self.images.counts, self.starts).max()) if self.images else 0

    @functools.cached_property
    def _image_bounds(self) -> tuple[float, int]:
        """The highest share of placeholders among an example's own tokens, and the most that a step has."""
        assert self.images is not None
        tokens = self.images.tokens
        own = np.maximum(self.lengths - self.overlap.typical_prefix, np.maximum(1, tokens))
        return float((tokens / own).max()), int(np.add.reduceat(tokens, self.starts).max())

    def image_tokens_in(self, tokens: float) -> float:
        """The most placeholders in a micro-batch of this many tokens, if it has the examples richest in them."""
        if not self.images:
            return 0
        share, in_a_step = self._image_bounds
        return max(min(share * tokens, in_a_step), min(tokens, self.images.most_tokens))

    def _inflated(self, lengths: Keys, widths: Keys) -> "DataSizes":
        """The same examples with more tokens to compute, none of which are shared."""
        return replace(
            self,
            lengths=lengths,
            widths=widths,
            longest=max(self.longest, int(lengths.max())),
            target_share=self.target_share * float(self.lengths.sum() / lengths.sum()),
            overlap=Overlap(),
        )

    @functools.cached_property
    def flat(self) -> "DataSizes":
        """As a packed row without prefix sharing counts tokens."""
        lengths = np.ceil(self.lengths * (1 + self.prompt_share)).astype(np.int64)
        return self._inflated(np.minimum(lengths, self.widths * self.sequences), self.widths)

    @functools.cached_property
    def padded(self) -> "DataSizes":
        """The most that the padded path can compute, which is if every sequence runs beside its step's longest."""
        step_widths = np.maximum.reduceat(self.widths, self.starts)  # [steps]
        widths = np.repeat(step_widths, self._step_examples)  # [examples]
        return self._inflated(widths * self.sequences, widths)

    @functools.cached_property
    def _step_examples(self) -> Keys:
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
    def targets_per_computed_token(self) -> float:
        """Shared prefixes have few targets, so sharing raises the share of the computed tokens that have one."""
        computed_length = max(1, self.mean_length - self.overlap.typical_prefix)
        return min(1.0, self.target_share * self.mean_length / computed_length)

    @functools.cached_property
    def _tokens_after_prefix(self) -> Callable[[float], Keys]:
        """Each step's tokens beyond the typical prefix, if no example counts for more than a given number."""
        after_prefix = np.maximum(1, self.lengths - self.overlap.typical_prefix)  # [examples]

        # The plan compares many settings that have the same few budgets.
        @functools.cache
        def by_step(limit: float) -> Keys:
            return np.add.reduceat(np.minimum(after_prefix, limit), self.starts)

        return by_step

    def _rounds(self, budget: int, ranks: int, cap: int | None) -> Keys:
        """A step is split into the fewest rounds of one micro-batch per rank that fit the budget and the cap.

        Each micro-batch computes the prefix once. A longer example runs alone, and so counts as one full budget.
        """
        examples = self._step_examples
        room = max(1, budget - self.overlap.typical_prefix)
        needed_for_budget = self._tokens_after_prefix(room) / room
        needed_for_cap = examples / (cap or examples)
        # A step has no more micro-batches than examples.
        micro_batches = np.minimum(np.maximum(needed_for_budget, needed_for_cap), examples)
        return np.ceil(micro_batches / ranks).astype(np.int64)

    def micro_batch(self, budget: int, ranks: int, cap: int | None) -> float:
        """Tokens in the largest micro-batch. Examples do not divide evenly, for which half a mean one is allowed.

        Memory must suffice in every step, so only the prefix that all examples have is counted as shared.
        """
        micro_batches = ranks * self._rounds(budget, ranks, cap)  # [steps]
        prefix = self.overlap.universal_prefix
        after_prefix = self.step_tokens - prefix * self._step_examples
        imbalance = (micro_batches > 1) * after_prefix / self._step_examples / 2
        tokens = prefix + after_prefix / micro_batches + imbalance
        largest = min(budget, max(self.longest, tokens.max()))
        return float(max(self.smallest_budget, largest))

    @functools.cached_property
    def shortest(self) -> int:
        return int(self.lengths.min())

    def fraction_above(self, tokens: float) -> float:
        """The fraction of all tokens that are in examples of more than this many."""
        return float(self.lengths[self.lengths > tokens].sum() / self.lengths.sum())

    def _repeated_tokens(self, budget: int) -> Keys | int:
        """For each step, what its examples over the budget compute again if they are taken apart."""
        if self.longest_part is None or self.longest <= budget:
            return 0
        # Each example counts as one prefix with equal branches, as a prompt and its completions are.
        others = np.maximum(1, self.sequences - 1)
        branch = np.maximum(1, (self.lengths - self.widths) / others)
        prefix = np.maximum(0, self.widths - branch)
        branches_per_part = np.maximum(1, (budget - prefix) // branch)
        parts = np.where(self.lengths > budget, np.ceil(self.sequences / branches_per_part), 1)
        return np.add.reduceat((parts - 1) * prefix, self.starts)

    def _by_step(self, budget: int, ranks: int, cap: int | None) -> tuple[np.ndarray, Keys]:
        """The busiest rank's tokens and micro-batches in each step."""
        rounds = self._rounds(budget, ranks, cap)
        with_sharing = self._tokens_after_prefix(np.inf) / ranks + rounds * self.overlap.typical_prefix
        without_sharing = self.step_tokens / ranks
        # However many ranks there are, one of them gets the step's longest example.
        tokens = np.maximum(np.minimum(with_sharing, without_sharing), self._step_longest)
        return tokens + self._repeated_tokens(budget) / ranks, rounds

    def share(self, budget: int, ranks: int, cap: int | None, division: Division) -> RankLoad:
        """The busiest rank's part of a mean step."""
        tokens, rounds = self._by_step(budget, ranks, cap)
        size = division.ranks_per_row
        if size > 1:
            # A group acts as one rank with a larger budget.
            group_tokens, group_rounds = self._by_step(budget * size, ranks // size, cap)
            is_divided = division.every_row | (self._step_longest > budget)
            tokens = np.where(is_divided, group_tokens / size, tokens)
            rounds = np.where(is_divided, group_rounds, rounds)
        return RankLoad(float(tokens.mean()), float(rounds.mean()))
