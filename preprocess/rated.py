"""Any format with one answer, and a number that rates it, as in HelpSteer."""

from dataclasses import replace

from .fields import Format, Row, as_number, required

RATING = ("score", "helpfulness", "overall_score", "overall_rating", "reward")


def of(base: Format) -> Format:
    """The format that is `base` with a rating column added."""

    def convert(row: Row) -> Row:
        return base.convert(row) | {"rating": as_number(required(row, "rating"), "rating")}

    return replace(base, name=f"rated_{base.name}", convert=convert, required={**base.required, "rating": RATING})
