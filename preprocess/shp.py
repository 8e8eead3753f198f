"""Stanford Human Preferences: a post in `history`, two comments, and `labels`, which is 1 if A is preferred."""

from .fields import Format, Row, required, text, zero_or_one


def convert(row: Row) -> Row:
    """Make a prompt, a chosen answer and a rejected answer of the row."""
    if zero_or_one(row, "labels"):
        chosen = required(row, "human_ref_a")
        rejected = required(row, "human_ref_b")
    else:
        chosen = required(row, "human_ref_b")
        rejected = required(row, "human_ref_a")
    return {"prompt": text(row, "history"), "chosen": chosen, "rejected": rejected}


FORMAT = Format("shp", convert, required={"history": (), "human_ref_a": (), "human_ref_b": (), "labels": ()})
