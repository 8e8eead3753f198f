"""Plain `text`, all of which is learned."""

from .fields import Format, Row, text


def convert(row: Row) -> Row:
    return {"text": text(row, "text")}


FORMAT = Format("text", convert, required={"text": ()})
