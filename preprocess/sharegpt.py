"""ShareGPT: `conversations` of `from` and `value`, where a turn may be a `function_call` or an `observation`."""

from .fields import Format, Row, required
from .turns import messages, with_system


def convert(row: Row) -> Row:
    """Make a conversation of the row."""
    turns = messages(required(row, "conversations"), "conversations")
    return {"messages": with_system(turns, row), "tools": row.get("tools")}


FORMAT = Format(
    "sharegpt",
    convert,
    required={"conversations": ("conversation",)},
    optional={"system": ("system_prompt",), "tools": ()},
)
