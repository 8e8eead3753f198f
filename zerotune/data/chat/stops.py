"""The tokens that stop generation: the model's own, and those with which its chat template ends a turn."""

import functools
import itertools
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from zerotune.data.chat.template import ANSWER, MARK, USER, ChatTemplate, any_of, calling, result
from zerotune.preprocess.fields import Message

_NEXT = "zerotuneNext5b2d"
"""Like `MARK`, for the text of the message that follows."""


class _Endings:
    """Reads a template's end-of-turn tokens off a few small conversations."""

    def __init__(self, template: ChatTemplate, known: Sequence[str]) -> None:
        self.template = template
        self.known = list(known)
        self.added = re.compile(any_of(template.added_tokens))

    def _after(self, turn: Message, following: Message) -> tuple[str, str]:
        """What follows the turn's text when it is the last, and when the other message comes after it."""
        as_last = self.template.probe([USER, turn])
        followed = self.template.probe([USER, turn, following])
        before_next_text = followed.partition(_NEXT)[0]
        return as_last.rpartition(MARK)[2], before_next_text.rpartition(MARK)[2]

    def _opener(self, last: str, earlier: str) -> str:
        """The token that opens the next message, with any whitespace before it."""
        rest = earlier.removeprefix(last)
        leading_whitespace = len(rest) - len(rest.lstrip())
        token = self.added.match(rest, leading_whitespace)
        if not token:
            return ""
        return rest[: token.end()]

    def _closing_token(self, last: str, earlier: str) -> str:
        """Of the tokens that close a turn, the one that ends it. Those before it close only a part, such as a text."""
        tokens = list(self.added.finditer(last))
        if not tokens:
            return ""
        shared = len(os.path.commonprefix([last, earlier]))
        # Some templates add an EOS to the last turn only. Others, like gpt-oss's, end it with a token of its own.
        tokens = [token for token in tokens if token.end() <= shared] or tokens
        for token in tokens:
            if token.group() in self.known:
                return token.group()
        for token, following in itertools.pairwise(tokens):
            is_adjacent = not last[token.end() : following.start()].strip()
            # A token with plain text after it, such as a role's name, belongs to the next message.
            opens_a_header = self.added.split(last[following.end() :])[0].strip()
            if not is_adjacent or opens_a_header:
                return token.group()
        return tokens[-1].group()

    def of_answer(self) -> tuple[str, str]:
        """The token that ends an answer, and the text that must be appended to a last turn to get it."""
        last, earlier = self._after(ANSWER, USER | {"content": _NEXT})
        token = self._closing_token(last, earlier)
        if token:
            return token, ""
        opener = self._opener(last, earlier)
        return opener.strip(), opener

    def of_call(self, of_answer: str) -> tuple[str, str]:
        """The same for a turn with tool calls."""
        arguments: object = {"a": MARK}
        if self.template.needs_arguments_as_text:
            arguments = json.dumps(arguments)
        if not self.template.prints([USER, calling(arguments)]):
            return "", ""
        last, earlier = self._after(calling(arguments), result(_NEXT))
        tokens = self.added.findall(last)
        for token in tokens:
            if token in self.known or token == of_answer:
                return token, ""
        # A token that also stands between two calls, such as </tool_call>, cannot stop generation.
        two_calls = self.template.probe([USER, calling(arguments, arguments)])
        between = two_calls.partition(MARK)[2].rpartition(MARK)[0]
        if tokens and last.rstrip().endswith(tokens[-1]) and tokens[-1] not in between:
            return tokens[-1], ""
        opener = self._opener(last, earlier)
        return opener.strip(), opener


@dataclass(frozen=True)
class Stops:
    """The stop tokens of a run's conversations."""

    tokens: tuple[str, ...]
    """The first is the one that ends an answer."""
    after_answer: str = ""
    after_call: str = ""
    """Where a turn has no stop token of its own, as with GLM, the start of the next message, which has one."""

    @classmethod
    def of(cls, template: ChatTemplate, of_model: Sequence[str], given: Sequence[str]) -> Self:
        """EOS, and the user's stop tokens if any are `given`, or else the model's and the template's."""
        known = [*(given or of_model), template.tokenizer.eos_token]
        endings = _Endings(template, known)
        of_answer, after_answer = endings.of_answer()
        of_call, after_call = endings.of_call(of_answer)
        found = []
        for token in (of_answer, of_call):
            if token and (not given or token in known):
                found.append(token)
        tokens = tuple(dict.fromkeys([*given, *found, template.tokenizer.eos_token, *known]))
        # The next message's opening token is appended to a turn only if generation will stop at it.
        if after_answer.strip() not in tokens:
            after_answer = ""
        if after_call.strip() not in tokens:
            after_call = ""
        return cls(tokens, after_answer, after_call)

    @functools.cached_property
    def pattern(self) -> re.Pattern[str]:
        return re.compile(any_of(self.tokens))

    def end_turn(self, text: str, start: int, turn: Message) -> tuple[str, int]:
        """The text with a stop token appended if its last turn has none after `start`, and where that turn ends."""
        if stop := self.pattern.search(text, start):
            return text, stop.end()
        text += self.after_call if turn.get("tool_calls") else self.after_answer
        return text, max(start, len(text.rstrip()))
