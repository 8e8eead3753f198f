"""Write a checkpoint's files under a temporary name, and give the folder its name once all ranks have finished."""

import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

import xxhash
from torch import Tensor

from zerotune import disk, ownership
from zerotune.checkpoint import stored
from zerotune.distributed.ranks import Ranks
from zerotune.errors import ZerotuneError
from zerotune.formats import Listing


def _write(folder: Path, name: str, pieces: Iterable[memoryview]) -> Listing:
    """Write and flush a file, and return its entry in the manifest. It is hashed on the way, and never read back."""
    path, digest = folder / name, xxhash.xxh3_128()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb", buffering=0) as file:
        for piece in pieces:
            digest.update(piece)
            disk.write_past_cache(file, piece)
    disk.flush(path)
    return {name: {"bytes": path.stat().st_size, "xxh3_128": digest.hexdigest()}}


def _publish(path: Path, listing: Listing, shared: Mapping[str, bytes]) -> None:
    partial = disk.temporary_name(path)
    if missing := [name for name in listing if not (partial / name).exists()]:
        raise ZerotuneError(
            f"the first rank cannot see {missing[0]}: --output_dir must be on storage that all nodes share."
        )
    with disk.writing(path):
        for name, content in shared.items():
            listing |= _write(partial, name, [memoryview(content)])
        disk.write_json(partial / stored.MANIFEST, {"format_version": stored.FORMAT_VERSION, "files": listing})
        for folder in {(partial / name).parent for name in listing}:
            disk.flush(folder)
        ownership.move_aside(path)
        partial.rename(path)
        disk.flush(path.parent)


def commit(path: Path, ranks: Ranks, pieces: Iterable[Tensor], shared: Mapping[str, bytes]) -> None:
    """All ranks call this, each with the `pieces` of its own file on the host. The first writes the `shared` files."""
    try:
        with ranks.together(), disk.writing(path):
            on_host = (piece.numpy().data for piece in pieces)
            mine = _write(disk.temporary_name(path), f"rank_{ranks.index}.safetensors", on_host)
        listing = {name: entry for theirs in ranks.gather(mine) for name, entry in theirs.items()}
        ranks.on_first(lambda: _publish(path, listing, shared))
    except ZerotuneError:
        if ranks.is_first:  # On a full disk, this leaves the room as it was.
            shutil.rmtree(disk.temporary_name(path), ignore_errors=True)
        raise
