"""Prepare images on background threads, a bounded number ahead of their use."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

from zerotune.data.images.record import StoredImage

T = TypeVar("T")

_AHEAD = 16
MOST_HELD = 3 * _AHEAD
"""This leaves room for the present step, the next step and an evaluation between them."""


class ImagePrefetcher(Generic[T]):
    """Any thread may call its methods."""

    def __init__(self, prepare: Callable[[StoredImage], T], threads: int) -> None:
        self.prepare = prepare
        self._workers = ThreadPoolExecutor(threads, "images")
        self._lock = threading.Lock()
        self._begun: OrderedDict[str, tuple[Future[T], Iterator[StoredImage]]] = OrderedDict()
        """By digest, each image's result and the images that were expected after it."""

    def _begin_next(self, upcoming: Iterator[StoredImage]) -> None:
        image = next((image for image in upcoming if image.digest not in self._begun), None)
        if image is not None:
            self._begun[image.digest] = (self._workers.submit(self.prepare, image), upcoming)
        if len(self._begun) > MOST_HELD:  # The oldest was expected and has not come.
            future, _ = self._begun.popitem(last=False)[1]
            future.cancel()

    def expect(self, images: Iterable[StoredImage]) -> None:
        """These will probably be taken, in this order. A wrong guess only costs time."""
        upcoming = iter(list(images))
        with self._lock:
            for _ in range(_AHEAD):
                self._begin_next(upcoming)

    def take(self, image: StoredImage) -> T:
        """The prepared image. Taking it makes room for the next one that is expected."""
        with self._lock:
            begun = self._begun.pop(image.digest, None)
            if begun:
                self._begin_next(begun[1])
        return begun[0].result() if begun else self.prepare(image)

    def close(self) -> None:
        """End the threads."""
        self._workers.shutdown(cancel_futures=True)
        self._begun.clear()
