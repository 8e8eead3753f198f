"""What a run will cost, from the model's config and the real data."""

import itertools
from typing import Any

import numpy as np

from zerotune.data.packing import pack
from zerotune.engine.config import deepspeed_config
from zerotune.run import advice, memory
from zerotune.run.job import Job

FORMAT_VERSION = 1
_STEPS_SAMPLED = 50
# Of the device's matrix rate, for all the work done, recomputation included. The GPU range is an assumption.
_EFFICIENCY = {True: (0.3, 0.55), False: (0.5, 0.9)}
_BYTES_A_SECOND = {"within a node": (50e9, 200e9), "between nodes": (10e9, 45e9), "between CPU ranks": (0.5e9, 2e9)}


def _sampled_steps(job: Job) -> tuple[float, float]:
    """A step's mean FLOPs on its busiest rank, and its mean number of micro-batches."""
    options, shape, ranks = job.settings.options, job.blueprint.shape, job.settings.ranks
    cap, flops, rounds = job.settings.deepspeed.example_cap(options.batch_size, ranks), [], []
    for step in itertools.islice(job.schedule.steps(), _STEPS_SAMPLED):
        examples = job.corpus.examples(step.keys)
        costs = [shape.flops(each) for each in examples]
        plan = pack([each.tokens for each in examples], costs, ranks, int(options.micro_batch_tokens or 0), cap)
        flops.append(sum(max(sum(costs[index] for index in members) for members in bins) for bins in plan))
        rounds.append(len(plan))
    return float(np.mean(flops)), float(np.mean(rounds))


def _traffic(job: Job, micro_batches: float) -> float:
    """Bytes that one rank receives in a step."""
    settings, shape = job.settings, job.blueprint.shape
    zero = deepspeed_config(settings, shape, job.device.is_gpu)["zero_optimization"]
    gradients = shape.trainable * memory.element_bytes(settings)
    if zero["stage"] == 3:  # gathered for the forward pass, and again for the backward unless they were kept
        weights = memory.weight_bytes(shape, settings)
        moved = micro_batches * (weights * (2 - memory.kept_gathered(shape, zero) / shape.parameters) + gradients)
    else:
        moved = gradients * (1 + (micro_batches if zero["stage"] == 2 else 1))
    return moved * (settings.ranks - 1) / settings.ranks


def _step_seconds(
    job: Job, flops: float, traffic: float, matrix_rate: float, ranks_per_node: int
) -> tuple[tuple[float, float], list[str]]:
    """At best and at worst, and what that assumes."""
    options, schedule, ranks, on_gpu = job.settings.options, job.schedule, job.settings.ranks, job.device.is_gpu
    forward = 1 / 2 if options.adapted else 1 / 3  # of a step's work
    passes = int(options.gradient_checkpointing) / max(1, job.blueprint.shape.layers)
    if options.objective == "ppo" or (options.objective == "kto" and not options.kto_zero_baseline):
        passes += 1
    if options.has_reference:
        passes += min(1, schedule.steps_per_epoch / schedule.total)
    link = "between CPU ranks" if not on_gpu else "between nodes" if ranks > ranks_per_node else "within a node"
    (slow, fast), (narrow, wide) = _EFFICIENCY[on_gpu], _BYTES_A_SECOND[link]
    compute = flops * (1 + forward * passes) / matrix_rate

    source = "the rated peak" if job.device.flops else "as just measured"
    assumptions = [f"{slow:.0%} to {fast:.0%} of {matrix_rate / 1e12:,.3g} TFLOP/s a rank, {source}"]
    if ranks > 1:
        bandwidth = f"{narrow / 1e9:g} to {wide / 1e9:g} GB/s a rank {link}"
        assumptions.append(f"{bandwidth}, overlapping fully at best and not at all at worst")
    return (max(compute / fast, traffic / wide), compute / slow + traffic / narrow), assumptions


def estimate(job: Job, matrix_rate: float, ranks_per_node: int) -> dict[str, Any]:
    options, shape, schedule, ranks = job.settings.options, job.blueprint.shape, job.schedule, job.settings.ranks
    footprint, lengths, on_gpu = job.footprint(), job.corpus.pool.column("length"), job.device.is_gpu
    flops, micro_batches = _sampled_steps(job)
    traffic = _traffic(job, micro_batches)
    epochs, rest = divmod(schedule.total, schedule.steps_per_epoch)
    last_epoch = schedule.steps(epochs * schedule.steps_per_epoch) if rest else ()
    tokens = epochs * int(lengths[job.corpus.train].sum()) + sum(int(lengths[step.keys].sum()) for step in last_epoch)

    step_seconds, assumptions = _step_seconds(job, flops, traffic, matrix_rate, ranks_per_node)
    frozen = 0 if options.adapted else (shape.parameters - shape.trainable) * memory.element_bytes(job.settings)
    loading = memory.weight_bytes(shape, job.settings) * (
        1 if job.settings.deepspeed.stage == 3 or options.load_in_4bit else ranks_per_node
    )
    fits = footprint.fits(job.device)
    checked = "not been checked on a GPU" if on_gpu else "been checked against runs on a CPU"
    return {
        "format_version": FORMAT_VERSION,
        "device": job.device.name,
        "ranks": ranks,
        "precision": options.precision,
        "micro_batch_tokens": options.micro_batch_tokens,
        "gradient_checkpointing": options.gradient_checkpointing,
        "parameters": shape.parameters,
        "trainable_parameters": shape.trainable,
        "peak_memory_bytes": footprint.peak,
        "memory_bytes": footprint.parts,
        "device_memory_bytes": job.device.memory,
        "fits": fits,
        "would_fit": [] if fits else list(advice.what_would_fit(job)),
        "host_memory_bytes": int(
            max(loading, footprint.host * ranks_per_node) if on_gpu else footprint.peak * ranks_per_node
        ),
        "checkpoint_bytes": shape.trainable * (8 if options.optimizer == "rmsprop" else 12) + frozen,
        "steps": schedule.total,
        "tokens": tokens,
        "micro_batches_per_step": micro_batches,
        "communication_bytes_per_step": int(traffic),
        "seconds": [each * schedule.total for each in step_seconds],
        "assumptions": [
            *assumptions,
            "loading, offloading, evaluating, sampling and saving are not counted in the time",
            f"memory is an estimate that has {checked}",
        ],
    }
