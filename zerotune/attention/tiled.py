"""Attention back ends for kernels without a varlen interface.

They run one span at a time. A span that needs a mask is cut into tiles of a few hundred queries, so that no mask and no
matrix of logits grows with the square of a sequence's length.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zerotune.attention.base import QKV, Attended, AttentionVariant, Gradients
from zerotune.packing.schedule import Call

_CPU_TILE, _GPU_TILE = (256, 1 << 24), (1024, 1 << 27)
"""The most queries in a tile, and the most logits over all heads."""
_FEWEST_QUERIES = 16
_LSE_ALIGNMENT, _MASK_ALIGNMENT = 32, 16  # CUDA's memory-efficient kernel needs both.

aten = torch.ops.aten


class _Tile(NamedTuple):
    """Some queries of one span, with all the keys that any of them sees."""

    queries: slice
    keys: slice
    causal: bool
    """Whether the kernel's own causal mask applies, which is right only for a square."""
    masked: bool

    def of(self, operands: QKV) -> QKV:
        query, key, value = operands
        return QKV(*map(heads_first, (query[self.queries], key[self.keys], value[self.keys])))

    def mask(self, window: int | None, like: Tensor) -> Tensor | None:
        """An additive [queries, keys] mask, in which the last query sees the last key."""
        if not self.masked:
            return None
        queries, keys = (part.stop - part.start for part in (self.queries, self.keys))
        visible = like.new_ones(queries, keys + -keys % _MASK_ALIGNMENT, dtype=torch.bool).tril_(keys - queries)
        visible = visible.triu_(keys - queries - window + 1) if window else visible
        return like.new_full(visible.shape, -torch.inf).masked_fill_(visible, 0)[:, :keys]


def heads_first(tensor: Tensor) -> Tensor:
    """[tokens, heads, ...] -> [1, heads, tokens, ...], as a view."""
    return tensor.transpose(0, 1)[None]


def tokens_first(tensor: Tensor) -> Tensor:
    """The inverse of `heads_first`."""
    return tensor[0].transpose(0, 1)


def _tiles(call: Call, window: int | None, query: Tensor, is_fused: bool) -> Iterator[_Tile]:
    most_queries, most_logits = _CPU_TILE if query.is_cpu else _GPU_TILE
    spans = (
        itertools.pairwise(itertools.accumulate(part, initial=0)) for part in (call.query_lengths, call.key_lengths)
    )
    for (first_query, query_end), (first_key, key_end) in zip(*spans, strict=True):
        keys = key_end - first_key
        if is_fused and (not call.causal or query_end - first_query == keys <= (window or keys)):
            yield _Tile(slice(first_query, query_end), slice(first_key, key_end), call.causal, masked=False)
            continue
        size = max(_FEWEST_QUERIES, min(most_queries, most_logits // (query.shape[1] * min(keys, window or keys))))
        for start in range(first_query, query_end, size):
            end, to_key = min(start + size, query_end), key_end - query_end
            oldest = max(first_key, start + to_key - window + 1) if window else first_key
            yield _Tile(slice(start, end), slice(oldest, end + to_key if call.causal else key_end), False, call.causal)


class _Tiled(ABC):
    """A `Backend` made of a kernel for one tile, which takes [1, heads, tokens, size] tensors."""

    is_fused: bool
    """Whether the kernel keeps no logits, so that a span without a mask need not be cut."""

    @abstractmethod
    def forward_tile(self, tile: QKV, mask: Tensor | None, causal: bool, variant: AttentionVariant) -> Attended:
        """Attention over one tile."""

    @abstractmethod
    def backward_tile(
        self,
        upstream: Tensor,
        tile: QKV,
        merged: Attended,
        mask: Tensor | None,
        causal: bool,
        variant: AttentionVariant,
    ) -> Gradients:
        """The gradients of one tile."""

    def forward(self, operands: QKV, call: Call, variant: AttentionVariant) -> Attended:
        """See `Backend`."""
        query = operands.query
        output = query.new_empty(*query.shape[:2], operands.value.shape[-1])
        lse, rng = query.new_empty(query.shape[:2], dtype=torch.float32), list[Tensor]()
        for tile in _tiles(call, variant.window, query, self.is_fused):
            part = self.forward_tile(tile.of(operands), tile.mask(variant.window, query), tile.causal, variant)
            output[tile.queries], lse[tile.queries] = tokens_first(part.output), tokens_first(part.lse)
            rng += part.rng
        return Attended(output, lse, rng)

    def backward(
        self, upstream: Tensor, operands: QKV, merged: Attended, call: Call, variant: AttentionVariant
    ) -> Gradients:
        """See `Backend`."""
        query, tiles = operands.query, list(_tiles(call, variant.window, operands.query, self.is_fused))
        to_query = torch.empty_like(query)
        to_key, to_value = (torch.zeros_like(operand, dtype=torch.float32) for operand in operands[1:])
        per_tile = len(merged.rng) // len(tiles)
        for index, tile in enumerate(tiles):
            own_upstream, output, lse = (heads_first(whole[tile.queries]) for whole in (upstream, *merged[:2]))
            own = Attended(output, lse, merged.rng[index * per_tile : (index + 1) * per_tile])
            mask = tile.mask(variant.window, query)
            parts = self.backward_tile(own_upstream, tile.of(operands), own, mask, tile.causal, variant)
            to_query[tile.queries] = tokens_first(parts[0])
            to_key[tile.keys].add_(tokens_first(parts[1]))
            to_value[tile.keys].add_(tokens_first(parts[2]))
        return to_query, to_key, to_value


def _without_gqa(tile: QKV) -> QKV:
    """Give each query head its own copy of the key and the value."""
    groups = tile.query.shape[1] // tile.key.shape[1]
    return tile if groups == 1 else QKV(tile.query, *(part.repeat_interleave(groups, 1) for part in tile[1:]))


def _summed_over_groups(gradients: Gradients, tile: QKV) -> Gradients:
    to_key, to_value = (part.unflatten(1, (tile.key.shape[1], -1)).sum(2) for part in gradients[1:])
    return gradients[0], to_key, to_value


class Sdpa(_Tiled):
    """The fused kernels behind PyTorch's SDPA: flash attention on a CPU, and memory-efficient attention on CUDA."""

    is_fused = True

    def accepts(self, operands: QKV, variant: AttentionVariant) -> bool:
        """Neither has soft-capping, and the CPU's has no dropout."""
        sizes = {operand.shape[-1] for operand in operands}
        if operands.query.is_cpu:
            return not variant.softcap and not variant.dropout and len(sizes) == 1
        return not variant.softcap and all(size % 8 == 0 for size in sizes)

    def forward_tile(self, tile: QKV, mask: Tensor | None, causal: bool, variant: AttentionVariant) -> Attended:
        """Attention over one tile."""
        if tile.query.is_cpu:
            kernel = aten._scaled_dot_product_flash_attention_for_cpu
            return Attended(*kernel(*tile, 0.0, causal, attn_mask=mask, scale=variant.scale))
        _, heads, queries, _ = tile.query.shape
        bias = None if mask is None else mask.expand(1, heads, -1, -1)
        output, lse, *rng = aten._scaled_dot_product_efficient_attention(
            *_without_gqa(tile), bias, True, variant.dropout, causal, scale=variant.scale
        )
        return Attended(output, lse[..., :queries], rng)

    def backward_tile(
        self,
        upstream: Tensor,
        tile: QKV,
        merged: Attended,
        mask: Tensor | None,
        causal: bool,
        variant: AttentionVariant,
    ) -> Gradients:
        """The gradients of one tile."""
        if tile.query.is_cpu:
            kernel = aten._scaled_dot_product_flash_attention_for_cpu_backward
            return kernel(upstream, *tile, merged.output, merged.lse, 0.0, causal, attn_mask=mask, scale=variant.scale)
        _, heads, queries, _ = tile.query.shape
        bias = None if mask is None else mask.expand(1, heads, -1, -1)
        lse = F.pad(merged.lse, (0, -queries % _LSE_ALIGNMENT), value=torch.inf).contiguous()
        gradients = aten._scaled_dot_product_efficient_attention_backward(
            *(upstream, *_without_gqa(tile), bias, merged.output, lse, *merged.rng),
            *(variant.dropout, [True, True, True, False], causal),
            scale=variant.scale,
        )
        return _summed_over_groups(gradients[:3], tile)


class Eager(_Tiled):
    """Attention in plain PyTorch operations. The backward pass computes the logits again."""

    is_fused = False

    def accepts(self, operands: QKV, variant: AttentionVariant) -> bool:
        """It supports everything."""
        return True

    @staticmethod
    def _logits(tile: QKV, variant: AttentionVariant) -> Tensor:
        logits = (tile.query @ tile.key.mT).float().mul_(variant.scale)
        return logits.div_(variant.softcap).tanh_().mul_(variant.softcap) if variant.softcap else logits

    @staticmethod
    def _dropout_factors(like: Tensor, seed: Tensor, dropout: float) -> Tensor:
        generator = torch.Generator(like.device).manual_seed(int(seed))
        return torch.empty_like(like).bernoulli_(1 - dropout, generator=generator).div_(1 - dropout)

    def forward_tile(self, tile: QKV, mask: Tensor | None, causal: bool, variant: AttentionVariant) -> Attended:
        """Attention over one tile."""
        tile, rng = _without_gqa(tile), [torch.randint(1 << 62, (), device="cpu")] if variant.dropout else []
        logits = self._logits(tile, variant)
        lse = (logits if mask is None else logits.add_(mask)).logsumexp(-1)
        weights = logits.sub_(lse[..., None]).exp_()
        if variant.dropout:
            weights *= self._dropout_factors(weights, rng[0], variant.dropout)
        return Attended(weights.to(tile.value.dtype) @ tile.value, lse, rng)

    def backward_tile(
        self,
        upstream: Tensor,
        tile: QKV,
        merged: Attended,
        mask: Tensor | None,
        causal: bool,
        variant: AttentionVariant,
    ) -> Gradients:
        """The gradients of one tile, as in Algorithm 4 of FlashAttention (Dao et al. 2022)."""
        query, key, value = repeated = _without_gqa(tile)
        logits = self._logits(repeated, variant)
        cap_derivative = 1 - (logits / variant.softcap).square_() if variant.softcap else 1
        weights = (logits if mask is None else logits.add_(mask)).sub_(merged.lse[..., None]).exp_()
        kept = self._dropout_factors(weights, merged.rng[0], variant.dropout) if variant.dropout else 1
        to_value = (weights * kept).to(value.dtype).mT @ upstream
        to_weights = (upstream @ value.mT).float().mul_(kept)
        to_logits = to_weights.sub_((upstream.float() * merged.output).sum(-1, keepdim=True)).mul_(weights)
        to_logits = to_logits.mul_(cap_derivative).mul_(variant.scale).to(query.dtype)
        return _summed_over_groups((to_logits @ key, to_logits.mT @ query, to_value), tile)
