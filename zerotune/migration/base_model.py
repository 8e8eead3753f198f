"""The first release recorded no checksum of an adapter's base model, but only a fingerprint of the two together."""

import importlib.metadata
from pathlib import Path

import torch
from transformers import AutoTokenizer

from zerotune.distributed.ranks import ALONE
from zerotune.formats import CheckpointState
from zerotune.model.loading.fingerprint import starting_fingerprint
from zerotune.model.loading.load import DTYPES, load_config, load_model
from zerotune.options.resolved import ModelSpec


def matches_fingerprint(
    state: CheckpointState, spec: ModelSpec, tokenizer_folder: Path, peft_version: str | None
) -> bool | None:
    """Whether the spec's model, with a new adapter, is the one that the run began with.

    None where that model cannot be built again bit for bit.
    """
    is_plain = not (spec.load_in_4bit or spec.stored_lora or spec.added_tokens)
    if not is_plain or peft_version != importlib.metadata.version("peft"):
        return None
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder, trust_remote_code=spec.trust_remote_code)
    config = load_config(spec)
    dtype = DTYPES[state["options"]["precision"]]
    unsharded = {"zero_optimization": {"stage": 0}}
    model, adapter = load_model(config, spec, tokenizer, torch.device("cpu"), dtype, unsharded)
    return bool(starting_fingerprint(model, config, adapter, ALONE, spec.loading) == state["identity"]["model"])
