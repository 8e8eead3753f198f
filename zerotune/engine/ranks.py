"""Joining the other ranks, and the few collectives that are not DeepSpeed's."""

import contextlib
import datetime
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from zerotune.engine import device as devices
from zerotune.engine import gloo
from zerotune.errors import ZerotuneError, first_line

T = TypeVar("T")

# One rank may tokenize or export for hours while the others wait. A rank that dies closes its sockets, which ends
# a wait on Gloo at once. A wait inside an NCCL kernel may last until NCCL's watchdog aborts the process.
_PATIENCE = datetime.timedelta(days=7)
_LOST = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited", "Read error")


@dataclass(frozen=True)
class Ranks:
    index: int
    count: int
    device: torch.device
    group: Any
    """On the CPU, so that agreeing on something does not wait for the device's queue."""

    @property
    def is_first(self) -> bool:
        return self.index == 0

    @property
    def is_first_on_node(self) -> bool:
        return os.environ["LOCAL_RANK"] == "0"

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def first_of(self, value: T) -> T | None:
        """The first of the ranks' values that is true, on every rank."""
        return next(filter(None, self.gather(value)), None)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """A block with no collective in it: if it fails on one rank it fails on all, and all leave it at once."""
        failure = None
        try:
            yield
        except ZerotuneError as error:
            failure = error
        if shared := self.first_of(failure):
            shared.on_all_ranks = True
            raise shared

    def on_first(self, function: Callable[[], T]) -> T:
        """Run on the first rank alone. Its result, or its error, reaches all."""
        result: Any = None
        with self.together():
            if self.is_first:
                result = function()
        return self.gather(result)[0]

    @contextlib.contextmanager
    def for_a_thread(self) -> Iterator["Ranks"]:
        """The same ranks in a process group of their own, whose collectives cannot mix with the main thread's."""
        group = _cpu_group()
        yield replace(self, group=group)
        if group is not None:  # After an error the group is left alone, since destroying it may wait for a lost rank.
            dist.destroy_process_group(group)

    @contextlib.contextmanager
    def explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except ZerotuneError as error:
            if error.on_all_ranks:  # the first rank may still be closing its hooks, and must not be ended meanwhile
                with contextlib.suppress(RuntimeError):
                    self.gather(None)
            raise
        except RuntimeError as error:
            if not any(sign in str(error) for sign in _LOST):
                raise
            raise ZerotuneError(
                f"rank {self.index} lost another rank, which has died or been killed ({first_line(error)[-120:]}). "
                "The same command goes on from the last checkpoint."
            ) from None


@contextlib.contextmanager
def _native_output_hidden() -> Iterator[None]:
    """Gloo greets on standard output, from C++."""
    sys.stdout.flush()
    kept = os.dup(1)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def _cpu_group() -> Any:
    with _native_output_hidden():
        return dist.new_group(backend="gloo", timeout=_PATIENCE) if dist.get_world_size() > 1 else None


def start_deepspeed(device: torch.device) -> None:
    import deepspeed

    # Otherwise DeepSpeed compiles a shared-memory op at first use: minutes, a C++ compiler, and a lock that a killed
    # build leaves behind. Reading the attribute would make it probe every op first.
    vars(deepspeed.ops).setdefault("__compatible_ops__", {})["deepspeed_shm_comm"] = False
    backend = "nccl" if device.type == "cuda" else "gloo"
    if not dist.is_initialized() and os.environ["WORLD_SIZE"] == "1":
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=False)


_joined: Ranks | None = None


def join() -> Ranks:
    """Start the process group, once a process. Without a launcher there is one rank, and no port is needed."""
    global _joined
    if _joined is not None:
        return _joined
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}.items():
        os.environ.setdefault(name, value)
    device = devices.claim()
    gloo.follow_nccl_interface()
    with _native_output_hidden() if device.type == "cpu" else contextlib.nullcontext():  # NCCL_DEBUG writes there too.
        start_deepspeed(device)
    group = _cpu_group()
    if device.type == "cpu":
        devices.keep_freed_memory()
        gloo.install()
    _joined = Ranks(dist.get_rank(), dist.get_world_size(), device, group)
    return _joined
