"""Render a conversation once, and find the assistant's turns in the result, for `--chat_sequences whole`.

A turn is found by rendering again with a mark in its place, which needs no generation tags.
"""

import bisect
import os
import re
from array import array
from collections.abc import Sequence

from zerotune.data.chat.messages import losses
from zerotune.data.chat.template import (
    ANSWER,
    MARK,
    USER,
    ChatTemplate,
    Conversation,
    Rendered,
    TemplateLimit,
    any_of,
)
from zerotune.data.text import Encoded, TextTokenizer
from zerotune.preprocess.fields import Message


class _Unlocatable(TemplateLimit):
    advice = "The limit is the template's, not the row's. Use --chat_sequences per_turn"


class WholeChats:
    """Renders and tokenizes each conversation as one sequence."""

    def __init__(self, template: ChatTemplate, text: TextTokenizer) -> None:
        self.template, self.text = template, text
        asked, prompted = template.probe([USER]), template.probe([USER], generation=True)
        after = template.probe([USER, ANSWER]).partition(MARK)[2]
        # What the template writes for the model at inference. The model must learn all that comes after it.
        self.header = prompted[len(os.path.commonprefix([asked, prompted])) :]
        closing = re.search(any_of(template.added_tokens), after)
        self.closing = after[: closing.end()] if closing else after.rstrip()
        self.stop_token = closing.group() if closing else None
        endings = [self.closing, *template.added_tokens] if self.closing else []
        self._ending = re.compile("|".join(map(re.escape, endings)))

    def _widen(self, text: str, since: int, span: tuple[int, int], previous: Message) -> tuple[int, int]:
        """Widen the span of a turn's content, back to the end of its header and forward through its end-of-turn token.

        The template may put text of its own between header and content, such as an empty reasoning block. Or the
        header may reach into the content, as one that ends in <think> does.
        """
        start, stop = span
        at = text.rfind(self.header, since, min(stop, start + len(self.header) - 1)) if self.header else -1
        between = text[at + len(self.header) : start]
        is_an_earlier_turns = any(sign and sign in between for sign in (self.closing, previous["content"].strip()))
        if at >= 0 and not is_an_earlier_turns:
            start = at + len(self.header)
        ending = self._ending.match(text, stop)
        return start, ending.end() if ending else stop

    def _find_all(self, conversation: Conversation, learn: list[int], text: str) -> list[tuple[int, int]] | None:
        """Find every turn with one more rendering. This works only if the template prints each turn unchanged."""
        turns = conversation.turns
        marked = [ANSWER if index in learn else turn for index, turn in enumerate(turns)]
        pieces = self.template.render(conversation.with_turns(marked)).split(MARK)
        contents = [turns[index]["content"] for index in learn]
        if len(pieces) != len(learn) + 1 or "".join(map(str.__add__, pieces, [*contents, ""])) != text:
            return None
        spans, at = [], 0
        for index, piece, content in zip(learn, pieces, contents, strict=False):
            stop = at + len(piece) + len(content)
            spans.append(self._widen(text, at, (at + len(piece), stop), turns[index - 1]))
            at = stop
        return spans

    def find_one(self, conversation: Conversation, index: int, text: str) -> tuple[int, int] | None:
        """Find a turn that the template trims, rewrites or builds from tool calls. None if it is left out."""
        turns, render = conversation.turns, self.template.render
        if turns[index].get("tool_calls") and self.header:
            before = render(conversation.with_turns(turns[:index]), generation=True)
            through = render(conversation.with_turns(turns[: index + 1])).rstrip()
            if text.startswith(through) and through.startswith(before):
                return len(before), len(through)
        marked = conversation.with_turns([*turns[:index], ANSWER, *turns[index + 1 :]])
        before, found, after = render(marked).partition(MARK)
        if not found:
            return None
        start = len(os.path.commonprefix([before, text]))
        shared = min(len(os.path.commonprefix([after[::-1], text[::-1]])), len(text) - start)
        in_this_turn = not self.header or self.header not in before[start:]
        if not in_this_turn or shared < len(after) - len(self.closing) or (start < len(before) and not self.header):
            raise TemplateLimit(f"the chat template changes other turns with message {index}")
        return self._widen(text, 0, (start, len(text) - shared), turns[index - 1])

    def render(self, conversation: Conversation, learn: list[int], remarks: set[str]) -> Rendered:
        """The conversation's text, with the spans of the turns at the indices `learn`."""
        turns, text = conversation.turns, self.template.render(conversation)
        calls = any(turns[index].get("tool_calls") for index in learn)
        try:
            spans = None if calls else self._find_all(conversation, learn, text)
            found: Sequence[tuple[int, int] | None] = spans or [self.find_one(conversation, at, text) for at in learn]
        except TemplateLimit as error:
            raise _Unlocatable(f"the assistant's turns cannot be found, because {error}") from None
        for index, span in zip(learn, found, strict=True):
            remarks |= losses(turns[index], text[max(0, span[0] - len(self.header)) : span[1]] if span else "")
        if found and found[-1] and not text.endswith(self.header, 0, found[-1][0]):
            remarks.add("header_differs")
        if not self.closing:
            remarks.add("no_end_of_turn")
        return Rendered(text, [span for span in found if span])

    def encode(self, chats: Sequence[Rendered]) -> list[Encoded]:
        """The tokens of each text. A token counts in the loss if any of its characters is in a span."""
        tokenizer, bare = self.text.tokenizer, self.text.bare
        if not tokenizer.is_fast:  # There are no offsets, so count the tokens before each boundary.
            return [
                Encoded(
                    array("i", bare([text])[0]),
                    [(len(bare([text[:a]])[0]), len(bare([text[:b]])[0])) for a, b in spans],
                )
                for text, spans in chats
            ]
        encodings = tokenizer.backend_tokenizer.encode_batch([chat.text for chat in chats], add_special_tokens=False)
        encoded = []
        for chat, encoding in zip(chats, encodings, strict=True):
            offsets = encoding.offsets
            spans = [
                (
                    bisect.bisect_right(offsets, start, key=lambda at: at[1]),
                    bisect.bisect_left(offsets, stop, key=lambda at: at[0]),
                )
                for start, stop in chat.spans
            ]
            encoded.append(Encoded(array("i", encoding.ids), spans))
        return encoded
