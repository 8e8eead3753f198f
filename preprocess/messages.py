"""OpenAI's conversations: `messages` of `role` and `content`, with optional `tools`."""

from .fields import Format, Row, required
from .turns import messages, with_system


def convert(row: Row) -> Row:
    """Make a conversation of the row."""
    return {"messages": with_system(messages(required(row, "messages"), "messages"), row), "tools": row.get("tools")}


FORMAT = Format(
    "messages", convert, required={"messages": ()}, optional={"system": ("system_prompt",), "tools": ("functions",)}
)
