"""Tokenize a chat's sequences so that each turn follows exactly the tokens of its serving prompt.

A text is cut at the start and the end of each turn. Each piece is tokenized after a lead-in, the end of the text before
it, which shows whether tokens would merge across the cut. So no prompt has to be tokenized from its beginning, and a
piece that recurs, such as a system prompt, is tokenized once per batch.
"""

import os
import re
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from zerotune.data.chat.stops import Stops
from zerotune.data.chat.template import ChatTemplate, Rendered, any_of
from zerotune.data.text import Encoded, TextTokenizer

_LEAD_IN_CHARACTERS, _PIECE_CHARACTERS = 64, 256


class _Piece(NamedTuple):
    lead_in: str
    text: str
    """The lead-in and the piece."""
    end: int
    is_target: bool


class TurnTokenizer:
    """Tokenizes the sequences of `PerTurnChats`."""

    def __init__(self, text: TextTokenizer, template: ChatTemplate, stops: Stops, longest: int | None) -> None:
        """Turns that begin after `longest` tokens will be truncated, so only the first of them is tokenized."""
        self.text, self.longest = text, longest
        self.stop_ids = text.tokenizer.convert_tokens_to_ids(list(stops.tokens))
        # A tokenizer splits its input at added tokens first, so nothing before one changes the tokens after it.
        control = any_of({*template.control_tokens, *stops.tokens} & {*template.added_tokens})
        self._control, self._last_control = re.compile(control), re.compile(f".*({control})", re.DOTALL)

    def _cuts(self, chat: Rendered) -> Iterator[tuple[int, bool]]:
        """The end of each piece, and whether it is a target. A long prompt is also cut after its control tokens."""
        position = 0
        for start, end in chat.spans:
            while token := self._control.search(chat.text, position + _PIECE_CHARACTERS, start):
                yield (position := token.end()), False
            yield start, False
            yield (position := end), True
        yield len(chat.text), False

    def _pieces(self, chat: Rendered) -> list[_Piece]:
        pieces, text, start = [], chat.text, 0
        for end, is_target in self._cuts(chat):
            since = max(0, start - _LEAD_IN_CHARACTERS)
            since = token.start(1) if (token := self._last_control.match(text, since, start)) else since
            pieces.append(_Piece(text[since:start], text[since:end], end, is_target))
            start = end
        return pieces

    def _join(self, chat: Rendered, pieces: list[_Piece], ids: dict[str, list[int]]) -> list[Encoded]:
        """One sequence, and one more for each turn whose tokens are not those that it has in the history."""
        sequences: list[Encoded] = []
        spans: list[tuple[int, int]] = []
        history = array("i")
        for piece in pieces:
            lead_in, joint, start = ids[piece.lead_in], ids[piece.text], len(history)
            is_clean = joint[: len(lead_in)] == lead_in
            kept = len(lead_in) if is_clean else len(os.path.commonprefix([lead_in, joint]))
            if piece.is_target:
                text = piece.text[len(piece.lead_in) :]
                target = joint[kept:] if is_clean else self.text.answer_alone(lead_in, joint, text)
                stop = [] if target and target[-1] in self.stop_ids else self.stop_ids[:1]
                spans.append((start, start + len(target) + len(stop)))
                if stop or not is_clean:
                    sequences.append(Encoded(history + array("i", target + stop), spans))
                    spans = []
            if is_clean:
                history.fromlist(joint[kept:])
            elif history[kept - len(lead_in) :].tolist() == lead_in[kept:]:
                history[kept - len(lead_in) :] = array("i", joint[kept:])
            else:  # The tokens merge further back than the lead-in shows.
                history = array("i", self.text.bare([chat.text[: piece.end]])[0])
            if piece.is_target and self.longest and start >= self.longest:
                break
        return [*sequences, Encoded(history, spans)] if spans else sequences

    def encode(self, chats: Sequence[Rendered]) -> list[list[Encoded]]:
        """The sequences of each text."""
        pieces = list(map(self._pieces, chats))
        texts = list({text for row in pieces for piece in row for text in (piece.lead_in, piece.text)})
        ids = dict(zip(texts, self.text.bare(texts), strict=True))
        return [self._join(chat, row, ids) for chat, row in zip(chats, pieces, strict=True)]
