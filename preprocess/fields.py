"""What a format is, and how it reads a text field from a row."""

import contextlib
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

Row = dict[str, Any]
Message = dict[str, Any]

TEMPLATE_KWARGS = "chat_template_kwargs"
"""The column of a chat template's variables, which goes with any format."""
REMARK = "remark"
"""Under this key, a format may name one of `counts.REMARKS` for its row."""
_BLANKS = ("", "[]", "{}", "null")
MAX_DEPTH = 64
TOO_DEEP = f"the row nests deeper than the limit of {MAX_DEPTH} levels"


class BadRow(ValueError):
    """A row that cannot be read. The message names the field; whoever catches it adds the file and row."""

    advice = "Fix the row"


class Dropped(Exception):
    """A readable row that would teach nothing. The argument is a key of `counts.DROPS`."""


Convert = Callable[[Row], Any]
"""It makes one of the standard shapes of a row, or a list of them."""


@dataclass(frozen=True)
class Format:
    """A layout of columns. `required` and `optional` map the name that `convert` reads to its other spellings."""

    name: str
    convert: Convert
    required: Mapping[str, tuple[str, ...]]
    optional: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    accepts: Callable[[Collection[str]], bool] = lambda columns: True
    """A further condition on the columns, for detection only."""
    has_memory: bool = False
    """Whether `convert` keeps something of earlier rows, so that each file needs its own copy of it."""

    @property
    def spellings(self) -> dict[str, tuple[str, ...]]:
        return {name: (name, *others) for name, others in {**self.required, **self.optional}.items()}


class Decimal(float):
    """A JSON number that remembers its spelling: 1.10 in a text field stays "1.10"."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


class Prompt(str):
    """A prompt laid out as text, which keeps the turns it was made from in case a chat template is wanted."""

    turns: list[Message]

    @classmethod
    def of(cls, text: str, turns: list[Message], system: str) -> "Prompt":
        """The text and the turns, each with the system text in front if there is any."""
        prompt = cls(f"{system}\n\n{text}" if system else text)
        prompt.turns = [{"role": "system", "content": system}, *turns] if system else turns
        return prompt


def characters(value: object, depth: int = 0) -> int:
    """The size of a nested value. One that nests too deeply is refused."""
    if isinstance(value, str):
        return len(value)
    if not isinstance(value, dict | list):
        return 1
    if depth >= MAX_DEPTH:
        raise BadRow(TOO_DEEP)
    return sum(characters(item, depth + 1) for item in (value.values() if isinstance(value, dict) else value))


def kind(value: object) -> str:
    """The type of a JSON value, in words for a message."""
    names = {type(None): "null", dict: "an object", list: "a list", str: "text", bool: "true or false"}
    return names.get(type(value), "a number" if isinstance(value, int | float) else f"a {type(value).__name__}")


def value_of(part: Row) -> Any:
    """What a typed part holds: under `text` as OpenAI writes it, under `value` as LLaMA-Factory does, or its type."""
    return next((part[key] for key in ("text", "value", str(part["type"])) if part.get(key) is not None), None)


def as_text(value: object, name: str) -> str:
    """Text, a number as it was spelled, or a list of text parts."""
    if isinstance(value, str):
        return value
    if isinstance(value, Decimal):
        return value.spelling
    if isinstance(value, int | float) and not isinstance(value, bool) and value == value:
        return str(value)
    if isinstance(value, list) and value and all(isinstance(part, dict) and [*part] == ["text"] for part in value):
        return "".join(as_text(part["text"], name) for part in value)
    if isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value):
        if other := [part["type"] for part in value if part["type"] not in ("text", "input_text", "output_text")]:
            raise BadRow(f"field '{name}' holds a part of type '{other[0]}', and only text can be trained on")
        return "".join(as_text(value_of(part), name) for part in value)
    raise BadRow(f"field '{name}' is {'NaN' if value != value else kind(value)}, not text")


def required(row: Row, name: str) -> Any:
    """The value of a field that the row must have."""
    if name not in row:
        raise BadRow(f"field '{name}' is missing")
    return row[name]


def text(row: Row, name: str) -> str:
    """A field that the row must have, as text."""
    return as_text(required(row, name), name)


def is_blank(value: object) -> bool:
    """Whether a field holds nothing, as JSON, pandas or a spreadsheet writes that."""
    return value is None or value != value or value in ([], {}) or (isinstance(value, str) and value.strip() in _BLANKS)


def as_number(value: object, name: str) -> float:
    """A number, which a table holds as text and perhaps with a decimal comma."""
    with contextlib.suppress(ValueError):
        if math.isfinite(number := float(str(value).replace(",", "."))):
            return number
    raise BadRow(f"field '{name}' is {value!r:.40}, not a number")


def zero_or_one(row: Row, name: str) -> int:
    """A field that says which of two answers is meant."""
    if (number := as_number(required(row, name), name)) not in (0, 1):
        raise BadRow(f"field '{name}' is {number:g}, not 0 or 1")
    return int(number)


def optional_text(row: Row, name: str) -> str:
    """A field as text, or the empty string if the row lacks it."""
    value = row.get(name)
    return "" if value is None or value != value else as_text(value, name)  # pandas writes a missing value as NaN.
