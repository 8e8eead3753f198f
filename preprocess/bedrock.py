"""Amazon Bedrock's conversations: `messages` of untyped parts, with `system` and `toolConfig`."""

from . import messages
from .fields import BadRow, Format, Row
from .turns import from_json, tool_schemas


def convert(row: Row) -> Row:
    """Make a conversation of the row."""
    config = from_json(row.get("toolconfig"), "toolconfig") or {}
    if not isinstance(config, dict):
        raise BadRow("field 'toolconfig' is not an object with 'tools'")
    tools = [
        tool["function"]["toolSpec"] for tool in tool_schemas(config.get("tools")) if "toolSpec" in tool["function"]
    ]
    return messages.convert(row | {"tools": tools})


FORMAT = Format(
    "bedrock",
    convert,
    required={"messages": ()},
    optional={"system": (), "toolconfig": ("tool_config",), "schemaversion": ()},
    accepts=lambda columns: any(name in columns for name in ("schemaversion", "toolconfig", "tool_config")),
)
