"""Messages and tool schemas as the APIs of Anthropic, Bedrock and Vertex spell them, converted to OpenAI's spelling."""

import json
from typing import Any, TypeGuard

from .fields import Row

_CALLS = ("toolUse", "functionCall", "function_call")
_RESULTS = ("toolResult", "functionResponse", "function_response")
_NOT_CONTENT = ("cachePoint", "thought", "thoughtSignature")
VERTEX_FILES = ("inlineData", "inline_data", "fileData", "file_data")


def is_vertex_image(part: Row) -> bool:
    """Vertex has the same parts for all media, and tells them apart by their MIME type."""
    files = [part[key] for key in VERTEX_FILES if isinstance(part.get(key), dict)]
    return any(str(file.get("mimeType", file.get("mime_type"))).startswith("image/") for file in files)


def _member(part: Row, keys: tuple[str, ...], anthropic_type: str) -> Row | None:
    """The call or result in a part. Anthropic marks it with a type, and Bedrock and Vertex nest it under a key."""
    if part.get("type") == anthropic_type:
        return part
    for key in keys:
        if isinstance(part.get(key), dict):
            return part[key]
    return None


def _typed_call(call: Row) -> Row:
    value = {}
    if "name" in call:  # A missing name stays missing, so that `turns.message` refuses the call.
        value["name"] = call["name"]
    value["arguments"] = call.get("input", call.get("args"))
    value["id"] = call.get("toolUseId", call.get("id"))
    return {"type": "tool_call", "value": value}


def _typed(part: Row) -> list[Row]:
    """The part in the typed form that `turns.message` reads. That refuses a type such as an image's."""
    call = _member(part, _CALLS, "tool_use")
    if call:
        return [_typed_call(call)]
    if "type" in part:
        return [part]
    if isinstance(part.get("reasoningContent"), dict):
        reasoning = part["reasoningContent"].get("reasoningText")
        if isinstance(reasoning, dict):
            reasoning = reasoning.get("text")
        return [{"type": "reasoning", "text": reasoning}]
    if "json" in part:
        return [{"type": "text", "text": json.dumps(part["json"], ensure_ascii=False, default=str)}]
    if "text" in part:
        part_type = "reasoning" if part.get("thought") else "text"
        return [{"type": part_type, "text": part["text"]}]
    if is_vertex_image(part):
        return [{"type": "image"}]
    # Any other key, such as `image`, becomes a type, so that the refusal can name it.
    return [{"type": key} for key in part if key not in _NOT_CONTENT]


def _are_parts(content: Any) -> TypeGuard[list[Row]]:
    return isinstance(content, list) and all(isinstance(part, dict) for part in content)


def _tool_turn(result: Row) -> Row:
    content = result.get("content", result.get("response", ""))
    if _are_parts(content):
        typed = []
        for part in content:
            typed += _typed(part)
        content = typed
    identity = result.get("toolUseId") or result.get("tool_use_id") or result.get("id")
    return {"role": "tool", "content": content, "tool_call_id": identity, "name": result.get("name")}


def respelled(turn: Row) -> list[Row] | None:
    """The turns that this one stands for, since each tool result is a turn of its own. None if it needs no change."""
    parts = turn.get("content", turn.get("parts"))
    if not _are_parts(parts):
        return None
    # Typed parts without Anthropic's tool calls are already in OpenAI's spelling.
    if "content" in turn and all(part.get("type") not in (None, "tool_use", "tool_result") for part in parts):
        return None
    turns = []
    content = []
    for part in parts:
        result = _member(part, _RESULTS, "tool_result")
        if result:
            turns.append(_tool_turn(result))
        else:
            content += _typed(part)
    # A turn that held only tool results is replaced by them.
    if content or not turns:
        remainder = {"role": "user", **turn, "content": content}
        remainder.pop("parts", None)
        turns.append(remainder)
    return turns


def standard_tools(tools: list[Row]) -> list[Row]:
    """Schemas from `turns.tool_schemas`, each with its arguments under `parameters`, where chat templates look."""
    standard = []
    for tool in tools:
        given = tool["function"]
        if not isinstance(given, dict):
            standard.append(tool)
            continue
        # One of Vertex's tools declares several functions.
        declared = given.get("functionDeclarations") or given.get("function_declarations")
        if not _are_parts(declared):
            declared = [given]
        for declaration in declared:
            function = dict(declaration)
            # Bedrock has the schema under inputSchema.json, and Anthropic under input_schema.
            schema = function.pop("inputSchema", function.pop("input_schema", None))
            if isinstance(schema, dict):
                function["parameters"] = schema.get("json", schema)
            standard.append(tool | {"function": function})
    return standard
