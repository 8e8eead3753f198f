"""Render each assistant turn as it is served, and merge the turns whose texts continue one another.

Rendering every turn on its own takes time that is quadratic in the length of the chat. Most templates only append to
the history, so the turns are first looked for in one rendering of the whole chat. That is trusted for a turn if another
of the same kind has been found to be served exactly as the whole chat shows it.
"""

import functools
import itertools
import json
from collections.abc import Callable, Hashable
from typing import NamedTuple

from zerotune.data.chat.direct import is_plain
from zerotune.data.chat.messages import losses, split_reasoning
from zerotune.data.chat.served import ServedTurns
from zerotune.data.chat.template import MARK, Conversation, Rendered, TemplateLimit
from zerotune.preprocess.fields import Message

_MOST_KINDS = 10_000
_MOST_CACHED_TURNS = 100


class _Frame(NamedTuple):
    """What the template writes around the turns of one kind."""

    header: str
    """From the end of the previous message's text to the end of the generation prompt."""
    closing: str | None
    """What follows the turn's text, if the turn has no stop token to show where it ends."""
    losses: set[str]
    remarks: frozenset[str]


def _kinds(conversation: Conversation) -> dict[int, Hashable]:
    """For each assistant turn, all that templates are known to look at when they decide how to write it."""
    turns = conversation.turns
    roles = [turn["role"] for turn in turns]
    roles.append(None)  # It is the neighbour of the last turn and, at index -1, of the first.
    last_question = max((index for index, role in enumerate(roles) if role == "user"), default=-1)
    variables = ""
    if conversation.kwargs:
        variables = json.dumps(conversation.kwargs, default=str)
    row = (roles[0], bool(conversation.tools), variables)
    kinds: dict[int, Hashable] = {}
    for index, turn in enumerate(turns):
        if turn["role"] == "assistant":
            content = turn["content"]
            is_first_answer = not kinds
            place = (is_first_answer, roles[index - 1], roles[index + 1], index > last_question)
            calls = min(2, len(turn.get("tool_calls", ())))  # None, one or several.
            shape = (tuple(turn), calls, bool(content), "</think>" in content)
            kinds[index] = (row, place, shape, content[:1].isspace(), content[-1:].isspace())
    return kinds


class PerTurnChats:
    """Renders conversations for `--chat_sequences per_turn`."""

    def __init__(self, served: ServedTurns) -> None:
        self.served = served
        self.template = served.template
        self.stops = served.stops
        self._frames: dict[Hashable, _Frame | None] = {}
        """None for a kind of turn that the template rewrites."""
        self._between_texts = functools.lru_cache(_MOST_CACHED_TURNS)(self._markup)

    def _markup(self, roles: tuple[str, ...]) -> list[str]:
        """What the template writes before, between and after the texts of messages with these roles."""
        marked = [{"role": role, "content": MARK} for role in roles]
        return self.template.probe(marked).split(MARK)

    def _ends_by_roles(self, turns: list[Message], text: str) -> list[int] | None:
        """If the template prints every text unchanged, what stands between them is known from the roles alone."""
        *between, last = self._between_texts(tuple(turn["role"] for turn in turns))
        parts = [markup + turn["content"] for markup, turn in zip(between, turns, strict=False)]
        if len(between) != len(turns) or "".join(parts) + last != text:
            return None
        return list(itertools.accumulate(map(len, parts)))

    def _ends_by_marks(self, conversation: Conversation, text: str, indices: list[int]) -> dict[int, int] | None:
        """Render again with marks for these messages, and look in the text for what follows each mark."""
        turns = list(conversation.turns)
        for index in indices:
            turns[index] = turns[index] | {"content": MARK}
        first, *pieces = self.template.render(conversation.with_turns(turns)).split(MARK)
        if len(pieces) != len(indices) or not text.startswith(first):
            return None
        ends = {}
        position = len(first)
        for index, piece in zip(indices, pieces, strict=True):
            ends[index] = text.find(piece, position)
            # If the message itself holds the piece, the match may be inside the message.
            if ends[index] < 0 or piece in conversation.turns[index]["content"]:
                return None
            position = ends[index] + len(piece)
        if position != len(text):
            return None
        return ends

    def _ends_of_messages(self, conversation: Conversation, text: str, indices: list[int]) -> dict[int, int] | None:
        """Where the texts of these messages end in the rendering. None if they cannot be told from the rest."""
        turns = conversation.turns
        if len(turns) <= _MOST_CACHED_TURNS and not conversation.tools and not conversation.kwargs and is_plain(turns):
            ends = self._ends_by_roles(turns, text)
            if ends is not None:
                return {index: ends[index] for index in indices}
        return self._ends_by_marks(conversation, text, indices)

    def _by_frame(self, frame: _Frame, turn: Message, text: str, since: int) -> tuple[int, int] | None:
        """The span of a turn whose header begins at `since`, if the turn looks like the others of its kind."""
        if not text.startswith(frame.header, since) or "answer_stripped" in frame.losses:
            return None
        start = since + len(frame.header)
        if frame.closing is None:
            stop = self.stops.pattern.search(text, start)
            if not stop:
                return None
            end = stop.end()
        else:
            content = turn["content"].strip()
            content_end = text.find(content, start) + len(content)
            end = text.find(frame.closing, content_end) + len(frame.closing)
        if end < start or losses(turn, text[start:end]) != frame.losses:
            return None
        return start, end

    def _by_serving(self, conversation: Conversation, index: int, text: str, since: int) -> tuple[_Frame, int] | None:
        """The turn's frame and its end, if it is served as the text shows it."""
        turn = conversation.turns[index]
        served = self.served.render(conversation, index)
        if served.start < since or not text.startswith(served.text[: served.end]):
            return None
        _, bare = split_reasoning(turn)
        content = bare["content"].strip()
        if self.stops.pattern.search(served.target):
            closing = None
        elif content:
            closing = served.target.rpartition(content)[2].lstrip()
        else:
            closing = served.target
        header = text[since : served.start]
        return _Frame(header, closing, losses(turn, served.target), served.remarks), served.end

    def _find_turn(
        self, conversation: Conversation, index: int, kind: Hashable, text: str, since: int
    ) -> tuple[_Frame, tuple[int, int]] | None:
        """The turn's frame and span. The frame of its kind is tried first, because that takes no rendering."""
        frame = self._frames.get(kind)
        if frame:
            span = self._by_frame(frame, conversation.turns[index], text, since)
            if span:
                return frame, span
        checked = self._by_serving(conversation, index, text, since)
        if kind not in self._frames and len(self._frames) < _MOST_KINDS:
            self._frames[kind] = checked[0] if checked else None
        if not checked:
            return None
        frame, end = checked
        return frame, (since + len(frame.header), end)

    def _in_one_text(self, conversation: Conversation, learn: list[int], remarks: set[str]) -> Rendered | None:
        """The whole chat as one sequence, in linear time. None if the template rewrites its history."""
        turns = conversation.turns
        kinds = {index: kind for index, kind in _kinds(conversation).items() if learn[0] <= index <= learn[-1]}
        for kind in kinds.values():
            if self._frames.get(kind, True) is None:  # The default is for a kind that has not been met yet.
                return None
        text = self.template.render(conversation)
        before_answers = [index - 1 for index in kinds if index and turns[index - 1]["role"] != "assistant"]
        message_ends = self._ends_of_messages(conversation, text, before_answers)
        if message_ends is None:
            return None

        learned = set(learn)
        spans = []
        new_remarks: set[str] = set()  # They apply only if every turn is found.
        previous_end = 0
        for index, kind in kinds.items():
            # A turn that follows another assistant turn begins where that one ended.
            since = message_ends.get(index - 1, previous_end)
            if index == len(turns) - 1:  # The text after its header may lack the stop token that would come next.
                header_end = since
                known_frame = self._frames.get(kind)
                if known_frame:
                    header_end += len(known_frame.header)
                text, _ = self.stops.end_turn(text, header_end, turns[index])
            found = self._find_turn(conversation, index, kind, text, since)
            if not found:
                return None
            frame, span = found
            previous_end = span[1]
            if index in learned:
                spans.append(span)
                new_remarks |= frame.losses | frame.remarks
        remarks |= new_remarks
        return Rendered(text, spans)

    def _turn_by_turn(
        self, conversation: Conversation, learn: list[int], remarks: set[str], is_too_long: Callable[[str], bool]
    ) -> list[Rendered]:
        turns = conversation.turns
        sequences: list[Rendered] = []
        for index in learn:
            served = self.served.render(conversation, index)
            # After a question, a template has dropped all that it will of the history, so later prompts are longer.
            if sequences and turns[index - 1]["role"] == "user" and is_too_long(served.text[: served.start]):
                remarks.add("turns_dropped")
                return sequences
            remarks |= served.remarks | losses(turns[index], served.target)
            earlier_spans = []
            # If this turn's prompt begins with the previous sequence, one sequence can teach both.
            if sequences and served.text.startswith(sequences[-1].text, 0, served.start):
                earlier_spans = sequences.pop().spans
            sequences.append(Rendered(served.text[: served.end], [*earlier_spans, (served.start, served.end)]))

        if len(sequences) == 1:  # An ordinary chat gets all of the template's tokens, even after its last answer.
            whole = served.text
            if learn[-1] != len(turns) - 1:
                whole = self.template.render(conversation)
            if whole.startswith(sequences[0].text):
                return [sequences[0]._replace(text=whole)]
        return sequences

    def render(
        self, conversation: Conversation, learn: list[int], remarks: set[str], is_too_long: Callable[[str], bool]
    ) -> list[Rendered]:
        """The sequences that teach the turns at the indices `learn`. Rendering ends at a prompt that `is_too_long`."""
        if not learn:
            return []
        if len(learn) > 1:
            try:
                whole = self._in_one_text(conversation, learn, remarks)
                if whole:
                    return [whole]
            except TemplateLimit:
                pass  # The template may refuse the chat with marks in it, and still render each turn.
        return self._turn_by_turn(conversation, learn, remarks, is_too_long)
