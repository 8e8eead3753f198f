"""Rotary embeddings whose frequencies depend on the sequence's length, as those of dynamic NTK and LongRoPE do."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedConfig

from zerotune.distributed import patches
from zerotune.model.rope.config import LENGTH, ORIGINAL_LENGTH, entries

_LONGEST_SO_FAR = "max_seq_len_cached"
"""A rotary module has this attribute, and may have one per layer type that ends in it."""


def _forget_longest(rotary: nn.Module, _inputs: object) -> None:
    attributes = vars(rotary)
    for name, longest in attributes.items():
        if name.endswith(_LONGEST_SO_FAR) and longest > attributes["original_max_seq_len"]:
            attributes[name] = 0  # Any sequence is longer, so its frequencies are computed anew.


def depends_on_length(text: PreTrainedConfig, longest: int) -> bool:
    """Whether the frequencies change with a sequence's length, up to this one."""
    for entry in entries(text).values():
        is_dynamic = entry.get("rope_type") in ("dynamic", "longrope")
        if is_dynamic and longest > (entry.get(ORIGINAL_LENGTH) or getattr(text, LENGTH)):
            return True
    return False


def rotary_modules(model: nn.Module) -> list[nn.Module]:
    """The modules that turn positions into cosines and sines."""
    return [module for module in model.modules() if "rope_type" in vars(module)]


def make_stateless(model: nn.Module) -> None:
    """Make dynamic scaling depend only on the present forward pass.

    transformers keeps the frequencies of the longest sequence so far, until one fits in the trained length again. A
    long example's loss would then depend on what its rank ran before it.
    """
    for module in rotary_modules(model):
        # The type is a name, or a dict of names by layer type.
        if "dynamic" in str(module.rope_type) and "original_max_seq_len" in vars(module):
            module.register_forward_pre_hook(_forget_longest)


def _for_length(
    length: int, forward: Callable[..., Any], hidden: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> Any:
    last_position = torch.full_like(position_ids[..., :1], length - 1)
    embeddings = forward(hidden, torch.cat([position_ids, last_position], -1), *args, **kwargs)
    return tree_map_only(Tensor, lambda embedding: embedding[:, :-1], embeddings)  # [batch, tokens, size] each


@contextlib.contextmanager
def scaled_for(rotaries: Sequence[nn.Module], length: int) -> Iterator[None]:
    """The modules take the length from the greatest position, which in a divided row only one rank has."""
    with contextlib.ExitStack() as stack:
        for module in rotaries:
            stack.enter_context(patches.forward_wrapped(module, functools.partial(_for_length, length)))
        yield
