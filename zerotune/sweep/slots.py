"""Divide this machine's devices into slots, each of which trains one run at a time."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import psutil

from zerotune import console
from zerotune.errors import UserError, first_line

_MOST_IDLE_MIB = 1024
"""A desktop or a bare CUDA context takes some hundred MiB. A GPU with more in use has someone's model on it."""
_QUERY = ("nvidia-smi", "--query-gpu=uuid,memory.used", "--format=csv,noheader,nounits")
_QUERY_SECONDS = 60


class VisibleGpu(NamedTuple):
    """A GPU that this process can use."""

    number: int
    """PyTorch's number for it in this process."""
    name: str
    """What selects it in CUDA_VISIBLE_DEVICES."""
    used_mib: int


class Slot(NamedTuple):
    """The devices of one run."""

    gpus: tuple[VisibleGpu, ...]
    """There are none on a CPU."""
    threads: int | None
    """For each rank, if runs share the cores and the user has not chosen."""

    def variables(self) -> dict[str, str]:
        """The environment variables that keep a run within the slot."""
        variables = {}
        if self.gpus:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.name for gpu in self.gpus)
        if self.threads:
            variables["OMP_NUM_THREADS"] = str(self.threads)
        return variables

    def __str__(self) -> str:
        if not self.gpus:
            return "the CPU"
        return f"GPU {', '.join(gpu.name for gpu in self.gpus)}"


def _memory_report() -> str:
    """nvidia-smi is asked, since PyTorch would have to put a context of its own on every GPU."""
    try:
        return subprocess.run(_QUERY, capture_output=True, text=True, check=True, timeout=_QUERY_SECONDS).stdout
    except (OSError, subprocess.SubprocessError) as error:
        console.notice(f"nvidia-smi cannot say which GPUs are in use ({first_line(error)}), so all count as idle")
        return ""


def describe_gpus(uuids: Sequence[str], memory_report: str, environment: Mapping[str, str]) -> list[VisibleGpu]:
    """`uuids` are in PyTorch's order, which is neither nvidia-smi's nor that of the machine's device numbers."""
    used = {}
    for line in memory_report.splitlines():
        uuid, _, mib = line.partition(",")
        if mib.strip().isdecimal():  # A GPU that is divided by MIG reports none.
            used[uuid.strip().removeprefix("GPU-")] = int(mib)
    names = [str(index) for index in range(len(uuids))]
    if "CUDA_VISIBLE_DEVICES" in environment:
        names = [name.strip() for name in environment["CUDA_VISIBLE_DEVICES"].split(",")]
    return [VisibleGpu(index, names[index], used.get(uuid, 0)) for index, uuid in enumerate(uuids)]


def visible_gpus() -> list[VisibleGpu]:
    """There are none if a run would train on the CPU."""
    import torch

    from zerotune.distributed.device import local_device

    if local_device().type != "cuda":
        return []
    uuids = [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]
    return describe_gpus(uuids, _memory_report(), os.environ)


def cores_to_share() -> int | None:
    """The physical cores that this process may use. None if the user has set the number of threads."""
    if "OMP_NUM_THREADS" in os.environ:
        return None
    allowed = len(os.sched_getaffinity(0))
    return min(psutil.cpu_count(logical=False) or allowed, allowed)


def _usable(gpus: Sequence[VisibleGpu], chosen: Sequence[str] | None, ranks: int) -> list[VisibleGpu]:
    if chosen:
        by_name = {gpu.name: gpu for gpu in gpus}
        for name in chosen:
            if name not in by_name:
                raise UserError(f"--gpus {name} is not among the visible GPUs ({', '.join(by_name) or 'none'}).")
        usable = [by_name[name] for name in dict.fromkeys(chosen)]
        if len(usable) < ranks:
            raise UserError(f"--ranks {ranks} needs as many GPUs for each run, and --gpus names {len(usable)}.")
        return usable
    if len(gpus) < ranks:
        raise UserError(f"--ranks {ranks} needs as many GPUs for each run, and this machine shows {len(gpus)}.")
    idle = [gpu for gpu in gpus if gpu.used_mib <= _MOST_IDLE_MIB]
    busy = ", ".join(f"GPU {gpu.name} ({console.size(gpu.used_mib * 2**20)})" for gpu in gpus if gpu not in idle)
    if len(idle) < ranks:
        raise UserError(
            f"each run needs {console.counted(ranks, 'idle GPU')}, and memory is in use on {busy}. "
            "To use such a GPU anyway, name it in --gpus."
        )
    if busy:
        console.notice(f"memory is in use on {busy}, which the sweep leaves alone (--gpus overrides that)")
    return idle


def make_slots(
    gpus: Sequence[VisibleGpu], chosen: Sequence[str] | None, ranks: int, most: int, cores: int | None
) -> list[Slot]:
    """At most `most` slots, with `ranks` GPUs each. They are the `chosen` GPUs, or else the idle ones.

    Without GPUs there are exactly `most`.
    """
    groups: list[tuple[VisibleGpu, ...]] = [()] * most
    if gpus or chosen:
        usable = _usable(gpus, chosen, ranks)
        # Neighbours form a slot, since they tend to have the fastest links.
        starts = range(0, len(usable) - ranks + 1, ranks)
        groups = [tuple(usable[start : start + ranks]) for start in starts][:most]
    threads = None
    if cores and len(groups) > 1:
        threads = max(1, cores // (len(groups) * ranks))
    return [Slot(group, threads) for group in groups]
