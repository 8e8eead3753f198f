"""Run the tools of a single episode on the main thread, where any code works, and still within a timeout."""

import functools
import queue
import signal
import threading
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from zerotune.episodes import threads
from zerotune.episodes.environment import ToolResult, Workplace
from zerotune.episodes.threads import PendingCall
from zerotune.formats import Json
from zerotune.toolbox import EnvironmentKind, Toolbox

T = TypeVar("T")


class _Interrupted(BaseException):
    """It is no `Exception`, so that a tool's own error handling lets it through."""


class MainThreadWorkplace:
    """A `Workplace` whose methods block, and must be called on the main thread."""

    def __init__(self, toolbox: Toolbox, kind: EnvironmentKind | None, timeout: float) -> None:
        """A `timeout` of 0 is none."""
        self.timeout = timeout
        self.workplace = Workplace(toolbox, kind, timeout)
        self.workplace.origin = "this conversation"
        self.workplace.advice = ""

    def _within_timeout(self, function: Callable[[], object]) -> object:
        """A timer interrupts the call with SIGUSR1, because the tool itself may use SIGALRM."""
        is_running = True

        def interrupt(*_: object) -> None:
            if is_running:
                raise _Interrupted

        earlier_handler = signal.signal(signal.SIGUSR1, interrupt)
        timer = threading.Timer(self.timeout, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
        try:
            try:
                timer.start()
                return function()
            finally:
                is_running = False
        except _Interrupted:
            raise self.workplace.timed_out(self.timeout) from None
        finally:
            timer.cancel()
            timer.join()  # A signal that came after its handler has gone would end the process.
            signal.signal(signal.SIGUSR1, earlier_handler)

    def _serve(self, coroutine: Coroutine[Any, Any, T], has_timeout: bool) -> T:
        """Make the coroutine's blocking calls until it has ended."""
        calls: queue.SimpleQueue[PendingCall | None] = queue.SimpleQueue()
        self.workplace.on_main_thread = calls.put
        outcome = threads.start(coroutine)
        outcome.add_done_callback(lambda _: calls.put(None))
        while call := calls.get():
            if has_timeout:
                call.function = functools.partial(self._within_timeout, call.function)
            call.run()
        return outcome.result()

    def reset(self, row: Json) -> str:
        """Begin an episode. Returns the text to append to the prompt."""
        if self.workplace.is_spoiled:  # A call that was interrupted may have left the instance in any state.
            self.workplace.instance = None
            self.workplace.is_spoiled = False
        return self._serve(self.workplace.reset(row), has_timeout=False)

    def run(self, calls: Sequence[Json]) -> list[ToolResult]:
        """The result of each call."""
        return self._serve(self.workplace.run(calls), has_timeout=self.timeout > 0)
