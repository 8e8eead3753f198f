"""Options that are each valid and cannot work together. All of them are reported at once."""

import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path

from zerotune import plugins
from zerotune.options.schema import LOSSES, LOSSES_WITHOUT_REFERENCE, Options

_ONLY_FOR_OBJECTIVE = {
    ("dpo",): ("loss", "label_smoothing", "sft_weight"),
    ("dpo", "kto"): ("beta",),
    ("dpo", "kto", "ppo"): ("ref_model",),
    ("kto",): ("desirable_weight", "undesirable_weight", "kto_zero_baseline"),
    ("kto", "csft", "ppo"): ("desirable_share", "undesirable_share"),
    ("ppo",): ("reward_model", "ppo_gamma", "ppo_lambda", "ppo_clip", "ppo_value_weight", "ppo_kl_weight"),
    ("sft", "csft", "dpo", "kto", "ppo"): ("sample_prompts",),
}
_ONLY_FOR_LOSS = {
    "simpo_margin": ("simpo",),
    "slic_lambda": ("slic",),
    "label_smoothing": ("sigmoid", "robust", "simpo"),
    "ref_model": tuple(loss for loss in LOSSES if loss not in LOSSES_WITHOUT_REFERENCE),
}


def _changed(options: Options, name: str) -> bool:
    return bool(getattr(options, name) != Options.model_fields[name].default)


def inapplicable(options: Options) -> dict[str, str]:
    """The options that the run's objective or loss would pass over, each with the reason."""
    reasons = {
        name: f"is for --loss {' or '.join(losses)}, not {options.loss}"
        for name, losses in _ONLY_FOR_LOSS.items()
        if options.objective == "dpo" and options.loss in set(LOSSES) - set(losses)
    }
    return reasons | {
        name: f"is for --objective {' or '.join(objectives)}, and this run is {options.objective}"
        for objectives, names in _ONLY_FOR_OBJECTIVE.items()
        for name in names
        if options.objective not in (None, *objectives)
    }


def with_objective(options: Options) -> Iterator[str]:
    """Checked again once the data has chosen an objective."""
    return (f"--{name} {reason}." for name, reason in inapplicable(options).items() if _changed(options, name))


def unread(options: Options) -> list[str]:
    """Options of a built-in loss that were set, in a run with none."""
    if options.objective == "dpo" and options.loss in LOSSES:
        return []
    return [name for name in _ONLY_FOR_LOSS if name != "ref_model" and _changed(options, name)]


def _adapters(options: Options) -> Iterator[str]:
    shape = ("lora_alpha", "lora_dropout", "lora_targets")
    if options.load_lora_from:
        fixed = (name for name in ("lora_r", *shape) if _changed(options, name))
        yield from (f"--{name} is set by the adapter of --load_lora_from. Leave it out." for name in fixed)
    if not options.adapted:
        yield from (
            f"--{name} needs LoRA. Add --lora_r 16." for name in (*shape, "load_in_4bit") if _changed(options, name)
        )
    if options.adapted and options.trainable:
        yield "--trainable cannot be used with LoRA. Choose the adapted modules with --lora_targets."
    if options.load_in_4bit and options.random_init:
        yield "--load_in_4bit quantizes stored weights, so it cannot be used with --random_init."
    if (options.load_in_4bit or options.optimizer == "adamw_8bit") and not importlib.util.find_spec("bitsandbytes"):
        yield "--load_in_4bit and --optimizer adamw_8bit need bitsandbytes: pip install bitsandbytes."


def find(options: Options) -> Iterator[str]:
    yield from with_objective(options)
    yield from _adapters(options)
    if options.max_steps == 0:
        yield "--max_steps must be 1 or more, or -1 to go by epochs."
    if options.warmup >= 1 and options.warmup % 1:
        yield f"--warmup {options.warmup} is neither a share below 1 nor a whole number of steps."
    if options.max_prompt_length and options.max_prompt_length >= options.max_length:
        yield (
            f"--max_prompt_length {options.max_prompt_length} leaves no room for an answer in --max_length "
            f"{options.max_length}."
        )
    if options.learning_rate is not None and options.min_lr > options.learning_rate:
        yield f"--min_lr {options.min_lr} is above --learning_rate {options.learning_rate}."
    if options.loss not in LOSSES and not plugins.names_a_file(options.loss):
        yield f"--loss {options.loss} is unknown. Choose from {', '.join(LOSSES)}, or give FILE.py:FUNCTION."
    if options.layout == "padded" and options.attention == "flash":
        yield "--attention flash works on packed rows, so it cannot be used with --layout padded."
    if options.resume_from and options.measuring:
        yield "--resume_from cannot be used in a benchmark or profile run, which never resumes."
    if options.keep_best and not options.eval_steps:
        yield "--keep_best chooses among evaluations. Add --eval_steps N."
    yield from (
        f"--columns {pair} must be OURS=THEIRS, such as prompt=question." for pair in options.columns if "=" not in pair
    )
    if options.chat_template and not Path(options.chat_template).exists():
        yield f"--chat_template: {options.chat_template} does not exist."
    # A restarted run may have pruned the checkpoint that it began from.
    if options.resume_from and not options.output_dir and not Path(options.resume_from).exists():
        yield f"--resume_from: {options.resume_from} does not exist."
    try:
        re.compile(options.trainable or "")
    except re.error as error:
        yield f"--trainable {options.trainable} is not a regular expression: {error}."
    try:
        "".encode(options.encoding)
    except LookupError:
        yield f"--encoding {options.encoding} is unknown. Common ones are utf-8, utf-16 and cp1252."
