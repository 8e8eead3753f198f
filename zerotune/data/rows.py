"""Parse the rows of one file or split, with a detected format or with the user's preprocessor."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from zerotune import plugins
from zerotune.data.counts import LISTED_BAD_ROWS, Counts
from zerotune.data.records import MAX_ROW_CHARACTERS, Record
from zerotune.data.sources import Part, Source
from zerotune.errors import UserError, first_line
from zerotune.options.sections import Data
from zerotune.preprocess import COLUMNS, FORMATS
from zerotune.preprocess.detect import Converter, UnclearColumns, detect, tidy
from zerotune.preprocess.fields import TEMPLATE_KWARGS, BadRow, Row, characters
from zerotune.preprocess.shapes import ParsedRow, parse_row

ENTRY_POINTS = "zerotune.preprocessors"
_MEDIA = frozenset(("image", "images", "video", "videos", "audio", "audios"))
_ROWS_FOR_DETECTION = 100
_KINDS = {"single": "one answer", "pair": "a pair of answers", "labelled": "a labelled answer"}


@dataclass(frozen=True)
class RowRules:
    """How rows are read. Equal rules give equal results, so the cache is keyed on these."""

    preprocessor: str
    columns: dict[str, str]
    chat: bool
    encoding: str
    skip_bad_rows: bool
    data_version: int
    plugin: plugins.Plugin | None = field(repr=False)

    @classmethod
    def of(cls, options: Data, source: Source) -> "RowRules":
        """From the data options and the source's own settings, which override them."""
        name, plugin = source.format or options.preprocessor, None
        if plugins.names_a_file(name):
            plugin = plugins.from_file(name, "--preprocessor")
        elif name not in ("auto", *FORMATS) and not (plugin := plugins.from_entry_point(ENTRY_POINTS, name)):
            raise UserError(f"--preprocessor {name} is unknown. Choose auto, {', '.join(FORMATS)} or FILE.py:FUNCTION.")
        columns = dict(pair.split("=", 1) for pair in options.columns) | source.columns
        if plugin is None:
            columns = {tidy(ours): theirs for ours, theirs in columns.items()}
            if unknown := [ours for ours, theirs in columns.items() if theirs and ours not in COLUMNS]:
                ours = sorted({name for format in FORMATS.values() for name in format.spellings})
                raise UserError(f"--columns is OURS=THEIRS, and {unknown[0]} is not one of ours: {', '.join(ours)}.")
        return cls(
            name,
            columns,
            options.apply_chat_template,
            options.encoding,
            options.skip_bad_rows,
            options.data_version,
            plugin,
        )


def place(row: int, line: int | None) -> str:
    """Where a row is, in words for a message."""
    return f"row {row} (line {line})" if line else f"row {row}"


class Rows:
    """Iterates over (row index, item, line, parsed row), and keeps the counts. An item is one example of a row."""

    def __init__(self, part: Part, rules: RowRules, limit: int | None = None) -> None:
        self.part, self.rules, self.counts = part, rules, Counts()
        known = COLUMNS | {tidy(theirs) for theirs in rules.columns.values()}
        records = itertools.islice(part.records(rules.encoding, known, self.counts.file_remarks.append), limit)
        start: list[Record] = []
        held = 0
        for entry in records:
            start.append(entry)
            if isinstance(entry.value, BadRow) and not rules.skip_bad_rows:
                self.reject(len(start) - 1, entry.line, entry.value)
            held += characters(entry.value)
            if len(start) == _ROWS_FOR_DETECTION or held > 2 * MAX_ROW_CHARACTERS:
                break
        self.records = itertools.chain(start, records)
        self.first_rows = [entry.value for entry in start if isinstance(entry.value, dict)]
        if not self.first_rows:
            why = f" that can be read: {start[0].value}" if start else ""
            raise UserError(f"{part.name} holds no rows{why}. There is nothing to train on.")
        self.counts.columns = list(dict.fromkeys(name for row in self.first_rows for name in row))

    def reject(self, row: int, line: int | None, error: BadRow) -> None:
        """Stop at a bad row or, with --skip_bad_rows, count it."""
        where = place(row, line)
        if not self.rules.skip_bad_rows:
            raise UserError(f"{self.part.name}, {where}: {error}. {error.advice}, or pass --skip_bad_rows.") from None
        self.counts.bad += 1
        if self.counts.bad <= LISTED_BAD_ROWS:
            self.counts.bad_rows.append(f"{where}: {error}")

    def _users_function(self, function: Callable[[Row], object]) -> Callable[[Row], object]:
        def convert(row: Row) -> object:
            try:
                example = function(
                    row | {ours: row[theirs] for ours, theirs in self.rules.columns.items() if theirs in row}
                )
            except Exception as error:
                raise BadRow(f"{self.rules.preprocessor} raised {type(error).__name__}: {first_line(error)}") from error
            characters(example)  # This refuses a value that nests too deeply.
            return example

        self.counts.format = self.rules.preprocessor
        return convert

    def converter(self) -> Callable[[Row], object]:
        """The function that brings a row into one of the standard shapes."""
        if self.rules.plugin:
            return self._users_function(self.rules.plugin.function)
        try:
            converter = detect(self.counts.columns, self.rules.columns, self.rules.preprocessor)
        except UnclearColumns as error:
            raise UserError(f"{self.part.name}: {error}") from None
        self.counts.format = converter.format.name
        return converter

    def _parsed(self, converted: object) -> list[ParsedRow]:
        """The examples that were made of one row."""
        is_list = isinstance(converted, list | tuple) and self.rules.data_version > 1
        examples = converted if is_list and isinstance(converted, Iterable) else [converted]
        items = [parse_row(example, self.rules.chat) for example in examples if example is not None]
        for parsed in items:
            self.counts.kind = kind = self.counts.kind or parsed.kind
            if parsed.kind != kind:
                raise BadRow(f"the row has {_KINDS[parsed.kind]}, and the rows before it {_KINDS[kind]}")
        return items

    def _refuse_media(self, row: Row) -> None:
        """An answer about an image that the model is not shown would teach it to make things up."""
        if self.rules.plugin or self.rules.data_version == 1:
            return
        for column, value in row.items():
            is_media = str(column).lower() in _MEDIA and value
            if is_media and tidy(column) not in map(tidy, (*self.rules.columns, *self.rules.columns.values())):
                raise BadRow(
                    f"the column '{column}' holds an image, a video or audio, and only text can be trained on "
                    f"(--columns {tidy(column)}= trains on the text without it)"
                )

    def __iter__(self) -> Iterator[tuple[int, int, int | None, ParsedRow]]:
        convert, counts = self.converter(), self.counts
        columns = dict.fromkeys(counts.columns)
        for index, (line, row) in enumerate(self.records):
            counts.rows += 1
            try:
                if isinstance(row, BadRow):
                    raise row
                columns.update(dict.fromkeys(row))
                self._refuse_media(row)
                items = self._parsed(convert(row))
            except BadRow as error:
                self.reject(index, line, error)
                continue
            if not items:
                counts.add("filtered", index)
            for item, parsed in enumerate(items):
                counts.chat |= isinstance(parsed.prompt, list)
                yield index, item, line, parsed
        counts.columns = list(columns)
        if isinstance(convert, Converter):
            known = {*convert.fields, *(ours for ours, theirs in self.rules.columns.items() if not theirs)}
            known -= set() if counts.chat and self.rules.data_version > 1 else {TEMPLATE_KWARGS}
            counts.unused_columns = [name for name in columns if tidy(name) not in known]
