"""Join the other ranks, and start DeepSpeed's communication."""

import atexit
import contextlib
import functools
import gc
import os

import torch
import torch.distributed as dist

from zerotune.distributed import compatibility, cpu_speed, gloo, groups, patches
from zerotune.distributed import device as devices
from zerotune.distributed.ranks import Ranks
from zerotune.errors import ZerotuneError, first_line


def start_deepspeed(device: torch.device) -> None:
    """Start the default process group. With one rank it needs no port."""
    import deepspeed

    backend = "nccl" if device.type == "cuda" else "gloo"
    if not dist.is_initialized() and os.environ["WORLD_SIZE"] == "1":
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    with patches.without_shared_memory_op():
        deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=False)


@functools.cache
def _connect(device: torch.device) -> Ranks:
    """The process groups last for the whole process, because a launcher's port can be used only once."""
    gloo.set_interface(has_several_nodes=int(os.environ["WORLD_SIZE"]) > devices.local_ranks())
    # Activations are exchanged on one NCCL communicator while ZeRO-3 prefetches on another, which needs this.
    os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
    # On a GPU the output stays visible, because NCCL_DEBUG writes there too.
    quietly = gloo.native_output_hidden if device.type == "cpu" else contextlib.nullcontext
    try:
        with quietly():
            start_deepspeed(device)
        if dist.get_world_size() > 1:
            # Groups are matched by their order of creation, so this one is made before any other thread runs.
            groups.of_size(dist.get_world_size())
        group = gloo.new_group()
    except RuntimeError as error:
        where = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
        raise ZerotuneError(
            f"rank {os.environ['RANK']} cannot connect to the others, whose first is at {where}: {first_line(error)}. "
            "If the nodes reach each other through another interface, name it in GLOO_SOCKET_IFNAME."
        ) from None
    if group is not None:
        atexit.register(_end_own_group, device)
    return Ranks(dist.get_rank(), dist.get_world_size(), device, group)


def _end_own_group(device: torch.device) -> None:
    """Free the group of a run's last collective, which joins its threads and waits for no other rank.

    A thread that is still releasing that collective's tensors when Python shuts down would abort the process.
    """
    if dist.is_initialized():
        dist.destroy_process_group(_connect(device).group)
    _connect.cache_clear()
    gc.collect()


def join() -> Ranks:
    """Claim this rank's device and connect to the other ranks. Without a launcher there is one rank."""
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}.items():
        os.environ.setdefault(name, value)
    ranks = _connect(devices.claim())
    with ranks.together():
        compatibility.check_classes()
    if ranks.device.type == "cpu":
        cpu_speed.keep_freed_memory()
        cpu_speed.use_wide_matmuls()
        cpu_speed.use_direct_sends()
    return ranks


def leave() -> None:
    """End the process group of a rank that is alone. The next `join` starts a new one."""
    _connect.cache_clear()
    groups.of_size.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()
        patches.forget_deepspeeds_groups()
