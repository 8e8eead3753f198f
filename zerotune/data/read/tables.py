"""CSV and TSV files as spreadsheets save them. Every cell stays text: NA, None and 007 are what was typed."""

import ast
import contextlib
import csv
import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TextIO

from zerotune import console
from zerotune.data.read.records import MAX_ROW_CHARACTERS, TOO_LARGE, BrokenFile, Padding, Record, record
from zerotune.preprocess.detect import tidy
from zerotune.preprocess.fields import BadRow, Row
from zerotune.preprocess.turns import is_message

DELIMITERS = ",\t;|"
_HEADER_WITHIN = 20
_SNIFFED_CHARACTERS = 1 << 16
_LONGEST_COLUMN_NAME = 99
_LISTED_REPEATS = 5
_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value)["']\s*:""")


class _Candidate(NamedTuple):
    """A row that may be the header, as one delimiter splits it."""

    known_names: int
    rows_above: int
    names: int
    delimiter: str


def find_header(readings: Mapping[str, Iterable[list[str]]], known: Collection[str]) -> tuple[str, int]:
    """The delimiter, and how many rows are above the header: the first row to name the most columns that we know.

    `readings` are the first rows, as each delimiter would split them.
    """
    candidates = []
    for delimiter, rows in readings.items():
        with contextlib.suppress(csv.Error):
            for above, cells in enumerate(itertools.islice(rows, _HEADER_WITHIN)):
                names = {tidy(cell) for cell in cells if len(cell) <= _LONGEST_COLUMN_NAME} - {""}
                # A line such as "sep=;" tells Excel the delimiter, and is no header.
                if names and not delimiter.join(cells).lower().startswith("sep="):
                    candidates.append(_Candidate(len(names & set(known)), above, len(names), delimiter))
    if not candidates:
        return ",", 0
    best = max(candidates, key=lambda candidate: (candidate.known_names, -candidate.rows_above, candidate.names))
    top_row = min(candidate.rows_above for candidate in candidates)
    topmost = [candidate for candidate in candidates if candidate.rows_above == top_row]
    # One known word does not make a row the header, unless the row is also wider than the top one.
    if best.known_names <= 1 and best.names <= max(candidate.names for candidate in topmost):
        best = max(topmost)
    if best.names == 1:  # A header of one column says nothing about the delimiter.
        return ",", best.rows_above
    return best.delimiter, best.rows_above


def _is_turn(value: Row) -> bool:
    if not is_message(value):
        return False
    content = value.get("content", value.get("value"))
    return isinstance(content, str | list) or "tool_calls" in value


def _is_assistant_turn(value: Row) -> bool:
    return _is_turn(value) and value.get("role", value.get("from")) in ("assistant", "gpt")


def _parse_numpy_array(text: str) -> Any:
    """NumPy prints an array of objects with line breaks where a list has commas."""
    return ast.literal_eval(text.replace("}\n {", "}, {"))


def _cell(name: str, text: str) -> object:
    """Parse a cell that holds a conversation or an assistant's message, as JSON or as pandas prints it."""
    if not _MESSAGES.match(text):
        return text
    for parse in (json.loads, ast.literal_eval, _parse_numpy_array):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(text)
            if isinstance(value, list):
                return value if all(map(_is_turn, value)) else text
            return value if _is_assistant_turn(value) else text
    if text.lstrip().startswith("[") and re.search("""["'](user|human|assistant|gpt)["']""", text):
        raise BadRow(f"field '{name}' looks like a list of messages, and is not valid JSON")
    return text


class _BoundedLines:
    """A file's lines for `csv.reader`, whose own limit is on a cell, while a row may have any number of cells."""

    def __init__(self, file: TextIO) -> None:
        self.file = file
        self.characters = 0
        """The number of characters that the current row has taken so far."""

    def __iter__(self) -> Iterator[str]:
        while True:
            # There is room for the line break, and for one more character, which shows that the row is too large.
            line = self.file.readline(MAX_ROW_CHARACTERS + 2)
            if not line:
                return
            self.characters += len(line)
            if self.characters > MAX_ROW_CHARACTERS + 1:
                raise csv.Error(TOO_LARGE)
            yield line


def _row(header: list[str], cells: list[str], line: int) -> Record:
    # A spreadsheet may save empty columns to the right of the last named one.
    width = max(index for index, name in enumerate(header) if name) + 1
    if len(cells) < width or any(cell.strip() for cell in cells[width:]):
        problem = f"the row has {len(cells)} cells and the header {width}"
        return Record(
            line, BadRow(f"{problem}; a cell that holds the delimiter or a line break must be in double quotes")
        )
    try:
        return record(line, {name: _cell(name, cell) for name, cell in zip(header, cells, strict=False) if name})
    except BadRow as error:
        return Record(line, error)


def _header(rows: Iterator[tuple[int, list[str], int]]) -> list[str]:
    """Take the next row as the header."""
    _, cells, _ = next(rows, (0, [], 0))
    header = [name.strip() for name in cells]
    counts = Counter(tidy(name) for name in header if name)
    for name, count in counts.items():
        if count > 1:
            raise BrokenFile(f"the header has two columns named {name}. Rename one")
    return header


def records(
    rows: Iterator[tuple[int, list[str], int]], above: int, delimiter: str, remark: Callable[[str], None]
) -> Iterator[Record]:
    """The records of rows that each come as their line, their cells and their number of characters."""
    titles = [cells for _, cells, _ in itertools.islice(rows, above) if any(cells)]
    if titles:
        remark(
            f"skipped {console.counted(len(titles), 'row')} above the header, from {delimiter.join(titles[0])[:60]!r}"
        )
    header = _header(rows)
    padding = Padding()
    repeats = 0
    for line, cells, characters in rows:
        stripped = list(map(str.strip, cells))
        if stripped == header:  # Files that were joined with `cat` each keep their header.
            repeats += 1
            if repeats <= _LISTED_REPEATS:
                remark(f"skipped the header where it is repeated, on line {line}")
        if stripped == header or not any(stripped):
            padding.skip(1, characters, line)
            continue
        padding.found_row()
        if not any(header):
            raise BrokenFile(f"line {line}: the header must be within the first {_HEADER_WITHIN} rows")
        if len(header) == 1:
            # With a single column, a delimiter is part of the text even without quotes.
            cells = [delimiter.join(cells)]
        yield _row(header, cells, line)


def _csv_rows(file: TextIO, delimiter: str, spaced: bool) -> Iterator[tuple[int, list[str], int]]:
    lines = _BoundedLines(file)
    rows = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=spaced)
    line = 1
    try:
        for cells in rows:
            yield line, cells, lines.characters
            # A quoted cell may span lines, so only the reader knows where the next row starts.
            line = rows.line_num + 1
            lines.characters = 0
    except csv.Error as error:
        if "limit" in str(error):
            raise BrokenFile(f"line {line}: {TOO_LARGE}, or a quote is never closed") from None
        raise BrokenFile(
            f'line {line}: a double quote is not closed, or not doubled inside a cell as "" ({error})'
        ) from None


def read(file: TextIO, known: Collection[str], remark: Callable[[str], None]) -> Iterator[Record]:
    """The rows of a table. `known` are column names by which to find its header, and `remark` takes notices."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    start = file.read(_SNIFFED_CHARACTERS)
    file.seek(0)
    readings = {}
    for delimiter in DELIMITERS:
        readings[delimiter] = csv.reader(io.StringIO(start), delimiter=delimiter, skipinitialspace=True)
    delimiter, above = find_header(readings, known)

    # Where every delimiter in the header is followed by a space, that space is part of the delimiter.
    first_rows = csv.reader(io.StringIO(start), delimiter=delimiter)
    header = next(itertools.islice(first_rows, above, None), [])
    spaced = len(header) > 1 and all(cell.startswith(" ") and not cell.endswith(" ") for cell in header[1:])
    return records(_csv_rows(file, delimiter, spaced), above, delimiter, remark)
