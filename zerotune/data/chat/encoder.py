"""The steps from a parsed conversation to its tokens, in order."""

import bisect
import datetime
import itertools
import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from zerotune.data.chat.adapt import Adaptation, with_call_ids
from zerotune.data.chat.edits import RenderedSequences
from zerotune.data.chat.markup import RenderedText, SpelledStops
from zerotune.data.chat.messages import check_weight, has_null, split_reasoning, standardized
from zerotune.data.chat.per_turn import PerTurnChats
from zerotune.data.chat.served import ServedTurns
from zerotune.data.chat.stops import Stops
from zerotune.data.chat.template import (
    ANSWER,
    USER,
    ChatTemplate,
    Conversation,
    Rendered,
    TemplateLimit,
    reserved_kwargs,
)
from zerotune.data.chat.tokens import TurnTokenizer
from zerotune.data.chat.whole import WholeChats
from zerotune.data.images.record import RowImage, StoredImage
from zerotune.data.text import Encoded, TextTokenizer
from zerotune.preprocess import media
from zerotune.preprocess.fields import BadRow, Message, Row
from zerotune.preprocess.images import IMAGE_MARK
from zerotune.preprocess.shapes import ParsedRow

_CHARACTERS_PER_TOKEN = 6
"""Few texts have more, so a shorter text is not worth tokenizing just to see whether it is over a limit."""
_MARKUP_OF_REASONING = 16
"""No template takes more tokens than this to open and close a reasoning block."""


@dataclass(frozen=True)
class ChatRules:
    """All that decides a conversation's tokens, apart from the tokenizer."""

    sequences: Literal["per_turn", "whole", "scored"] = "per_turn"
    """`scored` is `whole` for a reward model, which reads the end of the text and needs no loss mask."""
    date: datetime.date | None = None
    kwargs: Row | None = None
    stop_tokens: tuple[str, ...] = ()
    """The user's, which replace the model's and the template's."""
    model_stop_tokens: tuple[str, ...] = ()
    max_length: int | None = None
    max_prompt_length: int | None = None
    system_prompt: str | None = None
    checks_messages: bool = False
    """Whether a message that would be trained on wrongly is refused. What a model has sampled never is."""


def _is_in_order(parts: list[str], text: str) -> bool:
    """Whether the text has all the parts. Each is first looked for after the one before, which takes linear time."""
    position = 0
    for part in parts:
        position = text.find(part, position)
        if position < 0:
            position = text.find(part)  # The template may have moved it, as some do with the system text.
        if position < 0:
            return False
    return True


def _expanded(text: str, images: Mapping[str, RowImage]) -> str:
    """The text with each image's tokens in place of its mark."""
    return "".join(images[piece].text if piece in images else piece for piece in IMAGE_MARK.split(text))


def _is_learned(turn: Message) -> bool:
    return turn["role"] == "assistant" and turn.get("weight") != 0


class ChatEncoder:
    """Renders and tokenizes conversations with one tokenizer and its chat template."""

    def __init__(self, text: TextTokenizer, rules: ChatRules) -> None:
        template = ChatTemplate(text.tokenizer, rules.date, rules.kwargs)
        self.text = text
        self.rules = rules
        self.template = template
        self.adaptation = Adaptation(template, template.needs_arguments_as_text)
        self.whole = WholeChats(template, text)
        self.stops = Stops.of(template, rules.model_stop_tokens, rules.stop_tokens)
        self.per_turn = PerTurnChats(ServedTurns(template, self.stops, self.whole))
        self.spelled_stops = SpelledStops(self.stops)
        self.rendered_text = RenderedText(template, self.stops, self.whole.header)
        # If prompts are truncated on the left, a turn beyond `max_length` may still come to fit, so none is skipped.
        self.longest = None if rules.max_prompt_length else rules.max_length
        self.turn_tokenizer = TurnTokenizer(text, template, self.stops, self.longest)

    @property
    def stop_tokens(self) -> tuple[str, ...]:
        """The tokens that a server must stop at. The first is the one that ends an answer."""
        if self.rules.sequences == "per_turn":
            return self.stops.tokens
        return tuple(filter(None, (self.whole.stop_token, *self.rules.stop_tokens)))

    def can_be_eos(self, token: str) -> bool:
        """Whether making this token the tokenizer's EOS leaves the template's prompts as they are."""
        turns = [USER, ANSWER, USER]
        with_new_eos = self.template.probe(turns, generation=True, eos_token=token)
        return with_new_eos == self.template.probe(turns, generation=True)

    def _is_longer(self, text: str, limit: int) -> bool:
        # A text of few characters is taken to fit, which saves tokenizing it.
        return len(text) > limit and len(self.text.bare([text])[0]) > limit

    def _is_too_long(self, prompt: str) -> bool:
        limit = self.longest
        return limit is not None and len(prompt) > _CHARACTERS_PER_TOKEN * limit and self._is_longer(prompt, limit)

    def _learned(self, turns: list[Message], answer: list[Message]) -> list[int]:
        """The indices of the assistant turns that belong to the answer and are not masked."""
        first = len(turns) - len(self.adaptation.with_calls_in_sequence(answer))
        return [index for index in range(max(0, first), len(turns)) if _is_learned(turns[index])]

    def check_turn(self, turn: Message) -> None:
        """Raise `BadRow` for a message that would not be trained on as it is meant."""
        if len(turn) > 2:
            check_weight(turn)
        media.check_message(turn)
        self.rendered_text.check(turn)

    def check_losses(self, remarks: set[str]) -> None:
        """Raise `TemplateLimit` if the template has left out what the rest of the conversation depends on."""
        if "call_lost" in remarks:
            raise TemplateLimit("the chat template leaves out a tool call of a turn that has more calls than results")

    def conversation(self, turns: list[Message], parsed: ParsedRow, remarks: set[str]) -> Conversation:
        """The turns with the row's tools and variables, as the template is given them."""
        kwargs = parsed.template_kwargs or {}
        if kwargs:
            reserved = sorted(kwargs.keys() & reserved_kwargs())
            if reserved:
                raise BadRow(f"field 'chat_template_kwargs' sets {reserved[0]}, which is not a template's variable")
        remarks.update(self.template.remarks_on_variables(kwargs))
        if any(has_null(turn["tool_calls"]) for turn in turns if "tool_calls" in turn):
            remarks.add("null_arguments")
        if self.rules.checks_messages:
            for turn in turns:
                self.check_turn(turn)
        if self.rules.system_prompt and not (turns and turns[0]["role"] == "system"):
            turns = [{"role": "system", "content": self.rules.system_prompt}, *turns]
        turns = [standardized(turn, self.template, remarks) for turn in turns]
        return self.adaptation.apply(Conversation(turns, parsed.tools, kwargs, parsed.images), remarks)

    def within_prompt_limit(self, parsed: ParsedRow, cuts: Counter[str]) -> ParsedRow:
        """The row without as few of its oldest exchanges as `max_prompt_length` requires. The system message stays."""
        limit = self.rules.max_prompt_length
        prompt = parsed.prompt
        questions = [index for index, turn in enumerate(prompt) if turn["role"] == "user"]
        if not limit or len(questions) < 2 or self.rules.sequences != "per_turn" or parsed.images:
            return parsed
        system = [turn for turn in prompt[: questions[0]] if turn["role"] == "system"]

        def since(question: int) -> ParsedRow:
            if question == questions[0]:
                return parsed
            return parsed._replace(prompt=system + prompt[question:])

        def fits(question: int) -> bool:
            return not self._is_longer(self.prompt_text(since(question)), limit)

        if fits(questions[0]):
            return parsed
        # A later start makes a shorter prompt, so the first that fits is found by bisection.
        # The last question is kept even if it does not fit.
        first_fitting = bisect.bisect_left(questions, True, lo=1, hi=len(questions) - 1, key=fits)
        shorter = since(questions[first_fitting])
        before, after = self.text.bare([self.prompt_text(parsed), self.prompt_text(shorter)])
        cuts["prompt_cut"] += len(before) - len(after)
        return shorter

    def tokens_after(self, parsed: ParsedRow, answer: list[Message], kept: int) -> int:
        """The tokens of the messages after the answer's first `kept` learned turns, without the template's markup.

        Rendering and tokenizing stop soon after the limit on the length, so these are not in any sequence.
        """
        turns = self.conversation(parsed.prompt + answer, parsed, set()).turns
        learn = self._learned(turns, answer)
        dropped = []
        if kept < len(learn):
            dropped = turns[learn[kept - 1] + 1 : learn[-1] + 1]
        texts = []
        for turn in dropped:
            for key in ("content", self.template.reasoning_key, "tool_calls"):
                part = turn.get(key)
                if not part:
                    continue
                if not isinstance(part, str):
                    part = json.dumps([call["function"] for call in part], ensure_ascii=False, default=str)
                if parsed.images:
                    part = _expanded(part, parsed.images)
                # A turn that was never rendered may hold half of a surrogate pair, which the tokenizer refuses.
                texts.append(part.encode(errors="replace").decode())
        return sum(map(len, self.text.bare(texts)))

    def length_needed(self, parsed: ParsedRow, answer: list[Message]) -> int:
        """A length in which all the answer's turns fit. It is the least if the template only appends to the history."""
        conversation = self.conversation(parsed.prompt + answer, parsed, set())
        learn = self._learned(conversation.turns, answer)
        conversation = conversation.with_turns(conversation.turns[: learn[-1] + 1])
        try:
            whole = self.per_turn.one_text.render(conversation, learn, set())
            text = whole.text if whole else self.template.render(conversation)
        except TemplateLimit:
            return 0
        text = text.encode(errors="replace").decode()
        # A stop token may have to be appended.
        length = len(self.text.bare([text])[0]) + (not text.rstrip().endswith(self.stops.tokens))
        if whole:
            return length
        # An earlier request is served with reasoning that the whole chat may no longer show.
        most_left_out = 0
        for request in self.per_turn.requests.of(conversation, learn):
            turns = conversation.turns[request.question + 1 : request.learn[-1] + 1]
            thoughts = [split_reasoning(turn)[0] for turn in turns if turn["role"] == "assistant"]
            thoughts = [thought.encode(errors="replace").decode() for thought in thoughts]
            left_out = sum(map(len, self.text.bare(thoughts))) + _MARKUP_OF_REASONING * len(thoughts)
            most_left_out = max(most_left_out, left_out)
        return length + most_left_out

    def greetings(self, turns: list[Message]) -> int:
        """The number of learned turns before the first question."""
        opening = itertools.takewhile(lambda turn: turn["role"] != "user", turns)
        return sum(_is_learned(standardized(turn, self.template, set())) for turn in opening)

    def last_request(self, parsed: ParsedRow) -> list[Message]:
        """The row's own messages before the last turn that is learned of its first answer, or all of a lone prompt."""
        if not parsed.answers:
            return with_call_ids(parsed.prompt)
        turns = parsed.prompt + parsed.answers[0]
        *_, last = (index for index, turn in enumerate(turns) if _is_learned(standardized(turn, self.template, set())))
        # If that turn's calls are made one after another, all but the last of them belong to the request.
        calls = len(turns[last].get("tool_calls") or ())
        in_sequence = self.adaptation.with_calls_in_sequence(turns[last : last + 1 + calls])
        earlier_calls = in_sequence[:-2] if len(in_sequence) > 1 + calls else []
        return with_call_ids(turns[:last] + earlier_calls)

    def prompt_text(self, parsed: ParsedRow) -> str:
        """What the model is given at inference for the row's prompt."""
        return self.template.render(self.conversation(parsed.prompt, parsed, set()), generation=True)

    def _scored(self, conversation: Conversation, learn: list[int], remarks: set[str]) -> Rendered:
        try:
            return self.whole.render(conversation, learn, remarks)
        except TemplateLimit:
            # A reward model needs no exact spans, so all that follows the first message counts as the answer.
            text = self.template.render(conversation)
            first_message = self.template.render(conversation.with_turns(conversation.turns[:1]))
            start = len(os.path.commonprefix([text, first_message]))
            return Rendered(text, [(start, len(text))])

    def _lacks_a_stop_token(self, sequences: RenderedSequences) -> bool:
        for text, spans in sequences:
            for _, end in spans:
                if not text.endswith(self.stops.tokens, 0, end):
                    return True
        return False

    def _per_turn(self, conversation: Conversation, learn: list[int], remarks: set[str]) -> RenderedSequences:
        hidden = list(map(self.spelled_stops.hide, conversation.turns))
        rendered = self.per_turn.render(conversation.with_turns(hidden), learn, remarks, self._is_too_long)
        sequences = RenderedSequences(rendered)
        if self._lacks_a_stop_token(sequences):
            remarks.add("stop_appended")
        if hidden == conversation.turns:
            return sequences
        remarks.add("stop_as_text")
        return RenderedSequences(Rendered(self.spelled_stops.restore(text), spans) for text, spans in sequences)

    def render(self, parsed: ParsedRow, answer: list[Message], remarks: set[str]) -> RenderedSequences:
        """The sequences that teach the assistant turns of one of the row's answers, except those that are masked."""
        conversation = self.conversation(parsed.prompt + answer, parsed, remarks)
        turns = conversation.turns
        learn = self._learned(turns, answer)
        if self.rules.sequences == "per_turn":
            sequences = self._per_turn(conversation, learn, remarks)
            self.check_losses(remarks)
        elif self.rules.sequences == "scored":
            sequences = RenderedSequences([self._scored(conversation, learn, remarks)])
        else:
            sequences = RenderedSequences([self.whole.render(conversation, learn, remarks)])
        if learn and "turns_dropped" not in remarks:
            asked = [turn["content"].strip() for turn in turns[: learn[-1]] if turn["role"] in ("system", "user")]
            if parsed.images:
                asked = [piece.strip() for text in asked for piece in IMAGE_MARK.split(text)[::2]]
            if not _is_in_order(asked, sequences.last_text):
                remarks.add("prompt_stripped")
        return sequences

    def images_of(self, parsed: ParsedRow, answer: list[Message]) -> list[StoredImage]:
        """The images of the prompt and this answer, in the order of their tokens."""
        conversation = self.conversation(parsed.prompt + answer, parsed, set())
        return [image.stored for image in self.template.images_in_order(conversation)]

    def written_by_users(self, parsed: ParsedRow) -> list[str]:
        """All of the row's own text, in which a special token's string would become that token."""
        texts = []
        nested: list[object] = []
        if parsed.tools:
            nested.append(parsed.tools)
        for turn in itertools.chain(parsed.prompt, *parsed.answers):
            texts.append(turn["content"])
            if len(turn) > 2:  # It has more than a role and a content, such as reasoning or tool calls.
                nested.append(turn)
        texts.append(json.dumps(nested, ensure_ascii=False, default=str) if nested else "")
        return texts

    def encode(self, chats: Iterable[Rendered]) -> list[list[Encoded]]:
        """The tokens of each text, which may make several sequences."""
        if self.rules.sequences == "per_turn":
            return self.turn_tokenizer.encode(chats)
        return [[encoded] for encoded in self.whole.encode(list(chats))]
