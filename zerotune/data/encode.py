"""Tokenize parsed rows, a batch at a time, and find the tokens that count in the loss."""

import bisect
import datetime
import functools
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from zerotune.data.chat import ChatTemplate, Rendered
from zerotune.preprocess.fields import BadRow
from zerotune.preprocess.shapes import ParsedRow, as_turns

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Encoded(NamedTuple):
    """The tokens of one answer with its prompt, before truncation."""

    ids: list[int]
    spans: list[tuple[int, int]]
    """The ranges of tokens that count in the loss, in order."""


class RenderedRow(NamedTuple):
    """A parsed row whose texts are ready for the tokenizer."""

    parsed: ParsedRow
    texts: list[str]
    chats: list[Rendered]
    remarks: set[str]


def _check_encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(f"the text holds half of a surrogate pair, {error.object[error.start]!r}") from None
    return text


class Encoder:
    """Turns parsed rows into tokens, with one tokenizer and its chat template."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", date: datetime.date | None = None) -> None:
        self.tokenizer, self.date = tokenizer, date
        self.eos, self.bos = tokenizer.eos_token_id, tokenizer.bos_token_id
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")
        tokenizer("")  # A call resets the padding and truncation that a saved tokenizer may carry.

    @functools.cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.date)

    def render(self, parsed: ParsedRow) -> RenderedRow:
        """Make the row's texts. Everything that can fail for one row happens here, before rows are batched."""
        chats = []
        if isinstance(parsed.prompt, list):
            chats = [self.template.locate(parsed.prompt, answer, parsed.tools) for answer in parsed.answers]
            texts = [chat.text for chat in chats]
            written = [turn["content"] for turns in (parsed.prompt, *parsed.answers) for turn in turns]
        else:
            prompt = [] if parsed.prompt is None else [str(parsed.prompt)]
            texts = written = prompt + ["".join([*prompt, answer]) for answer in parsed.answers]
        _check_encodable("".join(texts))
        remarks = set().union(*(chat.remarks for chat in chats))
        asked = [] if parsed.prompt is None else as_turns(parsed.prompt, "user")
        if asked and not asked[-1]["content"].strip():
            remarks.add("empty_prompt")
        if any(map(self._special.search, written)):
            remarks.add("special_strings")
        return RenderedRow(parsed, texts, chats, remarks)

    def string_ids(self, texts: list[str]) -> list[list[int]]:
        """The tokens of each text, with the special tokens that the tokenizer adds."""
        if self.tokenizer.is_fast:  # The Python wrapper would take as long as the tokenizing itself.
            rows = [encoding.ids for encoding in self.tokenizer.backend_tokenizer.encode_batch_fast(texts)]
        else:
            rows = [self.tokenizer(text)["input_ids"] for text in texts]
        # A text that spells its BOS out must not get a second one.
        return [
            ids[1:] if ids[:2] == [self.bos, self.bos] and not text.startswith(2 * self.tokenizer.bos_token) else ids
            for ids, text in zip(rows, texts, strict=True)
        ]

    def _bare(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]

    def _answer_alone(self, prompt: list[int], joint: list[int], answer: str) -> list[int]:
        """The answer's tokens, where tokenizing it with its prompt merges tokens across the boundary.

        SentencePiece puts a space before a bare answer, so the answer is also tried after some anchor text.
        """
        wanted = self._spelled(joint)
        for anchor in ("", "\n", "§", self.tokenizer.eos_token):
            lead, ids = self._bare(anchor), self._bare(anchor + answer)
            if ids[: len(lead)] == lead and self._spelled(prompt + ids[len(lead) :]) == wanted:
                return ids[len(lead) :]
        return self._bare(answer)

    def _spelled(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _strings(self, parsed: ParsedRow, rows: list[list[int]]) -> list[Encoded]:
        prompt = [] if parsed.prompt is None else rows[0]
        encoded = []
        for answer, ids in zip(parsed.answers, rows[-len(parsed.answers) :], strict=True):
            if ids[: len(prompt)] != prompt:
                ids = prompt + self._answer_alone(prompt, ids, answer)
            if len(ids) == len(prompt) or ids[-1] != self.eos:
                ids = [*ids, self.eos]
            encoded.append(Encoded(ids, [(len(prompt), len(ids))]))
        return encoded

    def _chats(self, chats: list[Rendered]) -> list[Encoded]:
        if not self.tokenizer.is_fast:  # There are no offsets, so count the tokens before each boundary.
            return [
                Encoded(self._bare(text), [(len(self._bare(text[:a])), len(self._bare(text[:b]))) for a, b in spans])
                for text, spans, _ in chats
            ]
        encodings = self.tokenizer.backend_tokenizer.encode_batch(
            [chat.text for chat in chats], add_special_tokens=False
        )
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
            encoded.append(Encoded(encoding.ids, spans))
        return encoded

    def encode(self, rendered: Sequence[RenderedRow]) -> list[list[Encoded]]:
        """For each row, one `Encoded` per answer."""
        strings = iter(self.string_ids([text for row in rendered if not row.chats for text in row.texts]))
        chats = iter(self._chats([chat for row in rendered for chat in row.chats]))
        return [
            [next(chats) for _ in row.chats] or self._strings(row.parsed, [next(strings) for _ in row.texts])
            for row in rendered
        ]

    def prompt_ids(self, parsed: ParsedRow) -> list[int]:
        """What the model is given at inference, in the form that it was trained on."""
        if isinstance(parsed.prompt, list):
            turns, tools, _ = self.template.adapt(parsed.prompt, parsed.tools)
            return self._bare(_check_encodable(self.template.render(turns, tools, generation=True)))
        return self.string_ids([_check_encodable(str(parsed.prompt))])[0] or [self.eos]
