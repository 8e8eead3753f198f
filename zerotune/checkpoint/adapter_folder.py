"""Export an adapter's own folder, whether zerotune or peft wrote it, without the checkpoint that it came from."""

import json
from dataclasses import replace
from pathlib import Path

import torch
from transformers import PreTrainedModel

from zerotune import disk, ownership
from zerotune.checkpoint import card, merge
from zerotune.checkpoint.export import ExportOptions, edit_config, sealed_folder
from zerotune.checkpoint.stored import FORMAT_VERSION
from zerotune.data.images.processor import why_blind
from zerotune.data.tokenizer import load_tokenizer, padding_id
from zerotune.errors import UserError
from zerotune.formats import ExportOrigin
from zerotune.model.description import set_eos_ids, suit_tokenizer_to_classifier, write_config
from zerotune.model.loading.classifier import adapter_classes
from zerotune.model.lora import stored_adapter
from zerotune.model.source import base_weights, side_files
from zerotune.model.source.download import weight_files
from zerotune.options.resolved import ModelSpec

_GENERATION_CONFIG = "generation_config.json"


def _on_its_base(folder: Path, options: ExportOptions) -> ModelSpec:
    """The adapter on its base model, which must still have the weights that the folder has recorded, if it has."""
    spec = ModelSpec(str(folder), flag="the adapter", trust_remote_code=options.trust_remote_code)
    if options.base:
        base = options.base
        if Path(base).is_dir():
            base = str(Path(base).resolve())
        spec = replace(spec, name=base, stored_lora=str(folder))
    else:
        spec = stored_adapter.with_base_model(spec)
    files = weight_files(spec.name, spec.revision)
    if not files:
        raise UserError(
            f"the adapter needs its base model, and there are no weights in {spec.name}. Pass --base MODEL."
        )
    origin = ownership.read_origin(folder)
    if origin and "base" in origin:
        digest = base_weights.digest([base_weights.hash_share(files)])
        if origin["base"]["digest"] != digest:
            raise UserError(
                f"the base model has changed: {spec.name} is not what the adapter was trained on. Name a copy of the "
                "weights that it was trained on with --base MODEL."
            )
    spec = replace(spec, flag="the base model", ignored_tensors=options.ignore_tensors)
    if stored_adapter.read_config(spec).task_type == "SEQ_CLS":
        return replace(spec, has_score_head=True, classes=adapter_classes(spec))
    return spec


def _write_description(target: Path, model: PreTrainedModel, spec: ModelSpec) -> None:
    """The base model's files, with the adapter's tokenizer and stop tokens where it has its own."""
    files = side_files.for_a_merge(spec, _GENERATION_CONFIG)
    for name, content in files.items():
        (target / name).write_bytes(content)
    config = model.config
    config.architectures = [type(model).__name__]
    if spec.has_score_head:
        (target / _GENERATION_CONFIG).unlink(missing_ok=True)
        if spec.classes:
            suit_tokenizer_to_classifier(target, load_tokenizer(spec), max_length=None)
        if spec.classes or config.get_text_config().pad_token_id is None:
            config.get_text_config().pad_token_id = padding_id(load_tokenizer(spec))
    elif (Path(str(spec.stored_lora)) / _GENERATION_CONFIG).exists():
        stop_ids = json.loads(files[_GENERATION_CONFIG]).get("eos_token_id")
        if stop_ids is not None and stop_ids != model.generation_config.eos_token_id:
            if not isinstance(stop_ids, list):
                stop_ids = [stop_ids]
            # The tokenizer's own EOS token comes first, for a config that takes only one.
            eos_id = load_tokenizer(spec).eos_token_id
            set_eos_ids(config, sorted(stop_ids, key=lambda stop_id: stop_id != eos_id))
    write_config(target, config, spec)


def _copy(folder: Path, target: Path, spec: ModelSpec, dtype: torch.dtype | None) -> None:
    """The adapter as it is, but with the present place of its base model."""
    if dtype:
        raise UserError(f"--dtype is for a merge or a checkpoint, and {folder} is an adapter's folder. Add --merge.")
    for path in folder.iterdir():
        if path.is_file() and path.name != ownership.ORIGIN:
            (target / path.name).write_bytes(path.read_bytes())
    config = json.loads((folder / stored_adapter.CONFIG).read_bytes())
    config |= {"base_model_name_or_path": spec.name, "revision": spec.revision}
    disk.write_json(target / stored_adapter.CONFIG, config)


def export_adapter(folder: Path, destination: Path, options: ExportOptions) -> None:
    """Merge the adapter, or copy it with a new place for its base model."""
    spec = _on_its_base(folder, options)
    earlier = ownership.read_origin(folder)
    origin: ExportOrigin = {"format_version": FORMAT_VERSION, "checkpoint": "", "step": 0}
    if earlier:  # A folder that peft wrote has no such record.
        origin["checkpoint"] = earlier["checkpoint"]
        origin["step"] = earlier["step"]
        if earlier.get("apply_chat_template"):
            origin["apply_chat_template"] = True
        if "base" in earlier and not options.merge:
            origin["base"] = {"name": spec.name, "digest": earlier["base"]["digest"]}
    with sealed_folder(destination, origin) as target:
        if not options.merge:
            _copy(folder, target, spec, options.dtype)
            return
        result = merge.merged(spec, options.dtype or torch.bfloat16, options.dtype)
        _write_description(target, result.model, spec)
        edit_config(target, result.dtypes.to_load_in, result.has_own_head, result.model.config)
        result.write(target, options.shard_bytes)
        reads_images = not spec.has_score_head and not why_blind(replace(spec, name=str(target), stored_lora=None))
        (target / card.NAME).write_bytes(card.merge_card(spec.name, folder.resolve().name, reads_images, spec.classes))
