"""Tokenize a long text in pieces. Given it whole, a tokenizer uses one core and some 500 bytes for each token.

A text is cut only where a word ends. Each piece is tokenized after a lead-in, the end of the text before it, which
shows whether the cut changes any token. If one does, the text is tokenized whole after all.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

Encode = Callable[[list[str]], list[list[int]]]
"""Tokenizes each text, and adds no special tokens."""

LONG_TEXT = 1 << 16
"""From this many characters on, a text is worth cutting."""
_PIECE_CHARACTERS = 1 << 14
_LEAD_IN_CHARACTERS = 256
_CALL_CHARACTERS = 1 << 19
_COMPARED_TOKENS = 2
_END_OF_A_WORD = re.compile(r"[^\W_](?= [^\W_]|[\n,，、。।])")


def in_small_calls(texts: Iterable[str]) -> Iterator[list[str]]:
    """The texts in consecutive groups, each small enough to give to a tokenizer at once."""
    group: list[str] = []
    characters = 0
    for text in texts:
        if group and characters + len(text) > _CALL_CHARACTERS:
            yield group
            group = []
            characters = 0
        group.append(text)
        characters += len(text)
    if group:
        yield group


class _Piece(NamedTuple):
    lead_in: str
    text: str
    """The lead-in and the piece."""


def _pieces(text: str) -> Iterator[_Piece]:
    start = 0
    while start < len(text):
        # The last piece is not left short, so that the tokenizer sees well beyond every cut.
        word = _END_OF_A_WORD.search(text, start + _PIECE_CHARACTERS, len(text) - _LEAD_IN_CHARACTERS)
        end = word.end() if word else len(text)
        since = max(0, start - _LEAD_IN_CHARACTERS)
        yield _Piece(text[since:start], text[since:end])
        start = end


class LongTexts:
    """Tokenizes long texts. One that begins as the one before did, as an answer's with its prompt, reuses its work."""

    def __init__(self, encode: Encode) -> None:
        self.encode = encode
        self._latest: dict[str, list[int]] = {}
        """The tokens of the latest text's pieces and lead-ins."""

    def _tokenized(self, pieces: list[_Piece]) -> dict[str, list[int]]:
        texts = dict.fromkeys(text for piece in pieces for text in piece)
        known = {text: ids for text, ids in self._latest.items() if text in texts}
        self._latest = {}  # This frees the rest. It is never changed in place, since episodes tokenize in a thread.
        missing = [text for text in texts if text not in known]
        known.update(zip(missing, self.encode(missing), strict=True))
        self._latest = known
        return known

    def tokens(self, text: str) -> list[int]:
        """What `encode` gives for the whole text."""
        pieces = list(_pieces(text))
        tokenized = self._tokenized(pieces)
        ids: list[int] = []
        for piece in pieces:
            lead_in = tokenized[piece.lead_in]
            joint = tokenized[piece.text]
            merges_across_the_cut = joint[: len(lead_in)] != lead_in
            depends_on_earlier_text = ids[-_COMPARED_TOKENS:] != lead_in[-_COMPARED_TOKENS:]
            if merges_across_the_cut or depends_on_earlier_text:
                return self.encode([text])[0]
            ids += joint[len(lead_in) :]
        return ids
