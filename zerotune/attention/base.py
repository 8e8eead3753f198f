"""What an attention back end is given, and what it returns."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from zerotune.packing.schedule import Call


class AttentionVariant(NamedTuple):
    """What a layer asks of a kernel, beyond causality."""

    scale: float
    dropout: float = 0.0
    window: int | None = None
    """The size of the sliding window, including the query's own token."""
    softcap: float | None = None
    chunk: int | None = None
    """The size of the blocks of positions that attention stays within. The schedule sees to it, not the kernel."""


class QKV(NamedTuple):
    """Three [tokens, heads, size] tensors. With GQA, the key and the value have fewer heads."""

    query: Tensor
    key: Tensor
    value: Tensor


Gradients = tuple[Tensor, Tensor, Tensor]


class Attended(NamedTuple):
    """The result of attention over some keys."""

    output: Tensor  # [queries, heads, size]
    lse: Tensor  # [queries, heads]: the log-sum-exp of the logits, in fp32
    rng: Sequence[Tensor] = ()
    """What the back end needs to draw the same dropout mask again."""


class Backend(Protocol):
    """A way to compute attention and its gradients."""

    def accepts(self, operands: QKV, variant: AttentionVariant) -> bool:
        """Whether it supports these head sizes and this variant."""

    def forward(self, operands: QKV, call: Call, variant: AttentionVariant) -> Attended:
        """Attend within each span of the call. The operands hold only the call's own queries and keys."""

    def backward(
        self, upstream: Tensor, operands: QKV, merged: Attended, call: Call, variant: AttentionVariant
    ) -> Gradients:
        """The call's share of the operands' gradients, given the output and log-sum-exp over all of a query's keys."""
