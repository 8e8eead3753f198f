"""Small copies of a run's images, which the page embeds."""

import base64
import io
import os
from pathlib import Path
from typing import NamedTuple

from zerotune.data.images import files
from zerotune.data.images.sources import ImageSources
from zerotune.formats import ImageReference
from zerotune.preprocess.fields import BadRow

_LONGEST_EDGE = 192
_JPEG_QUALITY = 80
_MOST_EMBEDDED = 200


class Thumbnail(NamedTuple):
    """It has either a data URI, or the reason why it has none."""

    uri: str = ""
    problem: str = ""


def _read(image: ImageReference) -> Thumbnail:
    """A run may come from anyone, and the checksum keeps it from putting just any picture of the reader's on a page."""
    if not os.path.lexists(image["path"]):
        return Thumbnail(problem="the file is gone")
    try:
        content = ImageSources(Path("/")).read(Path("/", image["path"])).content
        if files.checksum(content) != image["checksum"]:
            return Thumbnail(problem="the file has changed since the run read it")
        picture = files.decode(content)
    except BadRow:
        return Thumbnail(problem="the file cannot be read")
    picture.thumbnail((_LONGEST_EDGE, _LONGEST_EDGE))
    picture.info.clear()  # A photo's comments and colour profile may be larger than its thumbnail.
    encoded = io.BytesIO()
    picture.save(encoded, "JPEG", quality=_JPEG_QUALITY)
    return Thumbnail("data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode())


class Thumbnails:
    """Those of one page."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, str], Thumbnail] = {}
        self._embedded = 0

    def __call__(self, image: ImageReference) -> Thumbnail:
        """The thumbnail for one more place on the page."""
        if self._embedded == _MOST_EMBEDDED:
            return Thumbnail(problem=f"not shown, because a report holds at most {_MOST_EMBEDDED} images")
        key = (image["path"], image["checksum"])
        if key not in self._known:
            self._known[key] = _read(image)
        thumbnail = self._known[key]
        if thumbnail.uri:
            self._embedded += 1
        return thumbnail
