"""What a run says about its own size and settings."""

import contextlib
import importlib.util
from collections.abc import Iterator

import torch

from zerotune import console
from zerotune.checkpoint import upload
from zerotune.engine.build import LoadedModel
from zerotune.engine.optimizer import asked_warmup, warmup_of_run
from zerotune.errors import UserError, ZerotuneError, is_out_of_memory
from zerotune.model.source.weights import BNB_4BIT, stored_format
from zerotune.model.tower_sizes import TowerSizes
from zerotune.options.sections import Data
from zerotune.packing.overlap import in_words
from zerotune.planning import host, long_context, memory, recipe_notes, room, speed, vision
from zerotune.planning.choices import PREFIXES_PER_BUDGET, busier_batch
from zerotune.planning.fitting import Change, what_would_fit, what_would_lower
from zerotune.planning.job import Job
from zerotune.planning.packed_sample import PackedSample
from zerotune.planning.scenario import Scenario
from zerotune.settings import conflicts

WITHOUT_OPTIMIZER_STATE = (
    "a resume keeps the weights, the step, the learning rate schedule and the order of the data, but the optimizer's "
    "moments start again from zero, so the result differs from an uninterrupted run's"
)
_WORTH_A_NOTICE = 1.25
"""Sharing that is lost gets a notice if this many times as many tokens are computed."""
_LAST_RESORT = "a device with more memory, or a smaller model"
_NEED_EVAL_EXAMPLES = ("keep_best", "early_stopping_patience", "eval_steps", "eval_epochs")


def _ways_out(changes: list[Change]) -> str:
    ways = []
    for words, changed in changes:
        offloads = changed.device.is_gpu and memory.footprint(changed).host
        if offloads:
            ways.append(f"{words}, with {console.size(host.memory_bytes(changed))} of host memory")
        else:
            ways.append(words)
    return "; or ".join(ways) or _LAST_RESORT


def _about_idling(job: Job) -> None:
    scenario = job.scenario
    batch_size = job.settings.general.batch_size
    if job.device.is_gpu and (busier := busier_batch(scenario)):
        larger_batch_size, speedup = busier
        tokens = scenario.load.tokens
        console.notice(
            f"--batch_size {batch_size} gives each GPU about {tokens:,.0f} "
            f"tokens per step, which leaves it mostly idle. --batch_size {larger_batch_size} would train about "
            f"{speedup:.1f} times as many tokens per second. It takes fewer steps, so the result changes, and "
            "the learning rate may need raising"
        )
    elif batch_size < scenario.ranks <= scenario.data.examples and scenario.execution.ranks_per_row == 1:
        console.notice(
            f"--batch_size {batch_size} leaves {scenario.ranks - batch_size} of the {scenario.ranks} ranks without "
            f"an example in every step; --batch_size {scenario.ranks} would give each one"
        )


def _too_large(job: Job, changes: list[Change]) -> str:
    return (
        f"this run needs about {console.size(memory.footprint(job.scenario).peak)} per rank, and "
        f"{console.size(memory.USABLE * job.device.memory)} of {console.size(job.device.memory)} can be relied on. "
        f"What would fit: {_ways_out(changes)}"
    )


def about_device_memory(job: Job, changes: list[Change]) -> None:
    """Give a notice if the run does not fit the device, with the `changes` that would make it fit."""
    if not memory.fits(job.scenario):
        console.notice(_too_large(job, changes))


def refuse_if_too_large(job: Job) -> None:
    """Raise a UserError unless the run fits. Otherwise it might fail only hours later, on its longest example."""
    if not memory.fits(job.scenario):
        raise UserError(
            f"{_too_large(job, what_would_fit(job))}. Its longest sequence has {job.corpus.longest:,} tokens. "
            "To try it anyway, pass --check_memory false."
        )
    if not long_context.has_host_memory(job.scenario):
        raise UserError(
            f"this run offloads activations, and so needs about {console.size(host.memory_bytes(job.scenario))} of "
            f"host memory per node. This one has {console.size(job.device.host_memory or 0)}. Ask for a job with more "
            "of it or with more GPUs, or lower --max_length. To try it anyway, pass --check_memory false."
        )


def _about_the_warmup(job: Job) -> None:
    spec = job.settings.optimizer_spec
    total = job.order.total
    asked = asked_warmup(spec, total)
    if asked <= total or job.settings.benchmarking.is_on:
        return
    problem = f"the warm-up of {asked:,} steps is longer than the run's {total:,}"
    if spec.shortens_warmup:
        console.notice(f"{problem}, so it is shortened to {warmup_of_run(spec, total):,}")
    else:
        console.notice(f"{problem}, so the learning rate never reaches its peak (--shorten_warmup would shorten it)")


def _about_quantizing(scenario: Scenario) -> None:
    quantized = scenario.quantized
    if scenario.spec.load_in_4bit and quantized < scenario.sizes.layer_matrix_parameters / 2:
        console.notice(
            f"--load_in_4bit quantizes only {quantized / scenario.sizes.parameters:.0%} of this model's weights, those "
            f"of its linear modules. The rest, such as fused experts, stay in {scenario.execution.precision}"
        )


def _about_the_model(job: Job) -> None:
    sizes = job.setup.sizes
    spec = job.setup.spec
    stored = stored_format(job.setup.config)
    stays_quantized = stored == BNB_4BIT and spec.load_in_4bit
    if stored and not spec.random_init and not stays_quantized:
        console.notice(f"{spec.name} is stored in {stored}, so it is dequantized as it loads, and is exported that way")
    if sizes.skipped_targets:
        console.notice(f"--lora_targets: this model has no {' or '.join(sizes.skipped_targets)} that can be adapted")
    if sizes.tower and job.scenario.data.images and not sizes.tower.probes:
        console.notice(
            "this model's vision tower cannot run without its weights, so the plan, the balance among the ranks and "
            "the reported FLOPs leave out its activations and its work"
        )
    missing = [package for module, package in sizes.kernel_packages if not importlib.util.find_spec(module)]
    if missing and job.device.is_gpu:
        console.notice(
            "this model's recurrent layers run in plain PyTorch, which on a GPU is much slower than their kernels: "
            f"pip install {' '.join(missing)}"
        )


def _about_experts(scenario: Scenario) -> None:
    launches = speed.expert_launches(scenario)
    if launches:
        console.notice(
            f"PyTorch has no grouped matmul for {scenario.execution.precision} on the {scenario.device.name}, so each "
            f"layer of experts takes {launches:,} matmuls per pass and waits for the GPU. Large micro-batches suffer "
            "least. It has one for bf16 on the H100, H200 and B200"
        )


def _saves_much_less(fraction: float, than: float) -> bool:
    """Whether sharing this fraction of the tokens leaves many more to compute than sharing the other."""
    return 1 - fraction >= _WORTH_A_NOTICE * (1 - than)


def _about_sharing(job: Job) -> None:
    """Say what keeps a run from the sharing that its data allows."""
    scenario = job.scenario
    possible = scenario.data.overlap.shared_fraction
    if not scenario.execution.shares_prefixes or not _saves_much_less(0, than=possible) or not memory.fits(scenario):
        return
    if scenario.is_padded:
        console.notice(f"prefix sharing would save {possible:.0%} of the tokens, but the padded layout shares nothing")
        return
    # The budget to advise is rounded up to a power of two.
    larger_budget = 1 << (PREFIXES_PER_BUDGET * scenario.data.longest - 1).bit_length()
    saved = PackedSample.of(job, "tree", scenario.budget).shared_fraction
    saved_if_larger = PackedSample.of(job, "tree", larger_budget).shared_fraction
    if _saves_much_less(saved, than=saved_if_larger):
        console.notice(
            f"prefix sharing saves {saved:.0%} of the tokens at a token budget of {scenario.budget:,}. "
            f"If memory allows, --micro_batch_tokens {larger_budget} would save {saved_if_larger:.0%}"
        )
    elif _saves_much_less(saved, than=possible):
        console.notice(
            f"prefix sharing saves {saved:.0%} of the tokens and not {possible:.0%}, because each micro-batch has few "
            "examples. More of them per rank, with a larger --batch_size, would save more, but change the result"
        )


def _about_the_tools(job: Job) -> None:
    settings = job.settings
    for name in sorted(settings.logging.trackers):
        if not importlib.util.find_spec(name):
            console.notice(
                f"--report_to {name} has no effect, because it is not installed: pip install 'zerotune[{name}]'"
            )
    if settings.saving.push_to_hub and not settings.benchmarking.is_on and not upload.has_token():
        console.notice(f"{upload.NO_TOKEN} Until then, the result is only saved in {settings.output}")
    if len(job.corpus.eval) == 0:
        for name in _NEED_EVAL_EXAMPLES:
            if settings.values[name]:
                console.notice(f"--{name} has no effect, because there are no eval examples (see --eval_dataset)")


def _about_the_options(job: Job) -> None:
    """Say where the options and the DeepSpeed config disagree, and which options have no effect."""
    settings = job.settings
    json = settings.deepspeed
    if "dataset_name" not in settings.given and settings.data.dataset_name == Data().dataset_name:
        console.notice(
            f"there is no --dataset_name, so the run trains on {settings.data.dataset_name[0]}, whose license "
            "forbids commercial use"
        )
    if json.stage == 0:
        console.notice(f"{json.file} asks for no ZeRO stage; stage 1 runs, which computes the same in less memory")
    for name, value in json.options.items():
        used = settings.values[name]
        used_as_json = list(used) if isinstance(used, tuple) else used
        if used_as_json != value:
            console.notice(f"--{name} {used} overrides {value} from {json.file}")
    for name in json.replaced:
        console.notice(f"--{name} {settings.values[name]} replaces the {name.removeprefix('lr_')} in {json.file}")
    for name in conflicts.ignored(settings):
        console.notice(f"--{name} has no effect: this run's loss does not read it")
    cap = settings.examples_per_micro_batch
    if cap and cap * settings.ranks < settings.general.batch_size:
        console.notice(
            f"{json.file} caps a micro-batch at {cap} examples; "
            'its batch keys as "auto" would let the token budget decide'
        )


def _about_the_device(job: Job) -> None:
    if job.device.has_bf16 and job.setup.execution.precision == "fp32":
        console.notice("fp32 matmuls run as TF32, with 10 bits of precision (NVIDIA_TF32_OVERRIDE=0 turns that off)")
    if job.setup.execution.fp8 and not job.device.is_gpu:
        console.notice("a CPU has no fp8 matmul, so --fp8 is emulated: it rounds as on a GPU, and is slower than fp32")
    samples_here = job.scenario.sampling and not job.scenario.has_server
    if samples_here and not job.setup.execution.sampling_room.gathers:
        ways_out = "More ranks" if job.setup.spec.uses_lora else "LoRA or more ranks"
        console.notice(
            "the whole model does not fit on one device while it samples, so each token gathers the weights again, "
            f"which is very slow. {ways_out} would leave more room"
        )


def _about_offloading(job: Job) -> None:
    execution = job.setup.execution
    if execution.offloaded_above is None:
        return
    if not execution.checkpointed_layers:
        console.notice("--activation_offloading has no effect, because no layer has gradient checkpointing")
    elif not job.device.is_gpu:
        console.notice("--activation_offloading saves no memory on a CPU")


def before_loading(job: Job) -> None:
    """Give the other notices that need no weights."""
    _about_the_options(job)
    _about_the_warmup(job)
    _about_the_device(job)
    recipe_notes.give(job)
    _about_the_tools(job)
    _about_the_model(job)
    _about_quantizing(job.scenario)
    _about_experts(job.scenario)
    _about_offloading(job)
    _about_idling(job)
    _about_sharing(job)
    if job.settings.saving.save_only_model and not job.settings.benchmarking.is_on:
        console.notice(f"with --save_only_model, {WITHOUT_OPTIMIZER_STATE}")
    room.give_notice(job)


def tower_in_words(tower: TowerSizes) -> str:
    """Its size, and whether it trains."""
    if tower.trains:
        return f"{tower.parameters:,} of the model's parameters, trained"
    return f"{tower.parameters:,} more parameters, frozen and whole on each rank (see --train_vision)"


def announce(job: Job, loaded: LoadedModel) -> None:
    """Print the lines that describe the model and the run."""
    runner = loaded.runner
    execution = job.setup.execution
    sizes = job.setup.sizes
    ranks = runner.ranks.count
    precision: str = execution.precision
    if execution.fp8:
        precision += " with fp8 matmuls"
    console.say(
        f"Model: {job.setup.spec.name}: {sizes.parameters:,} parameters, {runner.model.trainable:,} trainable; "
        f"{runner.model.path}"
    )
    if sizes.tower:
        console.say(f"Vision tower: {tower_in_words(sizes.tower)}")
    if unloaded := sizes.tower_parameters - vision.frozen_parameters(sizes):
        console.say(f"Towers: {unloaded:,} more parameters are not loaded, and are exported unchanged")
    if sizes.adapted:
        console.say(f"Adapter: LoRA on {sizes.adapted}")
    console.say(f"Kernels: {console.pairs(loaded.kernels)}")
    if runner.training_engine.stage < job.settings.deepspeed.stage:
        console.say("Frozen weights: whole on each rank, so only what trains is sharded (see --shard_frozen_weights)")
    console.say(
        f"Run: {console.counted(job.order.total, 'step')}, batch size {job.order.batch_size}, "
        f"on {ranks} x {job.device.name}, ZeRO-{runner.training_engine.stage}, {precision}; "
        f"learning rate {job.settings.optimizer_spec.learning_rate:g}; {execution.token_budget:,} tokens per "
        "micro-batch; "
        f"gradient checkpointing on {runner.model.path.checkpointed_layers} of {sizes.layers} layers"
    )
    division = runner.model.path.division  # The self-check may have kept the rows whole.
    measures = long_context.in_words(job.scenario.with_execution(ranks_per_row=division.ranks_per_row))
    if measures:
        console.say(f"Long context: {'; '.join(measures)}")
    if runner.model.path.layout == "tree":
        sample = PackedSample.of(job, "tree", execution.token_budget)
        console.say(f"Prefix sharing: {in_words(sample.shared_fraction)}")


@contextlib.contextmanager
def on_out_of_memory(job: Job) -> Iterator[None]:
    """Turn running out of memory in this block into a message that says what to change."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ZerotuneError) or not is_out_of_memory(error):
            raise
        is_device_error = isinstance(error, torch.OutOfMemoryError) or "CUDA" in str(error)
        if job.device.is_gpu and not is_device_error:
            raise ZerotuneError(
                f"out of host memory (planned: {console.size(host.memory_bytes(job.scenario))} per node). Try a job "
                "with more of it, fewer ranks per node, or a DeepSpeed config without offloading."
            ) from None
        footprint = memory.footprint(job.scenario)
        if memory.fits(job.scenario):
            # The plan was wrong, so it cannot say what would fit, but only what needs less.
            changes = what_would_lower(job)
            advice = "; or ".join(changes)
        else:
            advice = _ways_out(what_would_fit(job))
        parts = ", ".join(f"{name} {console.size(size)}" for name, size in footprint.parts.items())
        raise ZerotuneError(
            f"out of memory (planned: {parts}). Try {advice or _LAST_RESORT}. "
            "`zerotune plan` shows what a change saves."
        ) from None
