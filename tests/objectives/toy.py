"""An objective that zerotune does not have, with an option, three sequences per example and an extra of its own."""

from dataclasses import replace

import numpy as np

from zerotune.data.example import CHOSEN, REJECTED
from zerotune.data.needs import DataNeeds
from zerotune.objectives.base import Needs, Objective, Term, Update
from zerotune.options.fields import OnResume, Section, option


class Fading(Objective):
    """Later tokens count less. The chosen answer counts twice, as two sequences, and the rejected one against it."""

    name = "fading"
    needs = Needs(DataNeeds(kinds=("pair",)), outputs=("logps",), learning_rate=3e-4)

    class Options(Section):
        fade: float = option(0.9, OnResume.FIXED, "The weight of each token, relative to the one before.", gt=0)

    def _weighted(self, example):
        chosen, rejected = (
            replace(sequence, extras={"weights": self.options.fade ** np.arange(sequence.targets)})
            for sequence in example.sequences
        )
        return replace(example, sequences=(chosen, rejected, chosen))

    def prepare(self, examples, models):
        def loss(outputs):
            weighted = outputs["logps"] * outputs.extras["weights"]
            gap = outputs.sum_per_example(weighted, CHOSEN) - outputs.sum_per_example(weighted, REJECTED)
            return {"loss": Term(-gap.sum(), len(examples), weight=1.0)}

        return Update(list(map(self._weighted, examples)), loss)
