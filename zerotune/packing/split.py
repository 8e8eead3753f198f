"""Decide what each rank computes in each micro-batch of a step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from zerotune.data.example import Example
from zerotune.packing.balance import balance
from zerotune.packing.common_prefix import common_prefix_length, shares_of
from zerotune.packing.padded import padded_rounds, padded_tokens
from zerotune.packing.shard import FEWEST_TOKENS, RankShare, RowShard
from zerotune.packing.tree import Layout
from zerotune.packing.work import Bin, FlopCounter, work_of

SharesByRound = list[list[RankShare]]
"""It is indexed by the round and then by the rank. A round is one micro-batch on every rank."""


class Division(NamedTuple):
    """What ranks may divide among them."""

    common_prefix: bool = False
    """Whether they may each compute a piece of the prefix that a whole step shares."""
    ranks_per_row: int = 1
    """The size of the groups of ranks that divide a row (sequence parallelism)."""
    every_row: bool = False
    """If not, groups form only for the rounds that have an example over the token budget."""


def dummy_example(examples: Sequence[Example], shard: RowShard | None) -> Example:
    """The smallest example that an idle rank can run. It holds the common prefix if the rank has a piece of that."""
    sequence = examples[0].sequences[0]
    length = shard.divided if shard else 0
    # Its two tokens of its own are text, which needs no image.
    is_text = sequence.keys >= 0
    own = sequence.input_ids[is_text.argmax()][None]
    return Example.of(np.concatenate([sequence.input_ids[:length], own]), own, images=sequence.images_before(length))


def _padded(
    examples: Sequence[Example], counter: FlopCounter, ranks: int, budget: int, cap: int | None
) -> SharesByRound:
    work = work_of(examples, "flat", counter)

    def share(members: list[int]) -> RankShare:
        tokens = padded_tokens([examples[index] for index in members])
        bin = Bin(work)
        for index in members:
            bin.add(index)
        return RankShare(sorted(members), tokens, bin.flops)

    return [list(map(share, bins)) for bins in padded_rounds(examples, ranks, budget, cap)]


def _shares_of_group(bin: Bin, ranks: int) -> list[RankShare]:
    members = sorted(bin.members)
    if bin.tokens < FEWEST_TOKENS * ranks:
        idle = RankShare([], 0, 0)
        return [RankShare(members, bin.tokens, bin.flops)] + [idle] * (ranks - 1)
    shards = [RowShard.of_whole_row(bin.tokens, ranks, rank) for rank in range(ranks)]
    return [RankShare(members, shard.end - shard.start, bin.flops / ranks, shard) for shard in shards]


def _in_groups(
    examples: Sequence[Example],
    layout: Layout,
    counter: FlopCounter,
    ranks: int,
    budget: int,
    cap: int | None,
    division: Division,
) -> SharesByRound:
    """The rounds in which groups of ranks divide their rows. Short examples only fill the room beside long ones."""
    size = division.ranks_per_row
    if size == 1:
        return []
    work = work_of(examples, layout, counter)
    longest_undivided = 0 if division.every_row else budget
    long = {index for index, example in enumerate(work) if example.beyond()[0] > longest_undivided}
    if not long:
        return []
    rounds = []
    for bins in balance(work, ranks // size, budget * size, cap):
        if any(long.intersection(bin.members) for bin in bins):
            rounds.append([share for bin in bins for share in _shares_of_group(bin, size)])
    return rounds


def split_step(
    examples: Sequence[Example],
    layout: Layout,
    counter: FlopCounter,
    ranks: int,
    budget: int,
    cap: int | None,
    division: Division,
) -> SharesByRound:
    """What each rank computes in each micro-batch. The limits are those of `balance`, and the budget is per rank."""
    if layout == "padded":
        return _padded(examples, counter, ranks, budget, cap)

    rounds = _in_groups(examples, layout, counter, ranks, budget, cap, division)
    assigned = {index for shares in rounds for share in shares for index in share.members}
    indices = [index for index in range(len(examples)) if index not in assigned]
    if not indices:
        return rounds

    remaining = [examples[index] for index in indices]
    common_prefix = 0
    if division.common_prefix and layout == "tree":
        # An idle rank takes the prefix from the step's first example, so all of the step must have it.
        common_prefix = common_prefix_length(examples)
    for bins in balance(work_of(remaining, layout, counter), ranks, budget, cap):
        shares = shares_of(bins, remaining, common_prefix, counter)
        rounds.append([share._replace(members=[indices[index] for index in share.members]) for share in shares])
    return rounds
