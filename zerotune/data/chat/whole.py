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
        self.template = template
        self.text = text
        question = template.probe([USER])
        prompt = template.probe([USER], generation=True)
        # What the template writes for the model at inference. The model must learn all that comes after it.
        self.header = prompt[len(os.path.commonprefix([question, prompt])) :]

        after_answer = template.probe([USER, ANSWER]).partition(MARK)[2]
        self.closing = after_answer.rstrip()
        self.stop_token: str | None = None
        token = re.search(any_of(template.added_tokens), after_answer)
        if token:
            self.closing = after_answer[: token.end()]
            self.stop_token = token.group()
        endings = []
        if self.closing:
            # A turn may end with another token than the probe's did, as one with a tool call may.
            endings = [self.closing, *template.added_tokens]
        self._ending = re.compile("|".join(map(re.escape, endings)))

    def _end_of_header(self, text: str, since: int, span: tuple[int, int], previous: Message) -> int | None:
        """Where the header of the turn with this content ends. None if the nearest header is an earlier turn's."""
        if not self.header:
            return None
        start, stop = span
        # The header must begin before the content does, but it may end inside the content.
        header_start = text.rfind(self.header, since, min(stop, start + len(self.header) - 1))
        if header_start < 0:
            return None
        header_end = header_start + len(self.header)
        between = text[header_end:start]
        for sign_of_another_turn in (self.closing, previous["content"].strip()):
            if sign_of_another_turn and sign_of_another_turn in between:
                return None
        return header_end

    def _widen(self, text: str, since: int, span: tuple[int, int], previous: Message) -> tuple[int, int]:
        """Widen the span of a turn's content, back to the end of its header and forward through its end-of-turn token.

        The template may put text of its own between header and content, such as an empty reasoning block. Or the
        header may reach into the content, as one that ends in <think> does.
        """
        start, stop = span
        header_end = self._end_of_header(text, since, span, previous)
        if header_end is not None:
            start = header_end
        if ending := self._ending.match(text, stop):
            stop = ending.end()
        return start, stop

    def _find_all(self, conversation: Conversation, learn: list[int], text: str) -> list[tuple[int, int]] | None:
        """Find every turn with one more rendering. This works only if the template prints each turn unchanged."""
        turns = conversation.turns
        marked = list(turns)
        contents = []
        for index in learn:
            marked[index] = ANSWER
            contents.append(turns[index]["content"])
        pieces = self.template.render(conversation.with_turns(marked)).split(MARK)
        if len(pieces) != len(learn) + 1:
            return None
        refilled = "".join(piece + content for piece, content in zip(pieces, [*contents, ""], strict=True))
        if refilled != text:
            return None
        spans = []
        position = 0
        for index, piece, content in zip(learn, pieces, contents, strict=False):
            start = position + len(piece)
            stop = start + len(content)
            spans.append(self._widen(text, position, (start, stop), turns[index - 1]))
            position = stop
        return spans

    def find_one(self, conversation: Conversation, index: int, text: str) -> tuple[int, int] | None:
        """Find a turn that the template trims, rewrites or builds from tool calls. None if it is left out."""
        turns = conversation.turns
        render = self.template.render
        if turns[index].get("tool_calls") and self.header:
            before = render(conversation.with_turns(turns[:index]), generation=True)
            through = render(conversation.with_turns(turns[: index + 1])).rstrip()
            if text.startswith(through) and through.startswith(before):
                return len(before), len(through)
        marked = conversation.with_turns([*turns[:index], ANSWER, *turns[index + 1 :]])
        before, found, after = render(marked).partition(MARK)
        if not found:
            return None
        # The turn is what remains of the text between the prefix and the suffix that both renderings share.
        start = len(os.path.commonprefix([before, text]))
        suffix_length = len(os.path.commonprefix([after[::-1], text[::-1]]))
        suffix_length = min(suffix_length, len(text) - start)
        # The renderings may differ after this turn's header and in its closing, but nowhere else.
        changes_earlier_turns = start < len(before)
        if self.header:
            changes_earlier_turns = self.header in before[start:]
        changes_later_turns = suffix_length < len(after) - len(self.closing)
        if changes_earlier_turns or changes_later_turns:
            raise TemplateLimit(f"the chat template changes other turns with message {index}")
        return self._widen(text, 0, (start, len(text) - suffix_length), turns[index - 1])

    def _find_turns(self, conversation: Conversation, learn: list[int], text: str) -> Sequence[tuple[int, int] | None]:
        """The span of each turn, or None for one that the template leaves out."""
        has_calls = any(conversation.turns[index].get("tool_calls") for index in learn)
        if not has_calls:
            spans = self._find_all(conversation, learn, text)
            if spans:
                return spans
        return [self.find_one(conversation, index, text) for index in learn]

    def render(self, conversation: Conversation, learn: list[int], remarks: set[str]) -> Rendered:
        """The conversation's text, with the spans of the turns at the indices `learn`."""
        text = self.template.render(conversation)
        try:
            found = self._find_turns(conversation, learn, text)
        except TemplateLimit as error:
            raise _Unlocatable(f"the assistant's turns cannot be found, because {error}") from None
        spans = []
        for index, span in zip(learn, found, strict=True):
            written = ""
            if span:
                spans.append(span)
                start, stop = span
                # The header is included, because it may reach into the turn's content.
                written = text[max(0, start - len(self.header)) : stop]
            remarks |= losses(conversation.turns[index], written)
        if found and found[-1]:
            last_start, _ = found[-1]
            if not text.endswith(self.header, 0, last_start):
                remarks.add("header_differs")
        if not self.closing:
            remarks.add("no_end_of_turn")
        return Rendered(text, spans)

    def _encode_without_offsets(self, chat: Rendered) -> Encoded:
        """A slow tokenizer gives no offsets, so this counts the tokens before each boundary."""
        ids = self.text.bare([chat.text])[0]
        spans = []
        for start, stop in chat.spans:
            before, through = self.text.bare([chat.text[:start], chat.text[:stop]])
            spans.append((len(before), len(through)))
        return Encoded(array("i", ids), spans)

    def encode(self, chats: Sequence[Rendered]) -> list[Encoded]:
        """The tokens of each text. A token counts in the loss if any of its characters is in a span."""
        tokenizer = self.text.tokenizer
        if not tokenizer.is_fast:
            return list(map(self._encode_without_offsets, chats))
        encodings = tokenizer.backend_tokenizer.encode_batch([chat.text for chat in chats], add_special_tokens=False)
        encoded = []
        for chat, encoding in zip(chats, encodings, strict=True):
            offsets = encoding.offsets  # Each token's (start, end) in characters.
            spans = []
            for start, stop in chat.spans:
                first_token = bisect.bisect_right(offsets, start, key=lambda offset: offset[1])
                end_token = bisect.bisect_left(offsets, stop, key=lambda offset: offset[0])
                spans.append((first_token, end_token))
            encoded.append(Encoded(array("i", encoding.ids), spans))
        return encoded
