"""A classifier's confusion matrix, the scores that follow from it, and its place in metrics.jsonl."""

import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from zerotune import console
from zerotune.formats import CONFUSION_MATRIX, Json

_MOST_COLUMNS = 12
_MISTAKES_SHOWN = 10
_LONGEST_NAME = 24


class ClassScores(NamedTuple):
    """How well one class is predicted. A score whose divisor is 0 is 0, as in scikit-learn."""

    name: str
    examples: int
    predicted: int
    correct: int

    @property
    def precision(self) -> float:
        return self.correct / max(1, self.predicted)

    @property
    def recall(self) -> float:
        return self.correct / max(1, self.examples)

    @property
    def f1(self) -> float:
        return 2 * self.correct / max(1, self.examples + self.predicted)


class Mistake(NamedTuple):
    """A cell off the diagonal."""

    label: str
    prediction: str
    examples: int


@dataclass(frozen=True)
class Confusion:
    """How many eval examples of each class were predicted as each class."""

    counts: dict[str, dict[str, int]]
    """By label, and then by prediction. Every class has a row, in the head's order, which leaves out its zeros."""

    @classmethod
    def of(cls, classes: Sequence[str], outcomes: Iterable[tuple[int, int]]) -> Self:
        """From the index of each example's label and that of its prediction."""
        counts: dict[str, dict[str, int]] = {name: {} for name in classes}
        for (label, prediction), count in sorted(Counter(outcomes).items()):
            counts[classes[label]][classes[prediction]] = count
        return cls(counts)

    def scores(self) -> list[ClassScores]:
        """Those of each class."""
        predicted: Counter[str] = Counter()
        for row in self.counts.values():
            predicted.update(row)
        return [
            ClassScores(name, sum(row.values()), predicted[name], row.get(name, 0)) for name, row in self.counts.items()
        ]

    @property
    def macro_f1(self) -> float:
        """The mean over the classes that occur as a label or as a prediction, as in scikit-learn."""
        return statistics.fmean(scores.f1 for scores in self.scores() if scores.examples or scores.predicted)

    def mistakes(self) -> list[Mistake]:
        """The most frequent comes first."""
        found = []
        for label, row in self.counts.items():
            found += [Mistake(label, prediction, count) for prediction, count in row.items() if prediction != label]
        return sorted(found, key=lambda mistake: -mistake.examples)

    def _as_matrix(self) -> list[list[str]]:
        rows = [["label \\ predicted", *map(_short, self.counts), "precision", "recall", "F1"]]
        for scores in self.scores():
            cells = [f"{self.counts[scores.name].get(name, 0):,}" for name in self.counts]
            shares = map(console.metric, (scores.precision, scores.recall, scores.f1))
            rows.append([_short(scores.name), *cells, *shares])
        return rows

    def _as_mistakes(self) -> list[list[str]]:
        rows = [["label", "predicted", "examples"]]
        for label, prediction, examples in self.mistakes()[:_MISTAKES_SHOWN]:
            rows.append([_short(label), _short(prediction), f"{examples:,}"])
        return rows

    def show(self, subject: str) -> None:
        """Print the matrix or, if that would be too wide for a terminal, its most frequent mistakes."""
        if len(self.counts) <= _MOST_COLUMNS:
            console.say(f"Confusion matrix of {subject}:\n{console.table(self._as_matrix())}")
        elif self.mistakes():
            console.say(f"The most frequent mistakes of {subject}:\n{console.table(self._as_mistakes())}")


def _short(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 3] + "..."


class ClassifierMetrics(dict[str, float]):
    """An evaluation's metrics, with its confusion matrix beside them. What plots or ranks them sees only numbers."""

    def __init__(self, metrics: Mapping[str, float], confusion: Confusion) -> None:
        super().__init__(metrics)
        self.confusion = confusion


def evaluation_line(step: int, metrics: Mapping[str, float]) -> Json:
    """An evaluation's line of metrics.jsonl."""
    line: Json = {"step": step, **metrics}
    if isinstance(metrics, ClassifierMetrics):
        line[CONFUSION_MATRIX] = metrics.confusion.counts
    return line


def of_the_result(lines: Iterable[Json], keeps_best: bool) -> tuple[int, Confusion] | None:
    """The step and the matrix of a run's last evaluation or, if the run keeps its best checkpoint, of that one."""
    evaluations = [line for line in lines if CONFUSION_MATRIX in line]
    if not evaluations:
        return None
    chosen = evaluations[-1]
    if keeps_best:
        candidates = [line for line in evaluations if line["step"] and line["eval_loss"] is not None]
        chosen = min(candidates, key=lambda line: line["eval_loss"], default=chosen)
    return chosen["step"], Confusion(chosen[CONFUSION_MATRIX])
