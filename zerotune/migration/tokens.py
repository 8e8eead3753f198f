"""The tokenization of the releases that stored only a digest of a run's examples.

Such a run is tokenized once more by its own rules, and is accepted only if the digest matches. Each release is a
`Pipeline` that overrides the stages which have changed since. These rules are frozen: whoever changes a rule in data/
or preprocess/ moves its old form here. tests/migration/ holds both releases to the tokens that they really made.
"""

import datetime
import functools
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from zerotune import console, disk
from zerotune.data.builder import ExampleBuilder
from zerotune.data.chat.encoder import ChatEncoder, ChatRules
from zerotune.data.corpus import tokenize_corpus
from zerotune.data.encode import Answer, Encoder, RenderedRow
from zerotune.data.needs import DataSpec
from zerotune.data.order import Keys
from zerotune.data.pipeline import Pipeline
from zerotune.data.pool import ExamplePool
from zerotune.data.read.parts import SourcePart
from zerotune.data.read.sources import DataSource, open_source
from zerotune.data.rows import RowRules, Rows
from zerotune.formats import Lineage
from zerotune.migration.chats import FirstChats, SecondChats
from zerotune.migration.records import FIRST_RELEASE
from zerotune.preprocess.detect import Converter, Header, converter_for, detect, tidy
from zerotune.preprocess.fields import BadRow, ClassIndex, Row, is_blank
from zerotune.preprocess.overlooked import LABEL_OF_A_TEXT, Overlooked
from zerotune.preprocess.shapes import ParsedRow, as_written

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_FIRST_BASES = ("messages", "sharegpt", "alpaca", "magicoder", "completion")
_FIRST_FORMATS = (
    *_FIRST_BASES,
    *(f"labelled_{base}" for base in _FIRST_BASES),
    *("openai_pairs", "alpaca_pairs", "pairs", "text"),
)
_SECOND_BASES = (*_FIRST_BASES, "bedrock", "history")
_SECOND_FORMATS = (
    *_FIRST_FORMATS,
    *(prefix + base for prefix in ("", "paired_", "labelled_", "rated_") for base in _SECOND_BASES),
    *("history_pairs", "respelled_pairs", "saferlhf", "shp", "arena", "arena_votes", "oasst", "oasst_trees"),
    *("xlam", "rated_list", "ranked_list", "tokenized", "tokenized_pairs", "vertex"),
)
_DATE_SEARCH_DAYS = 366
_DATE_SEARCH_SECONDS = 60


class _SecondOverlooked(Overlooked):
    def __init__(self, converter: Converter, is_detected: bool) -> None:
        """A label beside a text is no reason to refuse a row."""
        super().__init__(converter, is_detected, first_rows=())
        self.risks = [risk for risk in self.risks if risk is not LABEL_OF_A_TEXT]

    def check_media(self, row: Row, parsed: ParsedRow) -> None:
        """Only a column's name shows that it holds media."""
        for column, value in row.items():
            name = tidy(column)
            if re.fullmatch("(image|video|audio)s?", name) and name not in self.settled and not is_blank(value):
                raise BadRow(f"the column '{column}' holds an image, a video or audio, and only text can be trained on")


class _SecondRows(Rows):
    def detect(self) -> Converter:
        return detect(self.counts.columns, self.rules.columns, self.rules.preprocessor, _SECOND_FORMATS)

    def overlooked(self, convert: Callable[[Row], object]) -> Overlooked | None:
        today = super().overlooked(convert)
        return today and _SecondOverlooked(today.converter, is_detected=bool(today.risks))

    def _examples(self, convert: Callable[[Row], object], row: Row) -> list[ParsedRow]:
        """A ClassLabel is learned as its number."""
        numbers = {name: int(value) for name, value in row.items() if isinstance(value, ClassIndex)}
        return super()._examples(convert, row | numbers if numbers else row)


class _SecondEncoder(Encoder):
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", rules: ChatRules | None = None) -> None:
        super().__init__(tokenizer, rules)
        self.text.lacks_bos = False  # Plain text has a BOS only if the tokenizer adds it.

    @functools.cached_property
    def chat(self) -> ChatEncoder:
        return SecondChats(self.text, self.rules)

    def spells_a_stop(self, parsed: ParsedRow, answer: str) -> bool:
        """A stop token's spelling is always that token."""
        return False


class SecondRelease(Pipeline):
    """Release ec0ed27."""

    rows_class: type[Rows] = _SecondRows
    encoder_class: type[Encoder] = _SecondEncoder
    stops_at_max_examples = False

    def opening_of_pieces(self) -> tuple[int, ...]:
        """Only the first piece of a document has its BOS."""
        return ()

    def row_rules(self, source: DataSource) -> RowRules:
        """A JSON file may have any size, and a workbook's hidden rows are read and its pictures ignored."""
        return replace(super().row_rules(source), whole_json_bytes=None, reads_only_cells=True)

    def open(self, source: DataSource, is_eval: bool) -> tuple[list[SourcePart], list[SourcePart]]:
        """A test split is evaluated on if there is no other."""
        return open_source(source, self.spec.options.eval_split, is_eval, may_test=True)

    def groupings(self, pool: ExamplePool) -> list[Keys]:
        """The eval split is drawn by row."""
        _, rows = np.unique(pool.row_ids(), return_inverse=True)
        return [rows]


class _FirstRows(_SecondRows):
    def detect(self) -> Converter:
        header = Header.of(self.counts.columns, self.rules.columns)
        return converter_for(header, self.rules.preprocessor, _FIRST_FORMATS)

    def parse(self, converted: object) -> list[ParsedRow]:
        """A row makes at most one example, and its tool calls stay in the messages that hold them."""
        return [] if converted is None else [as_written(converted, self.rules.chat)]

    def overlooked(self, convert: Callable[[Row], object]) -> None:
        """No column that a format left unread was a reason to refuse a row."""


class _FirstEncoder(_SecondEncoder):
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", rules: ChatRules | None = None) -> None:
        super().__init__(tokenizer, rules)
        self.text.appends_eos = False  # An EOS that the tokenizer adds to a prompt stays there.

    @functools.cached_property
    def chat(self) -> ChatEncoder:
        return FirstChats(self.text, self.rules)


class _FirstBuilder(ExampleBuilder):
    def groups(self, rendered: RenderedRow, answers: list[Answer]) -> list[tuple[list[Answer], bool | None]]:
        """A long document is truncated, and not split."""
        if rendered.parsed.is_document:
            return [(answers, rendered.parsed.label)]
        return super().groups(rendered, answers)


class FirstRelease(SecondRelease):
    """Release ecbaaa1."""

    rows_class = _FirstRows
    encoder_class = _FirstEncoder
    builder_class = _FirstBuilder

    def chat_rules(self) -> ChatRules:
        """A conversation is always rendered whole."""
        return replace(super().chat_rules(), sequences="whole")

    def row_rules(self, source: DataSource) -> RowRules:
        """--encoding is applied even to a file that is plainly UTF-8."""
        return replace(super().row_rules(source), checks_encoding=False)

    def open(self, source: DataSource, is_eval: bool) -> tuple[list[SourcePart], list[SourcePart]]:
        """A single file's `split=` is ignored."""
        if disk.user_path(source.location).is_file():
            source = replace(source, split=None)
        return super().open(source, is_eval)


def pipeline_class(record: Lineage, spec: DataSpec) -> type[Pipeline]:
    """What tokenizes the recorded run's data, and any data that it is given later."""
    if record["token_rules"] is None:
        return Pipeline
    # The first release had no other value, so asking for one leaves its rules behind.
    if record["token_rules"] == FIRST_RELEASE and spec.options.chat_sequences == "whole":
        return FirstRelease
    return SecondRelease


def _likely_dates(began_at: float) -> Iterator[datetime.date]:
    """The days around a run's start in any time zone, and then ever earlier ones."""
    start = datetime.date.fromtimestamp(began_at)
    for days in (0, -1, 1, -2, 2):
        yield start + datetime.timedelta(days)
    deadline = time.monotonic() + _DATE_SEARCH_SECONDS
    for days in range(3, _DATE_SEARCH_DAYS):
        if time.monotonic() < deadline:
            yield start - datetime.timedelta(days)


def unrecorded_date(
    record: Lineage, spec: DataSpec, tokenizer: "PreTrainedTokenizerBase", began_at: float
) -> datetime.date | None:
    """The first release did not record the date that its template printed. It is the one that gives the same data."""
    if record["token_rules"] != FIRST_RELEASE:
        return None
    for date in _likely_dates(began_at):
        dated = replace(spec, options=spec.options.model_copy(update={"chat_template_date": date}))
        with tempfile.TemporaryDirectory() as cache, console.collecting_notices():
            corpus = tokenize_corpus(pipeline_class(record, dated)(dated, tokenizer, Path(cache)))
            if corpus.identity == record["identity"]["training data"]:
                return date
            if not corpus.has_chats:
                return None
    console.notice("no date that was tried gives this run's data. If you know its first day, pass --chat_template_date")
    return None
