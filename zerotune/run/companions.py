"""The other models of a run, which score the data once and are freed: the reference, and PPO's reward model."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from zerotune.data.corpus import load_corpus
from zerotune.data.example import Example
from zerotune.data.tokenizer import load_tokenizer
from zerotune.engine.build import Blueprint
from zerotune.errors import UserError
from zerotune.model import adapters
from zerotune.model.load import check_positions, load_config, positions
from zerotune.model.shape import Shape
from zerotune.options import Options, schema
from zerotune.run.job import Job

_OF_THE_TRAINED_MODEL = (*schema.Adapters.model_fields, *schema.Model.model_fields)


def options_for(name: str, options: Options, **changes: Any) -> Options:
    """The run's options, with another model in the place of the one that trains."""
    plain = {
        key: Options.model_fields[key].default
        for key in _OF_THE_TRAINED_MODEL
        if key not in ("trust_remote_code", "load_in_4bit")
    }
    return adapters.unfold(options.model_copy(update=plain | {"model_name": name} | changes))


def reference_blueprint(job: Job) -> Blueprint:
    name = str(job.settings.options.ref_model)
    options = options_for(name, job.settings.options)
    config = load_config(options, "--ref_model")
    theirs, ours = load_tokenizer(options).get_vocab(), job.blueprint.tokenizer.get_vocab()
    renumbered = any(ours.get(token, index) != index for token, index in theirs.items())
    if renumbered or len(theirs.keys() & ours.keys()) < 0.9 * len(ours):
        raise UserError(
            f"--ref_model {name} has another vocabulary than the model, so their log-probs cannot be compared."
        )
    check_positions(config, job.corpus.longest, name)
    longest = max(job.corpus.longest, min(job.blueprint.longest, positions(config) or job.blueprint.longest))
    return Blueprint(
        replace(job.settings, options=options), config, Shape.of(config, options), job.blueprint.tokenizer, longest
    )


def reward_blueprint(job: Job, name: str) -> Blueprint:
    options = options_for(name, job.settings.options, chat_template=None, load_in_4bit=False)
    config = load_config(options, "--reward_model")
    if options.load_lora_from:
        is_scalar = adapters.stored_config(options.load_lora_from).task_type == "SEQ_CLS"
    else:
        is_scalar = config.num_labels == 1 and any(
            "ForSequenceClassification" in each for each in config.architectures or []
        )
    if not is_scalar:
        raise UserError(
            f"--reward_model {name} is not a model with one score as its output. Train one with --objective reward."
        )
    config.num_labels = 1
    limit = max(2, positions(config) or 1 << 30)
    options = options.model_copy(
        update={"objective": "reward", "layout": "auto", "max_length": limit, "max_prompt_length": None}
    )
    return Blueprint(
        replace(job.settings, options=options), config, Shape.of(config, options), load_tokenizer(options), limit
    )


def as_the_reward_model_reads(job: Job, blueprint: Blueprint) -> tuple[Callable[[Example], Example], int]:
    """The same rows, whole, through the reward model's own tokenizer and template; and the longest of them."""
    options = blueprint.settings.options.model_copy(update={"objective": "ppo"})
    theirs = load_corpus(options, blueprint.tokenizer)
    rows = [
        zip(corpus.pool.row_ids().tolist(), corpus.pool.column("label").tolist(), strict=True)
        for corpus in (job.corpus, theirs)
    ]
    their_key = {row: key for key, row in enumerate(rows[1])}
    keys = np.array([their_key.get(row, -1) for row in rows[0]])
    for key in np.intersect1d(np.flatnonzero(keys < 0), np.concatenate([job.corpus.train, job.corpus.held_out]))[:1]:
        raise UserError(
            f"--reward_model cannot score {job.corpus.pool[key].origin}: it is too long for it, "
            "or empty in its template."
        )
    return (lambda example: theirs.pool[keys[example.key]]), theirs.longest
