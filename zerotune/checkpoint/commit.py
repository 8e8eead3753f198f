"""Write a checkpoint's files under a temporary name, and give the folder its name once all ranks have finished."""

import shutil
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from zerotune import disk, ownership
from zerotune.checkpoint import stored
from zerotune.checkpoint.folder import STORAGE_TRIAL
from zerotune.distributed.ranks import Ranks
from zerotune.errors import UserError, WriteFailed, ZerotuneError
from zerotune.formats import Listing


def _write(folder: Path, name: str, pieces: Iterable[memoryview]) -> Listing:
    """Write and flush a file, and return its entry in the manifest. It is hashed on the way, and never read back."""
    path = folder / name
    digest = xxhash.xxh3_128()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb", buffering=0) as file:
        for piece in pieces:
            digest.update(piece)
            disk.write_past_cache(file, piece)
    disk.flush(path)
    return {name: {"bytes": path.stat().st_size, "xxh3_128": digest.hexdigest()}}


def _publish(path: Path, listing: Listing, shared: Mapping[str, bytes]) -> None:
    """Add the shared files and the manifest to the ranks' files, and give the folder its name."""
    partial = disk.temporary_name(path)
    missing = [name for name in listing if not (partial / name).exists()]
    if missing:
        raise UserError(
            f"the first rank cannot see {missing[0]}: --output_dir must be on storage that all nodes share."
        )
    with disk.writing(path):
        for name, content in shared.items():
            listing |= _write(partial, name, [memoryview(content)])
        # The manifest is written last, because the next start takes it as the sign that the save had finished.
        disk.write_json(partial / stored.MANIFEST, {"format_version": stored.FORMAT_VERSION, "files": listing})
        # Flushing a file does not flush its name, which belongs to its folder.
        folders = {(partial / name).parent for name in listing}
        for folder in folders:
            disk.flush(folder)
    try:
        ownership.move_aside(path)
        disk.rename(partial, path)
        disk.flush(path.parent)
    except OSError as error:
        raise WriteFailed(
            f"cannot rename {partial} to {path.name}: {error.strerror}. The checkpoint is complete, and the same "
            "command resumes from it once the storage can rename a folder."
        ) from error


def commit(path: Path, ranks: Ranks, pieces: Iterable[Tensor], shared: Mapping[str, bytes]) -> None:
    """All ranks call this, each with the `pieces` of its own file on the host. The first writes the `shared` files."""
    partial = disk.temporary_name(path)
    try:
        with ranks.together(), disk.writing(path):
            # This must stay lazy, because a streamed piece is valid only until the next one is asked for.
            on_host = (piece.numpy().data for piece in pieces)
            local_listing = _write(partial, f"rank_{ranks.index}.safetensors", on_host)
        # Every rank's file is on disk by now. The first rank needs their checksums for the manifest.
        listing: Listing = {}
        for rank_listing in ranks.gather(local_listing):
            listing |= rank_listing
        ranks.on_first(lambda: _publish(path, listing, shared))
    except ZerotuneError:
        # On a full disk, this leaves the room as it was. A folder with its manifest is kept for the next start.
        if ranks.is_first and not (partial / stored.MANIFEST).exists():
            shutil.rmtree(partial, ignore_errors=True)
        raise


def check_storage(output: Path, ranks: Ranks) -> None:
    """Commit a tiny checkpoint on all ranks, so that storage which cannot take one is found before any training."""
    # A new name each time, because a node of a network file system may remember what an earlier one stood for.
    trial = output / ranks.on_first(lambda: f"{STORAGE_TRIAL}{uuid.uuid4().hex[:8]}")
    try:
        commit(trial, ranks, [torch.zeros(1, dtype=torch.uint8)], {})
    except WriteFailed as error:
        # The message has the form "cannot write PATH: REASON. ADVICE", and its advice does not fit here.
        reason = str(error).partition(": ")[2].partition(". ")[0]
        refusal = UserError(
            f"--output_dir {output} cannot take a checkpoint, which is written, flushed and then renamed as a folder: "
            f"{reason}. A mounted bucket may not rename folders. Choose a local disk or a shared file system."
        )
        refusal.on_all_ranks = True
        raise refusal from None
    finally:
        if ranks.is_first:
            for leftover in (trial, disk.temporary_name(trial)):
                shutil.rmtree(leftover, ignore_errors=True)
