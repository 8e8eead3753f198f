"""Where the user's code runs: coroutines on one event loop, and blocking functions on threads of their own."""

import asyncio
import functools
import os
import queue
import re
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_OF_ANOTHER_THREAD = re.compile(r"(same|main|different|another) thread|threaded env|event loop in thread", re.I)


@functools.cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """All calls share one, because a semaphore or an HTTP client is bound to the loop that first used it.

    It runs in a thread of its own, since the main thread may already have a loop running, as a notebook's has.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="episodes", daemon=True).start()
    return loop


def start(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    """Run a coroutine on the shared loop."""
    return asyncio.run_coroutine_threadsafe(coroutine, _event_loop(os.getpid()))


def awaited(awaitable: Awaitable[object]) -> object:
    """Wait for its result on the shared loop."""

    async def outcome() -> tuple[object, SystemExit | None]:
        try:
            return await awaitable, None
        except SystemExit as leaving:  # It would end the loop, and leave the main thread waiting.
            return None, leaving

    result, leaving = start(outcome()).result()
    if leaving:
        raise leaving
    return result


def is_about_threads(error: BaseException) -> bool:
    """Whether code has refused to run on this thread, as SQLite's connections and `signal.alarm` do."""
    return bool(_OF_ANOTHER_THREAD.search(str(error)))


class PendingCall:
    """A call that another thread is to make."""

    def __init__(self, function: Callable[[], object]) -> None:
        self.function = function
        self.future: Future[object] = Future()

    def run(self) -> None:
        """Make the call, unless it has been cancelled."""
        if not self.future.set_running_or_notify_cancel():
            return
        try:
            self.future.set_result(self.function())
        except (SystemExit, StopIteration) as error:  # A future of asyncio cannot carry these.
            self.future.set_exception(RuntimeError(f"it raised {error!r}"))
        except Exception as error:
            self.future.set_exception(error)


class Worker:
    """One thread, started at its first call. It is a daemon, so that a call that hangs does not keep the process."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[PendingCall | None] | None = None

    @staticmethod
    def _serve(calls: "queue.SimpleQueue[PendingCall | None]") -> None:
        while call := calls.get():
            call.run()

    def submit(self, call: PendingCall) -> None:
        """Queue a call."""
        if self._calls is None:
            self._calls = queue.SimpleQueue()
            threading.Thread(target=self._serve, args=(self._calls,), name="tool", daemon=True).start()
        self._calls.put(call)

    def retire(self) -> None:
        """End the thread after its present call. A later call gets a new one."""
        if self._calls is not None:
            self._calls.put(None)
            self._calls = None
