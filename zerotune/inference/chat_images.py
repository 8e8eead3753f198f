"""The images that a person attaches to the messages of a conversation."""

import shlex
import tempfile
from pathlib import Path

from zerotune import disk
from zerotune.data.images import files
from zerotune.data.images.processor import ImageProcessor
from zerotune.data.images.record import RowImage
from zerotune.data.images.sources import ImageSources
from zerotune.preprocess.fields import BadRow
from zerotune.preprocess.images import image_mark


def read_image(typed: str) -> files.ImageFile:
    """Raises `BadRow` unless the path is that of a sound image. A terminal quotes a file that is dragged into it."""
    if "://" in typed and not typed.startswith("file://"):
        raise BadRow("the image is a URL. Download it, and name the file")
    try:
        words = shlex.split(typed)
    except ValueError:
        words = []
    if len(words) == 1 and not files.stamp_of(disk.user_path(typed.replace("\\", "/"))):
        typed = words[0]
    file = ImageSources(Path.cwd()).read(typed)
    try:
        files.decode(file.content)
    except BadRow as error:
        raise BadRow(f"the image {file.name} {error}") from None
    return file


class ChatImages:
    """Each turn reads its images again, so they are copied: the next screenshot may replace the file of the last."""

    def __init__(self) -> None:
        self.by_mark: dict[str, RowImage] = {}
        self.pending: list[str] = []
        """The marks of those that go with the next message."""
        self._copies: tempfile.TemporaryDirectory[str] | None = None

    def attach(self, file: files.ImageFile, processor: ImageProcessor) -> RowImage:
        """Add an image to the next message."""
        self._copies = self._copies or tempfile.TemporaryDirectory()
        copy = Path(self._copies.name, files.checksum(file.content))
        with disk.writing(copy):
            copy.write_bytes(file.content)
        image = processor.describe(file._replace(path=copy))
        mark = image_mark(image.stored.digest)
        self.by_mark[mark] = image
        self.pending.append(mark)
        return image

    def take(self) -> str:
        """The marks that open the next message."""
        marks = "".join(self.pending)
        self.pending = []
        return marks

    def close(self) -> None:
        """Delete the copies."""
        if self._copies:
            self._copies.cleanup()
