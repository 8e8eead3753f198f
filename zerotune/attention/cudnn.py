"""cuDNN's attention, for one long span that is either a causal square or has no mask at all.

On Hopper and Blackwell it is much faster than FlashAttention-2. It builds an execution plan for every new shape, so the
schedule gives it only spans whose lengths it has rounded down (see `packing/dense.py`).
"""

import torch
from torch import Tensor

from zerotune.attention.base import QKV, Attended, AttentionVariant, Gradients
from zerotune.attention.tiled import heads_first, tokens_first
from zerotune.packing.schedule import Call


class Cudnn:
    """PyTorch's dense operator, on views of the row's own tensors."""

    def accepts(self, operands: QKV, variant: AttentionVariant) -> bool:
        """Its backward pass takes heads of up to 128 values."""
        size = operands.query.shape[-1]
        is_plain = not (variant.window or variant.chunk or variant.softcap or variant.dropout)
        return is_plain and size == operands.value.shape[-1] and size <= 128 and size % 8 == 0

    def forward(self, operands: QKV, call: Call, variant: AttentionVariant) -> Attended:
        """See `Backend`."""
        bias = None
        compute_lse = True
        dropout = 0.0
        output, lse, _, _, _, _, seed, offset, _ = torch.ops.aten._scaled_dot_product_cudnn_attention(
            *map(heads_first, operands), bias, compute_lse, dropout, call.causal, scale=variant.scale
        )
        # Versions of PyTorch differ in the shape of the log-sum-exp, so it is kept as a pattern for the backward pass.
        return Attended(tokens_first(output), lse.reshape(output.shape[1], -1).T, [seed, offset, lse])

    def backward(
        self, upstream: Tensor, operands: QKV, merged: Attended, call: Call, variant: AttentionVariant
    ) -> Gradients:
        """See `Backend`."""
        seed, offset, forward_lse = merged.rng
        lse = merged.lse.T.contiguous().view(forward_lse.shape)
        bias = None
        cu_seqlens = None
        dropout = 0.0
        to_query, to_key, to_value = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
            heads_first(upstream),
            *map(heads_first, operands),
            heads_first(merged.output),
            lse,
            seed,
            offset,
            bias,
            cu_seqlens,
            cu_seqlens,
            len(operands.query),
            len(operands.key),
            dropout,
            call.causal,
            scale=variant.scale,
        )
        return tokens_first(to_query), tokens_first(to_key), tokens_first(to_value)
