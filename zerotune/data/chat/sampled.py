"""A completion before and after it is parsed."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from zerotune.data.chat.template import ChatTemplate
from zerotune.preprocess.fields import Row

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Sampled(NamedTuple):
    """A completion without its stop token."""

    ids: list[int]
    text: str
    needs_ids: bool
    """Whether ordinary tokens spell a control token. Only given the ids can transformers' parser tell the two apart,
    but it then takes time that is quadratic in the number of special tokens, of which there may be thousands."""


class Reply(NamedTuple):
    """The parts of a completion."""

    content: str
    reasoning: str
    calls: list[Row]


def exact_text(tokenizer: "PreTrainedTokenizerBase", ids: Sequence[int]) -> str:
    """The text of the ids, with their special tokens."""
    return tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)


def decoded(template: ChatTemplate, ids: list[int]) -> Sampled:
    """The ids with their text."""
    tokenizer = template.tokenizer
    text = exact_text(tokenizer, ids)
    counts = Counter(ids)
    for token in template.control_tokens:
        if text.count(token) > counts[tokenizer.convert_tokens_to_ids(token)]:
            return Sampled(ids, text, needs_ids=tokenizer.is_fast)
    return Sampled(ids, text, needs_ids=False)
