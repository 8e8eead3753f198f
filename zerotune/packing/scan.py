"""How recurrent layers run over a prefix tree: a convolution's context, and a scan's order.

A scan cuts the tree into nodes at its forks. Each node starts from the final state of its parent. A varlen kernel
runs a whole level in one call. For any other, nodes of the same level and of similar length run as one padded batch.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from zerotune.packing.slots import Slots
from zerotune.packing.tensors import Movable, joined
from zerotune.packing.tree import Branch

CHUNK = 64
"""Scans work in chunks of at least this many tokens."""
SHORTEST_NODE = CHUNK // 2
"""A shorter prefix is cheaper to repeat than to share."""
_LEAST_FILL = 0.75
"""A node joins a batch if it fills more than this fraction of the batch's chunks."""


@dataclass(frozen=True)
class Gather(Movable):
    """A rearrangement of the row's tokens, with padding and repeats, and the way back."""

    slots: Tensor
    """The token at each place. Padding has the slot after the row's last."""
    places: Tensor
    """For each slot, the place whose result it takes."""

    @classmethod
    def of(cls, slots: Sequence[Slots], tokens: int) -> Self:
        """A token that is repeated has the same result everywhere, provided that its first place has its context."""
        flat = joined(slots)
        _, first_places = np.unique(flat.numpy(), return_index=True)
        # The padding's slot sorts after those of all tokens, so the slice drops it.
        return cls(flat, torch.from_numpy(first_places[:tokens]))

    def spread(self, row: Tensor) -> Tensor:
        """[tokens, ...] -> [places, ...], with zeros as the padding."""
        padding = row.new_zeros(1, *row.shape[1:])
        return torch.cat([row, padding]).index_select(0, self.slots)

    def collect(self, results: Tensor) -> Tensor:
        """[places, ...] -> [tokens, ...]"""
        return results.index_select(0, self.places)


def with_context(branches: Sequence[Branch], context: int) -> Gather:
    """The branches one after another, each preceded by this many tokens of its path, or by padding."""
    tokens = sum(branch.tokens for branch in branches)
    parts = []
    for path, depth in branches:
        padding = np.full(max(0, context - depth), tokens)
        context_and_branch = path[max(0, depth - context) :]
        parts += [padding, context_and_branch]
    return Gather.of(parts, tokens)


class _Node(NamedTuple):
    slots: Slots
    parent: int | None
    level: int


def _nodes(branches: Sequence[Branch]) -> list[_Node]:
    """Cut the branches at their forks. Every node comes after its parent."""
    # A fork is the slot of the last token that a branch shares with earlier ones.
    forks = {path.slot(depth - 1) for path, depth in branches if depth}
    nodes: list[_Node] = []
    resume: dict[int, tuple[int, int | None]] = {}  # For a fork: the position and node of the last state before it.

    def add(slots: Slots, parent: int | None) -> int:
        level = 0 if parent is None else nodes[parent].level + 1
        nodes.append(_Node(slots, parent, level))
        return len(nodes) - 1

    for path, depth in branches:
        begin = 0
        parent = None
        if depth:
            begin, parent = resume[path.slot(depth - 1)]
        for end, slot in enumerate(path[depth:].tolist(), start=depth + 1):
            if slot in forks:
                # A shorter stretch gets no node of its own, so each branch that forks here repeats it.
                if end - begin >= SHORTEST_NODE:
                    parent = add(path[begin:end], parent)
                    begin = end
                resume[slot] = (begin, parent)
        if begin < len(path):
            add(path[begin:], parent)
    return nodes


def _by_level(nodes: Sequence[_Node]) -> dict[int, list[int]]:
    by_level: dict[int, list[int]] = defaultdict(list)
    for index, node in enumerate(nodes):
        by_level[node.level].append(index)
    return by_level


def _similar(members: list[int], nodes: Sequence[_Node]) -> Iterator[list[int]]:
    """Group the nodes into batches of similar length, each of which starts with its longest."""
    chunks = {member: math.ceil(len(nodes[member].slots) / CHUNK) for member in members}
    batch: list[int] = []
    for member in sorted(members, key=lambda member: -len(nodes[member].slots)):
        if batch and chunks[member] <= _LEAST_FILL * chunks[batch[0]]:
            yield batch
            batch = []
        batch.append(member)
    yield batch


@dataclass(frozen=True)
class NodeBatch(Movable):
    """Nodes that one call of a scan computes."""

    count: int
    width: int
    parents: Tensor | None
    """For each node, the index of its initial state among the final states of the level before. Roots have none."""


@dataclass(frozen=True)
class Scan(Movable):
    """The calls of a scan, level by level. Their inputs lie one after another in `gather`."""

    levels: tuple[tuple[NodeBatch, ...], ...]
    gather: Gather

    @classmethod
    def of(cls, branches: Sequence[Branch]) -> Self:
        """Cut the branches into nodes, and batch them."""
        nodes = _nodes(branches)
        tokens = sum(branch.tokens for branch in branches)
        levels = []
        parts: list[Slots] = []
        state_of: dict[int | None, int] = {}  # For each node of the level before, the index of its final state.
        for level, members in _by_level(nodes).items():
            batches = list(_similar(members, nodes))
            calls = []
            for batch in batches:
                width = len(nodes[batch[0]].slots)
                for member in batch:
                    slots = nodes[member].slots
                    padding = np.full(width - len(slots), tokens)
                    parts += [slots, padding]
                parents = None
                if level > 0:
                    parents = torch.tensor([state_of[nodes[member].parent] for member in batch])
                calls.append(NodeBatch(len(batch), width, parents))
            in_call_order = itertools.chain.from_iterable(batches)
            state_of = {member: index for index, member in enumerate(in_call_order)}
            levels.append(tuple(calls))
        return cls(tuple(levels), Gather.of(parts, tokens))


@dataclass(frozen=True)
class Level(Movable):
    """The nodes of one level, one after another."""

    starts: np.ndarray
    """Where each node begins, and then the number of tokens. This copy stays on the host."""
    cu_seqlens: Tensor
    parents: Tensor | None
    """For each node, the index of its parent in the level before. Roots have none."""

    @property
    def tokens(self) -> int:
        return int(self.starts[-1])


@dataclass(frozen=True)
class VarlenScan(Movable):
    """One call for each level, without padding. Their inputs lie one after another in `gather`."""

    levels: tuple[Level, ...]
    gather: Gather

    @classmethod
    def of(cls, branches: Sequence[Branch]) -> Self:
        """Cut the branches into nodes."""
        nodes = _nodes(branches)
        levels = []
        parts: list[Slots] = []
        index_in_level: dict[int | None, int] = {}
        for level, members in _by_level(nodes).items():
            node_slots = [nodes[member].slots for member in members]
            starts = np.cumsum([0, *map(len, node_slots)])
            parents = None
            if level > 0:
                parents = torch.tensor([index_in_level[nodes[member].parent] for member in members])
            levels.append(Level(starts, torch.tensor(starts), parents))
            parts += node_slots
            index_in_level = {member: index for index, member in enumerate(members)}
        tokens = sum(branch.tokens for branch in branches)
        return cls(tuple(levels), Gather.of(parts, tokens))
