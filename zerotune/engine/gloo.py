"""Gloo's network interface, and ZeRO's two large collectives between CPU ranks as direct sends.

Gloo gathers through a temporary copy of the whole result, and reduce-scatters by all-reducing a clone. Its threads
take that time from the cores that compute.
"""

import os
import socket
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor


def choose_interface(nccl_setting: str, interfaces: list[str]) -> str | None:
    """The first interface that NCCL_SOCKET_IFNAME allows. It lists prefixes; `^` negates, and `=` means whole names."""
    excludes, patterns = nccl_setting.startswith("^"), nccl_setting.removeprefix("^")
    matches = str.__eq__ if patterns.startswith("=") else str.startswith
    names = list(filter(None, patterns.removeprefix("=").split(",")))
    allowed = [each for each in interfaces if any(matches(each, name) for name in names) != excludes]
    return min(allowed, key=lambda each: each.startswith(("lo", "docker")), default=None)


def follow_nccl_interface() -> None:
    """Gloo would use the address of the host's name, which other nodes often cannot reach where NCCL needs telling."""
    if setting := os.environ.get("NCCL_SOCKET_IFNAME"):
        is_up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
        interfaces = [
            name
            for family in (socket.AF_INET, socket.AF_INET6)
            for name, addresses in psutil.net_if_addrs().items()
            if name in is_up and any(address.family == family for address in addresses)
        ]
        if interface := choose_interface(setting, interfaces):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


class _Transfers:
    def __init__(self, works: list[Any]) -> None:
        self.works = works

    def wait(self) -> None:
        while self.works:  # a second wait on a finished send would never return
            self.works.pop().wait()


def _exchange(outgoing: dict[int, Tensor], incoming: dict[int, Tensor], group: Any) -> _Transfers:
    """Both are by rank in the group. Messages between two ranks are matched in the order they are posted."""
    receives = [dist.irecv(part, group=group, group_src=peer) for peer, part in incoming.items()]
    return _Transfers([*receives, *(dist.isend(part, group=group, group_dst=peer) for peer, part in outgoing.items())])


def _parts(whole: Tensor, group: Any) -> tuple[Tensor, dict[int, Tensor]]:
    """This rank's part, and the others'."""
    count = dist.get_world_size(group)
    others = dict(enumerate(whole.detach().view(count, whole.numel() // count)))
    return others.pop(dist.get_rank(group)), others


def all_gather(output_tensor: Tensor, input_tensor: Tensor, group: Any = None, async_op: bool = False) -> _Transfers:
    own, others = _parts(output_tensor, group)
    own.copy_(input_tensor.detach().reshape(-1))
    transfers = _exchange(dict.fromkeys(others, own), others, group)
    if not async_op:
        transfers.wait()
    return transfers


def reduce_scatter(output: Tensor, whole: Tensor, op: Any, group: Any = None, async_op: bool = False) -> Any:
    if op != dist.ReduceOp.SUM or async_op:
        return dist.reduce_scatter_tensor(output, whole, op, group, async_op)
    own, others = _parts(whole, group)
    received = {peer: torch.empty_like(own) for peer in others}
    _exchange(others, received, group).wait()
    total = output.view(-1).copy_(own)  # ZeRO passes this rank's part itself as the output, and then nothing is copied
    for part in received.values():
        total += part
    return None


def install() -> None:
    from deepspeed.comm import comm

    comm.cdb.all_gather_function, comm.cdb.reduce_scatter_function = all_gather, reduce_scatter
