"""Prompts to generate answers for, from any data file, in the form that training gives its own."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from zerotune import console
from zerotune.data import prompt_rows
from zerotune.data.corpus import Corpus
from zerotune.data.fit import truncated_on_the_left
from zerotune.data.images.attach import with_images
from zerotune.data.images.record import ImageSpan
from zerotune.data.read.sources import DataSource, open_source
from zerotune.data.rows import RowRules, Rows, place
from zerotune.errors import UserError
from zerotune.preprocess import FORMATS, alpaca
from zerotune.preprocess.fields import BadRow, Dropped, Row, StrayImage
from zerotune.preprocess.images import IMAGE_MARK
from zerotune.preprocess.shapes import Content, ParsedRow, as_turns, parse_row

_WITH_HEADINGS = {name for name, format in FORMATS.items() if format.has_headings}


class SamplePrompt(NamedTuple):
    """A prompt to generate an answer for, as text to show and as tokens."""

    shown: str
    ids: list[int]
    row: ParsedRow
    """The row with its prompt in the training data's form, for a reward model that has another tokenizer."""
    columns: Row
    """The row as the file has it, for a scorer."""
    images: tuple[ImageSpan, ...] = ()


def _converter(rows: Rows) -> tuple[Callable[[Row], object], str]:
    """The function that converts the file's rows, and the name of its format."""
    if rows.rules.plugin:
        return rows.converter(), ""
    columns = rows.counts.columns
    found = prompt_rows.for_samples(columns, rows.rules.columns)
    if not found:
        raise UserError(
            f"--sample_prompts: {rows.part.name} has the columns {', '.join(columns)}. Name one of them 'prompt'."
        )
    return found, found.converter.format.name


def _in_training_form(prompt: Content, file_format: str, corpus: Corpus) -> Content:
    trained = corpus.pool.parts[0].counts
    if trained.chat:
        return as_turns(prompt, "user")
    has_headings = file_format in _WITH_HEADINGS or str(prompt).startswith("### Instruction:")
    if trained.format in _WITH_HEADINGS and isinstance(prompt, str) and not has_headings:
        row: Row = {"instruction": str(prompt)}
        return alpaca.prompt(row)
    return prompt


def _shown(prompt: Content) -> str:
    turns = as_turns(prompt, "user")
    if len(turns) == 1:
        return str(turns[0]["content"])
    return "\n\n".join(f"{turn['role']}: {turn['content']}" for turn in turns)


def _whole_prompts(rows: Rows, corpus: Corpus) -> Iterator[SamplePrompt]:
    """The prompts of one file or split, before they are truncated."""
    convert, file_format = _converter(rows)
    overlooked = rows.overlooked(convert)
    encoder = corpus.pipeline.encoder
    for index, (line, row) in enumerate(rows.records):
        try:
            if isinstance(row, BadRow):
                raise row
            converted = convert(row)
            if converted is None:
                continue
            parsed = with_images(parse_row(converted, chat="no strings"), converted, row)
            if overlooked:
                overlooked.check_media(row, parsed)
            prompt = prompt_rows.prompt_of(parsed)
            parsed = parsed._replace(prompt=_in_training_form(prompt, file_format, corpus))
            encoder.check_placeholders(parsed._replace(answers=[]))
            ids = encoder.prompt_ids(parsed)
        except Dropped:
            continue
        except BadRow as error:
            if isinstance(error, StrayImage):
                error = rows.explained(error)
            raise UserError(f"--sample_prompts: {rows.part.name}, {place(index, line)}: {error}.") from None
        yield SamplePrompt(IMAGE_MARK.sub("", _shown(prompt)), ids, parsed, row, encoder.prompt_images(parsed, ids))


def load_prompts(location: str, corpus: Corpus) -> list[SamplePrompt]:
    """The prompts of a data source. Where the objective has control tokens, each ends with the desirable one."""
    source = DataSource.parse(location)
    encoder = corpus.pipeline.encoder
    options = corpus.spec.options
    # The run's preprocessor was chosen for the training data, and this file may have other columns.
    rules = RowRules.of(options.model_copy(update={"preprocessor": "auto", "skip_bad_rows": False}), source)
    rules = replace(rules, images=corpus.pipeline.image_rules(source))
    control = encoder.tokenizer.convert_tokens_to_ids(list(corpus.spec.needs.control_tokens[:1]))
    limit = options.max_prompt_length or corpus.pipeline.tokenization.limits.max_length - 1
    parts, _ = open_source(source, "test", held_out=True)

    prompts = []
    truncated = 0
    for part in parts:
        for prompt in _whole_prompts(Rows(part, rules, source.limit), corpus):
            if len(prompt.ids) > limit and prompt.images:
                raise UserError(
                    f"--sample_prompts: a prompt with an image has {len(prompt.ids):,} tokens, over the limit of "
                    f"{limit:,}, and an image is never truncated. Shorten it, or lower --max_pixels."
                )
            if len(prompt.ids) > limit:
                truncated += 1
            ids = truncated_on_the_left(prompt.ids, limit, encoder.text.bos) + control
            prompts.append(prompt._replace(ids=ids))
    if truncated:
        console.notice(f"{truncated} sample prompts are truncated on the left to {limit} tokens")
    return prompts[: source.limit]
