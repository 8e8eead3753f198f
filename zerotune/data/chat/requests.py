"""A request is a user's message and all the turns that answer it. A server keeps one thinking switch for them all."""

import bisect
import functools
import itertools
from collections.abc import Mapping
from typing import NamedTuple

from zerotune.data.chat.messages import split_reasoning
from zerotune.data.chat.served import Served, ServedTurns
from zerotune.data.chat.template import MARK, USER, Conversation, TemplateLimit, calling, result


class ChatRequest(NamedTuple):
    """One request of a conversation."""

    question: int
    """The index of the user's message. It is -1 for the turns before the first."""
    learn: list[int]
    """The indices of its turns that are learned."""
    switch: Mapping[str, bool]
    """The thinking switch, if the request needs another value than the default."""

    @property
    def remarks(self) -> set[str]:
        return {"thinking_on" if is_on else "thinking_off" for is_on in self.switch.values()}

    def applied_to(self, conversation: Conversation) -> Conversation:
        """The conversation with this request's switch."""
        return conversation._replace(kwargs={**conversation.kwargs, **self.switch})


class Requests:
    """Divides conversations into requests. Unless the user has set the switch, it agrees with a request's turns."""

    def __init__(self, served: ServedTurns) -> None:
        self.served = served
        self.template = served.template
        self._needs_switch = functools.cache(self._probe)

    def _serve(self, conversation: Conversation, switch: Mapping[str, bool]) -> Served:
        return self.served.render(conversation._replace(kwargs=switch), len(conversation.turns) - 1)

    def _probe(self, switch: str, has_reasoning: bool, has_calls: bool, follows_a_result: bool) -> bool:
        """Whether a turn of this kind is served better with the switch at the value that is not its default."""
        arguments: object = "{}" if self.template.needs_arguments_as_text else {}
        history = [USER, calling(arguments), result("a")] if follows_a_result else [USER]
        turn = calling(arguments) if has_calls else {"role": "assistant", "content": "a"}
        if has_reasoning:
            turn[self.template.reasoning_key] = MARK
        conversation = Conversation([*history, turn])
        try:
            if has_reasoning:
                return MARK in self._serve(conversation, {switch: True}).target
            # A remark means that the prompt opened a reasoning block, which this turn would leave empty.
            return (
                bool(self._serve(conversation, {}).remarks) and not self._serve(conversation, {switch: False}).remarks
            )
        except TemplateLimit:
            return False

    def _switch(self, conversation: Conversation, indices: range) -> dict[str, bool]:
        template = self.template
        switch = template.thinking_switch
        if not switch or switch in conversation.kwargs or switch in template.kwargs:
            return {}
        turns = conversation.turns
        answers = [index for index in indices if turns[index]["role"] == "assistant"]
        reasoned = [index for index in answers if split_reasoning(turns[index])[0]]
        thinks = bool(reasoned)
        if thinks == template.thinks_by_default:
            return {}
        for index in reasoned or answers:
            has_calls = bool(turns[index].get("tool_calls"))
            if self._needs_switch(switch, thinks, has_calls, turns[index - 1]["role"] == "tool"):
                return {switch: thinks}
        return {}

    def of(self, conversation: Conversation, learn: list[int]) -> list[ChatRequest]:
        """The requests that have any of the turns at the indices `learn`, in order."""
        turns = conversation.turns
        questions = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
        requests = []
        for question, end in itertools.pairwise([-1, *questions, len(turns)]):
            learned = learn[bisect.bisect(learn, question) : bisect.bisect(learn, end)]
            if learned:
                requests.append(ChatRequest(question, learned, self._switch(conversation, range(question + 1, end))))
        return requests
