"""What a run says about its own size and settings, and what to change when it does not fit."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace

import psutil
import torch

from zerotune import console
from zerotune.engine.runner import Runner
from zerotune.errors import UserError, ZerotuneError
from zerotune.model.shape import Shape
from zerotune.options import conflicts, deepspeed_json
from zerotune.plan import host, memory, speed
from zerotune.plan.choices import busier_batch, settle
from zerotune.plan.dry_run import dry_run
from zerotune.plan.scenario import Scenario
from zerotune.run.job import Job

_MOST_RANKS = 1024
_SLOW_CPU = 30e9
"""FLOPs per second, for bounding how many timed saves a CPU run makes."""
_WORTH_ADVISING = 0.97
"""After running out of memory, a change is advised only if the plan's peak falls below this share."""


def _on_ranks(scenario: Scenario, count: int) -> Scenario:
    return replace(scenario, settings=replace(scenario.settings, ranks=count))


def _with_other_options(job: Job, scenario: Scenario, **values: object) -> Scenario:
    """For options that change which weights train, and so what the layers save."""
    scenario, config = scenario.with_options(**values), job.blueprint.config
    tried = dry_run(config, scenario.options, job.corpus.longest, measures=job.device.is_gpu)
    return replace(scenario, shape=Shape.of(config, scenario.options), dry_run=tried)


def _savings(job: Job, scenario: Scenario) -> Iterator[list[tuple[str, Scenario]]]:
    """The ways to need less memory that this run can take, each from mild to drastic. The last two change the maths."""
    options, json, on_gpu = scenario.options, scenario.settings.deepspeed, scenario.device.is_gpu
    counts = (1 << power for power in range(scenario.ranks.bit_length(), _MOST_RANKS.bit_length()))
    yield [(f"on {count} ranks", _on_ranks(scenario, count)) for count in counts if on_gpu]
    allowed = {
        "zero3": json.stage < 3,
        "zero3_offload": on_gpu and options.optimizer != "adamw_8bit",
        "zero3_offload_params": on_gpu and options.optimizer != "adamw_8bit" and not options.load_in_4bit,
    }
    configs = {name: deepspeed_json.read(name, scenario.ranks) for name in allowed if allowed[name]}
    yield [
        (f"--deepspeed_config {name}", replace(scenario, settings=replace(scenario.settings, deepspeed=config)))
        for name, config in configs.items()
    ]
    if options.optimizer == "adamw" and not json.offloads("optimizer"):
        yield [("--optimizer adamw_8bit", scenario.with_options(optimizer="adamw_8bit"))]
    lora = {} if options.adapted else {"lora_r": 16, "trainable": None}
    changes = {"--lora_r 16": lora} if lora else {}
    if not options.load_in_4bit and not json.offloads("param"):
        changes[" ".join([*changes, "--load_in_4bit"])] = lora | {"load_in_4bit": True}
    with contextlib.suppress(UserError):  # peft cannot adapt every model.
        yield [(flags, _with_other_options(job, scenario, **values)) for flags, values in changes.items()]


def what_would_fit(job: Job) -> Iterator[str]:
    """Changes that are each enough on their own, by the plan; those that keep the maths come first."""
    asked = replace(job.scenario, settings=job.asked)
    frugal = asked.with_options(micro_batch_tokens=None, gradient_checkpointing="all")

    def with_lead(flags: str, changed: Scenario) -> str | None:
        """The user's own budget and checkpointing are overridden only where the change does not fit with them."""
        own = {name: getattr(asked.options, name) for name in ("micro_batch_tokens", "gradient_checkpointing")}
        if flags and memory.fits(settle(changed.with_options(**own))):
            return flags
        if not memory.fits(settled := settle(changed)):
            return None
        return f"--gradient_checkpointing all --micro_batch_tokens {settled.budget} {flags}".strip()

    if enough := with_lead("", frugal):
        yield enough
        return
    for changes in _savings(job, frugal):
        yield from itertools.islice(filter(None, itertools.starmap(with_lead, changes)), 1)


def _ways_out(job: Job) -> str:
    return "; or ".join(what_would_fit(job)) or "a lower --max_length, or a device with more memory"


def _ways_down(job: Job) -> Iterator[str]:
    """For a run that the plan wrongly expected to fit: only the changes that lower what it holds."""
    scenario, layers = job.scenario, job.blueprint.shape.layers
    if scenario.options.checkpointed_layers < layers:
        yield "--gradient_checkpointing all"
    half = max(1, round(min(scenario.budget, scenario.micro_batch) / 2))
    # An example runs whole, so past the longest one only truncating makes a micro-batch smaller.
    if scenario.micro_batch > scenario.load.longest:
        yield f"--micro_batch_tokens {half}"
    else:
        yield f"a lower --max_length (the longest example has {scenario.data.longest:,} tokens)"
    limit = _WORTH_ADVISING * memory.footprint(scenario).peak
    for changes in _savings(job, scenario):
        yield from itertools.islice((flags for flags, changed in changes if memory.footprint(changed).peak < limit), 1)


def disk_needed(job: Job) -> int:
    scenario, schedule = job.scenario, job.schedule
    slowest = speed.step_seconds(scenario, speed.approximate_work(scenario), None if job.device.is_gpu else _SLOW_CPU)
    return host.disk_bytes(scenario, schedule.total, schedule.steps_per_epoch, schedule.total * slowest[1])


def _about_idling(job: Job) -> None:
    scenario, batch_size = job.scenario, job.settings.options.batch_size
    if job.device.is_gpu and (busier := busier_batch(replace(scenario, settings=job.asked))):
        console.notice(
            f"--batch_size {batch_size} gives each GPU about {scenario.data.step_tokens.mean() / scenario.ranks:,.0f} "
            f"tokens per step, which leaves it mostly idle. --batch_size {busier[0]} would train about "
            f"{busier[1]:.1f} times as many tokens per second, in fewer steps, so it changes the result"
        )
    elif batch_size < scenario.ranks:
        console.notice(
            f"--batch_size {batch_size} leaves {scenario.ranks - batch_size} of the {scenario.ranks} ranks idle in "
            f"every step; --batch_size {scenario.ranks} would give each an example"
        )


def _about_room(job: Job, is_here: bool) -> None:
    scenario, size = job.scenario, console.size
    if (peak := memory.footprint(scenario).peak) > job.device.memory:
        console.notice(
            f"this run needs about {size(peak)} per rank, of {size(job.device.memory)}. "
            f"What would fit: {_ways_out(job)}"
        )
    needed, total = host.memory_bytes(scenario), psutil.virtual_memory().total
    if is_here and job.device.is_gpu and needed > total:
        console.notice(f"this run needs about {size(needed)} of host memory per node, and this one has {size(total)}")
    if (needed := disk_needed(job)) > (free := host.room_on_disk(job.settings.output)):
        console.notice(
            f"checkpoints and the export need up to {size(needed)}, and the disk of {job.settings.output} has "
            f"{size(free)} free. Choose another --output_dir"
            + (", or lower --keep_checkpoints" if scenario.options.keep_checkpoints > 1 else "")
        )


def before_loading(job: Job, is_here: bool = True) -> None:
    """The notices that need no weights. `is_here` says whether the job is for this machine."""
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
    _about_idling(job)
    _about_room(job, is_here)


def announce(job: Job, runner: Runner) -> None:
    options, shape, ranks = job.settings.options, job.blueprint.shape, runner.ranks.count
    console.say(
        f"Model: {options.model_name}: {shape.parameters:,} parameters, {runner.scorer.trainable:,} trainable; "
        f"{runner.scorer.path}"
    )
    console.say(
        f"Run: {job.schedule.total:,} steps, batch size {options.batch_size}, on {ranks} x {job.device.name}, "
        f"ZeRO-{runner.engine.zero_optimization_stage()}, {options.precision}; "
        f"learning rate {options.learning_rate:g}; {options.micro_batch_tokens:,} tokens per micro-batch; "
        f"gradient checkpointing on {options.gradient_checkpointing} of {shape.layers} layers"
    )


@contextlib.contextmanager
def on_out_of_memory(job: Job) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)):
            raise
        footprint = memory.footprint(job.scenario)
        advice = "; or ".join(_ways_down(job)) if memory.fits(job.scenario) else _ways_out(job)
        parts = ", ".join(f"{name} {console.size(size)}" for name, size in footprint.parts.items())
        raise ZerotuneError(
            f"out of memory (planned: {parts}). Try {advice}. `zerotune plan` shows what a change saves."
        ) from None
