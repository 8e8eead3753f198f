"""When to save, what goes into a checkpoint, and the thread that writes it while training continues."""

import contextlib
import functools
import itertools
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from zerotune import console, disk, ownership
from zerotune.checkpoint import shards, stored
from zerotune.checkpoint.commit import commit
from zerotune.checkpoint.live_state import LiveState
from zerotune.checkpoint.retention import Retention
from zerotune.checkpoint.snapshot import Snapshot, Streamer
from zerotune.distributed.ranks import Ranks
from zerotune.errors import ZerotuneError
from zerotune.formats import CheckpointState, Lineage, OptimizerEntry
from zerotune.hooks.base import StepReport
from zerotune.hooks.confusion import evaluation_line
from zerotune.hooks.files import metrics_line
from zerotune.options.sections import Saving


class Position(NamedTuple):
    """The step whose weights the engine holds."""

    step: int
    epoch: float
    is_evaluated: bool
    """Whether the evaluation and the sampling that are due at this step have been done."""


@dataclass
class Saver:
    """Decides when a checkpoint is due, and writes it. All ranks make the same calls in the same order."""

    folder: Path
    options: Saving
    dtype: torch.dtype
    """The run's precision, in which the weights must be finite."""
    live: LiveState
    ranks: Ranks
    """A process group of its own. One thread at a time uses it: a save first waits for the writer to be idle."""
    lineage: Lineage
    base_digest: str | None
    files: Mapping[str, bytes]
    """The files that are the same in every checkpoint, such as the tokenizer's. Only the first rank needs them."""
    eval_set: str
    position: Position | None
    """None while the optimizer is changing the weights."""
    saved_step: int
    """The newest step that has a checkpoint in the folder, or whose checkpoint is being written."""
    history: bytearray
    """The lines of metrics.jsonl. They are kept here so that no fault of the log can stand in the way of a save."""
    retention: Retention
    on_progress: Callable[[], None]
    """It is called for each piece of a checkpoint that has been written."""
    files_of_step: Mapping[str, Callable[[int], bytes | None]]
    """For each file that depends on the step, what gives its content, if there is any."""
    lock: threading.RLock = field(default_factory=threading.RLock)
    """While a thread holds it, the weights and the position stay as they are."""

    def __post_init__(self) -> None:
        self._saved_at = time.monotonic()
        self._home = self.folder.absolute()
        """The writer may be at work while the user's code has changed the working folder."""
        self._snapshot = Snapshot(self.ranks.device)
        self._stream = Streamer(self.ranks.device)
        self._wants_memory = self.options.background_save
        """Whether the snapshot's memory is yet to be prepared, which is done half-way to the first save."""
        self._writer = ThreadPoolExecutor(1, "checkpoint-writer")
        self._pending: list[Future[None]] = []
        self.failure: Exception | None = None
        """Why a save failed. Every later one raises it again, so the main thread also learns of another thread's."""

    def before_update(self) -> None:
        """The optimizer is about to change the weights, so no other thread may save them now."""
        with self.lock:
            self.position = None

    def after_update(self, report: StepReport, is_evaluated: bool) -> None:
        """The weights are those of a finished step again."""
        with self.lock:
            self.position = Position(report.step, report.epoch, is_evaluated)
            if self.ranks.is_first:
                self.history += metrics_line(report.as_line())
            if self._wants_memory and self._is_half_way_to_a_save():
                buffers, _ = self.live.capture()
                size = shards.file_size(buffers)
                self._wants_memory = False
                self._in_background(functools.partial(self._snapshot.prepare, size))

    def after_evaluation(self, metrics: Mapping[str, float]) -> None:
        """Record the step's evaluation in its checkpoint. A step that has none gets one if it is the best."""
        with self.lock:
            assert self.position is not None
            position = self.position._replace(is_evaluated=True)
            self.position = position
            line = b""
            if metrics:
                line = metrics_line(evaluation_line(position.step, metrics))
            self.history += line
            best_before = self.retention.best
            # Step 0 is the starting model, which has no checkpoint and so cannot be the best.
            if metrics and position.step:
                self.retention = self.retention.with_plateau(metrics["eval_loss"], self.eval_set)
                if self.options.keep_best:
                    self.retention = self.retention.after_evaluation(position.step, metrics["eval_loss"], self.eval_set)
            if position.step and position.step == self.saved_step:
                # The writer takes its jobs in order, so this one follows a write of the step that is still under way.
                self._in_background(functools.partial(self._amend, position.step, line, self.retention))
            elif self.retention.best != best_before:
                self.save(background=True)

    def _periods(self) -> list[tuple[float, float]]:
        """For each saving interval that is set, how much of it has passed (all of it, at its end) and its length."""
        assert self.position is not None
        options = self.options
        counted = ((self.position.step, options.checkpoint_steps), (self.position.epoch, options.checkpoint_epochs))
        periods = []
        for count, period in counted:
            if period:
                passed = count % period or period  # A remainder of 0 means that a whole period has just ended.
                periods.append((passed, float(period)))
        if options.checkpoint_minutes > 0:
            minutes = (time.monotonic() - self._saved_at) / 60
            periods.append((minutes, options.checkpoint_minutes))
        return periods

    def _is_half_way_to_a_save(self) -> bool:
        return any(period / 2 <= passed < period for passed, period in self._periods())

    def is_due(self) -> bool:
        """Whether a save is due, by this rank's clock.

        A failed background write also makes a save due, which then raises its error.
        """
        if any(passed >= period for passed, period in self._periods()):
            return True
        # The list is copied, because the rescue thread may take jobs off it meanwhile.
        has_failed_job = any(job.done() and job.exception() for job in list(self._pending))
        return has_failed_job or self.failure is not None

    @contextlib.contextmanager
    def _with_idle_writer(self) -> Iterator[None]:
        with self.lock:
            if self.failure:
                raise self.failure
            try:
                while self._pending:
                    self._pending.pop(0).result()
                yield
            except Exception as error:
                self.failure = error
                raise

    def wait(self) -> None:
        """Wait for the writer, and raise its error if it has failed."""
        with self._with_idle_writer():
            pass

    def save(self, background: bool = False) -> None:
        """Save the present position, unless it is saved already. Without `background` it is on disk on return."""
        with self._with_idle_writer():
            position = self.position
            assert position is not None
            if position.step <= self.saved_step:
                return
            self._check_weights(position.step)
            buffers, optimizer = self.live.capture()
            shared = self._shared_files(position, optimizer)
            write = functools.partial(self._write, position.step, shared, self.retention)
            wants_background = background and self.options.background_save
            if wants_background:
                self._wants_memory = False  # `reserve` allocates whatever has not been prepared by now.
            if wants_background and self._snapshot.reserve(shards.file_size(buffers), self.ranks):
                # The copy is made in this thread, so that the next update cannot change what the writer writes.
                pieces = self._snapshot.take(shards.serialize(buffers))
                self._in_background(functools.partial(write, pieces))
            else:
                write(self._stream(shards.serialize(buffers)))
            self.saved_step = position.step
            self._saved_at = time.monotonic()

    def warm_up(self) -> None:
        """Run a save's kernels once on the present stream, without writing anything."""
        self.live.first_not_finite(self.dtype)
        buffers, _ = self.live.capture()
        pieces = shards.serialize(buffers)
        list(self._stream(itertools.islice(pieces, 2)))  # These are the header and the start of the first tensor.

    def close(self) -> None:
        """Let a write that is under way finish, before the folder's lock is given up."""
        self._writer.shutdown()

    def _in_background(self, job: Callable[[], None]) -> None:
        self._pending.append(self._writer.submit(job))

    def _check_weights(self, step: int) -> None:
        """A step's loss comes before its update, so it says nothing of the weights that are about to be saved."""
        # Each rank sees only its own shard, and all must refuse the save if one does.
        with self.ranks.together():
            name = self.live.first_not_finite(self.dtype)
            if name:
                raise ZerotuneError(
                    f"the weights are not finite after step {step}, such as {name.removeprefix('model.')}. "
                    "This step was not saved. Lower --learning_rate."
                )

    def _shared_files(self, position: Position, optimizer: OptimizerEntry) -> dict[str, bytes]:
        if not self.ranks.is_first:
            return {}
        state: CheckpointState = {
            "id": uuid.uuid4().hex,
            "step": position.step,
            "epoch": position.epoch,
            "observed": position.is_evaluated,
            "ranks": self.ranks.count,
            **self.retention.as_state(),
            **self.lineage,
            "base_digest": self.base_digest,
            "optimizer": optimizer,
            "tensors": self.live.tensors,
        }
        files = {**self.files, ownership.METRICS: bytes(self.history), stored.STATE: disk.as_json(state)}
        for name, content_at in self.files_of_step.items():
            content = content_at(position.step)
            if content:
                files[name] = content
        return files

    def _prune(self, retention: Retention) -> None:
        with disk.writing(self.folder):
            retention.prune(self._home, self.options.keep_checkpoints)

    def _reporting(self, pieces: Iterable[Tensor]) -> Iterator[Tensor]:
        for piece in pieces:
            yield piece
            self.on_progress()

    def _write(self, step: int, shared: dict[str, bytes], retention: Retention, pieces: Iterable[Tensor]) -> None:
        path = self.folder / f"step_{step}"
        commit(self._home / path.name, self.ranks, self._reporting(pieces), shared)
        # Old checkpoints are deleted only once the new one has its name, so a kill always leaves one.
        self.ranks.on_first(lambda: self._prune(retention))
        if retention.best and retention.best["step"] == step:
            console.say(f"Saved {path}, the best so far")
        else:
            console.say(f"Saved {path}")

    def _amend(self, step: int, line: bytes, retention: Retention) -> None:
        checkpoint = stored.Checkpoint(self._home / f"step_{step}")
        with self.ranks.together(), contextlib.suppress(stored.Damaged):  # Its write failed, or the user has moved it.
            if self.ranks.is_first:
                checkpoint.amend({"observed": True, **retention.as_state()}, line)
                self._prune(retention)
                if retention.best and retention.best["step"] == step:
                    console.say(f"{self.folder / checkpoint.path.name} is the best so far")
