"""Convert rows to a few standard shapes, with one file per format.

To add a format, write its `FORMAT` and list it in `TIERS`.
"""

from . import alpaca, alpaca_pairs, completion, labelled, magicoder, messages, openai_pairs, pairs, sharegpt, text
from .fields import TEMPLATE_KWARGS

_CHATS = (messages.FORMAT, sharegpt.FORMAT)
_INSTRUCTIONS = (alpaca.FORMAT, magicoder.FORMAT, completion.FORMAT)

# An earlier tier wins, because data sets carry their simpler forms along: Alpaca has a `text` column, and
# UltraFeedback's pairs have `messages`. Within a tier, the format that explains the most columns wins.
TIERS = (
    (openai_pairs.FORMAT, alpaca_pairs.FORMAT, pairs.FORMAT),
    tuple(map(labelled.of, _CHATS)),
    tuple(map(labelled.of, _INSTRUCTIONS)),
    _CHATS,
    _INSTRUCTIONS,
    (text.FORMAT,),
)
FORMATS = {format.name: format for tier in TIERS for format in tier}
_SPELLINGS = (name for format in FORMATS.values() for names in format.spellings.values() for name in names)
COLUMNS = frozenset({*_SPELLINGS, TEMPLATE_KWARGS})
