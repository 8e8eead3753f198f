"""Find the base model of a checkpoint's adapter, and verify that it still has the weights that it was trained on."""

import importlib.metadata
import json
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoTokenizer

from zerotune import console
from zerotune.checkpoint.stored import ADAPTER_CONFIG, DESCRIPTION, Checkpoint
from zerotune.distributed.ranks import Ranks
from zerotune.errors import UserError
from zerotune.formats import CheckpointState, Json
from zerotune.model.loading.fingerprint import starting_fingerprint
from zerotune.model.loading.load import DTYPES, load_config, load_model
from zerotune.model.source import base_weights
from zerotune.model.source.download import weight_files
from zerotune.options.resolved import revision_key
from zerotune.settings import Settings


class Base(NamedTuple):
    """Where an adapter's base model is."""

    name: str
    revision: str | None


def source_of(state: CheckpointState) -> Base:
    """The model that the run began with, at the commit that it read."""
    name, revision = state["options"]["model_name"], state["options"]["model_revision"]
    return Base(name, state.get("commits", {}).get(revision_key(name, revision), revision))


def _matches_fingerprint(checkpoint: Checkpoint, base: Base, peft_version: str | None, trusts: bool) -> bool | None:
    """For a checkpoint of the first release, which has only a fingerprint of the starting model with its new adapter.

    None where that model cannot be built again bit for bit.
    """
    state = checkpoint.state()
    spec = replace(
        Settings.recorded(state["options"]).model_spec, name=base.name, revision=base.revision, flag="the base model"
    )
    spec = replace(spec, trust_remote_code=trusts, vocabulary=checkpoint.vocabulary_size())
    is_plain = not (spec.load_in_4bit or spec.stored_lora or spec.added_tokens)
    if not is_plain or peft_version != importlib.metadata.version("peft"):
        return None
    tokenizer = AutoTokenizer.from_pretrained(checkpoint.path / DESCRIPTION, trust_remote_code=spec.trust_remote_code)
    config, cpu = load_config(spec), torch.device("cpu")
    model, adapter = load_model(
        config, spec, tokenizer, cpu, DTYPES[state["options"]["precision"]], {"zero_optimization": {"stage": 0}}
    )
    return bool(
        starting_fingerprint(model, config, adapter, Ranks(0, 1, cpu, None), spec.version) == state["identity"]["model"]
    )


def verified_base(checkpoint: Checkpoint, moved_to: str | None, trust_remote_code: bool) -> Base:
    """The base model of the checkpoint's adapter, or the one at `moved_to`. Raises if it has other weights."""
    state = checkpoint.state()
    adapter: Json = json.loads((checkpoint.path / DESCRIPTION / ADAPTER_CONFIG).read_bytes())
    if state["options"]["random_init"]:
        raise UserError("this run began from --random_init, so its base model's weights are stored nowhere.")
    base = Base(adapter["base_model_name_or_path"], source_of(state).revision)
    if moved_to:
        base = Base(str(Path(moved_to).resolve()) if Path(moved_to).is_dir() else moved_to, None)
    advice = "Name a copy of the weights that it was trained on with --base MODEL."
    is_gone = Path(base.name).is_absolute() and not Path(base.name).is_dir()
    if is_gone or not (files := weight_files(*base)):
        raise UserError(f"the adapter needs its base model, and there are no weights in {base.name}. {advice}")
    if recorded := state.get("base_digest"):
        matches: bool | None = recorded == base_weights.digest([base_weights.hash_share(files)])
    else:
        matches = _matches_fingerprint(checkpoint, base, adapter.get("peft_version"), trust_remote_code)
    if matches is None:
        console.notice(f"{checkpoint.path} has no checksum of its base model, so {base.name} cannot be verified")
    elif not matches:
        raise UserError(f"the base model has changed: {base.name} is not what the adapter was trained on. {advice}")
    return base
