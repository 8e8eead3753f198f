"""How much host memory is available to this process, inside a container's or a Slurm job's limit."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

# For cgroup version 2 and version 1: the mount, the files of the limit and the usage, and the statistics' prefix.
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", ""),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def _cgroups(root: Path) -> Iterator[tuple[int, int]]:
    """The limit and the usage of the process's own cgroup and of each above it. The page cache counts as unused."""
    membership = root / "proc/self/cgroup"
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controller, name = line.split(":", 2)
        if controller not in _CGROUPS:
            continue
        mount, limit, usage, prefix = _CGROUPS[controller]
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents):
            folder = root / mount / group
            with contextlib.suppress(OSError, ValueError):  # The group is not visible, or its limit is "max".
                statistics = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                cache = sum(int(statistics.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                yield int((folder / limit).read_text()), int((folder / usage).read_text()) - cache


def available_bytes(root: Path = Path("/")) -> int:
    """The host memory that can still be allocated, within the limits of this process's cgroups."""
    return min([psutil.virtual_memory().available, *(limit - usage for limit, usage in _cgroups(root))])


def total_bytes(root: Path = Path("/")) -> int:
    """The node's memory, or the lowest limit of this process's cgroups."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _cgroups(root))])
