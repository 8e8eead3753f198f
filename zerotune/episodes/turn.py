"""What is asked of a sampler for one turn, and what it returns. Both are token ids, and never text."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from zerotune.data.example import TokenSequence
from zerotune.data.images.record import ImageSpan, keys_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class TurnRequest(NamedTuple):
    """One completion that is wanted."""

    prompt: Sequence[int]
    seed: int
    """It has 64 bits. With the weights and the prompt, it decides the completion."""
    max_new_tokens: int
    images: tuple[ImageSpan, ...] = ()

    @property
    def keys(self) -> Sequence[int]:
        """The prompt as a cache must compare it. See `TokenSequence.keys`."""
        return keys_of(self.prompt, self.images).tolist() if self.images else self.prompt

    def as_sequence(self) -> TokenSequence:
        """The prompt, with no target."""
        return TokenSequence(np.array(self.prompt, np.int32), np.zeros(len(self.prompt), bool), images=self.images)


class Completion(NamedTuple):
    """The tokens that were sampled for a request."""

    ids: list[int]
    """With the stop token, if one was sampled."""
    logps: list[float]
    """Each token's log-prob, after the temperature and before top-k and top-p, as the trainer computes it."""
    entropy: float
    """The sum over the tokens of that distribution's entropy, or an unbiased estimate of it."""
    is_truncated: bool
    """Whether it reached `max_new_tokens` without a stop token or a stop string."""


Generate = Callable[[TurnRequest], Awaitable[Completion]]


@dataclass(frozen=True)
class StopRule:
    """What ends a turn."""

    ids: Sequence[int]
    strings: Sequence[str] = ()
    tokenizer: "PreTrainedTokenizerBase | None" = None
    """Only the strings need it."""

    def has_ended(self, completion: Sequence[int]) -> bool:
        """Whether the last token is a stop token or completes a stop string. No earlier one may have done so."""
        if completion[-1] in self.ids:
            return True
        if not self.strings:
            return False
        assert self.tokenizer is not None
        # A token has at least one byte, and decoding may drop the space before the first.
        window = max(len(string.encode()) for string in self.strings) + 1
        tail = self.tokenizer.decode(list(completion[-window:]), clean_up_tokenization_spaces=False)
        return any(string in tail for string in self.strings)
