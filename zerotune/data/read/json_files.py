"""JSON arrays, JSON lines and objects keyed by id, a row at a time.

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

from zerotune.data.read.records import MAX_ROW_CHARACTERS, TOO_LARGE, BrokenFile, Padding, Record, record
from zerotune.preprocess import COLUMNS
from zerotune.preprocess.detect import tidy
from zerotune.preprocess.fields import TOO_DEEP, BadRow, Decimal

_DECODER = json.JSONDecoder(parse_float=Decimal, strict=False)
_GAP = re.compile(r"[\s,\ufeff]*")
_BLOCK = 1 << 16
_SCALAR = r'"\w+"\s*:\s*(?:"[^"\\]*"|[\w.+-]+)'
_WRAPPED = re.compile(rf'\s*\{{\s*(?:{_SCALAR}\s*,\s*)*"(?:data|rows|examples|train|instances)"\s*:\s*\[(?=\s*\{{)')
_WRAPPER_END = re.compile(rf"(?:{_SCALAR}[\s,]*)*\}}\s*")


def lines(file: TextIO) -> Iterator[Record]:
    """The rows of a JSON Lines file."""
    number, padding = 0, Padding()
    while line := file.readline(MAX_ROW_CHARACTERS + 2):
        number += 1
        if len(line) > MAX_ROW_CHARACTERS + 1:
            yield Record(number, BadRow(TOO_LARGE))
            while line and not line.endswith("\n"):
                line = file.readline(_BLOCK)
        elif line.isspace():
            padding.skip(1, len(line), number)
        else:
            padding.found_row()
            try:  # Files that were joined with `cat` each keep their byte order mark.
                yield record(number, _DECODER.decode(line.lstrip("\ufeff")))
            except RecursionError:
                yield Record(number, BadRow(TOO_DEEP))
            except ValueError as error:
                yield Record(number, BadRow(f"the line is not valid JSON ({getattr(error, 'msg', error)})"))


class _Window:
    """The unread part of a file, of which only a row's worth is in memory."""

    def __init__(self, file: TextIO, skip: int) -> None:
        self.file, self.at, self.padding = file, 0, Padding()
        self.line = 1 + file.read(skip).count("\n")
        self.text = ""

    def grow(self) -> bool:
        more = self.file.read(max(_BLOCK, len(self.text) - self.at))
        self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)

    def move_to(self, end: int) -> None:
        self.line += self.text.count("\n", self.at, end)
        self.at = end

    def next_character(self) -> str:
        while True:
            gap = _GAP.match(self.text, self.at)
            end = gap.end() if gap else self.at
            self.padding.skip(self.text.count("\n", self.at, end), end - self.at, self.line)
            self.move_to(end)
            if self.at < len(self.text) or not self.grow():
                return self.text[self.at : self.at + 1]

    def value(self) -> object:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
            except RecursionError:
                raise BrokenFile(f"line {self.line}: {TOO_DEEP}") from None
            except json.JSONDecodeError as error:
                line = self.line + self.text.count("\n", self.at, error.pos)
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if cut_short and len(self.text) - self.at > MAX_ROW_CHARACTERS:
                    raise BrokenFile(f"line {self.line}: {TOO_LARGE}") from None
                if not (cut_short and self.grow()):
                    raise BrokenFile(f"line {line}: not valid JSON ({error.msg})") from None
            except ValueError as error:
                raise BrokenFile(f"line {self.line}: {error}") from None
            else:
                self.move_to(end)
                self.padding.found_row()
                return value


def _values(window: _Window, in_list: bool, wrapped: bool = False) -> Iterator[Record]:
    while (character := window.next_character()) not in ("", "]"):
        yield record(window.line, window.value())
    if in_list and not character:
        raise BrokenFile(f"line {window.line}: the file ends before its list of rows is closed")
    window.move_to(window.at + in_list)
    window.next_character()
    window.grow()
    if not (_WRAPPER_END.fullmatch(window.text) if wrapped else not window.text):
        raise BrokenFile(f"line {window.line}: more follows the list of rows")


def _members(window: _Window) -> Iterator[tuple[str, Record]]:
    """The keys and values of an object whose opening brace has been read."""
    while window.next_character() == '"':
        key = str(window.value())
        if window.next_character() != ":":
            break
        window.move_to(window.at + 1)
        window.next_character()
        yield key, record(window.line, window.value())
    if window.next_character() != "}":
        raise BrokenFile(f"line {window.line}: not valid JSON, or the file ends before its object of rows is closed")
    window.move_to(window.at + 1)
    if window.next_character():
        raise BrokenFile(f"line {window.line}: more follows the object of rows")


def _is_keyed_by_id(file: TextIO, skip: int) -> bool:
    """Whether the first two members of the file's object are rows of the same kind, and are not columns of one row."""
    first: list[tuple[str, Record]] = []
    with contextlib.suppress(BrokenFile):
        first = list(itertools.islice(_members(_Window(file, skip)), 2))
    file.seek(0)
    rows = [set(entry.value) for key, entry in first if isinstance(entry.value, dict) and tidy(key) not in COLUMNS]
    return bool(first) and len(rows) == len(first) and bool(set.intersection(*rows))


def _has_a_row_per_line(file: TextIO) -> bool:
    start = file.read(MAX_ROW_CHARACTERS + _BLOCK)
    file.seek(0)
    return bool(re.match(r"\s*(\{.*\}[^\S\n]*\n\s*\{|\[.*\][^\S\n]*\n\s*\[)", start))


def read(file: TextIO) -> Iterator[Record]:
    """The rows of a JSON file. Its content decides the layout, because .json and .jsonl are each used for all."""
    start = file.read(_BLOCK)
    file.seek(0)
    if _has_a_row_per_line(file):
        return lines(file)
    if opening := re.match(r"\s*\[", start):
        return _values(_Window(file, opening.end()), in_list=True)
    if opening := _WRAPPED.match(start):
        return _values(_Window(file, opening.end()), in_list=True, wrapped=True)
    if (opening := re.match(r"\s*\{", start)) and _is_keyed_by_id(file, opening.end()):
        return (entry for _, entry in _members(_Window(file, opening.end())))
    if re.match(r"\s*\{ *\n", start):  # These are indented objects, one after another.
        return _values(_Window(file, 0), in_list=False)
    return lines(file)
