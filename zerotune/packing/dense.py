"""Cut long spans of attention into a dense block of a round size, and the rest.

A dense kernel such as cuDNN's is fast but must plan for each new shape. Rounding leaves it a few dozen shapes in a
whole run. The varlen kernel takes the narrow strips that remain, and the results are merged by log-sum-exp.
"""

from typing import NamedTuple

from zerotune.packing.slots import Slots

BLOCK = 1024
"""A dense block's sides are multiples of this, and its area is at least that of a square of two such."""
_SIGNIFICANT_BITS = 4
"""Of the number of blocks along a side. Rounding to these leaves less than an eighth of the side."""


class Span(NamedTuple):
    """Queries, and the keys that they attend to. In a causal span, the last keys are the queries' own."""

    queries: Slots
    keys: Slots


class Cut(NamedTuple):
    """The parts of a span. Each pair of a query and a key is in exactly one of them."""

    dense: Span
    """It is causal if the span was."""
    beside: Span
    """The dense block's queries with their other keys. It is never causal."""
    below: Span
    """The other queries with all keys. It is causal if the span was."""


def rounded(length: int) -> int:
    """The largest side of a dense block that this length has room for."""
    blocks = length // BLOCK
    dropped_bits = max(0, blocks.bit_length() - _SIGNIFICANT_BITS)
    kept_blocks = (blocks >> dropped_bits) << dropped_bits
    return kept_blocks * BLOCK


def cut(span: Span, causal: bool) -> Cut | None:
    """None if the span is too small to repay a call of its own. `beside` and `below` may be empty."""
    queries, keys = span
    height = rounded(len(queries))
    width = height if causal else rounded(len(keys))
    if height * width < (2 * BLOCK) ** 2:
        return None
    dense_queries = queries[:height]
    if causal:
        # The block is a square on the diagonal, and its queries see all the keys before that square.
        prefix = len(keys) - len(queries)
        dense_keys = keys[prefix : prefix + height]
        other_keys = keys[:prefix]
    else:
        dense_keys = keys[:width]
        other_keys = keys[width:]
    return Cut(
        dense=Span(dense_queries, dense_keys),
        beside=Span(dense_queries, other_keys),
        below=Span(queries[height:], keys),
    )
