"""Notice a rank that hangs or has vanished, for which the others would otherwise wait for days.

A thread on each rank reports where its main thread is. A node that has lost its power or its network closes no socket,
so only the lack of such reports shows that it is gone.
"""

import contextlib
import datetime
import math
import os
import re
import sys
import sysconfig
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch.distributed as dist

from zerotune import console
from zerotune.distributed import gloo
from zerotune.distributed.ranks import Ranks
from zerotune.errors import ZerotuneError

_BEAT_SECONDS = 1.0
_SILENCE_SECONDS = 300
"""A rank whose thread does not answer for this long is taken for gone."""
_NOTICE_SECONDS = 120
"""A run that has stood still for this long saves its last step, before NCCL's watchdog can end it."""
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<")
_PACKAGE = str(Path(__file__).parents[1])


_has_progressed = threading.Event()


def note_progress() -> None:
    """Say that an episode or a pass has got further.

    All ranks may rightly wait for the longest episode, for a server, or for a backward pass over a very long row.
    """
    _has_progressed.set()


class _Beat(NamedTuple):
    is_closing: bool
    still_seconds: float
    has_written: bool
    has_progressed: bool
    place: str


def _position(frame: FrameType | None) -> list[tuple[int, int]]:
    """It stays the same only while the thread is within one call."""
    if frame is None:
        return []
    return [(id(outer), outer.f_lasti) for outer, _ in traceback.walk_stack(frame)]


def _place(frame: FrameType | None) -> str:
    """The innermost line of the user's or of zerotune's own code."""
    if frame is None:
        return "in a library"
    for outer, line in traceback.walk_stack(frame):
        file = outer.f_code.co_filename
        if file == Ranks.gather.__code__.co_filename:
            return "waiting for the others"
        if file.startswith(_PACKAGE) or not file.startswith(_LIBRARIES):
            return f"in {outer.f_code.co_name} ({Path(file).name}, line {line})"
    return "in a library"


def _whereabouts(beats: list[_Beat]) -> str:
    """Where the ranks are. The fewest come first, since the others probably wait for them."""
    ranks_at: dict[str, list[int]] = defaultdict(list)
    for rank, beat in enumerate(beats):
        ranks_at[beat.place].append(rank)
    places = sorted(ranks_at.items(), key=lambda item: len(item[1]))
    return "; ".join(f"rank {console.some(ranks[:8], len(ranks))} is {place}" for place, ranks in places[:4])


class Heartbeat:
    """Watches over the thread that creates it, on all ranks."""

    def __init__(self, ranks: Ranks, hang_minutes: float) -> None:
        self._hang_seconds = 60 * hang_minutes
        self._silence = datetime.timedelta(seconds=min(_SILENCE_SECONDS, self._hang_seconds))
        self._ranks = Ranks(ranks.index, ranks.count, ranks.device, gloo.new_group(2 * self._silence))
        self._watched = threading.get_ident()
        self._is_closing = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="heartbeat", daemon=True)
        self.expects_progress = False
        """Outside the training loop, the ranks may rightly wait for hours while one tokenizes or exports."""
        self.is_stalled = False
        """Whether the run has stood still for long enough that its last step should be saved."""
        self._has_written = False
        self._seconds_since_a_write = math.inf

    def note_write(self) -> None:
        """Say that a save has got further. On slow storage, all ranks may rightly wait for one for a long time."""
        self._has_written = True

    @contextlib.contextmanager
    def beating(self) -> Iterator["Heartbeat"]:
        """Wraps a run."""
        self._thread.start()
        try:
            yield self
        finally:
            self._is_closing.set()
            self._thread.join(2 * _BEAT_SECONDS)
        if self._ranks.group is not None and not self._thread.is_alive():
            dist.destroy_process_group(self._ranks.group)

    @contextlib.contextmanager
    def expecting_progress(self) -> Iterator[None]:
        """Wraps the training loop."""
        self.expects_progress = True
        try:
            yield
        finally:
            self.expects_progress = False

    def _watch(self) -> None:
        last_position: list[tuple[int, int]] = []
        still_seconds = 0.0  # Beats are counted, because a job that has been suspended has not hung.
        while True:
            frame = sys._current_frames().get(self._watched)
            position = _position(frame)
            place = _place(frame)
            del frame  # It would keep the tensors of a finished call alive.
            if self.expects_progress and position == last_position:
                still_seconds += _BEAT_SECONDS
            else:
                still_seconds = 0.0
            last_position = position
            has_written = self._has_written
            self._has_written = False
            has_progressed = _has_progressed.is_set()
            _has_progressed.clear()
            beats = self._exchange(_Beat(self._is_closing.is_set(), still_seconds, has_written, has_progressed, place))
            if beats is None or any(beat.is_closing for beat in beats):
                return
            if any(beat.has_progressed for beat in beats):
                still_seconds = 0.0
                beats = [beat._replace(still_seconds=0.0) for beat in beats]
            self._judge(beats)
            self._is_closing.wait(_BEAT_SECONDS)

    def _exchange(self, mine: _Beat) -> list[_Beat] | None:
        """Every rank's beat, or None if a rank has died, which the main thread finds out too."""
        started = time.monotonic()
        try:
            if self._ranks.group is not None:  # On the first rank, this barrier's error names those that are missing.
                patience = self._silence * (1 if self._ranks.is_first else 1.2)
                dist.monitored_barrier(self._ranks.group, patience, wait_all_ranks=True)
            return self._ranks.gather(mine)
        except RuntimeError as error:
            seconds = time.monotonic() - started
            if seconds >= self._silence.total_seconds() and not self._is_closing.is_set():
                named = re.search(r"Ranks? ([\d, ]*\d) failed", str(error))
                who = f"rank {named[1]}" if named and self._ranks.is_first else "another rank"
                self._end(
                    f"{who} has not answered for {seconds:.0f} seconds, so it hangs or its node is lost", is_alone=True
                )
            return None

    def _judge(self, beats: list[_Beat]) -> None:
        still_seconds = max(beat.still_seconds for beat in beats)
        is_stalled = still_seconds >= min(_NOTICE_SECONDS, self._hang_seconds / 2)
        if is_stalled and not self.is_stalled:
            console.notice(f"the run has not moved for {still_seconds:.0f} seconds: {_whereabouts(beats)}")
        self.is_stalled = is_stalled
        self._seconds_since_a_write += _BEAT_SECONDS
        if any(beat.has_written for beat in beats):
            self._seconds_since_a_write = 0.0
        is_saving = self._seconds_since_a_write < self._hang_seconds / 2
        if still_seconds >= self._hang_seconds and not is_saving and self._ranks.count > 1:
            self._end(f"the run has not moved for --hang_minutes {self._hang_seconds / 60:g}: {_whereabouts(beats)}")

    def _end(self, reason: str, is_alone: bool = False) -> None:
        """The main thread cannot be unwound from where it waits, so the process ends from here.

        With `is_alone`, the first rank may be the one that is lost, so each node gives the reason.
        """
        try:
            if self._ranks.is_first or (is_alone and self._ranks.is_first_on_node):
                console.complain(f"error: {reason}. The same command resumes from the last checkpoint.")
            else:
                self._is_closing.wait(_BEAT_SECONDS)  # A launcher ends all ranks when one exits.
        finally:
            os._exit(ZerotuneError.status)
