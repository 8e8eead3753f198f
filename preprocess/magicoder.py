"""Magicoder: `problem` and `solution`, laid out as Alpaca."""

from . import alpaca
from .fields import Format, Row, text


def convert(row: Row) -> Row:
    """Make a prompt and a completion of the row."""
    return {"prompt": alpaca.prompt({"instruction": text(row, "problem")}), "completion": text(row, "solution")}


FORMAT = Format("magicoder", convert, required={"problem": (), "solution": ()}, has_headings=True)
