"""What examples cost in a micro-batch. Costs do not add up, because a prefix that several have is paid for once."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from zerotune.data.example import Example
from zerotune.data.images.record import StoredImage
from zerotune.data.prefixes import depth_first
from zerotune.packing.padded import padded_tokens
from zerotune.packing.tree import Layout


class FlopCounter(Protocol):
    """A model's cost of training."""

    def layer_flops(self, start: int, end: int) -> float:
        """The FLOPs in the layers for the tokens of a sequence from position `start` up to `end`."""

    def head_flops(self, predictions: int) -> float:
        """The FLOPs in the head."""

    def image_flops(self, image: StoredImage) -> int:
        """The FLOPs in the vision tower."""


@dataclass(eq=False, slots=True)
class Node:
    """A stretch of tokens between two forks of the prefix tree, or an image's pass through the tower."""

    parent: Node | None
    end: int
    """The position after its last token."""
    tokens: int = 0
    flops: float = 0.0


class ExampleWork(NamedTuple):
    """What one example needs computed."""

    tokens: int
    """The tokens that no other example of the step has."""
    flops: float
    """The FLOPs of those tokens, of the head, and of the images that no other example has."""
    shared: frozenset[Node] = frozenset()
    """The nodes that other examples have too."""
    order: int = 0
    """The example's place in depth-first order, in which its neighbours share the most with it."""

    def beyond(self, present: Iterable[Node] = ()) -> tuple[int, float]:
        """The tokens and FLOPs that the example adds where these nodes are computed anyway."""
        tokens = self.tokens
        flops = self.flops
        for node in self.shared.difference(present):
            tokens += node.tokens
            flops += node.flops
        return tokens, flops


def _leaves(examples: Sequence[Example]) -> dict[int, list[Node]]:
    """Build the prefix tree. Returns the nodes at which each example's sequences end, in depth-first order."""
    owners = []
    sequences = []
    for index, example in enumerate(examples):
        for sequence in example.sequences:
            owners.append(index)
            sequences.append(sequence.keys)

    path = [Node(None, 0)]  # The nodes from the root to the end of the previous sequence.
    leaves: dict[int, list[Node]] = {}
    for index, depth in depth_first(sequences):
        while path[-1].end > depth:
            popped = path.pop()
        if path[-1].end < depth:  # The fork is in the middle of the node that was popped last, which is split.
            popped.parent = Node(path[-1], depth)
            path.append(popped.parent)
        if depth < len(sequences[index]):
            path.append(Node(path[-1], len(sequences[index])))
        leaves.setdefault(owners[index], []).append(path[-1])
    return leaves


def _with_ancestors(leaves: list[Node]) -> set[Node]:
    """The nodes on the paths to these leaves, without the root, which has no tokens."""
    nodes = set()
    for node in leaves:
        while node.parent and node not in nodes:
            nodes.add(node)
            node = node.parent
    return nodes


def _work_in_a_tree(examples: Sequence[Example], counter: FlopCounter) -> list[ExampleWork]:
    nodes_of_example = {index: _with_ancestors(leaves) for index, leaves in _leaves(examples).items()}
    users = Counter(itertools.chain.from_iterable(nodes_of_example.values()))
    for node in users:
        assert node.parent is not None
        node.tokens = node.end - node.parent.end
        # Whole numbers add up exactly in any order, so that all ranks find the same packing.
        node.flops = round(counter.layer_flops(node.parent.end, node.end))
    work = {}
    for order, (index, nodes) in enumerate(nodes_of_example.items()):
        private = [node for node in nodes if users[node] == 1]
        shared = frozenset(nodes.difference(private))
        tokens = sum(node.tokens for node in private)
        flops = sum(node.flops for node in private) + round(counter.head_flops(examples[index].targets))
        work[index] = ExampleWork(tokens, flops, shared, order)
    return [work[index] for index in range(len(examples))]


def _work_in_rows(examples: Sequence[Example], counter: FlopCounter) -> list[ExampleWork]:
    work = []
    for order, example in enumerate(examples):
        lengths = [len(sequence) for sequence in example.sequences]
        flops = sum(counter.layer_flops(0, length) for length in lengths) + counter.head_flops(example.targets)
        work.append(ExampleWork(sum(lengths), round(flops), order=order))
    return work


def _with_images(work: ExampleWork, nodes: list[Node], users: Counter[Node]) -> ExampleWork:
    flops = work.flops + sum(node.flops for node in nodes if users[node] == 1)
    return work._replace(flops=flops, shared=work.shared.union(node for node in nodes if users[node] > 1))


def work_of(examples: Sequence[Example], layout: Layout, counter: FlopCounter) -> list[ExampleWork]:
    """The work of each of a step's examples. Padding does not count."""
    work = _work_in_a_tree(examples, counter) if layout == "tree" else _work_in_rows(examples, counter)
    if not has_images(examples):
        return work
    # A micro-batch runs the tower once for an image, even after different prefixes. So each is a node without tokens.
    node_of: dict[str, Node] = {}
    nodes_by_example = []
    for example in examples:
        images = example.images
        for image in images:
            if image.digest not in node_of:
                node_of[image.digest] = Node(None, 0, flops=counter.image_flops(image))
        nodes_by_example.append([node_of[image.digest] for image in images])
    users = Counter(itertools.chain.from_iterable(nodes_by_example))
    return [_with_images(own, nodes, users) for own, nodes in zip(work, nodes_by_example, strict=True)]


def has_images(examples: Iterable[Example]) -> bool:
    """Whether any of them has one."""
    return any(sequence.images for example in examples for sequence in example.sequences)


def divided(examples: Sequence[Example], layout: Layout, budget: int) -> tuple[list[int], list[Example]]:
    """Take each example that is over the budget apart into its sequences, which the packer then regroups.

    Returns the index of the example that each part came from, and the parts.
    """
    owners: list[int] = []
    parts: list[Example] = []
    for index, example in enumerate(examples):
        sizes = {"tree": example.tokens, "flat": example.unshared_tokens, "padded": padded_tokens([example])}
        example_parts = example.parts() if sizes[layout] > budget else [example]
        parts += example_parts
        owners += [index] * len(example_parts)
    return owners, parts


@dataclass
class Bin:
    """The examples of one micro-batch, with its exact tokens and FLOPs."""

    work: Sequence[ExampleWork]
    members: list[int] = field(default_factory=list)
    tokens: int = 0
    flops: float = 0
    users: dict[Node, int] = field(default_factory=dict)
    """How many members have each shared node."""

    def to_add(self, index: int) -> tuple[int, float]:
        """The tokens and FLOPs that this example would add."""
        return self.work[index].beyond(self.users)

    def to_remove(self, index: int) -> tuple[int, float]:
        """The tokens and FLOPs that only this member needs."""
        work = self.work[index]
        needed_by_others = (node for node in work.shared if self.users[node] > 1)
        return work.beyond(needed_by_others)

    def add(self, index: int) -> None:
        """Make the example a member."""
        tokens, flops = self.to_add(index)
        self.tokens += tokens
        self.flops += flops
        self.members.append(index)
        for node in self.work[index].shared:
            self.users[node] = self.users.get(node, 0) + 1

    def remove(self, index: int) -> None:
        """Take a member out."""
        tokens, flops = self.to_remove(index)
        self.tokens -= tokens
        self.flops -= flops
        self.members.remove(index)
        for node in self.work[index].shared:
            self.users[node] -= 1
            if not self.users[node]:
                del self.users[node]
