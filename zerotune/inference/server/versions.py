"""The versions of the policy that are written to disk for the server, and their removal.

Each start of a command has a folder of its own, sampler_weights/zerotune-ID, with one numbered folder per version.
"""

import contextlib
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from zerotune import disk, ownership

PREFIX = "zerotune-"
"""What the name of each adapter and the label of all weights that zerotune gives a server start with."""
_SERIES = re.compile(rf"{PREFIX}[0-9a-f]{{12}}")
_LIVE_LOCK = "live.lock"
_RELOAD_LOCK = "reload.lock"
# safetensors writes to a temporary file first, which a kill leaves behind.
_WRITTEN = re.compile(
    r"adapter_config\.json|adapter_model\.safetensors|model(-\d{5}-of-\d{5})?\.safetensors"
    r"|model\.safetensors\.index\.json|\.model\.safetensors\.index\.json\.partial|\.tmp\w{6}"
)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _delete_version(folder: Path) -> None:
    """Anything that zerotune does not write stays, and with it the folder."""
    if folder.is_symlink():
        return
    for file in disk.contents(folder):
        if _WRITTEN.fullmatch(file.name) and file.is_file():
            file.unlink(missing_ok=True)
    _remove_if_empty(folder)


class Version(NamedTuple):
    """The policy's weights at one moment."""

    number: int
    name: str
    """The adapter's name on the server, or the label of the weights. No other version of any run has it."""
    folder: Path

    def delete(self) -> None:
        """Delete its files."""
        _delete_version(self.folder)


class Series:
    """The versions of one start of a command. Only the first rank writes and deletes them."""

    def __init__(self, output: Path, name: str) -> None:
        self.name = name
        # The server has another working directory.
        self.folder = output.absolute() / ownership.SAMPLER_WEIGHTS / name
        self.live_lock = FileLock(self.folder / _LIVE_LOCK, blocking=False, thread_local=False)

    @staticmethod
    def new_name() -> str:
        """It is random, so that runs that share a server never take each other's weights for their own."""
        return PREFIX + secrets.token_hex(6)

    def version(self, number: int) -> Version:
        """The version with this number, which need not exist yet."""
        return Version(number, f"{self.name}-{number}", self.folder / str(number))

    def number_of(self, name: str) -> int | None:
        """None if the name is not that of a version in this series."""
        series, _, number = name.rpartition("-")
        if series != self.name:
            return None
        return int(number)

    def create(self, version: Version) -> None:
        """Make the version's folder, and mark the series as live until this process ends, however it ends."""
        with disk.writing(version.folder):
            version.folder.mkdir(parents=True)
        if not self.live_lock.is_locked:
            with contextlib.suppress(OSError):  # Some file systems have no locks.
                self.live_lock.acquire()

    def reload_lock(self) -> FileLock:
        """A lock among the ranks, which does not block."""
        return FileLock(self.folder / _RELOAD_LOCK, blocking=False)

    def delete(self) -> None:
        """Delete all versions, and the folders that this leaves empty."""
        for path in disk.contents(self.folder):
            if path.name.isdecimal():
                _delete_version(path)
        self.live_lock.release(force=True)
        for lock in (_LIVE_LOCK, _RELOAD_LOCK):
            (self.folder / lock).unlink(missing_ok=True)
        _remove_if_empty(self.folder)
        _remove_if_empty(self.folder.parent)


def leftovers(output: Path, owns_output: bool) -> Iterator[Series]:
    """The series of commands that were killed. `zerotune evaluate` may run beside training, in the same folder."""
    for folder in disk.contents(output / ownership.SAMPLER_WEIGHTS):
        if not _SERIES.fullmatch(folder.name) or folder.is_symlink() or not folder.is_dir():
            continue
        series = Series(output, folder.name)
        try:
            series.live_lock.acquire()
        except Timeout:
            continue
        except OSError:  # Without locks nothing shows which series are live, so only the run itself cleans up.
            if not owns_output:
                continue
        yield series
