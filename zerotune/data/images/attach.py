"""Read the images of a file's rows, several rows at a time, and attach them to the parsed rows."""

import os
import re
import shlex
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from zerotune.data.images.files import NOT_FETCHED, UnreadableFile, stamp_of
from zerotune.data.images.processor import ImageProcessor
from zerotune.data.images.record import RowImage
from zerotune.data.images.sources import EMBEDDED, ImageSources
from zerotune.data.read.parts import FilePart, JoinedPart, SourcePart
from zerotune.data.read.records import Record
from zerotune.data.read.shards import HeadPart
from zerotune.preprocess import COLUMNS, images, media
from zerotune.preprocess.detect import tidy
from zerotune.preprocess.fields import IMAGE_COLUMNS, REJECTED_IMAGES, BadRow, Row, StrayImage, is_blank
from zerotune.preprocess.shapes import ParsedRow

_TELLING_NAME = re.compile(r"(\w+_)?(image|img|picture|photo|screenshot)s?(_(path|url|file|filename)s?)?|file_name")
_MOST_THREADS = 16
_ROWS_AHEAD_PER_THREAD = 2


@dataclass(frozen=True)
class ImageRules:
    """How the images of one source are read."""

    processor: ImageProcessor = field(repr=False)
    root: Path | None
    """--image_root, if it is given."""
    source: Path | None
    """The source's file or folder, if it is on this machine."""
    fetches: bool
    makes_chats: bool

    def sources(self, part: SourcePart) -> ImageSources:
        """Paths start from --image_root, or else from the folder of the part's file."""
        if isinstance(part, HeadPart):
            part = part.whole
        while isinstance(part, JoinedPart) and part.parts:
            part = part.parts[0]
        own_folder = part.path.parent if isinstance(part, FilePart) else self.source
        root = self.root or (own_folder if self.source else None)
        return ImageSources(root and Path(os.path.abspath(root)), self.source is None, self.fetches)

    def identity(self, part: SourcePart) -> str:
        """All that decides which images a part's rows get, apart from the files' content."""
        return f"{self.processor.fingerprint} {self.sources(part)} {self.makes_chats}"


class AttachedRow(dict[str, Any]):
    """A row without its image columns, and with marks in place of its image parts."""

    def __init__(self, makes_chats: bool, has_image_column: bool) -> None:
        self.makes_chats = makes_chats
        self.has_image_column = has_image_column
        """Whether this row or the file's first ones have it, if only as a blank."""
        self.found: dict[str, RowImage] = {}
        """All of its images, by their marks."""
        self.listed: list[str] = []
        self.rejected: list[str] = []
        self.written: Row = {}
        """The image columns as the row has them."""

    def _needs_a_chat(self, parsed: ParsedRow) -> bool:
        """Whether a row of strings has an image, or a place for one."""
        texts = [text for text in (parsed.prompt, *parsed.answers) if isinstance(text, str)]
        return bool(self.found) or any(map(images.has_image_part, texts))

    def placed(self, parsed: ParsedRow) -> ParsedRow:
        """The row's example with its images. Beside images, rows of strings become conversations."""
        if isinstance(parsed.prompt, str) and self.has_image_column and self.makes_chats:
            is_chat = True
        else:
            is_chat = isinstance(parsed.prompt, list) or self._needs_a_chat(parsed)
        if not is_chat:
            return parsed
        if isinstance(parsed.prompt, str) and not self.makes_chats:
            error = BadRow("the row has an image, and only the chat template can place one")
            error.advice = "Leave out --apply_chat_template false"
            error.may_skip = False
            raise error
        return images.placed(parsed, self.listed, self.rejected)._replace(images=self.found)


def attached_among(*rows: object) -> AttachedRow | None:
    """The one that has the images: a row as it was read, or what a preprocessor has made of it."""
    return next((row for row in rows if isinstance(row, AttachedRow)), None)


def with_images(parsed: ParsedRow, *rows: object) -> ParsedRow:
    """The parsed row with the images of whichever of these it came from."""
    attached = attached_among(*rows)
    return parsed if attached is None else attached.placed(parsed)


def _telling_columns(first_rows: Sequence[Row]) -> set[str]:
    """Those whose names and values both say that they hold images, such as `image_path`."""
    columns = set()
    for row in first_rows:
        for column, value in row.items():
            name = tidy(column)
            if _TELLING_NAME.fullmatch(name) and not is_blank(value) and media.is_media(name, value):
                columns.add(name)
    return columns


def _is_an_image(value: object) -> bool:
    """By the value alone, whatever its column's name."""
    return not is_blank(value) and media.is_media("", value)


def named_columns(renames: Mapping[str, str]) -> list[str]:
    """The `tidy` names in `--columns image=A+B`, in order."""
    return [tidy(column) for name in IMAGE_COLUMNS if renames.get(name) for column in renames[name].split("+")]


def column_as_prompt(renames: Mapping[str, str], first_rows: Sequence[Row]) -> str | None:
    """The column in `--columns prompt=X`, if it holds images. Each is then a whole prompt, as for a caption."""
    column = tidy(renames.get("prompt", ""))
    values = [value for row in first_rows for name, value in row.items() if tidy(name) == column]
    return column if _TELLING_NAME.fullmatch(column) and any(map(_is_an_image, values)) else None


def _image_columns(renames: Mapping[str, str], first_rows: Sequence[Row]) -> set[str]:
    """The `tidy` names of the columns that may hold a row's images."""
    present = {tidy(column) for row in first_rows for column in row}
    named = set(filter(None, [*named_columns(renames), column_as_prompt(renames, first_rows)]))
    if named & present:  # --columns applies to all sources, and this may not be the one that it is meant for.
        return named
    settled = {tidy(theirs) or ours for ours, theirs in renames.items()}
    usual = named | (set(IMAGE_COLUMNS) - settled)
    if usual & present:
        return usual
    telling = _telling_columns(first_rows) - settled - {REJECTED_IMAGES}
    # Of several such columns, none is guessed. The rows are then refused, with the flag that names them.
    return usual | telling if len(telling) == 1 else usual


class RowImages:
    """The images of one file or split."""

    def __init__(
        self,
        rules: ImageRules,
        part: SourcePart,
        renames: Mapping[str, str],
        first_rows: Sequence[Row],
        unreadable: dict[str, str],
    ) -> None:
        """`unreadable` gets the stamp of each file that could not be used, by its path."""
        self.unreadable = unreadable
        self.rules = rules
        self.sources = rules.sources(part)
        self.columns = _image_columns(renames, first_rows)
        self.in_order = named_columns(renames)
        self.prompt_column = column_as_prompt(renames, first_rows)
        first_columns = dict.fromkeys(tidy(column) for row in first_rows for column in row)
        self.present = [name for name in first_columns if name in self.columns]
        self.rejected_column = tidy(renames.get(REJECTED_IMAGES, REJECTED_IMAGES))
        self.text_columns = COLUMNS.union(map(tidy, renames.values())) - {"tools", "functions"}
        self.has_image_column = any(self.reads(column) for row in first_rows for column in row)
        self.replaced = {name for name in IMAGE_COLUMNS if renames.get(name)} - {
            *map(tidy, renames.values()),
            *self.in_order,
        }
        """With `--columns image=X`, a column named `image` is left out."""

    def reads(self, column: str) -> bool:
        """Whether this is one of the image columns."""
        return tidy(column) in (*self.columns, self.rejected_column)

    def way_to_use(self, column: str) -> str:
        """Advice for a column of images that is not read."""
        ignore = f"--columns {shlex.quote(column)}="
        together = shlex.quote("+".join([*(self.in_order or self.present), column]))
        if self.present:
            return f"If it is a further image, pass --columns image={together}. Otherwise ignore it with {ignore}"
        return f"Give it to the model with --columns image={together}, or ignore it with {ignore}"

    def _listed(self, by_column: Mapping[str, list[str]]) -> list[str]:
        """The row's images, from the marks of each of its image columns."""
        filled = {column: marks for column, marks in by_column.items() if marks}
        if filled.keys() <= set(self.in_order):
            return [mark for column in self.in_order for mark in filled.get(column, ())]
        first, *others = filled.values()
        if any(marks != first for marks in others):
            raise BadRow(
                f"the row has different images in two columns. Choose one with --columns image={list(filled)[-1]}, or "
                f"take both with --columns image={'+'.join(filled)}"
            )
        return first

    def _check_left_out(self, row: Row) -> None:
        """For a row that has got no image: it must not have had one in a column that `--columns` has replaced."""
        for column, value in row.items():
            if tidy(str(column)) in self.replaced and _is_an_image(value):
                error = StrayImage(f"the column '{column}' holds the row's only image")
                error.column = tidy(column)
                raise error

    def attach(self, row: Row) -> AttachedRow:
        """Read all images of a row, or of what a preprocessor has made of one."""
        attached = AttachedRow(self.rules.makes_chats, self.has_image_column)

        def mark_of(source: object) -> str:
            try:
                image = self.rules.processor.describe(self.sources.read(source))
            except UnreadableFile as error:
                self.unreadable[str(error.path)] = NOT_FETCHED if error.is_download else stamp_of(error.path)
                raise
            mark = images.image_mark(image.stored.digest)
            attached.found[mark] = image
            return mark

        by_column = {}
        for column, value in row.items():
            name = tidy(str(column))
            if name in self.replaced and not self.reads(name):
                attached.written[column] = value
                continue
            if not self.reads(name):
                attached[column] = images.with_marks(value, mark_of) if name in self.text_columns else value
                continue
            attached.written[column] = value
            attached.has_image_column = True
            marks = list(map(mark_of, images.listed_images(value)))
            if name == self.rejected_column:
                attached.rejected = marks
            else:
                by_column[name] = marks
            if name == self.prompt_column:
                attached[column] = images.TAG * len(marks)
        attached.listed = self._listed(by_column)
        if not attached.found:
            self._check_left_out(row)
        return attached

    def _attached(self, record: Record) -> Record:
        if isinstance(record.value, BadRow):
            return record
        try:
            return Record(record.line, self.attach(record.value))
        except BadRow as error:
            return Record(record.line, error)

    def attach_all(self, records: Iterable[Record]) -> Iterator[Record]:
        """The records in order. Threads read and decode the next few, which Pillow does without the GIL."""
        threads = min(_MOST_THREADS, len(os.sched_getaffinity(0)))
        pending: deque[Future[Record]] = deque()
        pool = ThreadPoolExecutor(threads)
        try:
            for record in records:
                pending.append(pool.submit(self._attached, record))
                if len(pending) > _ROWS_AHEAD_PER_THREAD * threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:  # After an error, the garbage collector may get here on one of the pool's own threads.
            pool.shutdown(wait=False, cancel_futures=True)


def without_pixels(value: Any) -> Any:
    """A row's columns as a run may store them, without marks, and with a word in place of each image's data."""
    if isinstance(value, dict):
        if value.get("type") == "text" and images.has_image_part(str(value.get("text"))):
            return {"type": "image"}
        return {key: without_pixels(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(without_pixels, value))
    is_encoded = isinstance(value, str) and media.ENCODED.match(value)
    if is_encoded or isinstance(value, bytes) or hasattr(value, "getbands"):
        return EMBEDDED
    return images.IMAGE_MARK.sub("", value) if isinstance(value, str) else value
