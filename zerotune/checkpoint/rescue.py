"""Save the last finished step from another thread, when the main thread cannot get to a step boundary in time.

A launcher kills its ranks 30 seconds after it signals them, and a step, an evaluation or sampling may take far longer.
When one rank fails or hangs, the others are left waiting in a collective. In each case the last finished step is
intact, because only the optimizer's update changes the weights and its own state.
"""

import contextlib
import os
import threading
import time
from types import TracebackType
from typing import NamedTuple

import torch

from zerotune import console
from zerotune.checkpoint.saver import Saver
from zerotune.distributed.heartbeat import Heartbeat
from zerotune.distributed.ranks import Ranks
from zerotune.distributed.stop import StopRequest
from zerotune.errors import Stopped, first_line
from zerotune.hooks.base import Hook

GRACE_SECONDS = 5.0
"""How long the main thread has to act on a signal by itself."""
_POLL_SECONDS = 0.5
_AGREE_SECONDS = 10
"""How long a rank that has failed waits for the others to agree to a save."""
_SAVE_SECONDS = 600
"""How long it then waits for the save."""


class _Vote(NamedTuple):
    is_closing: bool
    has_failed: bool
    overdue_signal: str | None
    is_stalled: bool


class Rescue:
    """A context manager around the training loop. The ranks' threads vote twice per second, in their own group."""

    def __init__(
        self, saver: Saver, ranks: Ranks, stop: StopRequest, heartbeat: Heartbeat, hooks: Hook, steps: int
    ) -> None:
        self.saver = saver
        self.ranks = ranks
        self.stop = stop
        self.hooks = hooks
        self.steps = steps
        self.first_step = saver.position.step if saver.position else 0
        self.heartbeat = heartbeat
        # The main thread's stream may be stuck behind a collective that a failed rank will never join.
        self.stream: torch.cuda.Stream | None = None
        if ranks.device.type == "cuda":
            self.stream = torch.cuda.Stream(ranks.device)
        self.has_failed = False
        self.is_closing = threading.Event()
        self.is_saving = threading.Event()
        self.thread = threading.Thread(target=self._watch, name="rescue", daemon=True)

    def __enter__(self) -> None:
        if self.stream:
            # CUDA loads a kernel at its first launch, and waits for all running kernels to do so, even a stuck one.
            torch.cuda.synchronize(self.ranks.device)
            with torch.cuda.stream(self.stream):
                self.saver.warm_up()
        self.thread.start()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        can_save = self.saver.position is not None and self.saver.failure is None
        # The loop has saved before it raises on all ranks. A hook raises on the first alone.
        has_saved = isinstance(error, Stopped) and error.on_all_ranks
        if can_save and isinstance(error, Exception) and not has_saved:
            self.has_failed = True
            self.thread.join(_AGREE_SECONDS)
        self.is_closing.set()
        self.thread.join(_AGREE_SECONDS)
        if self.is_saving.is_set():
            self.thread.join(_SAVE_SECONDS)

    def _watch(self) -> None:
        with contextlib.suppress(RuntimeError):  # A rank is lost. The main thread finds that out too, and reports it.
            while self._vote():
                self.is_closing.wait(_POLL_SECONDS)

    def _vote(self) -> bool:
        """One round, with the save if all agree to it. Returns whether to keep watching."""
        overdue_signal = None
        if time.monotonic() - self.stop.signalled_at > GRACE_SECONDS:
            overdue_signal = self.stop.signal
        local_vote = _Vote(self.is_closing.is_set(), self.has_failed, overdue_signal, self.heartbeat.is_stalled)
        # A save is a collective, so every rank decides on it from the same votes.
        votes = self.ranks.gather(local_vote)
        if any(vote.is_closing for vote in votes):
            return False
        signals = [vote.overdue_signal for vote in votes if vote.overdue_signal]
        has_failed = any(vote.has_failed for vote in votes)
        must_end = bool(signals) or has_failed
        if not must_end and not any(vote.is_stalled for vote in votes):
            return True
        with contextlib.ExitStack() as stack:
            position = None
            # Waiting for the lock could take forever, because its holder may be stuck in a collective.
            if self.saver.lock.acquire(blocking=False):
                stack.callback(self.saver.lock.release)
                position = self.saver.position
            # The ranks' shards make one checkpoint only if all of them hold the weights of the same step.
            positions = set(self.ranks.gather(position))
            if len(positions) > 1 or position is None:
                return True  # Some rank is in an update or a save, and will soon be past it.
            if not must_end:  # The run may yet go on.
                return self._save(position.step)
            self.is_saving.set()
            is_saved = self._save(position.step)
            if is_saved and signals and not has_failed and self.stop.may_exit:
                self._exit(self.stop.error(signals[0], f"after step {position.step} of {self.steps}", saved=True))
        return False

    def _save(self, step: int) -> bool:
        with contextlib.ExitStack() as stack:
            if self.stream:
                stack.enter_context(torch.cuda.stream(self.stream))
            try:
                if step > self.first_step:
                    self.saver.save()
                else:  # No step has finished since the start, so there is nothing new to save.
                    self.saver.wait()
            except Exception as error:
                console.notice(f"step {step} could not be saved: {first_line(error)}")
                return False
        return True

    def _exit(self, stopped: Stopped) -> None:
        """The main thread cannot be unwound from the middle of a collective, so the process ends from here."""
        try:
            if self.ranks.is_first:
                console.complain(str(stopped))
            self.hooks.close()
            self.ranks.barrier()  # A launcher ends all ranks when one exits, so none may leave before the first.
        finally:
            os._exit(stopped.status)
