"""The tokenization of the releases that stored only a digest of a run's examples.

Such a run is tokenized once more by its own rules, and is accepted only if the digest matches. Each release is a
`Pipeline` that overrides the stages which have changed since. These rules are frozen: whoever changes a rule in data/
or preprocess/ moves its old form here. tests/migration/ holds both releases to the tokens that they really made.
"""

import datetime
import functools
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from zerotune import console, disk
from zerotune.data.builder import ExampleBuilder
from zerotune.data.chat.adapt import Adaptation
from zerotune.data.chat.encoder import ChatEncoder, ChatRules
from zerotune.data.chat.template import Conversation
from zerotune.data.corpus import tokenize_corpus
from zerotune.data.encode import Answer, Encoder, RenderedRow
from zerotune.data.needs import DataSpec
from zerotune.data.pipeline import Pipeline
from zerotune.data.read.parts import SourcePart
from zerotune.data.read.sources import DataSource
from zerotune.data.rows import RowRules, Rows
from zerotune.data.text import TextTokenizer
from zerotune.formats import Lineage
from zerotune.migration.records import FIRST_RELEASE
from zerotune.preprocess.detect import Converter, Header, converter_for, detect
from zerotune.preprocess.fields import BadRow, Message, Row
from zerotune.preprocess.shapes import ParsedRow, as_written
from zerotune.preprocess.turns import NEW_SPELLING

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


class _SecondRows(Rows):
    def detect(self) -> Converter:
        return detect(self.counts.columns, self.rules.columns, self.rules.preprocessor, _SECOND_FORMATS)


class SecondRelease(Pipeline):
    """Release ec0ed27."""

    rows_class: type[Rows] = _SecondRows

    def row_rules(self, source: DataSource) -> RowRules:
        """A JSON file may have any size."""
        return replace(super().row_rules(source), whole_json_bytes=None)


class _FirstRows(_SecondRows):
    def detect(self) -> Converter:
        header = Header.of(self.counts.columns, self.rules.columns)
        return converter_for(header, self.rules.preprocessor, _FIRST_FORMATS)

    def parse(self, converted: object) -> list[ParsedRow]:
        """A row makes at most one example, and its tool calls stay in the messages that hold them."""
        return [] if converted is None else [as_written(converted, self.rules.chat)]

    def overlooked(self, convert: Callable[[Row], object]) -> None:
        """No column that a format left unread was a reason to refuse a row."""


class _FirstAdaptation(Adaptation):
    def with_calls_as_text(self, turn: Message) -> Message:
        """The turn loses its other keys, such as its reasoning."""
        rewritten = super().with_calls_as_text(turn)
        return {key: value for key, value in rewritten.items() if key in ("role", "content", "weight")}


class _FirstChats(ChatEncoder):
    def __init__(self, text: TextTokenizer, rules: ChatRules) -> None:
        super().__init__(text, rules)
        self.adaptation = _FirstAdaptation(self.template, arguments_as_text=False)

    def conversation(self, turns: list[Message], parsed: ParsedRow, remarks: set[str]) -> Conversation:
        """The messages go to the template as they are, and a row has no variables for it."""
        if any(NEW_SPELLING in turn for turn in turns):
            raise BadRow("the release that began this run reads no typed parts except text, and no newer layouts")
        return self.adaptation.apply(Conversation(turns, parsed.tools), remarks)


class _FirstEncoder(Encoder):
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", rules: ChatRules | None = None) -> None:
        super().__init__(tokenizer, rules)
        self.text.appends_eos = False  # An EOS that the tokenizer adds to a prompt stays there.

    @functools.cached_property
    def chat(self) -> ChatEncoder:
        return _FirstChats(self.text, self.rules)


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
