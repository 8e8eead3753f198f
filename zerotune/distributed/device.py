"""Select and describe this rank's device."""

import contextlib
import math
import os
import platform
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil
import torch

from zerotune.distributed import host_memory, patches
from zerotune.errors import UserError, first_line
from zerotune.hardware import Device, known_gpu

DEVICE_FILES = Path("/dev")


def local_ranks() -> int:
    """The number of ranks on this node, as the launcher's environment says."""
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)


def _unusable_gpu(explanations: Iterable[object]) -> UserError:
    distinct = dict.fromkeys(map(str, explanations))
    said = " ".join(" ".join(distinct).split())
    return UserError(
        f"this machine has a GPU that PyTorch {torch.__version__} cannot use. PyTorch says: {said}\n"
        "Install a build of PyTorch that suits the GPU and its driver, or set DS_ACCELERATOR=cpu to run on the CPU."
    )


@contextlib.contextmanager
def _explaining_cuda() -> Iterator[list[warnings.WarningMessage]]:
    """PyTorch gives the reason, such as an old driver or a build without this GPU's kernels, only as a warning."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            yield caught
        except (RuntimeError, AssertionError) as error:  # A build without CUDA raises the second.
            raise _unusable_gpu([*(warning.message for warning in caught), first_line(error)]) from None


def _has_cuda() -> bool:
    if os.environ.get("DS_ACCELERATOR") == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    with _explaining_cuda() as caught:
        if torch.cuda.is_available():
            return True
        # The warning is given once per process, and a build without CUDA gives none. Starting CUDA always says why.
        if caught or any(os.access(file, os.R_OK | os.W_OK) for file in DEVICE_FILES.glob("nvidia[0-9]*")):
            torch.cuda.init()
    return False


def local_device() -> torch.device:
    """This rank's GPU, or the CPU where the machine has none. A GPU that cannot be used is an error."""
    if not _has_cuda():
        return torch.device("cpu")
    if local_ranks() > torch.cuda.device_count():
        raise UserError(
            f"there are more ranks on this node than its {torch.cuda.device_count()} GPUs. Launch one rank per GPU, "
            "and let each see all of the node's: under Slurm, ask for --gpus-per-node and not --gpus-per-task."
        )
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))


def _share_cores() -> None:
    """Without this each rank would start a thread for every core, or under torchrun a single one."""
    # torchrun sets 1 where the user has set nothing, which would leave offloaded Adam and the export one thread.
    is_under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ and local_ranks() > 1
    if "OMP_NUM_THREADS" not in os.environ or (is_under_torchrun and os.environ["OMP_NUM_THREADS"] == "1"):
        allowed = len(os.sched_getaffinity(0))
        # srun and mpirun may have given each rank cores of its own, out of those that their own process has.
        with contextlib.suppress(OSError):
            allowed = min(allowed * local_ranks(), max(allowed, len(os.sched_getaffinity(os.getppid()))))
        cores = min(psutil.cpu_count(logical=False) or math.inf, allowed)
        torch.set_num_threads(max(1, int(cores) // local_ranks()))


def claim() -> torch.device:
    """Select this rank's device. Call it before DeepSpeed is imported, which is when that chooses its accelerator."""
    _share_cores()
    device = local_device()
    os.environ["DS_ACCELERATOR"] = device.type
    os.environ.setdefault("LOCAL_SIZE", str(local_ranks()))  # Without it, DeepSpeed keeps calling numactl on a CPU.
    if device.type == "cuda":
        with _explaining_cuda():
            torch.cuda.set_device(device)
            torch.ones(1, device=device).item()  # A build without kernels for this GPU fails only at the first one.
        torch.backends.cuda.enable_cudnn_sdp(False)  # Under SDPA, cuDNN would build a plan for every new length.
    return device


def use_in_this_thread(device: torch.device) -> None:
    """A new thread starts on the first GPU, where pinning memory would create a context that is not this rank's."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def describe(device: torch.device, sharing: int | None = None) -> Device:
    """The device's name, memory and speed. On a CPU, `sharing` ranks divide the memory among them."""
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        known = known_gpu(properties.name) or Device("", 0, None)
        capability = (properties.major, properties.minor)
        return known._replace(
            name=properties.name,
            memory=properties.total_memory,
            capability=capability,
            host_memory=host_memory.total_bytes(),
        )
    name = platform.machine()
    with contextlib.suppress(OSError):
        if named := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            name = named[1]
    memory = psutil.virtual_memory().total // (sharing or local_ranks())
    return Device(name, memory, flops=None, is_gpu=False)


def use_precision(precision: str, device: torch.device) -> None:
    """Set what the libraries need for a run in this precision."""
    if device.type == "cuda":  # In half precision, the few fp32 matmuls, such as rotary angles, need all their bits.
        torch.set_float32_matmul_precision("high" if precision == "fp32" else "highest")
    elif precision == "fp16":
        patches.allow_fp16_on_cpu()
