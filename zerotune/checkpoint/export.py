"""Export a checkpoint as a Hugging Face folder, in one CPU process that holds one output shard at a time."""

import functools
import json
import math
import re
import shutil
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from zerotune import console, disk, ownership
from zerotune.checkpoint import card, carried, shards, stored, weights_files
from zerotune.checkpoint.base_model import Base, verified_base
from zerotune.checkpoint.live_state import stored_tensors
from zerotune.checkpoint.stored import ADAPTER_CONFIG, Checkpoint
from zerotune.checkpoint.weights_files import Unread
from zerotune.errors import UserError
from zerotune.formats import CheckpointState, ExportOrigin
from zerotune.model import adapters, side_files
from zerotune.model.blueprint import has_same_type, skeleton
from zerotune.model.layout import SourceLayout
from zerotune.model.load import DTYPES, load_base, load_config
from zerotune.model.source import Source
from zerotune.settings import Settings

_MODEL = "model."
"""The prefix of the transformers model's tensors. The others, such as a value head's, are not exported."""


def _tensors(
    reader: shards.Reader, state: CheckpointState, prefix: str, dtype: torch.dtype | None
) -> dict[str, Unread]:
    """The checkpoint's tensors whose names start with the prefix, by the rest of their names."""
    tensors = {}
    for name, entry in state["tensors"].items():
        if name.startswith(prefix):
            kind = getattr(torch, entry["dtype"])
            kind = dtype if dtype and kind.is_floating_point else kind
            read = functools.partial(reader.whole, name, entry["shape"], kind)
            tensors[name.removeprefix(prefix)] = Unread(math.prod(entry["shape"]) * kind.itemsize, read)
    return tensors


def _edit_config(target: Path, dtype: torch.dtype, unties: bool = False) -> None:
    config = side_files.with_dtype(json.loads((target / "config.json").read_bytes()), str(dtype).removeprefix("torch."))
    for part in (config, config.get("text_config") or {}) if unties else ():
        part["tie_word_embeddings"] = False
    disk.write_json(target / "config.json", config)


def _write_model(
    reader: shards.Reader, checkpoint: Checkpoint, target: Path, dtype: torch.dtype | None, limit: int
) -> None:
    state, keys = checkpoint.state(), checkpoint.path / stored.SOURCE_KEYS
    spec = Settings.recorded(state["options"]).model_spec
    _edit_config(target, dtype or DTYPES[state["options"]["precision"]])
    model = skeleton(AutoConfig.from_pretrained(target, trust_remote_code=spec.trust_remote_code), spec)
    layout = SourceLayout(model, json.loads(keys.read_bytes()) if keys.exists() else None)
    own, unchanged = (_tensors(reader, state, prefix, dtype) for prefix in (_MODEL, carried.PREFIX))
    weights_files.write(target, layout, own, unchanged, limit)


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
        "base_model.model." + re.sub(r"(\.modules_to_save)?\.default\b", "", name): tensor.read()
        for name, tensor in _tensors(reader, state, _MODEL, dtype).items()
    }
    save_file(weights, target / "adapter_model.safetensors", {"format": "pt"})
    return str(config["base_model_name_or_path"])


def _merge(
    state: CheckpointState, base: Base, adapter: Path, target: Path, dtype: torch.dtype | None, limit: int
) -> None:
    precision, spec = dtype or DTYPES[state["options"]["precision"]], Settings.recorded(state["options"]).model_spec
    spec = replace(
        spec,
        name=base.name,
        revision=base.revision,
        flag="the base model",
        stored_lora=str(adapter),
        load_in_4bit=False,
    )
    config, tokenizer = (
        load_config(spec),
        AutoTokenizer.from_pretrained(adapter, trust_remote_code=spec.trust_remote_code),
    )
    model = load_base(config, spec, len(tokenizer), torch.device("cpu"), precision, None)[0]
    _edit_config(target, precision, unties=adapters.merge(model, adapter))

    source = Source(base.name, base.revision, config, precision)
    layout = SourceLayout(model, source if has_same_type(model, config) else None)

    def unread(tensor: Tensor, dtype: torch.dtype | None) -> Unread:
        return Unread(tensor.nbytes, lambda: tensor.data.to(dtype) if tensor.is_floating_point() else tensor.data)

    own = {name: unread(tensor, dtype) for name, tensor in stored_tensors(model, with_frozen=True).items()}
    unchanged = {key: unread(source[key], dtype) for key in carried.names(layout, spec.has_score_head)}
    weights_files.write(target, layout, own, unchanged, limit)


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
            _write_model(reader, checkpoint, target, dtype, limit)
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
        (target / card.NAME).write_bytes(card.model_card(checkpoint, is_adapter and not merge))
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
