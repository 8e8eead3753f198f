"""Render a conversation with the tokenizer's template, and find the assistant's turns in the result.

The conversation is always rendered whole, because a template may add a system prompt or rewrite earlier turns. A turn
is found by rendering again with a marker in its place, which needs no generation tags.
"""

import datetime
import itertools
import json
import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from zerotune.data.template_date import on_date
from zerotune.errors import UserError, first_line
from zerotune.preprocess.fields import BadRow, Message, Row

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MARK = "zerotuneMark7c1e"
_USER, _ANSWER = {"role": "user", "content": "a"}, {"role": "assistant", "content": _MARK}


class Rendered(NamedTuple):
    """A conversation as the chat template writes it."""

    text: str
    spans: list[tuple[int, int]]
    """The characters that count in the loss: each assistant turn, including its end-of-turn token."""
    remarks: set[str]


def _calls_as_text(turn: Message) -> str:
    written = turn.get("calls_as_written")
    calls = written or "\n".join(json.dumps(call["function"], ensure_ascii=False) for call in turn["tool_calls"])
    return "\n".join(filter(None, (turn["content"], calls)))


def _with_call_ids(turns: list[Message]) -> list[Message]:
    """ShareGPT has no ids, and Mistral's templates insist on one of nine characters for each call and its result."""
    numbers, waiting, result = itertools.count(), [], []
    for turn in turns:
        if turn.get("tool_calls"):
            turn = turn | {"tool_calls": [{"id": f"call{next(numbers):05}"} | call for call in turn["tool_calls"]]}
            waiting = [call["id"] for call in turn["tool_calls"]]
        elif turn["role"] == "tool" and waiting:
            turn = {"tool_call_id": waiting.pop(0)} | turn
        result.append(turn)
    return result


class ChatTemplate:
    """A tokenizer's chat template, and what probing has shown that it can render."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", date: datetime.date | None = None) -> None:
        """`date` takes the place of the clock in a template that prints today's date."""
        self.tokenizer, self.date = tokenizer, date
        try:
            asked, prompted = self.render([_USER]), self.render([_USER], generation=True)
            _, found, after = self.render([_USER, _ANSWER]).partition(_MARK)
        except BadRow as error:
            raise UserError(f"{error}. Give a working template with --chat_template FILE.") from None
        if not found:
            raise UserError(
                "the chat template does not print the assistant's text. Give another with --chat_template FILE."
            )
        # What the template writes for the model at inference. The model must learn all that comes after it.
        self.header = prompted[len(os.path.commonprefix([asked, prompted])) :]
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        closing = re.search("|".join(map(re.escape, sorted(added, key=len, reverse=True))) or "(?!)", after)
        self.closing = after[: closing.end()] if closing else after.rstrip()
        self.stop_token = closing.group() if closing else None
        self._ending = re.compile(
            "|".join(map(re.escape, filter(None, [self.closing, *added]))) if self.closing else ""
        )

        call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": _MARK, "arguments": {"a": 1}}}
        schema = {"name": "f", "description": "f", "parameters": {"type": "object", "properties": {}, "required": []}}
        calling = {"role": "assistant", "content": "", "tool_calls": [call]}
        self.knows_system = self._prints([{"role": "system", "content": _MARK}, _USER])
        self.knows_schemas = self._prints([_USER], [{"type": "function", "function": schema | {"name": _MARK}}])
        self.knows_calls = self._prints([_USER, calling])
        earlier = calling | {"tool_calls": [call | {"function": {"name": "f", "arguments": {}}}]}
        self.knows_results = self._prints(
            [_USER, earlier, {"role": "tool", "content": _MARK, "tool_call_id": call["id"]}]
        )

    def render(self, turns: Sequence[Message], tools: Sequence[Row] = (), generation: bool = False) -> str:
        """The conversation as text. With `generation`, it ends with the generation prompt."""
        try:
            schemas = list(tools) or None
            template = on_date(self.tokenizer.get_chat_template(tools=schemas), self.date) if self.date else None
            return self.tokenizer.apply_chat_template(
                list(turns), tools=schemas, chat_template=template, add_generation_prompt=generation, tokenize=False
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadRow(
                f"the chat template (see --chat_template) refuses the conversation: {first_line(error)}"
            ) from None

    def _prints(self, turns: list[Message], tools: Sequence[Row] = ()) -> bool:
        try:
            return _MARK in self.render(turns, tools)
        except BadRow:
            return False

    def _spell_out_tools(self, turns: list[Message], tools: list[Row]) -> tuple[list[Message], list[Row]]:
        """Write as JSON text whatever about tools the template would leave out."""
        plain = []
        for turn in turns:
            if turn.get("tool_calls") and not self.knows_calls:
                turn = {"role": "assistant", "content": _calls_as_text(turn), "weight": turn.get("weight")}
            elif turn["role"] == "tool" and not self.knows_results:
                turn = {"role": "user", "content": turn["content"]}
            plain.append(turn)
        if not tools or self.knows_schemas:
            return plain, tools
        listing = "Tools that you can call:\n" + json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
        if plain and plain[0]["role"] == "system":
            return [plain[0] | {"content": f"{plain[0]['content']}\n\n{listing}"}, *plain[1:]], []
        return [{"role": "system", "content": listing}, *plain], []

    def adapt(self, given: list[Message], schemas: list[Row]) -> tuple[list[Message], list[Row], set[str]]:
        """Rewrite what the template cannot render. Returns the turns, the tools, and remarks on what was rewritten."""
        turns, tools = self._spell_out_tools(given, schemas)
        remarks = {"tools_as_text"} if (turns, tools) != (given, schemas) else set()
        if not self.knows_system and [turn["role"] for turn in turns[:2]] == ["system", "user"]:
            turns = [turns[1] | {"content": f"{turns[0]['content']}\n\n{turns[1]['content']}"}, *turns[2:]]
            remarks.add("system_folded")
        return _with_call_ids(turns), tools, remarks

    def _widen(self, text: str, since: int, span: tuple[int, int], previous: Message) -> tuple[int, int]:
        """Widen the span of a turn's content, back to the end of its header and forward through its end-of-turn token.

        The template may put text of its own between header and content, such as an empty reasoning block. Or the
        header may reach into the content, as one that ends in <think> does.
        """
        start, stop = span
        at = text.rfind(self.header, since, min(stop, start + len(self.header) - 1)) if self.header else -1
        between = text[at + len(self.header) : start]
        is_an_earlier_turns = any(sign and sign in between for sign in (self.closing, previous["content"].strip()))
        if at >= 0 and not is_an_earlier_turns:
            start = at + len(self.header)
        ending = self._ending.match(text, stop)
        return start, ending.end() if ending else stop

    def _find_all(
        self, turns: list[Message], tools: list[Row], learn: list[int], text: str
    ) -> list[tuple[int, int]] | None:
        """Find every turn with one more rendering. This works only if the template prints each turn unchanged."""
        pieces = self.render([_ANSWER if index in learn else turn for index, turn in enumerate(turns)], tools).split(
            _MARK
        )
        contents = [turns[index]["content"] for index in learn]
        if len(pieces) != len(learn) + 1 or "".join(map(str.__add__, pieces, [*contents, ""])) != text:
            return None
        spans, at = [], 0
        for index, piece, content in zip(learn, pieces, contents, strict=False):
            stop = at + len(piece) + len(content)
            spans.append(self._widen(text, at, (at + len(piece), stop), turns[index - 1]))
            at = stop
        return spans

    def _find_one(self, turns: list[Message], tools: list[Row], index: int, text: str) -> tuple[int, int] | None:
        """Find a turn that the template trims, rewrites or builds from tool calls. None if it is left out."""
        if turns[index].get("tool_calls") and self.header:
            before = self.render(turns[:index], tools, generation=True)
            through = self.render(turns[: index + 1], tools).rstrip()
            if text.startswith(through) and through.startswith(before):
                return len(before), len(through)
        before, found, after = self.render([*turns[:index], _ANSWER, *turns[index + 1 :]], tools).partition(_MARK)
        if not found:
            return None
        start = len(os.path.commonprefix([before, text]))
        shared = min(len(os.path.commonprefix([after[::-1], text[::-1]])), len(text) - start)
        in_this_turn = not self.header or self.header not in before[start:]
        if not in_this_turn or shared < len(after) - len(self.closing) or (start < len(before) and not self.header):
            raise BadRow(
                f"the chat template changes other turns with message {index}, so its tokens cannot be told apart"
            )
        return self._widen(text, 0, (start, len(text) - shared), turns[index - 1])

    def locate(self, prompt: list[Message], answer: list[Message], schemas: list[Row]) -> Rendered:
        """Render the conversation, and find the assistant turns of `answer`, except those that have `"weight": 0`."""
        turns, tools, remarks = self.adapt(prompt + answer, schemas)
        learn = [
            index
            for index in range(max(0, len(turns) - len(answer)), len(turns))
            if turns[index]["role"] == "assistant" and turns[index].get("weight") != 0
        ]
        text = self.render(turns, tools)
        if any(turn["content"].strip() not in text for turn in turns if turn["role"] in ("system", "user")):
            remarks.add("prompt_stripped")
        calls = any(turns[index].get("tool_calls") for index in learn)
        spans = None if calls else self._find_all(turns, tools, learn, text)
        found: Sequence[tuple[int, int] | None] = spans or [
            self._find_one(turns, tools, index, text) for index in learn
        ]
        for index, span in zip(learn, found, strict=True):
            wanted = (turns[index].get(key) for key in ("content", "reasoning_content", "thinking"))
            kept = text[max(0, span[0] - len(self.header)) : span[1]] if span else ""
            if span is None or any(str(part).strip() not in kept for part in wanted if part):
                remarks.add("answer_stripped")
        if found and found[-1] and not text.endswith(self.header, 0, found[-1][0]):
            remarks.add("header_differs")
        if not self.closing:
            remarks.add("no_end_of_turn")
        return Rendered(text, [span for span in found if span], remarks)
