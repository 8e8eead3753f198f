"""Read a label, however a file spells it, as the name of a class."""

import functools
import re
import unicodedata
from collections.abc import Sequence

from .fields import BadRow, ClassIndex, Dropped, is_blank, kind

UNLABELLED = "-1"
"""What `datasets` writes for a row whose label is withheld."""
_JOINERS = "\u200c\u200d"
"""Persian words and some emoji need these invisible characters."""
_WHOLE_NUMBER = re.compile(r"\+?(-?[0-9]+)(\.0*)?")
_LIST_AS_TEXT = re.compile(r"""\[([-0-9.,\s]*|\s*["'].*)\]""", re.DOTALL)


def spelled(label: object) -> str:
    """One spelling for all that mean the same: 1, "1" and pandas' 1.0, or true and a spreadsheet's TRUE."""
    name = " ".join(str(label).split())
    if name.lower() in ("true", "false"):
        return name.lower()
    number = _WHOLE_NUMBER.fullmatch(name)
    return number[1] if number else name


def is_whole_number(name: str) -> bool:
    """Whether a class is called by a number."""
    return bool(_WHOLE_NUMBER.fullmatch(name))


@functools.lru_cache(maxsize=8)
def _all_spelled(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(map(spelled, names))


def declared_classes(label: object) -> tuple[str, ...]:
    """The classes that the label's column declares, in their order."""
    return _all_spelled(label.names) if isinstance(label, ClassIndex) else ()


def _is_invisible(character: str) -> bool:
    return unicodedata.category(character) in ("Cc", "Cf", "Cs") and character not in _JOINERS


def class_name(label: object) -> str:
    """The name of a row's class. Raises `Dropped` if the row has none."""
    if isinstance(label, ClassIndex):
        return spelled(label.as_name("label"))
    if isinstance(label, list | tuple) or (isinstance(label, str) and _LIST_AS_TEXT.fullmatch(label.strip())):
        error = BadRow(f"field 'label' is the list {label!s:.40}, and multi-label classification is not supported")
        error.advice = "Give each row one class"
        raise error
    if is_blank(label):
        raise Dropped("no_label")
    if not isinstance(label, str | int | float):
        raise BadRow(f"field 'label' is {kind(label)}, not the name or the number of a class")
    name = spelled(label)
    if not name.isprintable() and any(map(_is_invisible, name)):  # It would make a class that looks like another.
        raise BadRow(f"field 'label' is {name!a:.40}, which holds a character that cannot be printed")
    return name


def class_indices(classes: Sequence[str]) -> dict[str, int]:
    """The index of each name that a row may have. Unless a class is called by a number, a number is an index."""
    indices = {spelled(name): index for index, name in enumerate(classes)}
    if not any(map(is_whole_number, indices)):
        indices |= {str(index): index for index in range(len(classes))}
    return indices
