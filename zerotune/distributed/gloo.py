"""Gloo's process groups, which carry every collective on Python objects, and the network interface that they use."""

import contextlib
import datetime
import ipaddress
import os
import re
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch.distributed as dist

Group = dist.ProcessGroup | None

# One rank may tokenize or export for hours while the others wait. A rank that dies closes its sockets, which ends
# a wait on Gloo at once. A wait inside an NCCL kernel may last until NCCL's watchdog aborts the process.
# The heartbeat ends a wait for a rank that hangs, or whose node is gone.
TIMEOUT = datetime.timedelta(days=7)


def choose_interface(nccl_setting: str, interfaces: list[str]) -> str | None:
    """The first interface that NCCL_SOCKET_IFNAME allows. It lists prefixes; `^` negates, and `=` means whole names."""
    excludes = nccl_setting.startswith("^")
    patterns = nccl_setting.removeprefix("^")
    names = tuple(filter(None, patterns.removeprefix("=").split(",")))
    allowed = []
    for interface in interfaces:
        is_listed = interface in names if patterns.startswith("=") else interface.startswith(names)
        if is_listed != excludes:
            allowed.append(interface)
    # As in NCCL, a loopback or Docker interface is the last resort.
    return min(allowed, key=lambda interface: interface.startswith(("lo", "docker")), default=None)


def _nccl_setting() -> str | None:
    """NCCL takes the variable from the environment, or else from the first of its files that has it."""
    files = [os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf"]
    settings = [os.environ.get("NCCL_SOCKET_IFNAME")]
    for file in files:
        with contextlib.suppress(OSError):
            settings += re.findall(r"^NCCL_SOCKET_IFNAME=(\S+)", Path(file).read_text(errors="replace"), re.MULTILINE)
    return next(filter(None, settings), None)


def _interfaces() -> dict[str, list[str]]:
    """The addresses of each interface that is up. Those with IPv4 come first."""
    is_up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    found: dict[str, list[str]] = {}
    for family in (socket.AF_INET, socket.AF_INET6):
        for name, addresses in psutil.net_if_addrs().items():
            own = [address.address for address in addresses if address.family == family]
            if name in is_up and own:
                found.setdefault(name, []).extend(own)
    return found


def interface_towards(host: str, interfaces: dict[str, list[str]]) -> str | None:
    """The interface through which this node reaches the first rank's host."""
    try:
        family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)  # For UDP this only looks up the route, and sends nothing.
            own = probe.getsockname()[0]
    except OSError:
        return None
    if ipaddress.ip_address(own).is_loopback and host not in ("localhost", target[0]):
        # Debian maps a host's own name to a loopback address, which the other nodes cannot reach.
        return choose_interface("^", list(interfaces))
    for name, addresses in interfaces.items():
        if own in addresses:
            return name
    return None


def set_interface(has_several_nodes: bool) -> None:
    """Give Gloo NCCL's interface, or one that reaches the other nodes. Its default follows the host's name."""
    interface = None
    if setting := _nccl_setting():
        interface = choose_interface(setting, list(_interfaces()))
    elif has_several_nodes and "MASTER_ADDR" in os.environ:
        interface = interface_towards(os.environ["MASTER_ADDR"], _interfaces())
    if interface:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


@contextlib.contextmanager
def native_output_hidden() -> Iterator[None]:
    """Hide the lines that Gloo prints from C++ when it connects."""
    sys.stdout.flush()
    kept = os.dup(1)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def new_group(timeout: datetime.timedelta = TIMEOUT) -> Group:
    """A Gloo group of all ranks, or None if there is only one."""
    if dist.get_world_size() == 1:
        return None
    with native_output_hidden():
        return dist.new_group(backend="gloo", timeout=timeout)
