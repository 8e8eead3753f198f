"""Expert parallelism's parameters under the model's own names, so that a checkpoint does not depend on it.

DeepSpeed replaces each MoE block. A rank's `w1` and `w3` are the gate and up halves of its own experts in the model's
`gate_up_proj` [experts, 2 x width, hidden], and its `w2` their part of `down_proj`. Without expert parallelism, and
for every other parameter, `own_form` and `own_fragments` change nothing.
"""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from zerotune.distributed.parameters import Fragment

# For each of DeepSpeed's tensors: the model's tensor that holds it, its index in there, and the number of parts.
_PLACES = {"w1": ("gate_up_proj", 0, 2), "w3": ("gate_up_proj", 1, 2), "w2": ("down_proj", 0, 1)}


class _Replaced(NamedTuple):
    """A parameter of an MoE block that DeepSpeed has replaced."""

    block: Any
    block_name: str
    tensor: str | None
    """A key of `_PLACES`, or None for the router."""


def _replaced(root: nn.Module, name: str) -> _Replaced | None:
    match = re.fullmatch(r"(.*)\.(?:experts\.(w[123])|router\.gate\.weight)", name)
    if match is None:
        return None
    block = root.get_submodule(match[1])
    return _Replaced(block, match[1], match[2]) if hasattr(block, "ep_rank") else None


def is_divided(root: nn.Module) -> bool:
    """Whether DeepSpeed has divided the model's experts among the ranks."""
    return any(hasattr(module, "ep_rank") for module in root.modules())


def own_form(root: nn.Module, name: str, shape: list[int]) -> tuple[str, list[int]]:
    """The name and shape of the model's tensor that this parameter is a part of."""
    found = _replaced(root, name)
    if found is None:
        return name, shape
    if found.tensor is None:
        return f"{found.block_name}.gate.weight", shape
    whole, _, parts = _PLACES[found.tensor]
    local_experts, rows, columns = shape
    return f"{found.block_name}.experts.{whole}", [local_experts * found.block.ep_size, rows * parts, columns]


def own_fragments(root: nn.Module, fragment: Fragment, shape: list[int]) -> Iterator[Fragment]:
    """A fragment of one of DeepSpeed's parameters, as fragments of the model's own tensor."""
    found = _replaced(root, fragment.name)
    name, _ = own_form(root, fragment.name, shape)
    if found is None or found.tensor is None:
        yield fragment._replace(name=name)
        return
    _, part, parts = _PLACES[found.tensor]
    local_experts = shape[0]
    size = math.prod(shape[1:])
    # In the model's tensor, each expert's gate and up halves alternate. So the fragment is cut at each expert's end.
    for local in range(local_experts):
        low = max(fragment.start, local * size)
        high = min(fragment.start + fragment.length, (local + 1) * size)
        if low < high:
            expert = found.block.ep_rank * local_experts + local
            start = (expert * parts + part) * size + low - local * size
            yield Fragment(name, start, high - low, fragment.offset + low - fragment.start)
