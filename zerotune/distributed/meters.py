"""Measuring a device: its peak memory, its matmul throughput, and where a step's time goes."""

import contextlib
import resource
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

WAITING_FOR_DATA = "waiting for data"
"""The name of the trace's span between two steps."""
_RATE_SECONDS = 2.0


class Memory(NamedTuple):
    """A rank's memory since the process began."""

    peak: int
    """Bytes allocated on a GPU, or resident on a CPU."""
    reserved: int
    """On a GPU, this includes what the allocator has cached."""
    allocator_retries: int
    """How often the CUDA allocator ran out, waited for the GPU, emptied its cache and tried again."""


def memory(device: torch.device) -> Memory:
    """This rank's peak memory so far."""
    if device.type == "cuda":
        stats = torch.cuda.memory_stats(device)
        return Memory(stats["allocated_bytes.all.peak"], stats["reserved_bytes.all.peak"], stats["num_alloc_retries"])
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return Memory(resident, resident, 0)


def synchronize(device: torch.device) -> None:
    """Wait until the device has finished its queued work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def matmul_throughput(device: torch.device, dtype: torch.dtype) -> float:
    """The FLOPs per second of a large matmul, sustained for two seconds, since clock speeds vary."""
    if device.type == "cuda":
        size = 8192
    elif dtype == torch.float32:
        size = 1536
    else:
        size = 512  # Many CPUs emulate half precision, very slowly.
    matrix = torch.randn(size, size, device=device, dtype=dtype, generator=torch.Generator(device))
    result = torch.empty_like(matrix)
    seconds: list[float] = []
    while sum(seconds[1:]) < _RATE_SECONDS:  # The first run is a warm-up.
        start = time.perf_counter()
        torch.mm(matrix, matrix, out=result)
        synchronize(device)
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / statistics.median(seconds[1:])


class Phases:
    """Labels the phases of a step for the profiler, and times them without making the host wait for the device."""

    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self.timers: list[tuple[str, Callable[[], float]]] = []

    @contextlib.contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        """Time the block as part of the phase with this name."""
        with torch.profiler.record_function(name):
            if self.on_gpu:
                start = torch.cuda.Event(enable_timing=True)
                end = torch.cuda.Event(enable_timing=True)
                start.record()
                yield
                end.record()
                self.timers.append((name, lambda: start.elapsed_time(end) / 1000))
            else:
                started = time.perf_counter()
                yield
                seconds = time.perf_counter() - started
                self.timers.append((name, lambda: seconds))

    def seconds(self) -> dict[str, float]:
        """The time of each phase. Call it once the device has caught up."""
        totals: dict[str, float] = defaultdict(float)
        for name, read in self.timers:
            totals[name] += read()
        return dict(totals)
