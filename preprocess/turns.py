"""Convert conversations, in any of their usual spellings, to the messages that chat templates expect."""

import json
from typing import Any

from . import parts
from .fields import TOO_DEEP, BadRow, Message, Row, are_typed_parts, as_text, characters, kind, optional_text, value_of

NEW_SPELLING = "has_new_spelling"
"""This key marks a message that came in another layout than OpenAI's or ShareGPT's."""
_TOOL_RESPONSE = "tool_response"
_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "bard", "bing"),
    "tool": ("tool", "observation", "function", "function_response", "ipython", _TOOL_RESPONSE),
    "call": ("function_call", "tool_call"),
}
_SIDES = dict.fromkeys(("input", "question", "prompt", "query"), "user")
_SIDES |= dict.fromkeys(("output", "answer", "response"), "assistant")
_REASONING_PARTS = ("reasoning", "thinking")
_ROLE_OF = {spelling: role for role, spellings in _ROLES.items() for spelling in spellings}


def from_json(value: object, name: str) -> Any:
    """A nested field, which some data sets and every CSV file hold as JSON text."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    try:
        parsed = json.loads(value)
        characters(parsed)  # Measuring the value enforces the limit on nesting.
    except (BadRow, RecursionError):
        raise BadRow(f"in field '{name}', {TOO_DEEP}") from None
    except ValueError as error:
        raise BadRow(f"field '{name}' is not valid JSON ({error})") from None
    return parsed


def is_message(value: object) -> bool:
    """Whether the value is an object that names a speaker."""
    return isinstance(value, dict) and ("role" in value or "from" in value)


def _tool_calls(calls: Any, name: str) -> list[Row]:
    if not isinstance(calls, list):
        calls = [calls]
    found = []
    for call in calls:
        # OpenAI nests the name and the arguments under `function`, and other layouts have them at the top.
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or "name" not in function:
            raise BadRow(f"field '{name}' holds a tool call with no name")
        arguments = from_json(function.get("arguments", function.get("parameters")), f"{name}.arguments") or {}
        standard = {}
        if call.get("id"):
            standard["id"] = call["id"]
        standard["type"] = "function"
        standard["function"] = {"name": function["name"], "arguments": arguments}
        found.append(standard)
    return found


def _from_typed_parts(typed: list[Row], name: str) -> tuple[Message, list[Row]]:
    """The reasoning and the tool calls among a message's typed parts, as its keys, and the remaining parts."""
    reasoning = [as_text(value_of(part), name) for part in typed if part["type"] in _REASONING_PARTS]
    calls = []
    rest = []
    for part in typed:
        if part["type"] == "tool_call":
            calls += _tool_calls(from_json(value_of(part), name), name)
        elif part["type"] not in _REASONING_PARTS:
            rest.append(part)

    keys: Row = {}
    if any(reasoning):
        keys["reasoning_content"] = "".join(reasoning)
    if calls:
        keys["tool_calls"] = calls
    if reasoning or calls or any(part.get("text") is None for part in typed):
        keys[NEW_SPELLING] = True
    return keys, rest


def message(turn: Any, name: str) -> Message:
    """One turn, with its role, content and tool calls in the spelling of chat templates."""
    if not is_message(turn):
        raise BadRow(f"field '{name}' is {kind(turn)}, not a message with a role and content")
    # A null counts as a missing key. This also makes the copy that is changed below.
    turn = {key: value for key, value in turn.items() if value is not None}
    speaker = turn.pop("role", None) or turn.pop("from", None)
    content_key = "content" if "content" in turn else "value"
    content = turn.pop(content_key, None)
    role = _ROLE_OF.get(str(speaker).strip().lower())
    if role is None:
        raise BadRow(f"field '{name}' has the role {speaker!r}; the roles are system, user, assistant and tool")
    if speaker == _TOOL_RESPONSE:
        turn[NEW_SPELLING] = True
    if role == "call":
        turn |= {"role": "assistant", "content": "", "tool_calls": _tool_calls(from_json(content, name), name)}
        if isinstance(content, str):
            turn["calls_as_written"] = content
        return turn
    if are_typed_parts(content):
        keys, content = _from_typed_parts(content, f"{name}.content")
        turn |= keys
    calls = turn.pop("tool_calls", None) or turn.pop("function_call", None)
    if calls:
        turn["tool_calls"] = _tool_calls(from_json(calls, name), name)
        content = content or ""
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    return {**turn, "role": role, "content": as_text(content, f"{name}.content")}


def _exchange(turn: Row) -> list[Row] | None:
    """An object such as {"human": ..., "assistant": ...} or XTuner's {"input": ..., "output": ...}, as turns."""
    roles = {key: _ROLE_OF.get(str(key).lower()) or _SIDES.get(key) for key in turn}
    if not {"user", "assistant"} <= set(roles.values()):
        return None
    turns = []
    for role in ("system", "user", "assistant"):
        for key, content in turn.items():
            # An empty system or user text is no turn, but an empty answer is still the answer.
            if roles[key] == role and (content or role == "assistant"):
                turns.append({"role": role, "content": content})
    return turns


def _turns(turn: object, name: str) -> list[Message]:
    """The messages that one entry of a conversation stands for."""
    if not isinstance(turn, dict) or isinstance(turn.get("content"), str):
        return [message(turn, name)]
    turns = parts.respelled(turn)
    if not turns and not is_message(turn):
        turns = _exchange(turn)
    if not turns:
        return [message(turn, name)]
    return [message(respelled, name) | {NEW_SPELLING: True} for respelled in turns]


def messages(value: object, name: str) -> list[Message]:
    """A conversation, from a list of turns or from its JSON text."""
    value = from_json(value, name)
    if not isinstance(value, list):
        raise BadRow(f"field '{name}' is {kind(value)}, not a list of messages")
    conversation = []
    for index, turn in enumerate(value):
        conversation += _turns(turn, f"{name}[{index}]")
    return conversation


def with_calls_joined(turns: list[Message]) -> list[Message]:
    """ms-swift gives each tool call a message of its own, which belongs to the assistant turn before it."""
    joined: list[Message] = []
    for turn in turns:
        if "calls_as_written" in turn and joined and joined[-1]["role"] == "assistant":
            before = joined.pop()
            calls = [*before.get("tool_calls", ()), *turn["tool_calls"]]
            turn = turn | before | {"tool_calls": calls}
            del turn["calls_as_written"]
        joined.append(turn)
    return joined


def text_or_messages(value: object, name: str) -> str | list[Message]:
    """A field that may hold text, one message or a list of messages."""
    if is_message(value):
        return _turns(value, name)
    if isinstance(value, list) and any(map(is_message, value)):
        return messages(value, name)
    return as_text(value, name)


def with_system(turns: list[Message], row: Row) -> list[Message]:
    """Put the row's `system` column in front, unless the conversation already opens with it."""
    system = optional_text(row, "system")
    if not system or (turns and turns[0]["role"] == "system" and turns[0]["content"] == system):
        return turns
    return [{"role": "system", "content": system}, *turns]


def tool_schemas(value: object) -> list[Row]:
    """A `tools` field as a list of schemas in OpenAI's form."""
    tools = from_json(value, "tools") or []
    if not isinstance(tools, list):
        tools = [tools]
    # Each entry may be JSON text of its own.
    tools = [from_json(tool, "tools") for tool in tools]
    schemas = []
    for tool in tools:
        if not isinstance(tool, dict):
            raise BadRow("field 'tools' is not a list of tool schemas")
        if "function" not in tool:
            tool = {"type": "function", "function": tool}
        schemas.append(tool)
    return schemas
