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

# Python has no wrapper for renameat2, nor these constants from Linux's fcntl.h and fs.h.
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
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
        reason = getattr(error, "strerror", None) or first_line(error)
        raise WriteFailed(
            f"cannot write {what}: {reason}. Earlier checkpoints are "
            "intact: make room or fix the folder's permissions, and run the same command again."
        ) from error


def flush(path: Path) -> None:
    """Force a file's content, or a folder's list of names, to the disk."""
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
        temporary = temporary_name(path)
        try:
            with temporary.open("wb") as file:
                yield file
            # Without the flush, a power cut could keep the rename and lose the content.
            flush(temporary)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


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


def _inert(cell: object) -> object:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front, which keeps it text."""
    if not isinstance(cell, str):
        return cell
    if cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r")):
        return f"'{cell}"
    return cell


def as_csv(rows: Sequence[Sequence[object]]) -> bytes:
    """The bytes of a CSV file that is safe to open in a spreadsheet. The first row is the header."""
    text = io.StringIO()
    csv.writer(text).writerow(rows[0])
    # Text is quoted, so that a spreadsheet that splits on semicolons finds no formula after one either.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    for row in rows[1:]:
        writer.writerow([_inert(cell) for cell in row])
    return text.getvalue().encode(errors="replace")


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths atomically. Returns False where the C library or the file system cannot."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 is None:
        return False
    status: int = renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE)
    return status == 0


def contents(folder: Path) -> list[Path]:
    """What a folder holds, apart from what a file system or an interrupted write leaves in an empty one."""
    ignored = ("lost+found", temporary_name(folder.resolve()).name)
    if not folder.is_dir():
        return []
    return [path for path in folder.iterdir() if path.name not in ignored]


def is_occupied(path: Path) -> bool:
    """Whether there is anything at the path other than an empty folder."""
    if path.is_dir():
        return bool(contents(path))
    return path.exists()


def _must_stay(folder: Path) -> bool:
    """A mount point cannot be renamed, and an empty folder may have permissions that someone chose for it."""
    is_mounted = str(folder) in {partition.mountpoint for partition in psutil.disk_partitions(all=True)}
    return folder.is_dir() and (is_mounted or not contents(folder) or not os.access(folder.parent, os.W_OK))


def _replace_contents(folder: Path, new: Path, marker: str) -> None:
    """Empty the folder, and move the files of `new` into it."""
    for stale in contents(folder):
        if stale.is_dir():
            shutil.rmtree(stale)
        else:
            stale.unlink()
    # The marker is moved last, because it says that the folder is complete.
    for written in sorted(new.iterdir(), key=lambda file: file.name == marker):
        written.rename(folder / written.name)
    flush(folder)


def _swap_in(path: Path, new: Path, old: Path) -> None:
    """Give `new` the name `path`. A folder that had this name is then at `new` or at `old`."""
    is_exchanged = path.exists() and _exchange(new, path)
    if not is_exchanged:
        if path.exists():
            path.rename(old)
        rename(new, path)
    flush(path.parent)


@contextlib.contextmanager
def replacing_folder(path: Path, marker: str) -> Iterator[Path]:
    """The atomic write of a folder. What is in `path` when the block ends is deleted. A symbolic link is followed.

    Where two folders cannot be swapped, `path` is briefly absent. Where it must stay, the files are moved in one by
    one, and it is complete once it has the file `marker`.
    """
    path = path.resolve()
    in_place = _must_stay(path)
    new = temporary_name(path)
    if in_place:
        new = path / new.name
    old = path.with_name(f".{path.name}.old")
    try:
        with writing(path):
            for leftover in (new, old):
                shutil.rmtree(leftover, ignore_errors=True)
            new.mkdir(parents=True)
            yield new
            for written in (*new.rglob("*"), new):
                flush(written)
            if in_place:
                _replace_contents(path, new, marker)
            else:
                _swap_in(path, new, old)
    finally:
        shutil.rmtree(new, ignore_errors=True)
        if path.exists():  # Otherwise a swap has failed half-way, and `old` may be the only copy.
            shutil.rmtree(old, ignore_errors=True)


def unused_name(path: Path) -> Path:
    """`path`, or the first of path_2, path_3 and so on that is free. A file keeps its suffix."""
    candidate = path
    count = 1
    while os.path.lexists(candidate):
        count += 1
        candidate = path.with_stem(f"{path.stem}_{count}")
    return candidate
