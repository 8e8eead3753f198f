"""metrics.jsonl, and the files of generated samples."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from zerotune import console, disk, ownership
from zerotune.hooks.base import Hook, StepReport


def metrics_line(values: Mapping[str, Any]) -> bytes:
    """JSON has no NaN, so a value that is not finite is written as null."""
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in values.items()
    }
    return json.dumps(finite).encode() + b"\n"


class MetricsFile(Hook):
    def __init__(self, path: Path) -> None:
        self.path = path

    def _append(self, line: Mapping[str, Any]) -> None:
        with disk.writing(self.path), self.path.open("ab") as file:
            file.write(metrics_line(line))

    def after_step(self, report: StepReport) -> None:
        self._append(report.as_line())

    def after_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        self._append({"step": step, **metrics})


class SampleFiles(Hook):
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def after_samples(self, step: int, epoch: int, samples: Sequence[tuple[str, str]]) -> None:
        path = self.folder / f"samples_epoch_{epoch}.csv"
        ownership.make_way(path, path.with_suffix(".jsonl"))
        with disk.replacing(path.with_suffix(".jsonl")) as file:
            file.writelines(
                json.dumps({"prompt": prompt, "response": response}).encode() + b"\n" for prompt, response in samples
            )
        disk.write_bytes(path, ownership.samples_csv(samples))
        console.say(f"Wrote {len(samples)} samples to {path}")
