"""Check what a preprocessor returned, and bring its shapes into one."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeGuard

from .class_labels import class_name, declared_classes
from .fields import REMARK, TEMPLATE_KWARGS, BadRow, Message, Prompt, Row, as_number, as_text, is_nan, kind
from .parts import standard_tools
from .turns import from_json, messages, text_or_messages, tool_schemas, with_calls_joined

Kind = Literal["single", "pair", "labelled", "classification"]
AsChat = Literal["no strings", "instructions", "other strings", "all strings"]
"""Which rows of strings become conversations."""
Content = str | list[Message]
"""A prompt or an answer."""

SHAPES: dict[frozenset[str], Kind] = {
    frozenset({"prompt", "completion"}): "single",
    frozenset({"messages"}): "single",
    frozenset({"text"}): "single",
    frozenset({"prompt", "chosen", "rejected"}): "pair",
    frozenset({"prompt", "completion", "label"}): "labelled",
    frozenset({"text", "label"}): "classification",
}
_BESIDE_A_SHAPE = frozenset({"tools", "rating", TEMPLATE_KWARGS, REMARK})
_LABELS = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "good", "desirable", "thumbs_up", "up"), True),
    **dict.fromkeys(("false", "0", "0.0", "-1", "-1.0", "no", "bad", "undesirable", "thumbs_down", "down"), False),
}


class Tokens(NamedTuple):
    """A whole sequence that came tokenized."""

    ids: list[int]
    loss_mask: list[bool]


class ParsedRow(NamedTuple):
    """A prompt, which never counts in the loss, and one or two answers.

    All are strings, or all are message lists. A document has no prompt, and neither have `Tokens`. Nor has a text to
    classify, which stands in the place of the answer.
    """

    kind: Kind
    prompt: Any
    answers: list[Any]
    tools: list[Row]
    label: bool | None = None
    template_kwargs: Row | None = None
    rating: float | None = None
    remark: str | None = None
    record: bytes = b""
    """See `Example.record`. A row that has one has no answers."""
    images: Mapping[str, Any] = {}
    """The `RowImage` of each mark in its messages."""
    class_name: str = ""
    declared_classes: tuple[str, ...] = ()
    """All classes of its file, if the file names them."""

    @property
    def is_tokenized(self) -> bool:
        return isinstance(self.answers[0], Tokens)

    @property
    def is_document(self) -> bool:
        """Whether it is one sequence, all of which is learned."""
        if self.class_name:
            return False
        return self.prompt is None and (not self.is_tokenized or all(self.answers[0].loss_mask))


def label_or_none(value: object) -> bool | None:
    """Whether a label, in any of its usual spellings, means desirable."""
    return _LABELS.get(str(value).strip().lower())


def as_label(value: object) -> bool:
    """The same, for a value that must be a label."""
    label = label_or_none(value)
    if label is None:
        raise BadRow(f"field 'label' is {value!r:.40}, not true or false (to ignore it, pass --columns label=)")
    return label


def split_last_answer(example: Row) -> Row:
    """A conversation as a prompt and its last turn, which is the one that a label or a rejected answer is about."""
    turns = example.get("messages")
    if not turns:
        return example
    rest = dict(example)
    del rest["messages"]
    return rest | {"prompt": turns[:-1], "completion": turns[-1:]}


def as_turns(value: str | list[Message], role: str) -> list[Message]:
    """The value as a list of messages. Plain text becomes one message with this role."""
    if isinstance(value, Prompt):
        return value.turns
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    return value


def has_headings(prompt: object) -> TypeGuard[Prompt]:
    """Whether the prompt is that of an instruction row, in Alpaca's layout."""
    return isinstance(prompt, Prompt) and prompt.instruction is not None


def becomes_chat(prompt: object, chat: AsChat) -> bool:
    """Whether a row with this prompt is turned into a conversation."""
    return chat in ("all strings", "instructions" if has_headings(prompt) else "other strings")


def _template_kwargs(value: object) -> Row | None:
    if is_nan(value):
        return None
    kwargs = from_json(value, TEMPLATE_KWARGS)
    if not kwargs:
        return None
    if not isinstance(kwargs, dict):
        raise BadRow(f"field '{TEMPLATE_KWARGS}' is {kind(kwargs)}, not an object")
    # Arrow gives each row every key that any row has, with null for those that it lacked.
    return {str(name): variable for name, variable in kwargs.items() if variable is not None}


def _prompt_and_answers(example: Row, shape: Kind, needs_turns: bool) -> tuple[Content, list[Any]]:
    """All as strings, or all as message lists if `needs_turns` or if any of them is one."""
    prompt: Content = []
    if example["prompt"] != []:
        prompt = text_or_messages(example["prompt"], "prompt")
    names = ("chosen", "rejected") if shape == "pair" else ("completion",)
    answers = [text_or_messages(example[name], name) for name in names]
    if not needs_turns and all(isinstance(part, str) for part in (prompt, *answers)):
        return prompt, answers

    prompt_turns = as_turns(prompt, "user")
    answers_as_turns = []
    for answer in answers:
        turns = as_turns(answer, "assistant")
        if turns[: len(prompt_turns)] == prompt_turns:  # An answer may repeat its prompt.
            turns = turns[len(prompt_turns) :]
        answers_as_turns.append(turns)
    return prompt_turns, answers_as_turns


def _parse_shape(example: Row, chat: AsChat) -> ParsedRow:
    sides = example.get("tokens")
    if isinstance(sides, list) and sides and all(isinstance(side, Tokens) for side in sides):
        return ParsedRow("pair" if len(sides) == 2 else "single", None, sides, [])
    shape = SHAPES.get(frozenset(example) - _BESIDE_A_SHAPE)
    if shape is None:
        wanted = "; ".join(", ".join(sorted(keys)) for keys in SHAPES)
        raise BadRow(
            f"the preprocessor returned the keys {', '.join(map(str, example))}. It must return one of: {wanted}"
        )
    tools = []
    if example.get("tools"):
        tools = tool_schemas(example["tools"])
    kwargs = _template_kwargs(example.get(TEMPLATE_KWARGS))
    if shape == "classification":
        text = as_text(example["text"], "text")
        label = example["label"]
        return ParsedRow(
            shape, None, [text], [], class_name=class_name(label), declared_classes=declared_classes(label)
        )
    if "text" in example:
        return ParsedRow(shape, None, [as_text(example["text"], "text")], [])
    if "messages" in example:
        return ParsedRow(shape, [], [messages(example["messages"], "messages")], tools, None, kwargs)
    # Only a chat template can show the model its tools.
    prompt, answers = _prompt_and_answers(example, shape, becomes_chat(example["prompt"], chat) or bool(tools))
    is_desirable = None
    if shape == "labelled":
        is_desirable = as_label(example["label"])
    return ParsedRow(shape, prompt, answers, tools, is_desirable, kwargs)


def as_written(example: object, chat: AsChat) -> ParsedRow:
    """Check a preprocessor's result. Strings become turns as `chat` says, or if any part is a message."""
    if not isinstance(example, dict):
        raise BadRow(f"the preprocessor returned {kind(example)}, not a dict or a list of dicts")
    parsed = _parse_shape(example, chat)
    if "rating" in example and parsed.kind == "single":
        parsed = parsed._replace(rating=as_number(example["rating"], "rating"))
    return parsed._replace(remark=example.get(REMARK))


def parse_row(example: object, chat: AsChat) -> ParsedRow:
    """`as_written`, with a conversation's tools and tool calls in the form that chat templates expect."""
    parsed = as_written(example, chat)
    if not isinstance(parsed.prompt, list):
        return parsed
    return parsed._replace(
        prompt=with_calls_joined(parsed.prompt),
        answers=[with_calls_joined(answer) for answer in parsed.answers],
        tools=standard_tools(parsed.tools),
    )
