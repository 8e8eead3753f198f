"""Eval metrics, and scores of generated answers, for the checkpoints of a run or for any model."""

import contextlib
import inspect
import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from zerotune import console
from zerotune.checkpoint import identity, live_state, token_rows
from zerotune.checkpoint.past import Past
from zerotune.checkpoint.stored import Checkpoint
from zerotune.data.chat.encoder import ChatRules
from zerotune.data.encode import Encoder
from zerotune.data.example import Example
from zerotune.data.images import unmark
from zerotune.data.images.arguments import ImageArguments
from zerotune.data.images.attach import attached_among, without_pixels
from zerotune.data.prompts import SamplePrompt, load_prompts
from zerotune.distributed.ranks import Ranks
from zerotune.distributed.stop import StopRequest
from zerotune.engine.build import LoadedModel, ModelSetup, frozen
from zerotune.errors import UserError, first_line
from zerotune.hooks.confusion import ClassifierMetrics
from zerotune.hooks.trainer_state import state_at
from zerotune.inference import other_models
from zerotune.inference.call_accuracy import ExpectedTurn, call_accuracy, expected_turns
from zerotune.inference.frozen import RunModels
from zerotune.model.loading.classifier import stored_classes
from zerotune.planning.job import Job
from zerotune.preprocess.detect import tidy
from zerotune.preprocess.fields import Row
from zerotune.report.comparability import Yardstick
from zerotune.settings import Requested, schema
from zerotune.training import observers
from zerotune.training.earlier_work import EarlierWork
from zerotune.training.resolve import resolve_on_ranks
from zerotune.training.scores import ModelScores
from zerotune.training.step import Trainer


class EvalTarget(NamedTuple):
    """A model, or a run's starting model with the checkpoints to load over it."""

    name: str
    requested: Requested
    checkpoints: Sequence[Checkpoint]
    data_of: Past | None
    """For a model, the run whose eval set it is evaluated on. Today's rules might draw other rows."""
    earlier: EarlierWork
    """The same object for all targets of one command."""


class Judges(NamedTuple):
    """What scores the generated answers: the user's function of a prompt and a response, and a reward model."""

    function: Callable[..., float] | None
    reward_model: str | None


class CallCheck(NamedTuple):
    """Whether and how tool-call accuracy is measured."""

    is_on: bool = True
    max_new_tokens: int | None = None
    """Without it, each turn's limit follows from the length of the expected turn."""


def _columns(prompt: SamplePrompt) -> Row:
    """The row as a reward function would get it."""
    attached = attached_among(prompt.columns)
    if attached is None:
        return prompt.columns
    columns: Row = unmark.without_marks(attached) | without_pixels(attached.written)
    return columns


def _wanted_columns(function: Callable[..., float], columns: Row) -> dict[str, object]:
    """The row's columns that the scorer's further parameters name, or with **kwargs all. `row` is the whole row."""
    parameters = list(inspect.signature(function).parameters.values())
    wanted: dict[str, object] = {}
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        wanted |= columns
        for parameter in parameters[:2]:  # These two get the prompt and the response.
            if parameter.kind is not parameter.VAR_KEYWORD:
                wanted.pop(parameter.name, None)
    # A column's name need not be an identifier, so a parameter may also have its tidied name.
    tidied = {tidy(name): value for name, value in columns.items()}
    offered = {"row": columns} | tidied | columns
    for parameter in parameters[2:]:
        if parameter.name in offered:
            wanted[parameter.name] = offered[parameter.name]
    return wanted


def _mean_score(function: Callable[..., float], prompts: list[SamplePrompt], answers: list[str]) -> float:
    try:
        scores = []
        decoder = ImageArguments("--scorer", list(inspect.signature(function).parameters)[2:])
        has_images = any(prompt.images for prompt in prompts)
        for number, (prompt, answer) in enumerate(zip(prompts, answers, strict=True), start=1):
            columns = _wanted_columns(function, _columns(prompt))
            if has_images:
                columns |= decoder.of_row([span.image for span in prompt.images], f"sample prompt {number}")
            scores.append(float(function(prompt.shown, answer, **columns)))
        return statistics.fmean(scores)
    except UserError:  # It is about an image.
        raise
    except Exception as error:
        raise UserError(
            "--scorer takes (prompt, response) and any of the row's columns by name, and returns a number. "
            f"It gave {type(error).__name__}: "
            f"{first_line(error)}"
        ) from None


def _mean_rewards(
    setup: ModelSetup, encoder: Encoder, ranks: Ranks, prompts: list[SamplePrompt], answers: dict[str, list[str]]
) -> dict[str, float]:
    def example(prompt: SamplePrompt, answer: str) -> Example:
        return other_models.as_scored(encoder, prompt.row, [{"role": "assistant", "content": answer}], setup.longest)

    examples = {name: list(map(example, prompts, texts)) for name, texts in answers.items()}
    longest = max(example.tokens for example in itertools.chain.from_iterable(examples.values()))
    mean_rewards = {}
    with frozen(replace(setup, longest=longest), ranks, ("rewards",)) as judge:
        for name, group in examples.items():
            rewards = [outputs["rewards"] for outputs in judge.runner.infer(group)]
            mean_rewards[name] = float(np.mean(rewards))
    return mean_rewards


def _job(target: EvalTarget, ranks: Ranks) -> Job:
    if target.checkpoints:
        return resolve_on_ranks(target.requested, ranks, Past.of(target.checkpoints[-1]))
    job = resolve_on_ranks(target.requested, ranks, data_of=target.data_of)
    needs = job.objective.needs
    if needs.reference and not needs.reference_model and not needs.samples:
        # A model without a run would be its own reference, and then every model would get the same loss.
        changes = dict.fromkeys(schema.objective_fields()) | job.objective.without_reference()
        requested = target.requested.changed(**changes)
        console.notice(
            f"there is no --ref_model, so {job.setup.spec.name} is evaluated with "
            f"{requested.settings().make_objective()}, which needs none"
        )
        job = resolve_on_ranks(requested, ranks, data_of=target.data_of)
    spec = replace(job.setup.spec, learns_to_score=False)
    if spec.classes and not spec.random_init and not stored_classes(spec):
        raise UserError(
            f"{target.name} has no classification head, and the data has class labels. Name a trained classifier. To "
            "measure a language model on the texts, pass --columns label=."
        )
    if target.data_of and needs.reference_model and not needs.samples and not spec.rope_scaling:
        # The run's reference model was scaled too. The evaluated model keeps its config, which is already loaded.
        spec = replace(spec, rope_scaling=target.data_of.settings.model.rope_scaling)
    return replace(job, setup=replace(job.setup, spec=spec))


def _check_and_announce(target: EvalTarget, job: Job, judges: Judges) -> None:
    if any(judges) and not job.settings.samples.sample_prompts:
        raise UserError(
            "--scorer and --reward_model judge generated answers. Name the prompts with --sample_prompts FILE."
        )
    if not len(job.corpus.eval) and not any(judges):
        raise UserError(f"{target.name} has no eval examples. Name some with --eval_dataset FILE.")
    if target.earlier.is_new_data(job):
        job.corpus.announce_sources()
    console.say(f"{target.name}: {len(job.corpus.eval):,} eval examples")
    examples = Past.of(target.checkpoints[-1]).examples if target.checkpoints else None
    if examples and (leaked := int(np.isin(job.corpus.digests(job.corpus.eval), examples.train).sum())):
        console.notice(f"{leaked:,} of these are in the run's training data, which flatters the eval loss")
    if target.checkpoints and not job.settings.data.eval_dataset:
        trained_on = target.checkpoints[-1].state()["identity"][identity.TRAINING_DATA]
        if trained_on != job.corpus.identity:
            console.notice(
                "the data or its split has changed since training, so some eval rows may have been trained on"
            )


def _folder_for_a_server(target: EvalTarget, job: Job) -> Path:
    """Where an inference server reads the weights from. A run's own server can already see its folder."""
    if "output_dir" in job.settings.given:
        return job.settings.output
    if target.checkpoints:
        return target.checkpoints[-1].path.parent
    return Path()


def evaluate_target(target: EvalTarget, judges: Judges, calls: CallCheck, ranks: Ranks) -> dict[str, dict[str, float]]:
    """The metrics of the model, or of the run's starting model and each of its checkpoints, by their names."""
    checkpoints = target.checkpoints
    job = _job(target, ranks)
    general = job.settings.general
    prompts: list[SamplePrompt] = []
    judge = None
    output = _folder_for_a_server(target, job)
    # If one rank fails here, all must raise. The others would otherwise wait for it in the next collective.
    with ranks.together():
        _check_and_announce(target, job, judges)
        if any(judges):
            prompts = load_prompts(str(job.settings.samples.sample_prompts), job.corpus)
        if judges.reward_model and any(prompt.images for prompt in prompts):
            raise UserError(
                "--reward_model would score the answers without their images. Use --scorer FILE.py:FUNCTION, which "
                "gets them if it has a parameter named image or images."
            )
        if judges.reward_model:
            judge = other_models.reward_setup(judges.reward_model, job.setup)
        stop = StopRequest(None)
        remembered = target.earlier.frozen_outputs
        models = RunModels(job.objective, job.setup, job.corpus, job.order, ranks, stop, None, output, remembered)

    def check_starting_weights(role: str, loaded: LoadedModel) -> None:
        # An adapter, or a loss against the starting model, means nothing on other starting weights.
        if role == "model" and checkpoints and (job.setup.spec.uses_lora or job.objective.needs.reference):
            state = checkpoints[-1].state()
            if state["options"]["precision"] == job.setup.execution.precision:
                identity.check_same_run(state, {role: loaded.fingerprint}, job.settings, checkpoints[-1].path)

    loaded = models.load([job.corpus.eval], check_starting_weights)
    trainer = Trainer(loaded.runner, job.objective, models, general.seed)
    turns: list[ExpectedTurn] = []
    if calls.is_on and not job.objective.needs.has_score_head:
        sampler = observers.model_sampler(job, loaded.runner)
        turns = expected_turns(job.corpus, sampler.stops.ids)
    if turns:
        count = console.counted(len(turns), "turn")
        console.say(f"{target.name}: generating {count} with tool calls (--no_tool_call_accuracy skips that)")
    rows: dict[str, dict[str, float]] = {}
    answers = {}
    start_name = f"{target.name} (start)" if checkpoints else target.name
    yardstick = Yardstick.of(job.settings, job.objective.identity(), job.corpus.digest(job.corpus.eval))
    weights: list[Checkpoint | None] = [None, *checkpoints]  # None stands for the starting weights, which are loaded.
    if checkpoints:
        same_start = target.earlier.same_start(start_name, models.outputs_key(loaded), job, yardstick, prompts)
        if same_start:
            console.say(f"{target.name} starts from the same model, so the row {same_start} holds for it too")
            weights.remove(None)
    with contextlib.ExitStack() as stack:
        if models.rollouts:  # After an error too, a server's adapters and files must go.
            stack.callback(models.rollouts.playground.close)
        for checkpoint in weights:
            name = start_name
            if checkpoint:
                name = str(checkpoint.path)
                # The oldest comes first, so an embedding that an adapter has gained later still has its starting value.
                with token_rows.open_for(checkpoint, loaded.adapter) as reader:
                    live_state.load_weights(loaded.runner, reader, checkpoint.state()["tensors"])
            step = checkpoint.step if checkpoint else 0
            models.trainer_state = state_at(step, job.order, ranks.is_first, [])
            rows[name] = ModelScores(yardstick)
            if len(job.corpus.eval):
                metrics = trainer.evaluate(job.corpus, general.eval_batch_size, step).metrics
                rows[name] |= metrics
                if isinstance(metrics, ClassifierMetrics) and (checkpoint or not checkpoints):
                    metrics.confusion.show(name)
            if turns:
                rows[name] |= call_accuracy(sampler, job.corpus, turns, calls.max_new_tokens, name)
            if prompts:
                answers[name] = observers.generate_answers(job, loaded.runner, prompts)
            if judges.function:
                with ranks.together():  # The user's scorer may fail on only some of the ranks.
                    rows[name]["score"] = _mean_score(judges.function, prompts, answers[name])
    # The reward model loads only after this, so that the two models need not fit in memory together.
    models.release()
    if judge:
        encoder = Encoder(judge.tokenizer, ChatRules("scored", job.settings.data.chat_template_date))
        for name, reward in _mean_rewards(judge, encoder, ranks, prompts, answers).items():
            rows[name]["sample_reward"] = reward
    return rows
