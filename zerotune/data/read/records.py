"""What every file reader yields, and the limits on it."""

from typing import NamedTuple

from zerotune.preprocess.fields import BadRow, Row, characters, kind
from zerotune.preprocess.turns import is_message

MAX_ROW_CHARACTERS = 50_000_000
"""A million tokens can take 20 million characters of JSON, as ids or escaped text, and a pair may have them twice."""
_MAX_BLANK_LINES = 2_000_000  # A spreadsheet has up to 1,048,576 rows.
_MAX_BLANK_CHARACTERS = 100_000_000
_BLANK_LINES_PER_ROW = 16
_BLANK_CHARACTERS_PER_ROW = 4096
TOO_LARGE = f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters"


class BrokenFile(ValueError):
    """A fault after which the next row cannot be found, so that it cannot be skipped."""


class Record(NamedTuple):
    """A row as it was read, or the reason why it could not be."""

    line: int | None
    """Where the row starts in a text file, from 1."""
    value: Row | BadRow


SKIPPED = Record(None, {})
"""What a reader may give in place of a row that its caller discards."""


class Padding:
    """Counts the lines that hold no row. A small gzip file can hold so many that reading them looks like a hang."""

    def __init__(self) -> None:
        self.lines = 0
        self.characters = 0

    def skip(self, lines: int, characters: int, at_line: int) -> None:
        """Count blank lines, and raise `BrokenFile` once there are too many."""
        self.lines += lines
        self.characters += characters
        if self.lines > _MAX_BLANK_LINES or self.characters > _MAX_BLANK_CHARACTERS:
            raise BrokenFile(
                f"line {at_line:,}: the file is over the limit of {_MAX_BLANK_LINES:,} blank lines or "
                f"{_MAX_BLANK_CHARACTERS:,} blank characters. Remove them"
            )

    def found_row(self) -> None:
        """Each row allows a few more blank lines, so that a large double-spaced file is not refused."""
        self.lines = max(0, self.lines - _BLANK_LINES_PER_ROW)
        self.characters = max(0, self.characters - _BLANK_CHARACTERS_PER_ROW)


def record(line: int | None, value: object) -> Record:
    """The value as a record, once its type and its size have been checked."""
    try:
        if characters(value) > MAX_ROW_CHARACTERS:
            raise BadRow(TOO_LARGE)
        # Some files have a bare conversation as each row.
        if isinstance(value, list) and value and all(map(is_message, value)):
            value = {"messages": value}
        if not isinstance(value, dict):
            raise BadRow(f"the row is {kind(value)}, not an object with named fields")
    except BadRow as error:
        return Record(line, error)
    return Record(line, value)
