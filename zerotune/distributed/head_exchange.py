"""Exchange heads for tokens (Jacobs et al. 2023, DeepSpeed Ulysses).

Each rank has all heads of some tokens. One all-to-all gives it all tokens of some heads, on which attention, a
convolution or a scan runs as it would on one rank. A second one returns the result.

DeepSpeed's own all-to-all needs the ranks to divide both the tokens and the heads. This one takes any numbers.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from zerotune.distributed import groups


class _Layout(NamedTuple):
    """What each rank of the group has of one tensor, before and after the exchange."""

    tokens: Sequence[int]
    heads: Sequence[range]
    """With GQA, several ranks may need the same head."""
    rank: int

    @property
    def head_count(self) -> int:
        return self.heads[-1].stop

    def sizes(self, head_shape: Sequence[int]) -> tuple[list[int], list[int]]:
        """The elements that this rank sends to each rank when it gives heads away, and those that it receives."""
        width = math.prod(head_shape)
        own_tokens = self.tokens[self.rank]
        own_heads = len(self.heads[self.rank])
        sent = [own_tokens * len(heads) * width for heads in self.heads]
        received = [tokens * own_heads * width for tokens in self.tokens]
        return sent, received


def _to_heads(tensor: Tensor, layout: _Layout) -> Tensor:
    """[own tokens, heads, ...] -> [tokens, own heads, ...]"""
    tokens, _, *head_shape = tensor.shape
    sent_sizes, received_sizes = layout.sizes(head_shape)
    sent = tensor.new_empty(sum(sent_sizes))
    for part, heads in zip(sent.split(sent_sizes), layout.heads, strict=True):
        part.view(tokens, len(heads), *head_shape).copy_(tensor[:, heads.start : heads.stop])
    # The parts arrive in the order of the ranks, which is that of the tokens.
    received = tensor.new_empty(sum(layout.tokens), len(layout.heads[layout.rank]), *head_shape)
    dist.all_to_all_single(received.view(-1), sent, received_sizes, sent_sizes, groups.of_size(len(layout.tokens)))
    return received


def _to_tokens(tensor: Tensor, layout: _Layout) -> Tensor:
    """[tokens, own heads, ...] -> [own tokens, heads, ...]. A head that several ranks have gets their sum."""
    head_shape = tensor.shape[2:]
    received_sizes, sent_sizes = layout.sizes(head_shape)
    received = tensor.new_empty(sum(received_sizes))
    sent = tensor.contiguous().view(-1)
    dist.all_to_all_single(received, sent, received_sizes, sent_sizes, groups.of_size(len(layout.tokens)))

    tokens = layout.tokens[layout.rank]
    shape = (tokens, layout.head_count, *head_shape)
    has_shared_heads = sum(map(len, layout.heads)) > layout.head_count
    if has_shared_heads:
        result = tensor.new_zeros(shape, dtype=torch.float32)
        write = Tensor.add_
    else:
        result = tensor.new_empty(shape)
        write = Tensor.copy_  # type: ignore[assignment]
    for part, heads in zip(received.split(received_sizes), layout.heads, strict=True):
        write(result[:, heads.start : heads.stop], part.view(tokens, len(heads), *head_shape))
    return result.to(tensor.dtype)


_Direction = Callable[[Tensor, _Layout], Tensor]


class _Exchange(torch.autograd.Function):
    """Each direction is the other's backward pass. One node for all tensors keeps the ranks' collectives in order."""

    @staticmethod
    def forward(
        ctx: Any, there: _Direction, back: _Direction, layouts: Sequence[_Layout], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.back = back
        ctx.layouts = layouts
        return tuple(map(there, tensors, layouts))

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *map(ctx.back, upstream, ctx.layouts)


def _serving(heads: range, group: int) -> range:
    """The heads that serve these, in a tensor that has one for each `group` of them."""
    return range(heads.start // group, math.ceil(heads.stop / group))


def _in_equal_groups(tensor: Tensor, heads: range, group: int) -> Tensor:
    """Repeat the tensor's heads so that each serves equally many of this rank's `heads`, as kernels expect."""
    served = math.gcd(group, heads.start, heads.stop)
    if tensor.shape[1] == 1 or served == group:
        return tensor
    first = heads.start % group // served
    return tensor.repeat_interleave(group // served, 1)[:, first : first + len(heads) // served]


def by_heads(
    function: Callable[[Sequence[Tensor], slice], Tensor], tensors: Sequence[Tensor], tokens: Sequence[int], rank: int
) -> Tensor:
    """Run a function that mixes tokens but not heads, on a row of which each rank of a group has so many `tokens`.

    The tensors and the result are [own tokens, heads, ...]. As in GQA, a tensor may have one head for each group of the
    others' heads. The function gets [tokens, own heads, ...] tensors, and the slice of all heads that they are for.
    """
    head_count = max(tensor.shape[1] for tensor in tensors)
    boundaries = [head_count * index // len(tokens) for index in range(len(tokens) + 1)]
    owned = [range(start, end) for start, end in itertools.pairwise(boundaries)]
    # With more ranks than heads, a rank without one repeats another's and drops the result. So all ranks build the
    # same autograd graph, and make the same collectives.
    computed = [heads or range(heads.start, heads.start + 1) for heads in owned]

    group_sizes = [head_count // tensor.shape[1] for tensor in tensors]
    layouts = [_Layout(tokens, [_serving(heads, group) for heads in computed], rank) for group in group_sizes]
    whole_rows = _Exchange.apply(_to_heads, _to_tokens, layouts, *tensors)
    heads = computed[rank]
    inputs = [_in_equal_groups(row, heads, group) for row, group in zip(whole_rows, group_sizes, strict=True)]

    result = function(inputs, slice(heads.start, heads.stop))
    if not owned[rank]:
        result = result[:, :0]
    return _Exchange.apply(_to_tokens, _to_heads, [_Layout(tokens, owned, rank)], result)[0]
