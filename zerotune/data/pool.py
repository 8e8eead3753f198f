"""Every example that a run has read, whether it trains on it or not."""

import bisect
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from zerotune.data.counts import Counts
from zerotune.data.example import Example
from zerotune.data.needs import Sampling
from zerotune.data.order import Keys
from zerotune.data.store import Store
from zerotune.options.resolved import UsedTokens

NO_KEYS: Keys = np.empty(0, np.int64)
_ROW_BITS = 40


@dataclass(frozen=True)
class TokenizedPart:
    """A tokenized file or split."""

    store: Store
    counts: Counts
    digest: str
    """What identified its content when it was read."""


class ExamplePool:
    """Tokenized parts, laid end to end. An example's key is its index in them."""

    def __init__(self, parts: Iterable[TokenizedPart] = (), sampling: Sampling | None = None) -> None:
        """`sampling` is what the objective will add to each example, if these are only prompts."""
        self.sampling = sampling
        self.parts: list[TokenizedPart] = []
        self._starts = [0]
        self.extend(parts)

    def __len__(self) -> int:
        return self._starts[-1]

    def extend(self, parts: Iterable[TokenizedPart]) -> Keys:
        """Add these parts, and return their examples' keys."""
        start = len(self)
        for part in parts:
            self.parts.append(part)
            self._starts.append(len(self) + len(part.store))
        return np.arange(start, len(self))

    def keys_by_part(self) -> list[tuple[TokenizedPart, Keys]]:
        """Each part, with the keys of its examples."""
        return [(part, np.arange(*self._starts[index : index + 2])) for index, part in enumerate(self.parts)]

    def __getitem__(self, key: int) -> Example:
        index = bisect.bisect_right(self._starts, key) - 1
        return self.parts[index].store.example(int(key) - self._starts[index], int(key))

    def column(self, name: str) -> Keys:
        """One of the columns of `store.SCHEMA`, for all examples, indexed by key."""
        return np.concatenate([part.store.column(name) for part in self.parts])

    def class_names(self) -> np.ndarray:
        """Each example's `class_name`, indexed by key."""
        return np.concatenate([part.store.class_names() for part in self.parts])

    def used_tokens(self, added: Collection[int]) -> UsedTokens:
        """Those of the added tokens that occur in the examples. This reads all of their tokens."""
        anywhere: set[int] = set()
        as_target: set[int] = set()
        for part in self.parts:
            in_part, in_targets = part.store.added_token_ids(added)
            anywhere |= in_part
            as_target |= in_targets
        return UsedTokens(tuple(sorted(anywhere)), tuple(sorted(as_target)))

    def sizes(self, name: str) -> Keys:
        """One of the columns that count tokens, with any completions that will be sampled at their greatest length."""
        stored = self.column(name)
        if self.sampling is None:
            return stored
        count = self.sampling.per_prompt
        length = self.sampling.max_new_tokens
        return {
            "tokens": stored + count * length,
            "unshared_tokens": count * (stored + length),
            "longest": stored + length,
            "targets": stored + count * length,
            "sequences": stored * count,
        }[name]

    def row_ids(self) -> Keys:
        """A number for the row that each example came from. The two halves of a split pair share theirs."""
        ids = [part.store.column("row") + (index << _ROW_BITS) for index, part in enumerate(self.parts)]
        return np.concatenate(ids)

    def has_prompt(self) -> np.ndarray:
        """A mask over the examples. What a document has in place of a prompt is only its first token."""
        return (self.column("prompt_length") > 1) | (self.class_names() != "")
