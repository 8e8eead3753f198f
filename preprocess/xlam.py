"""xLAM's function calling: a `query`, the `tools`, and the calls as `answers`."""

import re

from .fields import Format, Row, required, text
from .turns import from_json, message, tool_schemas

_JSON_TYPES = {"int": "integer", "float": "number", "bool": "boolean", "dict": "object"}
_JSON_TYPES |= dict.fromkeys(("list", "tuple", "set"), "array")


def _json_type(python_type: str) -> str:
    outer_type = re.split(r"\W", python_type)[0]
    if outer_type in _JSON_TYPES.values():
        return outer_type
    return _JSON_TYPES.get(outer_type, "string")


def _with_json_schema(function: Row) -> Row:
    """xLAM gives each parameter a Python type, such as "List[int], optional". Chat templates expect JSON Schema."""
    parameters = function.get("parameters") or {}
    if not isinstance(parameters, dict) or "properties" in parameters:
        return function
    if not all(isinstance(parameter, dict) for parameter in parameters.values()):
        return function
    properties = {}
    needed = []
    for name, parameter in parameters.items():
        python_type = str(parameter.get("type", "")).lower()
        properties[name] = parameter | {"type": _json_type(python_type)}
        if "optional" not in python_type and "default" not in parameter:
            needed.append(name)
    return function | {"parameters": {"type": "object", "properties": properties, "required": needed}}


def convert(row: Row) -> Row:
    """Make a question and one assistant turn with all the calls."""
    calls = from_json(required(row, "answers"), "answers")
    answer = message({"role": "assistant", "content": "", "tool_calls": calls}, "answers")
    tools = [_with_json_schema(tool["function"]) for tool in tool_schemas(row.get("tools"))]
    return {"messages": [{"role": "user", "content": text(row, "query")}, answer], "tools": tools}


FORMAT = Format("xlam", convert, required={"query": (), "answers": (), "tools": ()})
