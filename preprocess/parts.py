"""Messages and tool schemas as the APIs of Anthropic, Bedrock and Vertex spell them, converted to OpenAI's spelling."""

import json
from typing import Any, TypeGuard

from .fields import Row

_CALLS = ("toolUse", "functionCall", "function_call")
_RESULTS = ("toolResult", "functionResponse", "function_response")
_NOT_CONTENT = ("cachePoint", "thought", "thoughtSignature")


def _member(part: Row, keys: tuple[str, ...], anthropic_type: str) -> Row | None:
    if part.get("type") == anthropic_type:
        return part
    return next((part[key] for key in keys if isinstance(part.get(key), dict)), None)


def _typed(part: Row) -> list[Row]:
    """The part in the typed form that `turns.message` reads. That refuses a type such as an image's."""
    if call := _member(part, _CALLS, "tool_use"):
        arguments, identity = call.get("input", call.get("args")), call.get("toolUseId", call.get("id"))
        named = {"name": call["name"]} if "name" in call else {}
        return [{"type": "tool_call", "value": {**named, "arguments": arguments, "id": identity}}]
    if "type" in part:
        return [part]
    if isinstance(reasoning := part.get("reasoningContent"), dict):
        inner = reasoning.get("reasoningText")
        return [{"type": "reasoning", "text": inner.get("text") if isinstance(inner, dict) else inner}]
    if "json" in part:
        return [{"type": "text", "text": json.dumps(part["json"], ensure_ascii=False, default=str)}]
    if "text" in part:
        return [{"type": "reasoning" if part.get("thought") else "text", "text": part["text"]}]
    return [{"type": key} for key in part if key not in _NOT_CONTENT]


def _are_parts(content: Any) -> TypeGuard[list[Row]]:
    return isinstance(content, list) and all(isinstance(part, dict) for part in content)


def _tool_turn(result: Row) -> Row:
    content = result.get("content", result.get("response", ""))
    if _are_parts(content):
        content = [typed for part in content for typed in _typed(part)]
    identity = result.get("toolUseId") or result.get("tool_use_id") or result.get("id")
    return {"role": "tool", "content": content, "tool_call_id": identity, "name": result.get("name")}


def respelled(turn: Row) -> list[Row] | None:
    """The turns that this one stands for, since each tool result is a turn of its own. None if it needs no change."""
    parts = turn.get("content", turn.get("parts"))
    if not _are_parts(parts):
        return None
    if "content" in turn and all(part.get("type") not in (None, "tool_use", "tool_result") for part in parts):
        return None
    results = [_member(part, _RESULTS, "tool_result") for part in parts]
    own = [typed for part, result in zip(parts, results, strict=True) if not result for typed in _typed(part)]
    rest = {"role": "user"} | {key: value for key, value in turn.items() if key != "parts"} | {"content": own}
    return [*map(_tool_turn, filter(None, results)), *([rest] if own or not any(results) else [])]


def standard_tools(tools: list[Row]) -> list[Row]:
    """Schemas from `turns.tool_schemas`, each with its arguments under `parameters`, where chat templates look."""
    standard = []
    for tool in tools:
        given = tool["function"]
        if not isinstance(given, dict):
            standard.append(tool)
            continue
        declared = given.get("functionDeclarations") or given.get("function_declarations")
        for function in map(dict, declared if _are_parts(declared) else [given]):
            if isinstance(schema := function.pop("inputSchema", function.pop("input_schema", None)), dict):
                function["parameters"] = schema.get("json", schema)
            standard.append(tool | {"function": function})
    return standard
