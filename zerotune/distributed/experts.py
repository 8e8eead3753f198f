"""Expert parallelism's parameters under the model's own names, so that a checkpoint does not depend on it.

DeepSpeed replaces each MoE block. A rank's `w1` and `w3` are the gate and up halves of its own experts in the model's
`gate_up_proj` [experts, 2 x width, hidden], and its `w2` their part of `down_proj`. Without expert parallelism, and
for every other parameter, both functions change nothing.
"""

import math
import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from zerotune.distributed.parameters import Fragment

# For each of DeepSpeed's tensors: the model's tensor that holds it, its index in there, and the number of parts.
_PLACES = {"w1": ("gate_up_proj", 0, 2), "w3": ("gate_up_proj", 1, 2), "w2": ("down_proj", 0, 1)}


def _block_of(root: nn.Module, name: str) -> tuple[Any, str, str] | None:
    match = re.fullmatch(r"(.*)\.(experts\.w[123]|router\.gate\.weight)", name)
    block = match and root.get_submodule(match[1])
    return (block, match[1], match[2]) if match and hasattr(block, "ep_rank") else None


def own_form(root: nn.Module, name: str, shape: list[int]) -> tuple[str, list[int]]:
    """The name and shape of the model's tensor that this parameter is a part of."""
    if (found := _block_of(root, name)) is None:
        return name, shape
    block, prefix, rest = found
    if rest.startswith("router"):
        return f"{prefix}.gate.weight", shape
    own, _, parts = _PLACES[rest[-2:]]
    return f"{prefix}.experts.{own}", [shape[0] * block.ep_size, shape[1] * parts, shape[2]]


def own_fragments(root: nn.Module, fragment: Fragment, shape: list[int]) -> Iterator[Fragment]:
    """A fragment of one of DeepSpeed's parameters, as fragments of the model's own tensor."""
    found, name = _block_of(root, fragment.name), own_form(root, fragment.name, shape)[0]
    if found is None or found[2].startswith("router"):
        yield fragment._replace(name=name)
        return
    (_, part, parts), size = _PLACES[found[2][-2:]], math.prod(shape[1:])
    for local in range(shape[0]):
        low, high = max(fragment.start, local * size), min(fragment.start + fragment.length, (local + 1) * size)
        if low < high:
            slab = (found[0].ep_rank * shape[0] + local) * parts + part
            yield Fragment(name, slab * size + low - local * size, high - low, fragment.offset + low - fragment.start)
