"""A resumed run follows the choices that it recorded, and not today's date, defaults or number of ranks."""

import datetime
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from zerotune import console, disk, ownership
from zerotune.checkpoint import folder, resume
from zerotune.checkpoint.examples import Examples
from zerotune.checkpoint.stored import STATE, Checkpoint
from zerotune.data.corpus import load_corpus
from zerotune.data.order import Keys
from zerotune.data.template_date import prints_date
from zerotune.data.tokenizer import load_tokenizer
from zerotune.model import adapters
from zerotune.options import Options, Settings, recorded_options
from zerotune.options.flags import split_words

_DATE_SEARCH_DAYS, _DATE_SEARCH_SECONDS = 366, 60


def _likely_dates(saved_at: float, metrics: list[dict[str, Any]]) -> Iterator[datetime.date]:
    """The days around a run's start in any time zone, and then ever earlier ones."""
    start = datetime.date.fromtimestamp(saved_at - sum(line.get("seconds", 0) for line in metrics))
    yield from (start + datetime.timedelta(days) for days in (0, -1, 1, -2, 2))
    deadline = time.monotonic() + _DATE_SEARCH_SECONDS
    for days in range(3, _DATE_SEARCH_DAYS):
        if time.monotonic() < deadline:
            yield start - datetime.timedelta(days)


def _search_for_date(options: Options, record: dict[str, Any], file: Path) -> datetime.date | None:
    """The first release did not record the date that its template printed. It is the one that gives the same data."""
    tokenizer = load_tokenizer(adapters.unfold(options))
    if not prints_date(tokenizer.chat_template):
        return None
    for date in _likely_dates(file.stat().st_mtime, folder.read_metrics(file.parent)):
        with tempfile.TemporaryDirectory() as cache, console.collecting_notices():
            corpus = load_corpus(options.model_copy(update={"chat_template_date": date}), tokenizer, cache=Path(cache))
            if resume.data_identity(corpus) == record["identity"][resume.TRAINING_DATA]:
                return date
            if not any(piece.counts.chat for piece in corpus.pool.pieces):
                return None
    console.notice("no date that was tried gives this run's data. If you know its first day, pass --chat_template_date")
    return None


def recorded_choices(settings: Settings, start: Checkpoint | None) -> dict[str, Any]:
    """The options that the user has left open and that the run being continued has already settled."""
    options, output = settings.options, settings.output
    is_finished = not (options.measuring or options.override_checkpoints) and disk.is_occupied(output / ownership.FINAL)
    if not (record := start.state() if start else folder.read_run(output) if is_finished else {}):
        return {}
    recorded = recorded_options(record)
    before = Options(
        **{name: recorded[name] for name in ("eval_split", "chat_template_date", "batch_size", "special_tokens")}
    )
    choices = {name: getattr(before, name) for name in ("eval_split", "chat_template_date") if not options.given(name)}
    if settings.deepspeed.batch_follows_ranks:
        choices["batch_size"] = before.batch_size
    if before.special_tokens != options.special_tokens == tuple(split_words("special_tokens", before.special_tokens)):
        console.notice(f"this run keeps the special tokens that it began with: {list(before.special_tokens)}")
        choices["special_tokens"] = before.special_tokens  # The first release took "<a>,<b>" for one token.
    if "chat_template_date" not in record["options"] and not options.chat_template_date:
        file = start.path / STATE if start else output / ownership.RUN
        choices["chat_template_date"] = _search_for_date(options.model_copy(update=choices), record, file)
    return choices


def pinned_eval_rows(options: Options, start: Checkpoint) -> Keys | None:
    """With one row more or less, --eval_fraction would draw other rows. Changed data keeps those that it had."""
    state, before = start.state(), Examples.read(start)
    same_split = all(
        getattr(options, name) == state["options"][name] for name in ("eval_fraction", "max_eval_examples")
    )
    if before is None or not same_split:
        return None
    if options.allow_changed_data and not before.is_pinned:
        with console.collecting_notices():
            corpus = load_corpus(options, load_tokenizer(adapters.unfold(options)))
        return before.held_out if resume.data_identity(corpus) != state["identity"][resume.TRAINING_DATA] else None
    return before.held_out if before.is_pinned else None
