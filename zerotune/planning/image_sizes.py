"""The sizes of a run's images, from the corpus's statistics and a sample of its examples."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from zerotune.data.corpus import Corpus
from zerotune.data.images.record import StoredImage
from zerotune.data.order import Keys

_SAMPLED_EXAMPLES = 64


def _representatives(corpus: Corpus, counts: Keys, tokens: Keys) -> tuple[StoredImage, ...]:
    """The smallest, the median and the largest image of a sample. The examples with the most image tokens are in it."""
    keys = np.union1d(corpus.train, corpus.eval)
    keys = keys[counts[keys] > 0]
    if not len(keys):
        return ()
    by_mean = keys[np.argsort(tokens[keys] / counts[keys], kind="stable")]
    by_total = keys[np.argsort(tokens[keys], kind="stable")]
    spread = by_mean[np.arange(_SAMPLED_EXAMPLES + 1) * (len(keys) - 1) // _SAMPLED_EXAMPLES]

    def images_of(chosen: Keys) -> list[StoredImage]:
        images = [image for example in corpus.examples(np.unique(chosen)) for image in example.images]
        return sorted(images, key=lambda image: (image.placeholders, image.width * image.height, image.width))

    typical = images_of(spread)
    largest = images_of(np.append(by_total[-_SAMPLED_EXAMPLES:], by_mean[-1]))[-1]
    chosen = (typical[0], typical[len(typical) // 2], typical[-1], largest)
    by_placeholders = {image.placeholders: image for image in chosen}
    return tuple(by_placeholders[count] for count in sorted(by_placeholders))


@dataclass(frozen=True, eq=False)
class ImageSizes:
    """The images of the examples in `DataSizes`, in the same order."""

    counts: Keys
    tokens: Keys
    """The placeholders of each example's distinct images."""
    representatives: tuple[StoredImage, ...]
    """A few images that span the sizes in the data, smallest first."""
    largest: int
    """The placeholders of the largest image."""
    most_tokens: int
    """The most placeholders that any training example has."""
    epoch_tokens: int
    """The placeholders in all training examples."""
    first_epoch_fraction: float
    """The fraction of the run's steps that are in its first epoch."""

    @classmethod
    def of(cls, corpus: Corpus, keys: Keys, first_epoch_fraction: float) -> "ImageSizes | None":
        """Those of the examples with these keys, or None if the run has no image."""
        if not corpus.has_images:
            return None
        counts = corpus.pool.column("image_count").astype(np.int64)
        tokens = corpus.pool.column("image_tokens").astype(np.int64)
        representatives = _representatives(corpus, counts, tokens)
        if not representatives:
            return None
        return cls(
            counts=counts[keys],
            tokens=tokens[keys],
            representatives=representatives,
            largest=representatives[-1].placeholders,
            most_tokens=int(tokens[corpus.train].max()),
            epoch_tokens=int(tokens[corpus.train].sum()),
            first_epoch_fraction=first_epoch_fraction,
        )

    @functools.cached_property
    def mean(self) -> int:
        """The placeholders of an image of the mean size."""
        count = int(self.counts.sum())
        return round(int(self.tokens.sum()) / count) if count else self.largest

    def resized(self, count: int) -> "ImageSizes":
        """For this many examples, which repeat these if they are more."""
        return replace(self, counts=np.resize(self.counts, count), tokens=np.resize(self.tokens, count))

    def limited(self, placeholders: int) -> "ImageSizes":
        """If no image had more placeholders than this. An example's images count as equal in size."""
        tokens = np.minimum(self.tokens, self.counts * placeholders)
        most_tokens = min(self.most_tokens, int(self.counts.max()) * placeholders)
        epoch_tokens = self.epoch_tokens * int(tokens.sum()) // max(1, int(self.tokens.sum()))
        return replace(self, tokens=tokens, largest=placeholders, most_tokens=most_tokens, epoch_tokens=epoch_tokens)
