"""OpenAI's preference layout: `input.messages`, `preferred_output` and `non_preferred_output`."""

from .fields import BadRow, Format, Row, required
from .turns import from_json, messages


def convert(row: Row) -> Row:
    """Make a prompt, a chosen answer and a rejected answer of the row."""
    request = from_json(required(row, "input"), "input")
    if not isinstance(request, dict):
        raise BadRow("field 'input' is not an object with 'messages'")
    return {
        "prompt": messages(request.get("messages"), "input.messages"),
        "chosen": messages(required(row, "preferred_output"), "preferred_output"),
        "rejected": messages(required(row, "non_preferred_output"), "non_preferred_output"),
        "tools": request.get("tools"),
    }


FORMAT = Format("openai_pairs", convert, required={"input": (), "preferred_output": (), "non_preferred_output": ()})
