"""Tokenize parsed rows, a batch at a time, and find the tokens that count in the loss."""

import functools
import itertools
import re
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from zerotune.data.chat.edits import RenderedSequences
from zerotune.data.chat.encoder import ChatEncoder, ChatRules
from zerotune.data.chat.template import any_of
from zerotune.data.images.processor import ImageProcessor
from zerotune.data.images.record import ImageSpan, locate
from zerotune.data.text import Encoded, TextTokenizer
from zerotune.data.tokenizer import has_own_template, template_writes_bos
from zerotune.preprocess.fields import BadRow, Dropped
from zerotune.preprocess.shapes import ParsedRow, Tokens, as_turns, has_headings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Answer = list[Encoded]
"""The sequences of one answer. Only a chat may have more than one."""
TOKEN_SPANS_THE_SEAM = "token_spans_the_seam"
"""A remark that is counted without a notice, because it matters only in a comparison with TRL."""


class RenderedRow(NamedTuple):
    """A parsed row whose texts are ready for the tokenizer."""

    parsed: ParsedRow
    texts: list[str]
    """Those of a conversation are without the history that they repeat."""
    chats: list[RenderedSequences]
    """For a conversation, the sequences of each answer."""
    remarks: set[str]
    cuts: Counter[str]
    """The number of tokens that were truncated, by the remark that reports them."""

    @property
    def size(self) -> int:
        """Its characters, or its tokens if it came with them."""
        characters = sum(map(len, self.texts))
        if characters:
            return characters
        return sum(len(answer.ids) for answer in self.parsed.answers if isinstance(answer, Tokens))


def _as_given(tokens: Tokens) -> Answer:
    """A tokenized row's answer, with its loss mask turned into spans."""
    spans = []
    start = 0
    for is_target, run in itertools.groupby(tokens.loss_mask):
        end = start + len(list(run))
        if is_target:
            spans.append((start, end))
        start = end
    return [Encoded(array("i", tokens.ids), spans)]


def _plain_texts(parsed: ParsedRow) -> list[str]:
    """The prompt alone if there is one, and then each answer joined to it, since tokens may merge at the boundary."""
    prompt = [] if parsed.prompt is None else [str(parsed.prompt)]
    return prompt + ["".join([*prompt, answer]) for answer in parsed.answers]


def _next_answer(sequences_by_text: Iterator[list[Encoded]], text_count: int) -> Answer:
    """The sequences of the next `text_count` texts, each of which may have made several."""
    answer = []
    for _ in range(text_count):
        answer += next(sequences_by_text)
    return answer


def _check_encodable(text: str) -> str:
    """JSON can spell half of a surrogate pair, on which the tokenizer would fail for the whole batch."""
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
        self.text = TextTokenizer(tokenizer, needs_bos=template_writes_bos(tokenizer))
        stops = self.rules.stop_tokens or self.rules.model_stop_tokens
        self.stops = re.compile(any_of([tokenizer.eos_token, *stops]))
        special_tokens = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile(any_of(special_tokens))
        self._has_template = has_own_template(tokenizer)
        self.images: ImageProcessor | None = None
        """The run sets it if it reads images."""

    @functools.cached_property
    def chat(self) -> ChatEncoder:
        """It is made only for conversations, so that a broken chat template does not stop a run on strings."""
        return ChatEncoder(self.text, self.rules)

    @functools.cached_property
    def _vocabulary(self) -> range:
        return range(max(self.tokenizer.get_vocab().values()) + 1)

    def _check_ids(self, parsed: ParsedRow) -> None:
        for answer in parsed.answers:
            for token in (min(answer.ids), max(answer.ids)):
                if token not in self._vocabulary:
                    raise BadRow(
                        f"the token id {token} is not among the tokenizer's {len(self._vocabulary):,}, "
                        "so the row was tokenized for another model"
                    )

    def check_placeholders(self, parsed: ParsedRow) -> None:
        """Refuse a placeholder token in the row's own text, for which the model would have no image."""
        if self.images is None:
            return
        tokens = (self.images.token, self.images.placeholder_token)
        if parsed.answers and parsed.is_tokenized:
            spelled = [tokens[1] for answer in parsed.answers if self.images.placeholder in answer.ids]
        else:
            texts = self.chat.written_by_users(parsed) if isinstance(parsed.prompt, list) else _plain_texts(parsed)
            texts.append(self.rules.system_prompt or "")
            spelled = [token for token in tokens if any(token in text for text in texts)]
        if spelled:
            error = BadRow(f"the row's text spells the model's image token {spelled[0]}, which stands for no image")
            error.advice = "Remove it. The chat template writes it for each <image> or image part that has an image"
            raise error

    def _without_padding(self, tokens: Tokens) -> Tokens:
        """A row may be padded and have no attention mask. One pad token may also be its EOS, or stand in for that."""
        ids = tokens.ids
        pad = self.tokenizer.pad_token_id
        eos = self.text.eos
        real = [position for position, token in enumerate(ids) if token != pad]
        if not real:
            return tokens
        start = real[0]
        end = real[-1] + 1
        # A single pad token at the start is the row's BOS, if the tokenizer pads with its BOS or EOS.
        if start == 1 and pad in (eos, self.text.bos):
            start = 0
        # The first pad token at the end is the row's stop token if it is the EOS, or if it stands alone for one.
        replaces_eos = end == len(ids) - 1 and ids[end - 1] != eos
        if pad == eos or replaces_eos:
            end += 1
        return Tokens(ids[start:end], tokens.loss_mask[start:end])

    def render(self, parsed: ParsedRow) -> RenderedRow:
        """Make the row's texts. Everything that can fail for one row happens here, before rows are batched."""
        remarks: set[str] = set()
        cuts: Counter[str] = Counter()
        self.check_placeholders(parsed)
        if parsed.remark:
            remarks.add(parsed.remark)
        if parsed.is_tokenized:
            self._check_ids(parsed)
            unpadded = list(map(self._without_padding, parsed.answers))
            if unpadded != parsed.answers:
                remarks.add("padding_removed")
            return RenderedRow(parsed._replace(answers=unpadded), [], [], remarks, cuts)

        chats = []
        if isinstance(parsed.prompt, list):
            parsed = self.chat.within_prompt_limit(parsed, cuts)
            texts = []
            for answer in parsed.answers:
                sequences = self.chat.render(parsed, answer, remarks)
                chats.append(sequences)
                texts += sequences.new_texts
            user_texts = self.chat.written_by_users(parsed)
        else:
            texts = _plain_texts(parsed)
            user_texts = texts
        for text in texts:
            _check_encodable(text)
        self._remark_on_text(parsed, user_texts, remarks)
        return RenderedRow(parsed, texts, chats, remarks, cuts)

    def _remark_on_text(self, parsed: ParsedRow, user_texts: list[str], remarks: set[str]) -> None:
        prompt_turns = [] if parsed.prompt is None else as_turns(parsed.prompt, "user")
        if prompt_turns and not prompt_turns[-1]["content"].strip():
            remarks.add("empty_prompt")
        is_chat = isinstance(parsed.prompt, list)
        if not is_chat and any(self.spells_a_stop(parsed, answer) for answer in parsed.answers):
            remarks.add("stop_as_text")
        if any(map(self._special.search, user_texts)):
            if "stop_as_text" not in remarks:
                remarks.add("special_strings")
        elif prompt_turns and not is_chat and self._has_template and not has_headings(parsed.prompt):
            # Text with special tokens gets no such remark, because the user has applied a template to it.
            remarks.add("not_templated")

    def spells_a_stop(self, parsed: ParsedRow, answer: str) -> bool:
        """Whether a string answer has a stop token's spelling before its end. In rendered text, that is the token."""
        if parsed.prompt is None:
            return False
        stop = self.stops.search(answer)
        return stop is not None and stop.end() < len(answer.rstrip()) and not self._special.search(parsed.prompt)

    def _plain_answers(self, parsed: ParsedRow, text_ids: list[list[int]]) -> list[Answer]:
        """The answers of a row that is not a conversation. `text_ids` are the tokens of its `_plain_texts`."""
        if parsed.is_tokenized:
            return list(map(_as_given, parsed.answers))
        prompt = [] if parsed.prompt is None else text_ids[0]
        joints = text_ids[-len(parsed.answers) :]
        answers = []
        for joint, answer in zip(joints, parsed.answers, strict=True):
            if self.spells_a_stop(parsed, answer):
                joint = prompt + self.text.with_stops_as_text(answer, self.stops)
            answers.append([self.text.completion(prompt, joint, answer)])
        return answers

    def encode(self, rendered: Sequence[RenderedRow]) -> list[list[Answer]]:
        """The answers of each row."""
        # The tokenizer is fastest on large batches, so the texts of all rows go in together and are handed back below.
        plain_texts: list[str] = []
        chats: list[RenderedSequences] = []
        for row in rendered:
            if not row.chats:
                plain_texts += row.texts
            chats += row.chats
        plain_ids = iter(self.text.from_the_start(plain_texts))
        chat_sequences = iter(self.chat.encode(itertools.chain.from_iterable(chats)) if chats else [])

        answers_by_row = []
        for row in rendered:
            if row.chats:
                answers = [_next_answer(chat_sequences, len(chat)) for chat in row.chats]
            else:
                text_ids = list(itertools.islice(plain_ids, len(row.texts)))
                if len(text_ids) > 1 and any(joint[: len(text_ids[0])] != text_ids[0] for joint in text_ids[1:]):
                    row.remarks.add(TOKEN_SPANS_THE_SEAM)
                answers = self._plain_answers(row.parsed, text_ids)
            answers_by_row.append(answers)
        return answers_by_row

    def prompt_ids(self, parsed: ParsedRow) -> list[int]:
        """What the model is given at inference, in the form that it was trained on."""
        if isinstance(parsed.prompt, list):
            text = _check_encodable(self.chat.prompt_text(parsed))
            return self.text.bare([text])[0]  # The chat template writes any BOS itself.
        text = _check_encodable(str(parsed.prompt))
        ids = self.text.from_the_start([text])[0]
        return ids or [self.text.eos]  # Generation needs a token to start from.

    def prompt_images(self, parsed: ParsedRow, ids: Sequence[int]) -> tuple[ImageSpan, ...]:
        """Where the images lie in these tokens of the row's prompt."""
        if self.images is None or not parsed.images:
            return ()
        return locate(ids, self.images.placeholder, self.chat.images_of(parsed, []))

    def text_to_classify(self, parsed: ParsedRow) -> RenderedRow:
        """`render` for a text to classify, which no template and no stop token is added to."""
        text = _check_encodable(parsed.answers[0])
        if not text.strip():
            raise Dropped("empty_text")
        remarks = {"special_strings"} if self._special.search(text) else set()
        return RenderedRow(parsed, [text], [], remarks, Counter())

    def training_prompt(self, parsed: ParsedRow, cuts: Counter[str]) -> tuple[list[int], set[str]]:
        """The tokens of a row that is only a prompt, and the remarks on it."""
        remarks: set[str] = set()
        self.check_placeholders(parsed)
        if isinstance(parsed.prompt, list):
            parsed = self.chat.within_prompt_limit(parsed, cuts)
            self.chat.conversation(parsed.prompt, parsed, remarks)  # Only its remarks are wanted here.
            if as_turns(parsed.prompt, "user")[-1]["role"] == "assistant":
                remarks.add("prefill_closed")
        elif self._has_template and not has_headings(parsed.prompt) and not self._special.search(parsed.prompt):
            remarks.add("not_templated")
        return self.prompt_ids(parsed), remarks
