"""What is known of a device without running on it."""

import re
from typing import NamedTuple

from zerotune.options.sections import Precision

GIB = 2**30
HEAP_LIMIT = 32 << 20
"""On a CPU, a block of this many bytes or more is mapped on its own, and given back when it is freed."""


class Device(NamedTuple):
    """A GPU, or one rank's share of a CPU."""

    name: str
    memory: int
    """Bytes for one rank."""
    flops: float | None
    """The rated dense FLOPs per second in bf16, or in fp16 where there is no bf16."""
    capability: tuple[int, int] = (0, 0)
    """A GPU's compute capability."""
    is_gpu: bool = True
    memory_bandwidth: float = 1e12
    """Bytes per second."""
    has_nvlink: bool = False
    """Whether all the GPUs of a node are joined by NVLink, and not by PCIe."""
    host_memory: int | None = None
    """The bytes that a GPU's node has, if that is known."""

    @property
    def has_bf16(self) -> bool:
        return self.capability >= (8, 0)

    @property
    def has_fp8(self) -> bool:
        return self.capability >= (8, 9)

    @property
    def precision(self) -> Precision:
        if not self.is_gpu:
            return "fp32"
        if self.has_bf16:
            return "bf16"
        return "fp16"


# The more specific name of a family comes first.
GPUS = (
    Device("b200", 178 * GIB, 2250e12, (10, 0), memory_bandwidth=8000e9, has_nvlink=True),
    Device("h200-nvl", 139 * GIB, 835e12, (9, 0), memory_bandwidth=4800e9),
    Device("h200", 139 * GIB, 989e12, (9, 0), memory_bandwidth=4800e9, has_nvlink=True),
    Device("h100-nvl", 93 * GIB, 835e12, (9, 0), memory_bandwidth=3900e9),
    Device("h100-pcie", 79 * GIB, 756e12, (9, 0), memory_bandwidth=2000e9),
    Device("h100", 79 * GIB, 989e12, (9, 0), memory_bandwidth=3350e9, has_nvlink=True),
    Device("a100-pcie-40gb", 39 * GIB, 312e12, (8, 0), memory_bandwidth=1555e9),
    Device("a100-pcie", 79 * GIB, 312e12, (8, 0), memory_bandwidth=1935e9),
    Device("a100-40gb", 39 * GIB, 312e12, (8, 0), memory_bandwidth=1555e9, has_nvlink=True),
    Device("a100", 79 * GIB, 312e12, (8, 0), memory_bandwidth=2039e9, has_nvlink=True),
    Device("l40s", 44 * GIB, 362e12, (8, 9), memory_bandwidth=864e9),
    Device("a40", 44 * GIB, 150e12, (8, 6), memory_bandwidth=696e9),
    Device("a6000", 47 * GIB, 155e12, (8, 6), memory_bandwidth=768e9),
    Device("l4", 22 * GIB, 121e12, (8, 9), memory_bandwidth=300e9),
    Device("a10", 22 * GIB, 125e12, (8, 6), memory_bandwidth=600e9),
    Device("5090", 31 * GIB, 209e12, (12, 0), memory_bandwidth=1792e9),
    Device("4090", 23 * GIB, 165e12, (8, 9), memory_bandwidth=1008e9),
    Device("3090", 23 * GIB, 71e12, (8, 6), memory_bandwidth=936e9),
    Device("v100", 15 * GIB, 125e12, (7, 0), memory_bandwidth=900e9),
    Device("t4", 14 * GIB, 65e12, (7, 5), memory_bandwidth=320e9),
)
_NOT_THE_WHOLE_CARD = {"mig", "grid", "laptop", "mobile"}


def known_gpu(name: str) -> Device | None:
    """Look a GPU up by one of the names above, or by the driver's name, such as "NVIDIA H100 80GB HBM3".

    A slice of a card, or its namesake in a laptop, is unknown: it has neither that card's speed nor its memory.
    """
    # The added space lets "rtx4090" match as "RTX 4090" does.
    words = set(re.split(r"[\s-]+", name.lower().replace("rtx", "rtx ")))
    if words & _NOT_THE_WHOLE_CARD:
        return None
    for gpu in GPUS:
        if words.issuperset(gpu.name.split("-")):
            return gpu
    return None
