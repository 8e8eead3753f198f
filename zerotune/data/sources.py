"""Find the parts of a source to read: files, or splits of a hub or `save_to_disk` data set."""

import codecs
import gzip
import math
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow
import pyarrow.parquet
import xxhash

from zerotune import console, disk, ownership
from zerotune.data import hub, json_files, tables
from zerotune.data.records import BrokenFile, Record, record
from zerotune.errors import UserError, first_line
from zerotune.formats import Json
from zerotune.preprocess import COLUMNS
from zerotune.preprocess.fields import Row

if TYPE_CHECKING:
    from datasets import Dataset

_JSON, _TABLES = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")
_SUFFIXES = (*_JSON, *_TABLES, ".parquet")
_VALIDATION = ("validation", "valid", "val", "eval", "dev")
_HELD_OUT = {
    "validation": (*_VALIDATION, "evaluation", "test", "testing", "holdout"),
    "test": ("test", *_VALIDATION, "testing", "evaluation", "holdout"),
}
"""The names of held-out splits, in order of preference for each value of --eval_split."""
_ARROW_ROWS = 32  # A batch is small, because each row may be as large as the limit on a row.
_READABLE = "JSON, JSONL, CSV or TSV (each also as .gz), or Parquet"


@dataclass(frozen=True)
class Source:
    """One value of --dataset_name or --eval_dataset: a location and its settings."""

    location: str
    config: str | None = None
    split: str | None = None
    weight: float = 1.0
    limit: int | None = None
    format: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    revision: str | None = None

    @classmethod
    def parse(cls, spec: str) -> "Source":
        """Parse LOCATION or LOCATION::key=value,key=value."""
        location, _, text = spec.partition("::")
        kinds: dict[str, type] = dict.fromkeys(("config", "split", "revision", "format"), str)
        kinds |= {"weight": float, "limit": int}
        settings: Json = {"columns": {}}
        for item in filter(None, text.split(",")):
            key, equals, value = map(str.strip, item.partition("="))
            if not equals or key not in (*kinds, *COLUMNS):
                raise UserError(
                    f"{spec}: after :: come {', '.join(f'{key}=' for key in kinds)} or OURS=THEIRS for a column."
                )
            if key in COLUMNS:
                settings["columns"][key] = value
                continue
            try:
                settings[key] = kinds[key](value)
                if key in ("weight", "limit") and not 0 < settings[key] <= (1000 if key == "weight" else math.inf):
                    raise ValueError
            except ValueError:
                raise UserError(
                    f"{spec}: limit is a positive whole number, and weight a number above 0 and up to 1000."
                ) from None
        return cls(location, **settings)

    def local_path(self) -> Path | None:
        """The file or folder, or None if the location can only be a hub id."""
        path = disk.user_path(self.location)
        if path.is_file() and _suffix(path) not in _SUFFIXES:
            raise UserError(f"{path}: the name does not end as a data file's does. Readable are {_READABLE}.")
        if self.location and (path.is_file() or path.is_dir()):
            if self.revision:
                raise UserError(f"{path} is on this machine, and revision= is only for a data set on the hub.")
            return path
        if _suffix(path) in _SUFFIXES or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", self.location):
            raise UserError(
                f"the data file {self.location} does not exist. Check the path, which starts from {Path.cwd()}."
            )
        return None


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _without_fill(value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_fill(item) for key, item in value.items() if item is not None}
    return list(map(_without_fill, value)) if isinstance(value, list) else value


def _arrow_rows(batch: pyarrow.RecordBatch | pyarrow.Table) -> Iterator[Row]:
    """Arrow gives each nested object every key that any has, as null: a tool call would learn all tools' arguments."""
    return ({name: _without_fill(value) for name, value in row.items()} for row in batch.to_pylist())


@dataclass(frozen=True)
class FilePart:
    """One data file."""

    path: Path

    @property
    def name(self) -> str:
        return str(self.path)

    def digest(self) -> str:
        """A digest of the file's content, for the token cache."""
        try:
            return disk.checksum(self.path) + _suffix(self.path)
        except OSError as error:
            raise UserError(f"cannot read {self.path}: {error.strerror}.") from None

    def records(self, encoding: str, known: Collection[str], remark: Callable[[str], None]) -> Iterator[Record]:
        """The file's rows. `known` are column names by which to tell a table's header from a title above it."""
        opener: Any = gzip.open if self.path.suffix.lower() == ".gz" else open
        codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        try:
            if _suffix(self.path) == ".parquet":
                for batch in pyarrow.parquet.ParquetFile(self.path).iter_batches(_ARROW_ROWS):
                    yield from (record(None, row) for row in _arrow_rows(batch))
                return
            with opener(self.path, "rt", encoding=codec) as file:
                yield from json_files.read(file) if _suffix(self.path) in _JSON else tables.read(file, known, remark)
        except UnicodeError as error:
            raise UserError(
                f"{self.path} is not {encoding} text ({getattr(error, 'reason', error)}). "
                "Save it as UTF-8, or name its encoding: "
                "--encoding cp1252 for Excel's CSV, --encoding utf-16 for its Unicode text."
            ) from None
        except BrokenFile as error:
            raise UserError(f"{self.path}, {error}.") from None
        except (OSError, EOFError, zlib.error, pyarrow.ArrowException) as error:
            raise UserError(f"cannot read {self.path}: {first_line(error)}") from None


@dataclass(frozen=True)
class SplitPart:
    """One split of a data set that the `datasets` library has loaded."""

    name: str
    dataset: "Dataset"

    def digest(self) -> str:
        """A digest of the split's content, for the token cache."""
        digest = xxhash.xxh3_128(str(self.dataset.features).encode())
        for batch in self.dataset.with_format("arrow").iter(1024):
            for piece in batch.to_batches():
                digest.update(piece.serialize())
        return digest.hexdigest()

    def records(self, encoding: str, known: Collection[str], remark: Callable[[str], None]) -> Iterator[Record]:
        """The split's rows. The arguments matter only to files."""
        for batch in self.dataset.with_format("arrow").iter(_ARROW_ROWS):
            yield from (record(None, row) for row in _arrow_rows(batch))


@dataclass(frozen=True)
class HubPart:
    """One split on the hub. Its commit identifies it, so nothing is downloaded if the token cache has it."""

    name: str
    snapshot: hub.Snapshot
    split: str
    is_limited: bool

    def digest(self) -> str:
        """What identifies the split's content, for the token cache."""
        return f"{self.snapshot} {self.split}"

    def records(self, encoding: str, known: Collection[str], remark: Callable[[str], None]) -> Iterator[Record]:
        """The split's rows, downloaded as they are needed."""
        for table in self.snapshot.tables(self.split, gradually=self.is_limited):
            yield from SplitPart(self.name, table).records(encoding, known, remark)


Part = FilePart | SplitPart | HubPart


def _folder_splits(folder: Path) -> dict[str, list[Part]]:
    splits: dict[str, list[Part]] = {}
    for path in sorted(folder.rglob("*")):
        inside = path.relative_to(folder)
        hidden = any(part.startswith((".", "~$", "__")) for part in inside.parts)
        hidden |= path.name.startswith("dataset_info")
        if path.is_file() and _suffix(path) in _SUFFIXES and not hidden and not ownership.is_output(path, folder):
            # By the first or last word of a name, as in test/a.json, test-001.parquet or chats_test.csv.
            names = (re.findall("[a-z]+", part.partition(".")[0].lower()) for part in inside.parts)
            words = [word for name in names for word in name[:1] + name[-1:]]
            split = next((name for name in ("train", *_HELD_OUT["test"]) if name in words), "train")
            splits.setdefault(split, []).append(FilePart(path))
    if not splits:
        raise UserError(f"the folder {folder} holds no data file. Readable are {_READABLE}.")
    return splits


def _library_splits(source: Source, saved: Path | None) -> dict[str, list[Part]]:
    import datasets  # It is slow to import, and most runs read a file.

    try:
        loaded = datasets.load_from_disk(str(saved)) if saved else datasets.load_dataset(source.location, source.config)
    except Exception as error:
        what = "cannot be read" if saved else "is not a file or folder here, and cannot be loaded from the hub"
        hint = " Choose a config with SOURCE::config=NAME." if "config" in str(error).lower() else ""
        raise UserError(f"the data set {source.location} {what}: {first_line(error)}{hint}") from None
    splits = loaded if isinstance(loaded, dict) else {"train": loaded}
    return {name: [SplitPart(f"{source.location} ({name})", dataset)] for name, dataset in splits.items()}


def _splits(source: Source) -> dict[str, list[Part]]:
    path = source.local_path()
    if path is None and (snapshot := hub.look_up(source.location, source.config, source.revision)):
        return {
            split: [HubPart(f"{source.location} ({split})", snapshot, split, source.limit is not None)]
            for split in snapshot.file_counts
        }
    if path is None or any((path / name).exists() for name in ("state.json", "dataset_dict.json")):
        return _library_splits(source, path)
    return _folder_splits(path) if path.is_dir() else {source.split or "train": [FilePart(path)]}


def open_source(source: Source, prefer: str = "validation", held_out: bool = False) -> tuple[list[Part], list[Part]]:
    """The parts to use, and the source's own held-out parts, if it has any."""
    splits = _splits(source)
    tests = [name for name in _HELD_OUT[prefer] if name in splits]
    wanted = source.split or (tests[0] if held_out and tests else next(iter(splits)) if len(splits) == 1 else "train")
    if wanted not in splits:
        raise UserError(
            f"{source.location} has no split {wanted}, only {', '.join(splits)}. "
            f"Choose with {source.location}::split=NAME."
        )
    # For example, train_sft goes with test_sft.
    siblings = [wanted.replace("train", name) for name in _HELD_OUT[prefer]] if "train" in wanted else []
    own_split = next((name for name in siblings if name in splits), None)
    if len(splits) > 1 and not source.split:
        roles = {own_split: "held out", wanted: "used"}
        told = (
            f"{', '.join(part.name for part in parts)} {roles.get(name, 'not used')}" for name, parts in splits.items()
        )
        console.notice(
            f"{source.location} has several splits: {'; '.join(told)} (see SOURCE::split=NAME and --eval_split)"
        )
    return splits[wanted], splits.get(own_split or "", [])
