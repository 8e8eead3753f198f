"""Attention over a paged KV cache, for sampling.

The cache is one pool of slots per layer, in pages. A sequence is a list of pages, which it may share with others.
A pass is a packed row: either pieces of prompts (a prefill), or one new token for each sequence (a decoding step).
"""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from zerotune.attention.backends import BACKENDS, first_accepting
from zerotune.attention.base import QKV, Attended, AttentionVariant
from zerotune.attention.tiled import Eager, Sdpa
from zerotune.attention.tree import merge_into
from zerotune.packing.schedule import Call

PagedKernel = Literal["flex", "gather", "pool"]
"""`flex` reads each row's pages in place. `gather` copies them first. `pool` attends to the whole pool under a mask,
which reads a shared prefix once and suits a few rows on a CPU."""
EMPTY_PAGE = 0
"""It pads the page tables. Nothing is written to it, and no row sees it."""
_NEVER = 1 << 30
"""A position that no row reaches."""
_FLEX_QUERY_BLOCK = 128
_FLEX_SHAPES = 1 << 16
"""FlexAttention is compiled for each batch size, pool size and variant. Dynamo raises an error beyond its limit on
their number, so that limit is put out of any run's reach."""
_GATHERED_ELEMENTS = 1 << 27
"""`gather` copies this many elements of the keys at a time, or one row's. That bounds its memory, and keeps the offsets
of the heads within the 32 bits that CUDA's memory-efficient kernel has for them."""


class KVPool:
    """The keys and values of all layers, each as [key heads, slots, size]. A layer's are allocated at its first use."""

    def __init__(self, page_size: int) -> None:
        self.page_size = page_size
        self.pages = 0
        self.layers: list[list[Tensor]] = []

    def grow(self, pages: int) -> None:
        """Make room for this many pages. What is stored stays in its slots."""
        added = (pages - self.pages) * self.page_size
        for layer in self.layers:
            for index, tensor in enumerate(layer):
                layer[index] = F.pad(tensor, (0, 0, 0, added))
        self.pages = pages

    def write(self, layer: int, operands: QKV, slots: Tensor) -> list[Tensor]:
        """Store the pass's keys and values, and return all of the layer's."""
        new = [operands.key.transpose(0, 1), operands.value.transpose(0, 1)]
        if layer == len(self.layers):
            # A masked slot is still multiplied by zero, so it must hold a finite number.
            self.layers.append([part.new_zeros(len(part), self.pages * self.page_size, part.shape[2]) for part in new])
        for stored, part in zip(self.layers[layer], new, strict=True):
            stored.index_copy_(1, slots, part)
        return self.layers[layer]

    def copy(self, layer: int, sources: Tensor, destinations: Tensor) -> None:
        """Copy some of a layer's slots to others."""
        for stored in self.layers[layer]:
            stored.index_copy_(1, destinations, stored.index_select(1, sources))


def _with_sinks(output: Tensor, lse: Tensor, sinks: Tensor | None) -> Tensor:
    """A sink has no value, so it only takes its share of the softmax from the keys."""
    if sinks is None:
        return output
    return (output * (lse - sinks.float()).sigmoid()[..., None]).to(output.dtype)


@dataclass
class CachedPass:
    """One pass of the model. It reaches every attention layer through the model's keyword arguments."""

    pool: KVPool
    position_ids: Tensor  # [1, tokens]
    slots: Tensor  # [tokens]: where each token's key and value go
    layer: int = field(default=0, init=False)
    """Layers are counted as they are called, because a model may call one module several times."""

    two_way_layers: Collection[int] = field(default=(), kw_only=True)

    def attend(
        self, operands: QKV, variant: AttentionVariant, sinks: Tensor | None, is_two_way: bool = False
    ) -> Tensor:
        """Cache the next layer's keys and values, and return its output as [tokens, heads, size]."""
        keys, values = self.pool.write(self.layer, operands, self.slots)
        attended = self._attended(operands, keys, values, variant)
        self.layer += 1
        if is_two_way:
            attended = self._with_later_tokens(attended, operands, variant)
        return _with_sinks(attended.output, attended.lse, sinks)

    def _with_later_tokens(self, attended: Attended, operands: QKV, variant: AttentionVariant) -> Attended:
        """Only a prefill has images."""
        return attended

    def _attended(self, operands: QKV, keys: Tensor, values: Tensor, variant: AttentionVariant) -> Attended:
        raise NotImplementedError


@dataclass
class PrefillPass(CachedPass):
    """Pieces of prompts, each of which attends causally to its sequence so far."""

    call: Call
    copies: Tensor  # [2, count]
    """Sources and destinations. A sequence that forks within a page copies that page's start, which may be new."""
    backends: Sequence[str]
    ahead: Call | None = None
    """The call in which the tokens of the pass's images attend to their later ones."""

    def _with_later_tokens(self, attended: Attended, operands: QKV, variant: AttentionVariant) -> Attended:
        call = self.ahead
        if call is None:
            return attended
        variant = variant._replace(window=None)
        query, key, value = operands
        taken = QKV(query[call.queries].contiguous(), key[call.keys].contiguous(), value[call.keys].contiguous())
        part = BACKENDS[first_accepting(self.backends, taken, variant)].forward(taken, call, variant)
        output = attended.output.float()
        merge_into(output, attended.lse, call.queries, part)
        return Attended(output.to(value.dtype), attended.lse)

    def _attended(self, operands: QKV, keys: Tensor, values: Tensor, variant: AttentionVariant) -> Attended:
        if self.copies.shape[1]:
            self.pool.copy(self.layer, *self.copies)
        seen = [stored.transpose(0, 1)[self.call.keys].contiguous() for stored in (keys, values)]
        operands = QKV(operands.query.contiguous(), *seen)
        return BACKENDS[first_accepting(self.backends, operands, variant)].forward(operands, self.call, variant)


@functools.cache
def _compiled_flex() -> Callable[..., Any]:
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    limits = torch._dynamo.config.patch(recompile_limit=_FLEX_SHAPES, accumulated_recompile_limit=_FLEX_SHAPES)
    return limits(compiled)


def _is_visible(key_positions: Tensor, positions: Tensor, window: int | None) -> Tensor:
    is_earlier = key_positions <= positions
    if window:
        return is_earlier & (key_positions > positions - window)
    return is_earlier


def _one_tile(tile: QKV, mask: Tensor, variant: AttentionVariant) -> Attended:
    kernel = Sdpa() if Sdpa().accepts(tile, variant) else Eager()
    return kernel.forward_tile(tile, mask, False, variant)


@dataclass
class DecodingPass(CachedPass):
    """One token for each row. Its shapes depend on no tensor's values, and it reads nothing back to the host."""

    table: Tensor  # [rows, width]: each row's pages in order, padded with `EMPTY_PAGE`
    kernel: PagedKernel
    used_pages: int
    """No row has a page from this number on."""
    masks: dict[int | None, Tensor | BlockMask] = field(default_factory=dict, init=False)
    """By the sliding window. All layers with the same one share their mask."""

    def _page_starts(self, pages: int) -> Tensor:
        """[rows, pages]: the position at which each page of the pool starts in each row."""
        rows, width = self.table.shape
        starts = torch.arange(width, device=self.table.device) * self.pool.page_size
        by_page = self.table.new_full((rows, pages), _NEVER).scatter_(1, self.table, starts.expand(rows, -1))
        by_page[:, EMPTY_PAGE].fill_(_NEVER)
        return by_page

    def _additive(self, key_positions: Tensor, window: int | None, like: Tensor) -> Tensor:
        is_visible = _is_visible(key_positions, self.position_ids.T, window)  # [rows, keys]
        return like.new_full(is_visible.shape, -torch.inf).masked_fill_(is_visible, 0)

    def _in_the_pool(self, query: Tensor, keys: Tensor, values: Tensor, variant: AttentionVariant) -> Attended:
        rows, key_heads, group, _ = query.shape
        size = self.pool.page_size
        if variant.window not in self.masks:
            key_positions = self._page_starts(self.used_pages)[..., None] + torch.arange(size, device=query.device)
            mask = self._additive(key_positions.flatten(1), variant.window, query)
            self.masks[variant.window] = mask.repeat_interleave(group, 0)  # [rows x group, slots]
        slots = self.used_pages * size
        queries = query.transpose(0, 1).reshape(1, key_heads, rows * group, -1)
        tile = QKV(queries, keys[None, :, :slots], values[None, :, :slots])
        output, lse, _ = _one_tile(tile, self.masks[variant.window], variant)  # type: ignore[arg-type]
        by_row = (rows, group)
        return Attended(output[0].unflatten(1, by_row).transpose(0, 1), lse[0].unflatten(1, by_row).transpose(0, 1))

    def _gathered_rows(self, rows: slice, query: Tensor, pool: Sequence[Tensor], variant: AttentionVariant) -> Attended:
        """Each pair of a key head and a row becomes a head of its own."""
        table = self.table[rows]
        by_head = (query.shape[1], len(table))
        heads = by_head[0] * by_head[1]
        copies = []
        for stored in pool:
            pages = stored.unflatten(1, (-1, self.pool.page_size)).index_select(1, table.flatten())
            copies.append(pages.view(1, heads, -1, stored.shape[2]))
        queries = query[rows].transpose(0, 1).flatten(0, 1)[None]
        whole_mask = self.masks[variant.window]
        assert isinstance(whole_mask, Tensor)
        mask = whole_mask[:, rows].flatten(0, 1)[None]
        output, lse, _ = _one_tile(QKV(queries, *copies), mask, variant)
        return Attended(output[0].unflatten(0, by_head).transpose(0, 1), lse[0].unflatten(0, by_head).transpose(0, 1))

    def _gathered(self, query: Tensor, keys: Tensor, values: Tensor, variant: AttentionVariant) -> Attended:
        rows, key_heads, group, head_size = query.shape
        length = self.table.shape[1] * self.pool.page_size
        if variant.window not in self.masks:
            mask = self._additive(torch.arange(length, device=query.device), variant.window, query)
            self.masks[variant.window] = mask[None, :, None].repeat(key_heads, 1, group, 1)
        at_once = max(1, _GATHERED_ELEMENTS // (key_heads * length * head_size))
        parts = []
        for start in range(0, rows, at_once):
            parts.append(self._gathered_rows(slice(start, start + at_once), query, (keys, values), variant))
        if len(parts) == 1:
            return parts[0]
        return Attended(torch.cat([part.output for part in parts]), torch.cat([part.lse for part in parts]))

    def _block_mask(self, group: int, window: int | None) -> BlockMask:
        """The compiled kernel reads only the listed pages. The eager one ignores the lists, and masks the pool."""
        size = self.pool.page_size
        positions = self.position_ids[0]
        starts = self._page_starts(self.pool.pages)

        def is_visible(row: Tensor, head: Tensor, query: Tensor, slot: Tensor) -> Tensor:
            key_position = starts[row, slot // size] + slot % size
            return _is_visible(key_position, positions[row], window)

        table = self.table
        counts = positions // size + 1
        if window:  # The pages before the window are not read at all.
            skipped = (positions - window + 1).clamp(min=0) // size
            columns = torch.arange(table.shape[1], device=table.device) + skipped[:, None]
            table = table.gather(1, columns.clamp(max=table.shape[1] - 1))
            counts = counts - skipped
        pages = F.pad(table, (0, self.pool.pages - table.shape[1]))
        return BlockMask.from_kv_blocks(
            counts.int()[:, None, None],
            pages.int()[:, None, None],
            BLOCK_SIZE=(_FLEX_QUERY_BLOCK, size),
            mask_mod=is_visible,
            seq_lengths=(group, self.pool.pages * size),
            compute_q_blocks=False,
        )

    def _flex(self, query: Tensor, keys: Tensor, values: Tensor, variant: AttentionVariant) -> Attended:
        if variant.window not in self.masks:
            self.masks[variant.window] = self._block_mask(query.shape[2], variant.window)
        cap = variant.softcap or 0.0

        def capped(score: Tensor, *_: Tensor) -> Tensor:
            return (score / cap).tanh() * cap

        kernel: Callable[..., Any] = flex_attention
        if query.is_cuda:
            kernel = _compiled_flex()
        output, auxiliary = kernel(
            query.contiguous(),
            keys[None],  # FlexAttention broadcasts the one pool to all rows.
            values[None],
            score_mod=capped if cap else None,
            block_mask=self.masks[variant.window],
            scale=variant.scale,
            return_aux=AuxRequest(lse=True),
        )
        return Attended(output, auxiliary.lse)

    def _attended(self, operands: QKV, keys: Tensor, values: Tensor, variant: AttentionVariant) -> Attended:
        # With GQA, the query heads of one key head become several queries, so that its keys are read only once.
        query = operands.query.unflatten(1, (len(keys), -1))  # [rows, key heads, group, size]
        kernel = {"flex": self._flex, "gather": self._gathered, "pool": self._in_the_pool}[self.kernel]
        output, lse, _ = kernel(query, keys, values, variant)
        return Attended(output.flatten(1, 2), lse.flatten(1, 2))
