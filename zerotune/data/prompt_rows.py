"""Read only the prompts of a file, which may or may not have answers too."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from zerotune.data.images.attach import attached_among, without_pixels
from zerotune.preprocess import completion, rated
from zerotune.preprocess.detect import Converter, UnclearColumns, detect, listed, tidy
from zerotune.preprocess.fields import TEMPLATE_KWARGS, BadRow, Row
from zerotune.preprocess.images import IMAGE_MARK, with_image_parts
from zerotune.preprocess.shapes import AsChat, Content, ParsedRow, as_turns, becomes_chat, parse_row
from zerotune.toolbox import Toolbox

NO_PROMPT = {"role": "user", "content": ""}
_BLANKS = ("output", "solution", "completion")
_WITHOUT_ONE_PROMPT = ("text", "classification", "tokenized", "tokenized_pairs", "rated_list", "ranked_list")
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
        if isinstance(converted, list):
            return next(iter(converted), None)
        return converted


def for_samples(columns: Sequence[str], renames: Mapping[str, str]) -> PromptConverter | None:
    """The file's own format if it has one, or else the format that it would have with a column of answers."""
    renames = {ours: theirs for ours, theirs in renames.items() if tidy(theirs) in map(tidy, columns)}
    # A prompt's rating or reference answer is for a scorer, and says nothing of the format.
    renames = dict.fromkeys(("rating", *rated.RATING), "") | renames
    blanks: list[Row] = [{name: ""} for name in _BLANKS]
    for blank in ({}, *blanks):
        try:
            converter = detect([*columns, *blank], renames)
        except UnclearColumns:
            continue
        if converter.format.name not in _WITHOUT_ONE_PROMPT:
            return PromptConverter(converter, blank)
    return None


def _without_a_prompt(row: Row) -> Row:
    """As in TRL, an environment's `reset` then writes the user's whole message."""
    return {"prompt": [dict(NO_PROMPT)]}


def for_training(
    columns: Sequence[str], renames: Mapping[str, str], has_environment: bool = False
) -> Callable[[Row], Row | None]:
    """A column named `prompt` is the prompt, whatever else there is. Answers are only for the reward functions."""
    hidden = {ours for ours, theirs in renames.items() if not theirs}
    readable = [name for name in columns if tidy(name) not in (*_OF_ANSWERS, *hidden)]
    prompt_column = tidy(renames.get("prompt", "prompt"))
    if prompt_column in map(tidy, readable):
        wanted = {prompt_column, *_BESIDE_A_PROMPT}
        for name in _BESIDE_A_PROMPT:
            wanted.add(tidy(renames.get(name, "")))
        readable = [name for name in readable if tidy(name) in wanted]
    elif has_environment and not renames and "messages" not in map(tidy, readable):
        return _without_a_prompt  # The environment may show a column such as `question` itself, or hide it.
    renames = {ours: theirs for ours, theirs in renames.items() if ours not in _OF_ANSWERS}
    converter = for_samples(readable, renames)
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
    turns = []
    if isinstance(parsed.prompt, list):
        turns = list(as_turns(parsed.answers[0], "assistant"))
    while turns and turns[-1]["role"] == "assistant":
        turns.pop()
    if not turns:
        raise BadRow("field 'prompt' is empty")
    return turns


def with_renames(row: Row, renames: Mapping[str, str]) -> Row:
    """A copy of the row in which each renamed column is also under its new name."""
    return row | {ours: row[theirs] for ours, theirs in renames.items() if theirs in row}


def _prompt_fields(converted: Row) -> Row:
    """Only what makes the prompt, out of all that a user's preprocessor has returned."""
    key = "prompt" if "prompt" in converted else "messages"
    fields = {name: converted[name] for name in (key, "tools", TEMPLATE_KWARGS) if name in converted}
    if key == "prompt":
        fields["completion"] = ""  # No standard shape has a prompt without an answer.
    return fields


def _offered_tools(toolbox: Toolbox, columns: Row) -> list[Row]:
    try:
        return toolbox.schemas(toolbox.environment_of(columns))
    except KeyError as error:
        raise BadRow(error.args[0]) from None


def parse_prompt(
    convert: Callable[[Row], object],
    row: Row,
    renames: Mapping[str, str],
    chat: AsChat,
    system: str | None,
    toolbox: Toolbox | None = None,
) -> list[ParsedRow]:
    """The row's prompt, if it has one. Keys that a user's preprocessor returns beside it become columns."""
    converted = convert(row)
    if converted is None:
        return []
    attached = attached_among(converted, row)
    columns = with_renames(row, renames)
    if not isinstance(convert, PromptConverter) and isinstance(converted, dict):
        columns |= converted
        converted = _prompt_fields(converted)
    parsed = parse_row(converted, chat="no strings")
    prompt_type = list if isinstance(parsed.prompt, list) else str
    if attached is not None:
        parsed = attached.placed(parsed)
    prompt = prompt_of(parsed)

    # The record also keeps the row's own prompt, unless the format has turned text into turns or the reverse.
    as_written = columns.pop("prompt", None)
    if not isinstance(as_written, prompt_type):
        as_written = prompt
    if attached is not None:
        columns = without_pixels(columns | attached.written)
        if prompt_type is str and isinstance(prompt, list):
            as_written = IMAGE_MARK.sub("", prompt[-1]["content"])
    if becomes_chat(prompt, chat):
        prompt = as_turns(prompt, "user")
        if isinstance(as_written, str):
            as_written = prompt[-1]["content"]  # It has no Alpaca headings.
    if system is not None:  # The rewards see the conversation that --system_prompt makes.
        as_written = as_turns(prompt, "user")
        if system and as_written[0]["role"] != "system":
            as_written = [{"role": "system", "content": system}, *as_written]
    served = prompt if system is None else as_written
    if parsed.images and isinstance(as_written, list):
        as_written = with_image_parts(as_turns(served, "user"), parsed.images)
    record: Row = {"as_written": as_written, "prompt": served, "tools": parsed.tools, "columns": columns}
    if toolbox:
        # The model is offered only the tools that can be run. Later turns are rendered with the row's variables.
        record["tools"] = _offered_tools(toolbox, columns)
        record[TEMPLATE_KWARGS] = parsed.template_kwargs
    encoded = json.dumps(record, default=str).encode()
    only_prompt = ParsedRow("single", prompt, [], record["tools"], template_kwargs=parsed.template_kwargs)
    return [only_prompt._replace(record=encoded, images=parsed.images)]
