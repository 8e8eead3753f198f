"""Read a stream's rows, a shuffle buffer at a time. What comes next depends only on the position, which is small."""

import heapq
import itertools
import json
from collections import deque
from collections.abc import Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import xxhash

from zerotune import console
from zerotune.data.pipeline import Pipeline
from zerotune.data.read.memory import digest_of
from zerotune.data.read.parts import FilePart, HubPart, JoinedPart, SourcePart
from zerotune.data.read.records import Record
from zerotune.data.read.shards import in_seeded_order, shards_of, size_of
from zerotune.data.read.sources import DataSource, open_source
from zerotune.data.rows import Excerpt, RowRules, head_of
from zerotune.data.stream_sample import BYTES_PER_ROW, OPEN_SHARDS, fewer_with_images
from zerotune.errors import UserError
from zerotune.formats import StreamedSource, StreamPosition
from zerotune.preprocess.fields import BadRow


class Shard(NamedTuple):
    """A file of a source, or whatever else can only be read from its start."""

    source: int
    part: SourcePart
    rules: RowRules


class ShardRows(NamedTuple):
    """The rows that a buffer has from one shard."""

    name: str
    shard: Shard
    excerpt: Excerpt


@dataclass
class _Cursor:
    """An open shard."""

    head: list[Record]
    records: Iterator[Record]
    row: int
    """The number of the row that comes next."""

    @classmethod
    def at(cls, shard: Shard, row: int) -> "_Cursor":
        reading = shard.rules.reading(lambda remark: console.notice(f"{shard.part.name}: {remark}"))
        records = iter(shard.part.records(reading))
        head = head_of(records)
        if row <= len(head):
            return cls(head, itertools.chain(head[row:], records), row)
        records = iter(shard.part.records(reading._replace(skipped=row)))
        next(itertools.islice(records, row, row), None)  # This discards the rows before `row`.
        return cls(head, records, row)


def _leaves(part: SourcePart) -> Iterator[SourcePart]:
    if isinstance(part, JoinedPart):
        for inner in part.parts:
            yield from _leaves(inner)
    else:
        yield part


def _described(source: DataSource, parts: list[SourcePart], names: list[str]) -> StreamedSource:
    leaves = [leaf for part in parts for leaf in _leaves(part)]
    sizes = [leaf.path.stat().st_size for leaf in leaves if isinstance(leaf, FilePart)]
    commit = next((leaf.snapshot.commit for leaf in leaves if isinstance(leaf, HubPart)), None)
    content = json.dumps([sorted(names), sizes, source.weight, source.limit])
    return {"digest": xxhash.xxh3_64_hexdigest(content.encode()), "commit": commit}


def rows_digest(spans: list[ShardRows]) -> str:
    """A digest of the rows as they were read, which no option and no change to the tokenization affects."""
    values = (entry.value for span in spans for entry in span.excerpt.records)
    return digest_of(None if isinstance(value, BadRow) else value for value in values)


@dataclass
class _Lane:
    """One source while a buffer is filled."""

    waiting: deque[str]
    """The shards that this pass has not finished, without those in `open`."""
    open: deque[str] = field(default_factory=deque)
    taken: int = 0


class RowReader:
    """Takes rows from the sources in proportion to their weights, and from a source's open shards in turn."""

    def __init__(self, pipeline: Pipeline, commits: list[str | None]) -> None:
        """`commits` has the commit to read of each source on the hub, if that is settled."""
        self.pipeline = pipeline
        self.options = pipeline.spec.options
        self.sources = list(map(DataSource.parse, self.options.dataset_name))
        parts_by_source = []
        for source, commit in itertools.zip_longest(self.sources, commits[: len(self.sources)]):
            if commit and source.local_path() is None:
                source = replace(source, revision=commit)
            with console.collecting_notices():  # The sample has given them.
                parts_by_source.append(open_source(source, self.options.eval_split)[0])
        self.by_source = list(map(shards_of, self.sources, parts_by_source))
        self.shards: dict[str, Shard] = {}
        for index, shards in enumerate(self.by_source):
            rules = pipeline.row_rules(self.sources[index])
            self.shards |= {f"{index}:{name}": Shard(index, part, rules) for name, part in shards.items()}
        self.described = list(map(_described, self.sources, parts_by_source, map(list, self.by_source)))
        self.buffers = 0
        self.passes = 0
        self.read: dict[str, int] = {}
        self.finished: set[str] = set()
        self.cursors: dict[str, _Cursor] = {}
        self.is_cancelled = False
        """Another thread sets it when the run has ended."""

    def stop_if_cancelled(self) -> None:
        """Raise `CancelledError` if the rows are no longer wanted."""
        if self.is_cancelled:
            raise CancelledError

    def _lane(self, source: int) -> _Lane:
        names = list(self.by_source[source])
        if not self.options.no_shuffle:
            names = in_seeded_order(names, self.pipeline.spec.seed, self.passes)
        unfinished = [f"{source}:{name}" for name in names if f"{source}:{name}" not in self.finished]
        # The shards that are open stay so, even if files have been added since.
        return _Lane(deque(sorted(unfinished, key=lambda name: name not in self.read)))

    def _take(self, lane: _Lane, spans: dict[str, ShardRows]) -> Record | None:
        """Add the source's next row to the buffer. None if the source has no more in this pass."""
        most_open = 1 if self.options.no_shuffle else OPEN_SHARDS
        while lane.open or lane.waiting:
            if lane.waiting and len(lane.open) < most_open:
                lane.open.append(lane.waiting.popleft())
                continue
            name = lane.open.popleft()
            if name not in self.cursors:
                self.cursors[name] = _Cursor.at(self.shards[name], self.read.get(name, 0))
            cursor = self.cursors[name]
            entry = next(cursor.records, None)
            if entry is None:
                self.finished.add(name)
                self.read.pop(name, None)
                del self.cursors[name]
                continue
            if name not in spans:
                spans[name] = ShardRows(name, self.shards[name], Excerpt(cursor.head, cursor.row, []))
            spans[name].excerpt.records.append(entry)
            cursor.row += 1
            self.read[name] = cursor.row
            lane.open.append(name)
            return entry
        return None

    def _fill(self) -> list[ShardRows]:
        lanes = list(map(self._lane, range(len(self.sources))))
        rows = fewer_with_images(self.options.shuffle_buffer, self.pipeline.spec)
        room = self.options.shuffle_buffer * BYTES_PER_ROW
        spans: dict[str, ShardRows] = {}
        # The source that is furthest behind its share goes next. The first draw is seeded, so that a source whose
        # share of a buffer is less than a row still gets it on average.
        offsets = [self._offset(index) for index in range(len(lanes))]
        due = [(self._due(index, offset), index) for index, offset in enumerate(offsets)]
        heapq.heapify(due)
        while due and rows > 0 and room > 0:
            self.stop_if_cancelled()
            _, index = heapq.heappop(due)
            lane = lanes[index]
            entry = self._take(lane, spans)
            if entry is not None:
                lane.taken += 1
                rows -= 1
                room -= size_of(entry.value)
                heapq.heappush(due, (self._due(index, lane.taken + offsets[index]), index))
        return list(spans.values())

    def _offset(self, source: int) -> float:
        return xxhash.xxh3_64_intdigest(f"{self.pipeline.spec.seed} {self.buffers} {source}".encode()) / 2**64

    def _due(self, source: int, rows: float) -> float:
        if self.options.no_shuffle:
            return source
        return rows / self.sources[source].weight

    def _live_sources(self) -> set[int]:
        return {shard.source for name, shard in self.shards.items() if name not in self.finished}

    def next_buffer(self) -> tuple[list[ShardRows], StreamPosition]:
        """The next rows, and the position that `restore` finds them at. After its last rows the stream begins again."""
        live_before = self._live_sources()
        spans = self._fill()
        live = self._live_sources()
        if live:
            for index in sorted(live_before - live):
                console.notice(f"{self.sources[index].location} has been read to its end, and the other sources go on")
        if not spans:
            self.passes += 1
            self.finished = set()
            if self.passes == 1:
                console.notice("all of the training data has been read, so the stream begins again in another order")
            spans = self._fill()
        if not spans:
            raise UserError("the training data has no rows when it is read a second time. Lower --max_steps.")
        position: StreamPosition = {
            "sources": self.described,
            "buffer": self.buffers,
            "passes": self.passes,
            "spans": [(name, excerpt.start, excerpt.start + len(excerpt.records)) for name, _, excerpt in spans],
            "rows_digest": rows_digest(spans),
            "read": dict(self.read),
            "finished": sorted(self.finished),
            "tallies": {},
            "last": -1,
        }
        self.buffers += 1
        return spans, position

    def restore(self, position: StreamPosition, allows_changes: bool) -> list[ShardRows]:
        """Read the position's buffer again, and go on from its end."""
        self.buffers = position["buffer"] + 1
        self.passes = position["passes"]
        self.read = {name: rows for name, rows in position["read"].items() if name in self.shards}
        self.finished = set(position["finished"]).intersection(self.shards)
        spans = []
        for name, start, stop in position["spans"]:
            if name in self.shards:
                cursor = _Cursor.at(self.shards[name], start)
                records = list(itertools.islice(cursor.records, stop - start))
                spans.append(ShardRows(name, self.shards[name], Excerpt(cursor.head, start, records)))
                if name in self.read:
                    self.cursors[name] = replace(cursor, row=stop)
        self._check_is_unchanged(position, rows_digest(spans) == position["rows_digest"], allows_changes)
        return spans

    def _check_is_unchanged(self, position: StreamPosition, has_same_rows: bool, allows_changes: bool) -> None:
        if has_same_rows and position["sources"] == self.described:
            return
        if has_same_rows:
            change = "the training data's files, weights or limits have changed, though not the rows at this step"
        else:
            change = "the training data has other rows where the run has reached, so some may be repeated or missed"
        if not allows_changes:
            raise UserError(f"{change}. Restore the data or, to resume on it as it is, pass --allow_changed_data.")
        console.notice(change)
