"""Pillow reads an opened file's pixels only when they are needed, so a row in memory may hold a damaged image."""

from PIL import Image

from zerotune.errors import first_line

_DAMAGE = "zerotune_damage"


def known_damage(image: Image.Image) -> str:
    """Why `find_damage` could not read its pixels, or the empty string."""
    return str(image.info.get(_DAMAGE, ""))


def find_damage(image: Image.Image) -> str:
    """Read its pixels. A failure is noted on the image, because a second attempt may give half a picture."""
    if not known_damage(image):
        try:
            image.load()
        except Exception as error:  # Each decoder raises its own errors.
            image.info[_DAMAGE] = first_line(error)
    return known_damage(image)
