"""Data sets on the hub. One rank of a node asks what there is, and a split is downloaded only when it is read."""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash
from filelock import FileLock

from zerotune import console, disk
from zerotune.errors import UserError, ZerotuneError, first_line
from zerotune.formats import Json

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset


def _cache_path(*key: object) -> Path:
    return disk.cache_folder() / "hub" / xxhash.xxh3_128_hexdigest(json.dumps(key).encode())


def config_hint(error: Exception) -> str:
    """A sentence to add to an error of `datasets` that is about a missing or unknown config, or else nothing."""
    if "config" in str(error).lower():
        return " Choose a config with SOURCE::config=NAME."
    return ""


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except ZerotuneError:
        raise
    except Exception as error:
        raise UserError(
            f"the data set {name} is not a file or folder here, and cannot be loaded from the hub: "
            f"{first_line(error)}{config_hint(error)}"
        ) from None


@dataclass(frozen=True)
class HubRevision:
    """One config of a data set at one commit, which fixes its content."""

    name: str
    config: str | None
    commit: str
    file_counts: dict[str, int]
    """The number of files in each split."""

    def _load(self, split: str, files: slice) -> "Dataset":
        import datasets

        # `datasets` names its cache for the whole config, so a part of one needs a cache folder of its own.
        folder = _cache_path(self.name, self.config, self.commit, split, files.start, files.stop)
        with _explained(self.name):
            builder = datasets.load_dataset_builder(self.name, self.config, revision=self.commit, cache_dir=str(folder))
            all_files = builder.config.data_files
            if all_files:  # Offline, the builder reads that folder, and lists no files.
                builder.config.data_files = type(all_files)({split: all_files[split][files]})
            # The checks expect every split and every file, and only some are downloaded.
            builder.download_and_prepare(verification_mode="no_checks")
            return builder.as_dataset(split)

    def streamed(self, split: str) -> "IterableDataset":
        """The split, to be read over HTTP without a copy on disk."""
        import datasets

        with _explained(self.name):
            return datasets.load_dataset(self.name, self.config, split=split, revision=self.commit, streaming=True)

    def tables(self, split: str, gradually: bool) -> Iterator["Dataset"]:
        """The split as `datasets.Dataset`s. For a reader that may stop early, they hold 1, 2, 4, ... of its files."""
        count = self.file_counts[split]
        start = 0
        while start < count:
            stop = min(count, 2 * start + 1) if gradually else count
            yield self._load(split, slice(start, stop))
            start = stop


def _ask(name: str, config: str | None, revision: str | None) -> HubRevision | None:
    import datasets

    builder = datasets.load_dataset_builder(name, config, revision=revision)
    if not builder.config.data_files:  # The hub is out of reach, and `datasets` has the whole data set in its cache.
        return None
    counts = {str(split): len(files) for split, files in builder.config.data_files.items()}
    # The base path has the form hf://datasets/NAME@COMMIT, perhaps with a folder after it.
    commit = builder.base_path.rpartition("@")[2].partition("/")[0]
    return HubRevision(name, config, commit, counts)


@contextlib.contextmanager
def _tolerating_an_outage(name: str) -> Iterator[None]:
    """`datasets` raises ConnectionError where it is offline, and passes on the hub's own errors."""
    from huggingface_hub.errors import HfHubHTTPError

    try:
        yield
    except ConnectionError:
        pass
    except HfHubHTTPError as error:
        status = error.response.status_code
        if status != HTTPStatus.TOO_MANY_REQUESTS and status < HTTPStatus.INTERNAL_SERVER_ERROR:
            raise
        console.notice(f"the hub answers with status {status}, so {name} is read at the commit that was last seen here")


def _read_record(record: Path) -> Json:
    return json.loads(record.read_bytes()) if record.exists() else {}


def _refreshed_record(record: Path, name: str, config: str | None, revision: str | None) -> Json:
    """Ask the hub and record its answer. If there is no answer, the record stays as it was."""
    asked_at = time.time()
    with FileLock(record.with_suffix(".lock")):
        seen = _read_record(record)
        # The ranks that waited for the lock take the answer that the first has just got.
        if asked_at <= seen.get("time", 0) <= time.time():
            return seen
        # An outage can only be tolerated if there is an earlier answer to fall back on.
        with _tolerating_an_outage(name) if seen else contextlib.nullcontext():
            snapshot = _ask(name, config, revision)
            if snapshot:
                seen = {"time": time.time(), "snapshot": asdict(snapshot)}
                disk.write_json(record, seen)
        return seen


def look_up(name: str, config: str | None, revision: str | None) -> HubRevision | None:
    """The revision's current commit or, offline, the last one seen. None leaves it to the cache of `datasets`."""
    record = _cache_path(name, config, revision).with_suffix(".json")
    # A read-only cache holds the recorded commit, and cannot take a newer one.
    is_read_only = record.exists() and not os.access(record.parent, os.W_OK)
    with _explained(name):
        seen = _read_record(record) if is_read_only else _refreshed_record(record, name, config, revision)
        if seen:
            return HubRevision(**seen["snapshot"])
    if revision:
        raise UserError(f"the hub cannot be reached, and revision {revision} of {name} has not been read here before.")
    return None
