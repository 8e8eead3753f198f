"""The parts that a source is read in. Each is tokenized and cached as a whole."""

import codecs
import gzip
import itertools
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TextIO

import pyarrow
import pyarrow.parquet
import xxhash
from backports import zstd

from zerotune import disk
from zerotune.data.read import hub, json_files, tables, workbooks
from zerotune.data.read.class_columns import with_class_names
from zerotune.data.read.records import MAX_ROW_CHARACTERS, SKIPPED, BrokenFile, Record, record
from zerotune.errors import UserError, first_line
from zerotune.preprocess.detect import tidy
from zerotune.preprocess.fields import BadRow, Row

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

JSON = (".json", ".jsonl", ".ndjson")
TABLES = (".csv", ".tsv")
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".zst": zstd.open}
_ARROW_ROWS = 32  # A batch is small, because each row may be as large as the limit on a row.
_ARROW_BYTES = 1 << 22
_DIGEST_ROWS = 1024
_ARROW_FILE_MAGIC = b"ARROW1"
_BLOCK = 1 << 20
_SNIFFED_CHARACTERS = 1000


class ReadOptions(NamedTuple):
    """How to read a file."""

    encoding: str
    checks_encoding: bool
    """Whether to refuse a file that is plainly in UTF-8, if the encoding is another."""
    known: Collection[str]
    """Column names by which to tell a table's header from a title above it."""
    remark: Callable[[str], None]
    whole_json_bytes: int | None = json_files.MAX_WHOLE_FILE_BYTES
    reads_only_cells: bool = False
    skipped: int = 0
    """How many rows the caller discards. A reader that saves time by it gives `SKIPPED` for some of them."""


class SourcePart(Protocol):
    """A file, a sheet, a split or a slice of these."""

    @property
    def name(self) -> str:
        """What messages call it."""

    def digest(self) -> str:
        """What identifies its content, for the token cache."""

    def records(self, reading: ReadOptions) -> Iterator[Record]:
        """Its rows."""


def suffix(path: Path) -> str:
    """The suffix that says what a file holds, which comes before that of any compression."""
    if path.suffix.lower() in _OPENERS:
        path = Path(path.stem)
    return path.suffix.lower()


def without_fill(value: object) -> object:
    """The value without the null entries of its objects, at any depth."""
    if isinstance(value, dict):
        return {key: without_fill(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(without_fill, value))
    return value


def _with_json_parsed(value: Any, kind: pyarrow.DataType) -> object:
    """`datasets` stores values of mixed types as JSON text, under Arrow's extension type for that."""
    if value is None or isinstance(kind, pyarrow.JsonType):
        return value and json.loads(value)
    if pyarrow.types.is_struct(kind):
        return {key: _with_json_parsed(item, kind.field(key).type) for key, item in value.items()}
    # Each of Arrow's several list types has a `value_type`.
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_with_json_parsed(item, kind.value_type) for item in value]
    return value


def _rows_per_batch(rows: int, size: int) -> int:
    """How many to handle at once of so many rows, which have `size` bytes in all."""
    return max(1, min(_ARROW_ROWS, _ARROW_BYTES * rows // max(1, size)))


def _as_python(batch: pyarrow.RecordBatch | pyarrow.Table) -> Iterator[Row]:
    """Python's objects take several times the memory of Arrow's, so large rows are converted one by one."""
    count = _rows_per_batch(batch.num_rows, batch.nbytes)
    for start in range(0, batch.num_rows, count):
        yield from batch.slice(start, count).to_pylist()


def _parquet_batches(path: Path) -> Iterator[pyarrow.RecordBatch]:
    # Without a buffer, each column of a row group is read into memory whole.
    file = pyarrow.parquet.ParquetFile(path, buffer_size=_BLOCK, pre_buffer=False)
    size = sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups))
    return file.iter_batches(_rows_per_batch(file.metadata.num_rows, size))


def _arrow_records(batch: pyarrow.RecordBatch | pyarrow.Table) -> Iterator[Record]:
    """Arrow gives each nested object every key that any has, as null: a tool call would learn all tools' arguments."""
    json_columns = {field.name: field.type for field in batch.schema if "arrow.json" in str(field.type)}
    for stored in _as_python(batch):
        row = {name: without_fill(value) for name, value in stored.items()}
        try:
            for name, kind in json_columns.items():
                row[name] = _with_json_parsed(row[name], kind)
            yield record(None, with_class_names(row, batch.schema))
        except (ValueError, RecursionError):
            yield Record(None, BadRow("a column of Arrow's JSON type holds text that is not valid JSON"))


def _records_of_batches(batches: Iterable[pyarrow.RecordBatch | pyarrow.Table], skipped: int) -> Iterator[Record]:
    """The rows of Arrow's batches. For `skipped`, see `ReadOptions`."""
    for batch in batches:
        skipped -= batch.num_rows
        if skipped >= 0:
            yield from itertools.repeat(SKIPPED, batch.num_rows)
        else:
            yield from _arrow_records(batch)


def _opened(path: Path, encoding: str) -> TextIO:
    if codecs.lookup(encoding).name == "utf-8":
        encoding = "utf-8-sig"  # This also drops the byte order mark that Excel writes.
    opener = _OPENERS.get(path.suffix.lower(), open)
    return opener(path, "rt", encoding=encoding)


def _is_utf8_beyond_ascii(path: Path) -> bool:
    is_ascii = True
    try:
        with _opened(path, "utf-8") as file:
            # The file is read to its end, because invalid UTF-8 may come after the first character beyond ASCII.
            for block in iter(lambda: file.read(_BLOCK), ""):
                is_ascii &= block.isascii()
    except UnicodeError:
        return False
    return not is_ascii


def _check_encoding(path: Path, reading: ReadOptions) -> None:
    """Text in another encoding is almost never valid UTF-8 too, unless it is all ASCII."""
    encoding = reading.encoding
    if codecs.lookup(encoding).name.startswith("utf-8") or not _is_utf8_beyond_ascii(path):
        return
    if reading.checks_encoding:
        raise UserError(
            f"{path} is UTF-8 text, which --encoding {encoding} would garble. "
            f"Give the encoding only to the sources that need it, as in FILE::encoding={encoding}."
        )
    reading.remark(f"the file is valid UTF-8, so reading it as {encoding} has probably garbled its non-ASCII text")


def _document(file: TextIO, known: Collection[str]) -> Record:
    text = file.read(MAX_ROW_CHARACTERS + 1)
    if len(text) > MAX_ROW_CHARACTERS:
        raise BrokenFile(f"one document, is over the limit of {MAX_ROW_CHARACTERS:,} characters. Split it into files")
    # A table or a JSON file that was saved as .txt gives itself away by column names that we know.
    start = text[:_SNIFFED_CHARACTERS]
    top_line = start.partition("\n")[0]
    header = {tidy(cell.strip('" ')) for cell in re.split(f"[{tables.DELIMITERS}]", top_line)}
    json_keys = []
    if re.match(r'[\s\[]*\{\s*"', start):
        json_keys = re.findall(r'"(\w+)"\s*:', start)
    if len(header & set(known)) > 1 or set(json_keys) & set(known):
        ending = ".jsonl" if json_keys else ".csv"
        raise BrokenFile(f"which would be learned as one document, seems to hold rows. Rename it to end in {ending}")
    return Record(None, {"text": text})


@dataclass(frozen=True)
class FilePart:
    """One data file, or one sheet of a workbook."""

    path: Path
    sheet: str | None = None
    names_sheet: bool = False

    @property
    def name(self) -> str:
        if self.names_sheet:
            return f"{self.path} ({self.sheet})"
        return str(self.path)

    def digest(self) -> str:
        """A digest of the file's content."""
        try:
            return disk.checksum(self.path) + suffix(self.path) + (self.sheet or "")
        except OSError as error:
            raise UserError(f"cannot read {self.path}: {error.strerror}.") from None

    def _batches(self) -> Iterator[pyarrow.RecordBatch]:
        if suffix(self.path) == ".parquet":
            return _parquet_batches(self.path)
        mapped = pyarrow.memory_map(str(self.path))
        # `datasets` writes Arrow's stream format, and pandas its file format.
        if mapped.read_at(len(_ARROW_FILE_MAGIC), 0) == _ARROW_FILE_MAGIC:
            reader = pyarrow.ipc.open_file(mapped)
        else:
            reader = pyarrow.ipc.open_stream(mapped)
        return iter(reader.read_all().to_reader(_ARROW_ROWS))

    def _read(self, reading: ReadOptions) -> Iterator[Record]:
        kind = suffix(self.path)
        if self.sheet:
            yield from workbooks.read(self.path, self.sheet, reading.known, reading.remark, reading.reads_only_cells)
        elif kind in (".parquet", ".arrow"):
            yield from _records_of_batches(self._batches(), reading.skipped)
        else:
            _check_encoding(self.path, reading)
            with _opened(self.path, reading.encoding) as file:
                if kind == ".txt":
                    yield _document(file, reading.known)
                elif kind in JSON:
                    yield from json_files.read(file, reading.whole_json_bytes, reading.skipped)
                else:
                    yield from tables.read(file, reading.known, reading.remark)

    def records(self, reading: ReadOptions) -> Iterator[Record]:
        """The file's rows."""
        try:
            yield from self._read(reading)
        except UnicodeError as error:
            raise UserError(
                f"{self.path} is not {reading.encoding} text ({getattr(error, 'reason', error)}). "
                f"Save it as UTF-8, or name its encoding: {self.path}::encoding=cp1252 for Excel's CSV, and "
                "::encoding=utf-16 for its Unicode text (--encoding cp1252 would apply to every source)."
            ) from None
        except BrokenFile as error:
            raise UserError(f"{self.path}, {error}.") from None
        except (OSError, EOFError, zlib.error, zstd.ZstdError, pyarrow.ArrowException) as error:
            raise UserError(f"cannot read {self.path}: {first_line(error)}") from None


def _row_index(bound: str, row_count: int) -> int | None:
    if not bound:
        return None
    if bound.endswith("%"):
        return round(int(bound.removesuffix("%")) * row_count / 100)
    return int(bound)


@dataclass(frozen=True)
class JoinedPart:
    """Several parts as one, such as a folder's text files, or a slice of them as `datasets` spells it."""

    name: str
    parts: tuple[SourcePart, ...]
    bounds: tuple[str, str] = ("", "")
    """Each is a number of rows or a percentage, counted from the end if it is negative."""

    def digest(self) -> str:
        """A digest of all the parts and the bounds."""
        digests = [part.digest() for part in self.parts]
        return xxhash.xxh3_128_hexdigest(json.dumps([self.bounds, *digests]).encode())

    def _all(self, reading: ReadOptions) -> Iterator[Record]:
        reading = reading._replace(skipped=0)  # Each part would count them from its own first row.
        return itertools.chain.from_iterable(part.records(reading) for part in self.parts)

    def records(self, reading: ReadOptions) -> Iterator[Record]:
        """The rows within the bounds. A percentage or a negative bound takes a pass to count the rows."""
        start, stop = self.bounds
        if not re.search("[%-]", start + stop):
            return itertools.islice(self._all(reading), int(start or 0), int(stop) if stop else None)
        # The counting pass makes no remarks, because the second pass would repeat them.
        silent = reading._replace(remark=lambda text: None)
        count = sum(1 for _ in self._all(silent))
        rows = slice(_row_index(start, count), _row_index(stop, count))
        # `islice` takes no negative bounds, so `indices` resolves them first.
        return itertools.islice(self._all(reading), *rows.indices(count))


@dataclass(frozen=True)
class SplitPart:
    """One split of a data set that the `datasets` library has loaded."""

    name: str
    dataset: "Dataset"

    def digest(self) -> str:
        """A digest of the split's content."""
        digest = xxhash.xxh3_128(str(self.dataset.features).encode())
        for batch in self.dataset.with_format("arrow").iter(_DIGEST_ROWS):
            for piece in batch.to_batches():
                digest.update(piece.serialize())
        return digest.hexdigest()

    def records(self, reading: ReadOptions) -> Iterator[Record]:
        """The split's rows."""
        return _records_of_batches(self.dataset.with_format("arrow").iter(_ARROW_ROWS), reading.skipped)


def streamed_records(dataset: "IterableDataset", skipped: int) -> Iterator[Record]:
    """The rows of a data set that `datasets` streams as Arrow tables."""
    tables = dataset.with_format("arrow").iter(_ARROW_ROWS)
    if dataset.features:  # The names of a ClassLabel are in the schema's metadata, which these tables may lack.
        metadata = dataset.features.arrow_schema.metadata
        tables = (table.replace_schema_metadata(metadata) for table in tables)
    return _records_of_batches(tables, skipped)


@dataclass(frozen=True)
class HubPart:
    """One split on the hub. Its commit identifies it, so nothing is downloaded if the token cache has it."""

    name: str
    snapshot: hub.HubRevision
    split: str
    is_limited: bool

    def digest(self) -> str:
        """The commit and the split's name."""
        return f"{self.snapshot} {self.split}"

    def records(self, reading: ReadOptions) -> Iterator[Record]:
        """The split's rows, downloaded as they are needed."""
        for table in self.snapshot.tables(self.split, gradually=self.is_limited):
            yield from SplitPart(self.name, table).records(reading._replace(skipped=0))
