"""Fetch a model's weights from the hub ahead of loading them, since loading runs under NCCL's timeout."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME
from transformers.utils.hub import cached_file, get_checkpoint_shard_files

from zerotune import console
from zerotune.errors import UserError, first_line
from zerotune.options import Options

# Each list is in the order in which the loader looks for the files.
_MODEL_FILES = (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME)
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


def _fetch(name: str, revision: str | None, files: Sequence[str], local_files_only: bool) -> bool:
    """Fetch the first of the files that exists, with the shards that it lists. Returns whether there was one."""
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
            get_checkpoint_shard_files(name, path, revision=revision, local_files_only=local_files_only)
        if path:
            return True
    return False


def _download(name: str, revision: str | None, files: Sequence[str]) -> None:
    if Path(name).is_dir():
        return
    is_cached = False
    with contextlib.suppress(OSError):  # Some shards are missing.
        is_cached = _fetch(name, revision, files, local_files_only=True)
    if not is_cached:
        console.say(f"Downloading the weights of {name}")
    try:
        _fetch(name, revision, files, local_files_only=False)
    except Exception as error:
        raise UserError(f"the weights of {name} cannot be downloaded: {first_line(error)}") from None


def download_weights(options: Options) -> None:
    """Put the model's and the adapter's weights into the hub's cache, with the hub's progress bar on a terminal."""
    if not options.random_init:
        _download(str(options.model_name), options.model_revision, _MODEL_FILES)
    if options.load_lora_from:
        _download(options.load_lora_from, None, _ADAPTER_FILES)
