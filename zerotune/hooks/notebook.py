"""A progress bar and a live loss curve in a notebook's cell. They are plain HTML, so no extension is needed."""

import contextlib
import html
import json
import math
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from zerotune import console, ownership
from zerotune.objectives.base import MEAN_REWARD

Point = tuple[float, float]

_SECONDS_BETWEEN_DRAWINGS = 1.0
_MOST_POINTS = 300
_WIDTH = 640
_HEIGHT = 180
_MARGIN = 64
_EDGE = 20
_COLOURS = ("#2b7bd6", "#e8710a")


def is_in_a_kernel() -> bool:
    """Whether this process runs a notebook, as in Jupyter, Colab or VS Code."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _averaged(points: list[Point]) -> list[Point]:
    """The means of neighbouring points, so that a long run's drawing stays small."""
    size = math.ceil(len(points) / _MOST_POINTS)
    means = []
    for start in range(0, len(points), size):
        steps, values = zip(*points[start : start + size], strict=True)
        means.append((statistics.fmean(steps), statistics.fmean(values)))
    return means


def _text(x: float, y: float, anchor: str, text: str, colour: str = "currentColor") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}" font-size="12">{text}</text>'


def _chart(curves: dict[str, list[Point]], total: int) -> str:
    """At most two curves, on one axis."""
    shown = {name: _averaged(points) for name, points in curves.items() if points}
    values = [value for points in shown.values() for _, value in points]
    if not values:
        return ""
    low = min(values)
    high = max(values)
    right = _WIDTH - _EDGE
    bottom = _HEIGHT - _EDGE
    parts = [
        f'<path d="M{_MARGIN},{_EDGE}V{bottom}H{right}" fill="none" stroke="currentColor" opacity="0.4"/>',
        _text(_MARGIN - 6, _EDGE + 4, "end", console.metric(high)),
        _text(_MARGIN - 6, bottom, "end", console.metric(low)),
        _text(right, _HEIGHT - 4, "end", f"step {total:,}"),
    ]
    for index, (name, points) in enumerate(shown.items()):
        places = []
        for step, value in points:
            x = _MARGIN + (right - _MARGIN) * step / total
            y = bottom - (bottom - _EDGE) * (value - low) / (high - low or 1)
            places.append(f"{x:.1f},{y:.1f}")
        colour = _COLOURS[index]
        line = f'stroke="{colour}" stroke-width="2" stroke-linecap="round" fill="none"'
        parts.append(f'<polyline points="{" ".join([*places, places[-1]])}" {line}/>')  # One point shows as a dot.
        parts.append(_text(_MARGIN + 110 * index, 12, "start", name.replace("_", " "), colour))
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}" style="max-width:100%">{"".join(parts)}</svg>'


class CellProgress:
    """It takes the curves from metrics.jsonl, so it also follows a resumed run, or ranks in other processes."""

    def __init__(self, folder: Path) -> None:
        self.file = folder.absolute() / ownership.METRICS
        self.curves: dict[str, list[Point]] = {"loss": [], "eval_loss": [], MEAN_REWARD: []}
        self._bytes_read = 0
        self._latest: tuple[int, int, str] | None = None
        self._drawn_at = -math.inf
        self._display: Any = None

    def _read_new_lines(self) -> None:
        with contextlib.suppress(OSError), self.file.open("rb") as file:
            file.seek(self._bytes_read)
            for text in file:
                if not text.endswith(b"\n"):  # It is still being written.
                    return
                self._bytes_read += len(text)
                line = json.loads(text)
                for name, points in self.curves.items():
                    if line.get(name) is not None:
                        points.append((line["step"], line[name]))

    def _shown_curves(self) -> dict[str, list[Point]]:
        """A policy's loss says little, and its eval loss is minus the reward."""
        if not self.curves[MEAN_REWARD]:
            return {name: self.curves[name] for name in ("loss", "eval_loss")}
        eval_rewards = [(step, -loss) for step, loss in self.curves["eval_loss"]]
        return {MEAN_REWARD: self.curves[MEAN_REWARD], "eval_reward": eval_rewards}

    def draw(self) -> None:
        """Bring the cell's output up to date."""
        from IPython.display import display

        if self._latest is None:
            return
        step, total, description = self._latest
        self._read_new_lines()
        status = f"step {step}/{total}  {description}"
        bar = f'<progress value="{step}" max="{total}" style="width:{_WIDTH}px;max-width:100%"></progress>'
        page = f"<div>{bar}<pre>{html.escape(status)}</pre>{_chart(self._shown_curves(), total)}</div>"
        content = {"text/html": page, "text/plain": status}
        if self._display is None:
            self._display = display(content, raw=True, display_id=True)
        else:
            self._display.update(content, raw=True)
        self._drawn_at = time.monotonic()

    def show(self, step: int, total: int, description: str) -> None:
        """A step has ended."""
        self._latest = (step, total, description)
        if time.monotonic() - self._drawn_at >= _SECONDS_BETWEEN_DRAWINGS:
            self.draw()
