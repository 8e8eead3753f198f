"""What a format is, and how it reads a text field from a row."""

import contextlib
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from numbers import Number
from typing import Any, TypeGuard

Row = dict[str, Any]
Message = dict[str, Any]

TEMPLATE_KWARGS = "chat_template_kwargs"
"""The column of a chat template's variables, which goes with any format."""
REMARK = "remark"
"""Under this key, a format may name one of `counts.REMARKS` for its row."""
IMAGE_COLUMNS = ("image", "images")
REJECTED_IMAGES = "rejected_images"
IMAGE_PART_TYPES = ("image", "image_url", "input_image")

_BLANKS = ("", "[]", "{}", "null")
_TEXT_PART_TYPES = ("text", "input_text", "output_text")
_KINDS = {type(None): "null", dict: "an object", list: "a list", str: "text", bool: "true or false"}
_MAY_BE_NAN = (Number, datetime)
MAX_DEPTH = 64
TOO_DEEP = f"the row nests deeper than the limit of {MAX_DEPTH} levels"


class BadRow(ValueError):
    """A row that cannot be read. The message names the field; whoever catches it adds the file and row."""

    advice = "Fix the row"
    may_skip = True
    """Whether --skip_bad_rows would leave any rows."""


class StrayImage(BadRow):
    """An image that the model would not be given. In a run that reads only text so far, it shows the data has some."""

    way_to_use = "Put it into a message's content as an image part, or into a column named images"
    """The advice in a run that reads images."""
    column: str | None = None
    """The column that holds it, if it is a column's whole value."""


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
    has_headings: bool = False
    """Whether its prompts start with Alpaca's "### Instruction:", which sample prompts then get too."""

    @property
    def spellings(self) -> dict[str, tuple[str, ...]]:
        return {name: (name, *others) for name, others in {**self.required, **self.optional}.items()}


class Decimal(float):
    """A JSON number that remembers its spelling: 1.10 in a text field stays "1.10"."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


class ClassIndex(int):
    """A value of a `datasets` ClassLabel column. It is a number where one is needed, and its name in a text field."""

    names: tuple[str, ...]

    @classmethod
    def of(cls, index: int, names: tuple[str, ...]) -> "ClassIndex":
        """The index into these names."""
        value = cls(index)
        value.names = names
        return value

    def as_name(self, field_name: str) -> str:
        """Raises `Dropped` for -1, which `datasets` writes where a label is withheld."""
        if self == -1:
            raise Dropped("no_label")
        if not 0 <= self < len(self.names):
            raise BadRow(f"field '{field_name}' is {self}, and its ClassLabel has only {len(self.names)} names")
        return self.names[self]


class Prompt(str):
    """A prompt laid out as text, which keeps the turns it was made from in case a chat template is wanted."""

    turns: list[Message]
    instruction: str | None = None
    """If the text has Alpaca's headings, the last instruction without its input."""

    @classmethod
    def of(cls, text: str, turns: list[Message], system: str) -> "Prompt":
        """The text and the turns, each with the system text in front if there is any."""
        if system:
            text = f"{system}\n\n{text}"
            turns = [{"role": "system", "content": system}, *turns]
        prompt = cls(text)
        prompt.turns = turns
        return prompt


def characters(value: object, depth: int = 0) -> int:
    """The size of a nested value. One that nests too deeply is refused."""
    if isinstance(value, str):
        return len(value)
    if not isinstance(value, dict | list):
        return 1
    if depth >= MAX_DEPTH:
        raise BadRow(TOO_DEEP)
    items = value.values() if isinstance(value, dict) else value
    return sum(characters(item, depth + 1) for item in items)


def is_nan(value: object) -> bool:
    """Whether the value is NaN, which is how pandas writes a missing value."""
    # Only NaN and pandas' NaT differ from themselves. Comparing a Pillow image would read all its pixels.
    return isinstance(value, _MAY_BE_NAN) and value != value


def kind(value: object) -> str:
    """The type of a JSON value, in words for a message."""
    if type(value) in _KINDS:
        return _KINDS[type(value)]
    if isinstance(value, int | float):
        return "a number"
    return f"a {type(value).__name__}"


def are_typed_parts(value: object) -> TypeGuard[list[Row]]:
    """Whether the value is a list of parts such as {"type": "text", "text": ...}."""
    return isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value)


def value_of(part: Row) -> Any:
    """What a typed part holds: under `text` as OpenAI writes it, under `value` as LLaMA-Factory does, or its type."""
    for key in ("text", "value", str(part["type"])):
        if part.get(key) is not None:
            return part[key]
    return None


def as_text(value: object, name: str) -> str:
    """Text, a number as it was spelled, a class by its name, or a list of text parts."""
    if isinstance(value, str):
        return value
    if isinstance(value, Decimal):
        return value.spelling
    if isinstance(value, ClassIndex):
        return value.as_name(name)
    if is_nan(value):
        raise BadRow(f"field '{name}' is NaN, not text")
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    # The text parts of Bedrock and Vertex have no type.
    if isinstance(value, list) and value and all(isinstance(part, dict) and list(part) == ["text"] for part in value):
        return "".join(as_text(part["text"], name) for part in value)
    if are_typed_parts(value):
        for part in value:
            if part["type"] in IMAGE_PART_TYPES:
                raise StrayImage(f"field '{name}' holds an image")
            if part["type"] not in _TEXT_PART_TYPES:
                raise BadRow(
                    f"field '{name}' holds a part of type '{part['type']}', and only text and images can be trained on"
                )
        return "".join(as_text(value_of(part), name) for part in value)
    raise BadRow(f"field '{name}' is {kind(value)}, not text")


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
    if isinstance(value, str):
        return value.strip() in _BLANKS
    return value is None or is_nan(value) or value in ([], {})


def as_number(value: object, name: str) -> float:
    """A number, which a table holds as text and perhaps with a decimal comma."""
    with contextlib.suppress(ValueError):
        number = float(str(value).replace(",", "."))
        if math.isfinite(number):
            return number
    raise BadRow(f"field '{name}' is {value!r:.40}, not a number")


def zero_or_one(row: Row, name: str) -> int:
    """A field that says which of two answers is meant."""
    number = as_number(required(row, name), name)
    if number not in (0, 1):
        raise BadRow(f"field '{name}' is {number:g}, not 0 or 1")
    return int(number)


def optional_text(row: Row, name: str) -> str:
    """A field as text, or the empty string if the row lacks it."""
    value = row.get(name)
    if value is None or is_nan(value):
        return ""
    return as_text(value, name)
