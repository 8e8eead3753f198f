"""Samples -> token ids, and which of them are learned. Texts go to the tokenizer a batch at a time."""

import bisect
import datetime
import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from zerotune.data.chat import ChatTemplate, Rendered
from zerotune.preprocess.fields import BadRow
from zerotune.preprocess.shapes import Sample, as_turns


class Encoded(NamedTuple):
    """One answer with its prompt, uncut."""

    ids: list[int]
    spans: list[tuple[int, int]]
    """The tokens to learn, as ranges in order."""


class Draft(NamedTuple):
    """A sample whose texts are ready for the tokenizer."""

    sample: Sample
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
    def __init__(self, tokenizer: Any, date: datetime.date | None = None) -> None:
        self.tokenizer, self.date = tokenizer, date
        self.eos, self.bos = tokenizer.eos_token_id, tokenizer.bos_token_id
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")
        tokenizer("")  # a call resets the padding and truncation that a saved tokenizer may carry

    @functools.cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.date)

    def draft(self, sample: Sample) -> Draft:
        """All the work that can fail on one row, done before the batch is put together."""
        chats = []
        if isinstance(sample.prompt, list):
            chats = [self.template.locate(sample.prompt, answer, sample.tools) for answer in sample.answers]
            texts = [chat.text for chat in chats]
            written = [turn["content"] for turns in (sample.prompt, *sample.answers) for turn in turns]
        else:
            prompt = [] if sample.prompt is None else [str(sample.prompt)]
            texts = written = prompt + ["".join([*prompt, answer]) for answer in sample.answers]
        _check_encodable("".join(texts))
        remarks = set().union(*(chat.remarks for chat in chats))
        asked = [] if sample.prompt is None else as_turns(sample.prompt, "user")
        if asked and not asked[-1]["content"].strip():
            remarks.add("empty_prompt")
        if any(map(self._special.search, written)):
            remarks.add("special_strings")
        return Draft(sample, texts, chats, remarks)

    def string_ids(self, texts: list[str]) -> list[list[int]]:
        if self.tokenizer.is_fast:  # the wrapper's conversions cost as much as the tokenizing
            rows = [each.ids for each in self.tokenizer.backend_tokenizer.encode_batch_fast(texts)]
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
        """For a seam where tokens merge. SentencePiece puts a space before a bare answer, but not after an anchor."""
        wanted = self._spelled(joint)
        for anchor in ("", "\n", "§", self.tokenizer.eos_token):
            lead, ids = self._bare(anchor), self._bare(anchor + answer)
            if ids[: len(lead)] == lead and self._spelled(prompt + ids[len(lead) :]) == wanted:
                return ids[len(lead) :]
        return self._bare(answer)

    def _spelled(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _strings(self, sample: Sample, rows: list[list[int]]) -> list[Encoded]:
        prompt = [] if sample.prompt is None else rows[0]
        encoded = []
        for answer, ids in zip(sample.answers, rows[-len(sample.answers) :], strict=True):
            if ids[: len(prompt)] != prompt:
                ids = prompt + self._answer_alone(prompt, ids, answer)
            if len(ids) == len(prompt) or ids[-1] != self.eos:
                ids = [*ids, self.eos]
            encoded.append(Encoded(ids, [(len(prompt), len(ids))]))
        return encoded

    def _chats(self, chats: list[Rendered]) -> list[Encoded]:
        if not self.tokenizer.is_fast:  # no offsets: count the tokens before each boundary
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

    def encode(self, drafts: Sequence[Draft]) -> list[list[Encoded]]:
        """For each draft, one `Encoded` an answer."""
        strings = iter(self.string_ids([text for draft in drafts if not draft.chats for text in draft.texts]))
        chats = iter(self._chats([chat for draft in drafts for chat in draft.chats]))
        return [
            [next(chats) for _ in draft.chats] or self._strings(draft.sample, [next(strings) for _ in draft.texts])
            for draft in drafts
        ]

    def prompt_ids(self, sample: Sample) -> list[int]:
        """What the model is given at inference, in the form that it was trained on."""
        if isinstance(sample.prompt, list):
            turns, tools, _ = self.template.adapt(sample.prompt, sample.tools)
            return self._bare(_check_encodable(self.template.render(turns, tools, generation=True)))
        return self.string_ids([_check_encodable(str(sample.prompt))])[0] or [self.eos]
