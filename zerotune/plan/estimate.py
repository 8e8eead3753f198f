"""What a run will cost, from the model's config and the real data."""

from zerotune.formats import Json
from zerotune.plan import host, memory, room, speed
from zerotune.plan.fitting import Change
from zerotune.plan.job import Job
from zerotune.plan.packed_sample import PackedSample
from zerotune.plan.scenario import Scenario

FORMAT_VERSION = 1


def _extra_passes(job: Job) -> float:
    """Forward passes without gradients, for each training pass."""
    needs, order = job.objective.needs, job.order
    others = sum(sizes.active_parameters for sizes in job.scenario.others) / max(1, job.setup.sizes.active_parameters)
    is_own_reference = needs.reference and not needs.reference_model
    if needs.samples:  # Without LoRA, a copy of the starting model is among the others.
        return others + (is_own_reference and job.setup.spec.uses_lora)
    return needs.inference_passes + (is_own_reference + others) * min(1, order.steps_per_epoch / order.total)


def _total_tokens(job: Job) -> int:
    order, lengths = job.order, job.corpus.pool.sizes("tokens")
    epochs, rest = divmod(order.total, order.steps_per_epoch)
    last_epoch = order.steps(epochs * order.steps_per_epoch) if rest else ()
    return epochs * int(lengths[job.corpus.train].sum()) + sum(int(lengths[step.keys].sum()) for step in last_epoch)


def _costs(changed: Scenario, matmul_throughput: float) -> Json:
    """The host memory and the speed of a change that would make the run fit."""
    seconds = speed.step_seconds(changed, speed.approximate_work(changed), matmul_throughput)
    rates = changed.data.step_tokens.mean() / seconds[::-1]
    return {"host_memory_bytes": host.memory_bytes(changed), "tokens_per_second": rates.tolist()}


def estimate(job: Job, matmul_throughput: float, notes: list[str], changes: list[Change]) -> Json:
    """What `zerotune plan --json` prints. Each range is [low, high]."""
    scenario, execution, sizes, steps = job.scenario, job.setup.execution, job.setup.sizes, job.order.total
    footprint, tokens = memory.footprint(scenario), _total_tokens(job)
    work, shared_fraction = PackedSample.of(job, scenario.layout, scenario.budget)
    seconds = steps * speed.step_seconds(scenario, work, matmul_throughput, _extra_passes(job))
    seconds += steps * speed.sampling_seconds(scenario, matmul_throughput)
    checked = "rehearsed without a GPU, and not measured on one" if job.device.is_gpu else "checked against CPU runs"
    return {
        "format_version": FORMAT_VERSION,
        "device": job.device.name,
        "ranks": scenario.ranks,
        "precision": execution.precision,
        "layout": "padded" if scenario.is_padded else "packed",
        "micro_batch_tokens": execution.token_budget,
        "longest_example_tokens": scenario.data.longest,
        "gradient_checkpointing": execution.checkpointed_layers,
        "zero_stage": scenario.zero["stage"],
        "layers": sizes.layers,
        "parameters": sizes.parameters,
        "trainable_parameters": sizes.trainable,
        "peak_memory_bytes": footprint.peak,
        "memory_bytes": footprint.parts,
        "peak_moment": footprint.moment,
        "device_memory_bytes": job.device.memory,
        "fits": memory.fits(scenario),
        "would_fit": [change.words for change in changes],
        "would_fit_costs": {words: _costs(changed, matmul_throughput) for words, changed in changes},
        "host_memory_bytes": host.memory_bytes(scenario),
        "checkpoint_bytes": host.checkpoint_bytes(scenario),
        "disk_bytes": room.disk_needed(job, scenario),
        "free_disk_bytes": host.room_on_disk(job.settings.output),
        "steps": steps,
        "tokens": tokens,
        "shared_fraction": shared_fraction,
        "micro_batches_per_step": work.micro_batches,
        "communication_bytes_per_step": int(speed.traffic(scenario, work.micro_batches)),
        "seconds": seconds.tolist(),
        "tokens_per_second": (tokens / seconds[::-1]).tolist(),
        "gpu_hours": (seconds / 3600 * scenario.ranks * job.device.is_gpu).tolist(),
        "notes": notes,
        "assumptions": [
            *speed.assumptions(scenario, matmul_throughput),
            "loading, evaluating, answering --sample_prompts and saving are not counted in the time",
            f"the memory estimate has been {checked}",
        ],
    }
