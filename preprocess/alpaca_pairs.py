"""`chosen` and `rejected` after Alpaca's `instruction` and `input`."""

from . import alpaca, pairs
from .fields import Format, Row, required


def convert(row: Row) -> Row:
    """Make a prompt, a chosen answer and a rejected answer of the row."""
    return {"prompt": alpaca.prompt(row), "chosen": required(row, "chosen"), "rejected": required(row, "rejected")}


FORMAT = Format(
    "alpaca_pairs", convert, required={"instruction": (), **pairs.SIDES}, optional=alpaca.OPTIONAL, has_headings=True
)
