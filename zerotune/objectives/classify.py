"""Text classification: a head with one output per class, trained with cross-entropy."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import TYPE_CHECKING

from zerotune.data.example import Example
from zerotune.data.needs import DataNeeds
from zerotune.formats import Json
from zerotune.objectives.base import Models, Needs, Objective, Term, Terms, Update
from zerotune.options.fields import OnResume, Section, Words, option
from zerotune.preprocess.class_labels import UNLABELLED, class_indices, spelled

if TYPE_CHECKING:
    from torch import Tensor

    from zerotune.model.outputs import Outputs


class ClassifyOptions(Section):
    """The options of `--objective classify`."""

    classes: Words | None = option(
        None,
        OnResume.FIXED,
        "The classes, in the order of the head's outputs. Labels from 0 on may stand for them. Default: those of a "
        "trained classifier or of a ClassLabel column, or else the training data's labels, sorted.",
    )


class Classification(Objective):
    """Minimises -log softmax(logits)[label], as a mean over the texts."""

    name = "classify"
    Options = ClassifyOptions
    options: ClassifyOptions
    default_for = "classification"
    implied_by = ("classes",)

    @property
    def needs(self) -> Needs:
        classes = self.options.classes or ()
        data = DataNeeds(kinds=("classification",), keeps_minus_one=UNLABELLED in map(spelled, classes))
        return Needs(data, outputs=("class_logits",), learning_rate=2e-5, dropout=True, classes=classes)

    @classmethod
    def demo(cls) -> Json:
        """Messages to a shop's support, to be sorted by their topic."""
        return {
            "dataset_name": str(resources.files("zerotune.demo") / "tickets.jsonl"),
            "apply_chat_template": None,
            "num_train_epochs": 4,
            "eval_fraction": 0.25,
            "learning_rate": 1e-4,
        }

    def problems(self) -> Iterator[str]:
        """See `Objective`."""
        names = Counter(map(spelled, self.options.classes or ()))
        if names.total() == 1:
            yield "--classes needs at least two names, with spaces between them."
        if "" in names:
            yield "--classes has an empty name."
        for name, count in names.items():
            if count > 1:
                yield f"--classes has {name!r} more than once."

    @functools.cached_property
    def _indices(self) -> dict[str, int]:
        return class_indices(self.needs.classes)

    def _labels(self, outputs: Outputs) -> Tensor:
        """[examples]: the index of each example's class."""
        return outputs.on_device([self._indices[example.class_name] for example in outputs.examples]).long()

    def prepare(self, examples: Sequence[Example], models: Models) -> Update:
        """Every text of the step has the same weight."""

        def loss(outputs: Outputs) -> Terms:
            logits = outputs["class_logits"]  # [examples, classes]
            labels = self._labels(outputs)  # [examples]
            logps = logits.log_softmax(-1).gather(1, labels[:, None])
            is_correct = logits.argmax(-1) == labels
            return {
                "loss": Term(-logps.sum(), len(examples), weight=1.0),
                "accuracy": Term(is_correct.sum(), len(examples)),
            }

        def predictions(outputs: Outputs) -> tuple[Tensor, Tensor]:
            return self._labels(outputs), outputs["class_logits"].argmax(-1)

        return Update(examples, loss, predictions=predictions)
