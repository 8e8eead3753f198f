"""Where episodes, which are coroutines on another thread, meet the main thread, which runs the model."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future

from zerotune.episodes.threads import PendingCall
from zerotune.episodes.turn import Completion, TurnRequest

_GRACE_SECONDS = 0.05
"""The sampler waits for a tool that is quicker than this, so that its batches do not depend on the timing. They would
otherwise round differently from run to run."""


class Desk:
    """The exchange for one set of episodes, each of which has a key."""

    def __init__(self, keys: Iterable[int]) -> None:
        self._changed = threading.Condition()
        self._busy = set(keys)
        """The episodes that are in zerotune's own code, and so will soon ask for a turn or end."""
        self._outside_since: dict[int, float] = {}
        """Those that are in the user's code."""
        self._requests: dict[int, TurnRequest] = {}
        self._answers: dict[int, Future[Completion]] = {}
        self._calls: list[PendingCall] = []
        self.is_open = True

    # The episodes call these.

    async def generate(self, key: int, request: TurnRequest) -> Completion:
        """Have the main thread sample a turn."""
        answer: Future[Completion] = Future()
        with self._changed:
            self._requests[key] = request
            self._answers[key] = answer
            self._busy.discard(key)
            self._changed.notify()
        return await asyncio.wrap_future(answer)

    @contextlib.contextmanager
    def outside(self, key: int) -> Iterator[None]:
        """Wraps the user's code, for which the sampler does not wait long."""
        with self._changed:
            self._busy.discard(key)
            self._outside_since[key] = time.monotonic()
            self._changed.notify()
        try:
            yield
        finally:
            with self._changed:
                del self._outside_since[key]
                self._busy.add(key)

    def submit(self, call: PendingCall) -> None:
        """Have the main thread make a call."""
        with self._changed:
            self._calls.append(call)
            self._changed.notify()

    def finish(self, key: int) -> None:
        """The episode has ended."""
        with self._changed:
            self._busy.discard(key)
            self._changed.notify()

    def close(self) -> None:
        """All episodes have ended, or one has failed."""
        with self._changed:
            self.is_open = False
            self._changed.notify()

    # The main thread calls these.

    def _seconds_to_wait(self, needs_request: bool, since: float) -> float | None:
        """None is until something changes."""
        if self._calls or not self.is_open:
            return 0
        if self._busy or (needs_request and not self._requests):
            return None
        if not self._outside_since:
            return 0
        return max(since, *self._outside_since.values()) + _GRACE_SECONDS - time.monotonic()

    def _wait(self, needs_request: bool, since: float = 0.0) -> None:
        while True:
            with self._changed:
                seconds = self._seconds_to_wait(needs_request, since)
                if seconds is None or seconds > 0:
                    self._changed.wait(seconds)
                    continue
                if not self._calls:
                    return
                call = self._calls.pop(0)
            call.run()

    def collect(self, is_idle: bool) -> list[tuple[int, TurnRequest]]:
        """The new requests by rising key. An idle sampler waits for one, and then briefly for others to follow."""
        self._wait(needs_request=is_idle)
        if is_idle:
            self._wait(needs_request=False, since=time.monotonic())
        with self._changed:
            requests = sorted(self._requests.items())
            self._requests.clear()
        return requests

    def hand_out(self, completions: Iterable[tuple[int, Completion]]) -> None:
        """Let these episodes go on."""
        for key, completion in completions:
            with self._changed:
                self._busy.add(key)
                answer = self._answers.pop(key)
            if answer.set_running_or_notify_cancel():
                answer.set_result(completion)
