"""A chat template's own markup, where it turns up in the text of a message."""

import re

from zerotune.data.chat.stops import Stops
from zerotune.data.chat.template import ANSWER, MARK, USER, ChatTemplate, any_of
from zerotune.preprocess.fields import BadRow, Message

_PRIVATE_USE_PLANE = 0xF0000
_AFTER_A_WORD = re.compile(r"\w +$")


class SpelledStops:
    """Hides the stop tokens that an answer spells, so that none of them is taken for the end of its turn.

    A hidden token has another first character, and so every offset in the text stays valid.
    """

    def __init__(self, stops: Stops) -> None:
        self.pattern = stops.pattern
        self.hidden = {token: chr(_PRIVATE_USE_PLANE + index) + token[1:] for index, token in enumerate(stops.tokens)}

    def _hide_in(self, value: object) -> object:
        if isinstance(value, str):
            return self.pattern.sub(lambda stop: self.hidden[stop.group()], value)
        if isinstance(value, list):
            return [self._hide_in(item) for item in value]
        if isinstance(value, dict):
            return {key: self._hide_in(item) for key, item in value.items()}
        return value

    def _closing(self, content: str) -> str:
        """The stop token with which the data itself ends an answer. One that ends a sentence as a word is not that."""
        text = content.rstrip()
        for token in self.hidden:
            if text.endswith(token) and not _AFTER_A_WORD.search(text.removesuffix(token)[-20:]):
                return content[len(text) - len(token) :]
        return ""

    def hide(self, turn: Message) -> Message:
        """The turn, which is the same object if it spells no stop token."""
        text = turn["content"] if len(turn) == 2 else str(turn)
        if turn["role"] != "assistant" or not self.pattern.search(text):
            return turn
        closing = self._closing(turn["content"])
        unclosed = turn | {"content": turn["content"].removesuffix(closing)}
        hidden = {key: self._hide_in(value) for key, value in unclosed.items()}
        hidden["content"] = f"{hidden['content']}{closing}"
        return turn if hidden == turn else hidden

    def restore(self, text: str) -> str:
        """A rendered text, with the hidden tokens spelled again."""
        for token, hidden in self.hidden.items():
            text = text.replace(hidden, token)
        return text


class RenderedText:
    """Recognizes a message whose text the template has already been applied to."""

    def __init__(self, template: ChatTemplate, stops: Stops, answer_header: str) -> None:
        between = template.probe([USER, ANSWER, USER | {"content": MARK}]).split(MARK)[1]
        # A stop token ends the answer before the user's header, unless it is that header itself, as with GLM.
        self.user_header = stops.pattern.split(between)[-1].strip() or between.strip()
        self.after_question = template.probe([USER | {"content": MARK}], generation=True).rpartition(MARK)[2].strip()
        control = re.compile(any_of(template.control_tokens))
        self.has_control_token = bool(control.search(self.user_header))
        self.answer_header = answer_header.strip() if control.search(answer_header) else ""
        start_of_a_chat = template.probe([USER | {"content": MARK}]).partition(MARK)[0].strip()
        self.openings = tuple(filter(None, (self.user_header, start_of_a_chat, *template.control_tokens)))

    def _is_a_prompt(self, text: str) -> bool:
        if not self.user_header or not text.startswith(self.openings) or self.user_header not in text:
            return False
        # A header of plain words, such as "User:", may also begin an ordinary message.
        return self.has_control_token or bool(self.after_question and text.rstrip().endswith(self.after_question))

    def check(self, turn: Message) -> None:
        """Raise `BadRow` if the message would get the template's markup a second time."""
        text = turn["content"].lstrip()
        is_an_answer = turn["role"] == "assistant" and self.answer_header and text.startswith(self.answer_header)
        if is_an_answer or self._is_a_prompt(text):
            error = BadRow(
                f"a message already has the chat template's markup ({text[:40]!r}), and would be templated twice"
            )
            error.advice = (
                "Give rendered text as `prompt` and `completion` strings with --apply_chat_template false, or remove "
                "the markup"
            )
            raise error
