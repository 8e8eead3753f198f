"""metrics.jsonl, and the files of generated samples."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from zerotune import console, disk
from zerotune.hooks.base import Hook, StepReport


class MetricsFile(Hook):
    def __init__(self, path: Path) -> None:
        self.path = path

    def _append(self, line: Mapping[str, Any]) -> None:
        finite = {
            key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in line.items()
        }
        with disk.writing(self.path), self.path.open("a") as file:
            file.write(json.dumps(finite) + "\n")

    def after_step(self, report: StepReport) -> None:
        self._append(report.as_line())

    def after_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        self._append({"step": step, **metrics})


class SampleFiles(Hook):
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def after_samples(self, step: int, epoch: int, samples: Sequence[tuple[str, str]]) -> None:
        path = self.folder / f"samples_epoch_{epoch}.csv"
        with disk.replacing(path.with_suffix(".jsonl")) as file:
            file.writelines(
                json.dumps({"prompt": prompt, "response": response}).encode() + b"\n" for prompt, response in samples
            )
        disk.write_csv(path, [("prompt", "response"), *samples])
        console.say(f"Wrote {len(samples)} samples to {path}")
