"""Hand a stream's examples to the steps. The first rank reads and tokenizes ahead, and all ranks get its buffers."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from threading import Thread
from typing import NamedTuple, cast

from zerotune import console, disk
from zerotune.data.corpus import Corpus
from zerotune.data.counts import DROPS, remark_in_words
from zerotune.data.encode import TOKEN_SPANS_THE_SEAM
from zerotune.data.example import Example
from zerotune.data.order import DataOrder, Keys, Step
from zerotune.data.stream.buffers import BufferMaker, Check, ShuffleBuffer
from zerotune.errors import UserError
from zerotune.formats import StreamPosition
from zerotune.options.resolved import UsedTokens
from zerotune.options.sections import General

OnFirst = Callable[[Callable[[], ShuffleBuffer]], ShuffleBuffer]
"""A collective that runs a function on the first rank, and gives all ranks its result."""

_CLOSING_SECONDS = 10


class _Held(NamedTuple):
    """A buffer, with the index in the stream of its first example."""

    start: int
    buffer: ShuffleBuffer

    @property
    def stop(self) -> int:
        return self.start + len(self.buffer.keys)


class StreamOrder(DataOrder):
    """The steps of a streaming run, which counts as one epoch. A key is an example's index in the stream."""

    def __init__(self, planned: DataOrder) -> None:
        """`planned` is the order that has the run's length and batch size."""
        self.cycle_steps = planned.batches_per_cycle * planned.iterations
        self.cycle_examples = planned.batches_per_cycle * planned.batch_size
        cycles = math.ceil(planned.total / self.cycle_steps)
        # A range can be sliced as an array can, and takes no memory.
        keys = cast(Keys, range(cycles * self.cycle_examples))
        options = General(batch_size=planned.batch_size, max_steps=planned.total)
        super().__init__(keys, options, shuffles=False, sampling=planned.sampling)

    def done_with(self, steps: int) -> int:
        """How many examples no step after these needs."""
        return steps // self.cycle_steps * self.cycle_examples


class Stream:
    """All ranks call `open` and iterate over `steps` on the main thread. Any thread may read examples or a position."""

    def __init__(self, sample: Corpus, planned: DataOrder, on_first: OnFirst, cycles_ahead: int = 0) -> None:
        """`cycles_ahead` is for how many later cycles a step may ask for examples."""
        self.sample = sample
        self.order = StreamOrder(planned)
        self.on_first = on_first
        self.cycles_ahead = cycles_ahead
        self._held: tuple[_Held, ...] = ()
        """It is replaced and never changed, so other threads can read it without a lock."""
        self._first = 0
        """The index of the first example of this start."""
        self._resumed_at: StreamPosition | None = None
        self._maker: BufferMaker | None = None
        self._next: Future[ShuffleBuffer] | None = None
        self._thread: Thread | None = None

    def _prefetch(self, maker: BufferMaker) -> None:
        """A daemon thread does not keep a run that ends from exiting while it waits for the network."""
        future: Future[ShuffleBuffer] = Future()

        def make() -> None:
            try:
                future.set_result(maker.next())
            except BaseException as error:
                future.set_exception(error)

        self._next = future
        self._thread = Thread(target=make, name="stream", daemon=True)
        self._thread.start()

    def _take_next(self) -> ShuffleBuffer:
        assert self._next is not None
        try:
            buffer = self._next.result()
        except UserError as error:
            raise UserError(
                f"{error}\nNo step is lost. If you edit or remove data before you resume, add --allow_changed_data."
            ) from None
        self._next = None
        return buffer

    def _hold(self, get: Callable[[], ShuffleBuffer]) -> None:
        buffer = self.on_first(get)
        for notice in buffer.notices:
            console.notice(notice)
        held = _Held(self._held[-1].stop if self._held else self._first, buffer)
        self._held = (*self._held, held)
        # The rows after the run's last step are not read, so a fault in them does not matter.
        if self._maker and held.stop < len(self.order.keys):
            self._prefetch(self._maker)

    def open(self, checks: Sequence[Check], done: int, stored: bytes | None, allows_changes: bool) -> None:
        """Read the examples of the step after step `done`, from the start or from a checkpoint's `stored` position."""
        position: StreamPosition | None = json.loads(stored) if stored else None
        self._first = self.order.done_with(done)
        self._resumed_at = position
        commits = []
        if position and not allows_changes:  # Someone else may have moved a branch on the hub.
            commits = [source["commit"] for source in position["sources"]]

        def first_buffer() -> ShuffleBuffer:
            self._maker = BufferMaker(self.sample, checks, commits)
            if position:
                return self._maker.restored(position, allows_changes)
            return self._maker.next()

        self._hold(first_buffer)
        self._hold_for(done + 1)

    def _hold_for(self, step: int) -> None:
        order = self.order
        needed_until = order.done_with(step - 1) + (1 + self.cycles_ahead) * order.cycle_examples
        while self._held[-1].stop < min(needed_until, len(order.keys)):
            self._hold(self._take_next)

    def steps(self, after: int) -> Iterator[Step]:
        """The steps that follow step `after`. Each is yielded once its examples are there."""
        order = self.order
        for step in order.steps(after):
            # Steps are loaded one ahead, and the one before the running step may yet be saved.
            needed_from = order.done_with(max(0, step.number - 3))
            self._held = tuple(held for held in self._held if held.stop >= needed_from or held is self._held[-1])
            self._hold_for(step.number)
            yield step

    def used_tokens(self, step: int) -> UsedTokens:
        """The added tokens of the buffers that this step draws from, and of any earlier ones that are still held."""
        until = self.order.done_with(step - 1) + self.order.cycle_examples
        used = UsedTokens()
        for held in self._held:
            if held.start < until:
                used = used.union(held.buffer.used_tokens)
        return used

    def examples(self, keys: Iterable[int]) -> list[Example]:
        """The examples with these keys, which are those of a step that has been yielded."""
        all_held = self._held
        examples = []
        for key in keys:
            start, buffer = next(held for held in all_held if held.start <= key < held.stop)
            examples.append(buffer.pool[buffer.keys[key - start]])
        return examples

    def _position(self, step: int) -> StreamPosition | None:
        taken = self.order.done_with(step)
        if taken == self._first:
            return self._resumed_at
        start, buffer = next(held for held in self._held if held.start < taken <= held.stop)
        return buffer.position_after(taken - start)

    def as_file(self, step: int) -> bytes | None:
        """What a checkpoint of this step stores. None if the stream is still at its start."""
        position = self._position(step)
        return disk.as_json(position) if position else None

    def close(self) -> None:
        """Stop reading ahead, and close the files."""
        if self._maker:
            self._maker.reader.is_cancelled = True
            if self._thread:
                self._thread.join(_CLOSING_SECONDS)
            self._maker.reader.cursors.clear()
        self._maker = None
        self._next = None

    def announce_totals(self) -> None:
        """Say how many rows have been read since the run began, and what has become of them."""
        tallies = dict(self._held[-1].buffer.position["tallies"])
        console.say(f"Data: the stream has read {console.counted(tallies.pop('rows', 0), 'row')}")
        tallies.pop(TOKEN_SPANS_THE_SEAM, None)
        for what, count in tallies.items():
            rows = console.counted(count, "row")
            if what == "bad":
                console.notice(f"in the stream, skipped {console.counted(count, 'bad row')}")
            elif what in DROPS:
                console.notice(f"in the stream, dropped {rows} {DROPS[what]}")
            else:
                console.notice(f"in the stream, {remark_in_words(what, rows)}")
