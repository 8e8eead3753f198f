"""Requests to stop: a signal to any one rank, a closed output pipe, or the end of `--max_minutes`."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator

import psutil

from zerotune import console
from zerotune.errors import Stopped

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
_ECHO_SECONDS = 0.05
"""Wrappers such as `timeout` deliver one SIGINT twice: to their child and to its process group."""


class _Interrupted(BaseException):
    """Not an Exception, so that no library mistakes it for a failure of its own."""


class StopRequest:
    """Records requests to stop this rank. A launcher signals one rank at a time, so ranks must agree before acting."""

    def __init__(
        self, max_minutes: float | None, overrides: bool = False, started: float | None = None, may_exit: bool = False
    ) -> None:
        """`may_exit` says that the process is zerotune's own command, and not a program that called the API."""
        self.overrides, self.may_exit = overrides, may_exit
        self.deadline = max_minutes and (started or psutil.Process().create_time()) + 60 * max_minutes
        self.signal: str | None = None
        self.signalled_at = float("inf")
        self.deferred = False
        """Until there is work to lose, a signal ends the run at once. From then on it waits for a save."""
        self._has_raised = self._pipe_is_closed = False
        self._first_sigint = float("inf")
        self._process = os.getpid()

    def _note(self, number: int) -> None:
        self.signal = self.signal or signal.Signals(number).name
        self.signalled_at = min(self.signalled_at, time.monotonic())

    def _is_second_sigint(self, number: int) -> bool:
        if number == signal.SIGINT:
            self._first_sigint = min(self._first_sigint, time.monotonic())
        return number == signal.SIGINT and time.monotonic() - self._first_sigint > _ECHO_SECONDS

    def _on_signal(self, number: int, _: object) -> None:
        if os.getpid() != self._process:  # A forked worker, such as a hook's, must end when its pool terminates it.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self._note(number)
        if not self.may_exit and self._is_second_sigint(number):
            raise KeyboardInterrupt
        if not (self.deferred or self._has_raised):
            self._has_raised = True
            raise _Interrupted

    def _listen(self, pipe: int) -> None:
        """Python runs a handler only when the main thread leaves native code, which a collective may never do."""
        with open(pipe, "rb", buffering=0) as arrivals:
            while arrived := arrivals.read(1):
                if arrived[0] in _SIGNALS:
                    self._note(arrived[0])
                if self.may_exit and self._is_second_sigint(arrived[0]):
                    os._exit(128 + signal.SIGINT)

    @contextlib.contextmanager
    def _handling_signals(self) -> Iterator[None]:
        is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        numbers = [number for number in _SIGNALS if not (number == signal.SIGHUP and is_under_nohup)]
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        threading.Thread(target=self._listen, args=(reader,), daemon=True).start()
        wakeup = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        handlers = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            yield
        finally:
            # A command that is on its way out keeps them, or a launcher's follow-up would change its exit status.
            if not (self.may_exit and self.signal):
                for number, handler in handlers.items():
                    signal.signal(number, signal.SIG_DFL if handler is None else handler)
                signal.set_wakeup_fd(wakeup)
                os.close(writer)

    def _on_closed_pipe(self) -> None:
        self._pipe_is_closed = True

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Take signals and a closed pipe as requests to stop. Only the main thread can have signal handlers."""
        in_main = threading.current_thread() is threading.main_thread()
        try:
            with (
                console.tolerating_failed_output(self._on_closed_pipe),
                self._handling_signals() if in_main else contextlib.nullcontext(),
            ):
                yield
        except _Interrupted:
            raise Stopped(
                f"Stopped by {self.signal} before training began. The same command starts it again."
            ) from None

    def reason(self) -> str | None:
        """What has asked this rank to stop, if anything has."""
        if self.signal or self._pipe_is_closed:
            return self.signal or "a closed output pipe"
        return "--max_minutes" if self.deadline and time.time() > self.deadline else None

    def error(self, reason: str, where: str, saved: bool) -> Stopped:
        """The exception that all ranks raise once they have agreed to stop."""
        command = "The same command, without --override_checkpoints," if self.overrides else "The same command"
        message = f"Stopped by {reason} {where}."
        error = Stopped(f"{message} {command} resumes from there." if saved else message)
        error.on_all_ranks = True
        return error


# A forked worker inherits the pipe, and the signals that it gets would be taken for this process's own.
os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
