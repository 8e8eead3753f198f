"""Tokenize a chat's sequences so that each turn follows exactly the tokens of its serving prompt.

A text is cut at the start and the end of each turn. Each piece is tokenized after a lead-in, the end of the text before
it, which shows whether tokens would merge across the cut. So no prompt has to be tokenized from its beginning, and a
piece that recurs, such as a system prompt, is tokenized once per batch. A text that repeats the long history of the one
before takes over its pieces and their tokens.
"""

import bisect
import itertools
import os
import re
from array import array
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from zerotune.data.chat.edits import common_characters
from zerotune.data.chat.stops import Stops
from zerotune.data.chat.template import ChatTemplate, Rendered, any_of
from zerotune.data.text import Encoded, TextTokenizer

_LEAD_IN_CHARACTERS = 64
_PIECE_CHARACTERS = 256
_LONG_HISTORY = 4096
"""A prompt of fewer characters is quicker to cut again than to compare."""


class _Piece(NamedTuple):
    lead_in: str
    text: str
    """The lead-in and the piece."""
    end: int
    is_target: bool


class _CutText(NamedTuple):
    repeated: int
    """How many of the first pieces of the text before are this one's too. None of them is a target."""
    new_pieces: list[_Piece]


class _Opening(NamedTuple):
    """The tokens of a text's first pieces."""

    pieces: int
    ids: "array[int]"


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
        self._longest_control = max(map(len, template.added_tokens), default=0)
        self._last_control = re.compile(f".*({control})", re.DOTALL)  # The greedy `.*` skips all earlier ones.

    def _cuts(self, chat: Rendered, position: int) -> Iterator[tuple[int, bool]]:
        """The end of each piece, and whether it is a target. A long prompt is also cut after its control tokens."""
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

    def _pieces(self, chat: Rendered, start: int) -> list[_Piece]:
        text = chat.text
        pieces = []
        for end, is_target in self._cuts(chat, start):
            since = max(0, start - _LEAD_IN_CHARACTERS)
            if token := self._last_control.match(text, since, start):
                since = token.start(1)
            pieces.append(_Piece(text[since:start], text[since:end], end, is_target))
            start = end
        return pieces

    def _repeated(self, previous: Rendered, pieces: list[_Piece], chat: Rendered) -> int:
        """How many of the previous text's pieces this one would begin with too."""
        if not previous.spans or not chat.spans:
            return 0
        prompt_end = min(previous.spans[0][0], chat.spans[0][0])
        if prompt_end < _LONG_HISTORY:
            return 0
        shared = min(prompt_end, common_characters(previous.text, chat.text))
        # Near the end of what they share, the texts may have different control tokens.
        return bisect.bisect_left(pieces, shared - self._longest_control, key=lambda piece: piece.end)

    def _cut_all(self, chats: Iterable[Rendered]) -> list[_CutText]:
        cut_texts = []
        previous = Rendered("", [])
        pieces: list[_Piece] = []
        for chat in chats:
            repeated = self._repeated(previous, pieces, chat)
            new_pieces = self._pieces(chat, pieces[repeated - 1].end if repeated else 0)
            cut_texts.append(_CutText(repeated, new_pieces))
            pieces[repeated:] = new_pieces
            previous = chat
        return cut_texts

    def _extended(
        self, history: "array[int]", lead_in: list[int], joint: list[int], pieces: Iterable[_Piece]
    ) -> "array[int]":
        """The tokens of these pieces, the last of which has merged with its lead-in. `history` is reused."""
        unchanged = len(os.path.commonprefix([lead_in, joint]))
        merged = len(lead_in) - unchanged
        if history[-merged:].tolist() == lead_in[unchanged:]:
            history[-merged:] = array("i", joint[unchanged:])
            return history
        # The tokens merge further back than the lead-in shows.
        text = "".join(piece.text[len(piece.lead_in) :] for piece in pieces)
        return array("i", self.text.bare([text])[0])

    def _join(
        self, pieces: list[_Piece], ids: dict[str, list[int]], opening: _Opening, repeated_next: int
    ) -> tuple[list[Encoded], _Opening]:
        """One sequence, and one more for each turn whose tokens are not those that it has in the history.

        It goes on from the `opening`, and also returns that of the next text, which repeats `repeated_next` pieces.
        """
        sequences: list[Encoded] = []
        spans: list[tuple[int, int]] = []
        history = opening.ids
        next_opening = _Opening(0, array("i"))
        for index in range(opening.pieces, len(pieces)):
            if index == repeated_next:
                next_opening = _Opening(index, history[:])
            piece = pieces[index]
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
                history = self._extended(history, lead_in, joint, itertools.islice(pieces, index + 1))
            if piece.is_target and self.longest and start >= self.longest:
                break
        if spans:
            sequences.append(Encoded(history, spans))
        return sequences, next_opening

    def encode(self, chats: Iterable[Rendered]) -> list[list[Encoded]]:
        """The sequences of each text."""
        cut_texts = self._cut_all(chats)
        distinct = set()
        for cut_text in cut_texts:
            for piece in cut_text.new_pieces:
                distinct.add(piece.lead_in)
                distinct.add(piece.text)
        texts = list(distinct)
        ids = dict(zip(texts, self.text.bare(texts), strict=True))

        sequences_by_text = []
        pieces: list[_Piece] = []
        opening = _Opening(0, array("i"))
        for cut_text, following in itertools.pairwise([*cut_texts, _CutText(0, [])]):
            pieces[cut_text.repeated :] = cut_text.new_pieces
            sequences, opening = self._join(pieces, ids, opening, following.repeated)
            sequences_by_text.append(sequences)
        return sequences_by_text
