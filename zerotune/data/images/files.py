"""Decode an image file as a server would, and notice when it has changed."""

import io
import os
import stat
from pathlib import Path
from typing import NamedTuple

import xxhash
from PIL import Image, ImageOps

from zerotune.data.images.record import StoredImage
from zerotune.errors import UserError, first_line
from zerotune.preprocess.fields import BadRow

MAX_IMAGE_BYTES = 1 << 27
MAX_IMAGE_PIXELS = 80_000_000
TOO_MANY_BYTES = f"over the limit of {MAX_IMAGE_BYTES >> 20} MiB"
NOT_FETCHED = "not fetched"
"""In place of the stamp of an image whose download has failed."""

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
"""Some of Pillow's other formats start programs, which a data set should not be able to do."""
_WIDE_MODES = ("I", "F")


class UnreadableFile(BadRow):
    """An image file that is missing or damaged, which the user may fix without changing the row."""

    advice = "Fix the row or the file"
    is_download = False

    def __init__(self, message: str, path: Path) -> None:
        super().__init__(message)
        self.path = path


class ImageFile(NamedTuple):
    """An image's bytes, and the file from which they can be read again."""

    name: str
    content: bytes
    path: Path
    stamp: str


def checksum(content: bytes) -> str:
    """The same as `disk.checksum` of a file with this content."""
    return xxhash.xxh3_128_hexdigest(content)


def stamp_of(path: str | Path) -> str:
    """It changes whenever the file does, even if its modification time is set back. It is empty if there is no file."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def as_served(image: Image.Image) -> Image.Image:
    """Upright and in RGB, with white behind whatever is transparent. The header is checked before any pixel is read."""
    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise BadRow(f"has {image.width:,} x {image.height:,} pixels, over the limit of {MAX_IMAGE_PIXELS:,}")
    if image.mode.startswith(_WIDE_MODES):
        raise BadRow("has more than 8 bits of grey, and a server would clip it to white (convert it to 8 bits)")
    image = ImageOps.exif_transpose(image)
    if not image.has_transparency_data:
        return image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def decode(content: bytes) -> Image.Image:
    """The pixels of an image file, or of its first frame. The caller puts a subject before an error's message."""
    try:
        return as_served(Image.open(io.BytesIO(content), formats=_FORMATS))
    except BadRow:
        raise
    except Image.DecompressionBombError:
        raise BadRow(f"is over the limit of {MAX_IMAGE_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise BadRow(f"is damaged, or is none of {', '.join(_FORMATS)}") from None
    except Exception as error:  # Each of Pillow's decoders raises its own errors.
        raise BadRow(f"is damaged: {first_line(error)}") from None


def read_file(path: Path) -> bytes:
    """A file's content. Reading a pipe or a device might never end, so those raise `ValueError`."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is not a regular file")
    if status.st_size > MAX_IMAGE_BYTES:
        raise ValueError(f"it is {TOO_MANY_BYTES}")
    return path.read_bytes()


def load(image: StoredImage) -> Image.Image:
    """The pixels of an image that a run refers to, if they are still those that it was tokenized with."""
    try:
        content = read_file(Path(image.path))
    except (OSError, ValueError):
        content = b""
    if checksum(content) != image.checksum:
        raise UserError(
            f"the image {image.path} has changed or is gone since the data was read. Restore it and run the same "
            "command again, or pass --allow_changed_data to resume with the data as it is now."
        )
    return decode(content)


def is_unchanged(image: StoredImage) -> bool:
    """Whether the image's file still has the content that it had."""
    if stamp_of(image.path) == image.stamp:
        return True
    try:
        return checksum(read_file(Path(image.path))) == image.checksum
    except (OSError, ValueError):
        return False
