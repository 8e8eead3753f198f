"""Convert conversations, in any of their usual spellings, to the messages that chat templates expect."""

import json
from typing import Any

from . import parts
from .fields import TOO_DEEP, BadRow, Message, Row, as_text, characters, kind, optional_text, value_of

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
    try:
        characters(parsed := json.loads(value) if value.strip() else None)
    except (BadRow, RecursionError):
        raise BadRow(f"in field '{name}', {TOO_DEEP}") from None
    except ValueError as error:
        raise BadRow(f"field '{name}' is not valid JSON ({error})") from None
    return parsed


def is_message(value: object) -> bool:
    """Whether the value is an object that names a speaker."""
    return isinstance(value, dict) and ("role" in value or "from" in value)


def _tool_calls(calls: Any, name: str) -> list[Row]:
    found = []
    for call in calls if isinstance(calls, list) else [calls]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or "name" not in function:
            raise BadRow(f"field '{name}' holds a tool call with no name")
        arguments = from_json(function.get("arguments", function.get("parameters")), f"{name}.arguments") or {}
        identity = {"id": call["id"]} if call.get("id") else {}
        found.append({**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return found


def _from_typed_parts(typed: list[Row], name: str) -> tuple[Message, list[Row]]:
    """The reasoning and the tool calls among a message's typed parts, as its keys, and the remaining parts."""
    reasoning = [as_text(value_of(part), name) for part in typed if part["type"] in _REASONING_PARTS]
    calls = [
        call
        for part in typed
        if part["type"] == "tool_call"
        for call in _tool_calls(from_json(value_of(part), name), name)
    ]
    keys: Row = {"reasoning_content": "".join(reasoning), "tool_calls": calls}
    keys[NEW_SPELLING] = bool(reasoning or calls or any(part.get("text") is None for part in typed))
    rest = [part for part in typed if part["type"] not in (*_REASONING_PARTS, "tool_call")]
    return {key: value for key, value in keys.items() if value}, rest


def message(turn: Any, name: str) -> Message:
    """One turn, with its role, content and tool calls in the spelling of chat templates."""
    if not is_message(turn):
        raise BadRow(f"field '{name}' is {kind(turn)}, not a message with a role and content")
    turn = {key: value for key, value in turn.items() if value is not None}
    speaker = turn.pop("role", None) or turn.pop("from", None)
    content = turn.pop("content", None) if "content" in turn else turn.pop("value", None)
    role = _ROLE_OF.get(str(speaker).strip().lower())
    if role is None:
        raise BadRow(f"field '{name}' has the role {speaker!r}; the roles are system, user, assistant and tool")
    if speaker == _TOOL_RESPONSE:
        turn[NEW_SPELLING] = True
    if role == "call":
        calls = _tool_calls(from_json(content, name), name)
        spelled = {"calls_as_written": content} if isinstance(content, str) else {}
        return {**turn, "role": "assistant", "content": "", "tool_calls": calls, **spelled}
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        keys, content = _from_typed_parts(content, f"{name}.content")
        turn |= keys
    if calls := turn.pop("tool_calls", None) or turn.pop("function_call", None):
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
    said = [(role, turn[key]) for role in ("system", "user", "assistant") for key in turn if roles[key] == role]
    return [{"role": role, "content": content} for role, content in said if content or role == "assistant"]


def _turns(turn: object, name: str) -> list[Message]:
    if not isinstance(turn, dict) or isinstance(turn.get("content"), str):
        return [message(turn, name)]
    turns = parts.respelled(turn) or (not is_message(turn) and _exchange(turn))
    return [message(one, name) | {NEW_SPELLING: True} for one in turns] if turns else [message(turn, name)]


def messages(value: object, name: str) -> list[Message]:
    """A conversation, from a list of turns or from its JSON text."""
    value = from_json(value, name)
    if not isinstance(value, list):
        raise BadRow(f"field '{name}' is {kind(value)}, not a list of messages")
    return [one for index, turn in enumerate(value) for one in _turns(turn, f"{name}[{index}]")]


def with_calls_joined(turns: list[Message]) -> list[Message]:
    """ms-swift gives each tool call a message of its own, which belongs to the assistant turn before it."""
    joined: list[Message] = []
    for turn in turns:
        if "calls_as_written" in turn and joined and joined[-1]["role"] == "assistant":
            before = joined.pop()
            turn = turn | before | {"tool_calls": [*before.get("tool_calls", ()), *turn["tool_calls"]]}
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
    tools = [from_json(tool, "tools") for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRow("field 'tools' is not a list of tool schemas")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
