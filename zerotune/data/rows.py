"""Parse the rows of one file or split, with a detected format or with the user's preprocessor."""

import functools
import itertools
import json
import shlex
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import xxhash

from zerotune import plugins, toolbox
from zerotune.data import prompt_rows
from zerotune.data.counts import LISTED_BAD_ROWS, Counts
from zerotune.data.images.attach import AttachedRow, ImageRules, RowImages, column_as_prompt, with_images
from zerotune.data.needs import DataNeeds
from zerotune.data.ratings import Item, RatingRules
from zerotune.data.read.json_files import MAX_WHOLE_FILE_BYTES
from zerotune.data.read.parts import ReadOptions, SourcePart
from zerotune.data.read.records import Record
from zerotune.data.read.sources import DataSource
from zerotune.errors import UserError, first_line
from zerotune.options.sections import Data
from zerotune.preprocess import COLUMNS, FORMATS
from zerotune.preprocess.class_labels import UNLABELLED
from zerotune.preprocess.detect import Converter, UnclearColumns, detect, tidy
from zerotune.preprocess.fields import (
    IMAGE_COLUMNS,
    TEMPLATE_KWARGS,
    BadRow,
    Dropped,
    Row,
    StrayImage,
    characters,
)
from zerotune.preprocess.images import listed_images
from zerotune.preprocess.overlooked import Overlooked
from zerotune.preprocess.shapes import AsChat, ParsedRow, has_headings, parse_row
from zerotune.toolbox import Toolbox

ENTRY_POINTS = "zerotune.preprocessors"
_COMMON_FIELDS = (
    "prompt",
    "completion",
    "messages",
    "text",
    "chosen",
    "rejected",
    "label",
    "rating",
    "system",
    "tools",
    "image",
)
_ANY_ROWS = DataNeeds()
_ROWS_FOR_DETECTION = 100
_CHARACTERS_FOR_DETECTION = 16_000_000
_KINDS = {
    "single": "one answer",
    "pair": "a pair of answers",
    "labelled": "a labelled answer",
    "classification": "a text to classify",
}


class ImagesFound(UserError):
    """The data has images, and the model can read them. The data must be read again, with the model's processor."""


def _plugin(name: str) -> plugins.Plugin | None:
    """The user's function that `--preprocessor` names, or None for a built-in format."""
    if plugins.names_a_function(name):
        return plugins.from_file(name, "--preprocessor")
    if name == "auto" or name in FORMATS:
        return None
    plugin = plugins.from_entry_point(ENTRY_POINTS, name)
    if plugin is None:
        raise UserError(f"--preprocessor {name} is unknown. Choose auto, {', '.join(FORMATS)} or FILE.py:FUNCTION.")
    return plugin


def _check_fields(renames: dict[str, str]) -> None:
    for ours, theirs in renames.items():
        if theirs and ours not in COLUMNS:
            examples = ", ".join(_COMMON_FIELDS)
            raise UserError(f"--columns is OURS=THEIRS, and {ours} is not one of ours, such as {examples}.")


@dataclass(frozen=True)
class RowRules:
    """How rows are read. Equal rules give equal results, so the cache is keyed on these."""

    preprocessor: str
    columns: dict[str, str]
    chat: AsChat
    system_prompt: str | None
    encoding: str
    checks_encoding: bool
    """Whether the encoding was set for all sources, and so may not be this one's."""
    only: tuple[str, ...]
    ratings: RatingRules
    skip_bad_rows: bool
    only_prompts: bool
    plugin: plugins.Plugin | None = field(repr=False)
    whole_json_bytes: int | None = MAX_WHOLE_FILE_BYTES
    """The limit on a JSON file that is not JSON Lines."""
    reads_only_cells: bool = False
    keeps_minus_one: bool = False
    toolbox: Toolbox | None = field(default=None, repr=False)
    images: ImageRules | None = field(default=None, repr=False)
    why_no_images: Callable[[], str | None] = field(default=lambda: "this run reads only text", repr=False)
    """If it gives no reason, the first image raises `ImagesFound`."""

    @classmethod
    def of(
        cls, options: Data, source: DataSource, needs: DataNeeds = _ANY_ROWS, chat: AsChat = "no strings"
    ) -> "RowRules":
        """From the data options and the source's own settings, which override them."""
        name = source.format or options.preprocessor
        plugin = _plugin(name)
        columns = dict(pair.split("=", 1) for pair in options.columns) | source.columns
        if plugin is None:  # The user's own function may read any name, and a format only its own.
            columns = {tidy(ours): theirs for ours, theirs in columns.items()}
            _check_fields(columns)
        min_rating = options.min_rating if source.min_rating is None else source.min_rating
        return cls(
            preprocessor=name,
            columns=columns,
            chat=chat,
            system_prompt=options.system_prompt,
            encoding=source.encoding or options.encoding,
            checks_encoding=not source.encoding,
            only=source.only,
            ratings=RatingRules.of(min_rating, needs),
            skip_bad_rows=options.skip_bad_rows,
            only_prompts=needs.answers == "sampled",
            plugin=plugin,
            keeps_minus_one=needs.keeps_minus_one,
            toolbox=toolbox.load(needs.agent) if needs.agent else None,
        )

    def reading(self, remark: Callable[[str], None]) -> ReadOptions:
        """How a file is read under these rules. `remark` takes the notices about it."""
        known = COLUMNS | {tidy(theirs) for theirs in self.columns.values()}
        return ReadOptions(
            self.encoding, self.checks_encoding, known, remark, self.whole_json_bytes, self.reads_only_cells
        )

    @property
    def offered_tools(self) -> str:
        """A digest of the tools that are written into the prompts, or nothing if the run has none."""
        if self.toolbox is None:
            return ""
        offered = [list(self.toolbox.environments), self.toolbox.all_schemas()]
        return xxhash.xxh3_64_hexdigest(json.dumps(offered).encode())


def place(row: int, line: int | None) -> str:
    """Where a row is, in words for a message."""
    if line:
        return f"row {row} (line {line})"
    return f"row {row}"


def _with_only(columns: set[str], entry: Record) -> Record:
    if isinstance(entry.value, BadRow):
        return entry
    return Record(entry.line, {name: value for name, value in entry.value.items() if tidy(name) in columns})


def _rating_column(convert: Callable[[Row], object]) -> str | None:
    """The column that rates a row's one answer, as it would be typed in a shell."""
    if isinstance(convert, Converter):
        for column, ours in convert.fields.items():
            if ours == "rating":
                return shlex.quote(column)
    return None


class Excerpt(NamedTuple):
    """Consecutive rows of a part, which have been read already."""

    head: list[Record]
    """The part's first rows, which decide its format."""
    start: int
    """The number of the excerpt's first row."""
    records: list[Record]


def head_of(records: Iterable[Record]) -> list[Record]:
    """The first records, fewer of them if they are large, since all are held in memory."""
    head = []
    size = 0
    for entry in records:
        head.append(entry)
        size += characters(entry.value)
        if len(head) == _ROWS_FOR_DETECTION or size > _CHARACTERS_FOR_DETECTION:
            break
    return head


class Rows:
    """Iterates over the examples of the rows, and keeps the counts."""

    def __init__(
        self, part: SourcePart, rules: RowRules, limit: int | None = None, excerpt: Excerpt | None = None
    ) -> None:
        """The rows are the part's first `limit`, or those of the `excerpt`."""
        self.part = part
        self.rules = rules
        self.counts = Counts()
        self.images: RowImages | None = None
        self.start = excerpt.start if excerpt else 0
        self.records: Iterator[Record]
        if excerpt:
            head = list(self._narrowed(excerpt.head))
            self.records = self._narrowed(excerpt.records)
        else:
            reading = rules.reading(self.counts.file_remarks.append)
            records = self._narrowed(itertools.islice(part.records(reading), limit))
            # The format is detected from the first rows. The records can be read only once, so those are put back.
            head = head_of(self._refusing_bad_rows(records))
            self.records = itertools.chain(head, records)
        self.first_rows = [entry.value for entry in head if isinstance(entry.value, dict)]
        if not self.first_rows:
            why = f" that can be read: {head[0].value}" if head else ""
            raise UserError(f"{part.name} holds no rows{why}. There is nothing to train on.")
        self.counts.columns = list(dict.fromkeys(itertools.chain.from_iterable(self.first_rows)))
        if rules.images:
            self._read_images(rules.images)
        elif any(rules.columns.get(name) for name in IMAGE_COLUMNS):
            named = StrayImage("--columns names an image column")
            raise UserError(f"{part.name}: {self.explained(named)}.")
        elif column_as_prompt(rules.columns, self.first_rows) and not rules.why_no_images():
            raise ImagesFound(f"{part.name} has images.")

    def _read_images(self, rules: ImageRules) -> None:
        """A preprocessor gets the rows as they are, and its results' images are read instead."""
        unreadable = self.counts.unused_images
        if self.rules.plugin:
            self.images = RowImages(rules, self.part, {}, (), unreadable)
        else:
            self.images = RowImages(rules, self.part, self.rules.columns, self.first_rows, unreadable)
            self.records = self.images.attach_all(self.records)
        self.counts.image_rules = rules.identity(self.part)

    def explained(self, error: StrayImage) -> BadRow:
        """The error with the reason why the image is not read. Raises `ImagesFound` if there is none."""
        if self.rules.images:
            explained = BadRow(f"{error}, which the model would not be given")
            explained.advice = error.way_to_use
            if self.images and error.column:
                explained.advice = self.images.way_to_use(error.column)
        elif reason := self.rules.why_no_images():
            explained = BadRow(f"{error}, but {reason}")
            explained.advice = error.advice
        else:
            raise ImagesFound(f"{self.part.name} has images.")
        explained.may_skip = error.may_skip
        return explained

    def _narrowed(self, records: Iterable[Record]) -> Iterator[Record]:
        if not self.rules.only:
            return iter(records)
        return map(functools.partial(_with_only, set(map(tidy, self.rules.only))), records)

    def _refusing_bad_rows(self, records: Iterator[Record]) -> Iterator[Record]:
        for index, entry in enumerate(records):
            # A bad row that is skipped is counted later, when the rows are iterated.
            if isinstance(entry.value, BadRow) and not self.rules.skip_bad_rows:
                self.reject(index, entry.line, entry.value)
            yield entry

    def reject(self, row: int, line: int | None, error: BadRow) -> None:
        """Stop at a bad row or, with --skip_bad_rows, count it."""
        where = place(row, line)
        if isinstance(error, StrayImage):
            error = self.explained(error)
        if not self.rules.skip_bad_rows:
            skipping = ", or pass --skip_bad_rows" if error.may_skip else ""
            raise UserError(f"{self.part.name}, {where}: {error}. {error.advice}{skipping}.") from None
        self.counts.bad += 1
        if self.counts.bad <= LISTED_BAD_ROWS:
            self.counts.bad_rows.append(f"{where}: {error}")

    def _look_for_images(self, bad_row: object) -> None:
        """A row may be bad only as long as its images are not read, such as one whose image is its whole prompt."""
        if self.rules.images or self.rules.plugin or not isinstance(bad_row, dict):
            return
        names = [name for name in IMAGE_COLUMNS if name not in self.rules.columns]
        if any(listed_images(bad_row.get(name)) for name in names) and not self.rules.why_no_images():
            raise ImagesFound(f"{self.part.name} has images.")

    def _with_own_images(self, example: object) -> object:
        """A preprocessor's result, with the images that it has returned."""
        if not isinstance(example, dict):
            return example
        if self.images:
            return self.images.attach(example)
        for name in IMAGE_COLUMNS:
            if listed_images(example.get(name)):
                raise StrayImage(f"the preprocessor has returned an image in '{name}'")
        return {name: value for name, value in example.items() if name not in IMAGE_COLUMNS}

    def _users_function(self, plugin: plugins.Plugin) -> Callable[[Row], object]:
        def convert(row: Row) -> object:
            try:
                with plugin.sources.watching():
                    example = plugin.function(prompt_rows.with_renames(row, self.rules.columns))
            except Exception as error:
                raise BadRow(f"{self.rules.preprocessor} raised {type(error).__name__}: {first_line(error)}") from error
            characters(example)  # This refuses a value that nests too deeply.
            if isinstance(example, list | tuple):
                return list(map(self._with_own_images, example))
            return self._with_own_images(example)

        self.counts.format = self.rules.preprocessor
        return convert

    def detect(self) -> Converter:
        """The built-in format that reads these rows."""
        return detect(self.counts.columns, self.rules.columns, self.rules.preprocessor)

    def converter(self) -> Callable[[Row], object]:
        """The function that brings a row into one of the standard shapes."""
        if self.rules.plugin:
            return self._users_function(self.rules.plugin)
        try:
            if self.rules.only_prompts:
                self.counts.format = "prompt"
                has_environment = bool(self.rules.toolbox and self.rules.toolbox.environments)
                return prompt_rows.for_training(self.counts.columns, self.rules.columns, has_environment)
            converter = self.detect()
        except UnclearColumns as error:
            raise UserError(f"{self.part.name}: {error}") from None
        self.counts.format = converter.format.name
        return converter

    def parse(self, converted: object) -> list[ParsedRow]:
        """The examples of one converted row, which may have made several or none."""
        examples = converted if isinstance(converted, list | tuple) else [converted]
        parsed = [parse_row(example, self.rules.chat) for example in examples if example is not None]
        for example in parsed:
            if example.class_name == UNLABELLED and not (self.rules.keeps_minus_one or example.declared_classes):
                raise Dropped("minus_one")
        return parsed

    def overlooked(self, convert: Callable[[Row], object]) -> Overlooked | None:
        """The check of the columns that a built-in format does not read."""
        if isinstance(convert, Converter):
            return Overlooked(convert, self.rules.preprocessor == "auto", self.first_rows)
        if isinstance(convert, prompt_rows.PromptConverter):
            return Overlooked(convert.converter, is_detected=False, first_rows=self.first_rows)
        return None

    def _examples(self, convert: Callable[[Row], object], row: Row) -> list[ParsedRow]:
        rules = self.rules
        if rules.only_prompts:
            return prompt_rows.parse_prompt(convert, row, rules.columns, rules.chat, rules.system_prompt, rules.toolbox)
        converted = convert(row)
        if not self.images:
            return self.parse(converted)
        examples = []
        for example in converted if isinstance(converted, list) else [converted]:
            examples += [with_images(parsed, example, row) for parsed in self.parse(example)]
        return examples

    def _items(self, convert: Callable[[Row], object]) -> Iterator[Item]:
        counts = self.counts
        columns = dict.fromkeys(counts.columns)  # Later rows may have columns that the first ones lack.
        overlooked = self.overlooked(convert)
        for index, (line, row) in enumerate(self.records, self.start):
            counts.rows += 1
            try:
                if isinstance(row, BadRow):
                    raise row
                columns.update(dict.fromkeys(row))
                if self.images and isinstance(row, AttachedRow):
                    columns.update(dict.fromkeys(row.written))
                examples = self._examples(convert, row)
                if overlooked and examples:
                    overlooked.check(row, examples[0])
            except BadRow as error:
                self._look_for_images(row)
                self.reject(index, line, error)
            except Dropped as reason:
                counts.add(str(reason), index)
            else:
                if not examples:
                    counts.add("filtered" if self.rules.plugin else "empty_answer", index)
                for parsed in examples:
                    yield Item(index, line, parsed)
        counts.columns = list(columns)

    def _unused_columns(self, converter: Converter) -> list[str]:
        ignored = {ours for ours, theirs in self.rules.columns.items() if not theirs}
        known = ignored.union(converter.fields)
        if not self.counts.chat:  # Only a chat template reads this column.
            known.discard(TEMPLATE_KWARGS)
        if self.images:
            known.update(filter(self.images.reads, map(tidy, self.counts.columns)))
        return [name for name in self.counts.columns if tidy(name) not in known]

    def __iter__(self) -> Iterator[Item]:
        convert = self.converter()
        counts = self.counts
        has_ratings = False
        items = self.rules.ratings.apply(self._items(convert), counts, _rating_column(convert), self.part.name)
        for item in items:
            # The first example decides the kind of the whole file.
            counts.kind = counts.kind or item.parsed.kind
            if item.parsed.kind != counts.kind:
                problem = f"the row has {_KINDS[item.parsed.kind]}, and the rows before it {_KINDS[counts.kind]}"
                self.reject(item.row, item.line, BadRow(problem))
                continue
            counts.chat |= isinstance(item.parsed.prompt, list)
            counts.has_images |= bool(item.parsed.images)
            counts.tools |= bool(item.parsed.tools)
            counts.has_headings |= has_headings(item.parsed.prompt)
            counts.declared_classes = counts.declared_classes or list(item.parsed.declared_classes)
            has_ratings |= item.parsed.rating is not None
            yield item
        if counts.kind and not has_ratings and self.rules.ratings.threshold is not None:
            counts.file_remarks.append("--min_rating has no effect, since no answer is rated (see --columns rating=)")
        if self.rules.plugin:
            counts.files_read = self.rules.plugin.sources.files_read()
        if isinstance(convert, Converter):
            counts.unused_columns = self._unused_columns(convert)
