"""Whether the disk and the host's memory have room for a run, before it starts."""

import numpy as np
import psutil

from zerotune import console
from zerotune.checkpoint.stored import checkpoints_in
from zerotune.checkpoint.tokens import bytes_to_copy
from zerotune.errors import UserError
from zerotune.plan import host, speed
from zerotune.plan.job import Job
from zerotune.plan.scenario import Scenario

_SLOW_CPU = 30e9
"""FLOPs per second, for bounding how many timed saves a CPU run makes."""


def disk_needed(job: Job, scenario: Scenario) -> int:
    """The most bytes that the output folder will hold, if the run is as slow as it may be."""
    order = job.order
    slowest = speed.step_seconds(scenario, speed.approximate_work(scenario), None if job.device.is_gpu else _SLOW_CPU)
    if job.settings.benchmarking.is_on:
        return 0
    cache = bytes_to_copy(job.corpus, job.settings.output)
    if top_k := job.objective.needs.teacher_top_k:
        targets = job.corpus.pool.column("targets")[np.union1d(order.visited(), job.corpus.eval)].sum()
        cache += int(targets) * 4 * (2 * min(top_k, job.setup.sizes.vocabulary) + 1)
    return cache + host.disk_bytes(scenario, order.total, order.steps_per_epoch, order.total * slowest[1])


def give_notice(job: Job, is_here: bool) -> None:
    """Give notice of disk space or host memory that may run short.

    `is_here` says whether the job is for this machine.
    """
    scenario, size = job.scenario, console.size
    needed, total = host.memory_bytes(scenario), psutil.virtual_memory().total
    if is_here and job.device.is_gpu and needed > total:
        console.notice(f"this run needs about {size(needed)} of host memory per node, and this one has {size(total)}")
    if (needed := disk_needed(job, scenario)) > (free := host.room_on_disk(job.settings.output)):
        fewer_would_fit = disk_needed(job, scenario.with_options(keep_checkpoints=1)) <= free
        console.notice(
            f"checkpoints and the export need up to {size(needed)}, and the disk of {job.settings.output} has "
            f"{size(free)} free. Choose another --output_dir" + ", or --keep_checkpoints 1" * fewer_would_fit
        )


def check_disk(job: Job, done: int) -> None:
    """Refuse a run that is sure to fill the disk. Saves that depend on the clock or on the eval loss do not count."""
    options, order, output = job.settings.saving, job.order, job.settings.output
    if job.settings.benchmarking.is_on or done >= order.total:
        return
    periods = filter(None, (options.checkpoint_steps, options.checkpoint_epochs * order.steps_per_epoch))
    saves = 1 + max(((order.total - 1) // period - done // period for period in periods), default=0)
    present = 0 if options.override_checkpoints else sum(old.step <= done for old in checkpoints_in(output))
    needed = host.more_disk_bytes(job.scenario, saves, present, options.keep_checkpoints)
    needed += bytes_to_copy(job.corpus, output)
    free = host.free_on_disk(output)
    if needed > free:
        raise UserError(
            f"this run's checkpoints and export need at least {console.size(needed)} more, and the disk of {output} "
            f"has {console.size(free)} free. Make room, choose another --output_dir, or need less with "
            "--keep_checkpoints 1 or --save_only_model."
        )
