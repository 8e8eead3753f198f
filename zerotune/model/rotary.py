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
from zerotune.packing.batch import Batch


def depends_on_length(text: PreTrainedConfig, longest: int) -> bool:
    """Whether the frequencies change with a sequence's length, up to this one."""
    parameters = getattr(text, "rope_parameters", None) or {}
    by_layer_type = [value for value in parameters.values() if isinstance(value, dict)]
    for rope in by_layer_type or [parameters]:
        trained = rope.get("original_max_position_embeddings") or getattr(text, "max_position_embeddings", longest)
        if rope.get("rope_type") in ("dynamic", "longrope") and longest > trained:
            return True
    return False


def modules(model: nn.Module) -> list[nn.Module]:
    """The modules that turn positions into cosines and sines."""
    return [module for module in model.modules() if hasattr(module, "rope_type")]


def _for_length(
    length: int, forward: Callable[..., Any], hidden: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> Any:
    first = torch.zeros_like(position_ids[..., :1])
    # The module keeps the frequencies of the longest sequence that it has seen, until a short one resets them.
    forward(hidden, first, *args, **kwargs)
    # It takes the length from the greatest position, which another rank may have.
    with_last = torch.cat([position_ids, first + length - 1], -1)
    embeddings = forward(hidden, with_last, *args, **kwargs)  # [batch, tokens + 1, size] each
    return tree_map_only(Tensor, lambda embedding: embedding[:, :-1], embeddings)


@contextlib.contextmanager
def scaled_for(rotaries: Sequence[nn.Module], batch: Batch) -> Iterator[None]:
    """In this block the frequencies depend only on the batch's longest sequence, whatever this rank has computed."""
    longest = batch.schedule.longest if batch.schedule else batch.input_ids.shape[1]
    with contextlib.ExitStack() as stack:
        for module in rotaries:
            stack.enter_context(patches.forward_wrapped(module, functools.partial(_for_length, longest)))
        yield
