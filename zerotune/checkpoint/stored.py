"""A checkpoint on disk: its manifest, its state, and whether it is whole."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zerotune import disk
from zerotune.errors import UserError

FORMAT_VERSION = 1
EXPORT_SHARD_GIB = 4
MANIFEST, STATE, DESCRIPTION = "manifest.json", "state.json", "model"


class Damaged(Exception):
    pass


def entry(folder: Path, path: Path) -> tuple[str, dict[str, Any]]:
    """Flush a finished file, and describe it for the manifest."""
    disk.flush(path)
    return path.relative_to(folder).as_posix(), {"bytes": path.stat().st_size, "xxh3_128": disk.checksum(path)}


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    @property
    def step(self) -> int:
        return int(self.path.name.removeprefix("step_"))

    @property
    def is_ours(self) -> bool:
        """Whether zerotune wrote it, whole or not. Another program's folder of this name is left alone."""
        described = (self.path / DESCRIPTION).is_dir() and (self.path / MANIFEST).exists()
        return described or (self.path / "rank_0.safetensors").exists()

    def is_in(self, folder: Path) -> bool:
        return self.path.resolve().parent == folder.resolve()

    def files(self) -> dict[str, dict[str, Any]]:
        try:
            manifest = json.loads((self.path / MANIFEST).read_bytes())
            version, files = int(manifest["format_version"]), dict(manifest["files"])
            whole = STATE in files and all({"bytes", "xxh3_128"} <= set(each) for each in files.values())
        except (OSError, ValueError, KeyError, TypeError):
            raise Damaged(f"{MANIFEST} is missing or unreadable") from None
        if version > FORMAT_VERSION:
            raise UserError(f"{self.path} has format version {version}, from a later zerotune. Upgrade to open it.")
        if not whole or any(Path(name).is_absolute() or ".." in Path(name).parts for name in files):
            raise Damaged(f"{MANIFEST} is not a list of this checkpoint's files")
        return files

    def fault(self, share: int = 0, shares: int = 1) -> str | None:
        """What is wrong with it, if anything. Ranks each check a share of the files."""
        try:
            for name, expected in list(self.files().items())[share::shares]:
                path = self.path / name
                if not path.is_file():
                    return f"{name} is missing"
                if path.stat().st_size != expected["bytes"]:
                    return f"{name} has {path.stat().st_size:,} bytes and should have {expected['bytes']:,}"
                if disk.checksum(path) != expected["xxh3_128"]:
                    return f"{name} does not match its checksum"
        except Damaged as error:
            return str(error)
        except OSError as error:  # unreadable is not damaged: passing over it would throw good work away
            raise UserError(f"cannot read {error.filename or self.path}: {error.strerror}.") from None
        return None

    def state(self) -> dict[str, Any]:
        return dict(json.loads((self.path / STATE).read_bytes()))

    def delete(self) -> None:
        """It loses its name first, so that a kill never leaves half of it looking like a checkpoint."""
        try:
            ours = {self.path / name for name in (*self.files(), MANIFEST)}
        except Damaged:
            return
        for path in [path for path in self.path.rglob("*") if path.is_file() and path not in ours]:
            kept = self.path.with_name(f"kept_from_{self.path.name}") / path.relative_to(self.path)  # the user's own
            kept.parent.mkdir(parents=True, exist_ok=True)
            path.rename(disk.unused_name(kept))
        shutil.rmtree(disk.aside(self.path), ignore_errors=True)
        # On NFS a file that someone has open cannot go yet. The next start sweeps it up.
        shutil.rmtree(self.path.rename(disk.aside(self.path)), ignore_errors=True)


def checkpoints_in(folder: Path) -> list[Checkpoint]:
    """Oldest first."""
    found = (Checkpoint(path) for path in folder.glob("step_*") if re.fullmatch(r"step_[1-9][0-9]*", path.name))
    return sorted((each for each in found if each.is_ours), key=lambda each: each.step)
