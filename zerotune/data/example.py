"""The record that every objective trains on. It knows nothing of packing or padding."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from zerotune.data.images.record import ImageSpan, StoredImage, distinct, keys_of
from zerotune.data.prefixes import Ids, depth_first

CHOSEN = "chosen"
REJECTED = "rejected"
_IGNORE_INDEX = -100  # The label that transformers leaves out of the loss.


@dataclass(frozen=True, eq=False)
class TokenSequence:
    """A whole sequence, from its first token, as the model would see it alone."""

    input_ids: Ids
    loss_mask: NDArray[np.bool_]
    """True for the targets: the tokens that are predicted and count in the loss."""
    side: str = ""
    """What the sequence is within its example, such as `CHOSEN` or `REJECTED`."""
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Arrays with one entry per target, such as reference log-probs or advantages."""
    episode: int | None = None
    """An example's sequences with the same number always run in one micro-batch."""
    images: tuple[ImageSpan, ...] = ()

    def __len__(self) -> int:
        return len(self.input_ids)

    @functools.cached_property
    def keys(self) -> np.ndarray:
        """What to compare and to hash. All images have the same placeholder ids, so each has its own key here."""
        if not self.images:
            return self.input_ids
        return keys_of(self.input_ids, self.images)

    def images_before(self, position: int) -> tuple[ImageSpan, ...]:
        """Those of a prefix that does not end inside one."""
        return tuple(span for span in self.images if span.start < position)

    @property
    def targets(self) -> int:
        return int(np.count_nonzero(self.loss_mask))

    def as_lists(self) -> tuple[list[int], list[int]]:
        """The `input_ids` and `labels` of transformers."""
        labels = np.where(self.loss_mask, self.input_ids, _IGNORE_INDEX)
        return self.input_ids.tolist(), labels.tolist()


@dataclass(frozen=True, eq=False)
class Example:
    """Any number of sequences that count as one in the batch size: an answer, a pair, or the turns of a chat."""

    sequences: tuple[TokenSequence, ...]
    prompt_length: int
    """All sequences start with this many identical tokens, none of which is a target."""
    label: bool | None = None
    """Whether the answer is desirable, where the data says."""
    key: int = 0
    """The example's index in the run's `ExamplePool`."""
    origin: str = ""
    """The file and row, for messages."""
    row: int = 0
    prompt_digest: int = 0
    """For an example of the data, a hash of its prompt."""
    fraction: float = 1.0
    """For one of the `parts` of an example, how much of that example it is."""
    greetings: int = 0
    """How many of a chat's learned turns come before its first question. It is not stored."""
    record: bytes = b""
    """For a prompt without an answer, JSON with its text and its row's other columns."""
    class_name: str = ""
    """For a text to classify, its label. Such an example is all prompt."""

    @classmethod
    def of(cls, prompt: Ids, *completions: Ids, images: tuple[ImageSpan, ...] = ()) -> Self:
        """One sequence for each completion, all of whose tokens are targets. The images are the prompt's."""
        sequences = []
        for completion in completions:
            input_ids = np.concatenate([prompt, completion]).astype(np.int32)
            loss_mask = np.arange(len(input_ids)) >= len(prompt)
            sequences.append(TokenSequence(input_ids, loss_mask, images=images))
        return cls(tuple(sequences), len(prompt))

    def with_completions(self, completions: Sequence[Sequence[int]]) -> Self:
        """This prompt, once with each completion."""
        prompt = self.sequences[0].input_ids[: self.prompt_length]
        arrays = [np.array(ids, np.int32) for ids in completions]
        images = self.sequences[0].images_before(self.prompt_length)
        return replace(self, sequences=self.of(prompt, *arrays, images=images).sequences)

    @property
    def images(self) -> list[StoredImage]:
        """Each of its images once."""
        return distinct(span for sequence in self.sequences for span in sequence.images)

    @property
    def tokens(self) -> int:
        """The prompt counts once, and so does any history that the turns of a chat have in common."""
        if len(self.sequences) == 1:
            return len(self.sequences[0])
        sides: dict[str, list[Ids]] = {}
        for sequence in self.sequences:
            sides.setdefault(sequence.side, []).append(sequence.keys)
        # The sides share only the prompt. Within a side, sequences share all of any prefix that they have in common.
        shared = self.prompt_length * (len(sides) - 1)
        for sequences in sides.values():
            if len(sequences) > 1:
                shared += sum(length for _, length in depth_first(sequences))
        return self.unshared_tokens - shared

    @property
    def unshared_tokens(self) -> int:
        """The tokens of all its sequences, each counted whole."""
        return sum(map(len, self.sequences))

    @property
    def longest(self) -> int:
        return max(map(len, self.sequences))

    @property
    def targets(self) -> int:
        return sum(sequence.targets for sequence in self.sequences)

    @property
    def digest(self) -> int:
        """A hash of the tokens, the images, the loss masks and any class.

        Stored reference log-probs and rewards use it, so it cannot change.
        """
        start = self.prompt_length
        parts: list[np.ndarray] = [self.sequences[0].keys[:start]]
        for sequence in self.sequences:
            parts += [sequence.keys[start:], sequence.loss_mask[start:]]
        # The lengths are hashed too, so that the same bytes in other parts give another digest.
        lengths = np.array([len(part) for part in parts], np.int32)
        content = b"".join(part.tobytes() for part in (lengths, *parts))
        return xxhash.xxh3_64_intdigest(content + self.class_name.encode())

    def parts(self) -> list[Self]:
        """An example for each of its sequences, or for each of its episodes."""
        bundles: dict[object, list[TokenSequence]] = {}
        for sequence in self.sequences:
            key = sequence if sequence.episode is None else sequence.episode
            bundles.setdefault(key, []).append(sequence)
        fraction = self.fraction / len(bundles)
        return [replace(self, sequences=tuple(bundle), fraction=fraction) for bundle in bundles.values()]

    def with_extras(self, **arrays: np.ndarray) -> Self:
        """A copy with more extras. Each array covers the targets of all sequences, in order."""
        sequences = []
        start = 0
        for sequence in self.sequences:
            end = start + sequence.targets
            extras = dict(sequence.extras)
            for name, array in arrays.items():
                extras[name] = array[start:end]
            sequences.append(replace(sequence, extras=extras))
            start = end
        return replace(self, sequences=tuple(sequences))

    def extra(self, name: str) -> np.ndarray:
        """One of the extras, over the targets of all sequences."""
        return np.concatenate([sequence.extras[name] for sequence in self.sequences])
