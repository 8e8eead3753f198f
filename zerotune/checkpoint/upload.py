"""Upload an export to the Hugging Face Hub."""

import contextlib
import functools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

from zerotune import console, disk, ownership
from zerotune.checkpoint.stored import ADAPTER_CONFIG
from zerotune.errors import UserError, ZerotuneError, first_line
from zerotune.redaction import without_secrets

if TYPE_CHECKING:
    from huggingface_hub import HfApi

_LARGEST_TO_COMPARE = 256 << 20
"""A larger file of an earlier upload is recognised by its name and size alone, and is not downloaded."""
_REMOVED_FILES_SHOWN = 10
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


def _without_local_paths(value: object, key: str = "") -> object:
    """A JSON value with only the last part of each path that a key for a name or a file holds."""
    if isinstance(value, dict):
        return {inner_key: _without_local_paths(item, inner_key) for inner_key, item in value.items()}
    if isinstance(value, list):
        return [_without_local_paths(item, key.removesuffix("s")) for item in value]
    if isinstance(value, str) and key.endswith(("name", "path", "_file")) and value.startswith(("/", "~", ".")):
        return Path(value).name
    return value


def _contents(folder: Path) -> dict[str, Path | bytes]:
    """The export's own files. Those that name a folder on this machine are sent without it."""
    origin = ownership.read_origin(folder)
    assert origin is not None
    listing = dict(origin.get("files") or ownership.list_files(folder))
    listing.pop(ownership.ORIGIN, None)
    contents: dict[str, Path | bytes] = {name: folder / name for name in listing}
    configs = [name for name in listing if name.endswith("config.json")]
    for name in configs:
        stored = json.loads((folder / name).read_bytes())
        public = _without_local_paths(stored)
        if public != stored:
            content = disk.as_json(public)
            contents[name] = content
            # The next upload recognises a file by this entry, so it must describe what is sent.
            listing[name] = {"bytes": len(content), "xxh3_128": xxhash.xxh3_128_hexdigest(content)}
    public_origin = _without_local_paths(origin | {"files": listing})
    return contents | {ownership.ORIGIN: disk.as_json(public_origin)}


def _present(api: "HfApi", repository: str, branch: str | None) -> dict[str, int]:
    """The size of each file in the repository."""
    from huggingface_hub import RepoFile
    from huggingface_hub.errors import EntryNotFoundError, RevisionNotFoundError

    with contextlib.suppress(RevisionNotFoundError, EntryNotFoundError):  # A new repository may be empty.
        entries = api.list_repo_tree(repository, recursive=True, revision=branch)
        return {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}
    return {}


def _uploaded_earlier(
    api: "HfApi", repository: str, branch: str | None, present: dict[str, int], candidates: set[str]
) -> set[str]:
    """Those of these files that the repository's zerotune.json lists, and that nobody has replaced since."""
    if ownership.ORIGIN not in present:
        return set()
    with tempfile.TemporaryDirectory() as temporary:
        download = functools.partial(api.hf_hub_download, repository, revision=branch, local_dir=temporary)
        origin = ownership.read_origin(Path(download(ownership.ORIGIN)).parent)
        if not origin:
            return set()
        ours = set()
        for name, entry in origin.get("files", {}).items():
            if name not in candidates or present[name] != entry["bytes"]:
                continue
            if entry["bytes"] > _LARGEST_TO_COMPARE or disk.checksum(Path(download(name))) == entry["xxh3_128"]:
                ours.add(name)
    return ours


def _adapts(folder: Path, repository: str) -> bool:
    """Whether the export is an adapter for the model in this very repository."""
    file = folder / ADAPTER_CONFIG
    return file.exists() and json.loads(file.read_bytes())["base_model_name_or_path"] == repository


def push(folder: Path, repository: str, branch: str | None = None) -> None:
    """Upload the export's own files in one commit, which also removes what is left of zerotune's previous upload."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    api = HfApi()
    url = without_secrets(f"{api.endpoint}/{repository}")
    console.say(f"Uploading {folder} to {url}")
    with _explained(f"upload {folder} to {repository}"):
        contents = _contents(folder)
        if branch not in (None, "main"):
            api.create_branch(repository, branch=str(branch), exist_ok=True)
        present = _present(api, repository, branch)
        others = present.keys() - contents.keys()
        stale: set[str] = set()
        if not _adapts(folder, repository):  # Otherwise the earlier upload is the base model that the adapter needs.
            stale = _uploaded_earlier(api, repository, branch, present, others)
    # transformers would load either of these in place of a whole model's new weights, or on top of them.
    in_the_way = [name for name in ("model.safetensors", ADAPTER_CONFIG) if name in others - stale]
    if in_the_way and ADAPTER_CONFIG not in contents:
        raise ZerotuneError(
            f"{repository} holds a {in_the_way[0]} that zerotune did not upload, which would be loaded and not the new "
            "model. Delete it there, or name another repository."
        )
    with _explained(f"upload {folder} to {repository}"):
        additions = [CommitOperationAdd(name, content) for name, content in contents.items()]
        deletions = [CommitOperationDelete(name) for name in sorted(stale)]
        api.create_commit(
            repository, [*deletions, *additions], commit_message="Upload a model trained with zerotune", revision=branch
        )
    message = f"Uploaded {folder} to {url}"
    if stale:
        names = console.some(sorted(stale)[:_REMOVED_FILES_SHOWN], len(stale))
        message += f", and removed the previous upload's {names}"
    console.say(message)
