"""What takes the place of an image's mark wherever a text leaves zerotune: a label, a typed part or a reference."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from zerotune.data.images.record import StoredImage
from zerotune.formats import ImageReference, Json
from zerotune.preprocess.images import IMAGE_MARK, image_mark

_MARK_OR_SLOT = re.compile("\ufdd0(?:[0-9a-f]{32})?\ufdd1")
_CHECKSUM_DIGITS = 8


def reference_to(image: StoredImage) -> ImageReference:
    """What a run's logs keep of an image."""
    return {"name": image.name, "path": image.path, "checksum": image.checksum}


def label_of(image: ImageReference) -> str:
    """An image in a text for people. Embedded images have no names, so the checksum is what tells them apart."""
    return f"[image: {image['name']} #{image['checksum'][:_CHECKSUM_DIGITS]}]"


def in_order(turns: Iterable[Json], images: Iterable[StoredImage]) -> list[StoredImage]:
    """The image of each mark in these messages."""
    by_mark = {image_mark(image.digest): image for image in images}
    marks = [mark for turn in turns for mark in IMAGE_MARK.findall(turn["content"])]
    return [by_mark[mark] for mark in marks if mark in by_mark]


def with_references(turn: Json, images: Iterable[StoredImage]) -> Json:
    """A message with typed parts, if it has an image. transformers and zerotune both read such a part's `path`."""
    by_mark = {image_mark(image.digest): image for image in images}
    pieces = IMAGE_MARK.split(turn["content"])
    if by_mark.keys().isdisjoint(pieces):
        return turn
    parts: list[Json] = []
    for piece in filter(None, pieces):
        if piece in by_mark:
            parts.append({"type": "image", **reference_to(by_mark[piece])})
        else:
            parts.append({"type": "text", "text": piece})
    return turn | {"content": parts}


def references_in(content: object) -> list[ImageReference]:
    """The images in the content of a message from `with_references`."""
    if not isinstance(content, list):
        return []
    parts = [part for part in content if isinstance(part, dict) and part.get("type") == "image"]
    return [{"name": part["name"], "path": part["path"], "checksum": part["checksum"]} for part in parts]


def labelled(content: str | Sequence[Json]) -> str:
    """The content of such a message as text, with each image's label on a line of its own."""
    if isinstance(content, str):
        return content
    labels = map(label_of, references_in(content))
    return "\n".join(next(labels) if part["type"] == "image" else part["text"].strip("\n") for part in content)


def without_marks(value: Any) -> Any:
    """A row's columns with an empty image part again wherever reading the row has left a mark."""
    if isinstance(value, str):
        return _MARK_OR_SLOT.sub("", value)
    if isinstance(value, list):
        return list(map(without_marks, value))
    if not isinstance(value, dict):
        return value
    if value.get("type") == "text" and _MARK_OR_SLOT.fullmatch(str(value.get("text"))):
        return {"type": "image"}
    return {key: without_marks(item) for key, item in value.items()}
