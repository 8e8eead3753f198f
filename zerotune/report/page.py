"""Put the runs' tables and charts on one page."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2

from zerotune import console, disk, ownership
from zerotune.checkpoint import sweep_folder
from zerotune.formats import SweepEntry
from zerotune.report import charts
from zerotune.report.prefixes import SharedPrefixes
from zerotune.report.ranking import Ranking, rank_runs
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
    if len(runs) > 1:  # The runs' names say the same.
        del rows["output_dir"]
    for name, values in rows.items():
        if any(value != values[0] for value in values):
            differing[f"--{name}"] = values
        elif values[0] != defaults[name]:
            changed[f"--{name}"] = values[:1]
    return differing, changed


def _split_summary(runs: Sequence[RunFiles]) -> tuple[dict[str, list[object]], dict[str, list[object]]]:
    """The rows of the summary that differ between the runs, and those that do not."""
    differing = {}
    shared = {}
    for title, values in _side_by_side([run.summary() for run in runs]).items():
        if any(value != values[0] for value in values):
            differing[title] = values
        else:
            shared[title] = values[:1]
    return differing, shared


def _by_data(runs: Sequence[RunFiles]) -> list[list[RunFiles]]:
    """The runs in groups that have the same data statistics, which the page gives once for each."""
    groups: dict[str, list[RunFiles]] = {}
    for run in runs:
        groups.setdefault(repr(run.record["data"]), []).append(run)
    return list(groups.values())


def _marks(runs: Sequence[RunFiles], ranking: Ranking) -> list[charts.Mark]:
    marks = []
    names = [run.name for run in runs]
    for standing in ranking.standings:
        if standing.is_best and standing.result:
            marks.append(charts.Mark(names.index(standing.name), standing.result.step))
    return marks


def _read_runs(paths: Sequence[Path]) -> list[RunFiles]:
    names = [path.resolve().name for path in paths]
    runs = []
    for path, name in zip(paths, names, strict=True):
        if names.count(name) > 1:  # Only their paths tell folders of the same name apart.
            name = str(path)
        runs.append(RunFiles.read(path, name))
    return runs


def _sweep_entries(named: Sequence[Path], paths: Sequence[Path], runs: Sequence[RunFiles]) -> dict[str, SweepEntry]:
    """What the sweeps among the named folders have recorded of their runs, by the names that the page uses."""
    names = {path.resolve(): run.name for path, run in zip(paths, runs, strict=True)}
    entries = {}
    for parent in named:
        sweep = sweep_folder.read_sweep(parent)
        if not sweep:
            continue
        for name, entry in sweep["runs"].items():
            path = parent / name
            without_a_record = name if len(named) == 1 else str(path)
            entries[names.get(path.resolve(), without_a_record)] = entry
    return entries


def _template() -> jinja2.Template:
    # Prompts, responses and names may hold any text, which must not act as HTML.
    environment = jinja2.Environment(loader=jinja2.PackageLoader("zerotune.report", "."), autoescape=True)
    environment.filters["printable"] = _shown
    environment.filters["thumbnail"] = Thumbnails()
    environment.filters["shared_prefixes"] = SharedPrefixes
    return environment.get_template("report.jinja")


def write_report(named: Sequence[Path], destination: Path) -> Ranking | None:
    """Write one page for the runs in these output folders, or below these parent folders.

    Returns the ranking, unless one run alone was named.
    """
    paths = sweep_folder.with_parents_expanded(named)
    runs = _read_runs(paths)
    is_one_parent = len(named) == 1 and paths != list(named)
    title = named[0].resolve().name if is_one_parent else ", ".join(run.name for run in runs)
    ranking = None
    marks = []
    if len(runs) > 1 or is_one_parent:
        ranking = rank_runs(runs, _sweep_entries(named, paths, runs))
        marks = _marks(runs, ranking)
    differing, changed = _options(runs)
    differing_summary, shared_summary = _split_summary(runs)
    page = _template().render(
        title=title,
        runs=runs,
        colours={run.name: charts.colour(index) for index, run in enumerate(runs)},
        ranking=ranking,
        unfolded=runs[marks[0].run if marks else 0],
        differing_summary=differing_summary,
        shared_summary=shared_summary,
        differing=differing,
        changed=changed,
        by_data=_by_data(runs),
        charts=list(charts.draw([run.lines for run in runs], marks)),
        has_marks=bool(marks),
    )
    if destination.name == ownership.REPORT:  # Any other name is one that the user chose for this.
        ownership.make_way(destination)
    disk.write_bytes(destination, page.encode(errors="replace"))
    return ranking
