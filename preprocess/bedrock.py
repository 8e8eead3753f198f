"""Amazon Bedrock's conversations: `messages` of untyped parts, with `system` and `toolConfig`."""

from . import messages
from .fields import BadRow, Format, Row
from .turns import from_json, tool_schemas


def convert(row: Row) -> Row:
    """Make a conversation of the row."""
    config = from_json(row.get("toolconfig"), "toolconfig") or {}
    if not isinstance(config, dict):
        raise BadRow("field 'toolconfig' is not an object with 'tools'")
    tools = []
    for tool in tool_schemas(config.get("tools")):
        # The list may also hold entries that are not tools, such as a cachePoint.
        if "toolSpec" in tool["function"]:
            tools.append(tool["function"]["toolSpec"])
    return messages.convert(row | {"tools": tools})


FORMAT = Format(
    "bedrock",
    convert,
    required={"messages": ()},
    optional={"system": (), "toolconfig": ("tool_config",), "schemaversion": ()},
    # Without one of these columns, the row is an ordinary `messages` row.
    accepts=lambda columns: any(name in columns for name in ("schemaversion", "toolconfig", "tool_config")),
)
