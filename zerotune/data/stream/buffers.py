"""Turn the rows of a shuffle buffer into training examples, in their shuffled order."""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from zerotune import console
from zerotune.data import store
from zerotune.data.corpus import Corpus
from zerotune.data.counts import Counts
from zerotune.data.order import Keys
from zerotune.data.pool import NO_KEYS, ExamplePool, TokenizedPart
from zerotune.data.selection import has_chats
from zerotune.data.stream.reader import RowReader, ShardRows, rows_digest
from zerotune.errors import UserError
from zerotune.formats import StreamPosition
from zerotune.options.resolved import UsedTokens

SortKeys = NDArray[np.uint64]
Check = Callable[[TokenizedPart], None]
"""It raises a UserError for examples that the run, which was set up for the sample, cannot train on."""

_EXAMPLE_BITS = 32


@dataclass(frozen=True)
class ShuffleBuffer:
    """The examples of one shuffle buffer."""

    pool: ExamplePool
    keys: Keys
    """The examples to train on, in their order."""
    sort_keys: SortKeys
    """The number by which each of those examples was sorted. A resume takes the examples with higher ones."""
    position: StreamPosition
    notices: list[str]
    used_tokens: UsedTokens = UsedTokens()

    def position_after(self, count: int) -> StreamPosition:
        """The stream's position once so many of its examples, and at least one, have been trained on."""
        position = self.position.copy()
        position["last"] = int(self.sort_keys[count - 1])
        return position


def _scrambled(values: SortKeys, *seed: object) -> SortKeys:
    """A seeded hash that gives distinct values distinct results. The constants are those of SplitMix64."""
    mixed = values + np.uint64(xxhash.xxh3_64_intdigest(repr(seed).encode()))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))


def _slots(rows: Keys, first_slot: int) -> SortKeys:
    """A number for each example from its row and its place in that row, which dropping other rows does not change."""
    place_in_row = np.arange(len(rows)) - np.searchsorted(rows, rows)
    return ((rows + first_slot) << _EXAMPLE_BITS | place_in_row).astype(np.uint64)


def _image_keys(pool: ExamplePool, key: int) -> set[int]:
    return {image.key for image in pool[key].images}


class HeldOut:
    """Recognizes the examples that belong with the eval set, by the rules that have split the sample."""

    def __init__(self, sample: Corpus) -> None:
        pool = sample.pool
        rows = pool.row_ids()
        held_out = np.flatnonzero(np.isin(rows, rows[sample.training.eval]))
        prompts = pool.column("prompt_digest")
        self.digests = sample.digests(held_out)
        # What the sample also trains on, such as a prompt that all rows have, was no reason to hold a row out.
        self.prompts = np.setdiff1d(prompts[held_out[pool.has_prompt()[held_out]]], prompts[sample.train])
        if sample.spec.needs.agent.environment:  # The task may be in any column.
            self.prompts = NO_KEYS
        self.images: set[int] = set()
        if sample.has_images:
            for key in held_out.tolist():
                self.images |= _image_keys(pool, key)
            for key in sample.train:
                self.images -= _image_keys(pool, key)

    def among(self, pool: ExamplePool) -> np.ndarray:
        """A mask over the pool's examples."""
        mask = np.isin(pool.column("digest"), self.digests)
        mask |= np.isin(pool.column("prompt_digest"), self.prompts) & pool.has_prompt()
        if self.images:
            for key in np.flatnonzero(pool.column("image_count")).tolist():
                mask[key] |= not self.images.isdisjoint(_image_keys(pool, key))
        return mask


def _tallies(counts: Counts) -> Counter[str]:
    tallies = Counter({what: rows.count for what, rows in (counts.dropped | counts.remarks).items()})
    return tallies + Counter(rows=counts.rows, bad=counts.bad)


class BufferMaker:
    """Makes a stream's buffers one after another. One thread at a time may use it."""

    def __init__(self, sample: Corpus, checks: Sequence[Check], commits: list[str | None]) -> None:
        # A tokenizer is not safe for two threads, and the training thread uses the sample's.
        self.pipeline = type(sample.pipeline)(sample.spec, copy.deepcopy(sample.pipeline.tokenizer))
        self.pipeline.has_other_chats = has_chats(sample.training.sources)
        self.sample = sample
        self.checks = checks
        self.held_out = HeldOut(sample)
        self.reader = RowReader(self.pipeline, commits)
        self.tallies: Counter[str] = Counter()
        self.told: set[str] = set()
        """The kinds of notice that have been given, to begin with by the sample."""
        for part in sample.training.parts:
            self.told |= {*part.counts.dropped, *part.counts.remarks, *part.counts.unused_columns}

    def _check_is_like_the_sample(self, span: ShardRows, counts: Counts) -> None:
        """The sample has decided the objective, the stop tokens and the export's chat template."""
        known = [part.counts for part in self.sample.training.sources[span.shard.source].used]
        if counts.kind and counts.kind not in {part.counts.kind for part in self.sample.training.parts}:
            found = f"rows of another kind ({counts.kind}, in the {counts.format} format)"
        elif counts.chat and not any(other.chat for other in known):
            found = "conversations"
        elif counts.has_headings and not any(other.has_headings for other in known):
            found = "instruction rows"
        else:
            return
        raise UserError(
            f"{span.shard.part.name} has {found} in or after row {span.excerpt.start:,}, and the first rows of "
            "the stream had none. Remove them or, in a new run, make them a source of their own."
        )

    def _give_new_notices(self, name: str, counts: Counts) -> None:
        """Each kind of notice is given once, and bad rows always. The run ends with the totals."""
        news = replace(
            counts,
            file_remarks=[],
            unused_columns=[column for column in counts.unused_columns if column not in self.told],
            dropped={what: rows for what, rows in counts.dropped.items() if what not in self.told},
            remarks={what: rows for what, rows in counts.remarks.items() if what not in self.told},
        )
        self.told |= {*news.dropped, *news.remarks, *news.unused_columns}
        for notice in news.notices(self.pipeline.spec.context_length):
            console.notice(f"{name}: {notice}")

    def _tokenized(self, span: ShardRows) -> TokenizedPart:
        pipeline = self.pipeline
        rows = pipeline.rows_class(span.shard.part, span.shard.rules, excerpt=span.excerpt)
        batches = []
        for batch in pipeline.builder_class(rows, pipeline.encoder, pipeline.tokenization).batches():
            self.reader.stop_if_cancelled()
            batches.append(batch)
        name = span.shard.part.name
        part = TokenizedPart(store.Store(pa.Table.from_batches(batches, store.SCHEMA), name), rows.counts, "")
        self._check_is_like_the_sample(span, rows.counts)
        self._give_new_notices(name, rows.counts)
        for check in self.checks:
            check(part)
        return part

    def _is_in_its_share(self, pool: ExamplePool) -> np.ndarray:
        """A mask over the examples for --desirable_share and --undesirable_share, which is the same in each pass."""
        spec = self.pipeline.spec
        labels = pool.column("label")
        shares = np.select(
            [labels == 0, labels == 1], [spec.options.undesirable_share, spec.options.desirable_share], 1
        )
        draws = _scrambled(pool.column("digest").view(np.uint64), spec.seed, "share") >> np.uint64(32)
        return np.asarray(draws < shares * 2**32)

    def _buffer(self, spans: list[ShardRows], position: StreamPosition, notices: list[str]) -> ShuffleBuffer:
        """The spans' examples that follow the position."""
        first_slots = {}
        slot = 0
        for name, start, stop in position["spans"]:
            first_slots[name] = slot - start
            slot += stop - start
        filled = [span for span in spans if span.excerpt.records]
        pool = ExamplePool(map(self._tokenized, filled))
        if not len(pool):
            return ShuffleBuffer(pool, NO_KEYS, np.empty(0, np.uint64), position, notices)

        slots = []
        for span, part in zip(filled, pool.parts, strict=True):
            slots.append(_slots(part.store.column("row"), first_slots[span.name]))
        sort_keys = np.concatenate(slots)
        if not self.pipeline.spec.options.no_shuffle:
            sort_keys = _scrambled(sort_keys, self.pipeline.spec.seed, position["buffer"])
        is_used = ~self.held_out.among(pool) & self._is_in_its_share(pool)
        if position["last"] >= 0:
            is_used &= sort_keys > np.uint64(position["last"])
        keys = np.flatnonzero(is_used)
        keys = keys[np.argsort(sort_keys[keys])]
        used_tokens = pool.used_tokens(self.pipeline.tokenizer.added_tokens_decoder)
        return ShuffleBuffer(pool, keys, sort_keys[keys], position, notices, used_tokens)

    def restored(self, position: StreamPosition, allows_changes: bool) -> ShuffleBuffer:
        """What is left of the position's buffer. The following buffers are then those of an unbroken run."""
        self.tallies = Counter(position["tallies"])
        self.told.update(self.tallies)
        with console.collecting_notices() as notices:
            spans = self.reader.restore(position, allows_changes)
            now = position.copy()
            now["sources"] = self.reader.described
            now["rows_digest"] = rows_digest(spans)
            return self._buffer(spans, now, notices)

    def next(self) -> ShuffleBuffer:
        """The next buffer that has an example to train on."""
        first_pass = self.reader.passes
        with console.collecting_notices() as notices:
            while self.reader.passes <= first_pass + 1:
                buffer = self._buffer(*self.reader.next_buffer(), notices)
                for part in buffer.pool.parts:
                    self.tallies += _tallies(part.counts)
                buffer.position["tallies"] = dict(self.tallies)
                if len(buffer.keys):
                    return buffer
        raise UserError("there is nothing to train on, because a whole pass over the stream has left no example.")
