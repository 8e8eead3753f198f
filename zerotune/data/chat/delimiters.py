"""Turn the text that a template prints around a probe's marks into a pattern for what a model writes there."""

import re

from zerotune.data.chat.probes import CALL_ID, KEYS, NAMES

TAG = re.compile(r"<[^<>\n]+>|\[/?[A-Z_ ]+\]")
"""Control tokens look like this. They are told by their look, because a tokenizer may hold them as ordinary text."""
NAME = r"""[^\s<>"'(){}\[\],=][^\n<>"'(){}\[\],=]{0,200}?"""
KEY = r"""[^\s<>"=/][^\n<>"=]{0,200}?"""
_MARK = "|".join((*NAMES, *KEYS, CALL_ID))
_ATOM = re.compile(rf"{_MARK}|<(?:(?!{_MARK})[^<>\s])+>|(?:(?!{_MARK})[^\W\d])+|\d+|\S")
"""A mark, a tag, a word, a number or a sign."""
_JSON_PUNCTUATION = frozenset("{}[](),:")
_WILDCARDS = {
    CALL_ID: r"[\w.:-]+",
    **dict.fromkeys(NAMES, f"(?P<repeated_name>{NAME})"),
    **dict.fromkeys(KEYS, KEY),
}


def _at_most(whitespace: str) -> str:
    return "".join(f"{re.escape(character)}?" for character in whitespace)


def stripped_pattern(markup: str) -> str:
    """A pattern for the markup without the whitespace around it. A model may space its parts in another way."""
    parts = []
    previous = ""
    end = 0
    markup = markup.strip()
    for match in _ATOM.finditer(markup):
        atom = match.group()
        is_spaced = match.start() > end or atom in _JSON_PUNCTUATION or previous in _JSON_PUNCTUATION
        if previous and (is_spaced or previous.endswith(">")):
            parts.append(r"\s*")
        if atom.isdigit():  # Some templates number their calls.
            parts.append(r"\d+")
        else:
            parts.append(_WILDCARDS.get(atom, re.escape(atom)))
        previous = atom
        end = match.end()
    return "".join(parts)


def pattern(markup: str) -> str:
    """A pattern for markup that borders on free text. Whitespace beyond the template's own belongs to that text."""
    if not markup.strip():
        return _at_most(markup)
    before = markup[: len(markup) - len(markup.lstrip())]
    after = markup[len(markup.rstrip()) :]
    return _at_most(before) + stripped_pattern(markup) + _at_most(after)


def either(patterns: list[str]) -> str:
    """A pattern for any of the patterns that are not empty. Without one, it matches nowhere."""
    distinct = dict.fromkeys(filter(None, patterns))
    return f"(?:{'|'.join(distinct) or '(?!)'})"


def squeezed(text: str) -> str:
    """The text without any whitespace."""
    return "".join(text.split())


def text_between(text: str, first: str, second: str) -> str:
    """What stands between the first mark and the next occurrence of the second."""
    return text.partition(first)[2].partition(second)[0]
