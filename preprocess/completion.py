"""A prompt and its completion, as they stand: nothing is put between them."""

from .fields import Format, Message, Prompt, Row, optional_text, required
from .turns import text_or_messages, with_system

PROMPT = ("question", "instruction", "query", "input", "context")
ANSWER = ("response", "answer", "output")
OPTIONAL = {"system": ("system_prompt",), "tools": ()}


def prompt(row: Row) -> str | list[Message]:
    """The row's prompt, after its system text."""
    value = text_or_messages(required(row, "prompt"), "prompt")
    if isinstance(value, list):
        return with_system(value, row)
    return Prompt.of(value, [{"role": "user", "content": value}], optional_text(row, "system"))


def convert(row: Row) -> Row:
    """Make a prompt and a completion of the row."""
    return {"prompt": prompt(row), "completion": required(row, "completion"), "tools": row.get("tools")}


FORMAT = Format(
    "completion",
    convert,
    required={"prompt": PROMPT, "completion": ANSWER},
    optional=OPTIONAL,
)
