"""PKU-SafeRLHF: two answers, with the index of the more helpful one and of the safer one."""

from . import completion
from .fields import REMARK, Format, Row, is_blank, required, zero_or_one


def convert(row: Row) -> Row:
    """Choose the more helpful answer, and remark on a row where the other is safer."""
    better = zero_or_one(row, "better_response_id")
    chosen = required(row, f"response_{better}")
    rejected = required(row, f"response_{1 - better}")
    is_less_safe = not is_blank(row.get("safer_response_id")) and zero_or_one(row, "safer_response_id") != better
    pair = {"prompt": completion.prompt(row), "chosen": chosen, "rejected": rejected}
    if is_less_safe:
        pair[REMARK] = "less_safe"
    return pair


FORMAT = Format(
    "saferlhf",
    convert,
    required={"prompt": (), "response_0": (), "response_1": (), "better_response_id": ()},
    optional={"safer_response_id": ()},
)
