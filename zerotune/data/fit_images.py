"""Carry a row's images through truncation, which compares and cuts plain arrays of ids.

For that time, each placeholder token is replaced by a negative number that names its image within the row.
"""

from array import array
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from zerotune.data.example import Example, TokenSequence
from zerotune.data.images.record import ImageSpan, StoredImage, locate
from zerotune.data.text import Encoded


class NumberedImages:
    """The images of one row."""

    def __init__(self, placeholder: int) -> None:
        self.placeholder = placeholder
        self.numbers: dict[StoredImage, int] = {}

    def numbered(self, sequence: Encoded, images: Sequence[StoredImage]) -> Encoded:
        """A copy of a sequence that has the first of these images."""
        ids = np.array(sequence.ids, np.int32)
        for span in locate(ids, self.placeholder, images):
            ids[span.placeholder_positions(ids)] = -1 - self.numbers.setdefault(span.image, len(self.numbers))
        return Encoded(array("i", ids.tobytes()), sequence.spans)

    def _restored(self, sequence: TokenSequence) -> TokenSequence:
        images = list(self.numbers)
        ids = sequence.input_ids
        end = len(ids)
        spans = []
        positions = np.flatnonzero(ids < 0)
        while len(positions):
            image = images[-1 - ids[positions[0]]]
            if len(positions) < image.placeholders:
                # The cut has gone through this image. No target follows it, so the sequence can end before it.
                end = int(positions[0])
                break
            spans.append(ImageSpan(int(positions[0]), int(positions[image.placeholders - 1]) + 1, image))
            positions = positions[image.placeholders :]
        input_ids = np.where(ids < 0, np.int32(self.placeholder), ids)[:end]
        return replace(sequence, input_ids=input_ids, loss_mask=sequence.loss_mask[:end], images=tuple(spans))

    def restored(self, example: Example) -> Example:
        """The example with its placeholder tokens again, and with the spans of its images."""
        return replace(example, sequences=tuple(map(self._restored, example.sequences)))
