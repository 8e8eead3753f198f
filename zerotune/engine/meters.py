"""Measuring a device: its peak memory, its matrix rate, and where a step's time goes."""

import contextlib
import resource
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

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
    if device.type == "cuda":
        stats = torch.cuda.memory_stats(device)
        return Memory(stats["allocated_bytes.all.peak"], stats["reserved_bytes.all.peak"], stats["num_alloc_retries"])
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return Memory(resident, resident, 0)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOPs a second of a large product, as sustained: a burst says little where clocks and neighbours come and go."""
    size = 8192 if device.type == "cuda" else 1536 if dtype == torch.float32 else 512
    a = torch.randn(size, size, device=device, dtype=dtype, generator=torch.Generator(device))
    product, seconds = torch.empty_like(a), list[float]()
    while sum(seconds[1:]) < _RATE_SECONDS:
        start = time.perf_counter()
        torch.mm(a, a, out=product)
        synchronize(device)
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / statistics.median(seconds[1:])


class Phases:
    """Names the parts of a step for the profiler, and times them without making the host wait for the device."""

    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self.marks: list[tuple[str, Any, Any]] = []

    def _now(self) -> Any:
        if not self.on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    @contextlib.contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        start = self._now()
        with torch.profiler.record_function(name):
            yield
        self.marks.append((name, start, self._now()))

    def seconds(self) -> dict[str, float]:
        """Call once the device has caught up."""
        totals: dict[str, float] = defaultdict(float)
        for name, start, end in self.marks:
            totals[name] += start.elapsed_time(end) / 1000 if self.on_gpu else end - start
        return dict(totals)
