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
from typing import TextIO

from zerotune.data.read.records import MAX_ROW_CHARACTERS, TOO_LARGE, BrokenFile, Padding, Record, record
from zerotune.preprocess.detect import tidy
from zerotune.preprocess.fields import BadRow, Row
from zerotune.preprocess.turns import is_message

DELIMITERS = ",\t;|"
_HEADER_WITHIN = 20
_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value)["']\s*:""")


def find_header(readings: Mapping[str, Iterable[list[str]]], known: Collection[str]) -> tuple[str, int]:
    """The delimiter, and how many rows are above the header: the first row to name the most columns that we know.

    `readings` are the first rows, as each delimiter would split them.
    """
    candidates = []
    for delimiter, rows in readings.items():
        with contextlib.suppress(csv.Error):
            for above, cells in enumerate(itertools.islice(rows, _HEADER_WITHIN)):
                names = {tidy(cell) for cell in cells if len(cell) < 100} - {""}
                if names and not delimiter.join(cells).lower().startswith("sep="):
                    candidates.append((len(names & set(known)), above, len(names), delimiter))
    if not candidates:
        return ",", 0
    best = max(candidates, key=lambda found: (found[0], -found[1], found[2]))
    top = [found for found in candidates if found[1] == min(other[1] for other in candidates)]
    if best[0] <= 1 and best[2] <= max(found[2] for found in top):  # One known word does not make a row the header.
        best = max(top)
    return best[3] if best[2] > 1 else ",", best[1]


def _is_turn(value: Row) -> bool:
    if not is_message(value):
        return False
    content = value.get("content", value.get("value"))
    return isinstance(content, str | list) or "tool_calls" in value


def _cell(name: str, text: str) -> object:
    """Parse a cell that holds a conversation or an assistant's message, as JSON or as pandas prints it."""
    if not _MESSAGES.match(text):
        return text
    for parse in (json.loads, ast.literal_eval, lambda text: ast.literal_eval(text.replace("}\n {", "}, {"))):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(text)
            if isinstance(value, list):
                return value if all(map(_is_turn, value)) else text
            return value if _is_turn(value) and value.get("role", value.get("from")) in ("assistant", "gpt") else text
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
        while line := self.file.readline(MAX_ROW_CHARACTERS + 2):
            self.characters += len(line)
            if self.characters > MAX_ROW_CHARACTERS + 1:
                raise csv.Error(TOO_LARGE)
            yield line


def _row(header: list[str], cells: list[str], line: int) -> Record:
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


def records(
    rows: Iterator[tuple[int, list[str], int]], above: int, delimiter: str, remark: Callable[[str], None]
) -> Iterator[Record]:
    """The records of rows that each come as their line, their cells and their number of characters."""
    if titles := [cells for _, cells, _ in itertools.islice(rows, above) if any(cells)]:
        remark(f"skipped {len(titles)} rows above the header, from {delimiter.join(titles[0])[:60]!r}")
    header = [name.strip() for name in next((cells for _, cells, _ in rows), [])]
    names = [tidy(name) for name in header if name]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise BrokenFile(f"the header has two columns named {repeated[0]}. Rename one")
    padding, repeats = Padding(), 0
    for line, cells, characters in rows:
        stripped = list(map(str.strip, cells))
        if stripped == header and (repeats := repeats + 1) <= 5:
            remark(f"skipped the header where it is repeated, on line {line}")
        if stripped == header or not any(stripped):
            padding.skip(1, characters, line)
        else:
            padding.found_row()
            yield _row(header, [delimiter.join(cells)] if len(header) == 1 else cells, line)


def _csv_rows(file: TextIO, delimiter: str, spaced: bool) -> Iterator[tuple[int, list[str], int]]:
    lines, line = _BoundedLines(file), 1
    rows = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=spaced)
    try:
        for cells in rows:
            yield line, cells, lines.characters
            line, lines.characters = rows.line_num + 1, 0
    except csv.Error as error:
        if "limit" in str(error):
            raise BrokenFile(f"line {line}: {TOO_LARGE}, or a quote is never closed") from None
        raise BrokenFile(
            f'line {line}: a double quote is not closed, or not doubled inside a cell as "" ({error})'
        ) from None


def read(file: TextIO, known: Collection[str], remark: Callable[[str], None]) -> Iterator[Record]:
    """The rows of a table. `known` are column names by which to find its header, and `remark` takes notices."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    start = file.read(1 << 16)
    file.seek(0)
    readings = {one: csv.reader(io.StringIO(start), delimiter=one, skipinitialspace=True) for one in DELIMITERS}
    delimiter, above = find_header(readings, known)
    # Where every delimiter in the header is followed by a space, that space is part of the delimiter.
    first = next(itertools.islice(csv.reader(io.StringIO(start), delimiter=delimiter), above, None), [])
    spaced = len(first) > 1 and all(cell.startswith(" ") and not cell.endswith(" ") for cell in first[1:])
    return records(_csv_rows(file, delimiter, spaced), above, delimiter, remark)
