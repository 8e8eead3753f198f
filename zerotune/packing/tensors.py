"""Records of tensors that are built on the host and used on a device."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor


def _moved(value: object, device: torch.device) -> object:
    if isinstance(value, dict):
        return {key: _moved(item, device) for key, item in value.items()}
    if type(value) is tuple:  # This leaves a NamedTuple as it is, whose type `tuple(...)` would lose.
        return tuple(_moved(item, device) for item in value)
    if isinstance(value, Tensor) and value.is_cpu and device.type == "cuda":
        return value.pin_memory().to(device, non_blocking=True)  # Only a copy from pinned memory is asynchronous.
    if isinstance(value, Tensor | Movable):
        return value.to(device)
    return value


@dataclass(frozen=True)
class Movable:
    """A dataclass whose tensors move to a device together, including those in its dicts and tuples."""

    def to(self, device: torch.device) -> Self:
        """A copy on the device."""
        return replace(self, **{field.name: _moved(getattr(self, field.name), device) for field in fields(self)})


def joined(parts: Sequence[np.ndarray]) -> Tensor:
    """Concatenate the arrays into an int64 or fp32 tensor."""
    whole = np.concatenate(parts)
    dtype = np.float32 if whole.dtype.kind == "f" else np.int64
    return torch.from_numpy(whole.astype(dtype, copy=False))
