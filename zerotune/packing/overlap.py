"""How much the examples of a step have in common, measured on a sample of a run's steps."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from zerotune.data.corpus import Corpus
from zerotune.data.example import Example
from zerotune.data.order import DataOrder
from zerotune.data.prefixes import depth_first

_MOST_STEPS = 50
_MOST_EXAMPLES = 1024
_MOST_TOKENS = 2_000_000
_STEPS_TO_CHOOSE_FROM = 5_000
_LARGE_SAVING = 0.1
"""From this shared fraction on, a message also gives the saving as a factor."""


def sampled_steps(corpus: Corpus, order: DataOrder) -> list[list[Example]]:
    """The examples of a few steps. They are spread over the first epoch, in case the data is sorted."""
    step_tokens = order.batch_size * corpus.pool.sizes("tokens")[corpus.train].mean()
    count = max(1, min(_MOST_STEPS, _MOST_EXAMPLES // order.batch_size, int(_MOST_TOKENS / step_tokens)))
    steps = list(itertools.islice(order.steps(), min(order.steps_per_epoch, _STEPS_TO_CHOOSE_FROM)))
    chosen = np.unique(np.arange(count) * len(steps) // count)
    sample = [corpus.examples(steps[index].keys) for index in chosen]
    sampling = corpus.spec.needs.sampling
    if not sampling:
        return sample
    # These stand for completions of the greatest length. Each repeats a token of its own, so they share nothing.
    completions = [[token] * sampling.max_new_tokens for token in range(sampling.per_prompt)]
    completed = []
    for step in sample:
        completed.append([example.with_completions(completions) for example in step])
    return completed


def _shared_lengths(examples: Sequence[Example]) -> list[int]:
    """The length of the prefix that each sequence but the first shares with the one before it in depth-first order."""
    sequences = [sequence.keys for example in examples for sequence in example.sequences]
    return [length for _, length in depth_first(sequences)][1:]


class Overlap(NamedTuple):
    """The overlap within a step, before the step is split among micro-batches."""

    shared_fraction: float = 0.0
    """The fraction of the sequences' tokens that are shared."""
    typical_prefix: float = 0.0
    """The mean number of tokens that an example has in common with its neighbour in depth-first order."""
    universal_prefix: int = 0
    """The number of tokens that all examples start with."""

    @classmethod
    def of(cls, steps: Sequence[Sequence[Example]]) -> "Overlap":
        """Measure it on these steps."""
        examples = list(itertools.chain.from_iterable(steps))
        shared_tokens = sum(sum(_shared_lengths(step)) for step in steps)
        all_tokens = sum(example.unshared_tokens for example in examples)
        shared_fraction = shared_tokens / all_tokens
        neighbours = len(examples) - len(steps)  # A step of n examples has n - 1 pairs of neighbours.
        if not neighbours:
            return cls(shared_fraction)
        shared_within_examples = 0
        for example in examples:
            if len(example.sequences) > 1:
                shared_within_examples += sum(_shared_lengths([example]))
        typical_prefix = (shared_tokens - shared_within_examples) / neighbours
        return cls(shared_fraction, typical_prefix, universal_prefix=min(_shared_lengths(examples)))


def in_words(shared_fraction: float) -> str:
    """The saving, for a message."""
    saving = f"saves {shared_fraction:.0%} of the tokens"
    if shared_fraction >= _LARGE_SAVING:
        return f"{saving}, so {1 / (1 - shared_fraction):.1f}x fewer are computed"
    return saving
