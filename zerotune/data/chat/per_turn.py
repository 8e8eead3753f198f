"""Render each assistant turn as it is served, and merge the turns whose texts continue one another.

Rendering every turn on its own takes time that is quadratic in the length of the chat. So the turns are first looked
for in one text of the whole chat, and then in one text for each request, which in a long chat has only a window of the
history.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator

from zerotune.data.chat.edits import RenderedSequences
from zerotune.data.chat.history import History, Unsettled, Window
from zerotune.data.chat.messages import losses
from zerotune.data.chat.one_text import OneText
from zerotune.data.chat.requests import ChatRequest, Requests
from zerotune.data.chat.served import ServedTurns
from zerotune.data.chat.template import Conversation, Rendered, TemplateLimit
from zerotune.data.chat.tool_loop import each_served

IsTooLong = Callable[[str], bool]
"""Whether a prompt is over the limit on the length."""
_FEWEST_FOR_WINDOWS = 10
"""A chat with fewer requests than this is quicker to render without windows."""


def _through_last_turn(sequence: Rendered) -> Rendered:
    _, end = sequence.spans[-1]
    return sequence._replace(text=sequence.text[:end])


def _first_prompt(sequence: Rendered) -> str:
    start, _ = sequence.spans[0]
    return sequence.text[:start]


def append_merged(sequences: list[Rendered], new: Rendered) -> None:
    """Append a sequence. If its prompt begins with the one before, it teaches the turns of both."""
    if sequences:
        earlier = _through_last_turn(sequences.pop())
        if _first_prompt(new).startswith(earlier.text):
            new = Rendered(new.text, earlier.spans + new.spans)
        else:
            sequences.append(earlier)
    sequences.append(new)


class PerTurnChats:
    """Renders conversations for `--chat_sequences per_turn`."""

    def __init__(self, served: ServedTurns) -> None:
        self.served = served
        self.template = served.template
        self.one_text = OneText(served)
        self.requests = Requests(served)

    def _of_request(self, conversation: Conversation, learn: list[int], remarks: set[str]) -> Iterator[Rendered]:
        remaining = learn
        # The answer that ends a request may rewrite the calls before it, as gpt-oss's drops their reasoning.
        for count in (len(learn), len(learn) - 1):
            if count < 2:
                break
            start = conversation.with_turns(conversation.turns[: learn[count - 1] + 1])
            together = self.one_text.render(start, learn[:count], remarks)
            if together:
                yield together
                remaining = learn[count:]
                break
        for index, served in each_served(self.served, conversation, remaining):
            remarks |= served.remarks | losses(conversation.turns[index], served.target)
            yield Rendered(served.text, [(served.start, served.end)])

    def _check_window(self, conversation: Conversation, request: ChatRequest, sequence: Rendered) -> None:
        """Raise `Unsettled` unless the sequence has the prompt that the request's first turn is served after."""
        served = self.served.render(request.applied_to(conversation), request.learn[0])
        if served.text[: served.start] != _first_prompt(sequence):
            raise Unsettled

    def _by_request(
        self,
        conversation: Conversation,
        requests: list[ChatRequest],
        history: History | None,
        is_too_long: IsTooLong,
    ) -> tuple[Iterable[Rendered], set[str]]:
        closed = RenderedSequences()
        sequences: list[Rendered] = []  # It holds only the latest, into which later turns may still be merged.
        remarks: set[str] = set()
        latest = None
        for request in requests:
            if history:
                window = history.window(request)
            else:
                turns = conversation.turns[: request.learn[-1] + 1]
                window = Window(request.applied_to(conversation).with_turns(turns), 0, "", 0)
            learn = [index - window.skipped_turns for index in request.learn]
            kept = 0
            for sequence in map(window.widened, self._of_request(window.conversation, learn, remarks)):
                if sequences and is_too_long(_first_prompt(sequence)):
                    remarks.add("turns_dropped")
                    break
                if not kept:
                    latest = (request, sequence)
                append_merged(sequences, sequence)
                if len(sequences) > 1:
                    closed.append(sequences.pop(0))
                kept += 1
            # After a question, a template has dropped all that it will of the history, so later prompts are longer.
            if not kept:
                break
            remarks |= request.remarks
        if history and latest:
            self._check_window(conversation, *latest)
        if closed:
            return itertools.chain(closed, map(_through_last_turn, sequences)), remarks
        learned = [index for request in requests for index in request.learn]
        return self.finished(sequences, requests[-1].applied_to(conversation), learned), remarks

    def finished(self, sequences: list[Rendered], conversation: Conversation, learn: list[int]) -> list[Rendered]:
        """An ordinary chat gets all of the template's tokens, even after its last answer. Others end with a turn."""
        *earlier, last = sequences
        trimmed = _through_last_turn(last)
        if earlier or len(last.spans) < len(learn):
            return [*earlier, trimmed]
        whole = last.text
        if learn[-1] != len(conversation.turns) - 1:
            whole = self.template.render(conversation)
        if whole.startswith(trimmed.text):
            return [last._replace(text=whole)]
        return [trimmed]

    def render(
        self, conversation: Conversation, learn: list[int], remarks: set[str], is_too_long: IsTooLong
    ) -> Iterable[Rendered]:
        """The sequences that teach the turns at the indices `learn`. Rendering ends at a prompt that `is_too_long`."""
        if not learn:
            return []
        requests = self.requests.of(conversation, learn)
        last = requests[-1]
        if len(learn) > 1 and all(request.switch == last.switch for request in requests):
            whole = self.one_text.render(last.applied_to(conversation), learn, remarks)
            if whole:
                remarks |= last.remarks
                return [whole]
        rendered = None
        if len(requests) >= _FEWEST_FOR_WINDOWS:
            with contextlib.suppress(Unsettled, TemplateLimit):  # The template may refuse a window, and not the chat.
                rendered = self._by_request(conversation, requests, History(self.template, conversation), is_too_long)
        sequences, new_remarks = rendered or self._by_request(conversation, requests, None, is_too_long)
        remarks |= new_remarks
        return sequences
