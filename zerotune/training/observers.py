"""The hooks and the sample generation that a run's options ask for."""

import json
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from zerotune import console, ownership
from zerotune.checkpoint.folder import read_metrics, read_run
from zerotune.checkpoint.identity import TRAINING_DATA
from zerotune.data.images import unmark
from zerotune.data.prompts import SamplePrompt
from zerotune.distributed import meters
from zerotune.distributed.ranks import Ranks
from zerotune.engine.runner import Runner
from zerotune.episodes.turn import StopRule
from zerotune.formats import Json, Lineage
from zerotune.hooks.base import Hook, Hooks, PromptWithImages
from zerotune.hooks.bench import StepTimer
from zerotune.hooks.episodes import EpisodeFiles, GroupsFile, rewind_episodes
from zerotune.hooks.files import MetricsFile, RolloutsFile, SampleFiles
from zerotune.hooks.mlflow import MLflow
from zerotune.hooks.profiler import Profiler
from zerotune.hooks.progress import Progress
from zerotune.hooks.tensorboard import TensorBoard
from zerotune.hooks.wandb import WandB
from zerotune.inference.generation import generate
from zerotune.inference.sampler import ModelSampler
from zerotune.model.description import stop_ids
from zerotune.model.loading.load import DTYPES
from zerotune.planning.job import Job
from zerotune.preprocess.shapes import as_turns
from zerotune.redaction import without_credentials

_DECIDE_THE_SAMPLES = ("model", "model config", TRAINING_DATA)


def logging_hooks(job: Job, folder: Path, finished_steps: int, lineage: Lineage) -> list[Hook]:
    """The first rank's hooks: the progress display, the files in `folder`, and the trackers that were asked for."""
    options = job.settings.logging
    hooks: list[Hook] = [MetricsFile(folder / ownership.METRICS), Progress(finished_steps, job.order.total, folder)]
    if job.objective.needs.samples:
        hooks.append(RolloutsFile(folder / ownership.ROLLOUTS, finished_steps))
        hooks.append(GroupsFile(folder / ownership.GROUPS, finished_steps))
        # An earlier start may have had --save_rollouts, even if this one does not.
        rewind_episodes(folder, finished_steps)
        if lineage["options"]["save_rollouts"]:
            hooks.append(EpisodeFiles(folder))
    hooks.append(SampleFiles(folder / ownership.SAMPLES))

    def is_wanted_and_installed(tracker: str) -> bool:
        return tracker in options.trackers and find_spec(tracker) is not None

    public_options = without_credentials(lineage["options"])
    if is_wanted_and_installed("wandb"):
        hooks.append(WandB(options, public_options, folder, lineage["run_id"]))
    if is_wanted_and_installed("tensorboard"):
        hooks.append(TensorBoard(folder, read_metrics(folder)))
    if is_wanted_and_installed("mlflow"):
        run_name = options.run_name or folder.resolve().name
        hooks.append(MLflow(run_name, lineage | {"options": public_options}, read_metrics(folder)))
    return hooks


def _matmul_throughput(job: Job, ranks: Ranks) -> float:
    ranks.barrier()  # All ranks measure at the same time, as they will train.
    throughput = meters.matmul_throughput(ranks.device, DTYPES[job.setup.execution.precision])
    # The ranks' devices may differ in speed, so the peak is the mean over all of them.
    return float(np.mean(ranks.gather(throughput)))


def _steps_after(skipped: int, count: int) -> range:
    """The numbers of the `count` steps that follow the skipped ones. Steps are numbered from 1."""
    return range(skipped + 1, skipped + 1 + count)


def benchmarking_hooks(job: Job, ranks: Ranks, reference_seconds: float, kernels: dict[str, str]) -> list[Hook]:
    """This rank's step timer and profiler, if they were asked for."""
    options = job.settings.benchmarking
    output = job.settings.output
    hooks: list[Hook] = []
    if options.bench_start >= 0:
        # The rated FLOPs do not hold in fp32. Measuring the peak instead is a collective, so every rank does it.
        rated = job.device.flops if job.setup.execution.precision != "fp32" else None
        peak = rated or _matmul_throughput(job, ranks)
        window = _steps_after(options.bench_start, options.bench_steps)
        if ranks.is_first:
            file = output / ownership.BENCH
            hooks.append(StepTimer(file, window, ranks.count, peak, bool(rated), reference_seconds, kernels))
    if options.profile_start >= 0:
        window = _steps_after(options.profile_start, options.profile_steps)
        hooks.append(Profiler(output, window, ranks.index, ranks.device))
    return hooks


def model_sampler(job: Job, runner: Runner) -> ModelSampler:
    """A sampler that stops at the run's stop tokens."""
    stops = stop_ids(runner.model.model, job.setup.tokenizer, job.corpus, job.setup.teacher_stops)
    return ModelSampler(runner, job.setup.execution.sampling_room, StopRule(stops))


def generate_answers(job: Job, runner: Runner, prompts: Sequence[SamplePrompt]) -> list[str]:
    """The model's greedy answer to each prompt, on every rank."""
    tokenizer = job.setup.tokenizer
    max_new_tokens = job.settings.samples.sample_max_new_tokens
    sampler = model_sampler(job, runner)
    return generate(sampler, job.setup.config, tokenizer, prompts, max_new_tokens)


def _as_logged(prompt: SamplePrompt) -> str:
    """The prompt's text. Its images' labels tell it from another with the same words."""
    if not prompt.images:
        return prompt.shown
    images = [span.image for span in prompt.images]
    turns = as_turns(prompt.row.prompt, "user")
    texts = []
    for turn in turns:
        text = unmark.labelled(unmark.with_references(turn, images)["content"])
        texts.append(text if len(turns) == 1 else f"{turn['role']}: {text}")
    logged = PromptWithImages("\n\n".join(texts))
    logged.images = list(map(unmark.reference_to, unmark.in_order(turns, images)))
    return logged


def reusable_samples(job: Job, identity: Json, prompts: Sequence[SamplePrompt]) -> list[str] | None:
    """The starting model's answers from an earlier run in the folder, if that had this model, data and prompts."""
    settings = job.settings
    earlier = read_run(settings.output)
    file = settings.output / ownership.SAMPLES / "samples_epoch_0.jsonl"
    if settings.samples.override_base or not earlier or not ownership.is_ours(file):
        return None
    has_same_inputs = all(earlier["identity"].get(key, "") == identity.get(key) for key in _DECIDE_THE_SAMPLES)
    has_same_length = earlier["options"]["sample_max_new_tokens"] == settings.samples.sample_max_new_tokens
    samples = [json.loads(line) for line in file.read_bytes().splitlines()]
    has_same_prompts = [sample["prompt"] for sample in samples] == list(map(_as_logged, prompts))
    if has_same_inputs and has_same_length and has_same_prompts:
        return [sample["response"] for sample in samples]
    return None


def sampler(
    job: Job, runner: Runner, prompts: Sequence[SamplePrompt], hooks: Hooks, starting_answers: list[str] | None
) -> Callable[[int, int], None]:
    """A function of the step and the epoch that answers the prompts and passes the answers to the hooks."""

    def generate_samples(step: int, epoch: int) -> None:
        if epoch == 0 and starting_answers:
            console.notice("the starting model's samples are the earlier run's (--override_base generates them again)")
            answers = starting_answers
        else:
            answers = generate_answers(job, runner, prompts)
        samples = [(_as_logged(prompt), answer) for prompt, answer in zip(prompts, answers, strict=True)]
        hooks.after_samples(step, epoch, samples)

    return generate_samples
