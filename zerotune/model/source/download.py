"""Fetch a model's weights from the hub ahead of loading them, since loading runs under NCCL's timeout."""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path

from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME
from transformers.utils.hub import cached_file, get_checkpoint_shard_files

from zerotune import console
from zerotune.errors import UserError, first_line
from zerotune.options.resolved import ModelSpec

# Each list is in the order in which the loader looks for the files.
_MODEL_FILES = (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME)
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


def is_hub_id(name: str) -> bool:
    """Whether the name can be a repository's on the hub, and is no file or folder here."""
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII)) and not Path(name).exists()


def current_commit(name: str, revision: str | None) -> str | None:
    """The commit that a hub repository's revision is at, or offline was last seen at. Loading reports any error."""
    for file in ("config.json", "adapter_config.json", "tokenizer_config.json"):
        with contextlib.suppress(OSError, ValueError):
            path = cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)
            if path:
                return Path(path).parent.name  # The cache keeps each commit's files in a folder of that name.
    return None


def _fetch(name: str, revision: str | None, files: Sequence[str], local_files_only: bool) -> list[Path]:
    """Fetch the first of the files that exists or, if it is an index, the shards that it lists."""
    for file in files:
        path = cached_file(
            name,
            file,
            revision=revision,
            local_files_only=local_files_only,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
        if path and file.endswith(".index.json"):
            shards, _ = get_checkpoint_shard_files(name, path, revision=revision, local_files_only=local_files_only)
            return list(map(Path, shards))
        if path:
            return [Path(path)]
    return []


def has_weights_here(name: str, revision: str | None, files: Sequence[str] = _MODEL_FILES) -> bool:
    """Whether they are in this folder or in the hub's cache."""
    with contextlib.suppress(OSError, ValueError):  # Some shards are missing.
        return bool(_fetch(name, revision, files, local_files_only=True))
    return False


def weight_files(name: str, revision: str | None, files: Sequence[str] = _MODEL_FILES) -> list[Path]:
    """The files that hold the weights of a folder or a hub model, downloaded if need be."""
    if not (Path(name).is_dir() or has_weights_here(name, revision, files)):
        console.say(f"Downloading the weights of {name}")
    try:
        return _fetch(name, revision, files, local_files_only=False)
    except Exception as error:
        action = "loaded" if Path(name).is_dir() else "downloaded"
        raise UserError(f"the weights of {name} cannot be {action}: {first_line(error)}") from None


def download_weights(spec: ModelSpec) -> None:
    """Put the model's and the adapter's weights into the hub's cache, with the hub's progress bar on a terminal."""
    if not spec.random_init:
        weight_files(spec.name, spec.revision, _MODEL_FILES)
    if spec.stored_lora:
        weight_files(spec.stored_lora, spec.pinned(spec.stored_lora), ADAPTER_FILES)
