"""A resumed run follows the choices that it recorded, and not today's date, defaults or number of ranks."""

import datetime
import json
import os
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from zerotune import console, disk, ownership
from zerotune.checkpoint import folder, identity
from zerotune.checkpoint.examples import ExampleList
from zerotune.checkpoint.results import MODEL_OPTIONS
from zerotune.checkpoint.stored import ADAPTER_CONFIG, DESCRIPTION, STATE, Checkpoint
from zerotune.data.chat.date import prints_date
from zerotune.data.corpus import load_corpus
from zerotune.data.order import Keys
from zerotune.data.tokenizer import load_tokenizer
from zerotune.formats import Json, Lineage
from zerotune.model.lora import stored_adapter
from zerotune.model.source.download import current_commit, is_hub_id
from zerotune.options.resolved import ModelSpec, revision_key
from zerotune.plan.job import Job
from zerotune.settings import Settings
from zerotune.settings.flags import split_words

_DATE_SEARCH_DAYS, _DATE_SEARCH_SECONDS = 366, 60


def _likely_dates(saved_at: float, metrics: list[Json]) -> Iterator[datetime.date]:
    """The days around a run's start in any time zone, and then ever earlier ones."""
    start = datetime.date.fromtimestamp(saved_at - sum(line.get("seconds", 0) for line in metrics))
    yield from (start + datetime.timedelta(days) for days in (0, -1, 1, -2, 2))
    deadline = time.monotonic() + _DATE_SEARCH_SECONDS
    for days in range(3, _DATE_SEARCH_DAYS):
        if time.monotonic() < deadline:
            yield start - datetime.timedelta(days)


def _search_for_date(settings: Settings, record: Lineage, file: Path) -> datetime.date | None:
    """The first release did not record the date that its template printed. It is the one that gives the same data."""
    tokenizer = load_tokenizer(stored_adapter.with_base_model(settings.model_spec))
    if not prints_date(tokenizer.chat_template):
        return None
    for date in _likely_dates(file.stat().st_mtime, folder.read_metrics(file.parent)):
        with tempfile.TemporaryDirectory() as cache, console.collecting_notices():
            corpus = load_corpus(settings.with_options(chat_template_date=date).data_spec, tokenizer, cache=Path(cache))
            if identity.data_identity(corpus) == record["identity"][identity.TRAINING_DATA]:
                return date
            if not corpus.has_chats:
                return None
    console.notice("no date that was tried gives this run's data. If you know its first day, pass --chat_template_date")
    return None


def _record(settings: Settings, start: Checkpoint | None) -> Lineage | None:
    """What the run that is being continued has recorded. A finished one may have no checkpoint left."""
    if start:
        return start.state()
    starts_anew = settings.benchmarking.is_on or settings.saving.override_checkpoints
    is_finished = not starts_anew and disk.is_occupied(settings.output / ownership.FINAL)
    return folder.read_run(settings.output) if is_finished else None


def _named_repositories(settings: Settings) -> Iterator[tuple[str, str | None]]:
    """The name and revision of each model, adapter and tokenizer that the options take from the hub."""
    for option in MODEL_OPTIONS:
        name = settings.values[option]
        revision = settings.model.model_revision if option == "model_name" else None
        if not isinstance(name, str) or (option == "chat_template" and name.lower() == "chatml"):
            continue
        if os.path.isdir(name) and option != "load_lora_from" and stored_adapter.is_adapter(Path(name)):
            config = stored_adapter.read_config(ModelSpec(name, stored_lora=name))
            name, revision = config.base_model_name_or_path or "", config.revision
        if is_hub_id(name):
            yield name, revision


def hub_commits(settings: Settings, start: Checkpoint | None) -> dict[str, str]:
    """The commit to read of each repository. A run keeps those that it began with, wherever a branch has moved."""
    commits = dict(recorded.get("commits", {})) if (recorded := _record(settings, start)) else {}
    for name, revision in _named_repositories(settings):
        key = revision_key(name, revision)
        if key not in commits and (commit := current_commit(name, revision)):
            commits[key] = commit
    return commits


def recorded_choices(settings: Settings, start: Checkpoint | None) -> dict[str, object]:
    """The options that the user has left open and that the run being continued has already settled."""
    output, given = settings.output, settings.given
    if not (record := _record(settings, start)):
        return {}
    before = Settings.recorded(record["options"])
    choices = {
        name: before.values[name] for name in ("eval_split", "chat_template_date", "model_version") if name not in given
    }
    if not given & {"data_version", "chat_sequences"}:
        choices["chat_sequences"] = before.data.chat_sequences
    if (
        "data_version" not in given
        and (choices.get("chat_sequences") or settings.data.chat_sequences) == before.data.chat_sequences
    ):
        choices["data_version"] = before.data.data_version
    if settings.deepspeed.batch_follows_ranks:
        choices["batch_size"] = before.general.batch_size
    if settings.recipe.batch_follows_ranks and (size := before.general.batch_size) != settings.general.batch_size:
        console.notice(
            f"this run keeps its batch size of {size}, where a new one would have {settings.general.batch_size}"
        )
        choices["batch_size"] = size
    tokens = before.model.special_tokens  # The first release took "<a>,<b>" for one token.
    if tokens != settings.model.special_tokens == tuple(split_words("special_tokens", tokens)):
        console.notice(f"this run keeps the special tokens that it began with: {list(tokens)}")
        choices["special_tokens"] = tokens
    if "chat_template_date" not in record["options"] and not settings.data.chat_template_date:
        file = start.path / STATE if start else output / ownership.RUN
        choices["chat_template_date"] = _search_for_date(settings.with_options(**choices), record, file)
    return choices


def with_recorded_setup(job: Job, start: Checkpoint) -> Job:
    """The job with the checkpoint's kernels, its vocabulary, and the trainable embedding rows that its adapter has."""
    spec = replace(job.setup.spec, vocabulary=max(job.setup.spec.vocabulary, start.vocabulary_size()))
    job = replace(job, setup=replace(job.setup, spec=spec, recorded_kernels=start.state().get("kernel_choices", {})))
    if not start.holds_adapter:
        return job
    config = json.loads((start.path / DESCRIPTION / ADAPTER_CONFIG).read_bytes())
    rows = tuple(sorted(stored_adapter.trained_rows(config.get("trainable_token_indices"))))
    return replace(job, setup=replace(job.setup, spec=replace(job.setup.spec, recorded_rows=rows)))


def pinned_eval_rows(settings: Settings, start: Checkpoint) -> Keys | None:
    """The digests of the eval examples to keep after the data has changed, when --eval_fraction would draw others."""
    state, before = start.state(), ExampleList.read(start)
    sizes = ("eval_fraction", "eval_rows", "max_eval_examples")
    same_split = all(settings.values[name] == state["options"].get(name) for name in sizes)
    if before is None or not same_split:
        return None
    if settings.saving.allow_changed_data and not before.is_pinned:
        with console.collecting_notices():
            corpus = load_corpus(
                settings.data_spec, load_tokenizer(stored_adapter.with_base_model(settings.model_spec))
            )
        return before.held_out if identity.data_identity(corpus) != state["identity"][identity.TRAINING_DATA] else None
    return before.held_out if before.is_pinned else None
