"""Find the base model of a checkpoint's adapter, and verify that it still has the weights that it was trained on."""

import json
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from zerotune import console
from zerotune.checkpoint.stored import ADAPTER_CONFIG, DESCRIPTION, Checkpoint
from zerotune.errors import UserError
from zerotune.formats import CheckpointState, Json
from zerotune.migration.base_model import matches_fingerprint
from zerotune.model.source import base_weights
from zerotune.model.source.download import weight_files
from zerotune.settings import Settings


class Base(NamedTuple):
    """Where an adapter's base model is."""

    name: str
    revision: str | None


def source_of(state: CheckpointState) -> Base:
    """The model that the run began with, at the commit that it read."""
    spec = Settings.recorded(state).model_spec
    return Base(spec.name, spec.revision)


def _is_same_base(checkpoint: Checkpoint, base: Base, adapter: Json, trust_remote_code: bool) -> bool | None:
    """Whether `base` has the weights that the adapter was trained on, or None if that cannot be told."""
    state = checkpoint.state()
    if recorded := state.get("base_digest"):
        return recorded == base_weights.digest([base_weights.hash_share(weight_files(*base))])
    spec = replace(
        Settings.recorded(state).model_spec,
        name=base.name,
        revision=base.revision,
        flag="the base model",
        trust_remote_code=trust_remote_code,
        vocabulary=checkpoint.vocabulary_size(),
    )
    return matches_fingerprint(state, spec, checkpoint.path / DESCRIPTION, adapter.get("peft_version"))


def verified_base(checkpoint: Checkpoint, moved_to: str | None, trust_remote_code: bool) -> Base:
    """The base model of the checkpoint's adapter, or the one at `moved_to`. Raises if it has other weights."""
    state = checkpoint.state()
    adapter: Json = json.loads((checkpoint.path / DESCRIPTION / ADAPTER_CONFIG).read_bytes())
    if state["options"]["random_init"]:
        raise UserError("this run began from --random_init, so its base model's weights are stored nowhere.")
    base = Base(adapter["base_model_name_or_path"], source_of(state).revision)
    if moved_to:
        if Path(moved_to).is_dir():
            moved_to = str(Path(moved_to).resolve())
        base = Base(moved_to, revision=None)
    advice = "Name a copy of the weights that it was trained on with --base MODEL."
    is_gone = Path(base.name).is_absolute() and not Path(base.name).is_dir()
    if is_gone or not weight_files(*base):
        raise UserError(f"the adapter needs its base model, and there are no weights in {base.name}. {advice}")
    matches = _is_same_base(checkpoint, base, adapter, trust_remote_code)
    if matches is None:
        console.notice(f"{checkpoint.path} has no checksum of its base model, so {base.name} cannot be verified")
    elif not matches:
        raise UserError(f"the base model has changed: {base.name} is not what the adapter was trained on. {advice}")
    return base
