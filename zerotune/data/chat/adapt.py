"""Rewrite what a chat template would leave out or refuse, such as tools or a system message, into what it prints."""

import itertools
import json
from collections.abc import Sequence

from zerotune.data.chat.template import MARK, USER, ChatTemplate, Conversation, calling, result
from zerotune.preprocess.fields import Message, Row

_SCHEMA = {"name": MARK, "description": "f", "parameters": {"type": "object", "properties": {}, "required": []}}


def _calls_as_text(turn: Message) -> str:
    calls = turn.get("calls_as_written")
    if not calls:
        calls = "\n".join(json.dumps(call["function"], ensure_ascii=False) for call in turn["tool_calls"])
    return "\n".join(filter(None, (turn["content"], calls)))


def _with_arguments_as_text(turn: Message) -> Message:
    if not turn.get("tool_calls"):
        return turn
    calls = []
    for call in turn["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return turn | {"tool_calls": calls}


def _with_call_ids(turns: list[Message]) -> list[Message]:
    """ShareGPT has no ids, and Mistral's templates insist on one of nine characters for each call and its result."""
    numbers = itertools.count()
    unanswered: list[str] = []
    with_ids = []
    for turn in turns:
        # The new id is on the left of each `|`, so an id that the row already has wins.
        if turn.get("tool_calls"):
            calls = []
            unanswered = []
            for call in turn["tool_calls"]:
                call = {"id": f"call{next(numbers):05}"} | call
                calls.append(call)
                unanswered.append(call["id"])
            turn = turn | {"tool_calls": calls}
        elif turn["role"] == "tool" and unanswered:
            turn = {"tool_call_id": unanswered.pop(0)} | turn
        with_ids.append(turn)
    return with_ids


class Adaptation:
    """The rewriting that one template needs."""

    def __init__(self, template: ChatTemplate, arguments_as_text: bool) -> None:
        """With `arguments_as_text`, the template is given a tool call's arguments as JSON text."""
        self.arguments_as_text = arguments_as_text
        no_arguments: object = {}
        some_arguments: object = {"a": 1}
        if arguments_as_text:
            no_arguments = json.dumps(no_arguments)
            some_arguments = json.dumps(some_arguments)
        self.knows_system = template.prints([{"role": "system", "content": MARK}, USER])
        self.knows_schemas = template.prints([USER], [{"type": "function", "function": _SCHEMA}])
        self.knows_calls = template.prints([USER, calling(some_arguments, name=MARK)])
        self.knows_results = template.prints([USER, calling(no_arguments), result(MARK)])

    def with_calls_as_text(self, turn: Message) -> Message:
        """The turn with its tool calls moved into its content."""
        rewritten = turn | {"content": _calls_as_text(turn)}
        del rewritten["tool_calls"]
        return rewritten

    def _spell_out_tools(self, turns: list[Message], tools: Sequence[Row]) -> tuple[list[Message], Sequence[Row]]:
        """Write as JSON text whatever about tools the template would leave out."""
        plain = []
        for turn in turns:
            if turn.get("tool_calls") and not self.knows_calls:
                turn = self.with_calls_as_text(turn)
            elif turn["role"] == "tool" and not self.knows_results:
                turn = {"role": "user", "content": turn["content"]}
            plain.append(turn)
        if not tools or self.knows_schemas:
            return plain, tools
        functions = [tool["function"] for tool in tools]
        listing = "Tools that you can call:\n" + json.dumps(functions, ensure_ascii=False)
        if plain and plain[0]["role"] == "system":
            system = plain[0]
            plain[0] = system | {"content": f"{system['content']}\n\n{listing}"}
        else:
            plain.insert(0, {"role": "system", "content": listing})
        return plain, []

    def apply(self, given: Conversation, remarks: set[str]) -> Conversation:
        """The conversation as the template can print it. What was rewritten is added to the remarks."""
        turns, tools = self._spell_out_tools(given.turns, given.tools)
        if (turns, tools) != (given.turns, given.tools):
            remarks.add("tools_as_text")
        if not self.knows_system and [turn["role"] for turn in turns[:2]] == ["system", "user"]:
            system, question, *rest = turns
            turns = [question | {"content": f"{system['content']}\n\n{question['content']}"}, *rest]
            remarks.add("system_folded")
        if self.arguments_as_text:
            turns = list(map(_with_arguments_as_text, turns))
        return Conversation(_with_call_ids(turns), tools, given.kwargs)
