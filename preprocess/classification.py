"""A `text` and the `label` of its class, as in IMDB and AG News."""

from .fields import Format, Row, required, text


def convert(row: Row) -> Row:
    """Make a text and a label of the row."""
    return {"text": text(row, "text"), "label": required(row, "label")}


FORMAT = Format("classification", convert, required={"text": (), "label": ("labels",)})
