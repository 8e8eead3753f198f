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

_MOST_KINDS, _MOST_CACHED_TURNS = 10_000, 100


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
    turns, kwargs = conversation.turns, conversation.kwargs
    roles = [*(turn["role"] for turn in turns), None]
    last_question = max((index for index, role in enumerate(roles) if role == "user"), default=-1)
    row = (roles[0], bool(conversation.tools), json.dumps(kwargs, default=str) if kwargs else "")
    kinds: dict[int, Hashable] = {}
    for index, turn in enumerate(turns):
        if turn["role"] == "assistant":
            content = turn["content"]
            place = (not kinds, roles[index - 1], roles[index + 1], index > last_question)
            shape = (tuple(turn), min(2, len(turn.get("tool_calls", ()))), bool(content), "</think>" in content)
            kinds[index] = (row, place, shape, content[:1].isspace(), content[-1:].isspace())
    return kinds


class PerTurnChats:
    """Renders conversations for `--chat_sequences per_turn`."""

    def __init__(self, served: ServedTurns) -> None:
        self.served, self.template, self.stops = served, served.template, served.stops
        self._frames: dict[Hashable, _Frame | None] = {}
        """None for a kind of turn that the template rewrites."""
        self._between_texts = functools.lru_cache(_MOST_CACHED_TURNS)(self._markup)

    def _markup(self, roles: tuple[str, ...]) -> list[str]:
        return self.template.probe([{"role": role, "content": MARK} for role in roles]).split(MARK)

    def _ends_of_messages(self, conversation: Conversation, text: str, indices: list[int]) -> dict[int, int] | None:
        """Where the texts of these messages end in the rendering. None if they cannot be told from the rest."""
        turns = list(conversation.turns)
        if len(turns) <= _MOST_CACHED_TURNS and not conversation.tools and not conversation.kwargs and is_plain(turns):
            # If the template prints every text unchanged, what stands between them is known from the roles alone.
            *between, last = self._between_texts(tuple(turn["role"] for turn in turns))
            parts = [markup + turn["content"] for markup, turn in zip(between, turns, strict=False)]
            if len(between) == len(turns) and "".join(parts) + last == text:
                every = list(itertools.accumulate(map(len, parts)))
                return {index: every[index] for index in indices}
        for index in indices:
            turns[index] = turns[index] | {"content": MARK}
        first, *pieces = self.template.render(conversation.with_turns(turns)).split(MARK)
        if len(pieces) != len(indices) or not text.startswith(first):
            return None
        ends, position = {}, len(first)
        for index, piece in zip(indices, pieces, strict=True):
            ends[index] = text.find(piece, position)
            if ends[index] < 0 or piece in conversation.turns[index]["content"]:
                return None
            position = ends[index] + len(piece)
        return ends if position == len(text) else None

    def _by_frame(self, frame: _Frame, turn: Message, text: str, since: int) -> tuple[int, int] | None:
        """The span of a turn whose header begins at `since`, if the turn looks like the others of its kind."""
        start, content = since + len(frame.header), turn["content"].strip()
        if frame.closing is None:
            end = stop.end() if (stop := self.stops.pattern.search(text, start)) else -1
        else:
            end = text.find(frame.closing, text.find(content, start) + len(content)) + len(frame.closing)
        is_alike = text.startswith(frame.header, since) and end >= start and "answer_stripped" not in frame.losses
        return (start, end) if is_alike and losses(turn, text[start:end]) == frame.losses else None

    def _by_serving(self, conversation: Conversation, index: int, text: str, since: int) -> tuple[_Frame, int] | None:
        """The turn's frame and its end, if it is served as the text shows it."""
        turn, served = conversation.turns[index], self.served.render(conversation, index)
        if served.start < since or not text.startswith(served.text[: served.end]):
            return None
        content = split_reasoning(turn)[1]["content"].strip()
        has_stop = self.stops.pattern.search(served.target)
        closing = None if has_stop else served.target.rpartition(content)[2].lstrip() if content else served.target
        return _Frame(text[since : served.start], closing, losses(turn, served.target), served.remarks), served.end

    def _in_one_text(self, conversation: Conversation, learn: list[int], remarks: set[str]) -> Rendered | None:
        """The whole chat as one sequence, in linear time. None if the template rewrites its history."""
        turns, kinds = conversation.turns, _kinds(conversation)
        kinds = {index: kind for index, kind in kinds.items() if learn[0] <= index <= learn[-1]}
        if any(self._frames.get(kind, True) is None for kind in kinds.values()):
            return None
        text = self.template.render(conversation)
        asking = [index - 1 for index in kinds if index and turns[index - 1]["role"] != "assistant"]
        if (ends := self._ends_of_messages(conversation, text, asking)) is None:
            return None
        spans, found, end, learned = [], set[str](), 0, set(learn)
        for index, kind in kinds.items():
            since, frame = ends.get(index - 1, end), self._frames.get(kind)
            if index == len(turns) - 1:  # The text after its header may lack the stop token that would come next.
                text = self.stops.end_turn(text, since + len(frame.header if frame else ""), turns[index])[0]
            if not frame or not (span := self._by_frame(frame, turns[index], text, since)):
                checked = self._by_serving(conversation, index, text, since)
                if kind not in self._frames and len(self._frames) < _MOST_KINDS:
                    self._frames[kind] = checked and checked[0]
                if not checked:
                    return None
                frame, span = checked[0], (since + len(checked[0].header), checked[1])
            end = span[1]
            if index in learned:
                spans.append(span)
                found |= frame.losses | frame.remarks
        remarks |= found
        return Rendered(text, spans)

    def _turn_by_turn(
        self, conversation: Conversation, learn: list[int], remarks: set[str], is_too_long: Callable[[str], bool]
    ) -> list[Rendered]:
        turns, sequences = conversation.turns, list[Rendered]()
        for index in learn:
            served, spans = self.served.render(conversation, index), []
            # After a question, a template has dropped all that it will of the history, so later prompts are longer.
            if sequences and turns[index - 1]["role"] == "user" and is_too_long(served.text[: served.start]):
                remarks.add("turns_dropped")
                break
            remarks |= served.remarks | losses(turns[index], served.target)
            if sequences and served.text.startswith(sequences[-1].text, 0, served.start):
                spans = sequences.pop().spans
            sequences.append(Rendered(served.text[: served.end], [*spans, (served.start, served.end)]))
        else:
            if len(sequences) == 1:  # An ordinary chat gets all of the template's tokens, even after its last answer.
                whole = served.text if learn[-1] == len(turns) - 1 else self.template.render(conversation)
                return [sequences[0]._replace(text=whole)] if whole.startswith(sequences[0].text) else sequences
        return sequences

    def render(
        self, conversation: Conversation, learn: list[int], remarks: set[str], is_too_long: Callable[[str], bool]
    ) -> list[Rendered]:
        """The sequences that teach the turns at the indices `learn`. Rendering ends at a prompt that `is_too_long`."""
        try:
            if len(learn) > 1 and (whole := self._in_one_text(conversation, learn, remarks)):
                return [whole]
        except TemplateLimit:
            pass  # The template may refuse the chat with marks in it, and still render each turn.
        return self._turn_by_turn(conversation, learn, remarks, is_too_long) if learn else []
