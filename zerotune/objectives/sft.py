"""Supervised fine-tuning: the mean negative log-prob of the step's target tokens."""

from collections.abc import Sequence
from typing import ClassVar

from zerotune.data.example import Example
from zerotune.data.needs import DataNeeds
from zerotune.objectives.base import Models, Needs, Objective, Term, Update


class SFT(Objective):
    """Trains on single answers, on the chosen answer of a pair, and on desirable answers."""

    name = "sft"
    default_for: ClassVar[str | None] = "single"
    needs = Needs(
        DataNeeds(answers="best"), outputs=("total_logp",), learning_rate=2e-5, dropout=True, sums_over_sequences=True
    )

    def prepare(self, examples: Sequence[Example], models: Models) -> Update:
        """Every target token of the step has the same weight."""
        targets = sum(example.targets for example in examples)
        return Update(examples, lambda outputs: {"loss": Term(-outputs["total_logp"], targets, weight=1.0)})
