"""xLAM's function calling: a `query`, the `tools`, and the calls as `answers`."""

import re

from .fields import Format, Row, required, text
from .turns import from_json, message, tool_schemas

_JSON_TYPES = {"int": "integer", "float": "number", "bool": "boolean", "dict": "object"}
_JSON_TYPES |= dict.fromkeys(("list", "tuple", "set"), "array")


def _with_json_schema(function: Row) -> Row:
    """xLAM gives each parameter a Python type, such as "List[int], optional". Chat templates expect JSON Schema."""
    given = function.get("parameters") or {}
    if not isinstance(given, dict) or not all(isinstance(one, dict) for one in given.values()) or "properties" in given:
        return function
    types = {name: str(one.get("type", "")).lower() for name, one in given.items()}
    words = {name: re.split(r"\W", spelled)[0] for name, spelled in types.items()}
    words = {
        name: _JSON_TYPES.get(word, word if word in _JSON_TYPES.values() else "string") for name, word in words.items()
    }
    properties = {name: one | {"type": words[name]} for name, one in given.items()}
    needed = [name for name, one in given.items() if "optional" not in types[name] and "default" not in one]
    return function | {"parameters": {"type": "object", "properties": properties, "required": needed}}


def convert(row: Row) -> Row:
    """Make a question and one assistant turn with all the calls."""
    calls = from_json(required(row, "answers"), "answers")
    answer = message({"role": "assistant", "content": "", "tool_calls": calls}, "answers")
    tools = [_with_json_schema(tool["function"]) for tool in tool_schemas(row.get("tools"))]
    return {"messages": [{"role": "user", "content": text(row, "query")}, answer], "tools": tools}


FORMAT = Format("xlam", convert, required={"query": (), "answers": (), "tools": ()})
