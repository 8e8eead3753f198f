"""Writes that survive a kill or a power cut: aside, flushed, then renamed."""

import contextlib
import csv
import ctypes
import hashlib
import io
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import xxhash
from safetensors import SafetensorError

from zerotune.errors import ZerotuneError, first_line

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "zerotune"
    return Path(os.environ.get("ZEROTUNE_CACHE") or default).expanduser()


@contextlib.contextmanager
def writing(what: Path) -> Iterator[None]:
    """Turn a failed write into a message."""
    try:
        yield
    except Exception as error:
        # safetensors and tokenizers report the system's error in their own types, the latter a bare Exception.
        if not (isinstance(error, OSError | SafetensorError) or "(os error" in str(error)):
            raise
        raise ZerotuneError(
            f"cannot write {what}: {getattr(error, 'strerror', None) or first_line(error)}. Earlier checkpoints are "
            "intact: make room or mend the folder's permissions, and run the same command again."
        ) from None


def flush(path: Path) -> None:
    """A file's content, or a folder's list of names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def aside(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with aside(path).open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        aside(path).replace(path)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as file:
        file.write(json.dumps(value, indent=2).encode() + b"\n")


def write_csv(path: Path, rows: Sequence[Sequence[object]]) -> None:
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
    with replacing(path) as file:
        file.write(text.getvalue().encode(errors="replace"))


def _exchange(first: Path, second: Path) -> bool:
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0


@contextlib.contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """`path` is always the old folder or the new, whole. Where two cannot be swapped, it is briefly absent."""
    new, old = aside(path), path.with_name(f".{path.name}.old")
    try:
        with writing(path):
            for leftover in (new, old):
                shutil.rmtree(leftover, ignore_errors=True)
            new.mkdir(parents=True)
            yield new
            for each in (*new.rglob("*"), new):
                flush(each)
            if not (path.exists() and _exchange(new, path)):
                if path.exists():
                    path.rename(old)
                new.rename(path)
            flush(path.parent)
    finally:
        for leftover in (new, old) if path.exists() else (new,):
            shutil.rmtree(leftover, ignore_errors=True)


def unused_name(path: Path) -> Path:
    """`path`, or the first of path_2, path_3 and so on that is free."""
    names = (path if count == 1 else path.with_name(f"{path.name}_{count}") for count in range(1, 1 << 30))
    return next(name for name in names if not name.exists())
