"""Requests to stop: a signal to any one rank, or the end of `--max_minutes`."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import psutil

from zerotune.errors import Stopped

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


class StopRequest:
    def __init__(self, max_minutes: float | None, overrides: bool = False, started: float | None = None) -> None:
        self.overrides = overrides
        self.deadline = max_minutes and (started or psutil.Process().create_time()) + 60 * max_minutes
        self.signal: str | None = None
        self.deferred = False
        """Until there is work to lose, a signal ends the run at once. From then on it waits for a safe point."""

    def _on_signal(self, number: int, _: Any) -> None:
        first, self.signal = self.signal is None, self.signal or signal.Signals(number).name
        if first and not self.deferred:
            raise _Interrupted

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        in_main = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, self._on_signal) for number in _SIGNALS if in_main}
        try:
            yield
        except _Interrupted:
            raise Stopped(
                f"Stopped by {self.signal} before training began. The same command starts it again."
            ) from None
        finally:
            if self.signal is None:  # otherwise a launcher's follow-up signal would change the exit status
                for number, handler in before.items():
                    signal.signal(number, handler)

    def reason(self) -> str | None:
        """This rank's. The launcher signals one rank at a time, so ranks must compare before they act."""
        return self.signal or ("--max_minutes" if self.deadline and time.time() > self.deadline else None)

    def error(self, reason: str, where: str, saved: bool) -> Stopped:
        """For all ranks to raise, once they agree."""
        command = "The same command, without --override_checkpoints," if self.overrides else "The same command"
        message = f"Stopped by {reason} {where}."
        error = Stopped(f"{message} {command} goes on from there." if saved else message)
        error.on_all_ranks = True
        return error


class _Interrupted(BaseException):
    """Not an Exception, so that no library mistakes it for a failure of its own."""
