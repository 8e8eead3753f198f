"""The report's charts, as inline SVG. No text of the user's goes into them but metrics' names."""

import io
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from zerotune.formats import Json
from zerotune.hooks.tracker import with_throughput

Lines = list[Json]

# The palette of Okabe and Ito, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
_FIRST = {"loss": "Loss", "lr": "Learning rate", "grad_norm": "Gradient norm", "tokens_per_second": "Tokens per second"}
_REWARDS = ("reward_chosen", "reward_rejected", "reward_desirable", "reward_undesirable")
_EVAL, _OF_A_SOURCE = "eval_", "eval_loss_"
_DASHES, _MARKERS = ("-", ":", "-.", (0, (5, 1, 1, 1, 1, 1))), "os^D"
_PHASES = {"sample": "#009e73", "score": "#cc79a7"}
_PHASES |= {"data": "#999999", "forward": "#56b4e9", "backward": "#0072b2", "optimizer": "#e69f00"}
_BOOKKEEPING = ("step", "epoch", "tokens", "computed_tokens", "samples_seen", "seconds", "peak_memory_bytes")
_MOST_POINTS, _MOST_LABELS = 400, 4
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


def _plot(axes: Axes, steps: list[int], values: list[float], style: Json, is_smooth: bool) -> None:
    is_noisy = len(steps) > 60 and not is_smooth
    thick: Json = style | {"marker": "", "linewidth": 1.6}
    style = style | {"marker": style["marker"] if len(steps) <= 40 else ""}
    axes.plot(_means(steps, _MOST_POINTS), _means(values, _MOST_POINTS), alpha=0.25 if is_noisy else 1, **style)
    if is_noisy:
        axes.plot(_means(steps, 25), _means(values, 25), **thick)


def _curves(runs: Sequence[Lines], curves: Mapping[str, str]) -> str:
    """`curves` are the metrics' labels by their keys. Colours tell runs apart or, with only one, the metrics."""
    figure, axes = _axes()
    kinds, legend = list(dict.fromkeys(key.removeprefix(_EVAL) for key in curves)), []
    for position, (key, label) in enumerate(curves.items()):
        kind, is_eval = kinds.index(key.removeprefix(_EVAL)), key.startswith(_EVAL)
        dashes = "--" if is_eval and len(kinds) < len(curves) else _DASHES[kind % 4 if len(runs) > 1 else 0]
        style: Json = {"linestyle": dashes, "marker": _MARKERS[kind % 4] * is_eval, "markersize": 3.5, "linewidth": 1.2}
        own = colour(kind if len(kinds) > 1 else position) if len(runs) == 1 else None
        legend.append(Line2D([], [], color=own or "#333333", label=label, **style))
        for index, lines in enumerate(runs):
            if (points := series(lines, key))[0]:
                lone = {"marker": "o"} if len(points[0]) == 1 else {}
                _plot(axes, *points, style | lone | {"color": own or colour(index)}, is_eval or key == "lr")
    if len(curves) > 1:
        figure.subplots_adjust(top=0.88 if len(curves) == 2 else 0.82)
        axes.legend(
            handles=legend[:_MOST_LABELS], ncols=2, frameon=False, loc="lower center", bbox_to_anchor=(0.5, 0.97)
        )
    if "tokens_per_second" in curves:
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
        axes.barh(range(len(runs)), seconds, 0.5, left, color=shade, label=name if seconds.any() else None)
        left += seconds
    axes.set_yticks(range(len(runs)), ["●"] * len(runs))
    for index, label in enumerate(axes.get_yticklabels()):
        label.set_color(colour(index))
    axes.set(xlabel="mean seconds per step", ylim=(len(runs) - 0.3, -1))
    axes.legend(ncols=4, frameon=False, loc="upper center", columnspacing=0.8, handlelength=1)
    return _svg(figure)


def _charts(keys: Sequence[str]) -> dict[str, dict[str, str]]:
    """For each chart's title, the labels of its metrics. A metric shares its chart with its eval counterpart."""
    sources = [key for key in keys if key.startswith(_OF_A_SOURCE)]
    charts: dict[str, dict[str, str]] = {title: {} for title in _FIRST.values()}
    for key in sorted(keys, key=lambda key: key.startswith(_EVAL)):
        name, label = key.removeprefix(_EVAL), "eval" if key.startswith(_EVAL) else "training"
        if key in sources:
            page = sources.index(key) // _MOST_LABELS
            title, label = f"Eval loss by source{f' ({page + 1})' * bool(page)}", key.removeprefix(_OF_A_SOURCE)[:24]
        elif name in _REWARDS:
            title, label = "Rewards", f"{name.removeprefix('reward_')}, {label}"
        else:
            title = _FIRST.get(name) or (name if name in keys else key).replace("_", " ").capitalize()
        charts.setdefault(title, {})[key] = label
    return {title: curves for title, curves in charts.items() if curves}


def draw(runs: Sequence[Lines]) -> Iterator[tuple[str, str]]:
    """Each chart's title and SVG."""
    runs = [list(map(with_throughput, lines)) for lines in runs]
    present = dict.fromkeys(key for lines in runs for line in lines for key in line)
    keys = [
        key for key in present if key not in _BOOKKEEPING and (key.startswith(_EVAL) or not key.endswith("_seconds"))
    ]
    with matplotlib.rc_context(_STYLE):
        yield from ((title, _curves(runs, curves)) for title, curves in _charts(keys).items())
        if "tokens" in present:
            yield "Where a step's time goes", _phases(runs)
