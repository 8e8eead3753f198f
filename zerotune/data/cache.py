"""The token cache. A file is tokenized once, and kept under a key of everything that went into the result."""

import contextlib
import functools
import gc
import json
from collections.abc import Callable, Iterator
from importlib import resources
from pathlib import Path

import psutil
import pyarrow as pa
import xxhash
from filelock import FileLock
from pydantic import TypeAdapter

from zerotune import console, disk
from zerotune.data import store
from zerotune.data.builder import ExampleBuilder
from zerotune.data.counts import Counts
from zerotune.data.images import files
from zerotune.errors import UserError, WriteFailed
from zerotune.plugins import Plugin

_COUNTS = TypeAdapter(Counts)
_TOKENIZING_CODE = ("preprocess", "data", "data/chat", "data/images", "data/read", "data/stream", "migration")


@functools.cache
def _own_source() -> str:
    """The cache needs no version number: any change to the code that fills it changes the key."""
    digest = xxhash.xxh3_64()
    for folder in _TOKENIZING_CODE:
        for file in sorted(resources.files("zerotune").joinpath(folder).iterdir(), key=str):
            if file.name.endswith(".py"):
                digest.update(file.read_bytes())
    return digest.hexdigest()


def _checksums(path: Path) -> bytes:
    return f"{disk.checksum(path)} {disk.checksum(path.with_suffix('.json'))}".encode()


@contextlib.contextmanager
def _collecting_only_new_objects() -> Iterator[None]:
    """Every few batches, the garbage collector would walk all the libraries' objects, for a quarter of the time."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _build(path: Path, name: str, builder: ExampleBuilder) -> None:
    with (
        _collecting_only_new_objects(),
        disk.replacing(path) as file,
        console.progress(f"Tokenizing {console.printable(name)}", None, " rows") as bar,
        pa.ipc.new_file(file, store.SCHEMA) as writer,
    ):
        for batch in builder.batches():
            writer.write_batch(batch)
            bar.update(builder.counts.rows - bar.n)
    disk.write_bytes(path.with_suffix(".json"), _COUNTS.dump_json(builder.counts))
    # The checksums are written last, so they also mark the entry as complete.
    disk.write_bytes(path.with_suffix(".xxh3"), _checksums(path))


def _counts(path: Path) -> Counts:
    return _COUNTS.validate_json(path.with_suffix(".json").read_bytes())


def _is_intact(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return path.with_suffix(".xxh3").read_bytes() == _checksums(path)
    return False


def _is_of_an_earlier_command(path: Path) -> bool:
    """Each command tries a failed download again, but its ranks must all take the first one's result."""
    return path.stat().st_mtime < psutil.Process().create_time()


def _has_same_images(path: Path, counts: Counts) -> bool:
    if not counts.image_rules:
        return True
    # A row that was skipped or dropped may now be usable.
    for file, stamp in counts.unused_images.items():
        if stamp == files.NOT_FETCHED:
            if _is_of_an_earlier_command(path):
                return False
        elif files.stamp_of(file) != stamp:
            return False
    return all(map(files.is_unchanged, store.Store(path, "").images()))


def _is_usable(path: Path, plugin: Plugin | None) -> bool:
    """Which files a preprocessor and the rows refer to shows only as they are read, so those are not in the key."""
    if not _is_intact(path):
        return False
    counts = _counts(path)
    return (plugin is None or plugin.sources.are_unchanged(counts.files_read)) and _has_same_images(path, counts)


def _fill(path: Path, name: str, plugin: Plugin | None, make_builder: Callable[[], ExampleBuilder]) -> None:
    """The first rank on a node to get here does the work. The others wait on a lock, which has no time-out."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if _is_usable(path, plugin):
            return
        if path.with_suffix(".xxh3").exists() and not _is_intact(path):
            console.notice(f"the token cache of {name} is damaged, and is built again")
        _build(path, name, make_builder())


def tokenized(
    folder: Path, inputs: object, name: str, plugin: Plugin | None, make_builder: Callable[[], ExampleBuilder]
) -> tuple[store.Store, Counts]:
    """The examples and counts of the file or split called `name`, from the cache in `folder`.

    `inputs` is all that decides them, as JSON. The folder must be writable only if they are missing.
    """
    key = json.dumps([_own_source(), inputs], sort_keys=True, default=str)
    path = folder / f"{xxhash.xxh3_128_hexdigest(key.encode())}.arrow"
    try:
        if not _is_usable(path, plugin):
            _fill(path, name, plugin, make_builder)
    except (OSError, WriteFailed) as error:
        raise UserError(
            f"cannot write the token cache in {folder}: {error.__cause__ or error}. "
            "Set ZEROTUNE_CACHE to another folder."
        ) from None
    return store.Store(path, name), _counts(path)
