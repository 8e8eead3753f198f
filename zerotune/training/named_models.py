"""What the names of a run's models stand for: a commit on the hub, or an adapter together with its base."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from zerotune import console
from zerotune.checkpoint.past import Past
from zerotune.checkpoint.results import MODEL_OPTIONS
from zerotune.errors import UserError
from zerotune.formats import Json
from zerotune.model.loading.load import load_config
from zerotune.model.lora import stored_adapter
from zerotune.model.sizes import ModelSizes
from zerotune.model.source.download import current_commit, is_hub_id
from zerotune.options.resolved import ModelSpec, revision_key
from zerotune.options.sections import NEW_LORA
from zerotune.settings import Settings


def _named_repositories(settings: Settings) -> Iterator[tuple[str, str | None]]:
    """The name and revision of each model, adapter and tokenizer that the options take from the hub."""
    for option in MODEL_OPTIONS:
        name = settings.values[option]
        if not isinstance(name, str) or (option == "chat_template" and name.lower() == "chatml"):
            continue
        revision = settings.model.model_revision if option == "model_name" else None
        if os.path.isdir(name) and option != "load_lora_from" and stored_adapter.is_adapter(Path(name)):
            config = stored_adapter.read_config(ModelSpec(name, stored_lora=name))
            name = config.base_model_name_or_path or ""
            revision = config.revision
        if is_hub_id(name):
            yield name, revision


def hub_commits(settings: Settings, past: Past | None) -> dict[str, str]:
    """The commit to read of each repository. A run keeps those that it began with, wherever a branch has moved."""
    commits = dict(past.record["commits"]) if past else {}
    for name, revision in _named_repositories(settings):
        key = revision_key(name, revision)
        if key not in commits and (commit := current_commit(name, revision)):
            commits[key] = commit
    return commits


def _differing_lora_flags(settings: Settings, stored: ModelSpec) -> list[str]:
    """Beside an adapter, LoRA's flags may only repeat what it has, as in one file of options for SFT and then DPO."""
    flags = settings.adapters
    if not flags.lora_r:
        return []
    config = stored_adapter.read_config(stored)
    own = {
        "lora_r": config.r,
        "lora_alpha": config.lora_alpha,
        "lora_dropout": config.lora_dropout,
        "use_rslora": config.use_rslora,
    }
    differing = [name for name, value in own.items() if name in settings.given and settings.values[name] != value]
    naming_modules = [
        name for name in ("lora_targets", "lora_target_parameters", "modules_to_save") if settings.values[name]
    ]
    if differing or not naming_modules:
        return differing
    # Different names may mean the same modules, so both adapters are put on an empty model.
    model_config = load_config(stored)
    asked = replace(stored, stored_lora=None, new_lora=settings.model_spec.new_lora)
    if ModelSizes.of(model_config, asked).adapted == ModelSizes.of(model_config, stored).adapted:
        return []
    return naming_modules


def base_and_adapter(settings: Settings) -> Json:
    """An adapter's folder as --model_name stands for its base model together with --load_lora_from."""
    spec = stored_adapter.with_base_model(settings.model_spec)
    if spec == settings.model_spec:
        return {}
    console.say(f"Model: {spec.stored_lora} is an adapter for {spec.name}")
    if differing := _differing_lora_flags(settings, spec):
        flags = " and ".join(f"--{name}" for name in differing)
        raise UserError(
            f"--model_name {spec.stored_lora} is an adapter, which has its own {flags}. Leave out "
            "LoRA's flags to go on training it. To train a new adapter on top of it, merge it first: "
            f"zerotune export {spec.stored_lora} FOLDER --merge."
        )
    no_new_lora = dict.fromkeys(NEW_LORA)
    return no_new_lora | {"model_name": spec.name, "model_revision": spec.revision, "load_lora_from": spec.stored_lora}
