"""The runs of a sweep compute a frozen model's outputs once.

The sweep's folder has a pool of the files that its runs have written. A run links them into its own cache, which
therefore stays complete when the run is moved or the rest of the sweep is deleted.
"""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from zerotune import console, disk
from zerotune.distributed.ranks import Ranks
from zerotune.distributed.stop import StopRequest

_LOCK = ".lock"
_POLL_SECONDS = 0.2


def _files(folder: Path) -> dict[str, int]:
    """The modification time of each complete file. The lock and a file that is being written are hidden."""
    return {path.name: path.stat().st_mtime_ns for path in folder.glob("[!.]*") if path.is_file()}


def _link(source: Path, target: Path) -> None:
    """An atomic write, since without hard links this is a copy."""
    with disk.writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary = disk.temporary_name(target)
        temporary.unlink(missing_ok=True)
        disk.link_or_copy(source, temporary)
        temporary.replace(target)


def _take(pool: Path, own: Path) -> dict[str, int]:
    """Give the run the files that it lacks. Returns all that it then has."""
    missing = _files(pool).keys() - _files(own).keys()
    for name in missing:
        _link(pool / name, own / name)
    if missing:
        console.say(f"Reusing the frozen model's outputs that other runs have left in {pool}")
    return _files(own)


def _publish(own: Path, pool: Path, before: dict[str, int]) -> None:
    """Give the pool the files that it lacks, and those that the run has rewritten because they were damaged."""
    pooled = _files(pool)
    for name, modified in _files(own).items():
        if name not in pooled or before.get(name) != modified:
            _link(own / name, pool / name)


def _try_to_lock(pool: Path, stack: contextlib.ExitStack) -> bool:
    """Whether the run may go ahead. The system drops the lock of a run that is killed."""
    with disk.writing(pool):
        pool.mkdir(parents=True, exist_ok=True)
    try:
        stack.enter_context(FileLock(pool / _LOCK, blocking=False, preserve_lock_file=True))
    except Timeout:
        return False
    except OSError as error:
        console.notice(f"{pool} cannot be locked ({error.strerror}), so runs that start together each make the pass")
    return True


def _wait_for_turn(pool: Path, stack: contextlib.ExitStack, ranks: Ranks, stop: StopRequest) -> None:
    # The first rank polls, and so the others never wait in a collective for as long as another run's pass takes.
    has_waited = False
    while not ranks.on_first(lambda: _try_to_lock(pool, stack)):
        if not has_waited:
            console.say("Waiting for another run of the sweep, which is computing the frozen model's outputs")
        has_waited = True
        reason = ranks.first_of(stop.reason())
        if reason:
            raise stop.error(reason, "while it waited for another run", saved=True)
        time.sleep(_POLL_SECONDS)


@contextlib.contextmanager
def sharing(own: Path, pool: Path, ranks: Ranks, stop: StopRequest) -> Iterator[None]:
    """Fill the cache in `own` from the pool, and after the block the pool from it. All ranks call this.

    Only one run is in the block at a time, so runs that start side by side do not make the same pass.
    """
    with contextlib.ExitStack() as stack:
        _wait_for_turn(pool, stack, ranks, stop)
        before = ranks.on_first(lambda: _take(pool, own))
        yield
        ranks.on_first(lambda: _publish(own, pool, before))
