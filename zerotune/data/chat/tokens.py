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

_LEAD_IN_CHARACTERS = 64
_PIECE_CHARACTERS = 256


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
        self.text = text
        self.longest = longest
        self.stops = stops
        self.stop_ids = text.tokenizer.convert_tokens_to_ids(list(stops.tokens))
        self._stop_set = frozenset(self.stop_ids)
        # A tokenizer splits its input at added tokens first, so nothing before one changes the tokens after it.
        control = any_of({*template.control_tokens, *stops.tokens} & {*template.added_tokens})
        self._control = re.compile(control)
        self._last_control = re.compile(f".*({control})", re.DOTALL)  # The greedy `.*` skips all earlier ones.

    def _cuts(self, chat: Rendered) -> Iterator[tuple[int, bool]]:
        """The end of each piece, and whether it is a target. A long prompt is also cut after its control tokens."""
        position = 0
        for start, end in chat.spans:
            while True:
                token = self._control.search(chat.text, position + _PIECE_CHARACTERS, start)
                if not token:
                    break
                position = token.end()
                yield position, False
            yield start, False
            yield end, True
            position = end
        yield len(chat.text), False

    def _pieces(self, chat: Rendered) -> list[_Piece]:
        text = chat.text
        pieces = []
        start = 0
        for end, is_target in self._cuts(chat):
            since = max(0, start - _LEAD_IN_CHARACTERS)
            if token := self._last_control.match(text, since, start):
                since = token.start(1)
            pieces.append(_Piece(text[since:start], text[since:end], end, is_target))
            start = end
        return pieces

    def _extended(
        self, history: "array[int]", lead_in: list[int], joint: list[int], chat: Rendered, end: int
    ) -> "array[int]":
        """The tokens of the text up to `end`, where the last piece has merged with its lead-in. `history` is reused."""
        unchanged = len(os.path.commonprefix([lead_in, joint]))
        merged = len(lead_in) - unchanged
        if history[-merged:].tolist() == lead_in[unchanged:]:
            history[-merged:] = array("i", joint[unchanged:])
            return history
        # The tokens merge further back than the lead-in shows.
        return array("i", self.text.bare([chat.text[:end]])[0])

    def _join(self, chat: Rendered, pieces: list[_Piece], ids: dict[str, list[int]]) -> list[Encoded]:
        """One sequence, and one more for each turn whose tokens are not those that it has in the history."""
        sequences: list[Encoded] = []
        spans: list[tuple[int, int]] = []
        history = array("i")
        for piece in pieces:
            lead_in = ids[piece.lead_in]
            joint = ids[piece.text]
            start = len(history)
            is_clean = joint[: len(lead_in)] == lead_in  # No token merges across the cut.
            if piece.is_target:
                if is_clean:
                    target = joint[len(lead_in) :]
                else:
                    target = self.text.answer_alone(lead_in, joint, piece.text[len(piece.lead_in) :])
                spells_a_stop = not self._stop_set.isdisjoint(target[:-1])
                if spells_a_stop:
                    target = self.text.with_stops_as_text(piece.text[len(piece.lead_in) :], self.stops.pattern)
                lacks_stop = not target or target[-1] not in self.stop_ids
                if lacks_stop:
                    target = target + self.stop_ids[:1]
                spans.append((start, start + len(target)))
                if lacks_stop or spells_a_stop or not is_clean:
                    # Later turns see this one with other tokens, so they cannot continue its sequence.
                    sequences.append(Encoded(history + array("i", target), spans))
                    spans = []
            if is_clean:
                history.fromlist(joint[len(lead_in) :])
            else:
                history = self._extended(history, lead_in, joint, chat, piece.end)
            if piece.is_target and self.longest and start >= self.longest:
                break
        if spans:
            sequences.append(Encoded(history, spans))
        return sequences

    def encode(self, chats: Sequence[Rendered]) -> list[list[Encoded]]:
        """The sequences of each text."""
        pieces_by_chat = list(map(self._pieces, chats))
        distinct = set()
        for pieces in pieces_by_chat:
            for piece in pieces:
                distinct.add(piece.lead_in)
                distinct.add(piece.text)
        texts = list(distinct)
        ids = dict(zip(texts, self.text.bare(texts), strict=True))
        return [self._join(chat, pieces, ids) for chat, pieces in zip(chats, pieces_by_chat, strict=True)]
