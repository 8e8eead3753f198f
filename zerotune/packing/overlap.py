"""How much the examples of a step have in common, measured on a sample of a run's steps."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from zerotune.data.corpus import Corpus
from zerotune.data.example import Example
from zerotune.data.order import DataOrder
from zerotune.data.prefixes import depth_first

_MOST_STEPS, _MOST_EXAMPLES, _MOST_TOKENS = 50, 1024, 2_000_000
_STEPS_TO_CHOOSE_FROM = 5_000


def sampled_steps(corpus: Corpus, order: DataOrder) -> list[list[Example]]:
    """The examples of a few steps. They are spread over the first epoch, in case the data is sorted."""
    step_tokens = order.batch_size * corpus.pool.sizes("tokens")[corpus.train].mean()
    count = max(1, min(_MOST_STEPS, _MOST_EXAMPLES // order.batch_size, int(_MOST_TOKENS / step_tokens)))
    steps = list(itertools.islice(order.steps(), min(order.steps_per_epoch, _STEPS_TO_CHOOSE_FROM)))
    chosen = np.unique(np.arange(count) * len(steps) // count)
    sample = [corpus.examples(steps[index].keys) for index in chosen]
    if sampling := corpus.spec.needs.sampling:  # These stand for completions of the greatest length.
        completions = [[index] * sampling.max_new_tokens for index in range(sampling.per_prompt)]
        return [[example.with_completions(completions) for example in step] for step in sample]
    return sample


def _shared_lengths(examples: Sequence[Example]) -> list[int]:
    sequences = [sequence.input_ids for example in examples for sequence in example.sequences]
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
        examples = [example for step in steps for example in step]
        shared = sum(sum(_shared_lengths(step)) for step in steps)
        whole = sum(example.unshared_tokens for example in examples)
        if not (neighbours := len(examples) - len(steps)):
            return cls(shared / whole)
        within_examples = sum(sum(_shared_lengths([example])) for example in examples if len(example.sequences) > 1)
        return cls(shared / whole, (shared - within_examples) / neighbours, min(_shared_lengths(examples)))


def in_words(shared_fraction: float) -> str:
    """The saving, for a message."""
    saving = f"saves {shared_fraction:.0%} of the tokens"
    return f"{saving}, so {1 / (1 - shared_fraction):.1f}x fewer are computed" if shared_fraction >= 0.1 else saving
