"""What a run keeps of an image, and where the image lies in a sequence."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_KEY_DIGITS = 15


class StoredImage(NamedTuple):
    """A reference to an image. Runs store these fields in this order."""

    digest: str
    """A hash of the file's content and of the processor's settings. Images with the same one are computed once."""
    checksum: str
    """A hash of the content alone."""
    name: str
    """What messages call it."""
    path: str
    stamp: str
    """The file's size and times when it was read. While they hold, it need not be read to see that it is the same."""
    width: int
    height: int
    placeholders: int
    """The number of tokens whose embeddings the vision tower gives."""
    grid: tuple[int, ...] = ()
    """For a model with mRoPE, the processor's `image_grid_thw`."""

    @property
    def key(self) -> int:
        """A number in place of its tokens' ids, which no token has."""
        return -1 - int(self.digest[:_KEY_DIGITS], 16)


class RowImage(NamedTuple):
    """An image of a row that is being tokenized."""

    token: str
    """What the chat template writes for an image."""
    text: str
    """What the processor makes of that token for this image."""
    stored: StoredImage


class ImageSpan(NamedTuple):
    """From an image's first placeholder token to its last. Some models have separators in between."""

    start: int
    end: int
    image: StoredImage

    def shifted(self, offset: int) -> "ImageSpan":
        """The span of the same image at a later position."""
        return ImageSpan(self.start + offset, self.end + offset, self.image)

    def placeholder_positions(self, ids: NDArray[np.int32]) -> NDArray[np.int64]:
        """Where its placeholder tokens are in the sequence."""
        return self.start + np.flatnonzero(ids[self.start : self.end] == ids[self.start])


def locate(ids: Sequence[int] | np.ndarray, placeholder: int, images: Iterable[StoredImage]) -> tuple[ImageSpan, ...]:
    """The spans of as many of these images, in order, as the sequence has."""
    positions = np.flatnonzero(np.asarray(ids) == placeholder)
    spans = []
    for image in images:
        if len(positions) < image.placeholders:
            break
        spans.append(ImageSpan(int(positions[0]), int(positions[image.placeholders - 1]) + 1, image))
        positions = positions[image.placeholders :]
    if len(positions):
        raise ValueError(f"{len(positions)} placeholder tokens belong to no image")
    return tuple(spans)


def keys_of(ids: Sequence[int] | np.ndarray, spans: Iterable[ImageSpan]) -> NDArray[np.int64]:
    """The ids, with each image's key over its span. Prefixes with equal keys have equal activations.

    Two images differ in their first key, so a prefix tree never forks inside one.
    """
    keys = np.array(ids, np.int64)
    for span in spans:
        keys[span.start : span.end] = span.image.key
    return keys


def distinct(spans: Iterable[ImageSpan]) -> list[StoredImage]:
    """Each image once, in the order in which they first occur."""
    return list({span.image.digest: span.image for span in spans}.values())
