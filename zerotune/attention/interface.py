"""The attention function that transformers calls for a packed row."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from zerotune.attention.backends import BACKENDS, DENSE_BACKENDS, first_accepting
from zerotune.attention.base import QKV, AttentionVariant
from zerotune.attention.paged import CachedPass
from zerotune.attention.tree import tree_attention
from zerotune.packing.schedule import AttentionSchedule

# transformers builds no mask for a name that it has no mask function for.
NAME = "zerotune_packed"

# A short probe cannot show what an unknown keyword does at length, so each is handled below, listed here, or refused.
_HARMLESS = frozenset(
    (
        "position_ids",
        "cache_position",
        "use_cache",
        "return_dict",
        "output_attentions",
        "output_hidden_states",
        "output_router_logits",
    )
)


class Unsupported(Exception):
    """The model asks for something that the packed path does not do."""


class AttentionUse(NamedTuple):
    """What one layer has asked of attention, and the back end that it got."""

    variant: AttentionVariant
    shapes: tuple[tuple[int, int], ...]
    """The number of heads and their size, for the query, the key and the value."""
    backend: str


@dataclass
class Packing:
    """The layout of a packed row. It reaches every attention layer through the model's keyword arguments."""

    schedule: AttentionSchedule
    position_ids: Tensor
    backends: Sequence[str]
    """Each layer uses the first of these that supports it."""
    dense_backend: str | None = None
    """The back end for long spans without a mask, if they have one of their own."""
    two_way_layers: Collection[int] = ()
    """The indices of the layers in which an image's tokens see each other in both directions."""
    seen: list[AttentionUse] = field(default_factory=list)
    """One entry for each layer, for the self-check to read."""


def _chunk_size(module: Any) -> int | None:
    """transformers has chunked attention only in the mask, so it is read from the config."""
    config = getattr(module, "config", None)
    types = getattr(config, "layer_types", None) or ()
    if "chunked_attention" in types and types[module.layer_idx] == "chunked_attention":
        return module.config.attention_chunk_size
    return None


def _tempered(module: Any, query: Tensor, position_ids: Tensor) -> Tensor:
    """Llama 4 scales a query by its index in the row, which is its position only if the row is one sequence."""
    if not getattr(module, "attn_temperature_tuning", False) or module.use_rope:
        return query

    def temperature(positions: Tensor) -> Tensor:
        return ((positions + 1) // module.floor_scale).log1p() * module.attn_scale + 1

    indices = torch.arange(query.shape[2], device=query.device)
    by_position = temperature(position_ids[0])
    by_index = temperature(indices)
    # The model has applied the factor for the index already, so that is divided out.
    return (query * (by_position / by_index)[:, None]).to(query.dtype)


def _as_operand(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """[1, heads, tokens, size] -> [tokens, heads, size]. A kernel needs all three operands in one dtype."""
    return tensor.squeeze(0).transpose(0, 1).to(dtype)


def packed_attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, size]
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    packing: Packing | CachedPass | None = None,
    is_one_sequence: bool = False,
    **others: object,
) -> tuple[Tensor, None]:
    """The function that is registered with `AttentionInterface`. It raises `Unsupported` for what it cannot do."""
    if is_one_sequence:
        return sdpa_attention_forward(module, query, key, value, attention_mask, dropout=dropout, scaling=scaling)
    if packing is None:
        raise Unsupported("its layers do not pass keyword arguments on to attention")
    if attention_mask is not None:
        raise Unsupported("it builds an attention mask of its own")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    if not is_causal:
        raise Unsupported("its attention is not causal")
    unknown = [name for name, setting in others.items() if name not in _HARMLESS and setting is not None]
    if unknown:
        raise Unsupported(f"its attention takes {', '.join(unknown)}")

    if scaling is None:
        scaling = query.shape[-1] ** -0.5
    query = _tempered(module, query, packing.position_ids)
    variant = AttentionVariant(scaling, dropout, sliding_window, softcap, _chunk_size(module))
    dtype = value.dtype
    operands = QKV(_as_operand(query, dtype), _as_operand(key, dtype), _as_operand(value, dtype))
    is_two_way = getattr(module, "layer_idx", None) in packing.two_way_layers
    if isinstance(packing, CachedPass):
        return packing.attend(operands, variant, s_aux, is_two_way)[None], None
    backend = first_accepting(packing.backends, operands, variant)
    shapes = tuple((operand.shape[1], operand.shape[2]) for operand in operands)
    packing.seen.append(AttentionUse(variant, shapes, backend))

    dense_backend = DENSE_BACKENDS[packing.dense_backend] if packing.dense_backend else None
    output = tree_attention(BACKENDS[backend], operands, packing.schedule, variant, s_aux, dense_backend, is_two_way)
    # transformers expects a [1, tokens, heads, size] output, and the attention weights, which are never formed here.
    return output[None], None


AttentionInterface.register(NAME, packed_attention)
