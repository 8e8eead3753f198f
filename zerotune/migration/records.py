"""Upgrade what an earlier release recorded of a run, in memory. Stored files are never rewritten for this."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import TypeVar, cast

from zerotune.formats import CheckpointState, Json, Lineage, RunRecord

Record = TypeVar("Record", bound=Lineage)

FIRST_RELEASE = "ecbaaa1"
SECOND_RELEASE = "ec0ed27"

_BEFORE_THEY_EXISTED: Json = {
    "follow_trainer": False,
    "eval_epochs": 0,
    "early_stopping_patience": 0,
    "eval_split": "test",
    "eval_rows": None,
    "chat_template_kwargs": None,
    "chat_template_date": None,
    "chat_sequences": "whole",
    "stop_tokens": [],
    "min_rating": None,
    "use_rslora": False,
    "modules_to_save": [],
    "save_only_model": False,
    "fp8": False,
    "drop_last": False,
    "system_prompt": None,
    "document_length": None,
    "drop_long_rows": False,
    "shorten_warmup": False,
    "parse_completions": False,
    "ppo_kl": "log_ratio",
    "lora_target_parameters": [],
    "rope_scaling": None,
    "train_vision": False,
    "image_root": None,
    "fetch_images": False,
    "max_pixels": None,
    "streaming": False,
    "shuffle_buffer": 10_000,
}
"""How runs behaved that do not record these options.

A new option that affects the result needs an entry. An objective's own needs one only if its default changes a result.
"""
_CHOSE_THE_EVAL_SET = ("eval_dataset", "eval_fraction", "max_eval_examples")


def _loading_rules(model_version: int, has_given_alpha: bool) -> dict[str, bool]:
    """The `LoadingRules` of the first release, whose version is 1, and of the second."""
    return {
        "keeps_own_class": model_version > 1,
        "chooses_targets": model_version > 1,
        "lets_peft_choose": False,
        "quantizes_experts": model_version > 1,
        "checks_tensors": False,
        "keeps_stored_tensors": False,
        "grows_only_as_needed": False,
        "grows_every_table": False,
        "fingerprints_rewritten_weights": True,
        "keeps_alpha_a_float": has_given_alpha,
        "samples_on_the_host": True,
        "reads_images": False,
    }


def upgraded(record: Record) -> Record:
    """A checkpoint's state or a run.json, as this release would have written it."""
    missing = {name: value for name, value in _BEFORE_THEY_EXISTED.items() if name not in record["options"]}
    options = missing | record["options"]
    if "loading" in record:  # It is in today's form, but an option may have been added since.
        identity = {f"--{name}": value for name, value in missing.items()} | record["identity"]
        return cast(Record, {**record, "options": options, "identity": identity})

    identity = {f"--{name}": options[name] for name in _BEFORE_THEY_EXISTED} | record["identity"]
    has_given_alpha = options["lora_alpha"] is not None
    if options["lora_r"] and not has_given_alpha:
        options["lora_alpha"] = 2.0 * options["lora_r"]
        identity["--lora_alpha"] = options["lora_alpha"]
    data_version = options.pop("data_version", 1)
    model_version = options.pop("model_version", 1)

    changes = {
        "options": options,
        "identity": identity,
        "loading": _loading_rules(model_version, has_given_alpha),
        "templates_strings": options["apply_chat_template"],
        "tokens": None,
        "token_rules": FIRST_RELEASE if data_version == 1 else SECOND_RELEASE,
        "given": ["max_steps"] if options["max_steps"] > 0 else [],  # Only this can be told from its value.
    }
    return cast(Record, {"commits": {}, "kernel_choices": {}, **record, **changes})


def trained_with_headings(record: RunRecord) -> bool:
    """Whether an earlier release gave the run Alpaca's prompt, which the template of its exports does not write."""
    sources = record["data"]["sources"]
    has_headings = any(re.search("alpaca|magicoder", source["format"]) for source in sources)
    return bool(record["token_rules"]) and has_headings and not any(source["chat"] for source in sources)


def as_recipe_was_read(record: Lineage, given: Json, origins: Collection[str]) -> Json:
    """The given options, without those that an earlier release derived in another way from the same recipe.

    `origins` are the options that a recipe's keys have set. The run then keeps its recorded values for them.
    """
    if not record["token_rules"]:
        return given
    reread = {"reward_weights", "no_shuffle", "lora_targets", "streaming"}.intersection(origins)
    if record["options"]["follow_trainer"]:
        reread |= {"lora_dropout", "lora_target_parameters"}
    return {name: value for name, value in given.items() if name not in reread}


def unsplit_tokens(record: Lineage, special_tokens: tuple[str, ...]) -> tuple[str, ...]:
    """The first release took `<a>,<b>` for one token, and its runs keep that token where they are given two."""
    recorded = tuple(record["options"]["special_tokens"])
    split = [token for word in recorded for token in re.split(r"(?<=[>\]])(?:\s*,\s*| +)(?=[<\[])", word)]
    return recorded if list(special_tokens) == split else special_tokens


def eval_set_of_best(state: CheckpointState, options: Json, eval_set: str) -> str | None:
    """The eval set on which the best checkpoint is the best. `options` and `eval_set` are those of the present start.

    The first release did not record it, so the options that choose the eval examples stand in for their digest.
    """
    assert state["best"] is not None
    if "eval_set" in state["best"]:
        return state["best"]["eval_set"]
    is_same = all(state["options"][name] == options[name] for name in _CHOSE_THE_EVAL_SET)
    return eval_set if is_same else None


def has_all_shards(export: Path) -> bool:
    """An export of the first release does not list its files, but the names of its shards count them."""
    shards = [path.stem for path in export.glob("*model*.safetensors")]
    counts = [int(name.partition("-of-")[2] or 1) for name in shards]
    return bool(shards) and max(counts) <= len(shards)
