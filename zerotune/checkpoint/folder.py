"""The output folder: its lock, and moving an earlier run out of the way."""

import contextlib
import errno
import fcntl
import json
import os
import shutil
import socket
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from zerotune import console, disk
from zerotune.checkpoint import stored
from zerotune.errors import UserError

FORMAT_VERSION = 1
RUN, METRICS, FINAL, SAMPLES, REFERENCE, REPORT = (
    "run.json",
    "metrics.jsonl",
    "final",
    "samples",
    "reference",
    "report.html",
)
_LOCK = ".lock"


def ensure_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (probe := folder / f".probe{os.getpid()}").write_bytes(b"1")
        probe.unlink()
    except OSError as error:
        raise UserError(f"--output_dir: cannot write in {folder}: {error.strerror}. Choose another folder.") from None


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system drops the lock when its process ends, however it ends, so a dead run's lock is no obstacle."""
    ensure_writable(folder)
    with open(folder / _LOCK, "a+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                file.seek(0)
                raise UserError(
                    f"another run is live in {folder} ({file.read()}). Stop it, or choose another --output_dir."
                ) from None
            console.notice(f"{folder} cannot be locked ({error.strerror}), so nothing keeps a second run out of it")
        file.truncate(0)
        file.write(f"process {os.getpid()} on {socket.gethostname()}")
        file.flush()
        for leftover in folder.glob(".step_*.partial"):
            shutil.rmtree(leftover, ignore_errors=True)
        yield


def read_run(folder: Path) -> dict[str, Any]:
    """Empty if there is no run.json that zerotune can have written."""
    try:
        run = json.loads((folder / RUN).read_bytes())
        version = int(run["format_version"])
    except (OSError, ValueError, KeyError, TypeError):
        return {}
    if version > FORMAT_VERSION:
        raise UserError(f"{folder / RUN} has format version {version}, from a later zerotune. Upgrade to open it.")
    return dict(run)


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    lines = []
    for line in (folder / METRICS).read_bytes().splitlines() if (folder / METRICS).exists() else []:
        with contextlib.suppress(ValueError):  # a kill may have cut the last line short
            lines.append(json.loads(line))
    return lines


def holds_training(folder: Path) -> bool:
    return read_run(folder).get("mode") == "train" or (folder / FINAL).exists() or bool(stored.checkpoints_in(folder))


def move_aside(folder: Path, checkpoints: Iterable[stored.Checkpoint], in_use: Iterable[str | None]) -> None:
    """Move these checkpoints and the run's other files into previous/, keeping what a new run can use again."""
    samples = [path for path in folder.glob(f"{SAMPLES}/samples_epoch_*") if path.stem != "samples_epoch_0"]
    paths = [
        folder / FINAL,
        *(each.path for each in checkpoints),
        *samples,
        *(folder / name for name in (REPORT, METRICS, RUN)),
    ]
    paths = [path for path in paths if path.exists()]
    for name in filter(None, in_use):
        if any(Path(name).resolve().is_relative_to(path.resolve()) for path in paths):
            raise UserError(
                f"{name} is part of the run in {folder}, which would be moved aside. Choose another --output_dir."
            )
    if paths:
        previous = disk.unused_name(folder / "previous")
        with disk.writing(previous):
            for path in paths:
                (target := previous / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
                path.rename(target)
        console.notice(f"the earlier run's files were moved to {previous}")
