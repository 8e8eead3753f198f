"""Check what a preprocessor returned, and bring its shapes into one."""

from typing import Any, Literal, NamedTuple

from .fields import REMARK, TEMPLATE_KWARGS, BadRow, Message, Prompt, Row, as_number, as_text, kind
from .parts import standard_tools
from .turns import from_json, messages, text_or_messages, tool_schemas, with_calls_joined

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

    All are strings, or all are message lists. A document has no prompt, and neither have `Tokens`.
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

    @property
    def is_tokenized(self) -> bool:
        return isinstance(self.answers[0], Tokens)

    @property
    def is_document(self) -> bool:
        """Whether it is one sequence, all of which is learned."""
        return self.prompt is None and (not self.is_tokenized or all(self.answers[0].loss_mask))


def label_or_none(value: object) -> bool | None:
    """Whether a label, in any of its usual spellings, means desirable."""
    return _LABELS.get(str(value).strip().lower())


def as_label(value: object) -> bool:
    """The same, for a value that must be a label."""
    if (label := label_or_none(value)) is None:
        raise BadRow(f"field 'label' is {value!r:.40}, not true or false (to ignore it, pass --columns label=)")
    return label


def split_last_answer(example: Row) -> Row:
    """A conversation as a prompt and its last turn, which is the one that a label or a rejected answer is about."""
    if "messages" not in example:
        return example
    turns, rest = example["messages"], {key: value for key, value in example.items() if key != "messages"}
    return rest | {"prompt": turns[:-1], "completion": turns[-1:]} if turns else example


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


def _parse_shape(example: Row, chat: bool) -> ParsedRow:
    if isinstance(sides := example.get("tokens"), list) and sides and all(isinstance(side, Tokens) for side in sides):
        return ParsedRow("pair" if len(sides) == 2 else "single", None, sides, [])
    shape = SHAPES.get(frozenset(example) - _BESIDE_A_SHAPE)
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


def as_written(example: object, chat: bool) -> ParsedRow:
    """Check a preprocessor's result. With `chat`, or if any part is a message, strings become turns."""
    if not isinstance(example, dict):
        raise BadRow(f"the preprocessor returned {kind(example)}, not a dict or a list of dicts")
    parsed = _parse_shape(example, chat)
    if "rating" in example and parsed.kind == "single":
        parsed = parsed._replace(rating=as_number(example["rating"], "rating"))
    return parsed._replace(remark=example.get(REMARK))


def parse_row(example: object, chat: bool) -> ParsedRow:
    """`as_written`, with a conversation's tools and tool calls in the form that chat templates expect."""
    parsed = as_written(example, chat)
    if not isinstance(parsed.prompt, list):
        return parsed
    return parsed._replace(
        prompt=with_calls_joined(parsed.prompt),
        answers=[with_calls_joined(answer) for answer in parsed.answers],
        tools=standard_tools(parsed.tools),
    )
