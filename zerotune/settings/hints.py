"""What to say about a flag or a key that does not exist."""

import difflib
from collections.abc import Collection

from zerotune.settings.recipes.counterparts import COUNTERPARTS
from zerotune.settings.recipes.table import KEYS
from zerotune.settings.schema import all_fields


def suggestion(word: str, known: Collection[str]) -> str:
    """A sentence that names the closest known word, or nothing if none is close."""
    close = difflib.get_close_matches(word, known, n=1)
    return f" Did you mean {close[0]}?" if close else ""


def known_keys() -> list[str]:
    """The options, and the keys of other trainers that are translated."""
    return [*all_fields(), *KEYS]


def hint(key: str) -> str:
    """A sentence about an unknown key: its counterpart if it is another trainer's, or else the closest known key."""
    if key in COUNTERPARTS:
        return " The counterpart of this key of {}'s is {}.".format(*COUNTERPARTS[key])
    return suggestion(key, known_keys())
