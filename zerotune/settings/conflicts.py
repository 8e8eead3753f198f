"""Options that are each valid but cannot work together. All conflicts are reported at once."""

import importlib.util
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from zerotune import objectives
from zerotune.data.chat import sources
from zerotune.errors import UserError
from zerotune.objectives.base import Needs, Unused
from zerotune.options.fields import rules
from zerotune.options.sections import KERNELS, NEW_LORA, TRACKERS, Data
from zerotune.settings import schema
from zerotune.settings.values import Settings

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MOST_STREAMED_SOURCES = 64
_APPLIES_IF: dict[str, Callable[[Needs], bool]] = {
    "sample_prompts": lambda needs: not needs.has_score_head,
    "desirable_share": lambda needs: needs.data.answers == "labelled",
    "undesirable_share": lambda needs: needs.data.answers == "labelled",
    # A text to classify gets only the tokens that transformers' pipeline gives it.
    **dict.fromkeys(
        ("apply_chat_template", "system_prompt", "max_prompt_length"),
        lambda needs: "classification" not in needs.data.kinds,
    ),
}
"""The shared options that only some objectives can use."""


def _is_changed(settings: Settings, name: str) -> bool:
    return name in settings.given and not schema.is_a_default(name, settings.values[name])


def _objectives_by_option() -> dict[str, list[str]]:
    """For each option that depends on the objective, the objectives that use it."""
    users: dict[str, list[str]] = {name: [] for name in _APPLIES_IF}
    for kind in objectives.REGISTERED.values():
        needs = kind(kind.Options()).needs
        shared = [name for name, applies in _APPLIES_IF.items() if applies(needs)]
        for name in (*kind.Options.model_fields, *shared):
            users.setdefault(name, []).append(kind.name)
    return users


def unused(settings: Settings) -> dict[str, Unused]:
    """The options that have no effect with the run's objective. It is empty while the objective is not known."""
    running = settings.objective_name
    if running is None:
        return {}
    users = _objectives_by_option()
    found = settings.make_objective().unused_options()
    fields = schema.all_fields()
    for name, names in users.items():
        if running not in names:
            reason = f"is for --objective {' or '.join(names)}, and this run is {running}"
            found[name] = Unused(reason, "notice" if rules(fields[name]).is_lenient else "error")
    return found


def ignored(settings: Settings) -> list[str]:
    """The options that were set and have no effect, but are worth only a notice."""
    names = []
    for name, why in unused(settings).items():
        if why.severity == "notice" and _is_changed(settings, name):
            names.append(name)
    return names


def _may_be_an_adapter(model: str | None) -> bool:
    """A folder without a model's config may be an adapter, or a run that made one. This is checked again later."""
    return model is not None and os.path.isdir(model) and not (Path(model) / "config.json").exists()


def _adapters(settings: Settings) -> Iterator[str]:
    adapters = settings.adapters
    changed = [name for name in NEW_LORA if _is_changed(settings, name)]
    if adapters.load_lora_from:
        for name in changed:
            yield f"--{name} is set by the adapter of --load_lora_from. Leave it out."
    if not adapters.uses_lora:
        if _is_changed(settings, "load_in_4bit") and not _may_be_an_adapter(settings.model.model_name):
            changed.append("load_in_4bit")
        for name in changed:
            yield f"--{name} needs LoRA. Add --lora_r 16."
    if adapters.uses_lora and settings.model.trainable:
        yield "--trainable cannot be used with LoRA. Choose the adapted modules with --lora_targets."
    if adapters.load_in_4bit and settings.model.random_init:
        yield "--load_in_4bit quantizes stored weights, so it cannot be used with --random_init."
    if adapters.load_in_4bit and settings.deepspeed.offloads("param"):
        yield (
            f"--load_in_4bit cannot be used with offload_param in {settings.deepspeed.file}. Use "
            "--deepspeed_config zero3."
        )
    quantizes = adapters.load_in_4bit or settings.optimizer.optimizer == "adamw_8bit"
    if quantizes and not importlib.util.find_spec("bitsandbytes"):
        yield "--load_in_4bit and --optimizer adamw_8bit need bitsandbytes: pip install bitsandbytes."


def _optimizer(settings: Settings) -> Iterator[str]:
    options = settings.optimizer
    json = settings.deepspeed
    if options.warmup >= 1 and options.warmup % 1:
        yield f"--warmup {options.warmup} is neither a fraction below 1 nor a whole number of steps."
    peak = options.learning_rate
    if settings.needs:  # The default learning rate is known only once the objective is.
        peak = settings.optimizer_spec.learning_rate
    if peak is not None and options.min_lr > peak:
        yield f"--min_lr {options.min_lr} is above --learning_rate {peak}."
    if json.scheduler and options.min_lr:
        yield f"--min_lr does not apply to the scheduler in {json.file}. Add --lr_scheduler to replace that one."
    if options.optimizer == "adamw_8bit" and json.offloads("optimizer"):
        yield f"--optimizer adamw_8bit cannot be used with offload_optimizer in {json.file}. Choose one of them."


def _speed(settings: Settings) -> Iterator[str]:
    speed = settings.speed
    json = settings.deepspeed
    if speed.layout == "padded" and speed.attention == "flash":
        yield "--attention flash works on packed rows, so it cannot be used with --layout padded."
    for name in sorted(set(speed.disable_kernels) - set(KERNELS)):
        yield f"--disable_kernels {name} is unknown. Choose among {', '.join(KERNELS)}."
    if speed.shard_frozen_weights == "true" and json.stage != 3:
        yield f"--shard_frozen_weights true needs ZeRO stage 3, and {json.file} has stage {json.stage}."
    if speed.shard_frozen_weights == "false" and json.offloads("param"):
        yield (
            f"--shard_frozen_weights false keeps the weights on the device, so it cannot be used with offload_param in "
            f"{json.file}."
        )


def _data(data: Data) -> Iterator[str]:
    if not data.dataset_name:
        yield "--dataset_name is empty. Give a hub id, a file or a folder."
    if data.max_prompt_length and data.max_length and data.max_prompt_length >= data.max_length:
        yield (
            f"--max_prompt_length {data.max_prompt_length} leaves no room for an answer in --max_length "
            f"{data.max_length}."
        )
    if data.system_prompt is not None and data.apply_chat_template is False:
        yield "--system_prompt makes conversations of the rows, so it cannot be used with --apply_chat_template false."
    for pair in data.columns:
        if "=" not in pair:
            yield f"--columns {pair} must be OURS=THEIRS, such as prompt=question."
    if data.chat_template and sources.names_a_missing_file(data.chat_template):
        yield f"--chat_template: {data.chat_template} does not exist."
    try:
        "".encode(data.encoding)  # Unlike `codecs.lookup`, this also refuses codecs such as base64.
    except LookupError:
        yield f"--encoding {data.encoding} is unknown. Common ones are utf-8, utf-16 and cp1252."


def _streaming(settings: Settings) -> Iterator[str]:
    data = settings.data
    if not data.streaming:
        if _is_changed(settings, "shuffle_buffer"):
            yield "--shuffle_buffer needs --streaming. Without it, all examples are shuffled together."
        return
    if data.max_examples:
        yield "--max_examples reads only the rows that it uses, so it needs no --streaming. Leave one of them out."
    if len(data.dataset_name) > _MOST_STREAMED_SOURCES:
        yield f"--streaming reads up to {_MOST_STREAMED_SOURCES} sources side by side. Name the folder of the files."
    if settings.needs and settings.needs.reward_model and not settings.needs.samples:
        yield "--reward_model scores the data's answers before training, so it cannot be used with --streaming."


def check_has_an_end(settings: Settings) -> None:
    """Refuse to train on a stream for a number of epochs. Commands that do not train need no end."""
    if settings.data.streaming and settings.general.max_steps < 0 and settings.benchmarking.bench_start < 0:
        raise UserError(
            "the data is streamed and not counted, but the learning rate schedule needs the length of the run. Add "
            "--max_steps N, which trains on N times --batch_size examples."
        )


def _all(settings: Settings) -> Iterator[str]:
    general = settings.general
    saving = settings.saving
    for name, why in unused(settings).items():
        if why.severity == "error" and _is_changed(settings, name):
            yield f"--{name} {why.reason}."
    if settings.objective_name:
        yield from settings.make_objective().problems()
    yield from _adapters(settings)
    yield from _optimizer(settings)
    yield from _data(settings.data)
    yield from _streaming(settings)
    has_own_data = "dataset_name" in settings.given or settings.data.dataset_name != Data().dataset_name
    if settings.values["environment"] and not has_own_data:
        yield (
            "--environment needs a --dataset_name, whose rows are passed to reset(**row). If the environment makes "
            'its own tasks, rows such as {"seed": 1} will do.'
        )
    if settings.model.model_name is None:
        yield f"--model_name is missing. Give a hub id, such as {DEMO_MODEL}, or a folder."
    if general.max_steps == 0:
        yield "--max_steps must be 1 or more, or -1 to let --num_train_epochs decide."
    yield from _speed(settings)
    if saving.resume_from and settings.benchmarking.is_on:
        yield "--resume_from cannot be used in a benchmark or profile run, which never resumes."
    for name in ("keep_best", "early_stopping_patience"):
        if settings.values[name] and not (general.eval_steps or general.eval_epochs):
            yield f"--{name} chooses among evaluations. Add --eval_steps N or --eval_epochs N."
    for name in sorted(settings.logging.trackers - set(TRACKERS)):
        yield f"--report_to {name} is unknown. Choose among {', '.join(TRACKERS)}, or none."
    if saving.push_to_hub and not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", saving.push_to_hub, re.ASCII):
        yield f"--push_to_hub {saving.push_to_hub} is not a repository's id, such as my-name/my-model."
    # With an output folder the checkpoint may be missing: a restarted run may have rotated out the one it began from.
    if saving.resume_from and not general.output_dir and not Path(saving.resume_from).exists():
        yield f"--resume_from: {saving.resume_from} does not exist."
    for name in ("trainable", "ignore_tensors"):
        try:
            re.compile(str(settings.values[name] or ""))
        except re.error as error:
            yield f"--{name} {settings.values[name]} is not a regular expression: {error}."


def check(settings: Settings) -> None:
    """Raise a UserError that lists every conflict. Call it again once the data has chosen the objective."""
    # A dict drops repeated messages and, unlike a set, keeps their order.
    problems = dict.fromkeys(_all(settings))
    if problems:
        raise UserError("\n".join(problems))
