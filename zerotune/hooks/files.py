"""metrics.jsonl, and the files of generated samples."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from typing_extensions import override

from zerotune import console, disk, ownership
from zerotune.formats import SavedSample
from zerotune.hooks.base import Hook, PromptWithImages, StepReport
from zerotune.hooks.confusion import evaluation_line


def metrics_line(values: Mapping[str, object]) -> bytes:
    """One line of metrics.jsonl. JSON has no NaN, so a value that is not finite is written as null."""
    finite = dict(values)
    for key, value in values.items():
        if isinstance(value, float) and not math.isfinite(value):
            finite[key] = None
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
        self._append(evaluation_line(step, metrics))


def rewind_lines(path: Path, last_step: int) -> None:
    """Drop the lines of any later step from rollouts.jsonl or groups.jsonl."""
    kept = []
    if path.exists():
        for line in path.read_bytes().splitlines(keepends=True):
            is_whole = line.endswith(b"\n")  # A kill may have cut the last one short.
            if is_whole and json.loads(line)["step"] <= last_step:
                kept.append(line)
    disk.write_bytes(path, b"".join(kept))


class RolloutsFile(Hook):
    """Appends a few of each step's completions to rollouts.jsonl."""

    def __init__(self, path: Path, finished_steps: int) -> None:
        self.path = path
        ownership.make_way(path)
        rewind_lines(path, finished_steps)

    @override
    def after_step(self, report: StepReport) -> None:
        with disk.writing(self.path), self.path.open("ab") as file:
            for rollout in report.rollouts:
                file.write(metrics_line({"step": report.step, **rollout}))


class SampleFiles(Hook):
    """Writes each epoch's samples as a CSV file and a JSONL file."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @override
    def after_samples(self, step: int, epoch: int, samples: Sequence[tuple[str, str]]) -> None:
        csv_path = self.folder / f"samples_epoch_{epoch}.csv"
        jsonl_path = csv_path.with_suffix(".jsonl")
        ownership.make_way(csv_path, jsonl_path)
        with disk.replacing(jsonl_path) as file:
            for prompt, response in samples:
                line: SavedSample = {"prompt": prompt, "response": response}
                if isinstance(prompt, PromptWithImages):
                    line["images"] = prompt.images
                file.write(json.dumps(line).encode() + b"\n")
        disk.write_bytes(csv_path, ownership.samples_csv(samples))
        console.say(f"Wrote {len(samples)} samples to {csv_path}")
