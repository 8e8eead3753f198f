"""A frozen tower's features on disk, so that the ranks of a node compute each image once.

They also serve a later pass over the same image: training after the reference pass or after sampling, and the next
epoch. The folder lasts only as long as the run.
"""

import contextlib
import fcntl
import os
import shutil
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from zerotune import disk

_SHARE_OF_FREE_SPACE = 0.05
MOST_BYTES = 32 << 30
_PENDING_WRITES = 16


def _locked(folder: Path, mode: int) -> int:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


@contextlib.contextmanager
def _after_deleting_unused(home: Path) -> Iterator[None]:
    """A running rank holds a lock on its folder, and the system drops that lock however the rank ends.

    In this block no other rank deletes, so it cannot take a folder that has just been made for an unused one.
    """
    home_lock = _locked(home, fcntl.LOCK_EX)
    try:
        for folder in disk.contents(home):
            with contextlib.suppress(OSError):
                descriptor = _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder, ignore_errors=True)
                os.close(descriptor)
        yield
    finally:
        os.close(home_lock)


def _leave(folder: Path, lock: int) -> None:
    os.close(lock)
    with contextlib.suppress(OSError), _after_deleting_unused(folder.parent):
        pass


def _parsed(content: bytes) -> Tensor | None:
    try:
        return safetensors.torch.load(content)["features"]
    except SafetensorError:  # The file is new, or its write has failed.
        return None


class FeatureCache:
    """If the disk refuses, features are computed again, and nothing else changes."""

    def __init__(self, name: str, local_ranks: int) -> None:
        """Caches with the same name share their files. Each rank deletes its oldest once it has its share of bytes."""
        self.folder = disk.cache_folder() / "features" / name
        self._leave: Callable[[], object] = lambda: None
        self._room = 0.0
        with contextlib.suppress(OSError):
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            with _after_deleting_unused(self.folder.parent):
                self.folder.mkdir(exist_ok=True)
                # A run that ends with an error never calls `close`.
                self._leave = weakref.finalize(self, _leave, self.folder, _locked(self.folder, fcntl.LOCK_SH))
            free = shutil.disk_usage(self.folder).free
            self._room = min(MOST_BYTES, _SHARE_OF_FREE_SPACE * free) / local_ranks
        self._written: deque[tuple[str, int]] = deque()
        self._writes: deque[Future[None]] = deque()
        self._writer = ThreadPoolExecutor(1, "feature-cache")

    def read(self, digest: str) -> Tensor | None:
        """An image's features on the host, if they have been written. Any thread may call this."""
        try:
            return _parsed((self.folder / digest).read_bytes())
        except OSError:
            return None

    def _write(self, file: BinaryIO, digest: str, features: Tensor, copied: torch.cuda.Event | None) -> None:
        with contextlib.suppress(OSError), file:
            if copied:
                copied.synchronize()
            content = safetensors.torch.save({"features": features})
            self._written.append((digest, len(content)))
            self._room -= len(content)
            file.truncate(0)
            file.write(content)
        while self._room < 0 and self._written:
            oldest, size = self._written.popleft()
            self._room += size
            with contextlib.suppress(OSError):
                (self.folder / oldest).unlink()

    def computed_once(self, digest: str, compute: Callable[[], Tensor]) -> Tensor:
        """An image's features. A rank that wants them while another computes them waits for that one's file."""
        with contextlib.ExitStack() as stack:
            try:
                file = stack.enter_context((self.folder / digest).open("a+b"))
                fcntl.flock(file, fcntl.LOCK_EX)
            except OSError:
                return compute()
            features = self.read(digest)
            if features is not None:
                return features
            features = compute()
            # The copy is queued now. Behind a later collective, it could wait for a rank that waits for this file.
            on_host = features.to("cpu", non_blocking=True)
            copied = torch.cuda.current_stream().record_event() if features.is_cuda else None
            self._writes.append(self._writer.submit(self._write, file, digest, on_host, copied))
            stack.pop_all()  # The writer closes the file, which unlocks it.
        if len(self._writes) > _PENDING_WRITES:
            self._writes.popleft().result()
        return features

    def close(self) -> None:
        """Delete the files, unless another rank or model still uses them."""
        self._writer.shutdown()
        self._leave()
