"""Whether the disk and the host's memory have room for a run, before it starts."""

import numpy as np

from zerotune import console
from zerotune.checkpoint.stored import checkpoints_in
from zerotune.checkpoint.tokens import bytes_to_copy
from zerotune.errors import UserError
from zerotune.planning import host, speed
from zerotune.planning.job import Job
from zerotune.planning.scenario import Scenario

_SLOW_CPU = 30e9
"""FLOPs per second, for bounding how many timed saves a CPU run makes."""


def disk_needed(job: Job, scenario: Scenario) -> int:
    """The most bytes that the output folder will hold, if the run is as slow as it may be."""
    order = job.order
    matmul_throughput = None if job.device.is_gpu else _SLOW_CPU
    _, slowest_step = speed.step_seconds(scenario, speed.approximate_work(scenario), matmul_throughput)
    if job.settings.benchmarking.is_on:
        return 0
    caches = bytes_to_copy(job.corpus, job.settings.output)
    top_k = job.objective.needs.teacher_top_k
    if top_k:
        targets = job.corpus.pool.column("targets")[np.union1d(order.visited(), job.corpus.eval)].sum()
        # For each target, the teacher's cache has two 4-byte numbers for each of the top k tokens, and one more.
        bytes_per_target = 4 * (2 * min(top_k, job.setup.sizes.vocabulary) + 1)
        caches += int(targets) * bytes_per_target
    return caches + host.disk_bytes(scenario, order.total, order.steps_per_epoch, order.total * slowest_step)


def give_notice(job: Job) -> None:
    """Give notice of disk space or host memory that may run short."""
    scenario = job.scenario
    needed_memory = host.memory_bytes(scenario)
    total_memory = job.device.host_memory
    if total_memory and needed_memory > total_memory:
        console.notice(
            f"this run needs about {console.size(needed_memory)} of host memory per node, "
            f"and this one has {console.size(total_memory)}"
        )

    needed_disk = disk_needed(job, scenario)
    free_disk = host.room_on_disk(job.settings.output)
    if needed_disk > free_disk:
        advice = "Choose another --output_dir"
        if disk_needed(job, scenario.with_options(keep_checkpoints=1)) <= free_disk:
            advice += ", or --keep_checkpoints 1"
        console.notice(
            f"checkpoints and the export need up to {console.size(needed_disk)}, and the disk of "
            f"{job.settings.output} has {console.size(free_disk)} free. {advice}"
        )


def check_disk(job: Job, done: int) -> None:
    """Refuse a run that is sure to fill the disk. Saves that depend on the clock or on the eval loss do not count."""
    options = job.settings.saving
    order = job.order
    output = job.settings.output
    if job.settings.benchmarking.is_on or done >= order.total:
        return
    # The two periods may fall on the same steps, so only the one with more saves is sure to count.
    periodic_saves = 0
    for period in (options.checkpoint_steps, options.checkpoint_epochs * order.steps_per_epoch):
        if period:
            periodic_saves = max(periodic_saves, (order.total - 1) // period - done // period)
    saves = periodic_saves + 1  # The run ends with a save.
    present = 0
    if not options.override_checkpoints:
        present = sum(checkpoint.step <= done for checkpoint in checkpoints_in(output))
    needed = host.more_disk_bytes(job.scenario, saves, present, options.keep_checkpoints)
    needed += bytes_to_copy(job.corpus, output)
    free = host.free_on_disk(output)
    if needed > free:
        raise UserError(
            f"this run's checkpoints and export need at least {console.size(needed)} more, and the disk of {output} "
            f"has {console.size(free)} free. Make room, choose another --output_dir, or need less with "
            "--keep_checkpoints 1 or --save_only_model."
        )
