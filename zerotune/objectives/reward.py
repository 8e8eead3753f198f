"""A reward model: a scalar head, trained on pairs with the Bradley-Terry loss."""

from collections.abc import Sequence

from torch.nn.functional import logsigmoid

from zerotune.data.example import Example
from zerotune.objectives.base import Loss, Measure, Objective, Scores, Term, Terms
from zerotune.objectives.preference import ranking_terms


class Reward(Objective):
    output = "rewards"

    def begin(self, step: Sequence[Example], measure: Measure) -> Loss:
        def terms(scores: Scores) -> Terms:
            chosen, rejected = scores["rewards"][0::2], scores["rewards"][1::2]
            loss = Term(-logsigmoid(chosen - rejected).sum(), len(step), 1.0)
            return {"loss": loss, **ranking_terms(chosen, rejected, len(step))}

        return terms
