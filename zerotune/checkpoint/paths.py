"""The relative paths in a run's record, for a command that is given in another folder."""

import os
from dataclasses import dataclass
from pathlib import Path

from zerotune import plugins
from zerotune.formats import Lineage
from zerotune.options.fields import rules
from zerotune.settings import schema

_NAME_FILES = ("dataset_name", "eval_dataset", "sample_prompts")


@dataclass(frozen=True)
class _Start:
    """The two places where a run's working folder may be now."""

    beside_run: str
    """The same place relative to the run's folder. It comes first, so that a copied project uses its own files."""
    as_recorded: str

    def find(self, path: str, is_code: bool) -> str:
        """The path that leads to the same file from here. A hub id, or a file that has gone, is left as it is."""
        places = [os.path.abspath(os.path.join(folder, path)) for folder in (self.beside_run, self.as_recorded)]
        found = next(filter(os.path.exists, places), None)
        if os.path.isabs(path) or found is None or os.path.realpath(found) == os.path.realpath(path):
            return path
        # Code that came along with someone else's run must not get to run because it lies beside it.
        if is_code and os.path.realpath(found) != os.path.realpath(places[1]):
            return path
        return os.path.relpath(found)

    def relocated(self, value: object, is_path: bool) -> object:
        """An option's value, which may be a source with settings, and may name Python files."""
        if isinstance(value, list):
            return [self.relocated(item, is_path) for item in value]
        if not isinstance(value, str) or not value:
            return value
        location = value.partition("::")[0] if is_path else ""
        rest = value[len(location) :]
        for file in plugins.files_named_in(rest):
            rest = rest.replace(file, self.find(file, is_code=True))
        return self.find(location, is_code=False) + rest if location else rest


def seen_from_here(record: Lineage, folder: Path) -> Lineage:
    """The record of the run in `folder`, with its relative paths starting at the present working folder."""
    if "working_folder" not in record:
        return record
    working_folder = record["working_folder"]
    run_folder = os.path.join(working_folder, record["options"]["output_dir"])
    start = _Start(os.path.join(folder, os.path.relpath(working_folder, run_folder)), working_folder)
    options = dict(record["options"])
    for name, field in schema.all_fields().items():
        if name in options and name != "output_dir":
            options[name] = start.relocated(options[name], rules(field).is_path or name in _NAME_FILES)
    return {**record, "options": options}
