"""This rank's device: claiming it, and what it is."""

import contextlib
import ctypes
import os
import platform
from pathlib import Path

import psutil
import torch

from zerotune.errors import UserError
from zerotune.hardware import HEAP_LIMIT, Device, known_gpu

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)


def local_device() -> torch.device:
    if not torch.cuda.is_available() or os.environ.get("DS_ACCELERATOR") == "cpu":
        return torch.device("cpu")
    if _local_ranks() > torch.cuda.device_count():
        raise UserError(
            f"there are more ranks on this node than its {torch.cuda.device_count()} GPUs. Launch one rank a GPU."
        )
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))


def keep_freed_memory() -> None:
    """For the next micro-batch, which would otherwise fault it all in again."""
    if platform.libc_ver()[0] == "glibc":
        for setting, value in ((_M_MMAP_THRESHOLD, HEAP_LIMIT), (_M_TRIM_THRESHOLD, 2**31 - 1)):
            ctypes.CDLL(None).mallopt(setting, value)


def claim() -> torch.device:
    """Call before DeepSpeed is imported, which is when it chooses its accelerator."""
    if "OMP_NUM_THREADS" not in os.environ:  # each rank would start a thread for every core
        torch.set_num_threads(max(1, min(torch.get_num_threads(), len(os.sched_getaffinity(0)) // _local_ranks())))
    device = local_device()
    os.environ["DS_ACCELERATOR"] = device.type
    os.environ.setdefault("LOCAL_SIZE", str(_local_ranks()))  # without it DeepSpeed runs numactl for each CPU bucket
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high")  # TF32
    return device


def describe(device: torch.device, local_ranks: int | None = None) -> Device:
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        rated = known_gpu(properties.name)
        return Device(properties.name, properties.total_memory, rated and rated.flops, properties.major >= 8, True)
    name = platform.machine()
    with contextlib.suppress(OSError, StopIteration):
        name = next(line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name"))
    memory = psutil.virtual_memory().total // (local_ranks or _local_ranks())
    return Device(name.partition(": ")[2] or name, memory, flops=None, has_bf16=False, is_gpu=False)


def check_precision(precision: str, device: torch.device) -> None:
    from deepspeed.accelerator import get_accelerator

    accelerator = get_accelerator()
    supported = {"bf16": accelerator.is_bf16_supported, "fp16": accelerator.is_fp16_supported}
    if precision in supported and not supported[precision]():
        raise UserError(f"this {device.type} device has no {precision}. Pass --precision auto.")
