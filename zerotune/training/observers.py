"""The hooks and the sample generation that a run's options ask for."""

import functools
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from zerotune import console, ownership
from zerotune.checkpoint.folder import read_metrics
from zerotune.data.prompts import SamplePrompt
from zerotune.distributed import meters
from zerotune.distributed.ranks import Ranks
from zerotune.engine.runner import Runner
from zerotune.formats import Lineage
from zerotune.hooks.base import Hook, Hooks
from zerotune.hooks.bench import StepTimer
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
from zerotune.plan.job import Job
from zerotune.plan.speedups import likeliest_speedup
from zerotune.redaction import without_credentials


def logging_hooks(job: Job, folder: Path, finished_steps: int, lineage: Lineage) -> list[Hook]:
    """The first rank's hooks: the progress display, the files in `folder`, and the trackers that were asked for."""
    options = job.settings.logging
    public = without_credentials(lineage["options"])
    trackers: dict[str, Callable[[], Hook]] = {
        "wandb": lambda: WandB(options, public, folder, lineage["run_id"]),
        "tensorboard": lambda: TensorBoard(folder, read_metrics(folder)),
        "mlflow": lambda: MLflow(
            options.run_name or folder.resolve().name, lineage | {"options": public}, read_metrics(folder)
        ),
    }
    return [
        Progress(finished_steps, job.order.total),
        MetricsFile(folder / ownership.METRICS),
        *([RolloutsFile(folder / ownership.ROLLOUTS, finished_steps)] if job.objective.needs.samples else []),
        SampleFiles(folder / ownership.SAMPLES),
        *(start() for name, start in trackers.items() if name in options.trackers and find_spec(name)),
    ]


def _matmul_throughput(job: Job, ranks: Ranks) -> float:
    ranks.barrier()  # All ranks measure at the same time, as they will train.
    return float(np.mean(ranks.gather(meters.matmul_throughput(ranks.device, DTYPES[job.setup.execution.precision]))))


def benchmarking_hooks(job: Job, ranks: Ranks, reference_seconds: float, kernels: dict[str, str]) -> list[Hook]:
    """This rank's step timer and profiler, if they were asked for."""
    options, output = job.settings.benchmarking, job.settings.output
    hooks: list[Hook] = []
    if (skipped := options.bench_start) >= 0:
        rated = job.device.flops if job.setup.execution.precision != "fp32" else None
        peak = rated or _matmul_throughput(job, ranks)
        window = range(skipped + 1, skipped + 1 + options.bench_steps)
        if ranks.is_first:
            file = output / ownership.BENCH
            hooks.append(StepTimer(file, window, ranks.count, peak, bool(rated), reference_seconds, kernels))
    if (skipped := options.profile_start) >= 0:
        window = range(skipped + 1, skipped + 1 + options.profile_steps)
        advise = functools.partial(likeliest_speedup, job.scenario)
        hooks.append(Profiler(output, window, ranks.index, ranks.device, advise))
    return hooks


def generate_answers(job: Job, runner: Runner, prompts: Sequence[SamplePrompt]) -> list[str]:
    """The model's greedy answer to each prompt, on every rank."""
    tokenizer, limit = job.setup.tokenizer, job.settings.samples.sample_max_new_tokens
    stops = stop_ids(runner.model.model, tokenizer, job.corpus, job.setup.teacher_stops)
    sampler = ModelSampler(runner, job.setup.execution.sampling_room, stops)
    return generate(sampler, job.setup.config, tokenizer, [prompt.ids for prompt in prompts], limit, stops)


def sampler(job: Job, runner: Runner, prompts: Sequence[SamplePrompt], hooks: Hooks) -> Callable[[int, int], None]:
    """A function of the step and the epoch that answers the prompts and passes the answers to the hooks."""
    base = job.settings.output / ownership.SAMPLES / "samples_epoch_0.csv"

    def generate_samples(step: int, epoch: int) -> None:
        if epoch == 0 and not job.settings.samples.override_base and runner.ranks.on_first(base.exists):
            console.notice(f"{base} is kept as it is (--override_base generates it again)")
            return
        answers = generate_answers(job, runner, prompts)
        hooks.after_samples(
            step, epoch, [(prompt.shown, answer) for prompt, answer in zip(prompts, answers, strict=True)]
        )

    return generate_samples
