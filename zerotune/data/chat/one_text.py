"""Find a chat's turns in one rendering of it, which takes linear time. Most templates only append to the history.

What the template writes around each kind of turn, its frame, is taken from a skeleton of the chat that has the same
structure and none of its text. So what is cached never depends on any row's words. A turn that does not fit its frame
is compared with the way in which it is served.
"""

import contextlib
import functools
import itertools
import json
from collections.abc import Hashable
from typing import NamedTuple

from zerotune.data.chat.direct import is_plain
from zerotune.data.chat.messages import losses, split_reasoning
from zerotune.data.chat.served import ServedTurns
from zerotune.data.chat.template import MARK, Conversation, Rendered, TemplateLimit, calling, result
from zerotune.preprocess.fields import Message

_MOST_SKELETONS = 4096
_MOST_LONG_SKELETONS = 8
_MOST_CACHED_TURNS = 100
_SCHEMA = {"name": "f", "description": "f", "parameters": {"type": "object", "properties": {}, "required": []}}


class Frame(NamedTuple):
    """What the template writes around the turns of one kind."""

    header: str
    """From the end of the previous message's text to the end of the generation prompt."""
    closing: str | None
    """What follows the turn's text, if the turn has no stop token to show where it ends."""
    losses: set[str]
    remarks: frozenset[str]
    omits_text: bool
    """Whether the template leaves out any text beside the turn's tool calls, as Llama 3.1's does."""


Frames = dict[Hashable, Frame | None]
"""By the kind of turn. It has None for a kind that the template rewrites."""


class _Shape(NamedTuple):
    """All that templates are known to look at in a message."""

    role: str
    keys: tuple[str, ...]
    calls: int
    """None, one or several."""
    has_text: bool
    has_think_tags: bool
    starts_with_space: bool
    ends_with_space: bool

    @classmethod
    def of(cls, turn: Message) -> "_Shape":
        content = turn["content"]
        calls = min(2, len(turn.get("tool_calls", ())))
        has_tags = "</think>" in content
        return cls(
            turn["role"], tuple(turn), calls, bool(content), has_tags, content[:1].isspace(), content[-1:].isspace()
        )

    def filled(self, arguments: object) -> Message:
        """A message of this shape."""
        content = "zerotuneText" * self.has_text
        if self.has_think_tags:
            content = f"<think>zerotuneThought</think>{content}"
        known = result("") | calling(*[arguments] * self.calls, name="zerotuneTool")
        known |= {"role": self.role, "content": " " * self.starts_with_space + content + " " * self.ends_with_space}
        return {key: known.get(key, "zerotuneValue") for key in self.keys}


class Skeleton(NamedTuple):
    """A conversation without its texts."""

    shapes: tuple[_Shape, ...]
    has_tools: bool
    variables: str
    """As JSON."""
    first: int
    last: int
    """The turns from the first to the last of these indices are to be found."""

    @classmethod
    def of(cls, conversation: Conversation, learn: list[int]) -> "Skeleton":
        """The skeleton in which to find the turns at the indices `learn`."""
        variables = json.dumps(conversation.kwargs, default=str) if conversation.kwargs else "{}"
        shapes = tuple(map(_Shape.of, conversation.turns))
        return cls(shapes, bool(conversation.tools), variables, learn[0], learn[-1])

    def kinds(self) -> dict[int, Hashable]:
        """For each assistant turn that is to be found, its shape and its place."""
        roles: list[str | None] = [shape.role for shape in self.shapes]
        first_answer = roles.index("assistant")
        last_question = max((index for index, role in enumerate(roles) if role == "user"), default=-1)
        roles.append(None)  # It is the neighbour of the last turn and, at index -1, of the first.
        row = (roles[0], self.has_tools, self.variables)
        kinds: dict[int, Hashable] = {}
        for index in range(self.first, self.last + 1):
            if roles[index] == "assistant":
                place = (index == first_answer, roles[index - 1], roles[index + 1], index > last_question)
                kinds[index] = (row, place, self.shapes[index])
        return kinds


class OneText:
    """Renders a conversation as one sequence, if its turns are served as the whole chat shows them."""

    def __init__(self, served: ServedTurns) -> None:
        self.served = served
        self.template = served.template
        self.stops = served.stops
        self._between_texts = functools.lru_cache(_MOST_CACHED_TURNS)(self._markup)
        self._of_skeleton = functools.lru_cache(_MOST_SKELETONS)(self._serve_skeleton)
        self._of_long_skeleton = functools.lru_cache(_MOST_LONG_SKELETONS)(self._serve_skeleton)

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

    def _by_frame(self, frame: Frame, turn: Message, text: str, since: int) -> tuple[int, int] | None:
        """The span of a turn whose header begins at `since`, if the turn looks like the others of its kind."""
        if not text.startswith(frame.header, since):
            return None
        if "answer_stripped" in frame.losses and not frame.omits_text:  # What is left may depend on the words.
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

    def _omits_text(self, conversation: Conversation, index: int, target: str) -> bool:
        """Whether the turn has tool calls, and would be served with this target whatever its text."""
        turn = conversation.turns[index]
        if not turn.get("tool_calls"):
            return False
        with_other_text = conversation.with_turns([*conversation.turns[:index], turn | {"content": MARK}])
        try:
            return self.served.render(with_other_text, index).target == target
        except TemplateLimit:
            return False

    def _by_serving(self, conversation: Conversation, index: int, text: str, since: int) -> tuple[Frame, int] | None:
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
        lost = losses(turn, served.target)
        omits_text = (
            closing is None and "answer_stripped" in lost and self._omits_text(conversation, index, served.target)
        )
        return Frame(header, closing, lost, served.remarks, omits_text), served.end

    def remember(self, frames: Frames, kind: Hashable, frame: Frame | None) -> None:
        """Keep what serving a turn has shown, for the later turns of its kind."""
        frames[kind] = frame

    def _find_turn(
        self, conversation: Conversation, index: int, frames: Frames, kind: Hashable, text: str, since: int
    ) -> tuple[Frame, tuple[int, int]] | None:
        """The turn's frame and span. The frame of its kind is tried first, because that takes no rendering."""
        frame = frames.get(kind)
        if frame:
            span = self._by_frame(frame, conversation.turns[index], text, since)
            if span:
                return frame, span
        checked = self._by_serving(conversation, index, text, since)
        self.remember(frames, kind, checked[0] if checked else None)
        if not checked:
            return None
        frame, end = checked
        return frame, (since + len(frame.header), end)

    def _find_turns(
        self, conversation: Conversation, kinds: dict[int, Hashable], frames: Frames
    ) -> tuple[str, dict[int, tuple[Frame, tuple[int, int]]]] | None:
        """The text, and each turn's frame and span in it. None if the template rewrites its history."""
        turns = conversation.turns
        for kind in kinds.values():
            if frames.get(kind, True) is None:  # The default is for a kind that has not been met yet.
                return None
        text = self.template.render(conversation)
        before_answers = [index - 1 for index in kinds if index and turns[index - 1]["role"] != "assistant"]
        message_ends = self._ends_of_messages(conversation, text, before_answers)
        if message_ends is None:
            return None

        found_turns = {}
        previous_end = 0
        for index, kind in kinds.items():
            # A turn that follows another assistant turn begins where that one ended.
            since = message_ends.get(index - 1, previous_end)
            if index == len(turns) - 1:  # The text after its header may lack the stop token that would come next.
                header_end = since
                known_frame = frames.get(kind)
                if known_frame:
                    header_end += len(known_frame.header)
                text, _ = self.stops.end_turn(text, header_end, turns[index])
            found = self._find_turn(conversation, index, frames, kind, text, since)
            if not found:
                return None
            found_turns[index] = found
            _, (_, previous_end) = found
        return text, found_turns

    def _serve_skeleton(self, skeleton: Skeleton) -> tuple[dict[int, Hashable], Frames]:
        arguments: object = {"a": "b"}
        if self.template.needs_arguments_as_text:
            arguments = json.dumps(arguments)
        turns = [shape.filled(arguments) for shape in skeleton.shapes]
        tools = [{"type": "function", "function": _SCHEMA}] * skeleton.has_tools
        kinds = skeleton.kinds()
        frames: Frames = {}
        with contextlib.suppress(TemplateLimit):  # The row's own turns are then served.
            self._find_turns(Conversation(turns, tools, json.loads(skeleton.variables)), kinds, frames)
        return kinds, frames

    def kinds_and_frames(self, conversation: Conversation, learn: list[int]) -> tuple[dict[int, Hashable], Frames]:
        """The kind of each turn to find, and the frames to start from, which the caller may change."""
        # A long chat's skeleton is large, and other rows rarely have the same.
        serve = self._of_skeleton if len(conversation.turns) <= _MOST_CACHED_TURNS else self._of_long_skeleton
        kinds, frames = serve(Skeleton.of(conversation, learn))
        return kinds, dict(frames)

    def render(self, conversation: Conversation, learn: list[int], remarks: set[str]) -> Rendered | None:
        """The whole chat, with the spans of the turns at the indices `learn`. None if they are served otherwise."""
        try:
            found = self._find_turns(conversation, *self.kinds_and_frames(conversation, learn))
        except TemplateLimit:
            return None  # The template may refuse the chat with marks in it, and still render each turn.
        if not found:
            return None
        text, found_turns = found
        spans = []
        for index in learn:
            frame, span = found_turns[index]
            spans.append(span)
            remarks |= frame.losses | frame.remarks
        return Rendered(text, spans)
