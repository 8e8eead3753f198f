"""Convert rows to a few standard shapes, with one file per format.

To add a format, write its `FORMAT` and list it in `TIERS`.
"""

from . import (
    alpaca,
    alpaca_pairs,
    arena,
    bedrock,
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
from .fields import TEMPLATE_KWARGS

_CHATS = (messages.FORMAT, sharegpt.FORMAT, bedrock.FORMAT)
_INSTRUCTIONS = (alpaca.FORMAT, magicoder.FORMAT, completion.FORMAT, history.FORMAT)

# An earlier tier wins, because data sets carry their simpler forms along: Alpaca has a `text` column, and
# UltraFeedback's pairs have `messages`. Within a tier, the format that explains the most columns wins.
TIERS = (
    (openai_pairs.FORMAT, alpaca_pairs.FORMAT, pairs.FORMAT, history.PAIRS),
    (pairs.RESPELLED, saferlhf.FORMAT, shp.FORMAT, arena.FORMAT, arena.VOTES),
    *(tuple(map(with_more.of, bases)) for with_more in (paired, labelled, rated) for bases in (_CHATS, _INSTRUCTIONS)),
    _CHATS,
    _INSTRUCTIONS,
    (oasst.FORMAT, oasst.TREES, xlam.FORMAT),
    (rated_lists.FORMAT, rated_lists.RANKED),
    (tokenized.FORMAT, tokenized.PAIRS),
    (text.FORMAT,),
    (vertex.FORMAT,),
)
FORMATS = {format.name: format for tier in TIERS for format in tier}
_SPELLINGS = (name for format in FORMATS.values() for names in format.spellings.values() for name in names)
COLUMNS = frozenset({*_SPELLINGS, TEMPLATE_KWARGS})
