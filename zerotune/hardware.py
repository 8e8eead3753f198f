"""What is known of a device without running on it."""

import re
from typing import NamedTuple

GIB = 2**30
HEAP_LIMIT = 32 << 20
"""On a CPU, a block of this many bytes or more is mapped on its own, and given back when it is freed."""


class Device(NamedTuple):
    name: str
    memory: int
    """Bytes for one rank."""
    flops: float | None
    """The maker's dense bf16 rate (fp16 where there is no bf16)."""
    has_bf16: bool = True
    is_gpu: bool = True

    @property
    def precision(self) -> str:
        return "fp32" if not self.is_gpu else "bf16" if self.has_bf16 else "fp16"


# The more specific name of a family comes first.
GPUS = (
    Device("b200", 178 * GIB, 2250e12),
    Device("h200-nvl", 139 * GIB, 835e12),
    Device("h200", 139 * GIB, 989e12),
    Device("h100-nvl", 93 * GIB, 835e12),
    Device("h100-pcie", 79 * GIB, 756e12),
    Device("h100", 79 * GIB, 989e12),
    Device("a100-40gb", 39 * GIB, 312e12),
    Device("a100", 79 * GIB, 312e12),
    Device("l40s", 44 * GIB, 362e12),
    Device("a40", 44 * GIB, 150e12),
    Device("a6000", 47 * GIB, 155e12),
    Device("l4", 22 * GIB, 121e12),
    Device("a10", 22 * GIB, 125e12),
    Device("4090", 23 * GIB, 165e12),
    Device("3090", 23 * GIB, 71e12),
    Device("v100", 15 * GIB, 125e12, has_bf16=False),
    Device("t4", 14 * GIB, 65e12, has_bf16=False),
)


def known_gpu(name: str) -> Device | None:
    """By one of the names above, or by the driver's, such as "NVIDIA H100 80GB HBM3"."""
    words = set(re.split(r"[\s-]+", name.lower()))
    return next((gpu for gpu in GPUS if words.issuperset(gpu.name.split("-"))), None)
