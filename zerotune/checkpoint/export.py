"""A checkpoint -> a Hugging Face folder, in one CPU process that holds one output shard at a time."""

import itertools
import json
import math
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer
from transformers.core_model_loading import revert_weight_conversion

from zerotune import disk
from zerotune.checkpoint import shards, stored
from zerotune.checkpoint.stored import Checkpoint
from zerotune.errors import UserError, first_line
from zerotune.model.load import DTYPES, grow_vocabulary
from zerotune.model.shape import model_class, skeleton

ORIGIN = "zerotune.json"
_MODEL = "model."  # the scorer's name for the model; what is outside it, such as a value head, is not exported


def _tensors(state: dict[str, Any], dtype: torch.dtype | None) -> dict[str, tuple[list[int], torch.dtype]]:
    own = {
        name: (each["shape"], getattr(torch, each["dtype"]))
        for name, each in state["tensors"].items()
        if name.startswith(_MODEL)
    }
    return {name: (shape, dtype if dtype and kind.is_floating_point else kind) for name, (shape, kind) in own.items()}


def _output_shards(tensors: dict[str, tuple[list[int], torch.dtype]], limit: int) -> Iterator[list[str]]:
    """A layer's tensors stay together, because converting back to the hub's layout may join some of them."""
    shard: list[str] = []
    size = 0
    for _, group in itertools.groupby(tensors, lambda name: re.sub(r"(\.\d+)\..*", r"\1", name)):
        names = list(group)
        needed = sum(math.prod(tensors[name][0]) * tensors[name][1].itemsize for name in names)
        if shard and size + needed > limit:
            yield shard
            shard, size = [], 0
        shard, size = shard + names, size + needed
    yield shard


def _write_model(
    reader: shards.Reader, state: dict[str, Any], target: Path, dtype: torch.dtype | None, limit: int
) -> None:
    trusted = state["options"]["trust_remote_code"]
    config = AutoConfig.from_pretrained(target, trust_remote_code=trusted)
    config.dtype = dtype or DTYPES[state["options"]["precision"]]
    config.save_pretrained(target)
    model, tensors = skeleton(config, state["options"]["objective"] == "reward", trusted), _tensors(state, dtype)
    groups = list(_output_shards(tensors, limit))
    files: dict[str, str] = {}
    total = 0
    for number, names in enumerate(groups, 1):
        weights = {name.removeprefix(_MODEL): reader.whole(name, *tensors[name]) for name in names}
        # transformers fuses an MoE's experts as it loads them; other programs expect them as the hub has them.
        weights = {
            name: each.contiguous() if each._base is None else each.clone(memory_format=torch.contiguous_format)
            for name, each in revert_weight_conversion(model, weights).items()
        }
        file = "model.safetensors" if len(groups) == 1 else f"model-{number:05}-of-{len(groups):05}.safetensors"
        shards.save_tensors(weights, target / file, {"format": "pt"})
        files |= dict.fromkeys(weights, file)
        total += sum(each.nbytes for each in weights.values())
    if len(groups) > 1:
        disk.write_json(
            target / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": files}
        )


def _write_adapter(reader: shards.Reader, state: dict[str, Any], target: Path, dtype: torch.dtype | None) -> None:
    weights: dict[str, Tensor] = {
        "base_model." + re.sub(r"(\.modules_to_save)?\.default\b", "", name): reader.whole(name, *kind)
        for name, kind in _tensors(state, dtype).items()
    }
    shards.save_tensors(weights, target / "adapter_model.safetensors", {"format": "pt"})


def _merge(state: dict[str, Any], adapter: Path, target: Path, dtype: torch.dtype | None, limit: int) -> None:
    from peft import PeftModel

    options = state["options"]
    base = json.loads((adapter / "adapter_config.json").read_bytes())["base_model_name_or_path"]
    if options["random_init"]:
        raise UserError("--merge needs the base model's weights, and this run began from --random_init.")
    extras = {"num_labels": 1} if options["objective"] == "reward" else {}
    try:
        model = model_class(bool(extras)).from_pretrained(
            base,
            revision=options["model_revision"],
            dtype=dtype or DTYPES[options["precision"]],
            trust_remote_code=options["trust_remote_code"],
            **extras,
        )
    except Exception as error:
        raise UserError(f"--merge needs the base model {base}, which cannot be loaded: {first_line(error)}") from None
    grow_vocabulary(model, len(AutoTokenizer.from_pretrained(adapter, trust_remote_code=options["trust_remote_code"])))
    model = PeftModel.from_pretrained(model, adapter).merge_and_unload()
    if extras:
        model.config.get_text_config().pad_token_id = AutoConfig.from_pretrained(target).get_text_config().pad_token_id
    generation = (target / "generation_config.json").read_bytes() if not extras else None
    model.save_pretrained(target, max_shard_size=limit)
    if generation:
        (target / "generation_config.json").write_bytes(generation)


def export(
    checkpoint: Checkpoint,
    destination: Path,
    merge: bool = False,
    dtype: torch.dtype | None = None,
    limit: int = stored.EXPORT_SHARD_GIB << 30,
) -> None:
    state, description = checkpoint.state(), checkpoint.path / stored.DESCRIPTION
    is_adapter = (description / "adapter_config.json").exists()
    with shards.Reader(checkpoint.path) as reader, disk.replacing_folder(destination) as target:
        shutil.copytree(description, target, dirs_exist_ok=True, copy_function=shutil.copyfile)
        target.chmod(target.stat().st_mode | 0o700)
        if not is_adapter:
            _write_model(reader, state, target, dtype, limit)
        else:
            adapter = target / "adapter" if merge else target
            if merge:
                shutil.copytree(description, adapter, copy_function=shutil.copyfile)
                (target / "adapter_config.json").unlink()
            (adapter / "config.json").unlink()  # with it, transformers would take the folder for a whole model
            _write_adapter(reader, state, adapter, dtype)
            if merge:
                _merge(state, adapter, target, dtype, limit)
                shutil.rmtree(adapter)
        origin = {"format_version": stored.FORMAT_VERSION, "checkpoint": state["id"], "step": state["step"]}
        disk.write_json(target / ORIGIN, origin)


def exported_from(folder: Path) -> str | None:
    """The id of the checkpoint that a folder was exported from."""
    try:
        return str(json.loads((folder / ORIGIN).read_bytes())["checkpoint"])
    except (OSError, ValueError, KeyError):
        return None
