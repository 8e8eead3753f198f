"""Writes that survive a kill or a power cut: written under a temporary name, flushed, then renamed."""

import contextlib
import csv
import ctypes
import errno
import fcntl
import hashlib
import io
import json
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import platformdirs
import psutil
import xxhash
from safetensors import SafetensorError

from zerotune.errors import WriteFailed, first_line

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_RENAME_PAUSES = (0.1, 0.5, 2.0)


def user_path(text: str | os.PathLike[str]) -> Path:
    """Expand a leading ~ as a shell does. `Path.expanduser` fails on a name such as ~$data.csv."""
    return Path(os.path.expanduser(text))


def cache_folder() -> Path:
    """Where tokenized data is kept."""
    return user_path(os.environ.get("ZEROTUNE_CACHE") or platformdirs.user_cache_dir("zerotune"))


@contextlib.contextmanager
def writing(what: Path) -> Iterator[None]:
    """Turn a failed write into a message."""
    try:
        yield
    except Exception as error:
        # safetensors and tokenizers report the system's error in their own types, the latter a bare Exception.
        if not (isinstance(error, OSError | SafetensorError) or "(os error" in str(error)):
            raise
        raise WriteFailed(
            f"cannot write {what}: {getattr(error, 'strerror', None) or first_line(error)}. Earlier checkpoints are "
            "intact: make room or fix the folder's permissions, and run the same command again."
        ) from error


def flush(path: Path) -> None:
    """A file's content, or a folder's list of names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:  # Some network and FUSE file systems cannot flush a folder, and need not.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS) or not path.is_dir():
            raise
    finally:
        os.close(descriptor)


def rename(source: Path, target: Path) -> None:
    """Rename a finished folder. Network storage may fail for a moment, or report a failure although it has renamed."""
    for pause in _RENAME_PAUSES:
        with contextlib.suppress(OSError):
            source.rename(target)
        if target.exists() and not source.exists():
            return
        time.sleep(pause)
    source.rename(target)


def write_past_cache(file: io.FileIO, data: memoryview) -> None:
    """Direct I/O spares the CPU a copy, and keeps a checkpoint from filling the page cache with dirty pages.

    The kernel refuses it on some file systems, and for data that is not whole, aligned pages, such as a file's end.
    """
    while data:
        try:
            fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
            written = os.write(file.fileno(), data)
        except OSError:
            fcntl.fcntl(file, fcntl.F_SETFL, 0)
            written = os.write(file.fileno(), data)
        data = data[written:]


def checksum(path: Path) -> str:
    """The XXH3-128 checksum of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def temporary_name(path: Path) -> Path:
    """The hidden name under which a file or folder is written before it is renamed to `path`."""
    return path.with_name(f".{path.name}.partial")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """The atomic write of a file: `path` has its old content or all of the new, whenever the process ends."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary_name(path).open("wb") as file:
                yield file
            flush(temporary_name(path))
            temporary_name(path).replace(path)
        finally:
            temporary_name(path).unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    """Write a file atomically."""
    with replacing(path) as file:
        file.write(content)


def link_or_copy(source: Path, target: Path) -> None:
    """A hard link takes no space, but needs one file system that supports it."""
    try:
        target.hardlink_to(source)
    except OSError:
        shutil.copyfile(source, target)


def as_json(value: object) -> bytes:
    """The value as the bytes of an indented JSON file."""
    return json.dumps(value, indent=2).encode() + b"\n"


def write_json(path: Path, value: object) -> None:
    """Write a JSON file atomically."""
    write_bytes(path, as_json(value))


def as_csv(rows: Sequence[Sequence[object]]) -> bytes:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front, which keeps it text."""

    def inert(cell: object) -> object:
        risky = isinstance(cell, str) and (
            cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
        )
        return f"'{cell}" if risky else cell

    text = io.StringIO()
    # Quoted, so that a spreadsheet that splits on semicolons finds no formula after one either.
    csv.writer(text).writerow(rows[0])
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows([inert(cell) for cell in row] for row in rows[1:])
    return text.getvalue().encode(errors="replace")


def _exchange(first: Path, second: Path) -> bool:
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0


def contents(folder: Path) -> list[Path]:
    """What a folder holds, apart from what a file system or an interrupted write leaves in an empty one."""
    ignored = ("lost+found", temporary_name(folder.resolve()).name)
    return [path for path in folder.iterdir() if path.name not in ignored] if folder.is_dir() else []


def is_occupied(path: Path) -> bool:
    """Whether there is anything at the path other than an empty folder."""
    return bool(contents(path)) if path.is_dir() else path.exists()


def _must_stay(folder: Path) -> bool:
    """A mount point cannot be renamed, and an empty folder may have permissions that someone chose for it."""
    is_mounted = str(folder) in {partition.mountpoint for partition in psutil.disk_partitions(all=True)}
    return folder.is_dir() and (is_mounted or not contents(folder) or not os.access(folder.parent, os.W_OK))


@contextlib.contextmanager
def replacing_folder(path: Path, marker: str) -> Iterator[Path]:
    """The atomic write of a folder. What is in `path` when the block ends is deleted. A symbolic link is followed.

    Where two folders cannot be swapped, `path` is briefly absent. Where it must stay, the files are moved in one by
    one, and it is complete once it has the file `marker`.
    """
    path = path.resolve()
    in_place = _must_stay(path)
    new, old = (
        path / temporary_name(path).name if in_place else temporary_name(path),
        path.with_name(f".{path.name}.old"),
    )
    try:
        with writing(path):
            for leftover in (new, old):
                shutil.rmtree(leftover, ignore_errors=True)
            new.mkdir(parents=True)
            yield new
            for written in (*new.rglob("*"), new):
                flush(written)
            if in_place:
                for stale in contents(path):
                    shutil.rmtree(stale) if stale.is_dir() else stale.unlink()
                for written in sorted(new.iterdir(), key=lambda file: file.name == marker):
                    written.rename(path / written.name)
            elif not (path.exists() and _exchange(new, path)):
                if path.exists():
                    path.rename(old)
                rename(new, path)
            flush(path if in_place else path.parent)
    finally:
        for leftover in (new, old) if path.exists() else (new,):
            shutil.rmtree(leftover, ignore_errors=True)


def unused_name(path: Path) -> Path:
    """`path`, or the first of path_2, path_3 and so on that is free. A file keeps its suffix."""
    names = (path if count == 1 else path.with_stem(f"{path.stem}_{count}") for count in range(1, 1 << 30))
    return next(name for name in names if not os.path.lexists(name))
