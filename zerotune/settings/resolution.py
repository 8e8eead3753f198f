"""Merge the sources of options by their precedence, and refuse what cannot work."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from importlib import resources
from pathlib import Path

from zerotune import objectives
from zerotune.errors import UserError
from zerotune.options import deepspeed_json
from zerotune.options.fields import rules
from zerotune.settings import conflicts, schema
from zerotune.settings.flags import with_words_split
from zerotune.settings.recipes.translation import translate
from zerotune.settings.values import Settings


def _demo(values: Mapping[str, object]) -> dict[str, object]:
    """The defaults of a run with no model and no data. Without --objective, a --loss picks the one that has it."""
    registered, plain = objectives.REGISTERED, objectives.default_for("single")
    with_loss = (kind for kind in registered.values() if "loss" in values and "loss" in kind.Options.model_fields)
    kind = registered.get(str(values.get("objective"))) or next(with_loss, plain)
    is_supervised = issubclass(kind, plain)
    return {
        "model_name": conflicts.DEMO_MODEL,
        "dataset_name": str(
            resources.files("zerotune.demo") / ("instructions.jsonl" if kind is plain else "pairs.jsonl")
        ),
        "output_dir": f"runs/demo-{kind.name}",
        "apply_chat_template": True,
        "num_train_epochs": 2,
        "eval_fraction": 0.15,
        "learning_rate": 1e-4 if is_supervised else 1e-5,
    } | kind.demo()


def _default_folder(settings: Settings) -> str:
    model, data = Path(settings.model_spec.name).name, Path(settings.data.dataset_name[0].partition("::")[0]).stem
    return "runs/" + re.sub(r"[^\w.-]+", "_", f"{model}-{data}")


def _plain(value: object, is_path: bool) -> object:
    """A value from Python may be a Path, and no shell has expanded the ~ of a path in a YAML file."""
    if isinstance(value, list | tuple):
        return [_plain(item, is_path) for item in value]
    if isinstance(value, os.PathLike) or (is_path and isinstance(value, str)):
        return os.path.expanduser(value)
    return value


def checked(settings: Settings) -> Settings:
    """Raise a UserError that lists every conflict among the settings, or else return them."""
    if problems := dict.fromkeys(conflicts.find(settings)):
        raise UserError("\n".join(problems))
    return settings


def resolve(values: Mapping[str, object], ranks: int | None = None) -> Settings:
    """`values` come from flags and the YAML file. They override the DeepSpeed JSON, which overrides the defaults."""
    ranks = ranks or int(os.environ.get("WORLD_SIZE", "1"))
    paths = {name for name, field in schema.all_fields().items() if rules(field).is_path}
    translated = translate({name: _plain(value, False) for name, value in values.items()}, ranks)
    split = with_words_split({name: translated.options.get(name) for name in translated.origins})
    values = {name: _plain(value, name in paths) for name, value in (translated.options | split).items()}
    json = deepspeed_json.read(str(values.get("deepspeed_config", "zero3")), ranks)
    if "optimizer" in values and json.optimizer:
        json = replace(json, optimizer=None, replaced=("optimizer",))
    if "lr_scheduler" in values and json.scheduler:
        json = replace(json, scheduler=None, replaced=(*json.replaced, "lr_scheduler"))
    if "batch_size" in values:
        json = replace(json, batch_follows_ranks=False)
    implied = [kind.name for kind in objectives.REGISTERED.values() if values.get(kind.implied_by or "")]
    values = {"objective": implied[0]} | values if implied else values
    defaults = {} if "model_name" in values or "dataset_name" in values else _demo(values)
    origins = {name: json.file for name in json.options if name not in values} | translated.origins
    settings = Settings.of(defaults | translated.defaults | json.options | values, json, ranks, origins)
    settings = checked(replace(settings, recipe=translated.recipe))
    return settings if settings.general.output_dir else settings.with_options(output_dir=_default_folder(settings))
