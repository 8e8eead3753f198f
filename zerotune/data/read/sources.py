"""Find the parts of a source to read: files, or splits of a hub or `save_to_disk` data set."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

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
_TEST = ("test", "testing", "holdout")
_READABLE = "JSON, JSONL, CSV, TSV or TXT (each also as .gz or .zst), Parquet, Arrow or XLSX"
_SLICED = re.compile(r"(.*)\[\s*(-?\d{1,15}%?)?\s*:\s*(-?\d{1,15}%?)?\s*\]")
_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_SPLIT_WORDS = ("train", *_HELD_OUT["test"])
_LISTED_FILES = 3
_LONGEST_SHORT_NAME = 60


def _between(kind: Callable[[str], float], low: float, high: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        value = kind(text)
        if not low < value <= high:
            raise ValueError
        return value

    return parse


def _encoding(text: str) -> str:
    "".encode(text)  # This raises LookupError unless the name is that of a text encoding.
    return text


_SETTINGS: dict[str, tuple[Callable[[str], object], str]] = {
    **dict.fromkeys(("config", "split", "revision", "format", "image_root"), (str, "")),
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
    image_root: str | None = None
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
                known = ", ".join(f"{name}=" for name in _SETTINGS)
                raise UserError(f"{spec}: after :: come {known} or OURS=THEIRS for a column.")
            if key not in _SETTINGS:
                settings["columns"][key] = value
                continue
            parse, expected = _SETTINGS[key]
            try:
                settings[key] = parse(value)
            except (ValueError, LookupError):
                raise UserError(f"{spec}: {key} is {expected}.") from None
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
        if suffix(path) in _SUFFIXES or not _HUB_ID.fullmatch(self.location):
            raise UserError(
                f"the data file {self.location} does not exist. Check the path, which starts from {Path.cwd()}."
            )
        return None


def _precedence(path: Path) -> int:
    """Of a folder's files, only those with the lowest number are read.

    A folder often holds the workbook or archive that a data file was made from, or a README.txt beside it.
    """
    if suffix(path) == ".txt":
        return 2
    if path.suffix.lower() in (".zst", ".arrow", ".xlsx"):
        return 1
    return 0


def _data_files(folder: Path) -> list[Path]:
    files = []
    for path in sorted(folder.rglob("*")):
        # Excel's lock files begin with ~$, and an archive made on a Mac has a folder named __MACOSX.
        hidden = any(part.startswith((".", "~$", "__")) for part in path.relative_to(folder).parts)
        hidden |= path.name.startswith("dataset_info")
        if path.is_file() and suffix(path) in _SUFFIXES and not hidden and not ownership.is_output(path, folder):
            files.append(path)
    if not files:
        raise UserError(f"the folder {folder} holds no data file. Readable are {_READABLE}.")
    lowest = min(map(_precedence, files))
    skipped = [path.relative_to(folder) for path in files if _precedence(path) > lowest]
    if skipped:
        names = console.some(skipped[:_LISTED_FILES], len(skipped))
        console.notice(f"{folder} has files of several kinds, and these are not read: {names} (name them to read them)")
    return [path for path in files if _precedence(path) == lowest]


def _sheets(path: Path) -> dict[str, list[SourcePart]]:
    names = workbooks.sheet_names(path)
    if not names:
        raise UserError(f"{path} holds no rows. There is nothing to train on.")
    return {name: [FilePart(path, name, names_sheet=len(names) > 1)] for name in names}


def _split_named(folder: Path, files: list[Path], name: str) -> list[SourcePart]:
    """The files of a split with a longer name, as in train_sft.jsonl or data/train_sft-00000-of-00002.parquet."""
    pattern = rf"(.*/)?{re.escape(name)}([-./].*)"
    return [FilePart(path) for path in files if re.fullmatch(pattern, path.relative_to(folder).as_posix())]


def _split_of(path: Path, folder: Path) -> str:
    """A file's split, by the first or last word of a name, as in test/a.json, test-001.parquet or chats_test.csv."""
    outer_words: set[str] = set()
    for name in path.relative_to(folder).parts:
        words = re.findall("[a-z]+", name.partition(".")[0].lower())
        if suffix(path) == ".txt" and len(words) > 1:
            continue  # A document's title may end in any word, so only a whole name counts.
        outer_words.update(words[:1], words[-1:])
    for split in _SPLIT_WORDS:
        if split in outer_words:
            return split
    return "train"


def _folder_splits(folder: Path, named: list[str]) -> dict[str, list[SourcePart]]:
    files = _data_files(folder)
    splits: dict[str, list[SourcePart]] = {}
    for path in files:
        parts = splits.setdefault(_split_of(path, folder), [])
        if suffix(path) == ".xlsx":
            for sheet in _sheets(path).values():
                parts.extend(sheet)
        else:
            parts.append(FilePart(path))

    # A split that is asked for by a longer name, such as train_sft, brings its siblings, such as test_sft.
    longer_names: set[str] = set()
    for name in named:
        longer_names.update(name.replace("train", word) for word in _SPLIT_WORDS)
    for name in longer_names:
        if name not in splits:
            parts = _split_named(folder, files, name)
            if parts:
                splits[name] = parts

    if suffix(files[0]) == ".txt":
        # Each text file is a single row, so a split's files are tokenized and cached together.
        return {split: [JoinedPart(f"{folder} ({split})", tuple(parts))] for split, parts in splits.items()}
    return splits


def _library_splits(source: DataSource, saved: Path | None) -> dict[str, list[SourcePart]]:
    import datasets  # It is slow to import, and most runs read a file.

    try:
        loaded = datasets.load_from_disk(str(saved)) if saved else datasets.load_dataset(source.location, source.config)
    except Exception as error:
        what = "cannot be read" if saved else "is not a file or folder here, and cannot be loaded from the hub"
        hint = hub.config_hint(error)
        raise UserError(f"the data set {source.location} {what}: {first_line(error)}{hint}") from None
    splits = loaded if isinstance(loaded, dict) else {"train": loaded}
    return {name: [SplitPart(f"{source.location} ({name})", dataset)] for name, dataset in splits.items()}


def _hub_splits(source: DataSource) -> dict[str, list[SourcePart]]:
    snapshot = hub.look_up(source.location, source.config, source.revision)
    if snapshot is None:
        return _library_splits(source, None)
    is_limited = source.limit is not None
    splits: dict[str, list[SourcePart]] = {}
    for split in snapshot.file_counts:
        splits[split] = [HubPart(f"{source.location} ({split})", snapshot, split, is_limited)]
    return splits


def _splits(source: DataSource, named: list[str]) -> dict[str, list[SourcePart]]:
    """The source's parts by their split. `named` are the splits that the user has asked for."""
    path = source.local_path()
    if path is None:
        return _hub_splits(source)
    if source.config:
        console.notice(f"{path} is on this machine and has no configs, so config={source.config} has no effect")
    # `save_to_disk` writes the first for one data set, and the second for several splits.
    if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        return _library_splits(source, path)
    if path.is_dir():
        return _folder_splits(path, named)
    if suffix(path) == ".xlsx":
        sheets = _sheets(path)
        if len(sheets) == 1 and named:
            # A slice without a name, such as [:100], asks for the split "train", which the only sheet then is.
            [only_sheet] = sheets.values()
            return {"train": only_sheet} | sheets
        return sheets
    others = [name for name in named if name != "train"]
    if others:
        console.notice(f"{path} is one file and has no split {others[0]}, so all of it is taken as that split")
    return {name: [FilePart(path)] for name in named or ["train"]}


class _Term(NamedTuple):
    """A split, and the bounds of a slice of it."""

    split: str
    bounds: tuple[str, str] | None = None


def _terms(source: DataSource) -> list[_Term]:
    """The name and any bounds of each split in a setting such as `train[:20%]+extra`."""
    if not source.split:
        return []
    terms = []
    for text in source.split.split("+"):
        name = text.strip()
        bounds = None
        sliced = _SLICED.fullmatch(name)
        if sliced:
            name = sliced[1]
            bounds = (sliced[2] or "", sliced[3] or "")
        if "[" in name:
            raise UserError(f"split={source.split} is not a slice such as train[:1000], train[10%:] or train[-50:].")
        terms.append(_Term(name or "train", bounds))
    return terms


def _default_split(splits: dict[str, list[SourcePart]], prefer: str, held_out: bool) -> str:
    if held_out:
        for name in _HELD_OUT.get(prefer, _HELD_OUT["validation"]):
            if name in splits:
                return name
    if len(splits) == 1:
        return next(iter(splits))
    return "train"


def _parts_of(term: _Term, source: DataSource, splits: dict[str, list[SourcePart]]) -> list[SourcePart]:
    if term.split not in splits:
        raise UserError(
            f"{source.location} has no split {term.split}, only {', '.join(splits)}. "
            f"Choose with {source.location}::split=NAME."
        )
    parts = splits[term.split]
    if term.bounds is None:
        return parts
    name = parts[0].name if len(parts) == 1 else f"{source.location} ({term.split})"
    return [JoinedPart(f"{name}[{':'.join(term.bounds)}]", tuple(parts), term.bounds)]


def _eval_split(used: list[str], splits: dict[str, list[SourcePart]], prefer: str, may_test: bool) -> str | None:
    """The held-out split that goes with the first of the used ones, as test_sft goes with train_sft."""
    if "train" not in used[0]:
        return None
    for word in _HELD_OUT.get(prefer, ()):
        if word in _TEST and not may_test:
            continue
        sibling = used[0].replace("train", word)
        if sibling in splits and sibling not in used:
            return sibling
    return None


def open_source(
    source: DataSource, prefer: str = "validation", held_out: bool = False, may_test: bool = False
) -> tuple[list[SourcePart], list[SourcePart]]:
    """The parts to use, and the source's own held-out parts, if it has any.

    Those are a test split only with `may_test`, because a score on a split that chose the best checkpoint is flattered.
    """
    terms = _terms(source)
    splits = _splits(source, [term.split for term in terms])
    default = _default_split(splits, prefer, held_out)
    terms = terms or [_Term(default)]
    used: list[SourcePart] = []
    for term in terms:
        used += _parts_of(term, source, splits)
    eval_split = _eval_split([term.split for term in terms], splits, prefer, may_test)

    if len(splits) > 1 and not source.split:
        roles = {eval_split: "held out", default: "used"}
        descriptions = []
        for split, parts in splits.items():
            names = ", ".join(part.name for part in parts)
            descriptions.append(f"{names} {roles.get(split, 'not used')}")
        console.notice(
            f"{source.location} has several splits: {'; '.join(descriptions)} (see SOURCE::split=NAME and --eval_split)"
        )
    return used, splits.get(eval_split or "", [])


def short_names(sources: list[DataSource]) -> list[str]:
    """A distinct name for each source, of the characters that every experiment tracker allows."""
    stems = [Path(source.location).name.partition(".")[0] for source in sources]
    names: list[str] = []
    for source, stem in zip(sources, stems, strict=True):
        words = [stem]
        if stems.count(stem) > 1:
            words.extend(filter(None, (source.config, source.split)))
        name = re.sub(r"\W+", "_", "_".join(words), flags=re.ASCII)
        name = name.strip("_")[:_LONGEST_SHORT_NAME] or "source"
        if name in names:
            name += f"_{len(names) + 1}"
        names.append(name)
    return names
