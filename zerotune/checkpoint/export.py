"""Export a checkpoint as a Hugging Face folder, in one CPU process that holds one output shard at a time."""

import itertools
import json
import math
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer
from transformers.core_model_loading import revert_weight_conversion

from zerotune import console, disk, ownership
from zerotune.checkpoint import shards, stored
from zerotune.checkpoint.base_model import Base, verified_base
from zerotune.checkpoint.stored import ADAPTER_CONFIG, Checkpoint
from zerotune.errors import UserError, first_line, is_out_of_memory
from zerotune.formats import CheckpointState, ExportOrigin
from zerotune.model.load import DTYPES, grow_vocabulary
from zerotune.model.skeleton import model_class, skeleton
from zerotune.settings import Settings

_MODEL = "model."
"""The prefix of the transformers model's tensors. The others, such as a value head's, are not exported."""


def _tensors(state: CheckpointState, dtype: torch.dtype | None) -> dict[str, tuple[list[int], torch.dtype]]:
    own = {
        name: (entry["shape"], getattr(torch, entry["dtype"]))
        for name, entry in state["tensors"].items()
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
    reader: shards.Reader, state: CheckpointState, target: Path, dtype: torch.dtype | None, limit: int
) -> None:
    trusted = state["options"]["trust_remote_code"]
    config = AutoConfig.from_pretrained(target, trust_remote_code=trusted)
    config.dtype = dtype or DTYPES[state["options"]["precision"]]
    config.save_pretrained(target)
    model, tensors = (
        skeleton(config, Settings.recorded(state["options"]).model_spec.has_score_head, trusted),
        _tensors(state, dtype),
    )
    groups = list(_output_shards(tensors, limit))
    files: dict[str, str] = {}
    total = 0
    for number, names in enumerate(groups, 1):
        weights = {name.removeprefix(_MODEL): reader.whole(name, *tensors[name]) for name in names}
        # transformers fuses an MoE's experts as it loads them; other programs expect them as the hub has them.
        weights = {
            name: tensor.contiguous() if tensor._base is None else tensor.clone(memory_format=torch.contiguous_format)
            for name, tensor in revert_weight_conversion(model, weights).items()
        }
        file = "model.safetensors" if len(groups) == 1 else f"model-{number:05}-of-{len(groups):05}.safetensors"
        save_file(weights, target / file, {"format": "pt"})
        files |= dict.fromkeys(weights, file)
        total += sum(tensor.nbytes for tensor in weights.values())
    if len(groups) > 1:
        disk.write_json(
            target / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": files}
        )


def _write_adapter(
    reader: shards.Reader, state: CheckpointState, target: Path, dtype: torch.dtype | None, base: Base | None
) -> str:
    """Returns the name of the base model, as the adapter's config has it."""
    (target / "config.json").unlink()  # With it, transformers would take the folder for a whole model.
    config = json.loads((target / ADAPTER_CONFIG).read_bytes())
    if base:
        config |= {"base_model_name_or_path": base.name, "revision": base.revision}
        disk.write_json(target / ADAPTER_CONFIG, config)
    weights: dict[str, Tensor] = {
        "base_model." + re.sub(r"(\.modules_to_save)?\.default\b", "", name): reader.whole(name, *kind)
        for name, kind in _tensors(state, dtype).items()
    }
    save_file(weights, target / "adapter_model.safetensors", {"format": "pt"})
    return str(config["base_model_name_or_path"])


def _merge(
    state: CheckpointState, base: Base, adapter: Path, target: Path, dtype: torch.dtype | None, limit: int
) -> None:
    from peft import PeftModel

    options = state["options"]
    extras = {"num_labels": 1} if Settings.recorded(options).model_spec.has_score_head else {}
    try:
        model = model_class(bool(extras)).from_pretrained(
            base.name,
            revision=base.revision,
            dtype=dtype or DTYPES[options["precision"]],
            trust_remote_code=options["trust_remote_code"],
            **extras,
        )
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise UserError(
            f"--merge needs the base model {base.name}, which cannot be loaded: {first_line(error)}"
        ) from None
    grow_vocabulary(model, len(AutoTokenizer.from_pretrained(adapter, trust_remote_code=options["trust_remote_code"])))
    model = PeftModel.from_pretrained(model, adapter).merge_and_unload()
    described, merged = (
        config.get_text_config()
        for config in (AutoConfig.from_pretrained(target, trust_remote_code=options["trust_remote_code"]), model.config)
    )
    merged.update({name: getattr(described, name, None) for name in ("pad_token_id", "eos_token_id")})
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
    base: str | None = None,
) -> None:
    """Write the export, atomically replacing `destination`.

    `base` is where an adapter's base model is now, if it has moved.
    """
    state, description = checkpoint.state(), checkpoint.path / stored.DESCRIPTION
    is_adapter = checkpoint.holds_adapter
    if base and not is_adapter:
        raise UserError(f"--base is for an adapter, and {checkpoint.path} holds a whole model. Leave it out.")
    verified = verified_base(checkpoint, base) if is_adapter and (merge or base) else None
    origin: ExportOrigin = {"format_version": stored.FORMAT_VERSION, "checkpoint": state["id"], "step": state["step"]}
    with shards.Reader(checkpoint.path) as reader, disk.replacing_folder(destination, ownership.ORIGIN) as target:
        shutil.copytree(description, target, dirs_exist_ok=True, copy_function=shutil.copyfile)
        target.chmod(target.stat().st_mode | 0o700)
        if not is_adapter:
            _write_model(reader, state, target, dtype, limit)
        elif merge and verified:
            shutil.copytree(description, adapter := target / "adapter", copy_function=shutil.copyfile)
            (target / ADAPTER_CONFIG).unlink()
            _write_adapter(reader, state, adapter, dtype, verified)
            _merge(state, verified, adapter, target, dtype, limit)
            shutil.rmtree(adapter)
        else:
            name = _write_adapter(reader, state, target, dtype, verified)
            if digest := state.get("base_digest"):
                origin["base"] = {"name": name, "digest": digest}
        for path in target.glob("*.safetensors"):  # safetensors makes files that only their owner can read.
            path.chmod(target.stat().st_mode & 0o666)
        disk.write_json(target / ownership.ORIGIN, origin | {"files": ownership.list_files(target)})
        earlier = ownership.read_origin(destination)
        ownership.move_out_foreign(destination, earlier.get("files", {}) if earlier else {}, [ownership.ORIGIN])


def mention_template_kwargs(checkpoint: Checkpoint) -> None:
    """A Hugging Face folder has no place for a chat template's variables, so whoever serves it must set them."""
    if kwargs := checkpoint.state()["options"].get("chat_template_kwargs"):
        console.notice(
            f"the model was trained with the chat_template_kwargs {json.dumps(kwargs, ensure_ascii=False)}, which an "
            "export cannot hold. Give the same to whatever serves it"
        )


def is_export_of(folder: Path, checkpoint: Checkpoint) -> bool:
    """Whether the folder was exported from the checkpoint, and still has all its files."""
    origin = ownership.read_origin(folder)
    return origin is not None and origin["checkpoint"] == checkpoint.state()["id"] and has_all_files(folder)


def has_all_files(folder: Path) -> bool:
    """Whether no file of an export is missing. The user may have edited some."""
    origin = ownership.read_origin(folder)
    if not origin or "files" not in origin:  # The first release listed none, but the shards' names count them.
        weights = [path.stem for path in folder.glob("*model*.safetensors")]
        return bool(weights) and all(int(name.partition("-of-")[2] or 0) <= len(weights) for name in weights)
    return all(
        (folder / name).is_file()
        and (not name.endswith(".safetensors") or (folder / name).stat().st_size == entry["bytes"])
        for name, entry in origin["files"].items()
    )
