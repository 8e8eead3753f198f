"""Convert rows to a few standard shapes, with one file per format.

To add a format, write its `FORMAT` and list it in `TIERS`. Its `convert` returns one of `shapes.SHAPES`.
"""

import itertools

from . import (
    alpaca,
    alpaca_pairs,
    arena,
    bedrock,
    classification,
    completion,
    history,
    labelled,
    magicoder,
    messages,
    oasst,
    openai_pairs,
    paired,
    pairs,
    rated,
    rated_lists,
    saferlhf,
    sharegpt,
    shp,
    text,
    tokenized,
    vertex,
    xlam,
)
from .fields import IMAGE_COLUMNS, REJECTED_IMAGES, TEMPLATE_KWARGS, Format

_CHATS = (messages.FORMAT, sharegpt.FORMAT, bedrock.FORMAT)
_INSTRUCTIONS = (alpaca.FORMAT, magicoder.FORMAT, completion.FORMAT, history.FORMAT)

# An earlier tier wins, because data sets carry their simpler forms along: Alpaca has a `text` column, and
# UltraFeedback's pairs have `messages`. Within a tier, the format that explains the most columns wins.
TIERS: tuple[tuple[Format, ...], ...] = (
    # Pairs whose columns say which answer is chosen.
    (openai_pairs.FORMAT, alpaca_pairs.FORMAT, pairs.FORMAT, history.PAIRS),
    # Pairs under a data set's own names, or with a vote.
    (pairs.RESPELLED, saferlhf.FORMAT, shp.FORMAT, arena.FORMAT, arena.VOTES),
    # One answer with a rejected one, a label or a rating beside it. These follow from the two tuples above.
    tuple(map(paired.of, _CHATS)),
    tuple(map(paired.of, _INSTRUCTIONS)),
    tuple(map(labelled.of, _CHATS)),
    tuple(map(labelled.of, _INSTRUCTIONS)),
    tuple(map(rated.of, _CHATS)),
    tuple(map(rated.of, _INSTRUCTIONS)),
    # One answer.
    _CHATS,
    _INSTRUCTIONS,
    (oasst.FORMAT, oasst.TREES, xlam.FORMAT),
    # Several answers in a list.
    (rated_lists.FORMAT, rated_lists.RANKED),
    # Columns that other layouts often carry along, so they count only if nothing above matches.
    (tokenized.FORMAT, tokenized.PAIRS),
    (classification.FORMAT,),
    (text.FORMAT,),
    (vertex.FORMAT,),
)
FORMATS = {format.name: format for format in itertools.chain(*TIERS)}


def _known_columns() -> frozenset[str]:
    columns = {TEMPLATE_KWARGS, REJECTED_IMAGES, *IMAGE_COLUMNS}
    for format in FORMATS.values():
        for spellings in format.spellings.values():
            columns.update(spellings)
    return frozenset(columns)


COLUMNS = _known_columns()
"""Every column name that some format reads."""
