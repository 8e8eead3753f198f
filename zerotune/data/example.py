"""The one record that every objective trains on."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

Ids = NDArray[np.int32]


class Continuation(NamedTuple):
    ids: Ids
    learned: NDArray[np.bool_]
    """Which of `ids` are predicted and scored."""


@dataclass(frozen=True, eq=False)
class Example:
    """A context, never learned and never empty, and one or two continuations that each follow it."""

    context: Ids
    continuations: tuple[Continuation, ...]
    label: bool | None = None
    key: int = 0
    """Its place in the run's pool of examples."""
    origin: str = ""
    """The file and row, for messages."""

    @property
    def tokens(self) -> int:
        return len(self.context) + sum(len(each.ids) for each in self.continuations)

    @property
    def longest(self) -> int:
        """The context with its longer continuation."""
        return len(self.context) + max(len(each.ids) for each in self.continuations)

    @property
    def learned(self) -> int:
        return sum(int(each.learned.sum()) for each in self.continuations)

    @property
    def digest(self) -> int:
        """Of the tokens and the mask. Reference log-probs and rewards are stored under it."""
        parts = [self.context, *(array for each in self.continuations for array in each)]
        lengths = np.array([len(part) for part in parts], np.int32)
        return xxhash.xxh3_64_intdigest(b"".join(part.tobytes() for part in (lengths, *parts)))

    def sequences(self) -> list[tuple[list[int], list[int]]]:
        """Each continuation with its context, as the `input_ids` and `labels` of transformers."""
        context = self.context.tolist()
        return [
            (context + ids.tolist(), [-100] * len(context) + np.where(learned, ids, -100).tolist())
            for ids, learned in self.continuations
        ]

    def filler(self) -> "Example":
        """The least that an idle rank can run in this example's place."""
        return replace(
            self, context=self.context[:1], continuations=(Continuation(self.context[:1], np.ones(1, bool)),)
        )
