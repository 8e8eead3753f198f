"""Attention over a prefix tree, as a few calls of a kernel with flash attention's varlen interface.

A token attends to its own branch, causally, and to all tokens on the path before that branch. There are two ways to
reach those earlier keys:

- A short prefix is copied in front of the branch's own keys, so it needs no further call.
- A long prefix with many branches is not copied. All the tokens below it are adjacent in the row, and attend to it
  together in a non-causal call, whose result is merged with the others by log-sum-exp.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from zerotune.packing.common_prefix import PrefixPiece
from zerotune.packing.dense import Span, cut
from zerotune.packing.scan import Gather, Scan, VarlenScan, with_context
from zerotune.packing.tensors import Movable, joined
from zerotune.packing.tree import Branch, Slots

KEYS_PER_TOKEN = 2
"""No call copies more keys than this many times the row's tokens, which bounds the memory of attention."""


@dataclass(frozen=True)
class Copies(Movable):
    """Where a call has each of the row's keys, in the form that `embedding_bag` takes."""

    places: Tensor
    """The indices of the call's keys, sorted by their slot in the row."""
    starts: Tensor
    """For each slot, where its copies begin in `places`."""


@dataclass(frozen=True)
class Call(Movable):
    """One call of a kernel. The queries of span i attend to the keys of span i, and no query appears twice."""

    queries: slice | Tensor
    """The slots of all spans' queries. It is a slice if they are consecutive, so that nothing is copied."""
    keys: slice | Tensor
    query_lengths: list[int]
    key_lengths: list[int]
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    causal: bool
    """If true, the mask is aligned so that a span's last query sees its last key."""
    is_dense: bool = False
    """Whether it is one span of a round size, for a dense kernel."""
    copies: Copies | None = None
    """It is set if this is a row's only call, and has copied keys."""


def _index(parts: Sequence[Slots]) -> slice | Tensor:
    slots = np.concatenate(parts)
    return slice(int(slots[0]), int(slots[-1]) + 1) if (np.diff(slots) == 1).all() else torch.from_numpy(slots)


def _call(spans: Sequence[Span], causal: bool) -> Call:
    queries, keys = zip(*spans, strict=True)
    lengths = [list(map(len, parts)) for parts in (queries, keys)]
    starts_q, starts_k = (torch.tensor([0, *itertools.accumulate(part)], dtype=torch.int32) for part in lengths)
    return Call(_index(queries), _index(keys), lengths[0], lengths[1], starts_q, starts_k, causal)


def _calls(spans: Sequence[Span], causal: bool, most_keys: int) -> Iterator[Call]:
    first, keys = 0, 0
    for index, span in enumerate(spans):
        if keys + len(span.keys) > most_keys:
            yield _call(spans[first:index], causal)
            first, keys = index, 0
        keys += len(span.keys)
    yield _call(spans[first:], causal)


def _long_prefixes(branches: Sequence[Branch]) -> tuple[list[int], list[list[Span]]]:
    """Choose the prefixes that are not copied.

    Returns the position from which each branch still copies its path, and the non-causal spans by their nesting level.
    """
    depths = np.array([branch.depth for branch in branches])
    starts = [*(branch.start for branch in branches), branches[-1].start + branches[-1].tokens]
    first_copied = np.zeros(len(branches), np.int64)
    levels: dict[int, list[Span]] = defaultdict(list)
    # Each entry is a run of branches, the length of the prefix that spans already cover for it, and their number.
    pending = [(0, len(branches), 0, 0)]
    while pending:
        first, end, covered, level = pending.pop()
        common = int(depths[first:end].min())
        if (common - covered) * (end - first) > KEYS_PER_TOKEN * (starts[end] - starts[first]):
            levels[level].append(Span(np.arange(starts[first], starts[end]), branches[first].path[covered:common]))
            covered, level = common, level + 1
        shallowest = first + np.flatnonzero(depths[first:end] == common)
        first_copied[shallowest] = covered
        between = itertools.pairwise([first - 1, *shallowest.tolist(), end])
        pending += reversed([(left + 1, right, covered, level) for left, right in between if left + 1 < right])
    return first_copied.tolist(), list(levels.values())


def _in_chunks(branches: Sequence[Branch], chunk: int) -> Iterator[Span]:
    """With chunked attention, a token sees only the positions in its own multiple of `chunk`."""
    for path, depth in branches:
        for start in range(depth - depth % chunk, len(path), chunk):
            yield Span(path[max(start, depth) : start + chunk], path[start : start + chunk])


def _spans(branches: Sequence[Branch], window: int | None, chunk: int | None) -> list[list[Span]]:
    """The causal spans, and then the non-causal ones by their nesting level."""
    if chunk:
        return [list(_in_chunks(branches, chunk))]
    if window:
        # A kernel derives its window from a token's index in the span, which is its position only within one branch.
        first_copied = [max(0, branch.depth - window + 1) for branch in branches]
        levels: list[list[Span]] = []
    else:
        first_copied, levels = _long_prefixes(branches)
    own = [Span(path[depth:], path[first:]) for (path, depth), first in zip(branches, first_copied, strict=True)]
    return [own, *levels]


class Reach(NamedTuple):
    """What a layer's attention sees, and how its kernels divide that."""

    window: int | None = None
    """The size of a sliding window, which includes the query's own token."""
    chunk: int | None = None
    has_dense_kernel: bool = False


def _with_dense_blocks(spans: Sequence[Span], causal: bool, most_keys: int) -> Iterator[Call]:
    """The calls for the spans of one level, of which the large ones are cut."""
    remaining = []
    strips = []
    for span in spans:
        if (parts := cut(span, causal)) is None:
            remaining.append(span)
            continue
        yield replace(_call([parts.dense], causal), is_dense=True)
        if len(parts.below.queries):
            remaining.append(parts.below)
        if len(parts.beside.keys):
            strips.append(parts.beside)
    if remaining:
        yield from _calls(remaining, causal, most_keys)
    if strips:
        yield from _calls(strips, False, most_keys)


def _schedule(branches: Sequence[Branch], piece: PrefixPiece | None, reach: Reach) -> tuple[Call, ...]:
    levels: dict[int, list[Span]] = defaultdict(list)
    for tree in piece.trees(branches) if piece else [branches]:
        for level, spans in enumerate(_spans(tree, reach.window, reach.chunk)):
            levels[level] += [Span(piece.places(span.queries), span.keys) if piece else span for span in spans]
    tokens = sum(branch.tokens for branch in branches)
    calls_of = _with_dense_blocks if reach.has_dense_kernel else _calls
    calls = [call for level, spans in levels.items() for call in calls_of(spans, level == 0, KEYS_PER_TOKEN * tokens)]
    if len(calls) == 1 and isinstance(calls[0].keys, Tensor):
        keys = calls[0].keys.numpy()
        places = keys.argsort(kind="stable")
        starts = np.searchsorted(keys[places], np.arange(tokens))
        return (replace(calls[0], copies=Copies(torch.from_numpy(places), torch.from_numpy(starts))),)
    return tuple(calls)


@dataclass(frozen=True)
class AttentionSchedule(Movable):
    """The kernel calls for one packed row. The causal ones cover each query exactly once, before any other has it."""

    branches: list[Branch]
    piece: PrefixPiece | None
    """With a piece of the prefix, the queries are this rank's tokens, and the keys are those of the whole row."""
    longest: int
    """The number of tokens in the longest sequence."""
    by_reach: dict[Reach, tuple[Call, ...]]
    by_context: dict[int, Gather] = field(default_factory=dict)

    @classmethod
    def of(cls, branches: list[Branch], piece: PrefixPiece | None = None) -> Self:
        """The calls for full attention are prepared now, and everything else when a layer first asks."""
        longest = max(len(branch.path) for branch in branches)
        return cls(branches, piece, longest, {Reach(): _schedule(branches, piece, Reach())})

    @property
    def _device(self) -> torch.device:
        return self.by_reach[Reach()][0].cu_seqlens_q.device

    def calls(self, reach: Reach) -> tuple[Call, ...]:
        """The calls for one kind of layer."""
        if reach not in self.by_reach:
            calls = _schedule(self.branches, self.piece, reach)
            self.by_reach[reach] = tuple(call.to(self._device) for call in calls)
        return self.by_reach[reach]

    def with_context(self, context: int) -> Gather:
        """The whole row for a convolution that looks back by this many tokens."""
        if context not in self.by_context:
            self.by_context[context] = with_context(self.branches, context).to(self._device)
        return self.by_context[context]

    @functools.cached_property
    def scan(self) -> Scan:
        """The whole row for a recurrent layer's scan."""
        return Scan.of(self.branches).to(self._device)

    @functools.cached_property
    def varlen_scan(self) -> VarlenScan:
        """The same, for a scan kernel that takes `cu_seqlens`."""
        return VarlenScan.of(self.branches).to(self._device)

    def prepare_like(self, used: "AttentionSchedule") -> None:
        """Prepare now whatever the layers have asked of another row's schedule."""
        for reach in list(used.by_reach):
            self.calls(reach)
        for context in list(used.by_context):
            self.with_context(context)
        for name in ("scan", "varlen_scan", "paths"):
            if name in vars(used):
                getattr(self, name)

    @functools.cached_property
    def paths(self) -> tuple[Tensor, ...]:
        """The path of each branch, on the device."""
        paths = [branch.path for branch in self.branches]
        return joined(paths).to(self._device).split(list(map(len, paths)))
