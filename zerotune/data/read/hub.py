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

if TYPE_CHECKING:
    from datasets import Dataset


def _cache_path(*key: object) -> Path:
    return disk.cache_folder() / "hub" / xxhash.xxh3_128_hexdigest(json.dumps(key).encode())


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except ZerotuneError:
        raise
    except Exception as error:
        hint = " Choose a config with SOURCE::config=NAME." if "config" in str(error).lower() else ""
        raise UserError(
            f"the data set {name} is not a file or folder here, and cannot be loaded from the hub: "
            f"{first_line(error)}{hint}"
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
            if every_file := builder.config.data_files:  # Offline, the builder reads that folder, and lists no files.
                builder.config.data_files = type(every_file)({split: every_file[split][files]})
            builder.download_and_prepare(verification_mode="no_checks")
            return builder.as_dataset(split)

    def tables(self, split: str, gradually: bool) -> Iterator["Dataset"]:
        """The split as `datasets.Dataset`s. For a reader that may stop early, they hold 1, 2, 4, ... of its files."""
        start, count = 0, self.file_counts[split]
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
    return HubRevision(name, config, builder.base_path.rpartition("@")[2].partition("/")[0], counts)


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


def look_up(name: str, config: str | None, revision: str | None) -> HubRevision | None:
    """The revision's current commit or, offline, the last one seen. None leaves it to the cache of `datasets`."""
    record, asked_at = _cache_path(name, config, revision).with_suffix(".json"), time.time()
    is_read_only = record.exists() and not os.access(record.parent, os.W_OK)  # The recorded commit is what it holds.
    with _explained(name), contextlib.nullcontext() if is_read_only else FileLock(record.with_suffix(".lock")):
        seen = json.loads(record.read_bytes()) if record.exists() else {}
        # The ranks that waited for the lock take the answer that the first has just got.
        if not is_read_only and not asked_at <= seen.get("time", 0) <= time.time():
            with _tolerating_an_outage(name) if seen else contextlib.nullcontext():
                if snapshot := _ask(name, config, revision):
                    disk.write_json(record, seen := {"time": time.time(), "snapshot": asdict(snapshot)})
        if seen:
            return HubRevision(**seen["snapshot"])
    if revision:
        raise UserError(f"the hub cannot be reached, and revision {revision} of {name} has not been read here before.")
    return None
