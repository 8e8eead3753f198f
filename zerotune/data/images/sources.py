"""Read an image from wherever a row has it.

An image that is no file, such as bytes in a Parquet column, becomes one in the cache. So a run refers to every image by
a path, and reads it again when a step needs it.
"""

import base64
import io
import os
import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

from PIL import Image

from zerotune import disk
from zerotune.data.images import files
from zerotune.data.images.downloads import Downloads
from zerotune.data.images.files import ImageFile, UnreadableFile, checksum, stamp_of
from zerotune.data.read.pillow_objects import known_damage
from zerotune.errors import first_line
from zerotune.preprocess import media
from zerotune.preprocess.fields import BadRow, kind
from zerotune.redaction import without_secrets

EMBEDDED = "(embedded)"
"""The name of an image that has none."""
_URL = re.compile("https?://", re.IGNORECASE)
_OTHER_URL = re.compile(r"(?!file:)[a-z][a-z\d]+://", re.IGNORECASE)
_SURROGATE = re.compile("[\ud800-\udfff]")
_LONGEST_NAME = 200


def _cache_path(content: bytes) -> Path:
    key = checksum(content)
    return disk.cache_folder().absolute() / "images" / key[:2] / key


def _write(path: Path, content: bytes) -> None:
    """Several threads may write the same image at once, so each has a temporary file of its own."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(content)
    os.replace(file.name, path)


def _of_bytes(content: bytes) -> ImageFile:
    if len(content) > files.MAX_IMAGE_BYTES:
        raise BadRow(f"the image {EMBEDDED} is {files.TOO_MANY_BYTES}")
    path = _cache_path(content)
    if not path.is_file() or path.read_bytes() != content:
        _write(path, content)
    return ImageFile(EMBEDDED, content, path, stamp_of(path))


def _of_base64(text: str) -> ImageFile:
    encoded = text.partition(",")[2] if text.startswith("data:") else text
    try:
        content = base64.b64decode(encoded + "==")  # Surplus padding is ignored.
    except ValueError:
        raise BadRow("an image's data is not valid base64") from None
    return _of_bytes(content)


def _of_object(image: Image.Image) -> ImageFile:
    file = io.BytesIO()
    if damage := known_damage(image):
        raise BadRow(f"an image is damaged: {damage}")
    try:
        files.as_served(image).save(file, "PNG", compress_level=1)
    except BadRow as error:
        raise BadRow(f"an image {error}") from None
    except Exception as error:  # Pillow reads a file's pixels only now, and each decoder raises its own errors.
        raise BadRow(f"an image is damaged: {first_line(error)}") from None
    return _of_bytes(file.getvalue())


def _name_of_url(url: str) -> str:
    return without_secrets(url.partition("?")[0])[:_LONGEST_NAME]  # A query may hold a signature.


def _of_every_row(problem: str, advice: str) -> BadRow:
    """An error that skipping rows is no way out of."""
    error = BadRow(problem)
    error.advice = advice
    error.may_skip = False
    return error


@dataclass(frozen=True)
class ImageSources:
    """Where the rows of one file may have their images. Its methods may be called from several threads."""

    root: Path | None
    """What relative paths start from. Without it, no path is read."""
    is_confined: bool = False
    """Whether paths must stay below the root. Someone else's data set could otherwise name any of the user's files."""
    fetches: bool = False
    downloads: Downloads = field(default_factory=Downloads, repr=False, compare=False)

    def _of_url(self, url: str) -> ImageFile:
        name = _name_of_url(url)
        if not self.fetches:
            advice = "To download the rows' images once, before training, pass --fetch_images"
            raise _of_every_row(f"the image {name} is a URL", advice)
        path = _cache_path(url.encode())
        with self.downloads.lock_of(url):
            if not path.is_file():
                try:
                    _write(path, self.downloads.fetch(url))
                except BadRow as error:
                    unreadable = UnreadableFile(f"the image {name} {error}", path)
                    unreadable.advice = "Try again or fix the URL"
                    unreadable.is_download = True
                    raise unreadable from None
        return ImageFile(name, path.read_bytes(), path, stamp_of(path))

    def _of_path(self, text: str) -> ImageFile:
        name = text[:_LONGEST_NAME]
        if self.root is None:
            advice = "Name the folder that has the images with --image_root"
            raise _of_every_row(f"the image {name} is a path, and the data is not from this machine", advice)
        written = disk.user_path(text.removeprefix("file://").replace("\\", "/"))
        path = Path(os.path.normpath(self.root / written) if self.is_confined else self.root / written)
        if self.is_confined and not path.is_relative_to(self.root):
            raise BadRow(f"the image {name} is outside --image_root")
        stamp = stamp_of(path)
        if not stamp:
            missing = UnreadableFile(f"the image {str(path)[: 2 * _LONGEST_NAME]} does not exist", path)
            if PureWindowsPath(text).drive:
                missing = UnreadableFile(f"the image {name} is an absolute path on Windows", path)
                missing.advice = "Make the path relative to the data file's folder"
            elif not written.is_absolute():
                missing.advice = "Fix the row or name the folder that its path starts from with --image_root"
            raise missing
        try:
            return ImageFile(name, files.read_file(path), path, stamp)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise UnreadableFile(f"the image {path} cannot be read: {reason}", path) from None

    def _of_text(self, text: str) -> ImageFile:
        if text.startswith("data:") or media.ENCODED.match(text):
            return _of_base64(text)
        if _SURROGATE.search(text):
            raise BadRow(f"the name of the image {text[:_LONGEST_NAME]!a} is not valid Unicode")
        if _URL.match(text):
            return self._of_url(text)
        if _OTHER_URL.match(text):
            advice = "Download the images, and give their paths"
            raise _of_every_row(f"the image {_name_of_url(text)} is a URL, and only http and https are fetched", advice)
        return self._of_path(text)

    def read(self, source: object) -> ImageFile:
        """An image from a path, a URL, a data URI, bytes, a value of a `datasets` Image column or a Pillow object."""
        if isinstance(source, dict) and source.get("bytes"):
            name = str(source.get("path") or EMBEDDED)[:_LONGEST_NAME]
            return self.read(source["bytes"])._replace(name=name)
        if isinstance(source, dict):
            source = source.get("path") or source.get("url") or source
        if isinstance(source, Image.Image):
            return _of_object(source)
        if isinstance(source, str | os.PathLike):
            source = str(source).strip()
        if not isinstance(source, str | bytes):
            raise BadRow(f"an image is {kind(source)}, and not a path, a URL, a data URI, bytes or a Pillow image")
        if media.is_sound_or_video("", source):
            raise BadRow(f"in place of an image, the row has {media.SOUND_OR_VIDEO}")
        return _of_bytes(source) if isinstance(source, bytes) else self._of_text(source)
