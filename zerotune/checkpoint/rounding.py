"""The dtype of each tensor in an export, which is the source's unless that would round the training away."""

import random
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from zerotune import console

T = TypeVar("T")

LARGE_ERROR = 0.2
"""From this share of the update on, the rounding error counts as large."""
_SMALLEST_UPDATE = 1e-6
"""An update below this share of a tensor's norm is lost even in fp32's own arithmetic."""
_MEASURED_TENSORS = 32


def name_of(dtype: torch.dtype) -> str:
    """The dtype as configs and checkpoints spell it."""
    return str(dtype).removeprefix("torch.")


def commonest(tensors: Iterable[Tensor]) -> torch.dtype:
    """The floating-point dtype that holds most of the values."""
    counts: Counter[torch.dtype] = Counter()
    for tensor in tensors:
        if tensor.is_floating_point():
            counts[tensor.dtype] += tensor.numel()
    return max(counts, key=counts.__getitem__, default=torch.float32)


def sample_of(candidates: Sequence[T]) -> list[T]:
    """The few tensors or modules that the error is measured on. They are the same every time."""
    return random.Random(0).sample(candidates, min(len(candidates), _MEASURED_TENSORS))


class TensorUpdate(NamedTuple):
    """A tensor's values, or a sample of them, before and after training."""

    before: Tensor
    after: Tensor
    size: int
    """The number of values in the whole tensor."""


def rounding_error(changes: Iterable[TensorUpdate], dtype: torch.dtype) -> float:
    """The norm of a tensor's rounding error over that of its update, averaged over the tensors by their size."""
    weighted_errors = 0.0
    total_size = 0
    for before, after, size in changes:
        after = after.float()
        update = (after - before.float()).norm()
        if update > _SMALLEST_UPDATE * after.norm():
            error = (after.to(dtype).float() - after).norm()
            weighted_errors += size * float(error / update)
            total_size += size
    if not total_size:
        return 0.0
    return weighted_errors / total_size


@dataclass(frozen=True)
class ExportDtypes:
    """Decides in which dtype each tensor is written."""

    of_source: Mapping[str, torch.dtype]
    usual: torch.dtype
    """The dtype of most of the source, which a new tensor gets too."""
    chosen: torch.dtype | None = None
    """The user's choice for all tensors."""
    is_widened: bool = False
    """Whether a tensor that the source's dtype cannot hold exactly is written in fp32."""

    @property
    def to_load_in(self) -> torch.dtype:
        """The dtype for the config. Loading in a narrower one would round the widened tensors after all."""
        if self.chosen:
            return self.chosen
        if self.is_widened:
            return torch.float32
        return self.usual

    def keeping(self, changes: Iterable[TensorUpdate], computed_in: torch.dtype = torch.float32) -> "ExportDtypes":
        """The dtypes that keep these changes, unless the user has chosen one. A large error gets a notice.

        `computed_in` is the dtype of the weights that the run's forward passes read. What they never had stays out.
        """
        error = rounding_error(changes, self.to_load_in)
        if error < LARGE_ERROR:
            return self
        found = f"the update is so small that rounding to {name_of(self.to_load_in)} errs by {error:.0%} of it"
        if self.chosen:
            console.notice(f"{found}. --dtype fp32 would keep it")
            return self
        if torch.finfo(computed_in).eps >= torch.finfo(self.usual).eps:
            console.notice(
                f"{found}. The run computed with rounded weights too. `zerotune export --dtype fp32` has the "
                "optimizer's exact ones"
            )
            return self
        console.notice(
            f"{found}, so the changed tensors are stored in float32. Loading them in a narrower type loses "
            "it again. `zerotune export --dtype` chooses another type"
        )
        return replace(self, is_widened=True)

    def cast(self, key: str, tensor: Tensor) -> Tensor:
        """The tensor with this name in the source, as it is written."""
        if not tensor.is_floating_point():
            return tensor
        if self.chosen:
            return tensor.to(self.chosen)
        narrow = tensor.to(self.of_source.get(key, self.usual))
        if self.is_widened and not torch.equal(narrow, tensor):
            return tensor.float()
        return narrow
