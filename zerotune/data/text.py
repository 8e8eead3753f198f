"""Tokenize plain text: a prompt as it is tokenized at inference, and an answer so that it continues the prompt."""

import functools
import re
from array import array
from typing import TYPE_CHECKING, NamedTuple

from zerotune.data.long_text import LONG_TEXT, LongTexts, in_small_calls

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_LEADING_PUNCTUATION = re.compile(r"\W+(?=\w)|.", re.DOTALL)


class Encoded(NamedTuple):
    """The tokens of one sequence, before truncation."""

    ids: "array[int]"
    """32-bit, and so quick to copy: a chat's sequences each repeat its history."""
    spans: list[tuple[int, int]]
    """The ranges of tokens that count in the loss, in order."""


class TextTokenizer:
    """A tokenizer, called in batches and without its Python wrapper, which would take as long as the tokenizing."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", needs_bos: bool = False) -> None:
        """With `needs_bos`, a text starts with the BOS even if the tokenizer does not add it."""
        self.tokenizer = tokenizer
        self.eos = tokenizer.eos_token_id
        self.bos = tokenizer.bos_token_id
        # The call also resets the padding and truncation that a saved tokenizer may carry.
        self.appends_eos = tokenizer("a")["input_ids"][-1:] == [self.eos]
        self.lacks_bos = needs_bos and tokenizer("a")["input_ids"][:1] != [self.bos]
        self._long_texts = LongTexts(functools.partial(self._whole, add_special_tokens=False))

    def _whole(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        if not self.tokenizer.is_fast:
            return [self.tokenizer(text, add_special_tokens=add_special_tokens)["input_ids"] for text in texts]
        rows = []
        for group in in_small_calls(texts):
            encodings = self.tokenizer.backend_tokenizer.encode_batch_fast(group, add_special_tokens=add_special_tokens)
            rows += [encoding.ids for encoding in encodings]
        return rows

    @functools.cached_property
    def _can_cut(self) -> bool:
        """A Unigram model breaks ties by sums over all the text before, which a piece of it would not have."""
        return self.tokenizer.is_fast and type(self.tokenizer.backend_tokenizer.model).__name__ != "Unigram"

    def _with_special_tokens(self, ids: list[int]) -> list[int]:
        """The tokens between those that the tokenizer puts around any text."""
        probe = self.tokenizer.backend_tokenizer.encode("a")
        is_added = probe.special_tokens_mask
        start = is_added.index(0)
        end = start + is_added.count(0)
        return probe.ids[:start] + ids + probe.ids[end:]

    def _encode(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        if max(map(len, texts), default=0) < LONG_TEXT or not self._can_cut:
            return self._whole(texts, add_special_tokens)
        of_short_texts = iter(self._whole([text for text in texts if len(text) < LONG_TEXT], add_special_tokens))
        rows = []
        for text in texts:
            if len(text) < LONG_TEXT:
                rows.append(next(of_short_texts))
            elif add_special_tokens:
                rows.append(self._with_special_tokens(self._long_texts.tokens(text)))
            else:
                rows.append(self._long_texts.tokens(text))
        return rows

    def bare(self, texts: list[str]) -> list[list[int]]:
        """The tokens of each text, and no others."""
        return self._encode(texts, add_special_tokens=False)

    def as_called(self, texts: list[str]) -> list[list[int]]:
        """The tokens that calling the tokenizer gives each text, as transformers' pipelines do."""
        return self._encode(texts, add_special_tokens=True)

    @functools.cached_property
    def _added_around(self) -> tuple[int, int]:
        """How many special tokens the tokenizer puts before any text, and how many after it."""
        is_added = self.tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"]
        return is_added.index(0), is_added[::-1].index(0)

    def truncated_as_called(self, ids: list[int], limit: int) -> list[int]:
        """Tokens from `as_called`, as `truncation=True` would leave them: the special ones at both ends are kept."""
        excess = len(ids) - limit
        if excess <= 0:
            return ids
        before, after = self._added_around
        start = before if self.tokenizer.truncation_side == "left" else max(0, limit - after)
        return ids[:start] + ids[start + excess :]

    def from_the_start(self, texts: list[str]) -> list[list[int]]:
        """The tokens of each text, after the BOS that the tokenizer adds. An EOS that it adds would end the prompt."""
        rows = []
        for ids, text in zip(self._encode(texts, add_special_tokens=True), texts, strict=True):
            if self.appends_eos:
                ids = ids[:-1]
            if self.lacks_bos:
                ids = [self.bos, *ids]
            # A text that spells its BOS out must not get a second one.
            if ids[:2] == [self.bos, self.bos] and not text.startswith(2 * self.tokenizer.bos_token):
                ids = ids[1:]
            rows.append(ids)
        return rows

    @property
    def opening(self) -> list[int]:
        """The tokens that every text starts with, which are a BOS or none with most tokenizers."""
        return self.from_the_start([""])[0]

    def _continuation(self, text: str) -> list[int]:
        """The tokens of a text that follows another. Alone, SentencePiece would put a space before it."""
        for anchor in ("\n", "§"):
            anchor_ids, anchored = self.bare([anchor, anchor + text])
            if anchored[: len(anchor_ids)] == anchor_ids:
                return anchored[len(anchor_ids) :]
        return self.bare([text])[0]

    def with_stops_as_text(self, answer: str, stops: re.Pattern[str]) -> list[int]:
        """The tokens of an answer in which only a stop token at the very end is that token. Others are spelled out."""
        ids = []
        start = 0
        for stop in stops.finditer(answer):
            if stop.end() < len(answer):
                # The tokenizer would find the token in any text that holds it whole, so the text is cut inside it.
                opening = _LEADING_PUNCTUATION.match(stop.group())
                assert opening is not None
                cut = stop.start() + opening.end()
                ids += self._continuation(answer[start:cut])
                start = cut
        return ids + self._continuation(answer[start:])

    def answer_alone(self, prompt: list[int], joint: list[int], answer: str) -> list[int]:
        """The answer's tokens, where tokenizing it with its prompt merges tokens across the boundary.

        SentencePiece puts a space before a bare answer, so the answer is also tried after some anchor text.
        """
        wanted = self._spelled(joint)
        for anchor in ("", "\n", "§", self.tokenizer.eos_token):
            anchor_ids, anchored = self.bare([anchor, anchor + answer])
            if anchored[: len(anchor_ids)] != anchor_ids:  # The answer merges with this anchor too.
                continue
            answer_ids = anchored[len(anchor_ids) :]
            if self._spelled(prompt + answer_ids) == wanted:
                return answer_ids
        return self.bare([answer])[0]

    def _spelled(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def completion(self, prompt: list[int], joint: list[int], answer: str) -> Encoded:
        """The prompt's tokens, then the answer's and one EOS. `joint` are the tokens of the two texts together."""
        ids = joint
        if joint[: len(prompt)] != prompt:
            # At inference the prompt is tokenized alone, so its tokens must not merge with the answer's.
            ids = prompt + self.answer_alone(prompt, joint, answer)
        if len(ids) == len(prompt) or ids[-1] != self.eos:
            ids = [*ids, self.eos]
        return Encoded(array("i", ids), [(len(prompt), len(ids))])
