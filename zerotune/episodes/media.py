"""Find images, audio and video in what a tool or an environment returns. As text, they would tell the model nothing."""

from zerotune.preprocess.fields import IMAGE_PART_TYPES

_PART_TYPES = {*IMAGE_PART_TYPES, "audio", "video"}
_PART_KEYS = {"type", "url", "path", "base64", "source", "data", "detail", "mimeType", "mime_type", *_PART_TYPES}
_IMAGE_FILE_STARTS = (b"\x89PNG", b"\xff\xd8\xff", b"GIF87a", b"GIF89a")


def _has_a_media_type(value: object) -> bool:
    return isinstance(value, dict) and str(value.get("type")) in _PART_TYPES


def _is_media(value: object) -> bool:
    if isinstance(value, bytes | bytearray):
        return value.startswith(_IMAGE_FILE_STARTS)
    if isinstance(value, dict):  # With other keys, it only describes something, as a file's listing does.
        return _has_a_media_type(value) and len(value) > 1 and value.keys() <= _PART_KEYS
    return hasattr(type(value), "getbands")  # It is a Pillow image.


def holds_media(result: object) -> bool:
    """Whether it is a list of typed parts with such a part, or has a Pillow image, its bytes or a part at any depth."""
    is_typed = isinstance(result, list) and all(isinstance(part, dict) and "type" in part for part in result)
    if isinstance(result, list) and is_typed and any(map(_has_a_media_type, result)):
        return True
    pending = [result]
    seen = set()
    while pending:
        value = pending.pop()
        if _is_media(value):
            return True
        if isinstance(value, dict | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            pending += value.values() if isinstance(value, dict) else value
    return False
