"""Recognize an image, a video or audio by a column's values, whatever the column's name."""

import math
import mimetypes
import re

from .fields import BadRow, Message, StrayImage, is_blank

SOUND_OR_VIDEO = "a video or audio, and only text and images can be trained on"
_TEXT_KEYS = ("role", "content", "tool_calls", "calls_as_written")
_TYPES = ("image/", "video/", "audio/")
# Python's own table does not depend on the machine, but it lacks some common types. .au is also a domain.
_MORE_SUFFIXES = (".webp", ".jfif", ".dcm", ".nii", ".flac", ".ogg", ".m4a", ".mkv", ".flv", ".wmv", ".m4v")
_SUFFIXES = (
    *(
        suffix
        for suffix, kind in mimetypes.MimeTypes().types_map[True].items()
        if kind.startswith(_TYPES) and suffix != ".au"
    ),
    *_MORE_SUFFIXES,
)
_IMAGE_SUFFIXES = (
    *(suffix for suffix, kind in mimetypes.MimeTypes().types_map[True].items() if kind.startswith("image/")),
    *(".webp", ".jfif", ".dcm", ".nii"),
)
_NAMES_OF_SOUND_OR_VIDEO = re.compile(r"(^|[_\W])(video|audio|speech|wave?|waveform|clip|sampling)s?($|[_\W\d])")
_ENCODED_SOUND_OR_VIDEO = re.compile(r"data:(video|audio)/|(SUQz|ZkxhQ|T2dnUw|UklGR.{6}XQVZF)[\w+/]{16}")
_SIGNATURES_OF_SOUND_OR_VIDEO = re.compile(
    rb"RIFF....(WAVE|AVI )|ID3|fLaC|OggS|\x1a\x45\xdf|....ftyp(isom|mp4|M4|qt)", re.DOTALL
)
_FEWEST_PIXEL_VALUES = 3 * 8 * 8
_LONGEST_PATH = 2048
ENCODED = re.compile(r"data:(image|video|audio)/|(iVBORw0KGgo|/9j/|R0lGOD|UklGR|SUQz|ZkxhQ|T2dnUw)[\w+/]{16}")
"""A data URL, or the base64 of the first bytes of a PNG, JPEG, GIF, WebP or WAV, MP3, FLAC or Ogg file."""
_SIGNATURES = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF|ID3|fLaC|OggS|BM|II\*|MM\x00\*|\x1a\x45\xdf|....ftyp", re.DOTALL
)
_NAMES = re.compile(
    r"(^|[_\W])(image|img|photo|picture|screenshot|video|audio|speech|pixel|wave?|waveform|frame|clip)s?($|[_\W\d])"
)
_FIRST_OF_A_LIST = re.compile(r"""\s*\[\s*["']([^"']+)["']""")
_PLAIN_NAMES = re.compile("(image|video|audio)s?")
EMBEDDED = re.compile(r"<(img|video|audio)>[^<>\s]+\.\w{2,4}</\1>|!\[[^\]\n]{0,200}\]\(data:image/")
"""An image inside a text, as Qwen-VL's data and Markdown write one."""
PLACEHOLDER = re.compile(r"<\|?(image|video|audio)(_pad|_\d+| \d+)?\|?>")
"""What data sets write into a prompt where the picture or the sound belongs."""


def _is_path(text: str, may_have_spaces: bool, suffixes: tuple[str, ...] = _SUFFIXES) -> bool:
    if len(text) > _LONGEST_PATH or "\n" in text or (" " in text and not may_have_spaces):
        return False
    path = re.split("[?#]", text)[0] if "://" in text else text
    return path.lower().endswith(suffixes)


def _array_shape(value: object) -> list[int]:
    """The shape of a nested list of numbers, by its first entries. It is empty for any other value."""
    shape = []
    while isinstance(value, list) and value:
        shape.append(len(value))
        value = value[0]
    return shape if isinstance(value, int | float) else []


def is_media(name: str, value: object, is_prose: bool = False) -> bool:
    """Whether a value that is not blank is a media file, names one, or is its decoded array.

    `name` is the column's. With `is_prose`, the value is trained on, and may be a sentence that ends in a file's name.
    """
    is_named = bool(_NAMES.search(name))
    if _PLAIN_NAMES.fullmatch(name):
        return True
    if isinstance(value, str):
        # Spreadsheets hold a list of files as JSON text.
        listed = _FIRST_OF_A_LIST.match(value)
        text = listed[1] if listed else value.strip()
        # Under a telling name, any location or file name will do, even without a known suffix.
        is_location = is_named and bool(re.fullmatch(r"\S*(/\S+|\.[a-z]\w+)", text[:_LONGEST_PATH]))
        return is_location or bool(ENCODED.match(text)) or _is_path(text, may_have_spaces=not is_prose)
    if isinstance(value, bytes):
        return is_named or bool(_SIGNATURES.match(value))
    if isinstance(value, dict):
        # `datasets` stores a file as {"bytes", "path"}, and decoded audio with its sampling rate.
        if "sampling_rate" in value or value.keys() == {"bytes", "path"}:
            return True
        return "role" not in value and any(item and is_media(f"{name} {key}", item) for key, item in value.items())
    shape = _array_shape(value)
    if shape:
        has_pixels = len(shape) >= 3 and math.prod(shape) >= _FEWEST_PIXEL_VALUES
        return has_pixels or (is_named and not re.search("size|shape|width|height|ids?$", name))
    return isinstance(value, list) and bool(value) and is_media(name, value[0])


def is_sound_or_video(name: str, value: object) -> bool:
    """Whether a value that `is_media` is no image, as far as its column's name, its suffix or its first bytes tell."""
    if name.lower() in ("video", "videos"):  # A video may be a list of its frames.
        return True
    if isinstance(value, dict):
        return any(is_sound_or_video(f"{name} {key}", item) for key, item in value.items())
    if isinstance(value, list) and value:
        return is_sound_or_video(name, value[0])
    if isinstance(value, bytes) and _SIGNATURES_OF_SOUND_OR_VIDEO.match(value):
        return True
    if isinstance(value, str):
        listed = _FIRST_OF_A_LIST.match(value)
        text = listed[1] if listed else value.strip()
        if _is_path(text, may_have_spaces=True):
            return not _is_path(text, may_have_spaces=True, suffixes=_IMAGE_SUFFIXES)
        if _ENCODED_SOUND_OR_VIDEO.match(text):
            return True
    return bool(_NAMES_OF_SOUND_OR_VIDEO.search(name.lower()))


def refusal(holder: str, name: str, value: object) -> BadRow:
    """The error for a value that `is_media`. `holder` says where it is."""
    if is_sound_or_video(name, value):
        return BadRow(f"{holder} holds {SOUND_OR_VIDEO}")
    return StrayImage(f"{holder} holds an image")


def check_text(text: str, holder: str) -> None:
    """Raise `BadRow` if the text has media inside it."""
    if EMBEDDED.search(text):
        error = BadRow(f"{holder} embeds an image, a video or audio, which would be read as text")
        error.advice = "Write an image as <image>, with its path in a column named images"
        raise error


def check_message(turn: Message) -> None:
    """Raise `BadRow` if a message comes with media, under a key of its own as with Ollama, or inside its text."""
    if turn["role"] != "assistant":
        check_text(turn["content"], "a message's text")
    if len(turn) == 2:
        return
    for key, value in turn.items():
        if key not in _TEXT_KEYS and not is_blank(value) and is_media(key.lower(), value, is_prose=True):
            raise refusal(f"a message's '{key:.40}'", key, value)
