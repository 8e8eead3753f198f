"""What the experiment trackers have in common. Whatever goes wrong with one costs a notice, and never the run."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping

from typing_extensions import override

from zerotune import console
from zerotune.errors import first_line
from zerotune.formats import Json
from zerotune.hooks.base import Hook, StepReport

FINISH_SECONDS = 60
"""The longest that the end of a run waits for an upload, while the GPUs are still being paid for."""


def with_throughput(line: Json) -> Json:
    """A line of metrics.jsonl, with the tokens per second if it is a training step's."""
    if "tokens" not in line:
        return line
    return line | {"tokens_per_second": line["tokens"] / line["seconds"]}


def scalars(line: Json) -> dict[str, float]:
    """The numbers to plot of a line of metrics.jsonl."""
    numbers = {}
    for name, value in with_throughput(line).items():
        if name != "step" and value is not None:
            numbers[name] = float(value)
    return numbers


class Tracker(Hook, ABC):
    """Passes each line of metrics on, until the tracker fails."""

    name: str
    has_failed = False

    @abstractmethod
    def write(self, line: Json) -> None:
        """Log one line of metrics.jsonl."""

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """An error in this block turns the tracker off."""
        try:
            yield
        except Exception as error:
            console.notice(f"{self.name} failed, and the run continues without it: {first_line(error)}")
            self.has_failed = True

    def log(self, line: Json) -> None:
        """`write`, unless that has failed before."""
        if not self.has_failed:
            with self.guarded():
                self.write(line)

    @override
    def after_step(self, report: StepReport) -> None:
        self.log(report.as_line())

    @override
    def after_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        self.log({"step": step, **metrics})
