"""Prompts to generate answers for, from any data file, in the form that training gives its own."""

from typing import Any, NamedTuple

from zerotune import console
from zerotune.data.corpus import Corpus
from zerotune.data.rows import RowRules, Rows, place
from zerotune.data.sources import Source, open_source
from zerotune.data.tokenizer import CONTROL_TOKENS
from zerotune.errors import UserError
from zerotune.options import Options
from zerotune.preprocess import alpaca
from zerotune.preprocess.detect import UnclearColumns, detect, tidy
from zerotune.preprocess.fields import BadRow, Row
from zerotune.preprocess.shapes import Sample, as_turns, to_sample

_ANSWERS = ("output", "solution", "completion")


class Question(NamedTuple):
    shown: str
    ids: list[int]
    sample: Sample
    """With the prompt as the ids have it, for a model with another tokenizer to read."""


def _converter(rows: Rows) -> tuple[Any, str]:
    """The file's own format if it has one, else the format that it would have with a column of answers."""
    columns, renames = rows.counts.columns, rows.rules.columns
    if rows.rules.plugin:
        return rows.converter(), ""
    renames = {ours: theirs for ours, theirs in renames.items() if tidy(theirs) in map(tidy, columns)}
    for blank in ({}, *({name: ""} for name in _ANSWERS)):
        try:
            reading = detect([*columns, *blank], renames)
        except UnclearColumns:
            continue
        if reading.format.name != "text":
            return (lambda row, reading=reading, blank=blank: reading(row | blank)), reading.format.name
    raise UserError(
        f"--sample_prompts: {rows.part.name} has the columns {', '.join(columns)}. Name one of them 'prompt'."
    )


def _question_of(sample: Sample) -> Any:
    if sample.prompt:
        return sample.prompt
    turns = list(sample.answers[0]) if isinstance(sample.prompt, list) else []
    while turns and turns[-1]["role"] == "assistant":
        turns.pop()
    if not turns:
        raise BadRow("field 'prompt' is empty")
    return turns


def _in_training_form(prompt: Any, own_format: str, corpus: Corpus) -> Any:
    trained = corpus.pool.pieces[0].counts
    if trained.chat:
        return as_turns(prompt, "user")
    laid_out = any(name in own_format for name in ("alpaca", "magicoder")) or str(prompt).startswith("### Instruction:")
    if any(name in trained.format for name in ("alpaca", "magicoder")) and isinstance(prompt, str) and not laid_out:
        row: Row = {"instruction": str(prompt)}
        return alpaca.prompt(row)
    return prompt


def _shown(prompt: Any) -> str:
    turns = as_turns(prompt, "user")
    if len(turns) == 1:
        return str(turns[0]["content"])
    return "\n\n".join(f"{turn['role']}: {turn['content']}" for turn in turns)


def load_prompts(options: Options, corpus: Corpus) -> list[Question]:
    source, encoder = Source.parse(str(options.sample_prompts)), corpus.pool.encoder
    rules = RowRules.of(options.model_copy(update={"preprocessor": "auto", "skip_bad_rows": False}), source)
    control = [encoder.tokenizer.convert_tokens_to_ids(CONTROL_TOKENS[True])] if corpus.objective == "csft" else []
    limit = options.max_prompt_length or options.max_length - 1
    questions, cut = [], 0
    for part in open_source(source, "test", held_out=True)[0]:
        rows = Rows(part, rules, source.limit)
        convert, format = _converter(rows)
        for index, (line, row) in enumerate(rows.records):
            try:
                if isinstance(row, BadRow):
                    raise row
                sample = to_sample(convert(row), chat=False)
                asked = _question_of(sample)
                sample = sample._replace(prompt=_in_training_form(asked, format, corpus))
                ids = encoder.prompt_ids(sample)
            except BadRow as error:
                raise UserError(f"--sample_prompts: {part.name}, {place(index, line)}: {error}.") from None
            cut += len(ids) > limit
            questions.append(Question(_shown(asked), ids[-limit:] + control, sample))
    if cut:
        console.notice(f"{cut} sample prompts are cut on the left to {limit} tokens")
    return questions[: source.limit]
