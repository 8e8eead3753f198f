"""metrics.jsonl, and the files of generated samples."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from typing_extensions import override

from zerotune import console, disk, ownership
from zerotune.hooks.base import Hook, StepReport


def metrics_line(values: Mapping[str, object]) -> bytes:
    """One line of metrics.jsonl. JSON has no NaN, so a value that is not finite is written as null."""
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in values.items()
    }
    return json.dumps(finite).encode() + b"\n"


class MetricsFile(Hook):
    """Appends a line to metrics.jsonl for each step and each evaluation."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def _append(self, line: Mapping[str, object]) -> None:
        with disk.writing(self.path), self.path.open("ab") as file:
            file.write(metrics_line(line))

    @override
    def after_step(self, report: StepReport) -> None:
        self._append(report.as_line())

    @override
    def after_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        self._append({"step": step, **metrics})


def rewind_rollouts(path: Path, last_step: int) -> None:
    """Drop the lines of any later step from rollouts.jsonl."""
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    whole = (line for line in lines if line.endswith(b"\n"))  # A kill may have cut the last one short.
    disk.write_bytes(path, b"".join(line for line in whole if json.loads(line)["step"] <= last_step))


class RolloutsFile(Hook):
    """Appends a few of each step's completions to rollouts.jsonl."""

    def __init__(self, path: Path, finished_steps: int) -> None:
        self.path = path
        ownership.make_way(path)
        rewind_rollouts(path, finished_steps)

    @override
    def after_step(self, report: StepReport) -> None:
        with disk.writing(self.path), self.path.open("ab") as file:
            file.writelines(metrics_line({"step": report.step, **rollout}) for rollout in report.rollouts)


class SampleFiles(Hook):
    """Writes each epoch's samples as a CSV file and a JSONL file."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @override
    def after_samples(self, step: int, epoch: int, samples: Sequence[tuple[str, str]]) -> None:
        path = self.folder / f"samples_epoch_{epoch}.csv"
        ownership.make_way(path, path.with_suffix(".jsonl"))
        with disk.replacing(path.with_suffix(".jsonl")) as file:
            file.writelines(
                json.dumps({"prompt": prompt, "response": response}).encode() + b"\n" for prompt, response in samples
            )
        disk.write_bytes(path, ownership.samples_csv(samples))
        console.say(f"Wrote {len(samples)} samples to {path}")
