"""Where a row's images belong in its messages, in the layouts of TRL, LLaMA-Factory, ms-swift and OpenAI.

Formats read only text. So each image part of a message first becomes a mark in its text, which names the image by its
digest. The chat template gets the marks back as parts.
"""

import ast
import contextlib
import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from .fields import IMAGE_PART_TYPES, BadRow, Message, Row, is_blank
from .parts import VERTEX_FILES, is_vertex_image
from .shapes import ParsedRow, as_turns
from .turns import is_message

# Unicode reserves these two characters for a program's internal use.
IMAGE_MARK = re.compile("(\ufdd0[0-9a-f]{32}\ufdd1)")
_SLOT = "\ufdd0\ufdd1"
"""An image part that leaves its image to the row's image column."""
TAG = "<image>"

_SOURCE_KEYS = (
    "image",
    "image_url",
    "url",
    "path",
    "base64",
    "source",
    "data",
    "value",
    *VERTEX_FILES,
    "fileUri",
    "file_uri",
)
_NUMPY_GAP = re.compile(r"""(?<=['"}])\s+(?=['"{])""")
"""NumPy prints an array without commas, and Python would read two such neighbouring paths as one."""
_NOT_CONTENT = ("tools", "functions", "tool_calls", "function_call", "arguments", "args", "input")

MarkOf = Callable[[object], str]
"""It reads an image from a path, a URL, bytes or an object, and returns its mark."""


def image_mark(digest: str) -> str:
    """What stands for an image in a message's text."""
    return f"\ufdd0{digest}\ufdd1"


def as_parts(text: str, marks: Collection[str]) -> list[Row]:
    """A message's text as typed parts, with an image part for each of these marks."""
    parts: list[Row] = []
    for piece in filter(None, IMAGE_MARK.split(text)):
        if piece in marks:
            parts.append({"type": "image"})
        else:
            parts.append({"type": "text", "text": piece})
    return parts


def with_image_parts(turns: list[Message], marks: Collection[str]) -> list[Message]:
    """The messages as transformers takes them. Those without an image stay as they are."""
    typed = []
    for turn in turns:
        if any(mark in marks for mark in IMAGE_MARK.findall(turn["content"])):
            turn = turn | {"content": as_parts(turn["content"], marks)}
        typed.append(turn)
    return typed


def _of_cell(text: str) -> object:
    """A table holds a list or an object as JSON, or as Python or NumPy prints it. Any other text stays as it is."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(text if "'," in text else _NUMPY_GAP.sub(", ", text))
    return text


def _is_absent(image: object) -> bool:
    if isinstance(image, dict):  # `datasets` may store a missing image with a null for both its bytes and its path.
        return all(map(_is_absent, image.values()))
    # An array cannot be compared as `is_blank` does.
    return isinstance(image, str | float | None) and is_blank(image)


def listed_images(value: object) -> list[object]:
    """The images in a column's value."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        value = _of_cell(value.strip())
    values = value if isinstance(value, list | tuple) else [value]
    return [image for image in values if not _is_absent(image)]


def _is_image_part(value: object) -> bool:
    if not isinstance(value, dict) or is_message(value):
        return False
    return value.get("type") in IMAGE_PART_TYPES or list(value) == ["image"] or is_vertex_image(value)


def _source_in(part: Row) -> object | None:
    """OpenAI nests a URL in the part, the other APIs a URL or base64, and `datasets` bytes or a path."""
    source = next((part[key] for key in _SOURCE_KEYS if not _is_absent(part.get(key))), None)
    if isinstance(source, dict) and not source.get("bytes"):
        return _source_in(source) or source
    return source


def _replaced(text: str, place: str, marks: Iterator[str]) -> str:
    return re.sub(place, lambda _: next(marks), text)


def _with_own_images(turn: Row, mark_of: MarkOf) -> Row:
    """Ollama lists a message's images under a key of that message."""
    if not is_message(turn) or is_blank(turn.get("images")) or not isinstance(turn.get("content"), str):
        return turn
    turn = dict(turn)
    marks = list(map(mark_of, listed_images(turn.pop("images"))))
    if turn["content"].count(TAG) == len(marks):
        return turn | {"content": _replaced(turn["content"], TAG, iter(marks))}
    return turn | {"content": "".join(marks) + turn["content"]}


def _marked(value: Any, mark_of: MarkOf) -> Any:
    if isinstance(value, dict):
        value = _with_own_images(value, mark_of)
        return {key: item if key in _NOT_CONTENT else _marked(item, mark_of) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    items = []
    for item in value:
        if _is_image_part(item):
            source = _source_in(item)
            items.append({"type": "text", "text": _SLOT if source is None else mark_of(source)})
        else:
            items.append(_marked(item, mark_of))
    return items


def with_marks(field: object, mark_of: MarkOf) -> object:
    """A field of a row, with a text part in place of each image part."""
    if isinstance(field, str) and field.lstrip().startswith("[") and '"image' in field:
        with contextlib.suppress(json.JSONDecodeError, RecursionError):  # A table holds a conversation as JSON text.
            parsed = json.loads(field)
            if all(map(is_message, parsed)):
                field = parsed
    return _marked(field, mark_of)


def has_image_part(text: str) -> bool:
    """Whether the text had an image part, with or without an image of its own."""
    return _SLOT in text or bool(IMAGE_MARK.search(text))


def _mismatch(places: int, images: int) -> BadRow:
    error = BadRow(
        f"the messages have {places} image {'placeholder' if places == 1 else 'placeholders'}, "
        f"and the row has {images} {'image' if images == 1 else 'images'}"
    )
    error.advice = f"Give the row one image for each {TAG} or empty image part (--columns image= names their column)"
    return error


def _before_first_question(turns: list[Message], marks: Sequence[str]) -> list[Message]:
    question = next((index for index, turn in enumerate(turns) if turn["role"] == "user"), None)
    if question is None:
        raise BadRow("the row has an image, and no user message to put it in")
    opened = turns[question] | {"content": "".join(marks) + turns[question]["content"]}
    return [*turns[:question], opened, *turns[question + 1 :]]


def _filled(turns: list[Message], marks: Sequence[str]) -> list[Message]:
    """The conversation with these images in its places for them, in order. Beside image parts, a tag is only text."""
    asked = "\n".join(turn["content"] for turn in turns if turn["role"] != "assistant")
    answered = "\n".join(turn["content"] for turn in turns if turn["role"] == "assistant")
    has_parts = has_image_part(asked)
    place = _SLOT if has_parts else TAG
    places = asked.count(place)
    # An answer may mention the tag. It stands for an image only if one is left over for it.
    if has_image_part(answered) or places < len(marks) == places + answered.count(place):
        raise BadRow("an assistant turn has an image, and a model can only learn to write text")

    if marks and not places and not has_parts:  # TRL does the same.
        return _before_first_question(turns, marks)
    if not places and list(marks) == IMAGE_MARK.findall(asked):
        return turns  # The column only repeats the images that the parts name.
    if places != len(marks):
        raise _mismatch(places, len(marks))

    remaining = iter(marks)
    filled = []
    for turn in turns:
        if turn["role"] != "assistant":
            turn = turn | {"content": _replaced(turn["content"], place, remaining)}
        filled.append(turn)
    return filled


def _unlearned(turns: list[Message]) -> list[Message]:
    return [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in turns]


def _answer_on_both_sides(parsed: ParsedRow) -> ParsedRow:
    """In ms-swift, rejected images without a rejected answer mean that the same answer is wrong for them."""
    turns = as_turns(parsed.prompt, "user") + as_turns(parsed.answers[0], "assistant")
    return parsed._replace(kind="pair", prompt=turns[:-1], answers=[turns[-1:], turns[-1:]])


def placed(parsed: ParsedRow, marks: Sequence[str], rejected_marks: Sequence[str] = ()) -> ParsedRow:
    """The row as a conversation with its column's images. ms-swift may give a rejected answer images of its own."""
    if parsed.prompt is None:
        error = BadRow("the row has an image, and no question and answer to go with it")
        error.advice = (
            "Name them with --columns prompt=YOUR_COLUMN completion=YOUR_COLUMN. For captions or labels, name the "
            "image's column as the prompt"
        )
        raise error
    if rejected_marks and parsed.kind == "single" and parsed.rating is None:
        parsed = _answer_on_both_sides(parsed)
    prompt = as_turns(parsed.prompt, "user")
    marks_by_answer = [marks, rejected_marks or marks]
    prompts = []
    answers = []
    for answer, own_marks in zip(parsed.answers, marks_by_answer, strict=False):
        turns = _filled(prompt + as_turns(answer, "assistant"), own_marks)
        prompts.append(turns[: len(prompt)])
        answers.append(turns[len(prompt) :])
    if prompts[0] == prompts[-1]:
        return parsed._replace(prompt=prompts[0], answers=answers)
    # The sides have different prompts, so each is a whole conversation.
    whole = [_unlearned(own_prompt) + answer for own_prompt, answer in zip(prompts, answers, strict=True)]
    return parsed._replace(prompt=[], answers=whole)
