"""Find the prefixes that texts share, such as a system prompt with tool schemas, so that a page shows each once."""

import os
from collections.abc import Iterable
from typing import NamedTuple

_SHORTEST_FOLD = 200
"""A shared prefix of fewer characters is quicker to read than to look up."""
_LINE_CHARACTERS = 120
"""A fold ends at a line break, if one is among its last so many characters, and otherwise at a space."""


class FoldedText(NamedTuple):
    """A text without its shared prefix."""

    number: int
    """That of the prefix, from 1 on. It is 0 if the text shares none."""
    rest: str


def _to_a_boundary(prefix: str) -> str:
    """Questions often begin with the same words, which belong with the rest of each."""
    for boundary in ("\n", " "):
        position = prefix.rfind(boundary, len(prefix) - _LINE_CHARACTERS)
        if position >= 0:
            return prefix[: position + 1]
    return prefix


class SharedPrefixes:
    """Texts that begin alike form a family, whose prefix is what all of them have in common."""

    def __init__(self, texts: Iterable[object]) -> None:
        families: dict[str, list[str]] = {}
        for text in dict.fromkeys(map(str, texts)):
            families.setdefault(text[:_SHORTEST_FOLD], []).append(text)
        self.prefixes: list[str] = []
        self._numbers: dict[str, int] = {}
        for family in families.values():
            if len(family) > 1:
                self.prefixes.append(_to_a_boundary(os.path.commonprefix(family)))
                self._numbers |= dict.fromkeys(family, len(self.prefixes))

    def fold(self, text: str) -> FoldedText:
        """Split one of the texts."""
        number = self._numbers.get(text, 0)
        if not number:
            return FoldedText(0, text)
        return FoldedText(number, text.removeprefix(self.prefixes[number - 1]))
