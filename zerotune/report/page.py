"""Put the runs' tables and charts on one page."""

from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path

import jinja2

from zerotune import disk, ownership
from zerotune.report import charts
from zerotune.report.runs import RunFiles
from zerotune.settings import Settings


def _side_by_side(columns: Sequence[Mapping[str, object]]) -> dict[str, list[object]]:
    return {
        key: [column.get(key, "") for column in columns]
        for key in dict.fromkeys(key for column in columns for key in column)
    }


def _options(runs: Sequence[RunFiles]) -> tuple[dict[str, list[object]], dict[str, list[object]]]:
    """The options that differ between the runs, and the others that differ from their defaults."""
    defaults, differing, changed = Settings.of({}).as_json(), {}, {}
    for name, values in _side_by_side([run.options() for run in runs]).items():
        if any(value != values[0] for value in values):
            differing[f"--{name}"] = values
        elif values[0] != defaults[name]:
            changed[f"--{name}"] = values[:1]
    return differing, changed


def write_report(paths: Sequence[Path], destination: Path) -> None:
    """Write one page for the runs in these output folders."""
    names = [path.resolve().name for path in paths]
    runs = [
        RunFiles.read(path, name if names.count(name) == 1 else str(path))
        for path, name in zip(paths, names, strict=True)
    ]
    template = jinja2.Environment(autoescape=True).from_string(
        (resources.files("zerotune.report") / "report.jinja").read_text("utf-8")
    )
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
