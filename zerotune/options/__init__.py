"""Flags, YAML and the DeepSpeed JSON -> one frozen, validated value."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from zerotune.errors import UserError
from zerotune.options import conflicts, deepspeed_json
from zerotune.options.deepspeed_json import DeepSpeedJson
from zerotune.options.flags import choices, suggestion
from zerotune.options.schema import Options

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_RATES = {"sft": 2e-5, "csft": 2e-5, "reward": 1e-5, "dpo": 1e-6, "kto": 1e-6, "ppo": 1e-6}
_PATHS = (
    "output_dir",
    "model_name",
    "tokenizer_name",
    "chat_template",
    "resume_from",
    "load_lora_from",
    "ref_model",
    "reward_model",
)
LOSS_TOLERANCE = {"fp32": 1e-3, "bf16": 3e-2, "fp16": 3e-2}
"""By precision: how far apart rounding leaves the losses of two short runs of the same maths, relatively."""


def default_learning_rate(objective: str, adapted: bool) -> float:
    return _RATES[objective] * (10 if adapted else 1)


@dataclass(frozen=True)
class Settings:
    options: Options
    deepspeed: DeepSpeedJson
    ranks: int

    @property
    def output(self) -> Path:
        assert self.options.output_dir is not None
        return Path(self.options.output_dir)

    def with_options(self, **values: Any) -> "Settings":
        return replace(self, options=self.options.model_copy(update=values))

    def for_objective(self, objective: str) -> "Settings":
        """Fill in the defaults that depend on the objective, which may have come from the data."""
        options = self.options
        rate = options.learning_rate
        if rate is None:
            rate = default_learning_rate(objective, options.adapted)
        beta = options.beta
        if beta is None and objective in ("dpo", "kto"):
            beta = {"simpo": 2.0, "slic": 1.0}.get(options.loss, 0.1)
        settings = self.with_options(objective=objective, learning_rate=rate, beta=beta)
        _refuse(list(conflicts.find(settings.options)))
        return settings


def recorded_options(record: dict[str, Any]) -> dict[str, Any]:
    """The options of a checkpoint's state or of run.json. Those that are newer have the values that it ran with."""
    return {"eval_split": "test", "chat_template_date": None} | dict(record["options"])


def _refuse(problems: list[str]) -> None:
    if problems:
        raise UserError("\n".join(dict.fromkeys(problems)))


def _demo(values: Mapping[str, Any]) -> dict[str, Any]:
    objective = values.get("objective") or ("dpo" if "loss" in values else "sft")
    sample = "instructions.jsonl" if objective == "sft" else "pairs.jsonl"
    return {
        "model_name": DEMO_MODEL,
        "dataset_name": str(resources.files("zerotune.demo") / sample),
        "output_dir": f"runs/demo-{objective}",
        "apply_chat_template": True,
        "num_train_epochs": 2,
        "eval_fraction": 0.15,
        "learning_rate": 1e-4 if objective in ("sft", "csft") else 1e-5,
    }


def _folder_name(options: Options) -> str:
    model, data = Path(options.model_name or "").name, Path(options.dataset_name[0].partition("::")[0]).stem
    return "runs/" + re.sub(r"[^\w.-]+", "_", f"{model}-{data}")


def _validated(values: Mapping[str, Any], origin: Mapping[str, str]) -> Options:
    try:
        return Options(**values)
    except ValidationError as error:
        problems = {}
        for each in error.errors():
            name = str(each["loc"][0])
            if name not in Options.model_fields:
                problems[name] = f"unknown option {name}.{suggestion(name, Options.model_fields)}"
                continue
            reason = each["msg"].replace("Input should", "it should")
            if name == "gradient_checkpointing":
                reason = f"it should be {', '.join(choices(Options.model_fields[name]))} or a number of layers"
            problems.setdefault(name, f"--{name}{origin.get(name, '')} is {values[name]!r}, but {reason}.")
        raise UserError("\n".join(problems.values())) from None


def _plain(value: Any, is_path: bool) -> Any:
    """From Python, a value may be a Path. In YAML, no shell has expanded its ~."""
    if isinstance(value, list | tuple):
        return [_plain(each, is_path) for each in value]
    return (
        os.path.expanduser(value) if isinstance(value, os.PathLike) or (is_path and isinstance(value, str)) else value
    )


def resolve(values: Mapping[str, Any], ranks: int | None = None) -> Settings:
    """`values` are what flags and YAML gave. They beat the DeepSpeed JSON, which beats a default."""
    ranks = ranks or int(os.environ.get("WORLD_SIZE", "1"))
    values = {name: _plain(value, name in _PATHS) for name, value in values.items() if value is not None}
    json = deepspeed_json.read(str(values.get("deepspeed_config", "zero3")), ranks)
    if "optimizer" in values and json.optimizer:
        json = replace(json, optimizer=None, replaced=("optimizer",))
    if "lr_scheduler" in values and json.scheduler:
        json = replace(json, scheduler=None, replaced=(*json.replaced, "lr_scheduler"))
    if "batch_size" in values:
        json = replace(json, batch_follows_ranks=False)
    is_demo = not any(name in values for name in ("model_name", "dataset_name"))
    origin = {name: f" (from {json.file})" for name in json.options if name not in values}
    options = _validated((_demo(values) if is_demo else {}) | json.options | values, origin)

    problems = list(conflicts.find(options))
    if options.model_name is None:
        problems.append(f"--model_name is missing. Give a hub id, such as {DEMO_MODEL}, or a folder.")
    if not options.dataset_name:
        problems.append("--dataset_name is empty. Give a hub id, a file or a folder.")
    if json.scheduler and options.min_lr:
        problems.append(
            f"--min_lr does not apply to the scheduler in {json.file}. Add --lr_scheduler to replace that one."
        )
    if options.load_in_4bit and json.offloads("param"):
        problems.append(
            f"--load_in_4bit cannot be used with offload_param in {json.file}. Use --deepspeed_config zero3."
        )
    if options.optimizer == "adamw_8bit" and json.offloads("optimizer"):
        problems.append(
            f"--optimizer adamw_8bit cannot be used with offload_optimizer in {json.file}. Choose one of them."
        )
    _refuse(problems)
    settings = Settings(options, json, ranks)
    return settings if options.output_dir else settings.with_options(output_dir=_folder_name(options))
