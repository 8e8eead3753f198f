"""Upload an export to the Hugging Face Hub."""

import contextlib
import fnmatch
from collections.abc import Iterator
from pathlib import Path

from zerotune import console, ownership
from zerotune.errors import UserError, ZerotuneError, first_line

_WEIGHTS = ("model*.safetensors", "model.safetensors.index.json", "adapter_model.safetensors", "adapter_config.json")
NO_TOKEN = "--push_to_hub needs a Hugging Face token: run `hf auth login`, or set HF_TOKEN."


def has_token() -> bool:
    """Whether anyone is logged in."""
    from huggingface_hub import get_token

    return get_token() is not None


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = getattr(error, "server_message", None) or first_line(error)
        raise ZerotuneError(f"--push_to_hub cannot {what}: {reason.rstrip('.')}.") from None


def repository(name: str, is_private: bool) -> str:
    """Create the repository unless it exists, and return its full id."""
    from huggingface_hub import HfApi

    if not has_token():
        raise UserError(NO_TOKEN)
    with _explained(f"create the repository {name}"):
        return str(HfApi().create_repo(name, private=is_private, exist_ok=True).repo_id)


def push(folder: Path, repository: str) -> None:
    """Upload the export's own files in one commit. That also removes earlier weights, which could be loaded instead."""
    from huggingface_hub import HfApi

    api, origin, present = HfApi(), ownership.read_origin(folder), []
    ours = [*origin["files"], ownership.ORIGIN] if origin and "files" in origin else None
    with contextlib.suppress(Exception):  # A new repository may have no revision yet.
        present = [file.rfilename for file in api.model_info(repository).siblings or ()]
    stale = [name for pattern in _WEIGHTS for name in fnmatch.filter(present, pattern) if not (folder / name).exists()]
    with _explained(f"upload {folder} to {repository}"):
        api.upload_folder(
            repo_id=repository,
            folder_path=folder,
            allow_patterns=ours,
            delete_patterns=stale or None,
            commit_message="Upload a model trained with zerotune",
        )
    console.say(f"Uploaded {folder} to {api.endpoint}/{repository}")
