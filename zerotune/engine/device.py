"""This rank's device: claiming it, its memory, its clock and its speed."""

import contextlib
import ctypes
import os
import platform
import resource
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch

from zerotune.errors import UserError
from zerotune.hardware import HEAP_LIMIT, Device, known_gpu

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_RATE_SECONDS = 2.0


def _local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def local_device() -> torch.device:
    if not torch.cuda.is_available() or os.environ.get("DS_ACCELERATOR") == "cpu":
        return torch.device("cpu")
    if _local_ranks() > torch.cuda.device_count():
        raise UserError(
            f"there are more ranks on this node than its {torch.cuda.device_count()} GPUs. Launch one rank a GPU."
        )
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))


def _keep_freed_memory() -> None:
    """For the next micro-batch, which would otherwise fault it all in again."""
    if platform.libc_ver()[0] == "glibc":
        for setting, value in ((_M_MMAP_THRESHOLD, HEAP_LIMIT), (_M_TRIM_THRESHOLD, 2**31 - 1)):
            ctypes.CDLL(None).mallopt(setting, value)


def claim() -> torch.device:
    """Call before DeepSpeed is imported, which is when it chooses its accelerator."""
    if "OMP_NUM_THREADS" not in os.environ:  # each rank would start a thread for every core
        torch.set_num_threads(max(1, min(torch.get_num_threads(), _cores() // _local_ranks())))
    device = local_device()
    os.environ["DS_ACCELERATOR"] = device.type
    os.environ.setdefault("LOCAL_SIZE", str(_local_ranks()))  # without it DeepSpeed runs numactl for each CPU bucket
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high")  # TF32
    else:
        _keep_freed_memory()
    return device


def describe(device: torch.device, local_ranks: int | None = None) -> Device:
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        rated = known_gpu(properties.name)
        return Device(properties.name, properties.total_memory, rated and rated.flops, properties.major >= 8, True)
    name = platform.machine()
    with contextlib.suppress(OSError, StopIteration):
        name = next(line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name"))
    return Device(
        name.partition(": ")[2] or name,
        psutil.virtual_memory().total // (local_ranks or _local_ranks()),
        None,
        False,
        False,
    )


def check_precision(precision: str, device: torch.device) -> None:
    from deepspeed.accelerator import get_accelerator

    accelerator = get_accelerator()
    if not {"bf16": accelerator.is_bf16_supported, "fp16": accelerator.is_fp16_supported}.get(
        precision, lambda: True
    )():
        raise UserError(f"this {device.type} device has no {precision}. Pass --precision auto.")


@contextlib.contextmanager
def native_output_hidden() -> Iterator[None]:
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


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOPs a second of a large product, as sustained: a burst says little where clocks and neighbours come and go."""
    size = 8192 if device.type == "cuda" else 1536 if dtype == torch.float32 else 512
    a = torch.full((size, size), 0.01, device=device, dtype=dtype)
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
