"""Divide the prefix that all sequences of a step have in common among the ranks, so that it is computed only once.

Each rank computes one piece of it in front of its own tokens, as `shard.py` shows. The ranks exchange whatever is
needed of the other pieces: each layer's keys and values, and the last hidden states.
"""

import bisect
import itertools
from collections.abc import Iterable, Sequence

from zerotune.data.example import Example
from zerotune.data.images.record import ImageSpan, distinct
from zerotune.data.prefixes import common_length
from zerotune.packing.shard import FEWEST_TOKENS, RankShare, RowShard
from zerotune.packing.work import Bin, FlopCounter

_SHORTEST_COMMON_PREFIX = 64
"""Dividing a prefix costs an exchange in every layer, which fewer tokens than this do not repay."""
_LEAST_SAVING = 0.05
"""For the same reason, dividing it must save this fraction of the slowest rank's FLOPs."""


def common_prefix_length(examples: Sequence[Example]) -> int:
    """The length of the examples' common prefix, or 0 if it is too short to divide."""
    first = examples[0].sequences[0]
    prefix = first.keys
    for example in examples:
        for sequence in example.sequences:
            length = common_length(prefix, sequence.keys[:-FEWEST_TOKENS])
            if length < _SHORTEST_COMMON_PREFIX:
                return 0
            prefix = prefix[:length]
    # An idle rank's row ends with the prefix, which must therefore have whole images.
    return min([len(prefix), *(span.start for span in first.images if span.end > len(prefix))])


def _level(loads: Sequence[float], extra: float) -> float:
    """The level to which `extra` fills the lowest loads up, as water would."""
    # Spreading it over the lowest `count` loads never gives less than the true level, and the right count gives that.
    totals = itertools.accumulate(sorted(loads))
    return min((extra + total) / count for count, total in enumerate(totals, start=1))


def _piece_boundaries(loads: Sequence[float], level: float, common_prefix: int, counter: FlopCounter) -> list[int]:
    """Where to cut the prefix so that each rank's piece fills its load up to the level. The last rank gets the rest."""
    boundaries = [0]
    assigned_flops: float = 0
    for load in loads[:-1]:
        assigned_flops += max(0, level - load)
        # Later tokens attend to more keys and so cost more, which is why the position has to be searched for.
        position = bisect.bisect_left(range(common_prefix), assigned_flops, key=lambda end: counter.layer_flops(0, end))
        boundaries.append(position)
    return [*boundaries, common_prefix]


def _tower_flops(spans: Iterable[ImageSpan], counter: FlopCounter) -> int:
    return sum(map(counter.image_flops, distinct(spans)))


def shares_of(
    bins: Sequence[Bin], examples: Sequence[Example], common_prefix: int, counter: FlopCounter
) -> list[RankShare]:
    """Each rank's share of one round. To even the ranks out, those with less work get more of the common prefix."""
    undivided = [RankShare(sorted(bin.members), bin.tokens, bin.flops) for bin in bins]
    if not common_prefix:
        return undivided

    # The ranks meet in every layer, so it is the work in the layers that must be even, whatever their towers and
    # heads have to do.
    prefix_flops = counter.layer_flops(0, common_prefix)
    head_flops = []
    spans_by_rank = []
    tower_flops = []
    loads = []  # Each rank's FLOPs in the layers, without the prefix.
    for bin in bins:
        targets = sum(examples[index].targets for index in bin.members)
        head = counter.head_flops(targets)
        head_flops.append(head)
        spans = [span for index in bin.members for sequence in examples[index].sequences for span in sequence.images]
        spans_by_rank.append(spans)
        tower = _tower_flops(spans, counter)
        tower_flops.append(tower)
        loads.append(bin.flops - head - tower - prefix_flops if bin.members else 0)
    level = _level(loads, prefix_flops)
    slowest_if_divided = max(level, *loads) + max(head_flops) + max(tower_flops)
    slowest_if_undivided = max(bin.flops for bin in bins)
    if slowest_if_divided > (1 - _LEAST_SAVING) * slowest_if_undivided:
        return undivided

    boundaries = _piece_boundaries(loads, level, common_prefix, counter)
    in_prefix = examples[0].sequences[0].images_before(common_prefix)
    shares = []
    for rank, share in enumerate(undivided):
        piece = RowShard(tuple(boundaries), rank)
        # A rank without examples has no tokens so far, but computes its piece too.
        tokens = max(share.tokens, common_prefix) - piece.skipped
        flops = loads[rank] + head_flops[rank] + counter.layer_flops(piece.start, piece.end)
        # A rank runs the tower on the whole of each image that reaches into its piece.
        spans = [span for span in in_prefix if max(span.start, piece.start) < min(span.end, piece.end)]
        spans += [span for span in spans_by_rank[rank] if span.end > common_prefix]
        flops += _tower_flops(spans, counter)
        shares.append(RankShare(share.members, tokens, flops, piece))
    return shares
