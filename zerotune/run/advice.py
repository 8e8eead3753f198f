"""What a run says about its own size and settings, and what to change when it does not fit."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import torch

from zerotune import console
from zerotune.engine.runner import Runner
from zerotune.errors import ZerotuneError
from zerotune.model.shape import Shape
from zerotune.options import Settings, conflicts, deepspeed_json
from zerotune.run import memory
from zerotune.run.job import Job

_MOST_RANKS = 1024


def _fits(job: Job, settings: Settings, shape: Shape | None = None) -> bool:
    return job.fits(memory.settle(settings, shape or job.blueprint.shape, job.load, job.device), shape)


def what_would_fit(job: Job) -> Iterator[str]:
    """Changes that are each enough on their own, by the plan; those that keep the maths come first."""
    frugal = job.settings.with_options(micro_batch_tokens=None, gradient_checkpointing="all")
    if _fits(job, frugal):
        budget = memory.settle(frugal, job.blueprint.shape, job.load, job.device).options.micro_batch_tokens
        yield f"--gradient_checkpointing all --micro_batch_tokens {budget}"
        return
    lead = "" if job.asked.options.gradient_checkpointing == "all" else "--gradient_checkpointing all "
    options, count = frugal.options, frugal.ranks
    while job.device.is_gpu and count < _MOST_RANKS:
        count = 1 << count.bit_length()
        if _fits(job, replace(frugal, ranks=count)):
            yield f"{lead}on {count} ranks"
            break
    may_offload = job.device.is_gpu and not options.load_in_4bit
    for name in ("zero3", "zero3_offload", "zero3_offload_params") if may_offload else ():
        if _fits(job, replace(frugal, deepspeed=deepspeed_json.read(name, frugal.ranks))):
            yield f"{lead}--deepspeed_config {name}"
            break
    if options.optimizer == "adamw" and _fits(job, frugal.with_options(optimizer="adamw_8bit")):
        yield f"{lead}--optimizer adamw_8bit"
    lora = frugal if options.adapted else frugal.with_options(lora_r=16, trainable=None)
    shape = Shape.of(job.blueprint.config, lora.options)
    flags = lead if options.adapted else f"{lead}--lora_r 16 "
    if _fits(job, lora, shape):
        yield flags.strip()
    elif _fits(job, lora.with_options(load_in_4bit=True), shape):
        yield f"{flags}--load_in_4bit"


def _ways_out(job: Job) -> str:
    return "; or ".join(what_would_fit(job)) or "a lower --max_length, or a device with more memory"


def _ways_down(job: Job) -> Iterator[str]:
    """For a run that the plan wrongly expected to fit."""
    options = job.settings.options
    yield f"--micro_batch_tokens {max(1, int(options.micro_batch_tokens or 0) // 2)}"
    if options.gradient_checkpointing != job.blueprint.shape.layers:
        yield "--gradient_checkpointing all"
    if job.device.is_gpu:
        yield "--deepspeed_config zero3_offload"
    yield "more ranks"
    if not options.adapted:
        yield "--lora_r 16"


def before_loading(job: Job) -> None:
    options, json = job.settings.options, job.settings.deepspeed
    if json.stage == 0:
        console.notice(f"{json.file} asks for no ZeRO stage; stage 1 runs, which computes the same in less memory")
    for name, value in json.options.items():
        used = getattr(options, name)
        if (list(used) if isinstance(used, tuple) else used) != value:
            console.notice(f"--{name} {used} overrides {value} from {json.file}")
    for name in json.replaced:
        console.notice(f"--{name} {getattr(options, name)} replaces the {name.removeprefix('lr_')} in {json.file}")
    for name in conflicts.unread(options):
        console.notice(f"--{name} has no effect: this run's loss does not read it")
    cap = json.example_cap(options.batch_size, job.settings.ranks)
    if cap and cap * job.settings.ranks < options.batch_size:
        console.notice(
            f"{json.file} caps a micro-batch at {cap} examples; "
            'its batch keys as "auto" would let the token budget decide'
        )
    if job.device.has_bf16 and options.precision == "fp32":
        console.notice(
            "fp32 matrix products run as TF32, with 10 bits of precision (NVIDIA_TF32_OVERRIDE=0 turns that off)"
        )
    if options.load_in_4bit:
        whole = memory.weight_bytes(job.blueprint.shape, job.settings)
        console.notice(
            f"each rank holds the whole 4-bit model, {console.size(whole)}, while it loads; ZeRO-3 then shards it"
        )
    if (peak := job.footprint().peak) > job.device.memory:
        console.notice(
            f"this run needs about {console.size(peak)} a rank, of {console.size(job.device.memory)}. "
            f"What would fit: {_ways_out(job)}"
        )


def announce(job: Job, runner: Runner) -> None:
    options, shape, ranks = job.settings.options, job.blueprint.shape, runner.ranks.count
    console.say(
        f"Model: {options.model_name}: {shape.parameters:,} parameters, {runner.scorer.trainable:,} trainable; "
        f"{runner.scorer.path}"
    )
    console.say(
        f"Run: {job.schedule.total:,} steps of {options.batch_size} on {ranks} x {job.device.name}, "
        f"ZeRO-{runner.engine.zero_optimization_stage()}, {options.precision}; rate {options.learning_rate:g}; "
        f"{options.micro_batch_tokens:,} tokens a micro-batch; "
        f"{options.gradient_checkpointing} of {shape.layers} layers recomputed"
    )


@contextlib.contextmanager
def on_out_of_memory(job: Job) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)):
            raise
        footprint = job.footprint()
        advice = "; or ".join(_ways_down(job)) if footprint.fits(job.device) else _ways_out(job)
        parts = ", ".join(f"{name} {console.size(size)}" for name, size in footprint.parts.items())
        raise ZerotuneError(
            f"out of memory (planned: {parts}). Try {advice}. `zerotune plan` shows what a change saves."
        ) from None
