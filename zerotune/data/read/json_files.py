"""JSON files. JSON Lines is streamed, and any other layout is read into memory whole, under a size limit.

Arrow's reader is not used for these: it gives a column one type, so it retypes text, turns dates into timestamps,
and blames row 0 for a change further down. Nor is ijson: it refuses the NaN that Python and pandas write, and the raw
line breaks in hand-edited strings, and it silently turns half of a surrogate pair into a question mark.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from typing import TextIO

from zerotune.data.read.records import MAX_ROW_CHARACTERS, SKIPPED, TOO_LARGE, BrokenFile, Padding, Record, record
from zerotune.preprocess import COLUMNS
from zerotune.preprocess.detect import tidy
from zerotune.preprocess.fields import TOO_DEEP, BadRow, Decimal

MAX_WHOLE_FILE_BYTES = 4 << 30
_BLOCK = 1 << 16
# Without `strict`, a string may hold raw line breaks.
_DECODER = json.JSONDecoder(parse_float=Decimal, strict=False)
# Commas are skipped like white space, so a trailing comma after the last row does no harm.
_END_OF_GAP = re.compile(r"[^\s,\ufeff]|\Z")
_TWO_ROWS_ON_TWO_LINES = re.compile(r"\s*(\{.*\}[^\S\n]*\n\s*\{|\[.*\][^\S\n]*\n\s*\[)")
# A wrapper is an object around the list of rows, such as {"version": 1, "data": [...]}. Its other values are scalars.
_SCALAR = r'"\w+"\s*:\s*(?:"[^"\\]*"|[\w.+-]+)'
_WRAPPED = re.compile(rf'\s*\{{\s*(?:{_SCALAR}\s*,\s*)*"(?:data|rows|examples|train|instances)"\s*:\s*\[(?=\s*\{{)')
_WRAPPER_END = re.compile(rf"(?:{_SCALAR}[\s,]*)*\}}\s*")


def lines(file: TextIO, skipped: int = 0) -> Iterator[Record]:
    """The rows of a JSON Lines file. The first `skipped` are not decoded."""
    padding = Padding()
    for number in itertools.count(1):
        # There is room for the line break, and for one more character, which shows that the row is too large.
        line = file.readline(MAX_ROW_CHARACTERS + 2)
        if not line:
            return
        if len(line) > MAX_ROW_CHARACTERS + 1:
            yield Record(number, BadRow(TOO_LARGE))
            skipped -= 1
            # The rest of the line is discarded in blocks, so that memory stays bounded.
            while line and not line.endswith("\n"):
                line = file.readline(_BLOCK)
        elif line.isspace():
            padding.skip(1, len(line), number)
        elif skipped > 0:
            padding.found_row()
            skipped -= 1
            yield SKIPPED
        else:
            padding.found_row()
            try:  # Files that were joined with `cat` each keep their byte order mark.
                yield record(number, _DECODER.decode(line.lstrip("\ufeff")))
            except RecursionError:
                yield Record(number, BadRow(TOO_DEEP))
            except ValueError as error:
                problem = str(getattr(error, "msg", error)).removesuffix(" starting at").removesuffix(" at")
                yield Record(number, BadRow(f"the line is not valid JSON ({problem})"))


class _Cursor:
    """A position in JSON text. Rows are decoded one by one, because `json.loads` cannot tell on which line each is."""

    def __init__(self, text: str, start: int) -> None:
        self.text = text
        self.position = 0
        self.line = 1
        self._move_to(start)

    def _move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def peek(self) -> str:
        """Skip white space and commas, and return the next character, or "" at the end of the text."""
        found = _END_OF_GAP.search(self.text, self.position)
        assert found is not None
        self._move_to(found.start())
        return found[0]

    def take(self, character: str) -> bool:
        """Step over the next character if it is this one."""
        if self.peek() != character:
            return False
        self.position += 1
        return True

    def value(self) -> object:
        """Decode the value that starts here."""
        try:
            value, end = _DECODER.raw_decode(self.text, self.position)
        except RecursionError:
            raise BrokenFile(f"line {self.line}: {TOO_DEEP}") from None
        except json.JSONDecodeError as error:
            raise BrokenFile(f"line {error.lineno}: not valid JSON ({error.msg})") from None
        except ValueError as error:  # Python refuses an integer of thousands of digits.
            raise BrokenFile(f"line {self.line}: {error}") from None
        self._move_to(end)
        return value

    def row(self) -> Record:
        """Decode the next value as a row."""
        self.peek()
        first_line = self.line
        return record(first_line, self.value())


def _whole_text(file: TextIO, limit: int | None) -> str:
    if limit is not None:
        # Seeking finds the size without holding any text: at once in a plain file, and by unpacking a compressed one.
        file.buffer.seek(limit)
        if file.buffer.read(1):
            raise BrokenFile(
                f"which is read into memory whole, is over the limit of {limit / 2**30:g} GiB of text. "
                "Save it as JSON Lines (one row per line), which is streamed and may have any size"
            )
    file.seek(0)
    return file.read()


def _values(cursor: _Cursor, in_list: bool, wrapped: bool = False) -> Iterator[Record]:
    """The rows of a list whose opening bracket has been read, or rows that simply follow one another."""
    while cursor.peek() not in ("", "]"):
        yield cursor.row()
    if in_list and not cursor.take("]"):
        raise BrokenFile(f"line {cursor.line}: the file ends before its list of rows is closed")
    is_complete = cursor.peek() == ""
    if wrapped:
        is_complete = bool(_WRAPPER_END.fullmatch(cursor.text, cursor.position))
    if not is_complete:
        raise BrokenFile(f"line {cursor.line}: more follows the list of rows")


def _members(cursor: _Cursor) -> Iterator[tuple[str, Record]]:
    """The keys and values of an object whose opening brace has been read."""
    while cursor.peek() == '"':
        key = str(cursor.value())
        if not cursor.take(":"):
            break
        yield key, cursor.row()
    if not cursor.take("}"):
        raise BrokenFile(f"line {cursor.line}: not valid JSON, or the file ends before its object of rows is closed")
    if cursor.peek():
        raise BrokenFile(f"line {cursor.line}: more follows the object of rows")


def _first_characters(file: TextIO, count: int) -> str:
    text = file.read(count)
    file.seek(0)
    return text


def _past_the_first_line(file: TextIO) -> str:
    """The start of the file, with all of a first row that is on one line."""
    text = file.read(_BLOCK) + file.readline(MAX_ROW_CHARACTERS) + file.read(_BLOCK)
    file.seek(0)
    return text


def _first_two_members(file: TextIO, start: int) -> list[tuple[str, Record]]:
    """Those of the file's object, or none if they cannot be read."""
    # The file may still turn out to be JSON Lines of any size, so at most as much is read as two rows can fill.
    most = 2 * (MAX_ROW_CHARACTERS + _BLOCK)
    for count in (most // 1024, most // 32, most):
        text = _first_characters(file, count)
        with contextlib.suppress(BrokenFile):
            return list(itertools.islice(_members(_Cursor(text, start)), 2))
        if len(text) < count:
            break
    return []


def _is_keyed_by_id(file: TextIO, start: int) -> bool:
    """Whether the first two members of the file's object are rows of the same kind, and are not columns of one row."""
    members = _first_two_members(file, start)
    columns_of_rows = []
    for key, entry in members:
        if not isinstance(entry.value, dict) or tidy(key) in COLUMNS:
            return False
        columns_of_rows.append(set(entry.value))
    return bool(members) and bool(set.intersection(*columns_of_rows))


def read(file: TextIO, limit: int | None = MAX_WHOLE_FILE_BYTES, skipped: int = 0) -> Iterator[Record]:
    """The rows of a JSON file. Its content decides the layout, because .json and .jsonl are each used for all.

    `limit` is the most bytes of text that may be read whole. For `skipped`, see `lines`.
    """
    if _TWO_ROWS_ON_TWO_LINES.match(_past_the_first_line(file)):
        return lines(file, skipped)
    start = _first_characters(file, _BLOCK)
    if opening := re.match(r"\s*\[", start):
        return _values(_Cursor(_whole_text(file, limit), opening.end()), in_list=True)
    if opening := _WRAPPED.match(start):
        return _values(_Cursor(_whole_text(file, limit), opening.end()), in_list=True, wrapped=True)
    opening = re.match(r"\s*\{", start)
    if opening and _is_keyed_by_id(file, opening.end()):
        members = _members(_Cursor(_whole_text(file, limit), opening.end()))
        return (entry for _, entry in members)
    if re.match(r"\s*\{ *\n", start):  # These are indented objects, one after another.
        return _values(_Cursor(_whole_text(file, limit), 0), in_list=False)
    # What remains is JSON Lines with a single row, or with a fault in its first two lines.
    return lines(file, skipped)
