"""Excel workbooks. A sheet gives the same rows as the CSV file that Excel would save of it, without number formats."""

import contextlib
import datetime
import itertools
import re
import zipfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from zerotune import console
from zerotune.data.read import tables
from zerotune.data.read.records import Record
from zerotune.errors import UserError, ZerotuneError, first_line
from zerotune.preprocess.fields import BadRow

_MAX_BYTES = 1 << 30
_SHOWN_ROWS = 5
# These are values of `data_type` in openpyxl's cells.
_FORMULA = "f"
_NUMBER_OR_EMPTY = "n"
_ERROR = "e"


@contextlib.contextmanager
def _opened(path: Path, as_values: bool = True) -> Iterator[Any]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:  # openpyxl keeps all of a workbook's text in memory.
            if sum(member.file_size for member in archive.infolist()) > _MAX_BYTES:
                raise UserError(f"{path} is over the limit of 1 GiB when unpacked. Save it as CSV.")
        with contextlib.closing(openpyxl.load_workbook(path, read_only=True, data_only=as_values)) as workbook:
            yield workbook
    except ZerotuneError:
        raise
    except Exception as error:  # A damaged workbook fails in the ZIP reader, in the XML parser or in openpyxl.
        raise UserError(f"cannot read {path} as an Excel workbook: {first_line(error)}") from None


def _cells(sheet: Any) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # The size that a file states may be wrong, or be that of the whole grid.
    return sheet.iter_rows()


def _is_empty(sheet: Any) -> bool:
    cells = itertools.chain.from_iterable(_cells(sheet))
    return all(cell.value is None for cell in cells)


def sheet_names(path: Path) -> list[str]:
    """The visible sheets that are not empty."""
    with _opened(path) as workbook:
        return [sheet.title for sheet in workbook.worksheets if sheet.sheet_state == "visible" and not _is_empty(sheet)]


def _text(value: object) -> str:
    from openpyxl.utils.escape import unescape

    if isinstance(value, str):
        # Excel stores a control character as an escape such as _x000D_.
        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, float):
        return f"{value:.15g}"  # Excel shows no more digits, so 0.1 + 0.2 is 0.3.
    if isinstance(value, bool):
        return str(value).upper()
    if value is None:
        return ""
    return str(value)


def _texts(row: tuple[Any, ...]) -> list[str]:
    return [_text(cell.value) for cell in row]


def _problem(row: tuple[Any, ...], as_typed: tuple[Any, ...]) -> str | None:
    """Why the row cannot be used: its last cell that shows an error, or else its last formula without a result."""
    problem = None
    for cell, typed in zip(row, as_typed, strict=True):
        if typed.data_type == _FORMULA and cell.value is None and cell.data_type == _NUMBER_OR_EMPTY:
            problem = f"cell {typed.coordinate} is a formula without a stored result (save the file in Excel)"
    for cell in row:
        if cell.data_type == _ERROR:
            problem = f"cell {cell.coordinate} shows {cell.value}"
    return problem


def _hidden_rows(sheet: Any) -> set[int]:
    """The numbers of the rows that are hidden or filtered out. openpyxl drops this when it streams a sheet."""
    hidden = set()
    number = 0
    with sheet._get_source() as source:
        for _, element in ElementTree.iterparse(source):
            if element.tag.endswith("}row"):
                number = int(element.get("r", number + 1))
                if element.get("hidden") in ("1", "true"):
                    hidden.add(number)
                element.clear()
    return hidden


def _refuse_pictures(path: Path) -> None:
    """A picture lies on a sheet, and is in none of its cells' values. A single one is taken for a logo."""
    pictures = 0
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if re.fullmatch(r"xl/drawings/[^/]+\.xml", name):
                pictures += len(re.findall(rb"<(?:\w+:)?pic[ >]", archive.read(name)))
    if pictures > 1:
        raise UserError(
            f"{path} has {pictures:,} pictures, and only text can be trained on. If no answer depends on them, save "
            "the sheet as CSV."
        )


def read(
    path: Path, name: str, known: Collection[str], remark: Callable[[str], None], only_cells: bool
) -> Iterator[Record]:
    """The rows of one sheet. A cell that shows an error, such as #NAME?, has lost what was typed into it.

    With `only_cells`, neither hidden rows nor pictures are looked for.
    """
    # openpyxl gives either the cells' results or their formulas, so the workbook is opened twice.
    with _opened(path) as workbook, _opened(path, as_values=False) as formulas:
        sheet = workbook[name]
        _, above = tables.find_header({",": map(_texts, _cells(sheet))}, known)
        problems: dict[int, str] = {}

        def rows() -> Iterator[tuple[int, list[str], int]]:
            header_width = 0
            for line, (row, as_typed) in enumerate(zip(_cells(sheet), _cells(formulas[name]), strict=True), 1):
                problem = _problem(row, as_typed)
                if problem:
                    problems[line] = problem
                cells = _texts(row)
                if line == above + 1:
                    header_width = len(cells)
                # A workbook does not store the empty cells at the end of a row.
                missing = [""] * (header_width - len(cells))
                yield line, cells + missing, len(cells)

        hidden = set()
        if not only_cells:
            _refuse_pictures(path)
            hidden = _hidden_rows(sheet)
        left_out = sorted(number for number in hidden if number > above + 1)
        if left_out:
            remark(
                f"left out {console.counted(len(left_out), 'hidden row')} of the sheet, at line "
                f"{console.some(left_out[:_SHOWN_ROWS], len(left_out))} "
                "(to train on them, unhide them or clear the filter)"
            )
        for entry in tables.records(rows(), above, ",", remark):
            if entry.line in hidden:
                continue
            if entry.line in problems:
                yield Record(entry.line, BadRow(problems.pop(entry.line)))
            else:
                yield entry
