"""The tables of the comparison on images."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from bench.results import OURS, with_range
from zerotune.formats import Json


@dataclass(frozen=True)
class ImageRun:
    seconds: float
    """Per timed step, with the reference pass over its rows."""
    peak_memory_bytes: int
    losses: list[float]
    """Of every step. It is empty for GRPO, because the two trainers draw different samples."""
    completion_length: float | None


@dataclass
class Comparison:
    """One objective's runs, by contender."""

    runs: dict[str, list[ImageRun]] = field(default_factory=dict)

    def seconds(self, name: str) -> np.ndarray:
        return np.array([run.seconds for run in self.runs[name]])

    def lead(self, name: str) -> float:
        return float(np.median(self.seconds(name)) / np.median(self.seconds(OURS)))

    @property
    def rivals(self) -> list[str]:
        """TRL's settings that have finished a run, the fastest first."""
        return sorted(self.runs.keys() - {OURS}, key=self.lead)

    def loss_gap(self, name: str) -> float:
        """The largest relative difference from zerotune's loss at any step."""
        ours = np.array(self.runs[OURS][0].losses)
        theirs = np.array([run.losses for run in self.runs[name]])
        return float(np.max(abs(theirs / ours - 1), initial=0))

    def evidence(self, name: str) -> str:
        """What shows that this contender has done the same work as zerotune."""
        if self.runs[name][0].losses:
            return f"losses within {self.loss_gap(name):.0e}"
        theirs = np.mean([run.completion_length or 0 for run in self.runs[name]])
        ours = np.mean([run.completion_length or 0 for run in self.runs[OURS]])
        return f"completions of {theirs:.1f} tokens, against zerotune's {ours:.1f}"


def _table(titles: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (titles, ["---"] * len(titles), *rows))


def write_image_results(folder: Path, options: Json, comparisons: dict[str, Comparison]) -> str:
    """Returns the tables: each objective against TRL's fastest setting, and then every contender."""
    summary = []
    details = []
    for objective, comparison in comparisons.items():
        for name, runs in comparison.runs.items():
            memory = with_range(np.array([run.peak_memory_bytes for run in runs]) / 2**30)
            figures = [with_range(comparison.seconds(name)), memory, f"{comparison.lead(name):.2f}x"]
            details.append([objective, name, str(len(runs)), *figures])
        if comparison.rivals:
            best = comparison.rivals[0]
            seconds = [with_range(comparison.seconds(name)) for name in (OURS, best)]
            summary.append([objective, f"**{comparison.lead(best):.2f}x**", *seconds, best, comparison.evidence(best)])
    titles = ["Objective", "Speedup", "Seconds per step, zerotune", "Seconds per step, TRL", "TRL's fastest setting"]
    detail_titles = ["Objective", "Trainer", "Runs", "Seconds per step", "Peak GiB per rank", "zerotune's lead"]
    tables = f"{_table([*titles, 'Same work'], summary)}\n\n{_table(detail_titles, details)}"
    (folder / "results.md").write_text(tables + "\n")
    measured = {objective: asdict(comparison)["runs"] for objective, comparison in comparisons.items()}
    (folder / "results.json").write_text(json.dumps({"options": options, "runs": measured}, indent=2, default=str))
    return tables
