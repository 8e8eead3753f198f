"""Serve the turns of one long request without rendering all of its tool calls and results for each.

This is `history.py`'s method within a request. Each turn is rendered after only the two latest steps, where a step is
an assistant turn with its results. What comes before them is taken from one rendering of the last turn's prompt.
"""

import contextlib
from collections.abc import Iterator

from zerotune.data.chat.history import Unsettled, text_and_starts
from zerotune.data.chat.served import Served, ServedTurns
from zerotune.data.chat.template import Conversation, TemplateLimit

_FEWEST_FOR_WINDOWS = 16
"""Fewer turns than this are quicker to render without windows."""


class _ToolLoop:
    """The turns of one request, up to the one at the index `last`."""

    def __init__(self, served: ServedTurns, conversation: Conversation, last: int) -> None:
        self.served = served
        self.conversation = conversation
        turns = conversation.turns[:last]
        questions = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
        if not questions:
            raise Unsettled
        self.head = [*turns[: questions[0]], turns[questions[-1]]]
        self.answers = [index for index in range(questions[-1], last) if turns[index]["role"] == "assistant"]
        self.answers.append(last)
        self.steps_before = {index: count for count, index in enumerate(self.answers)}
        # A step is located by its last result.
        results = [index - 1 for index in self.answers[1:]]
        if not results or any(turns[index]["role"] != "tool" for index in results):
            raise Unsettled
        self.whole, self.starts = text_and_starts(served.template, conversation.with_turns(turns), results)

    def check_opening(self) -> None:
        """Raise `Unsettled` unless all up to the first result is written as it is after the last."""
        result = self.answers[1] - 1
        opening = self.conversation.with_turns(self.conversation.turns[: result + 1])
        text, starts = text_and_starts(self.served.template, opening, [result])
        if text[: starts[result]] != self.whole[: self.starts[result]]:
            raise Unsettled

    def serve(self, index: int) -> Served:
        """The turn at this index. It raises `Unsettled` if the step before it is rewritten later."""
        steps = self.steps_before[index]
        if steps < 2:
            return self.served.render(self.conversation, index)
        since, previous = self.answers[steps - 2 : steps]
        turns = self.head + self.conversation.turns[since : index + 1]
        skipped = since - len(self.head)
        results = [previous - 1 - skipped, index - 1 - skipped]
        text, own_starts = text_and_starts(self.served.template, self.conversation.with_turns(turns[:-1]), results)
        replaced, own_end = own_starts.values()
        settled = self.starts[previous - 1]
        served = self.served.render(self.conversation.with_turns(turns), len(turns) - 1)
        is_settled = text[replaced:own_end] == self.whole[settled : self.starts[index - 1]]
        if not is_settled or not served.text.startswith(text[:own_end]):
            raise Unsettled
        shift = settled - replaced
        widened = self.whole[:settled] + served.text[replaced:]
        return Served(widened, served.start + shift, served.end + shift, served.remarks)


def _checked_loop(served: ServedTurns, conversation: Conversation, learn: list[int]) -> _ToolLoop | None:
    """None unless windows give what rendering everything does, at the request's start, in its middle and at its end."""
    with contextlib.suppress(Unsettled, TemplateLimit):  # The template may refuse a window, and not the chat.
        loop = _ToolLoop(served, conversation, learn[-1])
        loop.check_opening()
        compared = (learn[0], learn[len(learn) // 2], learn[-1])
        if all(loop.serve(index) == served.render(conversation, index) for index in compared):
            return loop
    return None


def each_served(served: ServedTurns, conversation: Conversation, learn: list[int]) -> Iterator[tuple[int, Served]]:
    """The turns at the indices `learn`, which belong to one request, each with its index."""
    loop = None
    if len(learn) >= _FEWEST_FOR_WINDOWS:
        # The answer that ends a request may be unlike the calls before it, so it is rendered after all of them.
        loop = _checked_loop(served, conversation, learn[:-1])
    for index in learn:
        turn = None
        if loop and index != learn[-1]:
            with contextlib.suppress(Unsettled, TemplateLimit):
                turn = loop.serve(index)
        if not turn:
            loop = None
            turn = served.render(conversation, index)
        yield index, turn
