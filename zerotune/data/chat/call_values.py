"""Read the values of a tool call's arguments from text. Each reader raises ValueError if the text is malformed."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from zerotune.preprocess.fields import Row

QUOTED = r""""(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+'"""
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)", re.DOTALL)
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f", "\\": "\\", "'": "'", '"': '"', "/": "/"}
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
    "array": (list,),
    "object": (dict,),
}


def without_repeats(pairs: Iterable[tuple[str, Any]]) -> Row:
    """The pairs as a dict. A repeated key is refused, because one of its values would be lost."""
    members = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"{key} is given twice")
        members[key] = value
    return members


def read_json(text: str) -> Any:
    """A JSON value that can be written out and tokenized again."""
    try:
        value = json.loads(text, object_pairs_hook=without_repeats)
        # This refuses NaN, infinity and half of a surrogate pair.
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except RecursionError:
        raise ValueError("the value is nested too deeply") from None
    return value


def _unescaped(escape: re.Match[str]) -> str:
    code = escape.group(1)
    if len(code) > 1:
        return chr(min(int(code[1:], 16), 0x110000))  # Beyond Unicode, `chr` then raises ValueError.
    return _ESCAPED.get(code, escape.group())


def _token_as_json(token: re.Match[str]) -> str:
    text = token.group(token.lastgroup or 0)
    if token.lastgroup == "quoted":
        return json.dumps(_ESCAPE.sub(_unescaped, text[1:-1]))
    if token.lastgroup == "constant":
        return _CONSTANTS[text]
    return json.dumps(text)


def read_literal(text: str, quote: str = "") -> Any:
    """A value in JSON's or Python's notation, or a mixture. Strings in the token `quote` have no escapes."""
    tokens = [
        f"(?P<quoted>{QUOTED})",
        r"(?<=[{,])\s*(?P<bare_key>[^\s{}\[\],:'\"<][^{}\[\],:'\"<]*)(?=:)",
        rf"\b(?P<constant>{'|'.join(_CONSTANTS)})\b",
    ]
    if quote:
        tokens.insert(0, f"{re.escape(quote)}(?P<verbatim>.*?){re.escape(quote)}")
    return read_json(re.sub("|".join(tokens), _token_as_json, text, flags=re.DOTALL))


def _member(schema: object, key: str) -> Any:
    """A row's schemas are not validated, so any part may be missing or of another type."""
    if isinstance(schema, dict):
        return schema.get(key)
    return None


def _types(schema: object) -> set[str]:
    """The JSON types that a schema allows."""
    declared = _member(schema, "type")
    if not isinstance(declared, list):
        declared = [declared]
    types = {name for name in declared if isinstance(name, str)}
    for key in ("anyOf", "oneOf", "enum"):
        choices = _member(schema, key)
        if not isinstance(choices, list):
            continue
        for choice in choices:
            types |= {"string"} if isinstance(choice, str) else _types(choice)
    if _member(schema, "nullable"):
        types.add("null")
    return types


def find_tool(tools: Sequence[Row], name: str) -> Row | None:
    """The schema of the function with this name."""
    for tool in tools:
        function = tool.get("function", tool)
        if _member(function, "name") == name:
            return function
    return None


def read_unquoted(text: str, tool: Row | None, key: str) -> Any:
    """A value in a format that writes 7 and "7" alike. It is a string if the schema says so or it is nothing else."""
    properties = _member(_member(tool, "parameters"), "properties")
    types = _types(_member(properties, key))
    try:
        value = read_literal(text)
    except ValueError:
        return text
    if isinstance(value, str):  # The quotes are part of the string.
        return text
    if "string" in types and not any(type(value) in _PYTHON_TYPES.get(name, ()) for name in types):
        return text
    return value
