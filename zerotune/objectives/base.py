"""What the engine knows of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from zerotune.data.example import Example
from zerotune.model.batch import Batch
from zerotune.model.scorer import Output


class Term(NamedTuple):
    """One micro-batch's part of a mean over the whole step. The engine alone divides."""

    total: Tensor
    over: int
    """How many tokens or examples it is a mean over, in the whole step, over all ranks."""
    weight: float = 0.0
    """Its share of the loss. A term of weight 0 is only reported."""


@dataclass(frozen=True)
class Scores:
    """The model's outputs for one micro-batch. Sequences are in order: a pair's chosen, then its rejected."""

    examples: Sequence[Example]
    batch: Batch
    outputs: dict[str, Tensor]
    """As asked for: `total` [], `logps`, `values` and `reference` [targets], `rewards` [sequences]."""

    def __getitem__(self, name: str) -> Tensor:
        return self.outputs[name]

    def per_sequence(self, per_target: Tensor) -> Tensor:
        sums = per_target.new_zeros(len(self.batch.last), dtype=torch.float64)
        return sums.index_add(0, self.batch.sequence_of_target, per_target.double()).float()

    def log_ratios(self) -> Tensor:
        """r = l - l_ref for each sequence. Subtracting token by token keeps the precision that two long sums lose."""
        return self.per_sequence(self["logps"] - self["reference"])

    def tensor(self, values: Sequence[float] | np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=torch.float32).to(self.batch.targets.device, non_blocking=True)


Terms = dict[str, Term]
Loss = Callable[[Scores], Terms]
Measure = Callable[[Sequence[Example]], list[dict[str, np.ndarray]]]
"""A pass without gradients over all ranks: for each example, on every rank, what `Scores.outputs` holds."""


class Objective(ABC):
    output: Output = "logps"
    dropout = False
    """Whether the model's own dropout is on. With it on, a model would not equal its own reference."""

    def referenced(self, example: Example) -> list[Example]:
        """What must have reference log-probs for a step that holds this example."""
        return [example]

    @abstractmethod
    def begin(self, step: Sequence[Example], measure: Measure) -> Loss:
        """Given all of a step's examples, return the loss for any micro-batch of them."""
