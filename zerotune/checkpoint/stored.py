"""A checkpoint on disk: its manifest, its state, and whether it is intact."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import xxhash

from zerotune import disk, ownership
from zerotune.errors import UserError
from zerotune.formats import CheckpointState, EvaluatedState, Listing, Manifest
from zerotune.migration.records import upgraded

FORMAT_VERSION = 1
EXPORT_SHARD_GIB = 4
MANIFEST = "manifest.json"
STATE = "state.json"
DESCRIPTION = "model"
EXAMPLES = "examples.safetensors"
CARRIED_OVER = "carried_over.json"
"""What the objective needs for the next step, such as episodes that it trains on again."""
STREAM = "stream.json"
ADAPTER_CONFIG = "adapter_config.json"
SOURCE_KEYS = "source_keys.json"
SOURCE_DTYPES = "source_dtypes.json"
ALIASES = "aliases.json"
STARTING_VALUES = "starting_values.safetensors"


class Damaged(Exception):
    """A checkpoint's manifest cannot be read."""


def _digest(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


@dataclass(frozen=True)
class Checkpoint:
    """A step_N folder. Nothing is read from it until a method asks."""

    path: Path

    @property
    def step(self) -> int:
        return int(self.path.name.removeprefix("step_"))

    @property
    def is_ours(self) -> bool:
        """Whether zerotune wrote it, intact or not. Another program's folder of this name is left alone."""
        described = (self.path / DESCRIPTION).is_dir() and (self.path / MANIFEST).exists()
        return described or (self.path / "rank_0.safetensors").exists()

    @property
    def holds_adapter(self) -> bool:
        return (self.path / DESCRIPTION / ADAPTER_CONFIG).exists()

    def is_in(self, folder: Path) -> bool:
        """Whether it lies directly in this output folder."""
        return self.path.resolve().parent == folder.resolve()

    def _manifest(self) -> Manifest:
        try:
            manifest: Manifest = json.loads((self.path / MANIFEST).read_bytes())
            version = int(manifest["format_version"])
            files = dict(manifest["files"])
            is_complete = STATE in files and all({"bytes", "xxh3_128"} <= set(entry) for entry in files.values())
            amendment = manifest.get("amendment")
            is_intact = amendment is None or _digest(amendment["content"]) == amendment["xxh3_128"]
        except (OSError, ValueError, KeyError, TypeError):
            raise Damaged(f"{MANIFEST} is missing or unreadable") from None
        if version > FORMAT_VERSION:
            raise UserError(f"{self.path} has format version {version}, from a later zerotune. Upgrade to open it.")
        # A checkpoint may come from anyone, so its manifest must not name a file outside its folder.
        if not is_complete or any(Path(name).is_absolute() or ".." in Path(name).parts for name in files):
            raise Damaged(f"{MANIFEST} is not a list of this checkpoint's files")
        if not is_intact:
            raise Damaged(f"{MANIFEST} does not match its checksum")
        return manifest

    def files(self) -> Listing:
        """The files that its manifest lists."""
        return dict(self._manifest()["files"])

    def amend(self, state: EvaluatedState, metrics: bytes) -> None:
        """Add what the evaluation of this step found after it was saved: keys of the state, and lines of metrics.

        They go into the manifest, because one file can be replaced atomically and several cannot.
        """
        content = {"state": state, "metrics": metrics.decode()}
        amendment = {"content": content, "xxh3_128": _digest(content)}
        disk.write_json(self.path / MANIFEST, self._manifest() | {"amendment": amendment})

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
        except OSError as error:  # A file that cannot be read may be intact, so it must not be skipped.
            raise UserError(f"cannot read {error.filename or self.path}: {error.strerror}.") from None
        return None

    def state(self) -> CheckpointState:
        """Its state.json, with the results of an evaluation that ended after the save."""
        amendment = self._manifest().get("amendment")
        state = json.loads((self.path / STATE).read_bytes())
        if amendment:
            state |= amendment["content"]["state"]
        return upgraded(state)

    def vocabulary_size(self) -> int:
        """The rows of its model's embeddings, or 0 if its config leaves that to a default."""
        config = json.loads((self.path / DESCRIPTION / "config.json").read_bytes())
        return int((config.get("text_config") or config).get("vocab_size") or 0)

    def metrics(self) -> bytes:
        """The lines of metrics.jsonl up to this step."""
        amendment = self._manifest().get("amendment")
        lines = (self.path / ownership.METRICS).read_bytes()
        if amendment:
            lines += amendment["content"]["metrics"].encode()
        return lines

    def delete(self) -> None:
        """Delete it. It is renamed first, so that a kill never leaves half of it looking like a checkpoint."""
        try:
            files = self.files()
        except Damaged:
            return
        if self.path.is_symlink():  # The user has moved it somewhere else to keep it.
            return
        # Nobody edits a rank's file, and reading it again would take as long as a save.
        rank_files = [name for name in files if name.startswith("rank_")]
        unchecked = [MANIFEST, disk.temporary_name(Path(MANIFEST)).name, *rank_files]
        ownership.move_out_foreign(self.path, files, unchecked)
        temporary = disk.temporary_name(self.path)
        shutil.rmtree(temporary, ignore_errors=True)
        self.path.rename(temporary)
        # On NFS a file that someone has open cannot go yet. The next start sweeps it up.
        shutil.rmtree(temporary, ignore_errors=True)


def checkpoints_in(folder: Path) -> list[Checkpoint]:
    """The checkpoints in an output folder, oldest first."""
    checkpoints = []
    for path in folder.glob("step_*"):
        checkpoint = Checkpoint(path)
        if re.fullmatch(r"step_[1-9][0-9]*", path.name) and checkpoint.is_ours:
            checkpoints.append(checkpoint)
    return sorted(checkpoints, key=lambda checkpoint: checkpoint.step)
