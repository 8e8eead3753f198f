"""Unpaired feedback: any format with one answer, and a `label` that says whether the answer is good."""

from dataclasses import replace

from .fields import BadRow, Format, Row, required

_LABELS = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "good", "desirable"), True),
    **dict.fromkeys(("false", "0", "0.0", "-1", "-1.0", "no", "bad", "undesirable"), False),
}


def as_label(value: object) -> bool:
    """Whether a label, in any of its usual spellings, means desirable."""
    label = _LABELS.get(str(value).strip().lower())
    if label is None:
        raise BadRow(f"field 'label' is {value!r:.40}, not true or false (to ignore it, pass --columns label=)")
    return label


def of(base: Format) -> Format:
    """The format that is `base` with a label column added."""

    def convert(row: Row) -> Row:
        example = base.convert(row)
        if turns := example.pop("messages", None):
            example |= {"prompt": turns[:-1], "completion": turns[-1:]}
        return example | {"label": required(row, "label")}

    return replace(
        base, name=f"labelled_{base.name}", convert=convert, required={**base.required, "label": ("kto_tag",)}
    )
