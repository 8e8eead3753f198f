"""Rewrite what a chat template would leave out or refuse, such as tools or a system message, into what it prints."""

import itertools
import json
from collections.abc import Sequence

from zerotune.data.chat.messages import in_think_tags
from zerotune.data.chat.template import ANSWER, MARK, REASONING_KEYS, USER, ChatTemplate, Conversation, calling, result
from zerotune.preprocess.fields import Message, Row

_SCHEMA = {"name": MARK, "description": "f", "parameters": {"type": "object", "properties": {}, "required": []}}
TOOLS_HEADING = "Tools that you can call:\n"


def _with_arguments_as_text(turn: Message) -> Message:
    if not turn.get("tool_calls"):
        return turn
    calls = []
    for call in turn["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return turn | {"tool_calls": calls}


def with_call_ids(turns: list[Message]) -> list[Message]:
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
        self.reasoning_key = template.reasoning_key
        self.knows_reasoning = template.knows_reasoning
        self.knows_system = template.prints([{"role": "system", "content": MARK}, USER])
        self.knows_schemas = template.prints([USER], [{"type": "function", "function": _SCHEMA}])
        self.knows_calls = template.prints([USER, calling(some_arguments, name=MARK)])
        self.knows_results = template.prints([USER, calling(no_arguments), result(MARK)])
        with_two_calls = [USER, calling(some_arguments, some_arguments, name=MARK)]
        self.writes_two_calls = not self.knows_calls or template.probe(with_two_calls).count(MARK) > 1
        # Results that are written as text are user turns, and some templates insist that the roles alternate.
        writes_two_results = self.knows_results or template.prints([USER, ANSWER, USER, USER])
        self.knows_parallel_calls = self.writes_two_calls and writes_two_results

    def with_calls_in_sequence(self, turns: list[Message]) -> list[Message]:
        """If the template has no parallel calls, each of them becomes a turn of its own that its result follows."""
        if self.knows_parallel_calls:
            return turns
        in_sequence = []
        index = 0
        while index < len(turns):
            turn = turns[index]
            calls = turn.get("tool_calls") or []
            results = [result for result in turns[index + 1 : index + 1 + len(calls)] if result["role"] == "tool"]
            index += 1
            if len(calls) < 2 or len(results) < len(calls):
                in_sequence.append(turn)
                continue
            by_id = {result.get("tool_call_id"): result for result in reversed(results)}
            for call, in_place in zip(calls, results, strict=True):
                in_sequence += [turn | {"tool_calls": [call]}, by_id.get(call.get("id", ""), in_place)]
                # The turn's text and reasoning come once, before the first call.
                turn = {key: value for key, value in turn.items() if key not in REASONING_KEYS} | {"content": ""}
            index += len(results)
        return in_sequence

    def calls_as_text(self, turn: Message) -> str:
        """The turn's tool calls, as one line of JSON each."""
        return "\n".join(json.dumps(call["function"], ensure_ascii=False) for call in turn["tool_calls"])

    def with_calls_as_text(self, turn: Message) -> Message:
        """The turn with its tool calls moved into its content."""
        rewritten = turn | {"content": "\n".join(filter(None, (turn["content"], self.calls_as_text(turn))))}
        del rewritten["tool_calls"]
        return rewritten

    def _spell_out_reasoning(self, turns: list[Message], remarks: set[str]) -> list[Message]:
        plain = []
        for turn in turns:
            if turn["role"] == "assistant" and turn.get(self.reasoning_key):
                turn = dict(turn)
                reasoning = turn.pop(self.reasoning_key)
                turn["content"] = in_think_tags(reasoning) + turn["content"]
                remarks.add("reasoning_as_text")
            plain.append(turn)
        return plain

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
        listing = TOOLS_HEADING + json.dumps(functions, ensure_ascii=False)
        if plain and plain[0]["role"] == "system":
            system = plain[0]
            plain[0] = system | {"content": f"{system['content']}\n\n{listing}"}
        else:
            plain.insert(0, {"role": "system", "content": listing})
        return plain, []

    def apply(self, given: Conversation, remarks: set[str]) -> Conversation:
        """The conversation as the template can print it. What was rewritten is added to the remarks."""
        in_sequence = self.with_calls_in_sequence(given.turns)
        if len(in_sequence) > len(given.turns):
            remarks.add("calls_in_sequence")
        last_calls = in_sequence[-1].get("tool_calls", ()) if in_sequence else ()
        if len(last_calls) > 1 and not self.writes_two_calls:
            # The model would make its second call only after the result of the first, which the row does not have.
            in_sequence = [*in_sequence[:-1], in_sequence[-1] | {"tool_calls": last_calls[:1]}]
            remarks.add("first_call_only")
        turns, tools = self._spell_out_tools(in_sequence, given.tools)
        if (turns, tools) != (in_sequence, given.tools):
            remarks.add("tools_as_text")
        if not self.knows_reasoning:
            turns = self._spell_out_reasoning(turns, remarks)
        if not self.knows_system and [turn["role"] for turn in turns[:2]] == ["system", "user"]:
            system, question, *rest = turns
            turns = [question | {"content": f"{system['content']}\n\n{question['content']}"}, *rest]
            remarks.add("system_folded")
        if self.arguments_as_text:
            turns = list(map(_with_arguments_as_text, turns))
        return given._replace(turns=with_call_ids(turns), tools=tools)
