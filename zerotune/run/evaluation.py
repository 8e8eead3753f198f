"""Held-out metrics, and scores of generated answers, for checkpoints and for models."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from zerotune import console
from zerotune.checkpoint import resume, shards, zero_state
from zerotune.checkpoint.stored import Checkpoint
from zerotune.data.encode import Encoder
from zerotune.data.example import Continuation, Example
from zerotune.data.prompts import Question, load_prompts
from zerotune.engine.build import Blueprint, Built, frozen, release
from zerotune.engine.ranks import Ranks
from zerotune.engine.step import evaluate
from zerotune.engine.stop import StopRequest
from zerotune.errors import UserError, first_line
from zerotune.options import Settings, schema
from zerotune.run import companions, observers
from zerotune.run.continuation import pinned_eval_rows
from zerotune.run.job import Job, prepare_on_ranks
from zerotune.run.scoring import Scoring


class Target(NamedTuple):
    """A model, or a run's starting model with the checkpoints to lay over it."""

    name: str
    settings: Settings
    checkpoints: Sequence[Checkpoint]


class Judges(NamedTuple):
    scorer: Callable[[str, str], float] | None
    reward_model: str | None


def _scored_by_function(scorer: Callable[[str, str], float], questions: list[Question], answers: list[str]) -> float:
    try:
        return statistics.fmean(float(scorer(each.shown, said)) for each, said in zip(questions, answers, strict=True))
    except Exception as error:
        raise UserError(
            f"--scorer takes (prompt, response) and returns a number. It gave {type(error).__name__}: "
            f"{first_line(error)}"
        ) from None


def _rewards(
    blueprint: Blueprint, ranks: Ranks, questions: list[Question], answers: dict[str, list[str]]
) -> dict[str, float]:
    encoder = Encoder(blueprint.tokenizer, blueprint.settings.options.chat_template_date)

    def example(question: Question, answer: str) -> Example:
        said = [{"role": "assistant", "content": answer}] if isinstance(question.sample.prompt, list) else answer
        ((encoded,),) = encoder.encode([encoder.draft(question.sample._replace(answers=[said]))])
        ids = np.array(encoded.ids[-blueprint.longest :], np.int32)
        return Example(ids[:1], (Continuation(ids[1:], np.ones(len(ids) - 1, bool)),))

    examples = {name: list(map(example, questions, each)) for name, each in answers.items()}
    longest = max(each.tokens for group in examples.values() for each in group)
    with frozen(replace(blueprint, longest=longest), ranks, "rewards") as judge:
        return {
            name: float(np.mean([each["rewards"] for each in judge.runner.measure(group)]))
            for name, group in examples.items()
        }


def _with_a_reference(job: Job, ranks: Ranks) -> Job:
    """A bare model would be its own reference, and every one would score alike."""
    options = job.settings.options
    if options.ref_model or not options.has_reference:
        return job
    instead = {"objective": "dpo", "loss": "simpo"} if options.objective == "dpo" else {"objective": "sft"}
    console.notice(
        f"with no --ref_model, {options.model_name} is measured as by {instead.get('loss', 'sft')}, which needs none"
    )
    plain = {name: field.default for name, field in schema.Objective.model_fields.items()}
    return prepare_on_ranks(job.asked.with_options(**plain | instead), ranks)


def evaluate_target(target: Target, judges: Judges, ranks: Ranks) -> dict[str, dict[str, float]]:
    """Metrics by name: of the model, or of the run's start and each checkpoint."""
    options = target.settings.options
    pinned = ranks.on_first(lambda: pinned_eval_rows(options, target.checkpoints[-1])) if target.checkpoints else None
    job = prepare_on_ranks(target.settings, ranks, pinned)
    job = job if target.checkpoints else _with_a_reference(job, ranks)
    options, held_out = job.settings.options, job.corpus.examples(job.corpus.held_out)
    with ranks.together():
        if any(judges) and not options.sample_prompts:
            raise UserError(
                "--scorer and --reward_model judge generated answers. Name the prompts with --sample_prompts FILE."
            )
        if not held_out and not any(judges):
            raise UserError(f"{target.name} has no held-out examples. Name some with --eval_dataset FILE.")
        job.corpus.announce_sources()
        console.say(f"{target.name}: {len(held_out):,} held-out examples")
        if (
            target.checkpoints
            and not options.eval_dataset
            and target.checkpoints[-1].state()["identity"][resume.TRAINING_DATA] != resume.data_identity(job.corpus)
        ):
            console.notice(
                "the data or its split has changed since training, so some held-out rows may have been trained on"
            )
        questions = load_prompts(options, job.corpus) if any(judges) else []
        judge = companions.reward_blueprint(job, judges.reward_model) if judges.reward_model else None
        scoring = Scoring(job, ranks, StopRequest(None), None)

    def on_loaded(what: str, built: Built) -> None:
        # An adapter, and a reference, mean nothing on other starting weights.
        matters = what == "model" and target.checkpoints and (options.adapted or options.has_reference)
        if matters and (state := target.checkpoints[0].state())["options"]["precision"] == options.precision:
            resume.check_same_run(state, {what: built.fingerprint}, job.settings, target.checkpoints[0].path)

    built = scoring.load([job.corpus.held_out], trains=False, on_loaded=on_loaded)
    rows, answers = {}, {}
    for checkpoint in (None, *target.checkpoints):
        name = f"{target.name} (start)" if target.checkpoints else target.name
        if checkpoint:
            name = str(checkpoint.path)
            with shards.Reader(checkpoint.path) as reader:
                zero_state.load_weights(built.runner, reader, checkpoint.state()["tensors"])
        rows[name] = evaluate(built.runner, scoring.objective, held_out, options.eval_batch_size) if held_out else {}
        if questions:
            answers[name] = observers.answers(job, built.runner, questions)
        if judges.scorer:
            with ranks.together():
                rows[name]["score"] = _scored_by_function(judges.scorer, questions, answers[name])
    release(built)
    for name, reward in (_rewards(judge, ranks, questions, answers) if judge else {}).items():
        rows[name]["sample_reward"] = reward
    return rows
