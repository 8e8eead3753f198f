"""Export a checkpoint as a Hugging Face folder, in one CPU process that holds one output shard at a time."""

import contextlib
import functools
import json
import math
import shutil
import stat
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, PreTrainedConfig

from zerotune import console, disk, ownership
from zerotune.checkpoint import card, carried, merge, rounding, shards, stored
from zerotune.checkpoint.base_model import Base, source_of, verified_base
from zerotune.checkpoint.rounding import ExportDtypes, TensorUpdate
from zerotune.checkpoint.stored import ADAPTER_CONFIG, Checkpoint
from zerotune.checkpoint.trust import check_model_code
from zerotune.errors import UserError
from zerotune.formats import CheckpointState, ExportOrigin, Json
from zerotune.migration.records import has_all_shards
from zerotune.model.loading.audit import ties, untied
from zerotune.model.loading.blueprint import skeleton
from zerotune.model.loading.classifier import ADAPTER_HEAD
from zerotune.model.loading.load import DTYPES
from zerotune.model.lora import stored_adapter
from zerotune.model.rope.stored import ADAPTER_FILE
from zerotune.model.source import side_files, weights_files
from zerotune.model.source.layout import SourceLayout
from zerotune.model.source.weights_files import Unread
from zerotune.options.resolved import ModelSpec
from zerotune.settings import Settings

_MODEL = "model."
"""The prefix of the transformers model's tensors. The others, such as a value head's, are not exported."""


@dataclass(frozen=True)
class ExportOptions:
    """What the present command has asked of an export."""

    merge: bool = False
    dtype: torch.dtype | None = None
    shard_bytes: int = stored.EXPORT_SHARD_GIB << 30
    base: str | None = None
    """Where an adapter's base model is now, if it has moved."""
    trust_remote_code: bool = False
    ignore_tensors: str | None = None
    completes_side_files: bool = False
    """Whether to ask the hub for the source's processor and license files, which an offline run could not get."""


def _tensors(
    reader: shards.Reader,
    state: CheckpointState,
    prefix: str,
    dtype: torch.dtype | None,
    written_in: torch.dtype | None,
) -> dict[str, Unread]:
    """The checkpoint's tensors whose names start with the prefix, by the rest of their names.

    They are read in `dtype`, or else in the one that the model had them in.
    """
    tensors = {}
    for name, entry in state["tensors"].items():
        if not name.startswith(prefix):
            continue
        read_in = getattr(torch, entry["dtype"])
        if dtype and read_in.is_floating_point:
            read_in = dtype
        nbytes = math.prod(entry["shape"]) * (written_in or read_in).itemsize
        read = functools.partial(reader.whole, name, entry["shape"], read_in)
        tensors[name.removeprefix(prefix)] = Unread(nbytes, read)
    return tensors


def edit_config(target: Path, dtype: torch.dtype, has_own_head: bool, parsed: PreTrainedConfig) -> None:
    """Make an export's config.json agree with its tensors. `parsed` is that config as transformers reads it."""
    config = json.loads((target / "config.json").read_bytes())
    config = side_files.with_dtype(config, rounding.name_of(dtype))
    if has_own_head and ties(parsed):
        for part in (config, config.get("text_config") or {}):
            part["tie_word_embeddings"] = False
    disk.write_json(target / "config.json", config)


def _changes(checkpoint: Checkpoint, model_tensors: dict[str, Unread]) -> Iterator[TensorUpdate]:
    """A sample of what training has changed. It is stored only if the source is in half precision."""
    file = checkpoint.path / stored.STARTING_VALUES
    if not file.exists():
        return
    for name, before in load_file(file).items():
        after = model_tensors[name].read()
        yield TensorUpdate(before, carried.sampled_values(after), after.numel())


def _dtypes_of_the_run(state: CheckpointState, layout: SourceLayout, chosen: torch.dtype | None) -> ExportDtypes:
    """Where a checkpoint has no record of its source's dtypes, each tensor keeps the one that it had in the run."""
    dtypes: dict[str, torch.dtype] = {}
    for full_name, entry in state["tensors"].items():
        name = full_name.partition(".")[2]
        dtypes |= dict.fromkeys(layout.renamed.get(name, [name]), getattr(torch, entry["dtype"]))
    return ExportDtypes(dtypes, DTYPES[state["options"]["precision"]], chosen)


def _write_model(
    reader: shards.Reader, checkpoint: Checkpoint, spec: ModelSpec, target: Path, options: ExportOptions
) -> None:
    state = checkpoint.state()
    config = AutoConfig.from_pretrained(target, trust_remote_code=spec.trust_remote_code)
    model = skeleton(config, spec)
    embedding_and_head = (model.get_input_embeddings(), model.get_output_embeddings())
    names = [f"{_MODEL}{name}.weight" for name, module in model.named_modules() if module in embedding_and_head]
    # A checkpoint stores tied weights once, so it has both names only if the run trained them apart.
    has_own_head = sum(name in state["tensors"] for name in names) == 2
    if has_own_head and ties(config):
        model = skeleton(untied(config), spec)
    keys_file = checkpoint.path / stored.SOURCE_KEYS
    source_keys = None
    if keys_file.exists():
        source_keys = json.loads(keys_file.read_bytes())
    layout = SourceLayout(model, source_keys)

    dtypes = carried.source_dtypes(checkpoint.path, options.dtype)
    if dtypes:
        changes = _changes(checkpoint, _tensors(reader, state, _MODEL, torch.float32, None))
        dtypes = dtypes.keeping(changes, computed_in=DTYPES[state["options"]["precision"]])
    else:
        dtypes = _dtypes_of_the_run(state, layout, options.dtype)
    edit_config(target, dtypes.to_load_in, has_own_head, config)
    # The master weights are read in fp32, so that each tensor is rounded only once, to the dtype it is written in.
    model_tensors = _tensors(reader, state, _MODEL, torch.float32, dtypes.to_load_in)
    unchanged = _tensors(reader, state, carried.PREFIX, None, options.dtype)
    weights_files.write(target, layout, model_tensors, unchanged, dtypes.cast, options.shard_bytes)


def _write_adapter(
    reader: shards.Reader, state: CheckpointState, target: Path, dtype: torch.dtype | None, base: Base | None
) -> str:
    """Returns the name of the base model, as the adapter's config has it."""
    (target / "config.json").unlink()  # With it, transformers would take the folder for a whole model.
    config = json.loads((target / ADAPTER_CONFIG).read_bytes())
    if base:
        config |= {"base_model_name_or_path": base.name, "revision": base.revision}
        disk.write_json(target / ADAPTER_CONFIG, config)
    weights = {}
    for name, unread in _tensors(reader, state, _MODEL, dtype, None).items():
        weights[stored_adapter.name_in_file(name)] = unread.read()
    for key, unread in _tensors(reader, state, carried.PREFIX, dtype, None).items():
        weights[key] = unread.read()
    aliases_file = reader.folder / stored.ALIASES
    if aliases_file.exists():
        aliases = json.loads(aliases_file.read_bytes())
        # safetensors refuses tensors that share their memory.
        weights |= {alias: weights[original].clone() for alias, original in aliases.items()}
    save_file(weights, target / stored_adapter.WEIGHTS, {"format": "pt"})
    return str(config["base_model_name_or_path"])


def _write_merged(
    reader: shards.Reader, checkpoint: Checkpoint, spec: ModelSpec, base: Base, target: Path, options: ExportOptions
) -> None:
    state = checkpoint.state()
    # A merge loads the adapter from a folder, so it is first exported to a temporary one.
    adapter = target / "adapter"
    shutil.copytree(checkpoint.path / stored.DESCRIPTION, adapter, copy_function=shutil.copyfile)
    (target / ADAPTER_CONFIG).unlink()
    for name in (ADAPTER_FILE, ADAPTER_HEAD):  # The merged model's config has what these hold.
        (target / name).unlink(missing_ok=True)
    _write_adapter(reader, state, adapter, None, base)
    spec = replace(
        spec,
        name=base.name,
        revision=base.revision,
        flag="the base model",
        new_lora=None,
        stored_lora=str(adapter),
        rope_scaling=None,  # The adapter's folder has it.
        load_in_4bit=False,
        vocabulary=checkpoint.vocabulary_size(),
    )
    result = merge.merged(spec, options.dtype or DTYPES[state["options"]["precision"]], options.dtype)
    edit_config(target, result.dtypes.to_load_in, result.has_own_head, result.model.config)
    result.write(target, options.shard_bytes)
    shutil.rmtree(adapter)


@contextlib.contextmanager
def sealed_folder(destination: Path, origin: ExportOrigin) -> Iterator[Path]:
    """A folder to fill. It then gets its zerotune.json, and atomically replaces `destination`."""
    with disk.replacing_folder(destination, ownership.ORIGIN) as target:
        yield target
        for path in target.glob("*.safetensors"):  # safetensors makes files that only their owner can read.
            path.chmod(target.stat().st_mode & 0o666)
        disk.write_json(target / ownership.ORIGIN, origin | {"files": ownership.list_files(target)})
        earlier = ownership.read_origin(destination)
        earlier_files = earlier.get("files", {}) if earlier else {}
        ownership.move_out_foreign(destination, earlier_files, [ownership.ORIGIN])


def export(checkpoint: Checkpoint, destination: Path, options: ExportOptions) -> None:
    """Write the export, atomically replacing `destination`."""
    state = checkpoint.state()
    is_adapter = checkpoint.holds_adapter
    if options.base and not is_adapter:
        raise UserError(f"--base is for an adapter, and {checkpoint.path} holds a whole model. Leave it out.")
    if options.merge or options.base or not is_adapter:
        check_model_code(checkpoint.path / stored.DESCRIPTION, state["options"], options.trust_remote_code)
    spec = replace(Settings.recorded(state).model_spec, trust_remote_code=options.trust_remote_code)
    spec = replace(spec, ignored_tensors=options.ignore_tensors or spec.ignored_tensors)
    base = None
    if is_adapter and (options.merge or options.base):
        base = verified_base(checkpoint, options.base, options.trust_remote_code)

    origin: ExportOrigin = {"format_version": stored.FORMAT_VERSION, "checkpoint": state["id"], "step": state["step"]}
    if state.get("templates_strings"):
        origin["apply_chat_template"] = True
    with shards.Reader(checkpoint.path) as reader, sealed_folder(destination, origin) as target:
        shutil.copytree(checkpoint.path / stored.DESCRIPTION, target, dirs_exist_ok=True, copy_function=shutil.copyfile)
        # `copytree` also copies the folder's mode, and the checkpoint may be read-only.
        target.chmod(target.stat().st_mode | stat.S_IRWXU)
        if options.completes_side_files:
            side_files.add_missing(target, *source_of(state))
        if not is_adapter:
            _write_model(reader, checkpoint, spec, target, options)
        elif options.merge and base:
            _write_merged(reader, checkpoint, spec, base, target, options)
        else:
            name = _write_adapter(reader, state, target, options.dtype, base)
            if digest := state.get("base_digest"):
                origin["base"] = {"name": name, "digest": digest}
        (target / card.NAME).write_bytes(card.model_card(checkpoint, is_adapter and not options.merge))


def mention_differences(trained_with: Json, is_merged: bool) -> None:
    """Say where an export differs from what ran under these recorded options."""
    if is_merged and trained_with["load_in_4bit"]:
        console.notice(
            "the adapter was trained on 4-bit weights and is merged into the unquantized ones, "
            "so the outputs differ somewhat"
        )


def is_export_of(folder: Path, checkpoint: Checkpoint) -> bool:
    """Whether the folder was exported from the checkpoint, and still has all its files."""
    origin = ownership.read_origin(folder)
    return origin is not None and origin["checkpoint"] == checkpoint.state()["id"] and has_all_files(folder)


def has_all_files(folder: Path) -> bool:
    """Whether no file of an export is missing. The user may have edited some."""
    origin = ownership.read_origin(folder)
    if not origin or "files" not in origin:
        return has_all_shards(folder)
    for name, entry in origin["files"].items():
        path = folder / name
        if not path.is_file():
            return False
        if name.endswith(".safetensors") and path.stat().st_size != entry["bytes"]:
            return False
    return True
