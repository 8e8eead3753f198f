"""The checks that need the models' configs and the data. They also leave the tokens in the cache for all runs."""

import contextlib
import io
import shutil
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from zerotune import console
from zerotune.checkpoint import folder, identity
from zerotune.checkpoint.past import Past
from zerotune.data.prompts import load_prompts
from zerotune.distributed import device as devices
from zerotune.distributed.ranks import ALONE
from zerotune.errors import UserError
from zerotune.formats import Json
from zerotune.hardware import Device
from zerotune.hooks.rewards import EVAL_REWARD
from zerotune.objectives.base import CODE_OF
from zerotune.planning import advice, room
from zerotune.planning.job import Job
from zerotune.report import comparability
from zerotune.report.comparability import Yardstick
from zerotune.settings import Requested, conflicts, request
from zerotune.sweep.grid import refuse_runs
from zerotune.sweep.slots import Slot
from zerotune.training.resolve import resolve
from zerotune.training.start import Finished, New, Resume, Start, find_start, with_recorded_options

_DATE = "chat_template_date"


class CheckedRun(NamedTuple):
    """What the sweep keeps of a run's `Job`, which has its tokenizer and its examples open."""

    values: Json
    steps: int
    yardstick: Yardstick | None
    """None if it has no eval examples."""
    is_judged_by_reward: bool
    disk_bytes: int


def smallest_device(slots: Sequence[Slot], ranks: int) -> Device:
    """Any run may get any slot, so each must fit this one."""
    gpus = [devices.describe(torch.device("cuda", gpu.number)) for slot in slots for gpu in slot.gpus]
    if gpus:
        return min(gpus, key=lambda device: (device.has_bf16, device.memory))
    return devices.describe(torch.device("cpu"), sharing=len(slots) * ranks)


def _start(requested: Requested, is_done: bool) -> Start:
    output = requested.settings().output
    record = folder.read_run(output)
    if is_done and record:  # Its checkpoints are not needed, and to verify them would mean reading them.
        return Finished(record, Past.without_checkpoint(output, record))
    return find_start(requested, ALONE)


def _check_job(job: Job, start: Start) -> Json:
    """What a run checks before it loads its weights. Returns its identity."""
    settings = job.settings
    job.objective.start(job.corpus, settings.general.seed, job.setup.longest)
    run_identity = identity.run_identity(settings, job.objective, job.corpus)
    if settings.samples.sample_prompts:
        load_prompts(settings.samples.sample_prompts, job.corpus)
    advice.before_loading(job)
    if isinstance(start, New) and settings.speed.check_memory:
        advice.refuse_if_too_large(job)
    if isinstance(start, Resume):
        identity.check_same_run(start.state, run_identity, settings, start.checkpoint.path)
    if isinstance(start, Finished) and start.record:
        identity.check_same_run(start.record, run_identity, settings, settings.output)
    return run_identity


@dataclass
class Preflight:
    """Checks the runs of one sweep, in this process."""

    ranks: int
    device: Device
    date: str
    """For a chat template that prints one. Otherwise the runs after midnight would train on other tokens."""

    def _check(self, values: Json, is_done: bool) -> CheckedRun:
        requested = request(values, self.ranks)
        start = _start(requested, is_done)
        requested = with_recorded_options(requested, start)
        conflicts.check_has_an_end(requested.settings())
        job = resolve(requested, self.device, self.ranks, past=start.past)
        if job.settings.data.chat_template_date and _DATE not in requested.values:
            return self._check(values | {_DATE: self.date}, is_done)
        job.corpus.announce(job.objective.name)
        run_identity = _check_job(job, start)

        yardstick = None
        if len(job.corpus.eval):
            yardstick = Yardstick.of(job.settings, run_identity, job.corpus.digest(job.corpus.eval))
        has_rewards = any(key.startswith(CODE_OF) for key in run_identity)
        disk_bytes = room.disk_needed(job, job.scenario) if isinstance(start, New) else 0
        return CheckedRun(values, job.order.total, yardstick, has_rewards, disk_bytes)

    def check_all(self, runs: Mapping[str, Json], done: Collection[str]) -> dict[str, CheckedRun]:
        """The problems of all runs are raised at once, and a notice that several have is given once.

        A run that is `done` is checked too: had its data changed, it could not be compared with the others.
        """
        checked: dict[str, CheckedRun] = {}
        problems = {}
        with console.collecting_notices() as notices, console.progress("Checking", len(runs), " runs") as bar:
            for name, values in runs.items():
                # The first run describes its data and its objective. The others would repeat most of that.
                stream = io.StringIO() if checked else sys.stdout
                try:
                    with contextlib.redirect_stdout(stream):
                        checked[name] = self._check(values, name in done)
                except UserError as error:
                    problems[name] = str(error)
                bar.update()
        for notice in dict.fromkeys(notices):
            console.notice(notice)
        refuse_runs(problems, len(runs))
        return checked


def warn_of_comparability(runs: Collection[CheckedRun]) -> None:
    """Say before any training if the runs will not have a common ranking by their loss."""
    yardsticks = [run.yardstick for run in runs if run.yardstick]
    if len(yardsticks) < len(runs):
        count = len(runs) - len(yardsticks)
        console.notice(f"{count:,} of the runs have no eval examples, and get no rank. Add --eval_dataset FILE")
    metrics = [EVAL_REWARD if run.is_judged_by_reward else comparability.EVAL_LOSS for run in runs if run.yardstick]
    causes = comparability.why_apart(metrics, yardsticks)
    if not causes:
        return
    message = (
        f"the runs differ in {' and '.join(causes)}, so their {comparability.title_of(metrics[0])} cannot be compared"
    )
    if comparability.EVAL_SET in causes:
        message += ". If --seed or the training data is swept, --eval_dataset FILE gives all the same eval set"
    else:
        message += ". They will be ranked by eval accuracy if that can be, and otherwise in groups"
    console.notice(message)


def warn_of_disk_space(runs: Collection[CheckedRun], output: Path) -> None:
    """Each run checks only that it fits itself."""
    needed = sum(run.disk_bytes for run in runs)
    free = shutil.disk_usage(output).free
    if needed > free:
        console.notice(
            f"the runs may take {console.size(needed)} together, and {output} has {console.size(free)} free. "
            "--keep_checkpoints 1 and --save_only_model take less"
        )
