"""Render conversations with a tokenizer's chat template, and find out by probing what the template can print."""

import contextlib
import datetime
import functools
import inspect
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jinja2

from zerotune.data.chat.date import on_date
from zerotune.data.chat.direct import DirectTemplate, is_plain
from zerotune.data.chat.runaway import limited_work
from zerotune.data.images.record import RowImage
from zerotune.errors import UserError, first_line
from zerotune.preprocess.fields import BadRow, Message, Row
from zerotune.preprocess.images import IMAGE_MARK, with_image_parts

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MARK = "zerotuneMark7c1e"
"""A word that no data holds. Put in place of a text, it shows where the template prints that text."""
USER = {"role": "user", "content": "a"}
ANSWER = {"role": "assistant", "content": MARK}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "reasoning_text", "thought")
_MOST_REPORTED = 20
_CALL_ID = "a1b2c3d4e"  # Mistral's templates insist on nine characters.
_REASONING_TAG = re.compile(r"</?think>")
_THINKING_SWITCHES = ("enable_thinking", "thinking")


class TemplateLimit(BadRow):
    """A row that is sound, but that the chat template cannot render."""

    advice = "The limit is the template's, not the row's. Choose another with --chat_template"


class Conversation(NamedTuple):
    """All that a chat template is given."""

    turns: list[Message]
    tools: Sequence[Row] = ()
    kwargs: Mapping[str, object] = {}
    """The template's variables, beyond those that the run sets for every row."""
    images: Mapping[str, RowImage] = {}
    """By their marks in the turns' texts."""

    def with_turns(self, turns: list[Message]) -> "Conversation":
        """Other turns, with the same tools, variables and images."""
        return Conversation(turns, self.tools, self.kwargs, self.images)

    def marks(self, text: str) -> list[str]:
        """The marks of its images in a text, in order."""
        return [mark for mark in IMAGE_MARK.findall(text) if mark in self.images]


class Rendered(NamedTuple):
    """The text of one sequence."""

    text: str
    spans: list[tuple[int, int]]
    """The ranges of characters that count in the loss, one for each assistant turn."""


def any_of(words: Iterable[str]) -> str:
    """A regular expression for the longest of the words that matches."""
    longest_first = sorted(words, key=len, reverse=True)
    # An empty pattern would match everywhere, and "(?!)" matches nowhere.
    return "|".join(map(re.escape, longest_first)) or "(?!)"


def calling(*arguments: object, name: str = "f") -> Message:
    """An assistant turn for probing, with a tool call for each of the arguments."""
    calls = []
    for call_arguments in arguments:
        calls.append({"id": _CALL_ID, "type": "function", "function": {"name": name, "arguments": call_arguments}})
    return {"role": "assistant", "content": "", "tool_calls": calls}


def result(content: str) -> Message:
    """The tool's answer to a call of `calling`."""
    return {"role": "tool", "content": content, "tool_call_id": _CALL_ID}


@functools.cache
def reserved_kwargs() -> frozenset[str]:
    """The names that cannot be template variables, because transformers takes them for its own arguments."""
    from transformers import PreTrainedTokenizerBase

    parameters = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters
    # `documents` is an argument too, but transformers hands it on to the template under that name.
    return frozenset({*parameters, "messages", "conversations"} - {"documents"})


def _with_typed_parts(turn: Message) -> Message:
    if isinstance(turn["content"], list):
        return turn
    return turn | {"content": [{"type": "text", "text": turn["content"]}]}


class ChatTemplate:
    """A tokenizer's chat template. A template is a program, so all that is known of it comes from running it."""

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", date: datetime.date | None = None, kwargs: Row | None = None
    ) -> None:
        """`date` takes the place of the clock in a template that prints today's date. `kwargs` are its variables."""
        self.tokenizer = tokenizer
        self.date = date
        self.kwargs = kwargs or {}
        reserved = sorted(self.kwargs.keys() & reserved_kwargs())
        if reserved:
            raise UserError(f"--chat_template_kwargs cannot set {reserved[0]}, which is not a template's variable.")
        self._reads_key: dict[tuple[str, str], bool] = {}
        self.needs_typed_parts = False
        self._direct: DirectTemplate | None = None
        # These come first, because no later rendering is guarded against a template that never ends.
        with limited_work():
            self.probe([USER], generation=True)
        with limited_work():
            self.probe([USER, ANSWER])
        self.needs_typed_parts = not self.prints([USER, ANSWER])  # A vision model's template may take no string.
        self._check_usable()
        self._direct = self._checked_direct()

    def _check_usable(self) -> None:
        try:
            self.render(Conversation([USER]), generation=True)
            self.render(Conversation([USER, ANSWER]))
        except TemplateLimit as error:
            raise UserError(f"{error}. Give a working template with --chat_template FILE.") from None
        if not self.prints([USER, ANSWER]):
            raise UserError(
                "the chat template does not print the assistant's text. Give another with --chat_template FILE."
            )

    def _source(self, tools: list[Row] | None) -> str:
        source = self.tokenizer.get_chat_template(tools=tools)
        if self.date:
            return on_date(source, self.date)
        return source

    def _checked_direct(self) -> DirectTemplate | None:
        """The faster way to render, if it agrees with the tokenizer's, which a tokenizer's own code may override."""
        turns = [USER, ANSWER, USER]
        with contextlib.suppress(Exception):  # It relies on a private function of transformers.
            direct = DirectTemplate(self.tokenizer, self._source(None), self.kwargs)
            for generation in (True, False):
                if direct.render(turns, generation) != self.probe(turns, generation=generation):
                    return None
            return direct
        return None

    def images_in_order(self, conversation: Conversation) -> list[RowImage]:
        """The images as the template writes them. It may sort tools' results, which only rendering them shows."""
        marks = [mark for turn in conversation.turns for mark in conversation.marks(turn["content"])]
        results = [
            turn for turn in conversation.turns if turn["role"] == "tool" and conversation.marks(turn["content"])
        ]
        if len(results) > 1:
            printed = conversation.marks(self._render(conversation, generation=False))
            marks = printed if len(printed) == len(marks) else marks
        return [conversation.images[mark] for mark in marks]

    def render(self, conversation: Conversation, generation: bool = False) -> str:
        """The conversation as text. With `generation`, it ends with the generation prompt.

        Each image has all of its tokens, as the processor would write them.
        """
        images = self.images_in_order(conversation) if conversation.images else []
        if not images:
            return self._render(conversation, generation)
        typed = conversation.with_turns(with_image_parts(conversation.turns, conversation.images))
        first, *pieces = self._render(typed, generation).split(images[0].token)
        if len(pieces) != len(images):
            raise TemplateLimit(f"the chat template writes {len(pieces)} of the conversation's {len(images)} images")
        return first + "".join(image.text + piece for image, piece in zip(images, pieces, strict=True))

    def _render(self, conversation: Conversation, generation: bool) -> str:
        turns = conversation.turns
        tools = list(conversation.tools) or None
        if self.needs_typed_parts:
            turns = list(map(_with_typed_parts, turns))
        try:
            if self._direct and not tools and not conversation.kwargs and is_plain(turns):
                return self._direct.render(turns, generation)
            return self.tokenizer.apply_chat_template(
                turns,
                tools=tools,
                chat_template=self._source(tools),
                add_generation_prompt=generation,
                tokenize=False,
                **{**self.kwargs, **conversation.kwargs},
            )
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"the chat template is not valid Jinja, at line {error.lineno}: {error.message}") from None
        except Exception as error:  # A template may raise anything.
            raise TemplateLimit(f"the chat template refuses the conversation: {first_line(error)}") from None

    def probe(self, turns: list[Message], tools: Sequence[Row] = (), generation: bool = False, **kwargs: object) -> str:
        """Like `render`, but the text is empty if the template refuses the conversation."""
        try:
            return self.render(Conversation(turns, tools, kwargs), generation)
        except TemplateLimit:
            return ""

    def prints(self, turns: list[Message], tools: Sequence[Row] = (), **kwargs: bool) -> bool:
        """Whether the `MARK` in the conversation appears in its text."""
        return MARK in self.probe(turns, tools, False, **kwargs)

    @functools.cached_property
    def added_tokens(self) -> list[str]:
        """The tokens that the tokenizer always keeps whole, apart from whitespace."""
        return [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.content.strip()]

    @functools.cached_property
    def control_tokens(self) -> list[str]:
        """The added tokens that the template writes."""
        written = f"{self.tokenizer.chat_template}{self.probe([USER, ANSWER])}"
        return [token for token in self.added_tokens if token in written]

    @functools.cached_property
    def thinking_switch(self) -> str | None:
        """The variable that turns reasoning on and off, if the template has one."""
        for name in _THINKING_SWITCHES:
            prompt_on = self.probe([USER], (), True, **{name: True})
            prompt_off = self.probe([USER], (), True, **{name: False})
            if prompt_on and prompt_off and prompt_on != prompt_off:
                return name
        return None

    def _thinking_on(self) -> dict[str, bool]:
        """The variables that turn reasoning on."""
        if self.thinking_switch:
            return {self.thinking_switch: True}
        return {}

    @functools.cached_property
    def thinks_by_default(self) -> bool:
        """Whether reasoning is on while the switch is not set."""
        return self.probe([USER], generation=True) == self.probe([USER], (), True, **self._thinking_on())

    @functools.cached_property
    def _printed_reasoning_key(self) -> str | None:
        plain_answer = USER | {"role": "assistant"}
        # Some templates print reasoning only before a tool call.
        for key, turn in itertools.product(REASONING_KEYS, (plain_answer, calling({}))):
            if self.prints([USER, turn | {key: MARK}], (), **self._thinking_on()):
                return key
        return None

    @property
    def reasoning_key(self) -> str:
        """The key of a message under which the template looks for reasoning."""
        return self._printed_reasoning_key or REASONING_KEYS[0]

    @functools.cached_property
    def only_strips_reasoning(self) -> bool:
        """Whether it has no key for reasoning, and knows <think> tags, as DeepSeek-R1's does to remove them."""
        return not self._printed_reasoning_key and bool(_REASONING_TAG.search(str(self.tokenizer.chat_template)))

    @functools.cached_property
    def knows_reasoning(self) -> bool:
        """Whether reasoning has any place in the template's format."""
        return bool(self._printed_reasoning_key or self.thinking_switch or self.only_strips_reasoning)

    @functools.cached_property
    def needs_arguments_as_text(self) -> bool:
        """Whether a call's arguments must be JSON text. Given a dict, such a template fails or prints Python syntax."""
        arguments = {"a": MARK}
        as_dict = self.probe([USER, calling(arguments)])
        is_wrong = MARK not in as_dict or str(arguments) in as_dict
        return is_wrong and self.prints([USER, calling(json.dumps(arguments))])

    def reads_key(self, turn: Message, key: str) -> bool:
        """Whether a key of the message changes what the template prints. One message decides for its role."""
        role = turn["role"]
        if (role, key) not in self._reads_key:
            # Templates may refuse a message that is out of its usual place.
            before = {"assistant": [USER], "tool": [USER, calling({})]}.get(role, [])
            after = [USER] if role == "system" else []
            without_key = {name: value for name, value in turn.items() if name != key}
            text = self.probe([*before, turn, *after])
            self._reads_key[role, key] = text != self.probe([*before, without_key, *after])
        return self._reads_key[role, key]

    def remarks_on_variables(self, of_row: Row) -> Iterator[str]:
        """A remark for each variable that the template's source never mentions, or whose value is surely a mistake."""
        for name, value in itertools.islice((self.kwargs | of_row).items(), _MOST_REPORTED):
            if name not in self._words:
                yield f"unused_variable:{name:.40}"
            elif isinstance(value, str) and value.lower() in ("true", "false"):
                yield f"quoted_boolean:{name:.40}"

    @functools.cached_property
    def _words(self) -> frozenset[str]:
        return frozenset(re.findall(r"\w+", str(self.tokenizer.chat_template)))
