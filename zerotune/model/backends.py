"""Three back ends for attention over a packed row.

Each takes [tokens, heads, size] tensors, with the keys already gathered.
"""

import importlib.util
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zerotune.packing.batch import Spans


class AttentionVariant(NamedTuple):
    """What a layer asks of attention, beyond causality."""

    scale: float
    dropout: float = 0.0
    window: int | None = None
    """The size of the sliding window, including the query's own token."""
    softcap: float | None = None
    sinks: Tensor | None = None
    """Attention sinks: one logit per head, which takes part in the softmax but has no value vector."""


Backend = Callable[[Tensor, Tensor, Tensor, Spans, AttentionVariant], Tensor]


def _visible(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    mask = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
    return mask.triu(keys - queries - window + 1) if window else mask


def _explicit(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, variant: AttentionVariant) -> Tensor:
    logits = query @ key.transpose(-1, -2) * variant.scale
    if variant.softcap:
        logits = torch.tanh(logits / variant.softcap) * variant.softcap
    logits = logits.masked_fill(~mask, -torch.inf)
    if variant.sinks is not None:
        logits = torch.cat([logits, variant.sinks.view(1, -1, 1, 1).expand(*logits.shape[:-1], 1)], dim=-1)
    weights = logits.softmax(-1, dtype=torch.float32)[..., : key.shape[-2]].to(value.dtype)
    return F.dropout(weights, variant.dropout) @ value


def sdpa(query: Tensor, key: Tensor, value: Tensor, spans: Spans, variant: AttentionVariant) -> Tensor:
    """PyTorch's SDPA, called once per span, so that no mask is larger than one sequence."""
    explicit = variant.softcap or variant.sinks is not None
    if explicit or query.is_cuda:  # CUDA's memory-efficient kernel does not support GQA.
        key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], dim=1) for tensor in (key, value))
    outputs = []
    # `split` has one backward for all spans; slicing would allocate a whole row's gradient for each.
    for parts in zip(
        query.split(spans.query_lengths), key.split(spans.key_lengths), value.split(spans.key_lengths), strict=True
    ):
        q, k, v = (part.transpose(0, 1)[None] for part in parts)
        queries, keys = q.shape[2], k.shape[2]
        plain = queries == keys and keys <= (variant.window or keys)
        if explicit:
            output = _explicit(q, k, v, _visible(queries, keys, variant.window, q.device), variant)
        else:
            mask = None if plain else _visible(queries, keys, variant.window, q.device)
            output = F.scaled_dot_product_attention(
                q,
                k,
                v,
                mask,
                variant.dropout,
                is_causal=plain,
                scale=variant.scale,
                enable_gqa=q.shape[1] != k.shape[1],
            )
        outputs.append(output.squeeze(0).transpose(0, 1))
    return torch.cat(outputs)


def _fits_flash(query: Tensor, value: Tensor, variant: AttentionVariant) -> bool:
    size = query.shape[-1]
    return variant.sinks is None and size == value.shape[-1] and size <= 256 and size % 8 == 0


def flash_attn(query: Tensor, key: Tensor, value: Tensor, spans: Spans, variant: AttentionVariant) -> Tensor:
    """The varlen kernel of the flash-attn package."""
    from flash_attn import flash_attn_varlen_func

    if not _fits_flash(query, value, variant) or (variant.softcap and variant.dropout):
        return sdpa(query, key, value, spans, variant)
    return flash_attn_varlen_func(
        *(query, key, value, spans.cu_seqlens_q, spans.cu_seqlens_k, max(spans.query_lengths), max(spans.key_lengths)),
        dropout_p=variant.dropout,
        softmax_scale=variant.scale,
        causal=True,
        window_size=(variant.window - 1, 0) if variant.window else (-1, -1),
        softcap=variant.softcap or 0.0,
    )


def torch_flash(query: Tensor, key: Tensor, value: Tensor, spans: Spans, variant: AttentionVariant) -> Tensor:
    """PyTorch's flash kernel. The operator is called directly, since `torch.nn.attention.varlen` has no dropout."""
    if not _fits_flash(query, value, variant) or variant.softcap:
        return sdpa(query, key, value, spans, variant)
    return torch.ops.aten._flash_attention_forward(
        *(query.contiguous(), key.contiguous(), value.contiguous(), spans.cu_seqlens_q, spans.cu_seqlens_k),
        *(max(spans.query_lengths), max(spans.key_lengths), variant.dropout),
        is_causal=True,
        return_debug_mask=False,
        scale=variant.scale,
        window_size_left=variant.window - 1 if variant.window else None,
        window_size_right=0 if variant.window else None,
    )[0]


BACKENDS: dict[str, Backend] = {"flash-attn": flash_attn, "torch-flash": torch_flash, "sdpa": sdpa}


def flash_backends(device: torch.device, dtype: torch.dtype) -> list[str]:
    """The flash back ends that can run on this device, best first."""
    if device.type != "cuda" or dtype == torch.float32 or torch.cuda.get_device_capability(device) < (8, 0):
        return []
    return ["flash-attn", "torch-flash"] if importlib.util.find_spec("flash_attn") else ["torch-flash"]
