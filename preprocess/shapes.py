"""Check what a preprocessor returned, and bring its five shapes into one."""

from typing import Any, NamedTuple

from .fields import BadRow, Message, Prompt, Row, as_text, kind
from .labelled import as_label
from .turns import messages, text_or_messages, tool_schemas

SHAPES = {
    frozenset({"prompt", "completion"}): "single",
    frozenset({"messages"}): "single",
    frozenset({"text"}): "single",
    frozenset({"prompt", "chosen", "rejected"}): "pair",
    frozenset({"prompt", "completion", "label"}): "labelled",
}


class Sample(NamedTuple):
    """A prompt, which is never learned, and one or two answers. All are strings, or all are message lists."""

    kind: str
    prompt: Any
    answers: list[Any]
    tools: list[Row]
    label: bool | None = None


def as_turns(value: str | list[Message], role: str) -> list[Message]:
    if isinstance(value, Prompt):
        return value.turns
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def to_sample(example: object, chat: bool) -> Sample:
    """`chat` turns strings into user and assistant turns, as does a message anywhere in the example."""
    if not isinstance(example, dict):
        raise BadRow(f"the preprocessor returned {kind(example)}, not a dict")
    shape = SHAPES.get(frozenset(example) - {"tools"})
    if shape is None:
        wanted = "; ".join(", ".join(sorted(keys)) for keys in SHAPES)
        raise BadRow(
            f"the preprocessor returned the keys {', '.join(map(str, example))}. It must return one of: {wanted}"
        )
    tools = tool_schemas(example["tools"]) if example.get("tools") else []
    if "text" in example:
        return Sample(shape, None, [as_text(example["text"], "text")], [])
    if "messages" in example:
        return Sample(shape, [], [messages(example["messages"], "messages")], tools)
    prompt = [] if example["prompt"] == [] else text_or_messages(example["prompt"], "prompt")
    names = ("chosen", "rejected") if shape == "pair" else ("completion",)
    answers = [text_or_messages(example[name], name) for name in names]
    if chat or tools or not all(isinstance(part, str) for part in (prompt, *answers)):
        prompt, answers = as_turns(prompt, "user"), [as_turns(answer, "assistant") for answer in answers]
        # An answer may repeat its prompt.
        answers = [answer[len(prompt) :] if answer[: len(prompt)] == prompt else answer for answer in answers]
    return Sample(shape, prompt, answers, tools, as_label(example["label"]) if shape == "labelled" else None)
