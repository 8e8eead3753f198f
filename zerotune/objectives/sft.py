"""Supervised fine-tuning: the mean negative log-prob of the step's learned tokens."""

from collections.abc import Sequence

from zerotune.data.example import Example
from zerotune.objectives.base import Loss, Measure, Objective, Term


class SFT(Objective):
    output = "total"
    dropout = True

    def begin(self, step: Sequence[Example], measure: Measure) -> Loss:
        tokens = sum(example.learned for example in step)
        return lambda scores: {"loss": Term(-scores["total"], tokens, 1.0)}
