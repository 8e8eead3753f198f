"""Check what a preprocessor returned, and bring its five shapes into one."""

from typing import Any, Literal, NamedTuple

from .fields import TEMPLATE_KWARGS, BadRow, Message, Prompt, Row, as_text, kind
from .labelled import as_label
from .turns import from_json, messages, text_or_messages, tool_schemas

Kind = Literal["single", "pair", "labelled"]
Content = str | list[Message]
"""A prompt or an answer."""

SHAPES: dict[frozenset[str], Kind] = {
    frozenset({"prompt", "completion"}): "single",
    frozenset({"messages"}): "single",
    frozenset({"text"}): "single",
    frozenset({"prompt", "chosen", "rejected"}): "pair",
    frozenset({"prompt", "completion", "label"}): "labelled",
}


class ParsedRow(NamedTuple):
    """A prompt, which never counts in the loss, and one or two answers. All are strings, or all are message lists."""

    kind: Kind
    prompt: Any
    answers: list[Any]
    tools: list[Row]
    label: bool | None = None
    template_kwargs: Row | None = None


def as_turns(value: str | list[Message], role: str) -> list[Message]:
    """The value as a list of messages. Plain text becomes one message with this role."""
    if isinstance(value, Prompt):
        return value.turns
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def _template_kwargs(value: object) -> Row | None:
    kwargs = from_json(value, TEMPLATE_KWARGS) if value == value else None  # pandas writes a missing value as NaN.
    if kwargs and not isinstance(kwargs, dict):
        raise BadRow(f"field '{TEMPLATE_KWARGS}' is {kind(kwargs)}, not an object")
    # Arrow gives each row every key that any row has, with null for those that it lacked.
    return {str(name): one for name, one in kwargs.items() if one is not None} if kwargs else None


def parse_row(example: object, chat: bool) -> ParsedRow:
    """Check a preprocessor's result. With `chat`, or if any part is a message, strings become turns."""
    if not isinstance(example, dict):
        raise BadRow(f"the preprocessor returned {kind(example)}, not a dict or a list of dicts")
    shape = SHAPES.get(frozenset(example) - {"tools", TEMPLATE_KWARGS})
    if shape is None:
        wanted = "; ".join(", ".join(sorted(keys)) for keys in SHAPES)
        raise BadRow(
            f"the preprocessor returned the keys {', '.join(map(str, example))}. It must return one of: {wanted}"
        )
    tools = tool_schemas(example["tools"]) if example.get("tools") else []
    kwargs = _template_kwargs(example.get(TEMPLATE_KWARGS))
    if "text" in example:
        return ParsedRow(shape, None, [as_text(example["text"], "text")], [])
    if "messages" in example:
        return ParsedRow(shape, [], [messages(example["messages"], "messages")], tools, None, kwargs)
    prompt = [] if example["prompt"] == [] else text_or_messages(example["prompt"], "prompt")
    names = ("chosen", "rejected") if shape == "pair" else ("completion",)
    answers = [text_or_messages(example[name], name) for name in names]
    if chat or tools or not all(isinstance(part, str) for part in (prompt, *answers)):
        prompt, answers = as_turns(prompt, "user"), [as_turns(answer, "assistant") for answer in answers]
        # An answer may repeat its prompt.
        answers = [answer[len(prompt) :] if answer[: len(prompt)] == prompt else answer for answer in answers]
    return ParsedRow(shape, prompt, answers, tools, as_label(example["label"]) if shape == "labelled" else None, kwargs)
