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

# Each is the most queries in a tile, and the most logits over all heads.
_CPU_TILE = (256, 1 << 24)
_GPU_TILE = (1024, 1 << 27)
_FEWEST_QUERIES = 16
# CUDA's memory-efficient kernel needs both.
_LSE_ALIGNMENT = 32
_MASK_ALIGNMENT = 16

aten = torch.ops.aten


class _Tile(NamedTuple):
    """Some queries of one span, with all the keys that any of them sees."""

    queries: slice
    keys: slice
    causal: bool
    """Whether the kernel's own causal mask applies, which is right only for a square."""
    masked: bool

    def of(self, operands: QKV) -> QKV:
        """The tile's part of a call's operands, as [1, heads, tokens, size] views."""
        query = operands.query[self.queries]
        key = operands.key[self.keys]
        value = operands.value[self.keys]
        return QKV(heads_first(query), heads_first(key), heads_first(value))

    def mask(self, window: int | None, like: Tensor) -> Tensor | None:
        """An additive [queries, keys] mask, in which the last query sees the last key."""
        if not self.masked:
            return None
        queries = self.queries.stop - self.queries.start
        keys = self.keys.stop - self.keys.start
        diagonal = keys - queries
        # The rows are allocated with padding and sliced at the end, so that their stride is aligned.
        padding = -keys % _MASK_ALIGNMENT
        visible = like.new_ones(queries, keys + padding, dtype=torch.bool).tril_(diagonal)
        if window:
            visible.triu_(diagonal - window + 1)
        return like.new_full(visible.shape, -torch.inf).masked_fill_(visible, 0)[:, :keys]


def heads_first(tensor: Tensor) -> Tensor:
    """[tokens, heads, ...] -> [1, heads, tokens, ...], as a view."""
    return tensor.transpose(0, 1)[None]


def tokens_first(tensor: Tensor) -> Tensor:
    """The inverse of `heads_first`."""
    return tensor[0].transpose(0, 1)


def _span_ranges(lengths: list[int]) -> Iterator[tuple[int, int]]:
    """The start and the end of each span, when they lie one after another."""
    return itertools.pairwise(itertools.accumulate(lengths, initial=0))


def _tiles(call: Call, window: int | None, query: Tensor, is_fused: bool) -> Iterator[_Tile]:
    most_queries, most_logits = _CPU_TILE if query.is_cpu else _GPU_TILE
    heads = query.shape[1]
    spans = zip(_span_ranges(call.query_lengths), _span_ranges(call.key_lengths), strict=True)
    for (first_query, query_end), (first_key, key_end) in spans:
        queries = query_end - first_query
        keys = key_end - first_key
        visible_keys = min(keys, window or keys)
        # The kernel's causal mask is aligned at the first key, and has no window, so it suits only a plain square.
        is_plain_square = queries == keys and visible_keys == keys
        if is_fused and (not call.causal or is_plain_square):
            yield _Tile(slice(first_query, query_end), slice(first_key, key_end), call.causal, masked=False)
            continue

        size = max(_FEWEST_QUERIES, min(most_queries, most_logits // (heads * visible_keys)))
        # A causal span's last query is its last key, so this leads from any query's index to that of its key.
        key_offset = key_end - query_end
        for start in range(first_query, query_end, size):
            end = min(start + size, query_end)
            tile_first_key = first_key
            if window:
                tile_first_key = max(first_key, start + key_offset - window + 1)
            tile_key_end = end + key_offset if call.causal else key_end
            yield _Tile(slice(start, end), slice(tile_first_key, tile_key_end), causal=False, masked=call.causal)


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
        lse = query.new_empty(query.shape[:2], dtype=torch.float32)
        rng: list[Tensor] = []
        for tile in _tiles(call, variant.window, query, self.is_fused):
            part = self.forward_tile(tile.of(operands), tile.mask(variant.window, query), tile.causal, variant)
            output[tile.queries] = tokens_first(part.output)
            lse[tile.queries] = tokens_first(part.lse)
            rng += part.rng
        return Attended(output, lse, rng)

    def backward(
        self, upstream: Tensor, operands: QKV, merged: Attended, call: Call, variant: AttentionVariant
    ) -> Gradients:
        """See `Backend`."""
        query = operands.query
        tiles = list(_tiles(call, variant.window, query, self.is_fused))
        # A query is in exactly one tile. A key may be in many, so its gradients are summed, in fp32.
        to_query = torch.empty_like(query)
        to_key = torch.zeros_like(operands.key, dtype=torch.float32)
        to_value = torch.zeros_like(operands.value, dtype=torch.float32)
        # The forward pass has appended the same number of RNG tensors for each tile.
        rng_per_tile = len(merged.rng) // len(tiles)
        for index, tile in enumerate(tiles):
            tile_upstream = heads_first(upstream[tile.queries])
            tile_merged = Attended(
                output=heads_first(merged.output[tile.queries]),
                lse=heads_first(merged.lse[tile.queries]),
                rng=merged.rng[index * rng_per_tile : (index + 1) * rng_per_tile],
            )
            mask = tile.mask(variant.window, query)
            parts = self.backward_tile(tile_upstream, tile.of(operands), tile_merged, mask, tile.causal, variant)
            to_query[tile.queries] = tokens_first(parts[0])
            to_key[tile.keys].add_(tokens_first(parts[1]))
            to_value[tile.keys].add_(tokens_first(parts[2]))
        return to_query, to_key, to_value


def _without_gqa(tile: QKV) -> QKV:
    """Give each query head its own copy of the key and the value."""
    groups = tile.query.shape[1] // tile.key.shape[1]
    if groups == 1:
        return tile
    return QKV(tile.query, tile.key.repeat_interleave(groups, 1), tile.value.repeat_interleave(groups, 1))


def _summed_over_groups(gradients: Gradients, tile: QKV) -> Gradients:
    """The backward pass of `_without_gqa`."""
    to_query, to_key, to_value = gradients
    key_heads = tile.key.shape[1]
    to_key = to_key.unflatten(1, (key_heads, -1)).sum(2)
    to_value = to_value.unflatten(1, (key_heads, -1)).sum(2)
    return to_query, to_key, to_value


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
        compute_lse = True
        output, lse, *rng = aten._scaled_dot_product_efficient_attention(
            *_without_gqa(tile), bias, compute_lse, variant.dropout, causal, scale=variant.scale
        )
        # The kernel pads the log-sum-exp to its alignment.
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
        # The kernel expects the log-sum-exp to be padded as its forward pass has left it.
        lse = F.pad(merged.lse, (0, -queries % _LSE_ALIGNMENT), value=torch.inf).contiguous()
        wanted = [True, True, True, False]  # The query, the key and the value get gradients, and the bias does not.
        gradients = aten._scaled_dot_product_efficient_attention_backward(
            upstream,
            *_without_gqa(tile),
            bias,
            merged.output,
            lse,
            *merged.rng,
            variant.dropout,
            wanted,
            causal,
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
        logits = (tile.query @ tile.key.mT).float().mul_(variant.scale)  # [1, heads, queries, keys]
        if variant.softcap:
            logits.div_(variant.softcap).tanh_().mul_(variant.softcap)
        return logits

    @staticmethod
    def _dropout_factors(like: Tensor, seed: Tensor, dropout: float) -> Tensor:
        generator = torch.Generator(like.device).manual_seed(int(seed))
        return torch.empty_like(like).bernoulli_(1 - dropout, generator=generator).div_(1 - dropout)

    def forward_tile(self, tile: QKV, mask: Tensor | None, causal: bool, variant: AttentionVariant) -> Attended:
        """Attention over one tile."""
        tile = _without_gqa(tile)
        rng = []
        if variant.dropout:
            # Only a seed is kept for the backward pass. It is on the host, so reading it does not wait for the device.
            rng.append(torch.randint(1 << 62, (), device="cpu"))
        logits = self._logits(tile, variant)
        if mask is not None:
            logits.add_(mask)
        lse = logits.logsumexp(-1)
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
        repeated = _without_gqa(tile)
        query, key, value = repeated
        logits = self._logits(repeated, variant)
        cap_derivative: Tensor | int = 1
        if variant.softcap:
            # This is 1 - tanh^2. It is taken before the mask makes some logits infinite.
            cap_derivative = 1 - (logits / variant.softcap).square_()
        if mask is not None:
            logits.add_(mask)
        # The merged log-sum-exp normalizes the weights over all of a query's keys, and not only over this tile's.
        weights = logits.sub_(merged.lse[..., None]).exp_()
        kept: Tensor | int = 1
        if variant.dropout:
            kept = self._dropout_factors(weights, merged.rng[0], variant.dropout)

        to_value = (weights * kept).to(value.dtype).mT @ upstream
        to_weights = (upstream @ value.mT).float().mul_(kept)
        # The softmax's backward pass needs the sum of weights * to_weights over all keys, which is upstream . output.
        to_logits = to_weights.sub_((upstream.float() * merged.output).sum(-1, keepdim=True)).mul_(weights)
        to_logits = to_logits.mul_(cap_derivative).mul_(variant.scale).to(query.dtype)
        return _summed_over_groups((to_logits @ key, to_logits.mT @ query, to_value), tile)
