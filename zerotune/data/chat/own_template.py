"""The response template that a tokenizer brings with it."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from zerotune.data.chat.call_values import read_json
from zerotune.data.chat.probes import tool_call
from zerotune.data.chat.sampled import Reply, Sampled
from zerotune.data.chat.template import REASONING_KEYS
from zerotune.preprocess.fields import Row

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_WORD = re.compile(r"\w+|\S")


def _standard_call(call: Row) -> Row:
    function = call.get("function", call)
    arguments = function["arguments"]
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments)
    arguments = read_json(arguments)
    if not isinstance(function["name"], str) or not isinstance(arguments, dict):
        raise ValueError("a call needs a name and an object of arguments")
    return tool_call(function["name"], arguments)


class OwnTemplate:
    """Parses with the tokenizer's `response_template`, which is written for well-formed completions."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        """Raises ValueError if the template is missing or not valid."""
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self.tokenizer = tokenizer
        template = load_response_template(getattr(tokenizer, "response_template", None))
        self.reasoning_keys = [key for key in REASONING_KEYS if key in template.fields]
        self._delimiters: list[re.Pattern[str]] = []
        for field in template.fields.values():
            self._delimiters += filter(None, (field.open_re, field.close_re))
        self._delimiters.append(template.start_anchor_re)

    def parse(self, prompt: Sequence[int], completion: Sampled, tools: Sequence[Row]) -> Reply | None:
        """None if the completion is malformed."""
        response = completion.ids if completion.needs_ids else completion.text
        try:
            message = self.tokenizer.parse_response(response, prefix=list(prompt), tools=list(tools))
            calls = [_standard_call(call) for call in message.get("tool_calls") or ()]
            reasoning = "".join(message.get(key) or "" for key in self.reasoning_keys)
            return Reply("".join(message.get("content") or ""), reasoning, calls)
        except Exception:  # What is raised depends on the template's content parsers and transforms.
            return None

    def lost_words(self, text: str, reply: Reply) -> set[str]:
        """The words and signs of the text that are neither in a delimiter nor in the reply."""
        for delimiter in self._delimiters:
            text = delimiter.sub(" ", text)
        kept = " ".join([reply.content, reply.reasoning, json.dumps(reply.calls, ensure_ascii=False)])
        return set(Counter(_WORD.findall(text)) - Counter(_WORD.findall(kept)))
