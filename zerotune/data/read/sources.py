"""Find the parts of a source to read: files, or splits of a hub or `save_to_disk` data set."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from zerotune import console, disk, ownership
from zerotune.data.read import hub, workbooks
from zerotune.data.read.parts import JSON, TABLES, FilePart, HubPart, JoinedPart, SourcePart, SplitPart, suffix
from zerotune.errors import UserError, first_line
from zerotune.formats import Json
from zerotune.preprocess import COLUMNS

_SUFFIXES = (*JSON, *TABLES, ".parquet", ".arrow", ".xlsx", ".txt")
_VALIDATION = ("validation", "valid", "val", "eval", "dev")
_HELD_OUT = {
    "validation": (*_VALIDATION, "evaluation", "test", "testing", "holdout"),
    "test": ("test", *_VALIDATION, "testing", "evaluation", "holdout"),
}
"""The names of held-out splits, in order of preference for each value of --eval_split."""
_READABLE = "JSON, JSONL, CSV, TSV or TXT (each also as .gz or .zst), Parquet, Arrow or XLSX"
_SLICED = re.compile(r"(.*)\[\s*(-?\d{1,15}%?)?\s*:\s*(-?\d{1,15}%?)?\s*\]")


def _between(kind: Callable[[str], float], low: float, high: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not low < (value := kind(text)) <= high:
            raise ValueError
        return value

    return parse


def _encoding(text: str) -> str:
    "".encode(text)
    return text


_SETTINGS: dict[str, tuple[Callable[[str], object], str]] = {
    **dict.fromkeys(("config", "split", "revision", "format"), (str, "")),
    "weight": (_between(float, 0, 1000), "a number above 0 and up to 1000"),
    "limit": (_between(int, 0, 10**18), "a positive whole number"),
    "encoding": (_encoding, "an encoding such as utf-8, utf-16 or cp1252"),
    "min_rating": (_between(float, -math.inf, math.inf), "a number"),
    "only": (lambda text: tuple(text.split("+")), ""),
}
"""For each setting of a source, its parser and what that expects."""


@dataclass(frozen=True)
class DataSource:
    """One value of --dataset_name or --eval_dataset: a location and its settings."""

    location: str
    config: str | None = None
    split: str | None = None
    weight: float = 1.0
    limit: int | None = None
    format: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    revision: str | None = None
    encoding: str | None = None
    min_rating: float | None = None
    only: tuple[str, ...] = ()
    """The columns to read, if not all."""

    @classmethod
    def parse(cls, spec: str) -> "DataSource":
        """Parse LOCATION or LOCATION::key=value,key=value."""
        location, _, text = spec.partition("::")
        settings: Json = {"columns": {}}
        for item in filter(None, text.split(",")):
            key, equals, value = map(str.strip, item.partition("="))
            if not equals or (value and key not in (*_SETTINGS, *COLUMNS)):
                raise UserError(
                    f"{spec}: after :: come {', '.join(f'{key}=' for key in _SETTINGS)} or OURS=THEIRS for a column."
                )
            if key not in _SETTINGS:
                settings["columns"][key] = value
                continue
            try:
                settings[key] = _SETTINGS[key][0](value)
            except (ValueError, LookupError):
                raise UserError(f"{spec}: {key} is {_SETTINGS[key][1]}.") from None
        return cls(location, **settings)

    def local_path(self) -> Path | None:
        """The file or folder, or None if the location can only be a hub id."""
        path = disk.user_path(self.location)
        if path.is_file() and suffix(path) not in _SUFFIXES:
            raise UserError(f"{path}: the name does not end as a data file's does. Readable are {_READABLE}.")
        if self.location and (path.is_file() or path.is_dir()):
            if self.revision:
                raise UserError(f"{path} is on this machine, and revision= is only for a data set on the hub.")
            return path
        if suffix(path) in _SUFFIXES or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", self.location):
            raise UserError(
                f"the data file {self.location} does not exist. Check the path, which starts from {Path.cwd()}."
            )
        return None


def _precedence(path: Path) -> int:
    """A folder often holds the workbook or archive that a data file was made from, or a README.txt beside it."""
    return 2 if suffix(path) == ".txt" else int(path.suffix.lower() in (".zst", ".arrow", ".xlsx"))


def _data_files(folder: Path) -> list[Path]:
    files = []
    for path in sorted(folder.rglob("*")):
        hidden = any(part.startswith((".", "~$", "__")) for part in path.relative_to(folder).parts)
        hidden |= path.name.startswith("dataset_info")
        if path.is_file() and suffix(path) in _SUFFIXES and not hidden and not ownership.is_output(path, folder):
            files.append(path)
    if not files:
        raise UserError(f"the folder {folder} holds no data file. Readable are {_READABLE}.")
    first = min(map(_precedence, files))
    if skipped := [path.relative_to(folder) for path in files if _precedence(path) > first]:
        names = console.some(skipped[:3], len(skipped))
        console.notice(f"{folder} has files of several kinds, and these are not read: {names} (name them to read them)")
    return [path for path in files if _precedence(path) == first]


def _sheets(path: Path) -> dict[str, list[SourcePart]]:
    if not (names := workbooks.sheet_names(path)):
        raise UserError(f"{path} holds no rows. There is nothing to train on.")
    return {name: [FilePart(path, name, len(names) > 1)] for name in names}


def _split_named(folder: Path, files: list[Path], name: str) -> list[SourcePart]:
    """The files of a split with a longer name, as in train_sft.jsonl or data/train_sft-00000-of-00002.parquet."""
    pattern = rf"(.*/)?{re.escape(name)}([-./].*)"
    return [FilePart(path) for path in files if re.fullmatch(pattern, path.relative_to(folder).as_posix())]


def _folder_splits(folder: Path, named: list[str]) -> dict[str, list[SourcePart]]:
    splits: dict[str, list[SourcePart]] = {}
    for path in (files := _data_files(folder)):
        # By the first or last word of a name, as in test/a.json, test-001.parquet or chats_test.csv.
        names = (re.findall("[a-z]+", part.partition(".")[0].lower()) for part in path.relative_to(folder).parts)
        if suffix(path) == ".txt":  # A document's title may end in any word, so only a whole name counts.
            names = (name for name in names if len(name) == 1)
        words = [word for name in names for word in name[:1] + name[-1:]]
        split = next((name for name in ("train", *_HELD_OUT["test"]) if name in words), "train")
        parts = sum(_sheets(path).values(), []) if suffix(path) == ".xlsx" else [FilePart(path)]
        splits.setdefault(split, []).extend(parts)
    for name in {name.replace("train", word) for name in named for word in ("train", *_HELD_OUT["test"])}:
        if name not in splits and (parts := _split_named(folder, files, name)):
            splits[name] = parts
    if suffix(files[0]) == ".txt":
        return {split: [JoinedPart(f"{folder} ({split})", tuple(parts))] for split, parts in splits.items()}
    return splits


def _library_splits(source: DataSource, saved: Path | None) -> dict[str, list[SourcePart]]:
    import datasets  # It is slow to import, and most runs read a file.

    try:
        loaded = datasets.load_from_disk(str(saved)) if saved else datasets.load_dataset(source.location, source.config)
    except Exception as error:
        what = "cannot be read" if saved else "is not a file or folder here, and cannot be loaded from the hub"
        hint = " Choose a config with SOURCE::config=NAME." if "config" in str(error).lower() else ""
        raise UserError(f"the data set {source.location} {what}: {first_line(error)}{hint}") from None
    splits = loaded if isinstance(loaded, dict) else {"train": loaded}
    return {name: [SplitPart(f"{source.location} ({name})", dataset)] for name, dataset in splits.items()}


def _splits(source: DataSource, named: list[str]) -> dict[str, list[SourcePart]]:
    """The source's parts by their split. `named` are the splits that the user has asked for."""
    path = source.local_path()
    if path and source.config:
        console.notice(f"{path} is on this machine and has no configs, so config={source.config} has no effect")
    if path is None and (snapshot := hub.look_up(source.location, source.config, source.revision)):
        return {
            split: [HubPart(f"{source.location} ({split})", snapshot, split, source.limit is not None)]
            for split in snapshot.file_counts
        }
    if path is None or any((path / name).exists() for name in ("state.json", "dataset_dict.json")):
        return _library_splits(source, path)
    if path.is_dir():
        return _folder_splits(path, named)
    if suffix(path) == ".xlsx":
        sheets = _sheets(path)
        return {"train": next(iter(sheets.values()))} | sheets if len(sheets) == 1 and named else sheets
    if others := [name for name in named if name != "train"]:
        console.notice(f"{path} is one file and has no split {others[0]}, so all of it is taken as that split")
    return {name: [FilePart(path)] for name in named or ["train"]}


def _terms(source: DataSource) -> list[tuple[str, tuple[str, str] | None]]:
    """The name and any bounds of each split in a setting such as `train[:20%]+extra`."""
    if not source.split:
        return []
    matches = ((term.strip(), _SLICED.fullmatch(term.strip())) for term in source.split.split("+"))
    terms = [(match[1], (match[2] or "", match[3] or "")) if match else (term, None) for term, match in matches]
    if any("[" in name for name, _ in terms):
        raise UserError(f"split={source.split} is not a slice such as train[:1000], train[10%:] or train[-50:].")
    return [(name or "train", bounds) for name, bounds in terms]


def open_source(
    source: DataSource, prefer: str = "validation", held_out: bool = False
) -> tuple[list[SourcePart], list[SourcePart]]:
    """The parts to use, and the source's own held-out parts, if it has any."""
    terms = _terms(source)
    splits, held_out_names = (
        _splits(source, [name for name, _ in terms]),
        _HELD_OUT.get(prefer, _HELD_OUT["validation"]),
    )
    tests = [name for name in held_out_names if name in splits]
    default = tests[0] if held_out and tests else next(iter(splits)) if len(splits) == 1 else "train"
    used: list[SourcePart] = []
    for wanted, bounds in terms or [(default, None)]:
        if wanted not in splits:
            raise UserError(
                f"{source.location} has no split {wanted}, only {', '.join(splits)}. "
                f"Choose with {source.location}::split=NAME."
            )
        name = splits[wanted][0].name if len(splits[wanted]) == 1 else f"{source.location} ({wanted})"
        used += [JoinedPart(f"{name}[{':'.join(bounds)}]", tuple(splits[wanted]), bounds)] if bounds else splits[wanted]
    names = [name for name, _ in terms] or [default]
    # For example, train_sft goes with test_sft.
    siblings = [names[0].replace("train", name) for name in _HELD_OUT.get(prefer, ()) if "train" in names[0]]
    own_split = next((name for name in siblings if name in splits and name not in names), None)
    if len(splits) > 1 and not source.split:
        roles = {own_split: "held out", default: "used"}
        told = (
            f"{', '.join(part.name for part in parts)} {roles.get(name, 'not used')}" for name, parts in splits.items()
        )
        console.notice(
            f"{source.location} has several splits: {'; '.join(told)} (see SOURCE::split=NAME and --eval_split)"
        )
    return used, splits.get(own_split or "", [])


def short_names(sources: list[DataSource]) -> list[str]:
    """A distinct name for each source, of the characters that every experiment tracker allows."""
    stems = [Path(source.location).name.partition(".")[0] for source in sources]
    names: list[str] = []
    for source, stem in zip(sources, stems, strict=True):
        words = [stem, *filter(None, (source.config, source.split))] if stems.count(stem) > 1 else [stem]
        name = re.sub(r"\W+", "_", "_".join(words), flags=re.ASCII).strip("_")[:60] or "source"
        names.append(f"{name}_{len(names) + 1}" if name in names else name)
    return names
