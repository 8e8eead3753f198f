"""Serve the requests of a long chat without rendering its whole history for each.

A template that rewrites the history, as Qwen3's drops earlier reasoning, does so only near its end. What lies further
back is settled, and is taken from one rendering of the whole chat. Only the rest is rendered for each request.
"""

from typing import NamedTuple

from zerotune.data.chat.requests import ChatRequest
from zerotune.data.chat.template import MARK, ChatTemplate, Conversation, Rendered


class Unsettled(Exception):
    """The template treats this chat's history in a way that only rendering all of it shows."""


class Window(NamedTuple):
    """A shorter conversation that ends as the whole one does."""

    conversation: Conversation
    skipped_turns: int
    settled: str
    """The whole chat's text up to the first question that the window has in full."""
    replaced: int
    """The length of the window's own text up to there."""

    def widened(self, rendered: Rendered) -> Rendered:
        """One of the window's sequences, with the whole history."""
        shift = len(self.settled) - self.replaced
        spans = [(start + shift, end + shift) for start, end in rendered.spans]
        return Rendered(self.settled + rendered.text[self.replaced :], spans)


def text_and_starts(
    template: ChatTemplate, conversation: Conversation, indices: list[int]
) -> tuple[str, dict[int, int]]:
    """The conversation's text, and where the messages at these indices start in it."""
    turns = list(conversation.turns)
    for index in indices:
        content = turns[index]["content"]
        # After the mark, a template would no longer trim the message's leading whitespace.
        spaces = len(content) - len(content.lstrip())
        turns[index] = turns[index] | {"content": content[:spaces] + MARK + content[spaces:]}
    pieces = template.render(conversation.with_turns(turns)).split(MARK)
    text = template.render(conversation)
    if len(pieces) != len(indices) + 1 or "".join(pieces) != text:
        raise Unsettled
    starts = {}
    position = 0
    for index, piece in zip(indices, pieces, strict=False):
        position += len(piece)
        starts[index] = position
    return text, starts


class History:
    """The history of one conversation, whose requests are asked for in order."""

    def __init__(self, template: ChatTemplate, conversation: Conversation) -> None:
        self.template = template
        self.conversation = conversation
        self.questions = [index for index, turn in enumerate(conversation.turns) if turn["role"] == "user"]
        first, second = self.questions[:2]
        # Templates treat the first exchange in ways of their own, so every window starts with a short form of it.
        self.head = conversation.turns[: first + 1]
        last_of_first = conversation.turns[second - 1]
        if last_of_first["role"] == "assistant":
            self.head.append(last_of_first)
        self.since = second
        """All before this question is settled."""
        self._by_switch: dict[tuple[bool, ...], tuple[str, dict[int, int]]] = {}

    def _whole(self, request: ChatRequest) -> tuple[str, dict[int, int]]:
        key = tuple(request.switch.values())
        if key not in self._by_switch:
            self._by_switch[key] = text_and_starts(self.template, request.applied_to(self.conversation), self.questions)
        return self._by_switch[key]

    def window(self, request: ChatRequest) -> Window:
        """The window that ends with this request's last learned turn."""
        conversation = request.applied_to(self.conversation)
        since = self.since
        if request.question <= since:
            return Window(conversation.with_turns(conversation.turns[: request.learn[-1] + 1]), 0, "", 0)
        whole, starts = self._whole(request)
        skipped = since - len(self.head)
        turns = self.head + conversation.turns[since : request.learn[-1] + 1]
        first = since - skipped
        last = request.question - skipped
        text, own_starts = text_and_starts(self.template, conversation.with_turns(turns[: last + 1]), [first, last])
        if text[own_starts[first] : own_starts[last]] == whole[starts[since] : starts[request.question]]:
            self.since = request.question
        return Window(conversation.with_turns(turns), skipped, whole[: starts[since]], own_starts[first])
