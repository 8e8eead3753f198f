"""metrics.jsonl, and the files of generated samples."""

import csv
import io
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from zerotune import console
from zerotune.checkpoint import disk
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


def write_csv(path: Path, rows: Sequence[Sequence[object]]) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front, which keeps it text."""

    def inert(cell: object) -> object:
        risky = isinstance(cell, str) and (
            cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
        )
        return f"'{cell}" if risky else cell

    text = io.StringIO()
    # Quoted, so that a spreadsheet that splits on semicolons finds no formula after one either.
    csv.writer(text).writerow(rows[0])
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows([inert(cell) for cell in row] for row in rows[1:])
    with disk.replacing(path) as file:
        file.write(text.getvalue().encode(errors="replace"))


class SampleFiles(Hook):
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def after_samples(self, step: int, epoch: int, samples: Sequence[tuple[str, str]]) -> None:
        path = self.folder / f"samples_epoch_{epoch}.csv"
        with disk.replacing(path.with_suffix(".jsonl")) as file:
            file.writelines(
                json.dumps({"prompt": prompt, "response": response}).encode() + b"\n" for prompt, response in samples
            )
        write_csv(path, [("prompt", "response"), *samples])
        console.say(f"Wrote {len(samples)} samples to {path}")
