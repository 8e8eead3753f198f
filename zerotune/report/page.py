"""Put the runs' tables and charts on one page."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2

from zerotune import console, disk, ownership
from zerotune.report import charts
from zerotune.report.runs import RunFiles
from zerotune.report.thumbnails import Thumbnails
from zerotune.settings import Settings

_CHARACTERS_AT_EACH_END = 20_000


def _shown(text: str) -> str:
    """The text as the page shows it. Fifty prompts of a million tokens would be more than a browser can open."""
    left_out = len(text) - 2 * _CHARACTERS_AT_EACH_END
    if left_out > _CHARACTERS_AT_EACH_END:
        note = f"\n[... {left_out:,} characters not shown]\n"
        text = text[:_CHARACTERS_AT_EACH_END] + note + text[-_CHARACTERS_AT_EACH_END:]
    return console.printable(text)


def _side_by_side(columns: Sequence[Mapping[str, object]]) -> dict[str, list[object]]:
    """A row for each key of any column. A column that lacks the key has an empty cell."""
    rows: dict[str, list[object]] = {}
    for index, column in enumerate(columns):
        for key, value in column.items():
            row = rows.setdefault(key, [""] * len(columns))
            row[index] = value
    return rows


def _options(runs: Sequence[RunFiles]) -> tuple[dict[str, list[object]], dict[str, list[object]]]:
    """The options that differ between the runs, and the others that differ from their defaults."""
    defaults = Settings.of({}).as_json()
    differing = {}
    changed = {}
    rows = _side_by_side([run.options() for run in runs])
    for name, values in rows.items():
        if any(value != values[0] for value in values):
            differing[f"--{name}"] = values
        elif values[0] != defaults[name]:
            changed[f"--{name}"] = values[:1]
    return differing, changed


def write_report(paths: Sequence[Path], destination: Path) -> None:
    """Write one page for the runs in these output folders."""
    names = [path.resolve().name for path in paths]
    runs = []
    for path, name in zip(paths, names, strict=True):
        if names.count(name) > 1:  # Only their paths tell folders of the same name apart.
            name = str(path)
        runs.append(RunFiles.read(path, name))
    # Prompts, responses and names may hold any text, which must not act as HTML.
    environment = jinja2.Environment(loader=jinja2.PackageLoader("zerotune.report", "."), autoescape=True)
    environment.filters["printable"] = _shown
    environment.filters["thumbnail"] = Thumbnails()
    template = environment.get_template("report.jinja")
    differing, changed = _options(runs)
    page = template.render(
        runs=runs,
        colours=[charts.colour(index) for index in range(len(runs))],
        summary=_side_by_side([run.summary() for run in runs]),
        differing=differing,
        changed=changed,
        charts=list(charts.draw([run.lines for run in runs])),
    )
    if destination.name == ownership.REPORT:  # Any other name is one that the user chose for this.
        ownership.make_way(destination)
    disk.write_bytes(destination, page.encode(errors="replace"))
