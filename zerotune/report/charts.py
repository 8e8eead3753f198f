"""The report's charts, as inline SVG. No text of the user's goes into them but metrics' names."""

import io
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from zerotune.formats import Json
from zerotune.hooks.tracker import with_throughput
from zerotune.report.layout import EVAL, MOST_LABELS, arrange

Lines = list[Json]

# The palette of Okabe and Ito, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
# A larger sweep continues with these, from Paul Tol's palettes.
_MORE_COLOURS = ("#332288", "#999933", "#882255", "#44aa99", "#ee3377", "#117733", "#aa4499", "#bbbbbb", "#663333")
_NEUTRAL_COLOUR = "#333333"
_DASHES = ("-", ":", "-.", (0, (5, 1, 1, 1, 1, 1)))
_MARKERS = "os^D"
_PHASE_COLOURS = {
    "sample": "#009e73",
    "score": "#cc79a7",
    "data": "#999999",
    "forward": "#56b4e9",
    "backward": "#0072b2",
    "optimizer": "#e69f00",
}
_BOOKKEEPING = ("step", "epoch", "tokens", "computed_tokens", "samples_seen", "seconds", "peak_memory_bytes")
_MOST_POINTS = 400
_MOST_MARKED_POINTS = 40
_MOST_UNSMOOTHED_POINTS = 60
"""A noisy curve with more points is drawn faintly, under a smoothed one."""
_SMOOTHED_POINTS = 25
_MAY_BE_LOGARITHMIC = ("loss", "perplexity", "grad_norm", "lr")
_LOG_SCALE_FROM = 30
"""If one run's curve reaches this many times as high as another's, a linear axis would flatten the other."""
_STYLE: Any = {
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.hashsalt": "zerotune",  # Without a fixed salt, the SVG's ids would be random.
}


class Mark(NamedTuple):
    """A run, by its index, and the step at which its eval curves get a star."""

    run: int
    step: int


def colour(index: int) -> str:
    """The colour of the run with this index."""
    colours = _COLOURS + _MORE_COLOURS
    return colours[index % len(colours)]


def series(lines: Lines, key: str) -> tuple[list[int], list[float]]:
    """The steps at which a metric was logged, and its values."""
    steps = []
    values = []
    for line in lines:
        if line.get(key) is not None:
            steps.append(line["step"])
            values.append(line[key])
    return steps, values


def _means(values: Sequence[float], parts: int) -> list[float]:
    """Downsample the values to the means of at most this many consecutive parts."""
    chunks = np.array_split(np.array(values, float), min(parts, len(values)))
    return [float(chunk.mean()) for chunk in chunks]


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    # matplotlib leaves out an entry of the metadata that is None.
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    document = text.getvalue()
    # Inside an HTML page, an SVG needs neither the XML prolog nor namespaces.
    element = document[document.index("<svg") :]
    return re.sub(r' xmlns(:\w+)?="[^"]*"', "", element)


def _axes() -> tuple[Figure, Axes]:
    figure = Figure(figsize=(4.4, 2.5))
    figure.subplots_adjust(left=0.15, right=0.97, top=0.92, bottom=0.18)
    return figure, figure.subplots()


def _plot(axes: Axes, steps: list[int], values: list[float], style: Json, is_smooth: bool) -> None:
    is_noisy = len(steps) > _MOST_UNSMOOTHED_POINTS and not is_smooth
    if len(steps) > _MOST_MARKED_POINTS:
        style = style | {"marker": ""}
    alpha = 0.25 if is_noisy else 1
    axes.plot(_means(steps, _MOST_POINTS), _means(values, _MOST_POINTS), alpha=alpha, **style)
    if is_noisy:
        thick: Json = style | {"marker": "", "linewidth": 1.6}
        axes.plot(_means(steps, _SMOOTHED_POINTS), _means(values, _SMOOTHED_POINTS), **thick)


def _styles(keys: Sequence[str], run_count: int) -> Iterator[Json]:
    """Each metric's line style. Colours tell runs apart or, with only one, the metrics, which then have a `color`."""
    # A metric and its eval counterpart are of one kind.
    kinds = list(dict.fromkeys(key.removeprefix(EVAL) for key in keys))
    has_counterparts = len(kinds) < len(keys)
    for position, key in enumerate(keys):
        kind = kinds.index(key.removeprefix(EVAL))
        is_eval = key.startswith(EVAL)
        style: Json = {"linestyle": "-", "marker": "", "markersize": 3.5, "linewidth": 1.2}
        if is_eval and has_counterparts:
            style["linestyle"] = "--"
        elif run_count > 1:
            style["linestyle"] = _DASHES[kind % len(_DASHES)]
        if is_eval:
            style["marker"] = _MARKERS[kind % len(_MARKERS)]
        if run_count == 1:
            style["color"] = colour(kind if len(kinds) > 1 else position)
        yield style


def _star(axes: Axes, lines: Lines, key: str, mark: Mark) -> None:
    values = dict(zip(*series(lines, key), strict=True))
    if mark.step in values:
        style: Json = {"marker": "*", "markersize": 13, "markeredgecolor": "black", "markeredgewidth": 0.6}
        axes.plot(mark.step, values[mark.step], color=colour(mark.run), zorder=3, clip_on=False, **style)


def _fit_scale(axes: Axes, runs: Sequence[Lines], key: str) -> None:
    """Make the axis logarithmic if the runs are orders of magnitude apart, as they are when one has blown up."""
    if not key.endswith(_MAY_BE_LOGARITHMIC):
        return
    curves = [series(lines, key)[1] for lines in runs]
    curves = [values for values in curves if values]
    if not curves or min(map(min, curves)) <= 0:
        return
    peaks = [max(values) for values in curves]
    if max(peaks) > _LOG_SCALE_FROM * min(peaks):
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(numticks=6))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())


def _curves(runs: Sequence[Lines], curves: Mapping[str, str], marks: Sequence[Mark]) -> str:
    """One chart. `curves` are the metrics' labels by their keys."""
    figure, axes = _axes()
    legend = []
    for key, style in zip(curves, _styles(list(curves), len(runs)), strict=True):
        legend_style: Json = {"color": _NEUTRAL_COLOUR} | style
        legend.append(Line2D([], [], label=curves[key], **legend_style))
        is_smooth = key.startswith(EVAL) or key == "lr"
        for index, lines in enumerate(runs):
            steps, values = series(lines, key)
            if not steps:
                continue
            run_style = {"color": colour(index)} | style
            if len(steps) == 1:  # A single point makes no line, and would be invisible.
                run_style["marker"] = "o"
            _plot(axes, steps, values, run_style, is_smooth)
        if key.startswith(EVAL):
            for mark in marks:
                _star(axes, runs[mark.run], key, mark)
    if len(curves) > 1:
        # The legend lies above the axes, and takes a second row for more than two labels.
        figure.subplots_adjust(top=0.88 if len(curves) == 2 else 0.82)
        axes.legend(
            handles=legend[:MOST_LABELS], ncols=2, frameon=False, loc="lower center", bbox_to_anchor=(0.5, 0.97)
        )
    if "tokens_per_second" in curves:
        axes.set_ylim(bottom=0, top=1.1 * axes.get_ylim()[1])
    elif len(curves) == 1:
        _fit_scale(axes, runs, next(iter(curves)))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.set_xlabel("step")
    axes.grid(alpha=0.25)
    return _svg(figure)


def _mean_seconds(lines: Lines, phase: str) -> float:
    _, seconds = series(lines, f"{phase}_seconds")
    return float(np.mean(seconds or [0]))


def _phases(runs: Sequence[Lines]) -> str:
    """A bar for each run, in which the phases of a step are stacked."""
    figure, axes = _axes()
    left = np.zeros(len(runs))
    for phase, shade in _PHASE_COLOURS.items():
        seconds = np.array([_mean_seconds(lines, phase) for lines in runs])  # [runs]
        label = phase if seconds.any() else None  # A phase that no run has stays out of the legend.
        axes.barh(range(len(runs)), seconds, height=0.5, left=left, color=shade, label=label)
        left += seconds
    axes.set_yticks(range(len(runs)), ["●"] * len(runs))
    for index, tick in enumerate(axes.get_yticklabels()):
        tick.set_color(colour(index))
    room_for_legend = max(1, 0.5 + 0.35 * len(runs))
    axes.set(xlabel="mean seconds per step", ylim=(len(runs) - 0.3, -room_for_legend))
    axes.legend(ncols=4, frameon=False, loc="upper center", columnspacing=0.8, handlelength=1)
    return _svg(figure)


def _logged_keys(runs: Sequence[Lines]) -> list[str]:
    """Every key of any line, in the order of first appearance."""
    keys: dict[str, None] = {}
    for lines in runs:
        for line in lines:
            keys |= dict.fromkeys(line)
    return list(keys)


def _has_curve(key: str) -> bool:
    is_phase = key.endswith("_seconds") and not key.startswith(EVAL)  # The phases share a chart of bars.
    return key not in _BOOKKEEPING and not is_phase


def draw(runs: Sequence[Lines], marks: Sequence[Mark] = ()) -> Iterator[tuple[str, str]]:
    """Each chart's title and SVG."""
    runs = [list(map(with_throughput, lines)) for lines in runs]
    logged = _logged_keys(runs)
    keys = [key for key in logged if _has_curve(key)]
    with matplotlib.rc_context(_STYLE):
        for title, curves in arrange(keys, len(runs)).items():
            yield title, _curves(runs, curves, marks)
        if "tokens" in logged:
            yield "Where a step's time goes", _phases(runs)
