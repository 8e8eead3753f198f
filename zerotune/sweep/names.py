"""The subfolder of each run, such as learning_rate=1e-5,beta=0.1."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import PurePosixPath

from zerotune.formats import SweepEntry
from zerotune.sweep.grid import Combination

_LONGEST_VALUE = 40
_LONGEST_NAME = 200
"""A file name may have 255 bytes."""


def _safe(text: str) -> str:
    """Without anything that a shell, a path or a terminal would interpret."""
    return re.sub(r"[^\w.+-]+", "_", text, flags=re.ASCII).strip("_") or "_"


def _short(value: str) -> str:
    """A path or a hub id by its last part."""
    words = [PurePosixPath(word).name for word in value.split()]
    return _safe("+".join(words))[:_LONGEST_VALUE]


def _labels(values: Collection[str]) -> dict[str, str]:
    """A label for each value of one option. Paths that end alike, as runs/a/final and runs/b/final do, keep more."""
    labels = {value: _short(value) for value in values}
    if len(set(labels.values())) == len(labels):
        return labels
    return {value: _safe(value)[-_LONGEST_VALUE:] for value in values}


def _unused(name: str, taken: Collection[str]) -> str:
    candidate = name
    count = 1
    while candidate in taken:
        count += 1
        candidate = f"{name},{count}"
    return candidate


def _earlier_names(grid: Sequence[Combination], earlier: Mapping[str, SweepEntry]) -> dict[int, str]:
    """The folders that the sweep already has, by the position in the grid of the run that continues each."""
    names: dict[int, str] = {}
    unclaimed = dict(earlier)
    # Equal options are the same run, also if a value is spelled differently or another option is swept now.
    for position, combination in enumerate(grid):
        options = combination.options
        name = next((name for name, entry in unclaimed.items() if entry["options"] == options), None)
        if name:
            names[position] = name
            del unclaimed[name]
    # An option that all runs share may have changed, such as --max_steps. The run's own checks then decide.
    for position, combination in enumerate(grid):
        name = next((name for name, entry in unclaimed.items() if entry["swept"] == combination.swept), None)
        if name and position not in names:
            names[position] = name
            del unclaimed[name]
    return names


def name_runs(grid: Sequence[Combination], earlier: Mapping[str, SweepEntry]) -> dict[str, Combination]:
    """The grid by the names of its folders. `earlier` are the runs that the sweep's folder has recorded."""
    labels = {option: _labels({combination.swept[option] for combination in grid}) for option in grid[0].swept}
    earlier_names = _earlier_names(grid, earlier)
    named: dict[str, Combination] = {}
    for position, combination in enumerate(grid):
        name = earlier_names.get(position)
        if name is None:
            parts = [f"{option}={labels[option][value]}" for option, value in combination.swept.items()]
            name = _unused(",".join(parts)[:_LONGEST_NAME], {*earlier, *named})
        named[name] = combination
    return named
