"""A response template for transformers' parser, written from what the chat template prints."""

import contextlib
import functools
from collections.abc import Sequence

import regex

from zerotune.data.chat.call_format import find_call_format
from zerotune.data.chat.delimiters import either, pattern, stripped_pattern
from zerotune.data.chat.encoder import ChatEncoder
from zerotune.data.chat.sampled import Reply, Sampled, exact_text
from zerotune.data.chat.turn_format import find_turn_format
from zerotune.preprocess.fields import Row

_PROMPT_TAIL = 48
"""The number of a prompt's last tokens that is sure to hold a reasoning block's opener."""
_SPACE = r"\s{0,8}"
"""Limited, because a long run of whitespace would otherwise take quadratic time."""
_VERBATIM = {"content_args": {"strip": False}, "repeats": True}
_NO_BODY = {"close_pattern": "", "repeats": True}


class DerivedTemplate:
    """Parses completions in the format of one chat template."""

    def __init__(self, chat: ChatEncoder) -> None:
        self.text = chat.text
        self.turn = find_turn_format(chat)
        self.calls = find_call_format(chat, self.turn)
        self._calls_are_text = not chat.adaptation.knows_calls

    def _text_fields(self) -> Row:
        turn = self.turn
        separator = stripped_pattern(turn.separator)
        # An opener counts only at the start of a message. Elsewhere, the model is writing about it.
        header = ""
        if turn.header:
            header = rf"\A{pattern(turn.header)}"
        start = either([r"\A", header, separator])
        fields: Row = {"content": _VERBATIM}
        if turn.reasoning_closer:
            fields["reasoning"] = _VERBATIM | {
                "open_pattern": rf"(?<={start}){_SPACE}{stripped_pattern(turn.reasoning_opener)}",
                "close_pattern": pattern(turn.reasoning_closer) + r"\n*",
            }

        markup = [header]
        openers = [turn.content_opener]
        # gpt-oss's template writes the content before a call as reasoning, and it is read back as that.
        if self.calls and self.calls.content_opener != turn.reasoning_opener:
            openers.append(self.calls.content_opener)
        after_reasoning = stripped_pattern(turn.reasoning_closer)
        for opener in filter(None, openers):
            if opener.strip():
                markup.append(rf"(?<={either([start, after_reasoning])}{_SPACE}){pattern(opener)}")
            else:
                markup.append(rf"\A{regex.escape(opener)}")
        if separator:
            closer = either([stripped_pattern(turn.content_closer), after_reasoning])
            markup.append(f"{closer}?{separator}")
        if turn.content_closer:
            # The lookahead keeps a closer that is only whitespace from matching an empty text.
            markup.append(rf"(?=.){pattern(turn.content_closer)}\Z")
        if any(markup):
            fields["markup"] = _NO_BODY | {"open_pattern": either(markup), "transform": ""}
        return fields

    @functools.cached_property
    def _without_calls(self) -> Row:
        # `_prefix` gives the parser only the part of the prompt that belongs to the turn.
        return {"start_anchor_pattern": r"\A", "fields": self._text_fields()}

    @functools.cached_property
    def _with_calls(self) -> Row:
        if not self.calls:
            return self._without_calls
        # The opener matches whole calls, so one that is cut off or misspelled stays where it is, in the content.
        calls = _NO_BODY | {
            "open_pattern": f"(?P<written>{self.calls.in_text})",
            "transform": {"written": "{written}", "calls": "{calls}"},
        }
        return self._without_calls | {"fields": self._text_fields() | {"calls": calls}}

    def _prefix(self, prompt: Sequence[int]) -> list[int]:
        """The reasoning block's opener, if the prompt ends with it."""
        if not self.turn.reasoning_closer:
            return []
        tail = exact_text(self.text.tokenizer, prompt[-_PROMPT_TAIL:])
        if not regex.search(rf"{stripped_pattern(self.turn.reasoning_opener)}\s*\Z", tail):
            return []
        return self.text.bare([self.turn.reasoning_opener])[0]

    def _events(self, prompt: Sequence[int], completion: Sampled, template: Row) -> list[Row]:
        """The parser's events, which unlike its message give the order of the regions."""
        tokenizer = self.text.tokenizer
        prefix = self._prefix(prompt)
        if completion.needs_ids:
            # They are decoded as a stream, and `tokenizers` raises a bare Exception if stray bytes change the text
            # that it has already given out.
            with contextlib.suppress(Exception):
                parser = tokenizer.get_response_parser(template, prefix=prefix, token_ids=True)
                return parser.feed(completion.ids) + parser.finalize()[1]
        parser = tokenizer.get_response_parser(template, prefix=prefix)
        return parser.feed(completion.text) + parser.finalize()[1]

    def parse(self, prompt: Sequence[int], completion: Sampled, tools: Sequence[Row]) -> Reply:
        """The parts of a completion that has no stop token."""
        template = self._with_calls
        if self._calls_are_text and not tools:
            template = self._without_calls
        texts = []
        reasonings = []
        calls = []
        for region in self._events(prompt, completion, template):
            if region["type"] != "region_close":
                continue
            value = region["value"]
            if region["field"] == "content":
                texts.append(value)
            elif region["field"] == "reasoning":
                reasonings.append(value.strip())
            elif region["field"] == "calls" and self.calls:
                try:
                    calls += self.calls.read(value["calls"], tools)
                except ValueError:
                    texts.append(value["written"])
        content = "".join(texts)
        if calls and content.isspace():
            content = ""
        return Reply(content, "\n".join(filter(None, reasonings)), calls)
