"""A classifier's confusion matrix, as `confusion.jinja` shows it."""

from pathlib import Path
from typing import NamedTuple

from zerotune.checkpoint import folder
from zerotune.hooks.confusion import Confusion, of_the_result


class ShownConfusion(NamedTuple):
    """The matrix of a run's result."""

    step: int
    matrix: Confusion
    is_best: bool
    """Whether the run keeps its best checkpoint, which this step then is."""


def read_confusion(path: Path, keeps_best: bool) -> ShownConfusion | None:
    """That of the run in this folder, if it has evaluated a classifier."""
    result = of_the_result(folder.read_metric_lines(path), keeps_best)
    if result is None:
        return None
    return ShownConfusion(*result, is_best=keeps_best)
