"""An objective that makes whichever of a newcomer's mistakes its option names."""

from dataclasses import replace

from zerotune.data.needs import DataNeeds
from zerotune.objectives.base import Needs, Objective, Term, Update
from zerotune.options.fields import OnResume, Section, option

LOSSES = {
    "has a weight": lambda outputs: {"loss": Term(-outputs["logps"].sum(), 5)},
    "must count the whole step": lambda outputs: {"loss": Term(-outputs["logps"].sum(), len(outputs["logps"]), 1.0)},
    "must return a dict": lambda outputs: (-outputs["logps"].sum(), 5),
    "summed to a scalar": lambda outputs: {"loss": Term(-outputs["logps"], 5, 1.0)},
    "values is not among": lambda outputs: outputs["values"],
    "of the side 'half'": lambda outputs: outputs.sum_per_example(outputs["logps"], "half"),
}
EXAMPLES = {
    "needing_reference": lambda example, models: models.with_reference(example),
    "one entry for each target": lambda example, models: replace(
        example, sequences=(replace(example.sequences[0], extras={"weights": [1.0]}),)
    ),
}


class Mistaken(Objective):
    name = "mistaken"
    needs = Needs(DataNeeds(), outputs=("logps",), learning_rate=3e-4)

    class Options(Section):
        mistake: str = option("", OnResume.FIXED, "A part of the message that the mistake should cause.")

    def prepare(self, examples, models):
        change = EXAMPLES.get(self.options.mistake, lambda example, models: example)
        return Update([change(example, models) for example in examples], LOSSES.get(self.options.mistake))


class WithPlainField(Mistaken):
    class Options(Section):
        margin: float = 0.5
