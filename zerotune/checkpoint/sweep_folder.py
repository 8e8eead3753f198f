"""A folder whose subfolders are runs, and the sweep.json that a sweep keeps there."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from zerotune import disk, ownership
from zerotune.checkpoint import folder
from zerotune.checkpoint.stored import Checkpoint
from zerotune.errors import UserError, first_line
from zerotune.formats import SweepEntry, SweepRecord

FORMAT_VERSION = 1
_FILES_OF_A_MODEL = ("config.json", "adapter_config.json")


def read_sweep(parent: Path) -> SweepRecord | None:
    """The folder's sweep.json, or None if it has none that zerotune wrote."""
    path = parent / ownership.SWEEP
    if not ownership.is_ours(path):
        return None
    try:
        record: SweepRecord = json.loads(path.read_bytes())
        version = int(record["zerotune_sweep"])
        if version > FORMAT_VERSION:
            raise UserError(f"{path} has format version {version}, from a later zerotune. Upgrade to open it.")
        _check_entries(record)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged ({first_line(error)}). Delete it: the runs do not depend on it.") from None
    return record


def _check_entries(record: SweepRecord) -> None:
    for name, entry in record["runs"].items():
        if Path(name).name != name or name in ("", ".."):
            raise ValueError(f"{name!r} is not the name of a subfolder")
        if entry.keys() != SweepEntry.__annotations__.keys():
            raise ValueError(f"the entry of {name} has the wrong keys")


def write_sweep(parent: Path, record: SweepRecord) -> None:
    """Write the folder's sweep.json. A file of the user's with that name is moved aside."""
    ownership.make_way(parent / ownership.SWEEP)
    disk.write_json(parent / ownership.SWEEP, record)


def _natural_order(path: Path) -> list[str | int]:
    """So that run_2 comes before run_10. Texts and numbers alternate, and so only like is compared with like."""
    parts = re.split(r"([0-9]+)", path.name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def runs_in(parent: Path) -> list[Path]:
    """The runs directly below a folder, in a sweep's own order. A run, a checkpoint or a model has none."""
    if not parent.is_dir() or folder.read_run(parent) or Checkpoint(parent).is_ours:
        return []
    if any((parent / name).exists() for name in _FILES_OF_A_MODEL):
        return []
    sweep = read_sweep(parent)
    listed = [parent / name for name in sweep["runs"]] if sweep else []
    others = sorted(disk.contents(parent), key=_natural_order)
    return [path for path in dict.fromkeys([*listed, *others]) if folder.read_run(path)]


def with_parents_expanded(paths: Iterable[Path]) -> list[Path]:
    """The paths, with each parent folder replaced by its runs. A run that is named twice is listed once."""
    expanded: dict[Path, Path] = {}
    for path in paths:
        for run in runs_in(path) or [path]:
            expanded.setdefault(run.resolve(), run)
    return list(expanded.values())
