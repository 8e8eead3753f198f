"""Vertex AI's `contents`, with `systemInstruction` and `tools`, and for preference tuning scored `completions`."""

from . import rated_lists
from .fields import Format, Row, required
from .turns import from_json, messages


def convert(row: Row) -> Row | list[Row]:
    """Make a conversation of the row, or a rated answer of each of its completions."""
    turns, system = messages(required(row, "contents"), "contents"), row.get("systeminstruction")
    if system:
        system = from_json(system, "systeminstruction") if str(system).lstrip().startswith("{") else system
        given = system if isinstance(system, dict) else {"content": system}
        turns = messages([given | {"role": "system"}], "systeminstruction") + turns
    if row.get("completions"):
        return rated_lists.convert({"prompt": turns, "answers": row["completions"], "tools": row.get("tools")})
    return {"messages": turns, "tools": row.get("tools")}


FORMAT = Format(
    "vertex",
    convert,
    required={"contents": ()},
    optional={"systeminstruction": ("system_instruction",), "tools": (), "completions": ()},
)
