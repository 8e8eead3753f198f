"""The processes of one run. A run has its own, so that however it ends, the sweep goes on.

The sweep starts each rank itself: torchrun's ranks would outlive a torchrun that is killed.
"""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import BinaryIO, NamedTuple

from zerotune import disk, ownership
from zerotune.errors import Stopped
from zerotune.formats import Json, RunState
from zerotune.sweep.slots import Slot

_RANK_MODULE = "zerotune.commands.sweep_rank"
_LOOPBACK = "127.0.0.1"
_SECONDS_TO_SAVE = 300
"""Once one rank has failed, the others have this long to save the last step and exit."""
_TAIL_BYTES = 1 << 16
_ERROR = re.compile(r"^error: (.*)", re.MULTILINE)
_EXCEPTION = re.compile(r"^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception)\b.*)", re.MULTILINE)
_NOT_FINITE = re.compile(r"the (loss|gradient) is not finite at step \d+")


class Ending(NamedTuple):
    """How a run's processes have ended."""

    state: RunState
    problem: str = ""


def ending_of(status: int, output: str, was_asked_to_stop: bool) -> Ending:
    """Interpret the exit status of the first rank that failed, and the end of what the ranks printed."""
    if status == 0:
        return Ending("finished")
    errors = _ERROR.findall(output)
    diverged = _NOT_FINITE.match(errors[0]) if errors else None
    if diverged:
        return Ending("diverged", diverged[0])
    # A process that is still importing has no handler for the signal yet.
    if status == Stopped.status or (was_asked_to_stop and status == -signal.SIGTERM):
        return Ending("unfinished")
    if status == -signal.SIGKILL:
        return Ending("failed", "it was killed, as happens when the host runs out of memory")
    if status < 0:
        return Ending("failed", f"it was ended by signal {-status} ({signal.strsignal(-status)})")
    # After a traceback, the other ranks' errors say only that they have lost a rank.
    reasons = _EXCEPTION.findall(output)[-1:] or errors
    return Ending("failed", reasons[0] if reasons else f"it exited with status {status}")


def tail(path: Path, start: int = 0) -> str:
    """The end of a file, from `start` on at the earliest. A file that is missing is empty."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        file.seek(max(start, path.stat().st_size - _TAIL_BYTES))
        return file.read().decode(errors="replace")
    return ""


def _reserve_port() -> socket.socket:
    """While this socket is bound, the system gives its port to nobody. Rank 0 can still listen on it."""
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind((_LOOPBACK, 0))
    return reservation


class RunProcesses:
    """The ranks of a run, which start as this is created. They end with the sweep's process, even if that is killed."""

    def __init__(self, values: Json, folder: Path, ranks: int, slot: Slot) -> None:
        self.log = folder / ownership.LOG
        self.processes: list[subprocess.Popen[bytes]] = []
        self.resources = contextlib.ExitStack()
        self.was_asked_to_stop = False
        self.first_failure = 0
        self.failed_at = 0.0
        _, port = self.resources.enter_context(_reserve_port()).getsockname()
        shared = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_ADDR": _LOOPBACK, "MASTER_PORT": port}
        with disk.writing(self.log):
            folder.mkdir(parents=True, exist_ok=True)
            log = self.log.open("ab")
        with log:
            self.log_start = log.tell()
            for rank in range(ranks):
                variables = {name: str(value) for name, value in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
                self._start_rank(values, os.environ | slot.variables() | variables, log)

    def _start_rank(self, values: Json, environment: dict[str, str], log: BinaryIO) -> None:
        reader, writer = os.pipe()
        self.resources.callback(os.close, writer)
        # In a session of its own, a rank gets a Ctrl-C only through the sweep, and so only once.
        process = subprocess.Popen(
            [sys.executable, "-m", _RANK_MODULE, str(reader)],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[reader],
            start_new_session=True,
        )
        self.processes.append(process)
        os.close(reader)
        # The options may hold a server's password, which a command line would show to every user of the machine.
        with contextlib.suppress(BrokenPipeError), open(writer, "wb", closefd=False) as pipe:
            pipe.write(json.dumps(values).encode() + b"\n")

    def ask_to_stop(self) -> None:
        """The run then saves its last step, and exits."""
        if not self.was_asked_to_stop:
            self.was_asked_to_stop = True
            self._terminate()

    def _terminate(self) -> None:
        for process in self.processes:
            process.terminate()

    def poll(self) -> Ending | None:
        """None while any rank is running."""
        statuses = [process.poll() for process in self.processes]
        failures = [status for status in statuses if status]
        if failures and not self.first_failure:
            # A rank that a signal has ended is the cause, and the others' errors are its effect.
            self.first_failure = min(failures)
            self.failed_at = time.monotonic()
            self._terminate()
        is_overdue = self.first_failure and time.monotonic() - self.failed_at > _SECONDS_TO_SAVE
        if None in statuses and not is_overdue:
            return None
        self.close()
        return ending_of(self.first_failure, tail(self.log, self.log_start), self.was_asked_to_stop)

    def close(self) -> None:
        """Kill the ranks and any process that they have left behind, which might keep a GPU from the next run."""
        for process in self.processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        self.processes.clear()
        self.resources.close()


def _end_with_the_sweep(pipe: BinaryIO) -> None:
    pipe.read()  # The sweep writes nothing more, and the system closes its end however it dies.
    os.killpg(0, signal.SIGKILL)


def join_sweep(descriptor: int) -> Json:
    """A rank calls this first. It returns the run's options, and from then on the rank cannot outlive the sweep."""
    os.set_inheritable(descriptor, False)
    # Python cannot exit while a thread is reading from a buffered file, so this one is not.
    pipe = open(descriptor, "rb", buffering=0)  # noqa: SIM115
    line = pipe.readline()
    threading.Thread(target=_end_with_the_sweep, args=(pipe,), name="sweep", daemon=True).start()
    values: Json = json.loads(line)
    return values
