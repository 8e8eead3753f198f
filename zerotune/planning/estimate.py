"""What a run will cost, from the model's config and the real data."""

from zerotune.formats import Json
from zerotune.planning import host, long_context, memory, room, speed
from zerotune.planning.advice import tower_in_words
from zerotune.planning.fitting import Change
from zerotune.planning.job import Job
from zerotune.planning.packed_sample import PackedSample
from zerotune.planning.scenario import Scenario

FORMAT_VERSION = 1
_SECONDS_PER_HOUR = 3600


def _extra_passes(job: Job) -> float:
    """Forward passes without gradients, for each training pass."""
    needs = job.objective.needs
    # Another model's pass is weighed by its size, relative to the model that trains.
    other_parameters = sum(sizes.active_parameters for sizes in job.scenario.others)
    passes = other_parameters / max(1, job.setup.sizes.active_parameters)
    is_own_reference = needs.reference and not needs.reference_model
    if job.scenario.keeps_others:
        # Without LoRA, a copy of the starting model is among the others.
        if is_own_reference and job.setup.spec.uses_lora:
            passes += 1
        return passes + needs.inference_passes
    if is_own_reference:
        passes += 1
    # Frozen outputs are cached, so only the first epoch computes them.
    first_epoch_fraction = min(1, job.order.steps_per_epoch / job.order.total)
    return needs.inference_passes + passes * first_epoch_fraction


def _total_tokens(job: Job) -> int:
    order = job.order
    lengths = job.corpus.pool.sizes("tokens")
    whole_epochs, remaining_steps = divmod(order.total, order.steps_per_epoch)
    tokens = whole_epochs * int(lengths[job.corpus.train].sum())
    if remaining_steps:
        for step in order.steps(whole_epochs * order.steps_per_epoch):
            tokens += int(lengths[step.keys].sum())
    return tokens


def _costs(changed: Scenario, matmul_throughput: float) -> Json:
    """The host memory and the speed of a change that would make the run fit."""
    seconds = speed.step_seconds(changed, speed.approximate_work(changed), matmul_throughput)
    with_room = changed.with_execution(sampling_room=memory.sampling_room(changed))
    seconds += speed.sampling_seconds(with_room, matmul_throughput)
    # The longest time gives the lowest throughput, so the range is reversed.
    throughput = changed.data.step_tokens.mean() / seconds[::-1]
    return {"host_memory_bytes": host.memory_bytes(changed), "tokens_per_second": throughput.tolist()}


def _vision_tower(scenario: Scenario) -> Json | None:
    tower = scenario.sizes.tower
    if not tower:
        return None
    largest = scenario.data.images.largest if scenario.data.images else 0
    return {
        "parameters": tower.parameters,
        "trains": tower.trains,
        "largest_image_tokens": largest,
        "largest_image_flops": tower.flops(largest),
        "in_words": tower_in_words(tower),
    }


def estimate(job: Job, matmul_throughput: float, notes: list[str], changes: list[Change]) -> Json:
    """What `zerotune plan --json` prints. Each range is [low, high]."""
    scenario = job.scenario
    execution = job.setup.execution
    sizes = job.setup.sizes
    steps = job.order.total
    footprint = memory.footprint(scenario)
    tokens = _total_tokens(job)
    work, shared_fraction = PackedSample.of(job, scenario.layout, scenario.budget)
    seconds = steps * speed.step_seconds(scenario, work, matmul_throughput, _extra_passes(job))
    seconds += steps * speed.sampling_seconds(scenario, matmul_throughput)
    if job.device.is_gpu:
        gpus = scenario.ranks
        checked = "simulated without a GPU, and not measured on one"
    else:
        gpus = 0
        checked = "checked against CPU runs"
    return {
        "format_version": FORMAT_VERSION,
        "device": job.device.name,
        "ranks": scenario.ranks,
        "precision": execution.precision,
        "layout": "padded" if scenario.is_padded else "packed",
        "micro_batch_tokens": execution.token_budget,
        "longest_example_tokens": scenario.data.longest,
        "gradient_checkpointing": execution.checkpointed_layers,
        "mlp_tile_tokens": execution.mlp_tile_tokens,
        "activation_offloading": execution.offloaded_above is not None,
        "sequence_parallel": execution.ranks_per_row,
        "long_context": long_context.in_words(scenario),
        "zero_stage": scenario.zero["stage"],
        "layers": sizes.layers,
        "parameters": sizes.parameters,
        "trainable_parameters": sizes.trainable,
        "vision_tower": _vision_tower(scenario),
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
        "communication_bytes_per_step": int(speed.traffic(scenario, work.micro_batches) + speed.exchanged(scenario)),
        "seconds": seconds.tolist(),
        "tokens_per_second": (tokens / seconds[::-1]).tolist(),
        "gpu_hours": (seconds / _SECONDS_PER_HOUR * gpus).tolist(),
        "notes": notes,
        "assumptions": [
            *speed.assumptions(scenario, matmul_throughput),
            "loading, evaluating, answering --sample_prompts and saving are not counted in the time",
            f"the memory estimate has been {checked}",
        ],
    }
