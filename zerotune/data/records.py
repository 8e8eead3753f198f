"""What every file reader yields, and the limits on it."""

from typing import Any, NamedTuple

from zerotune.preprocess.fields import BadRow, Row, kind

MAX_ROW_CHARACTERS = 8_000_000
MAX_DEPTH = 64
TOO_LARGE = f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"the row nests deeper than the limit of {MAX_DEPTH} levels"


class BrokenFile(ValueError):
    """A fault after which the next row cannot be found, so that it cannot be skipped."""


class Record(NamedTuple):
    line: int | None
    """Where the row starts in a text file, from 1."""
    value: Row | BadRow


def characters(value: Any, depth: int = 0) -> int:
    if isinstance(value, str):
        return len(value)
    if not isinstance(value, dict | list):
        return 1
    if depth >= MAX_DEPTH:
        raise BadRow(TOO_DEEP)
    return sum(characters(item, depth + 1) for item in (value.values() if isinstance(value, dict) else value))


def record(line: int | None, value: Any) -> Record:
    try:
        if characters(value) > MAX_ROW_CHARACTERS:
            raise BadRow(TOO_LARGE)
        if not isinstance(value, dict):
            raise BadRow(f"the row is {kind(value)}, not an object with named fields")
    except BadRow as error:
        return Record(line, error)
    return Record(line, value)
