"""Tokenize parsed rows, a batch at a time, and find the tokens that count in the loss."""

import functools
import itertools
import re
from array import array
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from zerotune.data.chat.encoder import ChatEncoder, ChatRules
from zerotune.data.chat.template import Rendered, any_of
from zerotune.data.text import Encoded, TextTokenizer
from zerotune.data.tokenizer import has_own_template
from zerotune.preprocess.fields import BadRow
from zerotune.preprocess.shapes import ParsedRow, Tokens, as_turns

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Answer = list[Encoded]
"""The sequences of one answer. Only a chat may have more than one."""


class RenderedRow(NamedTuple):
    """A parsed row whose texts are ready for the tokenizer."""

    parsed: ParsedRow
    texts: list[str]
    chats: list[list[Rendered]]
    """For a conversation, the sequences of each answer."""
    remarks: set[str]
    cuts: Counter[str]
    """The number of tokens that were truncated, by the remark that reports them."""

    @property
    def size(self) -> int:
        """Its characters, or its tokens if it came with them."""
        return sum(map(len, self.texts)) or sum(
            len(side.ids) for side in self.parsed.answers if isinstance(side, Tokens)
        )


def _as_given(tokens: Tokens) -> Answer:
    spans, end = [], 0
    for is_target, run in itertools.groupby(tokens.loss_mask):
        start, end = end, end + len(list(run))
        spans += [(start, end)] * is_target
    return [Encoded(array("i", tokens.ids), spans)]


def _check_encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(f"the text holds half of a surrogate pair, {error.object[error.start]!r}") from None
    return text


class Encoder:
    """Turns parsed rows into tokens, with one tokenizer and its chat template."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", rules: ChatRules | None = None) -> None:
        self.tokenizer = tokenizer
        self.rules = rules or ChatRules()
        self.text = TextTokenizer(tokenizer)
        self._special = re.compile(
            any_of(one.content for one in tokenizer.added_tokens_decoder.values() if one.special)
        )
        self._has_template = has_own_template(tokenizer)

    @functools.cached_property
    def chat(self) -> ChatEncoder:
        """It is made only for conversations, so that a broken chat template does not stop a run on strings."""
        return ChatEncoder(self.text, self.rules)

    @functools.cached_property
    def _vocabulary(self) -> range:
        return range(max(self.tokenizer.get_vocab().values()) + 1)

    def _check_ids(self, parsed: ParsedRow) -> None:
        for token in (bound(side.ids) for side in parsed.answers for bound in (min, max)):
            if token not in self._vocabulary:
                raise BadRow(
                    f"the token id {token} is not among the tokenizer's {len(self._vocabulary):,}, "
                    "so the row was tokenized for another model"
                )

    def _without_padding(self, tokens: Tokens) -> Tokens:
        """A row may be padded and have no attention mask. One pad token may also be its EOS, or stand in for that."""
        ids, pad, eos = tokens.ids, self.tokenizer.pad_token_id, self.text.eos
        if not (real := [at for at, token in enumerate(ids) if token != pad]):
            return tokens
        start, end = real[0], real[-1] + 1
        is_a_stop = pad == eos or (end == len(ids) - 1 and ids[end - 1] != eos)
        kept = slice(0 if start == 1 and pad in (eos, self.text.bos) else start, end + is_a_stop)
        return Tokens(ids[kept], tokens.loss_mask[kept])

    def render(self, parsed: ParsedRow) -> RenderedRow:
        """Make the row's texts. Everything that can fail for one row happens here, before rows are batched."""
        chats, remarks, cuts = [], {parsed.remark} if parsed.remark else set[str](), Counter[str]()
        if parsed.is_tokenized:
            self._check_ids(parsed)
            sides = list(map(self._without_padding, parsed.answers))
            remarks |= {"padding_removed"} if sides != parsed.answers else set()
            return RenderedRow(parsed._replace(answers=sides), [], [], remarks, cuts)
        if is_chat := isinstance(parsed.prompt, list):
            parsed = self.chat.within_prompt_limit(parsed, cuts)
            chats = [self.chat.render(parsed, answer, remarks) for answer in parsed.answers]
            texts, written = [one.text for chat in chats for one in chat], self.chat.written_by_users(parsed)
        else:
            prompt = [] if parsed.prompt is None else [str(parsed.prompt)]
            texts = written = prompt + ["".join([*prompt, answer]) for answer in parsed.answers]
        _check_encodable("".join(texts))
        asked = [] if parsed.prompt is None else as_turns(parsed.prompt, "user")
        if asked and not asked[-1]["content"].strip():
            remarks.add("empty_prompt")
        if any(map(self._special.search, written)):
            remarks.add("special_strings")
        elif asked and not is_chat and self._has_template:  # With special tokens, the user has applied a template.
            remarks.add("not_templated")
        return RenderedRow(parsed, texts, chats, remarks, cuts)

    def _strings(self, parsed: ParsedRow, rows: list[list[int]]) -> list[Answer]:
        if parsed.is_tokenized:
            return list(map(_as_given, parsed.answers))
        prompt, joints = [] if parsed.prompt is None else rows[0], rows[-len(parsed.answers) :]
        return [[self.text.completion(prompt, *both)] for both in zip(joints, parsed.answers, strict=True)]

    def encode(self, rendered: Sequence[RenderedRow]) -> list[list[Answer]]:
        """The answers of each row."""
        strings = iter(self.text.from_the_start([text for row in rendered if not row.chats for text in row.texts]))
        sequences = [one for row in rendered for chat in row.chats for one in chat]
        encoded = iter(self.chat.encode(sequences) if sequences else [])
        return [
            [[sequence for _ in chat for sequence in next(encoded)] for chat in row.chats]
            or self._strings(row.parsed, [next(strings) for _ in row.texts])
            for row in rendered
        ]

    def prompt_ids(self, parsed: ParsedRow) -> list[int]:
        """What the model is given at inference, in the form that it was trained on."""
        if isinstance(parsed.prompt, list):
            return self.text.bare([_check_encodable(self.chat.prompt_text(parsed))])[0]
        return self.text.from_the_start([_check_encodable(str(parsed.prompt))])[0] or [self.text.eos]

    def training_prompt(self, parsed: ParsedRow, cuts: Counter[str]) -> tuple[list[int], set[str]]:
        """The tokens of a row that is only a prompt, and the remarks on it."""
        remarks: set[str] = set()
        if isinstance(parsed.prompt, list):
            parsed = self.chat.within_prompt_limit(parsed, cuts)
            self.chat.conversation(parsed.prompt, parsed, remarks)
            if as_turns(parsed.prompt, "user")[-1]["role"] == "assistant":
                remarks.add("prefill_closed")
        elif self._has_template and not self._special.search(parsed.prompt):
            remarks.add("not_templated")
        return self.prompt_ids(parsed), remarks
