"""The comparison's table and chart."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from bench.workload import Workload
from zerotune import console
from zerotune.options.resolved import LOSS_TOLERANCE

AT_DEFAULTS, UNCHECKPOINTED = " at its defaults", ", no gradient checkpointing"
"""A contender whose name ends in one of these is compared with the zerotune whose name does."""
OURS, OURS_AT_DEFAULTS, TRL_AT_DEFAULTS = "zerotune", "zerotune" + AT_DEFAULTS, "TRL" + AT_DEFAULTS


@dataclass(frozen=True)
class Measurement:
    name: str
    seconds: float
    """Of the timed steps, with the reference pass over their rows."""
    flops: float
    """The work of those steps, without padding or recomputation. A prefix counts as often as it was computed."""
    peak_memory_bytes: int
    losses: list[float]
    kernels: dict[str, str] = field(default_factory=dict)
    """The kernel that each part of the model ran, in a run of zerotune."""


def with_range(values: np.ndarray) -> str:
    middle = f"{np.median(values):,.2f}"
    return f"{middle} ({values.min():,.2f} to {values.max():,.2f})" if len(values) > 1 else middle


def _chart(figures: dict[str, dict[str, np.ndarray]], path: Path) -> None:
    figure = Figure(figsize=(11, 1.2 + 0.45 * len(figures)), layout="constrained")
    for axes, title in zip(figure.subplots(1, 3, sharey=True), next(iter(figures.values())), strict=True):
        low, middle, high = np.array([np.percentile(columns[title], (0, 50, 100)) for columns in figures.values()]).T
        colours = ["#0072b2" if name.startswith(OURS) else "#aaaaaa" for name in figures]
        axes.barh(list(figures), middle, xerr=[middle - low, high - middle], color=colours, capsize=3)
        axes.set_title(title)
        axes.set_ylim(len(figures) - 0.5, -0.5)
    figure.savefig(path)


def write_results(
    folder: Path, work: Workload, measured: list[Measurement], tokens: int, peak_flops: float
) -> tuple[str, bool]:
    """The table, and whether the losses agree. `peak_flops` is the matmul throughput of all ranks together."""
    groups = {run.name: [other for other in measured if other.name == run.name] for run in measured}
    figures = {}
    for name, runs in groups.items():
        seconds, flops, memory = np.array([[run.seconds, run.flops, run.peak_memory_bytes] for run in runs]).T
        figures[name] = {
            "Useful tokens per second": tokens / seconds,
            "Peak GiB per rank": memory / 2**30,
            "MFU %": 100 * flops / peak_flops / seconds,
        }
    ours = groups[OURS][0].losses
    lines = [
        "| | Runs | Useful tokens per second | Peak GiB per rank | MFU % | zerotune's lead | Largest loss gap |",
        "| --- " * 7 + "|",
    ]
    gaps = {
        name: max(abs(a - b) / abs(a) for run in runs for a, b in zip(ours, run.losses, strict=True))
        for name, runs in groups.items()
        if runs[0].losses
    }
    for name, columns in figures.items():
        cells = list(map(with_range, columns.values()))
        own = OURS + next(filter(name.endswith, (AT_DEFAULTS, UNCHECKPOINTED)), "")
        own = own if own in figures else OURS
        speeds = [np.median(figures[contender]["Useful tokens per second"]) for contender in (own, name)]
        lead = speeds[0] / speeds[1]
        gap = f"{gaps[name]:.0e}" if name in gaps else "not compared"
        lines.append(f"| {name} | {len(groups[name])} | {' | '.join(cells)} | {lead:.2f}x | {gap} |")
    lines += ["", f"zerotune's kernels: {console.pairs(groups[OURS][0].kernels)}."]
    table = "\n".join(lines)
    (folder / "results.md").write_text(table + "\n")
    setup = {key: value for key, value in asdict(work).items() if key != "rows"}
    (folder / "results.json").write_text(
        json.dumps(setup | {"tokens": tokens, "runs": list(map(asdict, measured))}, indent=2)
    )
    _chart(figures, folder / "results.svg")
    return table, max(gaps.values()) <= LOSS_TOLERANCE[work.precision]
