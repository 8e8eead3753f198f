"""Reward modeling: a head with one output, trained on pairs with the Bradley-Terry loss."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from zerotune.data.example import CHOSEN, REJECTED, Example
from zerotune.data.needs import DataNeeds
from zerotune.objectives.base import Models, Needs, Objective, Term, Terms, Update
from zerotune.objectives.pair_losses import logsigmoid, ranking_terms

if TYPE_CHECKING:
    from zerotune.model.outputs import Outputs


class RewardModeling(Objective):
    """Minimises -log sigmoid(reward of chosen - reward of rejected), as a mean over the pairs."""

    name = "reward"
    needs = Needs(DataNeeds(kinds=("pair",), is_scored=True), outputs=("rewards",), learning_rate=1e-5)

    def prepare(self, examples: Sequence[Example], models: Models) -> Update:
        """The examples are used as they are."""

        def loss(outputs: Outputs) -> Terms:
            chosen = outputs.rewards(CHOSEN)  # [pairs]
            rejected = outputs.rewards(REJECTED)  # [pairs]
            term = Term(-logsigmoid(chosen - rejected).sum(), len(examples), weight=1.0)
            return {"loss": term, **ranking_terms(chosen, rejected, len(examples))}

        return Update(examples, loss)
