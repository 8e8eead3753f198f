"""Excel workbooks. A sheet gives the same rows as the CSV file that Excel would save of it, without number formats."""

import contextlib
import datetime
import zipfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from zerotune.data.read import tables
from zerotune.data.read.records import Record
from zerotune.errors import UserError, ZerotuneError, first_line
from zerotune.preprocess.fields import BadRow

_MAX_BYTES = 1 << 30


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


def sheet_names(path: Path) -> list[str]:
    """The visible sheets that are not empty."""
    with _opened(path) as workbook:
        visible = (sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible")
        return [
            sheet.title for sheet in visible if any(cell.value is not None for row in _cells(sheet) for cell in row)
        ]


def _text(value: object) -> str:
    from openpyxl.utils.escape import unescape

    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, float):
        return f"{value:.15g}"  # Excel shows no more digits, so 0.1 + 0.2 is 0.3.
    return "" if value is None else str(value).upper() if isinstance(value, bool) else str(value)


def read(path: Path, name: str, known: Collection[str], remark: Callable[[str], None]) -> Iterator[Record]:
    """The rows of one sheet. A cell that shows an error, such as #NAME?, has lost what was typed into it."""
    with _opened(path) as workbook, _opened(path, as_values=False) as formulas:
        sheet, errors = workbook[name], dict[int, str]()
        _, above = tables.find_header({",": ([_text(cell.value) for cell in row] for row in _cells(sheet))}, known)

        def rows() -> Iterator[tuple[int, list[str], int]]:
            width = 0
            for line, (row, typed) in enumerate(zip(_cells(sheet), _cells(formulas[name]), strict=True), 1):
                errors.update(
                    (line, f"cell {formula.coordinate} is a formula without a stored result (save the file in Excel)")
                    for cell, formula in zip(row, typed, strict=True)
                    if formula.data_type == "f" and cell.value is None and cell.data_type == "n"
                )
                errors.update(
                    (line, f"cell {cell.coordinate} shows {cell.value}") for cell in row if cell.data_type == "e"
                )
                cells = [_text(cell.value) for cell in row]
                width = len(cells) if line == above + 1 else width
                yield line, cells + [""] * (width - len(cells)), len(cells)

        for entry in tables.records(rows(), above, ",", remark):
            yield Record(entry.line, BadRow(errors.pop(entry.line))) if entry.line in errors else entry
