"""Prompts to generate answers for, from any data file, in the form that training gives its own."""

from collections.abc import Callable
from typing import NamedTuple

from zerotune import console
from zerotune.data import prompt_rows
from zerotune.data.corpus import Corpus
from zerotune.data.fit import truncated_on_the_left
from zerotune.data.read.sources import DataSource, open_source
from zerotune.data.rows import RowRules, Rows, place
from zerotune.errors import UserError
from zerotune.preprocess import FORMATS, alpaca
from zerotune.preprocess.fields import BadRow, Dropped, Row
from zerotune.preprocess.shapes import Content, ParsedRow, as_turns, parse_row

_WITH_HEADINGS = {name for name in FORMATS if "alpaca" in name or "magicoder" in name}
"""The formats that put "### Instruction:" in front of a prompt."""


class SamplePrompt(NamedTuple):
    """A prompt to generate an answer for, as text to show and as tokens."""

    shown: str
    ids: list[int]
    row: ParsedRow
    """The row with its prompt in the training data's form, for a reward model that has another tokenizer."""
    columns: Row
    """The row as the file has it, for a scorer."""


def _converter(rows: Rows) -> tuple[Callable[[Row], object], str]:
    """The function that converts the file's rows, and the name of its format."""
    if rows.rules.plugin:
        return rows.converter(), ""
    columns = rows.counts.columns
    if not (found := prompt_rows.for_samples(columns, rows.rules.columns)):
        raise UserError(
            f"--sample_prompts: {rows.part.name} has the columns {', '.join(columns)}. Name one of them 'prompt'."
        )
    return found, found.converter.format.name


def _in_training_form(prompt: Content, own_format: str, corpus: Corpus) -> Content:
    trained = corpus.pool.parts[0].counts
    if trained.chat:
        return as_turns(prompt, "user")
    laid_out = own_format in _WITH_HEADINGS or str(prompt).startswith("### Instruction:")
    if trained.format in _WITH_HEADINGS and isinstance(prompt, str) and not laid_out:
        row: Row = {"instruction": str(prompt)}
        return alpaca.prompt(row)
    return prompt


def _shown(prompt: Content) -> str:
    turns = as_turns(prompt, "user")
    if len(turns) == 1:
        return str(turns[0]["content"])
    return "\n\n".join(f"{turn['role']}: {turn['content']}" for turn in turns)


def load_prompts(location: str, corpus: Corpus) -> list[SamplePrompt]:
    """The prompts of a data source. Where the objective has control tokens, each ends with the desirable one."""
    source, encoder, options = DataSource.parse(location), corpus.pipeline.encoder, corpus.spec.options
    rules = RowRules.of(options.model_copy(update={"preprocessor": "auto", "skip_bad_rows": False}), source)
    control = encoder.tokenizer.convert_tokens_to_ids(list(corpus.spec.needs.control_tokens[:1]))
    limit = options.max_prompt_length or options.max_length - 1
    prompts, truncated = [], 0
    for part in open_source(source, "test", held_out=True)[0]:
        rows = Rows(part, rules, source.limit)
        convert, format = _converter(rows)
        for index, (line, row) in enumerate(rows.records):
            try:
                if isinstance(row, BadRow):
                    raise row
                if (converted := convert(row)) is None:
                    continue
                parsed = parse_row(converted, chat=False)
                asked = prompt_rows.prompt_of(parsed)
                parsed = parsed._replace(prompt=_in_training_form(asked, format, corpus))
                ids = encoder.prompt_ids(parsed)
            except Dropped:
                continue
            except BadRow as error:
                raise UserError(f"--sample_prompts: {part.name}, {place(index, line)}: {error}.") from None
            truncated += len(ids) > limit
            prompts.append(
                SamplePrompt(_shown(asked), truncated_on_the_left(ids, limit, encoder.text.bos) + control, parsed, row)
            )
    if truncated:
        console.notice(f"{truncated} sample prompts are truncated on the left to {limit} tokens")
    return prompts[: source.limit]
