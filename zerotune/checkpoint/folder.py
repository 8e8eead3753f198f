"""The output folder: its lock, and moving an earlier run out of the way."""

import contextlib
import json
import os
import re
import shutil
import socket
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from zerotune import console, disk, ownership
from zerotune.checkpoint import stored, tokens
from zerotune.errors import UserError
from zerotune.formats import CONFUSION_MATRIX, Json, RunRecord
from zerotune.migration.records import upgraded
from zerotune.ownership import FINAL, METRICS, REPORT, RUN, SAMPLES

FORMAT_VERSION = 1
_LOCK = ".lock"
STORAGE_TRIAL = ".storage_trial_"


@contextlib.contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"--output_dir: cannot write in {folder}: {error.strerror}. Fix that, or choose another folder."
        ) from None


def ensure_writable(folder: Path) -> None:
    """Create the folder, and raise a UserError if nothing can be written in it."""
    with _explained(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b"1")


def _sign(lock_file: int) -> None:
    """Write who holds the lock, for the message that a second run gives."""
    with contextlib.suppress(OSError):  # The disk may be full until the leftovers are swept up.
        os.ftruncate(lock_file, 0)
        os.write(lock_file, f"process {os.getpid()} on {socket.gethostname()}".encode())


def _publish_finished_saves(folder: Path) -> None:
    """Give its name to a checkpoint that was complete when its rename failed, or when its run was killed."""
    newest = max((checkpoint.step for checkpoint in stored.checkpoints_in(folder)), default=0)
    for partial in folder.glob(disk.temporary_name(Path("step_*")).name):
        match = re.fullmatch(r"\.step_([1-9][0-9]*)\.partial", partial.name)
        if not match:
            continue
        step = int(match[1])
        if step <= newest:  # An older one was being deleted.
            continue
        checkpoint = stored.Checkpoint(partial)
        if checkpoint.fault() is None and checkpoint.state()["step"] == step:
            path = folder / f"step_{step}"
            with _explained(folder):
                ownership.move_aside(path)
                disk.rename(partial, path)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder's lock, and sweep up what a killed save or export left behind.

    The system drops the lock when its process ends, however it ends, so a dead run's lock is no obstacle.
    """
    with _explained(folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _LOCK).touch()
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(FileLock(folder / _LOCK, blocking=False, preserve_lock_file=True, on_acquired=_sign))
        except Timeout:
            owner = (folder / _LOCK).read_text(errors="replace")
            raise UserError(
                f"another run is live in {folder} ({owner}). Stop it, or choose another --output_dir."
            ) from None
        except OSError as error:
            console.notice(f"{folder} cannot be locked ({error.strerror}), so nothing keeps a second run out of it")
        # This comes before the sweep, which would delete a finished save that still has its temporary name.
        _publish_finished_saves(folder)
        for leftover in folder.glob(f"*{STORAGE_TRIAL}*"):
            shutil.rmtree(leftover, ignore_errors=True)
        for name in ("step_*", *ownership.EXPORTS):
            for leftover in folder.glob(disk.temporary_name(Path(name)).name):
                shutil.rmtree(leftover, ignore_errors=True)
        ensure_writable(folder)
        yield


def refuse_to_overwrite(inputs: Iterable[str], folder: Path, measuring: bool) -> None:
    """Raise a UserError if one of the run's input files lies where the run writes."""
    for name in inputs:
        path = disk.user_path(name)
        if path.is_file() and ownership.is_written_by_a_run(path, folder, measuring):
            raise UserError(
                f"{name} is an input of this run, and a run in {folder} writes its own output there. "
                "Move or rename the file, or choose another --output_dir."
            )


def read_run(folder: Path) -> RunRecord | None:
    """The folder's run.json, or None if it has none that zerotune can have written."""
    if not ownership.is_ours(folder / RUN):
        return None
    try:
        run: RunRecord = json.loads((folder / RUN).read_bytes())
        version = int(run["format_version"])
        if version > FORMAT_VERSION:
            raise UserError(f"{folder / RUN} has format version {version}, from a later zerotune. Upgrade to open it.")
        return upgraded(run)
    except (OSError, ValueError, KeyError, TypeError):
        return None


def read_metrics(folder: Path) -> list[Json]:
    """The lines of the folder's metrics.jsonl, with only their numbers."""
    lines = read_metric_lines(folder)
    for line in lines:
        line.pop(CONFUSION_MATRIX, None)
    return lines


def read_metric_lines(folder: Path) -> list[Json]:
    """The whole lines of the folder's metrics.jsonl."""
    path = folder / METRICS
    if not path.exists():
        return []
    lines = []
    for line in path.read_bytes().splitlines():
        with contextlib.suppress(ValueError):  # A kill may have left the last line incomplete.
            lines.append(json.loads(line))
    return lines


def holds_training(folder: Path) -> bool:
    """Whether the folder has anything of a training run, as opposed to a benchmark."""
    record = read_run(folder)
    return (
        (record is not None and record["mode"] == "train")
        or disk.is_occupied(folder / FINAL)
        or bool(stored.checkpoints_in(folder))
    )


def _tokens_of(folder: Path, checkpoints: Iterable[stored.Checkpoint]) -> set[str]:
    """The names of the tokens that the folder's run.json and these checkpoints need."""
    record = read_run(folder)
    names = set()
    if record:
        names.add(record["tokens"])
    for checkpoint in checkpoints:
        with contextlib.suppress(stored.Damaged, OSError, ValueError, KeyError, TypeError):
            names.add(checkpoint.state()["tokens"])
    return set(filter(None, names))


def prune_tokens(folder: Path) -> None:
    """Delete the tokens of earlier data, once no checkpoint needs them."""
    tokens.prune(folder, _tokens_of(folder, stored.checkpoints_in(folder)))


def _paths_of_run(folder: Path, checkpoints: Sequence[stored.Checkpoint], last_kept_step: int) -> list[Path]:
    """What `move_aside` moves, in the order in which it does so."""
    paths = [folder / FINAL]
    paths.extend(checkpoint.path for checkpoint in checkpoints)
    if ownership.read_origin(folder / ownership.BEST):
        paths.append(folder / ownership.BEST)
    paths.extend(folder.glob(f"{SAMPLES}/samples_epoch_*"))
    for name in (ownership.ROLLOUTS, ownership.GROUPS):
        if ownership.is_ours(folder / name):
            paths.append(folder / name)
    # Their names are enough. A move loses nothing, and to prove each file would mean reading gigabytes.
    paths += ownership.episode_files_after(folder, last_kept_step)
    paths.extend(folder.glob(ownership.EVENT_FILES))
    # run.json goes last, because after a kill it still proves that metrics.jsonl is zerotune's.
    paths += [folder / REPORT, folder / METRICS, folder / RUN]
    return [path for path in paths if disk.is_occupied(path)]


def move_aside(
    folder: Path, checkpoints: Sequence[stored.Checkpoint], last_kept_step: int, in_use: Iterable[str | None]
) -> None:
    """Move these checkpoints and the run's other files into previous/, keeping what a new run can use again.

    A run that goes back to `last_kept_step` keeps the episodes up to that step, as it keeps the checkpoints.
    """
    paths = _paths_of_run(folder, checkpoints, last_kept_step)
    for name in filter(None, in_use):
        if any(Path(name).resolve().is_relative_to(path.resolve()) for path in paths):
            raise UserError(
                f"{name} is part of the run in {folder}, which would be moved aside. Choose another --output_dir."
            )
    if not paths:
        return
    previous = disk.unused_name(folder / "previous")
    # The tokens are copied and not moved, since the new run may be reading them.
    for name in _tokens_of(folder, checkpoints):
        needed = tokens.StoredTokens.open(folder, name)
        if needed:
            needed.copy_to(previous)
    with disk.writing(previous):
        for path in paths:
            target = previous / path.relative_to(folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            if path.is_symlink():  # A relative link would point to nothing from its new place.
                target.symlink_to(path.resolve())
                console.notice(f"{path} was a link to {path.resolve()}, which keeps the earlier run's files")
                path.unlink()
            else:
                path.rename(target)
    console.notice(f"the earlier run's files were moved to {previous}")
