"""Vertex AI's `contents`, with `systemInstruction` and `tools`, and for preference tuning scored `completions`."""

from . import rated_lists
from .fields import Format, Row, required
from .turns import from_json, messages


def convert(row: Row) -> Row | list[Row]:
    """Make a conversation of the row, or a rated answer of each of its completions."""
    turns = messages(required(row, "contents"), "contents")
    system = row.get("systeminstruction")
    if system:
        # The instruction is plain text or an object with parts, which a table holds as JSON text.
        if str(system).lstrip().startswith("{"):
            system = from_json(system, "systeminstruction")
        if not isinstance(system, dict):
            system = {"content": system}
        turns = messages([system | {"role": "system"}], "systeminstruction") + turns
    if row.get("completions"):
        return rated_lists.convert({"prompt": turns, "answers": row["completions"], "tools": row.get("tools")})
    return {"messages": turns, "tools": row.get("tools")}


FORMAT = Format(
    "vertex",
    convert,
    required={"contents": ()},
    optional={"systeminstruction": ("system_instruction",), "tools": (), "completions": ()},
)
