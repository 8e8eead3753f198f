"""Read an image from wherever a row has it, and decode it as a server would.

An image that is no file, such as bytes in a Parquet column, becomes one in the cache. So a run refers to every image by
a path, and reads it again when a step needs it.
"""

import base64
import io
import os
import re
import stat
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import xxhash
from PIL import Image, ImageOps

from zerotune import disk
from zerotune.data.images.record import StoredImage
from zerotune.errors import UserError, first_line
from zerotune.preprocess import media
from zerotune.preprocess.fields import BadRow, kind
from zerotune.redaction import without_secrets

MAX_IMAGE_BYTES = 1 << 27
MAX_IMAGE_PIXELS = 80_000_000

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
"""Some of Pillow's other formats start programs, which a data set should not be able to do."""
_WIDE_MODES = ("I", "F")
_URL = re.compile("https?://", re.IGNORECASE)
_DOWNLOAD_SECONDS = 30
_EMBEDDED = "(embedded)"
_LONGEST_NAME = 200


class UnreadableFile(BadRow):
    """An image file that is missing or damaged, which the user may fix without changing the row."""

    advice = "Fix the row or the file"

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
    """Upright and in RGB, with white behind whatever is transparent."""
    image = ImageOps.exif_transpose(image)
    if not image.has_transparency_data:
        return image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def _check_header(image: Image.Image) -> None:
    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise BadRow(f"has {image.width:,} x {image.height:,} pixels, over the limit of {MAX_IMAGE_PIXELS:,}")
    if image.mode.startswith(_WIDE_MODES):
        raise BadRow("has more than 8 bits of grey, and a server would clip it to white (convert it to 8 bits)")


def decode(content: bytes) -> Image.Image:
    """The pixels of an image file, or of its first frame. The caller puts a subject before an error's message."""
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        _check_header(image)
        return as_served(image)
    except BadRow:
        raise
    except Image.DecompressionBombError:
        raise BadRow(f"is over the limit of {MAX_IMAGE_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise BadRow(f"is damaged, or is none of {', '.join(_FORMATS)}") from None
    except Exception as error:  # Each of Pillow's decoders raises its own errors.
        raise BadRow(f"is damaged: {first_line(error)}") from None


def _read_file(path: Path) -> bytes:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is not a regular file")
    if status.st_size > MAX_IMAGE_BYTES:
        raise ValueError(f"it is over the limit of {MAX_IMAGE_BYTES >> 20} MiB")
    return path.read_bytes()


def load(image: StoredImage) -> Image.Image:
    """The pixels of an image that a run refers to, if they are still those that it was tokenized with."""
    try:
        content = _read_file(Path(image.path))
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
        return checksum(_read_file(Path(image.path))) == image.checksum
    except (OSError, ValueError):
        return False


def _cache_path(key: str) -> Path:
    return disk.cache_folder().absolute() / "images" / key[:2] / key


def _cached(name: str, content: bytes, path: Path) -> ImageFile:
    """Several threads may write the same image at once, so each has a temporary file of its own."""
    if len(content) > MAX_IMAGE_BYTES:
        raise BadRow(f"the image {name} is over the limit of {MAX_IMAGE_BYTES >> 20} MiB")
    if not path.is_file() or path.read_bytes() != content:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(content)
        os.replace(file.name, path)
    return ImageFile(name, content, path, stamp_of(path))


def _of_bytes(content: bytes, name: str = _EMBEDDED) -> ImageFile:
    return _cached(name, content, _cache_path(checksum(content)))


def _of_base64(text: str) -> ImageFile:
    encoded = text.partition(",")[2] if text.startswith("data:") else text
    try:
        return _of_bytes(base64.b64decode(encoded + "=="))  # Surplus padding is ignored.
    except ValueError:
        raise BadRow("an image's data is not valid base64") from None


def _of_object(image: Image.Image) -> ImageFile:
    file = io.BytesIO()
    try:
        _check_header(image)
        as_served(image).save(file, "PNG", compress_level=1)
    except BadRow as error:
        raise BadRow(f"an image {error}") from None
    except (OSError, ValueError) as error:  # Pillow reads a file's pixels only now.
        raise BadRow(f"an image is damaged: {first_line(error)}") from None
    return _of_bytes(file.getvalue())


def _download(url: str, name: str) -> bytes:
    import httpx2

    content = bytearray()
    try:
        with httpx2.stream("GET", url, follow_redirects=True, timeout=_DOWNLOAD_SECONDS) as response:
            if response.is_error:
                raise BadRow(f"the image {name} cannot be fetched: the server answers {response.status_code}")
            for block in response.iter_bytes():
                content += block
                if len(content) > MAX_IMAGE_BYTES:
                    break
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise BadRow(f"the image {name} cannot be fetched: {without_secrets(first_line(error))}") from None
    return bytes(content)


@dataclass(frozen=True)
class ImageSources:
    """Where the rows of one file may have their images."""

    root: Path | None
    """What relative paths start from. Without it, no path is read."""
    is_confined: bool = False
    """Whether paths must stay below the root. Someone else's data set could otherwise name any of the user's files."""
    fetches: bool = False

    def _of_url(self, url: str) -> ImageFile:
        name = without_secrets(url.partition("?")[0])[:_LONGEST_NAME]  # A query may hold a signature.
        if not self.fetches:
            error = BadRow(f"the image {name} is a URL")
            error.advice = "To download the rows' images once, before training, pass --fetch_images"
            error.may_skip = False
            raise error
        path = _cache_path(checksum(url.encode(errors="replace")))
        if path.is_file():
            return ImageFile(name, path.read_bytes(), path, stamp_of(path))
        content = _download(url, name)
        try:
            decode(content)  # An error page must not stay in the cache.
        except BadRow as error:
            raise BadRow(f"the image {name} {error}") from None
        return _cached(name, content, path)

    def _of_path(self, text: str) -> ImageFile:
        name = text[:_LONGEST_NAME]
        if self.root is None:
            error = BadRow(f"the image {name} is a path, and the data is not from this machine")
            error.advice = "Name the folder that has the images with --image_root"
            error.may_skip = False
            raise error
        written = disk.user_path(text.removeprefix("file://").replace("\\", "/"))
        path = Path(os.path.normpath(self.root / written) if self.is_confined else self.root / written)
        if self.is_confined and not path.is_relative_to(self.root):
            raise BadRow(f"the image {name} is outside --image_root")
        stamp = stamp_of(path)
        if not stamp:
            missing = UnreadableFile(f"the image {str(path)[: 2 * _LONGEST_NAME]} does not exist", path)
            if not written.is_absolute():
                missing.advice = "Fix the row or name the folder that its path starts from with --image_root"
            raise missing
        try:
            return ImageFile(name, _read_file(path), path, stamp)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise UnreadableFile(f"the image {path} cannot be read: {reason}", path) from None

    def read(self, source: object) -> ImageFile:
        """An image from a path, a URL, a data URI, bytes, a value of a `datasets` Image column or a Pillow object."""
        if isinstance(source, dict) and source.get("bytes"):
            name = str(source.get("path") or _EMBEDDED)[:_LONGEST_NAME]
            return self.read(source["bytes"])._replace(name=name)
        if isinstance(source, dict) and source.get("path"):
            source = source["path"]
        if isinstance(source, Image.Image):
            return _of_object(source)
        if isinstance(source, bytes):
            return _of_bytes(source)
        if not isinstance(source, str | os.PathLike):
            raise BadRow(f"an image is {kind(source)}, and not a path, a URL, a data URI, bytes or a Pillow image")

        text = str(source).strip()
        if media.is_sound_or_video("", text):
            raise BadRow(f"in place of an image, the row has {media.SOUND_OR_VIDEO}")
        if text.startswith("data:") or media.ENCODED.match(text):
            return _of_base64(text)
        if _URL.match(text):
            return self._of_url(text)
        return self._of_path(text)
