"""A source as a stream reads it: in shards, of which any can be opened without reading the others."""

import functools
import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import xxhash

from zerotune.data.read.parts import HubPart, JoinedPart, ReadOptions, SourcePart, streamed_records
from zerotune.data.read.records import Record
from zerotune.data.read.sources import DataSource
from zerotune.errors import UserError, first_line

if TYPE_CHECKING:
    from datasets import IterableDataset


@dataclass(frozen=True)
class HubShard:
    """One file of a split on the hub, which `datasets` reads over HTTP."""

    name: str
    split: HubPart
    dataset: "IterableDataset"
    """The whole split."""
    index: int

    def digest(self) -> str:
        """The commit, the split's name and the file's number."""
        return f"{self.split.digest()} {self.index}"

    def records(self, reading: ReadOptions) -> Iterator[Record]:
        """The file's rows."""
        try:
            yield from streamed_records(self.dataset.shard(self.dataset.num_shards, self.index), reading.skipped)
        except Exception as error:  # `datasets` has retried already, and passes on the errors of many libraries.
            raise UserError(f"cannot read {self.name} from the hub: {first_line(error)}") from None


def size_of(value: object) -> int:
    """About how many bytes a row holds, embedded images included."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict):
        return sum(map(size_of, value.values()))
    if isinstance(value, list):
        return sum(map(size_of, value))
    return 4


class _Head(NamedTuple):
    records: list[Record]
    size: int
    remarks: list[str]
    """The reader's."""


@dataclass(frozen=True)
class HeadPart:
    """The first rows of a part. Nothing that is done with it reads the rest."""

    whole: SourcePart
    reading: ReadOptions
    most_rows: int
    most_bytes: int

    @property
    def name(self) -> str:
        return self.whole.name

    @functools.cached_property
    def _read(self) -> _Head:
        records = []
        remarks: list[str] = []
        size = 0
        for entry in self.whole.records(self.reading._replace(remark=remarks.append)):
            records.append(entry)
            size += size_of(entry.value)
            if len(records) == self.most_rows or size >= self.most_bytes:
                break
        return _Head(records, size, remarks)

    @property
    def fullness(self) -> float:
        """The fraction of its limits that the rows reach. A file on the hub counts as full, unread."""
        if isinstance(self.whole, HubShard):
            return 1
        return min(1, max(len(self._read.records) / self.most_rows, self._read.size / self.most_bytes))

    def digest(self) -> str:
        """A digest of the rows. On the hub their commit identifies them, so that only one rank needs to read them."""
        if isinstance(self.whole, HubShard):
            return f"{self.whole.digest()} {self.most_rows} {self.most_bytes}"
        # Unlike JSON, a pickle has a number's spelling and the names of a ClassLabel.
        return xxhash.xxh3_128_hexdigest(pickle.dumps(self._read))

    def records(self, reading: ReadOptions) -> Iterator[Record]:
        """The rows."""
        for remark in self._read.remarks:
            reading.remark(remark)
        return iter(self._read.records)


def _pieces(part: SourcePart) -> list[SourcePart]:
    if isinstance(part, HubPart):
        dataset = part.snapshot.streamed(part.split)
        if dataset.num_shards == 1:
            return [HubShard(part.name, part, dataset, 0)]
        return [HubShard(f"{part.name} file {index}", part, dataset, index) for index in range(dataset.num_shards)]
    if isinstance(part, JoinedPart):  # A slice counts rows from the start, so it stays one shard.
        return [replace(part, parts=tuple(piece for inner in part.parts for piece in _pieces(inner)))]
    return [part]


def in_seeded_order(names: Iterable[str], seed: int, passes: int = 0) -> list[str]:
    """The order of a source's shards after so many passes. Adding a file does not change that of the others."""
    return sorted(names, key=lambda name: xxhash.xxh3_64_intdigest(f"{seed} {passes} {name!r}".encode()))


def shards_of(source: DataSource, parts: Sequence[SourcePart]) -> dict[str, SourcePart]:
    """The shards of these parts in file order, by names that do not depend on where the source lies."""
    pieces = [piece for part in parts for piece in _pieces(part)]
    if source.limit is not None and pieces:
        name = pieces[0].name if len(pieces) == 1 else source.location
        pieces = [JoinedPart(name, tuple(pieces), ("", str(source.limit)))]
    location = str(source.local_path() or source.location)
    shards: dict[str, SourcePart] = {}
    for piece in pieces:
        name = piece.name.removeprefix(location)
        while name in shards:  # A sum such as split=train+train has a part twice.
            name += "+"
        shards[name] = piece
    return shards
