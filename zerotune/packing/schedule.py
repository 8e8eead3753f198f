"""Attention over a prefix tree, as a few calls of a kernel with flash attention's varlen interface.

A token attends to its own branch, causally, and to all tokens on the path before that branch. There are two ways to
reach those earlier keys:

- A short prefix is copied in front of the branch's own keys, so it needs no further call.
- A long prefix with many branches is not copied. All the tokens below it are adjacent in the row, and attend to it
  together in a non-causal call, whose result is merged with the others by log-sum-exp.

In some models an image's tokens also see its later ones. One more call has those, and is merged in the same way.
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

from zerotune.packing.dense import Span, cut
from zerotune.packing.images import looking_ahead
from zerotune.packing.scan import Gather, Scan, VarlenScan, with_context
from zerotune.packing.shard import ALL_HEADS, Mixer, RowShard
from zerotune.packing.slots import Slots
from zerotune.packing.tensors import Movable, joined
from zerotune.packing.tree import Branch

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
    looks_ahead: bool = False
    """Whether it adds an image's later tokens to those that its queries see. No window applies to these."""


def _index(parts: Sequence[Slots]) -> slice | Tensor:
    slots = np.concatenate(parts)
    is_consecutive = (np.diff(slots) == 1).all()
    if is_consecutive:
        return slice(int(slots[0]), int(slots[-1]) + 1)
    return torch.from_numpy(slots)


def _cu_seqlens(lengths: list[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def call_of(spans: Sequence[Span], causal: bool) -> Call:
    """One call for all of these spans."""
    queries, keys = zip(*spans, strict=True)
    query_lengths = list(map(len, queries))
    key_lengths = list(map(len, keys))
    return Call(
        queries=_index(queries),
        keys=_index(keys),
        query_lengths=query_lengths,
        key_lengths=key_lengths,
        cu_seqlens_q=_cu_seqlens(query_lengths),
        cu_seqlens_k=_cu_seqlens(key_lengths),
        causal=causal,
    )


def _calls(spans: Sequence[Span], causal: bool, most_keys: int) -> Iterator[Call]:
    """Group consecutive spans into calls of at most `most_keys` keys."""
    first = 0
    key_count = 0
    for index, span in enumerate(spans):
        if key_count + len(span.keys) > most_keys:
            yield call_of(spans[first:index], causal)
            first = index
            key_count = 0
        key_count += len(span.keys)
    yield call_of(spans[first:], causal)


def _long_prefixes(branches: Sequence[Branch]) -> tuple[list[int], list[list[Span]]]:
    """Choose the prefixes that are not copied.

    Returns the position from which each branch still copies its path, and the non-causal spans by their nesting level.
    """
    depths = np.array([branch.depth for branch in branches])
    starts = [branch.start for branch in branches]
    starts.append(branches[-1].start + branches[-1].tokens)
    row = np.arange(starts[-1])  # Nested spans have nearly the same queries, so they take views of it.
    first_copied = np.zeros(len(branches), np.int64)
    levels: dict[int, list[Span]] = defaultdict(list)
    # Each entry is a run of branches, the length of the prefix that spans already cover for it, and their number.
    pending = [(0, len(branches), 0, 0)]
    while pending:
        first, end, covered, level = pending.pop()
        common = int(depths[first:end].min())  # The length of the prefix that all branches of the run share.
        keys_to_copy = (common - covered) * (end - first)
        run_tokens = starts[end] - starts[first]
        if keys_to_copy > KEYS_PER_TOKEN * run_tokens:
            queries = row[starts[first] : starts[end]]
            levels[level].append(Span(queries, branches[first].path[covered:common]))
            covered = common
            level += 1
        # The shallowest branches are now done. The deeper ones between them form runs with longer prefixes.
        shallowest = first + np.flatnonzero(depths[first:end] == common)
        first_copied[shallowest] = covered
        deeper_runs = []
        for left, right in itertools.pairwise([first - 1, *shallowest.tolist(), end]):
            if left + 1 < right:
                deeper_runs.append((left + 1, right, covered, level))
        pending += reversed(deeper_runs)  # They are then popped in row order, which keeps the spans in that order.
    return first_copied.tolist(), list(levels.values())


def _in_chunks(branches: Sequence[Branch], chunk: int) -> Iterator[Span]:
    """With chunked attention, a token sees only the positions in its own multiple of `chunk`."""
    for path, depth in branches:
        first_chunk_start = depth - depth % chunk
        for start in range(first_chunk_start, len(path), chunk):
            end = start + chunk
            yield Span(queries=path[max(start, depth) : end], keys=path[start:end])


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
    causal_spans = []
    for (path, depth), first in zip(branches, first_copied, strict=True):
        causal_spans.append(Span(queries=path[depth:], keys=path[first:]))
    return [causal_spans, *levels]


class Reach(NamedTuple):
    """What a layer's attention sees, and how its kernels divide that."""

    window: int | None = None
    """The size of a sliding window, which includes the query's own token."""
    chunk: int | None = None
    has_dense_kernel: bool = False
    is_two_way: bool = False
    """Whether the tokens of an image also see its later ones."""


def _with_dense_blocks(spans: Sequence[Span], causal: bool, most_keys: int) -> Iterator[Call]:
    """The calls for the spans of one level, of which the large ones are cut."""
    remaining = []
    strips = []
    for span in spans:
        parts = cut(span, causal)
        if parts is None:
            remaining.append(span)
            continue
        yield replace(call_of([parts.dense], causal), is_dense=True)
        if len(parts.below.queries):
            remaining.append(parts.below)
        if len(parts.beside.keys):
            strips.append(parts.beside)
    if remaining:
        yield from _calls(remaining, causal, most_keys)
    if strips:
        yield from _calls(strips, causal=False, most_keys=most_keys)


def _copies(keys: np.ndarray, tokens: int) -> Copies:
    """Invert a call's keys, so that the backward pass can sum the gradients of each slot's copies."""
    places = keys.argsort(kind="stable")  # [the call's keys]
    starts = np.searchsorted(keys[places], np.arange(tokens))  # [tokens]
    return Copies(torch.from_numpy(places), torch.from_numpy(starts))


def _within_images(runs: Sequence[range], piece: RowShard | None, tokens: int) -> list[Call]:
    """The call in which each placeholder token attends to the later ones of its run, if there are any."""
    computed = [range(piece.start, piece.end), range(piece.divided, tokens)] if piece else [range(tokens)]
    spans = []
    for run, queries in itertools.product(runs, computed):
        if span := looking_ahead(run, queries):
            spans.append(Span(piece.places(span.queries), span.keys) if piece else span)
    return [replace(call_of(spans, causal=True), looks_ahead=True)] if spans else []


def _schedule(
    branches: Sequence[Branch], shard: RowShard | None, reach: Reach, image_runs: Sequence[range] = ()
) -> tuple[Call, ...]:
    # Where heads are exchanged for tokens, attention sees the whole row.
    piece = shard if shard and not shard.is_whole_row else None
    trees = piece.trees(branches) if piece else [branches]
    levels: dict[int, list[Span]] = defaultdict(list)
    for tree in trees:
        for level, spans in enumerate(_spans(tree, reach.window, reach.chunk)):
            if piece:
                # This rank has the queries of only the tokens that it computes, but the keys of the whole row.
                spans = [Span(piece.places(span.queries), span.keys) for span in spans]
            levels[level] += spans

    tokens = sum(branch.tokens for branch in branches)
    calls_of = _with_dense_blocks if reach.has_dense_kernel else _calls
    calls: list[Call] = []
    for level, spans in levels.items():
        calls += calls_of(spans, causal=level == 0, most_keys=KEYS_PER_TOKEN * tokens)
    if reach.is_two_way:
        calls += _within_images(image_runs, piece, tokens)
    if len(calls) == 1 and isinstance(calls[0].keys, Tensor):
        return (replace(calls[0], copies=_copies(calls[0].keys.numpy(), tokens)),)
    return tuple(calls)


@dataclass(frozen=True)
class AttentionSchedule(Movable):
    """The kernel calls for one packed row. The causal ones cover each query exactly once, before any other has it."""

    branches: list[Branch]
    shard: RowShard | None
    """With a piece of a common prefix, the calls' queries are this rank's tokens, and their keys the whole row's."""
    longest: int
    """The number of tokens in the longest sequence."""
    by_reach: dict[Reach, tuple[Call, ...]]
    image_runs: Sequence[range] = ()
    """The slots of each run of placeholder tokens."""
    by_context: dict[int, Gather] = field(default_factory=dict)

    @classmethod
    def of(cls, branches: list[Branch], shard: RowShard | None = None, image_runs: Sequence[range] = ()) -> Self:
        """The calls for full attention are prepared now, and everything else when a layer first asks."""
        longest = max(len(branch.path) for branch in branches)
        return cls(branches, shard, longest, {Reach(): _schedule(branches, shard, Reach())}, image_runs)

    @property
    def _device(self) -> torch.device:
        return self.by_reach[Reach()][0].cu_seqlens_q.device

    def calls(self, reach: Reach) -> tuple[Call, ...]:
        """The calls for one kind of layer."""
        if reach not in self.by_reach:
            calls = _schedule(self.branches, self.shard, reach, self.image_runs)
            self.by_reach[reach] = tuple(call.to(self._device) for call in calls)
        return self.by_reach[reach]

    def mixed(self, mixer: Mixer, tensors: Sequence[Tensor]) -> Tensor:
        """Run a function of the whole row on [computed tokens, heads, ...] tensors, whoever has the other tokens."""
        if self.shard:
            return self.shard.mixed(mixer, tensors)
        return mixer(tensors, ALL_HEADS)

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
        # A cached property is in `vars` once it has been read, and reading it here computes it for this row.
        for name in ("scan", "varlen_scan", "paths"):
            if name in vars(used):
                getattr(self, name)

    @functools.cached_property
    def paths(self) -> tuple[Tensor, ...]:
        """The path of each branch, on the device."""
        paths = [branch.path[:] for branch in self.branches]
        # Joining them first makes it one copy to the device.
        return joined(paths).to(self._device).split(list(map(len, paths)))
