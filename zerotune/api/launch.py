"""Train on several ranks from one process, such as a notebook's, through torchrun.

The ranks are new processes, so it does not matter whether this one has used a GPU. They get the call as a pickle.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import dill
import psutil

from zerotune import console
from zerotune.api.call import ApiCall
from zerotune.errors import Stopped, UserError, ZerotuneError, first_line
from zerotune.formats import Json
from zerotune.hooks.base import Hook
from zerotune.hooks.notebook import CellProgress, is_in_a_kernel

CALL = "call.pickle"
ERROR = "error.pickle"
_PROGRESS_LINE = re.compile(r"step (\d+)/(\d+)  (.*)")


def _pickled(call: ApiCall, hooks: Sequence[Hook], called_at: float) -> bytes:
    """With `recurse`, a notebook's function takes along only the variables that it uses."""
    try:
        return bytes(dill.dumps((call, hooks, called_at), recurse=True))
    except Exception as error:
        raise UserError(
            f"with ranks, the data, functions and hooks are copied to other processes, and one cannot be: "
            f"{first_line(error)}. Open files and connections inside the function that uses them."
        ) from None


def _relay(lines: Iterable[str], cell: CellProgress | None) -> None:
    for line in lines:
        text = line.removesuffix("\n")
        if cell and (progress := _PROGRESS_LINE.fullmatch(text)):
            cell.show(int(progress[1]), int(progress[2]), progress[3])
        elif text.startswith("note: "):
            console.notice(text.removeprefix("note: "))
        else:
            console.say(text)


def _signal_ranks(launcher: psutil.Popen, number: signal.Signals) -> None:
    """Through the launcher, a rank would have only 30 seconds to save."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in launcher.children() or [launcher]:
            process.send_signal(number)


def _follow(launcher: psutil.Popen, cell: CellProgress | None) -> bool:
    """Show the ranks' output until they end. Returns whether this process was interrupted."""
    try:
        _relay(launcher.stdout, cell)
    except KeyboardInterrupt:
        _signal_ranks(launcher, signal.SIGTERM)
        _relay(launcher.stdout, cell)
        return True
    return False


def train_on_ranks(count: int, call: ApiCall, hooks: Sequence[Hook], called_at: float, output: Path) -> None:
    """Raises the error of the first rank that fails. A second interrupt ends the ranks at once."""
    cell = CellProgress(output) if is_in_a_kernel() else None
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / CALL).write_bytes(_pickled(call, hooks, called_at))
        # The ranks must find the modules that this program has imported its functions from.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        line = [sys.executable, "-u", "-m", "zerotune.api.rank", name, str(count)]
        streams: Json = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        # In a session of its own, it does not get the interrupt that a notebook sends to its whole process group.
        with psutil.Popen(line, env=environment, errors="replace", start_new_session=True, **streams) as launcher:
            try:
                was_interrupted = _follow(launcher, cell)
            except BaseException:
                _signal_ranks(launcher, signal.SIGKILL)
                raise
        if cell:
            cell.draw()
        if (folder / ERROR).exists():
            raise dill.loads((folder / ERROR).read_bytes())
    if launcher.returncode and was_interrupted:
        raise Stopped("Stopped before training began. The same call starts it again.")
    if launcher.returncode:
        raise ZerotuneError("a rank has died or been killed. The same call resumes from the last checkpoint.")
