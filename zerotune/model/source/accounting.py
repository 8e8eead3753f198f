"""Account for every tensor before a model is used.

Each stored tensor must be used or known to be unneeded, and each parameter must be loaded. transformers and peft would
skip what has no place and draw what is missing, and only log it. The same ledger checks base models and adapters.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from zerotune.distributed.parameters import shape_of
from zerotune.errors import UserError

_EXAMPLES_SHOWN = 3


def _dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _holds_plain_numbers(tensor: Tensor) -> bool:
    """Integers and 8-bit floats mean nothing without their scales."""
    return tensor.is_floating_point() and tensor.element_size() > 1


class Ledger:
    """Collects what does not match between a file and a model, to refuse them with all of it at once."""

    def __init__(self) -> None:
        self._problems: dict[str, list[str]] = defaultdict(list)
        self._first_stored: dict[int, tuple[str, Tensor]] = {}

    def note(self, problem: str, example: str) -> None:
        """Record one tensor that has this problem."""
        self._problems[problem].append(example)

    def missing(self, names: Iterable[str]) -> None:
        """Record parameters for which nothing is stored."""
        for name in names:
            self.note("missing from the file", name)

    def without_a_place(self, keys: Iterable[str]) -> None:
        """Record stored tensors that the model would not use."""
        for key in keys:
            self.note("stored, but without a place in the model", key)

    def check_type(self, key: str, stored: Tensor, target: Tensor) -> None:
        """The model's floating-point tensors must be stored as such."""
        if target.is_floating_point() and not _holds_plain_numbers(stored):
            self.note("stored in a type that needs scales", f"{key} ({_dtype_name(stored)})")

    def check_match(self, key: str, stored: Tensor, target: Tensor) -> None:
        """Check a tensor that is loaded as it is. Several may go into one tied parameter, but only if they agree."""
        self.check_type(key, stored, target)
        if stored.shape != shape_of(target):
            self.note("stored with another shape", f"{key} ({list(stored.shape)}, not {list(shape_of(target))})")
            return
        first_key, first = self._first_stored.setdefault(id(target), (key, stored))
        if first_key != key and differ(first, stored):
            self.note("stored twice, with different values", f"{first_key} and {key}")

    def settle(self, subject: str, advice: str = "") -> None:
        """Raise a UserError that names the tensors, if there is any problem."""
        if not self._problems:
            return
        lines = [f"{subject}:"]
        for problem, examples in self._problems.items():
            shown = ", ".join(sorted(examples)[:_EXAMPLES_SHOWN])
            if len(examples) > _EXAMPLES_SHOWN:
                shown += f", and {len(examples) - _EXAMPLES_SHOWN:,} more"
            lines.append(f"  {problem}: {shown}")
        raise UserError("\n".join([*lines, advice]).rstrip())


def differ(first: Tensor, second: Tensor) -> bool:
    """Whether two stored tensors have different values. That cannot be told of tensors without data."""
    if first.is_meta or second.is_meta or not (_holds_plain_numbers(first) and _holds_plain_numbers(second)):
        return False
    return not torch.equal(first, second)
