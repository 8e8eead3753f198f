"""Supervised fine-tuning: the mean negative log-prob of the step's target tokens."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

from zerotune.data.example import Example
from zerotune.data.needs import DataNeeds
from zerotune.objectives.base import Models, Needs, Objective, Term, Terms, Update

if TYPE_CHECKING:
    from zerotune.model.outputs import Outputs

_LARGEST_EXPONENT = 700
"""`math.exp` raises OverflowError a little above this."""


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

        def loss(outputs: Outputs) -> Terms:
            terms = {"loss": Term(-outputs["total_logp"], targets, weight=1.0)}
            if "correct_tokens" in outputs.tensors:
                terms["mean_token_accuracy"] = Term(outputs["correct_tokens"], targets)
            return terms

        return Update(examples, loss)

    def derived_metrics(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """The perplexity per target token."""
        if metrics["loss"] > _LARGEST_EXPONENT:
            return {"perplexity": math.inf}
        return {"perplexity": math.exp(metrics["loss"])}
