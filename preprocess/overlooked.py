"""Columns that a row's format does not read, although training without them would learn the wrong text."""

import re
import shlex
from collections.abc import Callable, Sequence
from typing import NamedTuple

from . import completion, pairs, rated
from .detect import Converter, tidy
from .fields import BadRow, Row, StrayImage, is_blank
from .media import PLACEHOLDER, check_text, is_media, refusal
from .shapes import ParsedRow, as_turns, label_or_none


class _Risk(NamedTuple):
    names: str
    """A regular expression for the columns' `tidy` names."""
    applies: Callable[[object, ParsedRow], bool]
    """Given the column's value, which is not blank, and what the format has made of the row."""
    problem: str
    way_to_use: str


def _is_lone_answer(parsed: ParsedRow) -> bool:
    return parsed.kind == "single" and parsed.prompt is not None and parsed.rating is None


def _is_lost_answer(value: object, parsed: ParsedRow) -> bool:
    answer = parsed.answers[0]
    if isinstance(answer, list):
        # A conversation that ends with the user's turn has its reply in the other column.
        return bool(answer) and answer[-1]["role"] == "user"
    is_text_document = parsed.prompt is None and isinstance(answer, str)
    return is_text_document and str(value).strip() not in answer


def _is_lost_context(value: object, parsed: ParsedRow) -> bool:
    """A whole conversation or document may repeat its context in another column."""
    if not parsed.prompt:
        return False
    is_in_prompt = isinstance(value, str) and value.strip() in str(parsed.prompt)
    return not is_in_prompt


def _are_lost_choices(value: object, parsed: ParsedRow) -> bool:
    """The answer is only a letter or an index."""
    if not _is_lone_answer(parsed):
        return False
    turns = as_turns(parsed.answers[0], "assistant")
    if not turns:
        return False
    answer = turns[-1]["content"]
    is_one_character = bool(re.fullmatch(r"\W*\w\W*", answer))
    are_in_prompt = isinstance(value, list) and all(str(choice) in str(parsed.prompt) for choice in value)
    return is_one_character and not are_in_prompt


_RISKS = (
    _Risk(
        "|".join(("rejected", *pairs.MORE_SIDES["rejected"])),
        lambda value, parsed: _is_lone_answer(parsed),
        "holds a rejected answer, so the row is meant as a pair",
        "Name both sides with --columns chosen=YOUR_COLUMN rejected={column}",
    ),
    _Risk(
        "label|kto_tag|thumbs(_up)?|feedback|vote|"
        "(is_)?(chosen|correct|good|accepted|approved|liked|passed|resolved|success)",
        lambda value, parsed: _is_lone_answer(parsed) and label_or_none(value) is False,
        "marks this answer as a bad one",
        "Use it with --columns label={column}",
    ),
    _Risk(
        "|".join(("rating", *rated.RATING)),
        lambda value, parsed: _is_lone_answer(parsed),
        "rates this answer, but the first rows have no such column",
        "Give every row a rating",
    ),
    _Risk(
        "stars?|grade|rank",
        lambda value, parsed: _is_lone_answer(parsed) and bool(re.fullmatch(r"-?[\d.]+", str(value))),
        "may rate this answer, and bad ones would be learned too",
        "If a higher number is better, use it with --columns rating={column}",
    ),
    _Risk(
        "prompt_len(gth)?",
        lambda value, parsed: parsed.is_tokenized and parsed.is_document,
        "marks a prompt, which would be learned too",
        "Add `labels` with -100 for the prompt",
    ),
    _Risk(
        "choices|options",
        _are_lost_choices,
        "holds the choices that the answer refers to, and it would be learned without them",
        "Put them into the prompt with --preprocessor FILE.py:FUNCTION",
    ),
    _Risk(
        "((chat|conversation)_)?history|system(_prompt)?|tools",
        lambda value, parsed: isinstance(parsed.prompt, str) and _is_lost_context(value, parsed),
        "belongs to the prompt, and the answer would be learned without it",
        "Choose a format that reads it with --preprocessor",
    ),
    _Risk(
        "|".join(("completion", *completion.ANSWER)),
        _is_lost_answer,
        "holds an answer that would not be learned",
        "Name the question's column with --columns prompt=YOUR_COLUMN",
    ),
    _Risk(
        "objects",
        lambda value, parsed: bool(re.search("<bbox>|<ref-object>", str([parsed.prompt, parsed.answers]))),
        "holds what <bbox> and <ref-object> stand for, and the tags themselves would be learned",
        "Write the boxes in your model's own format with --preprocessor FILE.py:FUNCTION",
    ),
    _Risk(
        "role|replies",
        lambda value, parsed: parsed.is_document,
        "shows that the text is one message of a conversation, and each would be learned alone",
        "Join them into a `messages` list for each conversation",
    ),
)
LABEL_OF_A_TEXT = _Risk(
    r"(\w+_)?(labels?|class(es)?|sentiment|intent|polarity|emotion|category|target)(_(text|name|id|index))?|"
    r"(is_)?(spam|toxic)|stars?|y|summary|highlights|translation",
    lambda value, parsed: parsed.is_document,
    "holds what the model should predict for the text, but only the text itself would be learned",
    "To learn it as the answer, pass --columns prompt=TEXT_COLUMN completion={column}",
)


def _refusal(risk: _Risk, column: str) -> BadRow:
    error = BadRow(f"the column '{column}' {risk.problem}")
    quoted = shlex.quote(tidy(column))
    error.advice = f"{risk.way_to_use.format(column=quoted)}, or ignore it with --columns {quoted}="
    return error


def _media_refusal(column: str, value: object, field: str | None) -> BadRow:
    """`field` is what the format reads the column as."""
    error = refusal(f"the column '{column}'", column, value)
    quoted = shlex.quote(tidy(column))
    error.advice = f"Remove the rows that need it. If no answer depends on it, ignore it with --columns {quoted}="
    if field:
        error.advice = f"Remove the rows that need it. If it is meant as text, say so with --columns {field}={quoted}"
    if isinstance(error, StrayImage):
        error.column = tidy(column)
    return error


class Overlooked:
    """Checks the rows of one file."""

    def __init__(self, converter: Converter, is_detected: bool, first_rows: Sequence[Row]) -> None:
        """A user who has named the format has settled which columns count, so then only media are refused."""
        self.converter = converter
        self.settled = {*converter.fields, *converter.hidden}
        self.risks = [*_RISKS, LABEL_OF_A_TEXT] if is_detected else []
        self.first_rows = first_rows
        # What is known of a column is remembered, so that later rows skip the regular expressions.
        self.harmless: set[str] = set()
        self.first_values: Row = {}
        self.holds_media: dict[str, bool] = {}

    def _of_column(self, column: str, error: BadRow) -> BadRow:
        """Skipping the rows is no way out if all of them have the column."""
        error.may_skip = any(is_blank(row.get(column)) for row in self.first_rows)
        return error

    def _is_constant_metadata(self, column: str, value: object) -> bool:
        """A category that all rows have in common says where a corpus is from, and is nothing to predict."""
        return tidy(column) == "category" and value == self.first_values.setdefault(column, value)

    def _has_media(self, column: str, value: object) -> bool:
        """Most of a column's first values decide, because a web page's address may happen to end in .jpg too."""
        if self.holds_media.get(column) is False or is_blank(value):
            return False
        is_read = tidy(column) in self.converter.fields
        if is_read and not isinstance(value, str):  # The format checks nested values.
            return False
        if column not in self.holds_media:
            values = [row[column] for row in self.first_rows if not is_blank(row.get(column))] or [value]
            media = sum(is_media(tidy(column), value, is_read) for value in values)
            self.holds_media[column] = 2 * media > len(values)
        return self.holds_media[column]

    def check_media(self, row: Row, parsed: ParsedRow) -> None:
        """Raise `BadRow` if the row comes with an image, a video or audio that the model would not be given."""
        if isinstance(parsed.prompt, str):
            check_text(parsed.prompt, "the prompt")
        for column, value in row.items():
            if not self._has_media(column, value):
                continue
            if tidy(column) not in self.converter.hidden:
                raise self._of_column(column, _media_refusal(column, value, self.converter.fields.get(tidy(column))))
            placeholder = PLACEHOLDER.search(str([parsed.prompt, parsed.answers]))
            if placeholder:
                error = BadRow(
                    f"the row refers to its '{column}' with {placeholder.group()}, so its answer would teach the model "
                    "to make things up"
                )
                error.advice = "Remove such rows"
                raise error

    def check(self, row: Row, parsed: ParsedRow) -> None:
        """Raise `BadRow` if one of the row's unused columns matters."""
        self.check_media(row, parsed)
        for column in sorted(row.keys() - self.harmless):
            name = tidy(column)
            risks = [risk for risk in self.risks if re.fullmatch(risk.names, name)]
            if not risks or name in self.settled:
                self.harmless.add(column)
                continue
            if self._is_constant_metadata(column, row[column]):
                continue
            for risk in risks:
                if not is_blank(row[column]) and risk.applies(row[column], parsed):
                    error = _refusal(risk, column)
                    raise self._of_column(column, error) if risk is LABEL_OF_A_TEXT else error
