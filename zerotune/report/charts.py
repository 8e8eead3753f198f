"""The report's charts, as inline SVG. No text of the user's goes into them: the page names the runs' colours."""

import io
import re
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from zerotune.formats import Json

Lines = list[Json]

# The palette of Okabe and Ito, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
_FIRST = {"loss": "Loss", "eval_loss": "Eval loss", "lr": "Learning rate", "grad_norm": "Gradient norm"}
_PHASES = {"data": "#999999", "forward": "#56b4e9", "backward": "#0072b2", "optimizer": "#e69f00"}
_BOOKKEEPING = ("step", "epoch", "tokens", "samples_seen", "seconds", "peak_memory_bytes")
_MOST_POINTS = 400
_STYLE: Any = {
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.hashsalt": "zerotune",
}


def colour(index: int) -> str:
    """The colour of the run with this index."""
    return _COLOURS[index % len(_COLOURS)]


def series(lines: Lines, key: str) -> tuple[list[int], list[float]]:
    """The steps at which a metric was logged, and its values."""
    having = [line for line in lines if line.get(key) is not None]
    return [line["step"] for line in having], [line[key] for line in having]


def _means(values: Sequence[float], parts: int) -> list[float]:
    return [float(part.mean()) for part in np.array_split(np.array(values, float), min(parts, len(values)))]


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return re.sub(r' xmlns(:\w+)?="[^"]*"', "", text.getvalue()[text.getvalue().index("<svg") :])


def _axes() -> tuple[Figure, Axes]:
    figure = Figure(figsize=(4.4, 2.5))
    figure.subplots_adjust(left=0.15, right=0.97, top=0.92, bottom=0.18)
    return figure, figure.subplots()


def _curves(runs: Sequence[Lines], key: str) -> str:
    figure, axes = _axes()
    for index, lines in enumerate(runs):
        steps, values = series(lines, key)
        noisy = len(steps) > 60 and key != "lr" and not key.startswith("eval_")
        if steps:
            style: Json = {"color": colour(index), "marker": "o" if len(steps) <= 20 else "", "markersize": 3}
            axes.plot(
                _means(steps, _MOST_POINTS),
                _means(values, _MOST_POINTS),
                alpha=0.25 if noisy else 1,
                linewidth=1.2,
                **style,
            )
        if noisy:
            axes.plot(_means(steps, 25), _means(values, 25), color=colour(index), linewidth=1.6)
    if key == "tokens_per_second":
        axes.set_ylim(bottom=0, top=1.1 * axes.get_ylim()[1])
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.set_xlabel("step")
    axes.grid(alpha=0.25)
    return _svg(figure)


def _phases(runs: Sequence[Lines]) -> str:
    figure, axes = _axes()
    left = np.zeros(len(runs))
    for name, shade in _PHASES.items():
        seconds = np.array([np.mean(series(lines, f"{name}_seconds")[1] or [0]) for lines in runs])
        axes.barh(range(len(runs)), seconds, 0.5, left, color=shade, label=name)
        left += seconds
    axes.set_yticks(range(len(runs)), ["●"] * len(runs))
    for index, label in enumerate(axes.get_yticklabels()):
        label.set_color(colour(index))
    axes.set(xlabel="mean seconds per step", ylim=(len(runs) - 0.3, -1))
    axes.legend(ncols=4, frameon=False, loc="upper center", columnspacing=0.8, handlelength=1)
    return _svg(figure)


def draw(runs: Sequence[Lines]) -> Iterator[tuple[str, str]]:
    """Each chart's title and SVG."""
    runs = [
        [line | {"tokens_per_second": line["tokens"] / line["seconds"]} if "tokens" in line else line for line in lines]
        for lines in runs
    ]
    present = dict.fromkeys(key for lines in runs for line in lines for key in line)
    others = [
        key
        for key in present
        if key not in (*_FIRST, *_BOOKKEEPING, "tokens_per_second") and not key.endswith("_seconds")
    ]
    others.sort(key=lambda key: (key.removeprefix("eval_"), key.startswith("eval_")))
    with matplotlib.rc_context(_STYLE):
        yield from ((title, _curves(runs, key)) for key, title in _FIRST.items() if key in present)
        if "tokens" in present:
            yield "Tokens per second", _curves(runs, "tokens_per_second")
            yield "Where a step's time goes", _phases(runs)
        yield from (
            (key.replace("eval_", "eval ").replace("_", " ").capitalize(), _curves(runs, key)) for key in others
        )
