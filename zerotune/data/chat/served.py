"""One assistant turn as it is served: the prompt that the model is given, and the text that it should generate."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from zerotune.data.chat.messages import in_think_tags, split_reasoning
from zerotune.data.chat.stops import Stops
from zerotune.data.chat.template import MARK, USER, ChatTemplate, Conversation, TemplateLimit, calling
from zerotune.data.chat.whole import WholeChats
from zerotune.preprocess.fields import Message

_REASONING = "zerotuneReason3f9a"
"""Like `MARK`, for a turn's reasoning."""
_HALF_A_TAG = re.compile(r"[<\[][^<>\[\]]*$")
_OPENING_TAG = re.compile(r"([<\[])(\w+[>\]])(\s*)$")
"""A tag that ends a text. The groups of <think> are "<", "think>" and any whitespace after it."""


class Served(NamedTuple):
    """`text[:start]` is the serving prompt, and `text[start:end]` is the target. The template may write more."""

    text: str
    start: int
    end: int
    remarks: frozenset[str] = frozenset()

    @property
    def target(self) -> str:
        return self.text[self.start : self.end]


@dataclass(frozen=True)
class ServedTurns:
    """Renders a turn twice: without it, for the prompt, and with it as the last turn, for the target."""

    template: ChatTemplate
    stops: Stops
    whole: WholeChats

    def _call(self) -> Message:
        return calling("{}" if self.template.needs_arguments_as_text else {})

    def around_reasoning(self, header: str, opener: str, render: Callable[[Message], str]) -> tuple[str, str]:
        """What a turn with a tool call has between the header and the `opener` of its reasoning, and what closes that.

        Both are empty if that is not how the template opens reasoning.
        """
        call = self._call()
        try:
            with_reasoning = render(call | {self.template.reasoning_key: _REASONING})
            without = render(call)
        except TemplateLimit:
            return "", ""
        lead, found, rest = with_reasoning.removeprefix(header).partition(opener + _REASONING)
        if not found or not opener.strip():
            return "", ""
        return lead, rest.removesuffix(without.removeprefix(header + lead))

    def _after_prompt(self, conversation: Conversation, index: int) -> tuple[str, frozenset[str]]:
        """The text that should follow the prompt, where the rendered turn does not begin with the prompt.

        Only what follows the previous message is compared, because the two renderings may differ in their history.
        """
        turns = conversation.turns
        turn = turns[index]
        history = turns[:index]
        if not history or history[-1]["role"] == "assistant":
            history = [USER]
        *earlier, previous = history

        def after_previous(*last: Message) -> str:
            marked = conversation.with_turns([*earlier, previous | {"content": MARK}, *last])
            return self.template.render(marked, generation=not last).rpartition(MARK)[2]

        prompt = after_previous()
        written = after_previous(turn)
        if written.startswith(prompt):
            return written[len(prompt) :], frozenset()

        # If the prompt opens a reasoning block, the template may know how to continue it once there is reasoning.
        reasoning, bare = split_reasoning(turn)
        in_block = frozenset({"reasoning_block"})
        written = after_previous(bare | {self.template.reasoning_key: _REASONING})
        if written.startswith(prompt) and written[len(prompt) :].lstrip().startswith(_REASONING):
            return written[len(prompt) :].replace(_REASONING, reasoning, 1), in_block

        # Otherwise the turn is taken from where it parts from the prompt. Two different tags also share their "<".
        written = after_previous(bare)
        header = _HALF_A_TAG.sub("", os.path.commonprefix([prompt, written]))
        written = written[len(header) :]
        tag = _OPENING_TAG.search(prompt, len(header))
        if not tag:
            lead, closing = self.around_reasoning(header, prompt[len(header) :], after_previous)
            if closing:
                return reasoning + closing + written.removeprefix(lead), in_block
            return written, frozenset()  # The prompt leaves no room for reasoning.
        bracket, name, space = tag.groups()
        closing_tag = f"{bracket}/{name}"
        if not written.lstrip().startswith(closing_tag):
            written = space + closing_tag + 2 * space + written
        return reasoning + written, in_block

    def missing_reasoning(self, conversation: Conversation, index: int, prompt: str, written: str) -> str:
        """The turn's reasoning in the template's own markup, if the template has left it out of what is `written`."""
        template = self.template
        reasoning, _ = split_reasoning(conversation.turns[index])
        variables = template.kwargs | dict(conversation.kwargs)
        thinks = variables.get(template.thinking_switch or "", template.thinks_by_default)
        if not reasoning or reasoning in written or not thinks:
            return ""
        if template.only_strips_reasoning:
            has_a_block = prompt.rstrip().endswith("think>") or "think>" in written
            return "" if has_a_block else in_think_tags(reasoning)
        # Some of Gemma 4's templates write reasoning only before a tool call.
        history = conversation.turns[:index]
        call = self._call()
        try:
            without = template.render(conversation.with_turns([*history, call]))
            with_reasoning = template.render(
                conversation.with_turns([*history, call | {template.reasoning_key: _REASONING}])
            )
        except TemplateLimit:
            return ""
        only_the_call = without.removeprefix(prompt)
        if not (with_reasoning.startswith(prompt) and with_reasoning.endswith(only_the_call)):
            return ""
        block = with_reasoning.removeprefix(prompt).removesuffix(only_the_call)
        return block.replace(_REASONING, reasoning) if _REASONING in block else ""

    def render(self, conversation: Conversation, index: int) -> Served:
        """The turn at this index."""
        turns = conversation.turns
        remarks: frozenset[str] = frozenset()
        try:
            prompt = self.template.render(conversation.with_turns(turns[:index]), generation=True)
            text = self.template.render(conversation.with_turns(turns[: index + 1]))
        except TemplateLimit:
            if any(turn["role"] == "user" for turn in turns[:index]):
                raise
            # No request is answered by a greeting that opens the chat, so it is learned as the history shows it.
            text = self.template.render(conversation)
            start, end = self.whole.find_one(conversation, index, text) or (0, 0)
            prompt = text[:start]
            text = text[:end]
        if not text.startswith(prompt):
            written, remarks = self._after_prompt(conversation, index)
            text = prompt + written
        block = self.missing_reasoning(conversation, index, prompt, text[len(prompt) :])
        if block:
            text = prompt + block + text[len(prompt) :]
            remarks |= {"reasoning_restored"}
        text, end = self.stops.end_turn(text, len(prompt), turns[index])
        return Served(text, len(prompt), end, remarks)
