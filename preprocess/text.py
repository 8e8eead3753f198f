"""Plain `text`, all of which counts in the loss."""

from .fields import Format, Row, text


def convert(row: Row) -> Row:
    """Make a document of the row."""
    return {"text": text(row, "text")}


FORMAT = Format("text", convert, required={"text": ()})
