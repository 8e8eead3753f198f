"""The hooks and the sampler that a run's options call for."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from zerotune import console, ownership
from zerotune.data.prompts import Question
from zerotune.engine import meters
from zerotune.engine.generation import generate
from zerotune.engine.ranks import Ranks
from zerotune.engine.runner import Runner
from zerotune.hooks import wandb
from zerotune.hooks.base import Hook, Hooks
from zerotune.hooks.bench import StepTimer
from zerotune.hooks.files import MetricsFile, SampleFiles
from zerotune.hooks.profiler import Profiler
from zerotune.hooks.progress import Progress
from zerotune.model.description import stop_ids
from zerotune.model.load import DTYPES
from zerotune.run.job import Job
from zerotune.run.speedups import likeliest_speedup


def logging_hooks(job: Job, home: Path, done: int, run_id: str) -> list[Hook]:
    """For the first rank."""
    options = job.settings.options
    hooks = [
        Progress(done, job.schedule.total),
        MetricsFile(home / ownership.METRICS),
        SampleFiles(home / ownership.SAMPLES),
    ]
    return [*hooks, wandb.WandB(options, home, run_id)] if wandb.is_wanted(options) else hooks


def _matrix_rate(job: Job, ranks: Ranks) -> float:
    ranks.gather(None)  # all measure at once, as they will train
    return float(np.mean(ranks.gather(meters.matrix_rate(ranks.device, DTYPES[job.settings.options.precision]))))


def measuring_hooks(job: Job, ranks: Ranks, reference_seconds: float) -> list[Hook]:
    options, output = job.settings.options, job.settings.output
    hooks: list[Hook] = []
    if (skipped := options.bench_start) >= 0:
        rated = job.device.flops if options.precision != "fp32" else None
        peak = rated or _matrix_rate(job, ranks)
        window = range(skipped + 1, skipped + 1 + options.bench_steps)
        if ranks.is_first:
            hooks.append(StepTimer(output / ownership.BENCH, window, ranks.count, peak, bool(rated), reference_seconds))
    if (skipped := options.profile_start) >= 0:
        window = range(skipped + 1, skipped + 1 + options.profile_steps)
        advise = functools.partial(likeliest_speedup, job.scenario)
        hooks.append(Profiler(output, window, ranks.index, ranks.device, advise))
    return hooks


def answers(job: Job, runner: Runner, questions: Sequence[Question]) -> list[str]:
    tokenizer = job.blueprint.tokenizer
    stops = stop_ids(runner.scorer.model, tokenizer, job.stop_token)
    return generate(
        runner, tokenizer, [each.ids for each in questions], job.settings.options.sample_max_new_tokens, stops
    )


def sampler(job: Job, runner: Runner, questions: Sequence[Question], hooks: Hooks) -> Callable[[int, int], None]:
    base = job.settings.output / ownership.SAMPLES / "samples_epoch_0.csv"

    def sample(step: int, epoch: int) -> None:
        if epoch == 0 and not job.settings.options.override_base and runner.ranks.on_first(base.exists):
            console.notice(f"{base} is kept as it is (--override_base generates it again)")
        else:
            hooks.after_samples(
                step, epoch, list(zip([each.shown for each in questions], answers(job, runner, questions), strict=True))
            )

    return sample
