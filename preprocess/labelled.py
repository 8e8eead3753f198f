"""Unpaired feedback: any format with one answer, and a `label` that says whether the answer is good."""

from dataclasses import replace

from .fields import Format, Row, required
from .shapes import as_label, split_last_answer


def of(base: Format) -> Format:
    """The format that is `base` with a label column added."""

    def convert(row: Row) -> Row:
        return split_last_answer(base.convert(row)) | {"label": as_label(required(row, "label"))}

    return replace(
        base, name=f"labelled_{base.name}", convert=convert, required={**base.required, "label": ("kto_tag",)}
    )
