"""Read only the prompts of a file, which may or may not have answers too."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from zerotune.preprocess import completion, rated
from zerotune.preprocess.detect import Converter, UnclearColumns, detect, listed, tidy
from zerotune.preprocess.fields import TEMPLATE_KWARGS, BadRow, Row
from zerotune.preprocess.shapes import Content, ParsedRow, as_turns, parse_row

_BLANKS = ("output", "solution", "completion")
_WITHOUT_ONE_PROMPT = ("text", "tokenized", "tokenized_pairs", "rated_list", "ranked_list")
"""With a column of answers added, a file of these formats may still give a prompt."""
_BESIDE_A_PROMPT = ("system", "system_prompt", "tools", TEMPLATE_KWARGS)
_OF_ANSWERS = (*_BLANKS, *completion.ANSWER, "answers", "label", "kto_tag")


@dataclass(frozen=True)
class PromptConverter:
    """A format, applied to rows that are given a blank answer."""

    converter: Converter
    blank: Row

    def __call__(self, row: Row) -> Row | None:
        """The row in one of the standard shapes."""
        converted = self.converter(row | self.blank)
        return next(iter(converted), None) if isinstance(converted, list) else converted


def for_samples(columns: Sequence[str], renames: Mapping[str, str]) -> PromptConverter | None:
    """The file's own format if it has one, or else the format that it would have with a column of answers."""
    renames = {ours: theirs for ours, theirs in renames.items() if tidy(theirs) in map(tidy, columns)}
    # A prompt's rating or reference answer is for a scorer, and says nothing of the format.
    renames = dict.fromkeys(("rating", *rated.RATING), "") | renames
    for blank in ({}, *({name: ""} for name in _BLANKS)):
        try:
            converter = detect([*columns, *blank], renames)
        except UnclearColumns:
            continue
        if converter.format.name not in _WITHOUT_ONE_PROMPT:
            return PromptConverter(converter, blank)
    return None


def for_training(columns: Sequence[str], renames: Mapping[str, str]) -> PromptConverter:
    """A column named `prompt` is the prompt, whatever else there is. Answers are only for the reward functions."""
    hidden = {ours for ours, theirs in renames.items() if not theirs}
    read = [name for name in columns if tidy(name) not in (*_OF_ANSWERS, *hidden)]
    if (prompt := tidy(renames.get("prompt", "prompt"))) in map(tidy, read):
        wanted = (prompt, *_BESIDE_A_PROMPT, *(tidy(renames.get(name, "")) for name in _BESIDE_A_PROMPT))
        read = [name for name in read if tidy(name) in wanted]
    renames = {ours: theirs for ours, theirs in renames.items() if ours not in _OF_ANSWERS}
    converter = for_samples(read, renames)
    if converter is None:
        raise UnclearColumns(
            f"it is not clear which of the columns {listed(columns)} is the prompt. "
            "Name it with --columns prompt=COLUMN"
        )
    return converter


def prompt_of(parsed: ParsedRow) -> Content:
    """The row's prompt. That of a whole conversation is everything before its last answer."""
    if parsed.prompt:
        return parsed.prompt
    turns = list(as_turns(parsed.answers[0], "assistant")) if isinstance(parsed.prompt, list) else []
    while turns and turns[-1]["role"] == "assistant":
        turns.pop()
    if not turns:
        raise BadRow("field 'prompt' is empty")
    return turns


def parse_prompt(convert: Callable[[Row], object], row: Row, renames: Mapping[str, str], chat: bool) -> list[ParsedRow]:
    """The row's prompt, if it has one. Keys that a user's preprocessor returns beside it become columns."""
    if (converted := convert(row)) is None:
        return []
    columns = row | {ours: row[theirs] for ours, theirs in renames.items() if theirs in row}
    if not isinstance(convert, PromptConverter) and isinstance(converted, dict):
        columns |= converted
        key = "prompt" if "prompt" in converted else "messages"
        converted = {name: converted[name] for name in (key, "tools", TEMPLATE_KWARGS) if name in converted}
        converted |= {"completion": ""} if key == "prompt" else {}
    parsed = parse_row(converted, chat=False)
    prompt, written = prompt_of(parsed), columns.pop("prompt", None)
    as_written = written if isinstance(written, list if isinstance(prompt, list) else str) else prompt
    if chat:
        prompt = as_turns(prompt, "user")
        as_written = prompt[-1]["content"] if isinstance(as_written, str) else as_written  # It has no Alpaca headings.
    record = {"as_written": as_written, "prompt": prompt, "tools": parsed.tools, "columns": columns}
    encoded = json.dumps(record, default=str).encode()
    return [ParsedRow("single", prompt, [], parsed.tools, template_kwargs=parsed.template_kwargs, record=encoded)]
