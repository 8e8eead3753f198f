"""LoRA through peft. The adapter's layers are inserted in place, so the rest of the code sees the same model."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import nn

from zerotune.distributed.parameters import gathered
from zerotune.errors import UserError, first_line
from zerotune.formats import Json
from zerotune.model import targets, towers
from zerotune.model.quantized import is_quantized, with_true_shapes
from zerotune.model.skeleton import freeze_unmatched, fused_weights
from zerotune.options.resolved import ModelSpec, NewLora

if TYPE_CHECKING:  # peft is slow to import, and a run without LoRA does not need it.
    from peft import LoraConfig, PeftModel
    from transformers import PreTrainedModel


def stored_config(name: str) -> LoraConfig:
    """The config of the adapter in a folder or on the hub, set up for training."""
    from peft import PeftConfig

    try:
        config = PeftConfig.from_pretrained(name)
    except Exception as error:
        raise UserError(f"{name} is not a peft adapter: {first_line(error)}") from None
    if config.peft_type != "LORA":
        raise UserError(f"{name} is a {config.peft_type.value} adapter, and only LoRA is supported.")
    config.inference_mode = False
    return config


def trained_rows(indices: list[int] | dict[str, list[int]] | None) -> set[int]:
    """The tokens in the `trainable_token_indices` of an adapter's config, which may list them by module."""
    return {row for rows in (indices.values() if isinstance(indices, dict) else [indices or []]) for row in rows}


def with_base_model(spec: ModelSpec) -> ModelSpec:
    """A spec that names an adapter's folder becomes that adapter on its base model. Any other is returned as it is."""
    folder = Path(spec.name)
    if not (folder / "adapter_config.json").exists() or (folder / "config.json").exists():
        return spec
    config = stored_config(spec.name)
    if spec.stored_lora or spec.trainable or (spec.new_lora and spec.new_lora.rank != config.r):
        raise UserError(
            f"{spec.flag} {spec.name} is an adapter. To train something else on top of it, merge it first: "
            "zerotune export --merge."
        )
    if Path(base := config.base_model_name_or_path).is_absolute() and not Path(base).is_dir():
        raise UserError(
            f"{spec.flag} {spec.name} is an adapter whose base model is no longer in {base}. Name the new place with "
            f"--model_name BASE --load_lora_from {spec.name}, or export the adapter again with --base BASE."
        )
    return replace(
        spec, name=config.base_model_name_or_path, revision=config.revision, stored_lora=spec.name, new_lora=None
    )


def _targets(model: PreTrainedModel, spec: ModelSpec, lora: NewLora) -> Json:
    """The keys of peft's config that say where the adapter goes. They must mean the same on the model with towers."""
    chosen, absent = targets.choose(model, lora.targets), towers.removed(model)
    if spec.version == 1:
        return {"target_modules": "all-linear" if lora.targets in ((), ("all-linear",)) else list(lora.targets)}
    # peft takes a bare gate_proj or down_proj to mean the fused experts too.
    least_parts = 2 if any(map(fused_weights, model.modules())) else 1
    return {
        "target_modules": targets.shortest_names(model, chosen.modules, least_parts),
        "target_parameters": targets.shortest_names(model, chosen.parameters, 2) or None,
        "exclude_modules": rf"({'|'.join(map(re.escape, absent))})(\..*)?" if absent else None,
    }


def _new_config(model: PreTrainedModel, spec: ModelSpec, lora: NewLora, new_tokens: list[int]) -> LoraConfig:
    from peft import LoraConfig

    where, whole = _targets(model, spec, lora), targets.whole_modules(model, lora.whole_modules)
    saved = {inner for name in whole for inner in model.get_submodule(name).modules()}
    if spec.load_in_4bit and any(is_quantized(weight) for module in saved for weight in module.parameters()):
        raise UserError("--modules_to_save names a module that is in 4 bits, and so cannot train in full.")
    embedding, head = model.get_input_embeddings(), None if spec.has_score_head else model.get_output_embeddings()
    untied = [] if head is None or head.weight is embedding.weight else [head]  # peft follows a tied head by itself.
    rows = {name: new_tokens for name, module in model.named_modules() if module in {embedding, *untied} - saved}
    return LoraConfig(
        task_type="SEQ_CLS" if spec.has_score_head else "CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        # peft refuses to load a config that has both. `add_adapter` puts the dropout in.
        lora_dropout=0.0 if where.get("target_parameters") else lora.dropout,
        use_rslora=lora.is_rank_stabilized,
        modules_to_save=(whole if towers.removed(model) else list(lora.whole_modules)) or None,
        trainable_token_indices=rows if new_tokens and rows else None,
        revision=spec.revision,
        **where,
    )


def mark_trainable(skeleton: PreTrainedModel, spec: ModelSpec) -> None:
    """On a model without weights, add the spec's adapter or freeze what it does not train."""
    if spec.trainable:
        freeze_unmatched(skeleton, spec.trainable)
    if not spec.uses_lora:
        return
    from peft import get_peft_model

    config = _new_config(skeleton, spec, spec.new_lora, []) if spec.new_lora else stored_config(str(spec.stored_lora))
    config.trainable_token_indices = None  # The skeleton's vocabulary has not been resized.
    try:
        with torch.device("meta"):
            get_peft_model(skeleton, config)
    except ValueError as error:
        raise UserError(f"LoRA cannot be added to {spec.name}: {first_line(error)}") from None


def adapted(model: nn.Module) -> str:
    """What the model's adapter trains, in words, with the number of modules of each name."""
    low_rank, whole = Counter[str](), Counter[str]()
    for name, module in model.named_modules():
        last = name.replace(".base_layer", "").rpartition(".")[2]
        if hasattr(module, "lora_A"):
            low_rank[f"{last}.{module.parameter_name}" if hasattr(module, "parameter_name") else last] += 1
        elif isinstance(getattr(module, "modules_to_save", None), nn.ModuleDict):
            whole[last] += 1
    listed = [", ".join(f"{name} ({count})" for name, count in counts.items()) for counts in (low_rank, whole)]
    return listed[0] + (f"; in full, {listed[1]}" if whole else "")


def merge(model: PreTrainedModel, adapter: Path) -> bool:
    """Merge a stored adapter into the model. Returns whether that has untied the LM head from the embeddings."""
    from peft import PeftModel

    head = model.get_output_embeddings()
    was_tied = head is not None and head.weight is model.get_input_embeddings().weight
    wrapped = PeftModel.from_pretrained(model, adapter)
    if was_tied:  # Otherwise an update of either would go into both.
        head.weight = nn.Parameter(head.weight.detach().clone())
    wrapped.merge_and_unload()
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    if was_tied and torch.equal(head.weight, embedding.weight):
        head.weight = embedding.weight
    return was_tied and head.weight is not embedding.weight


def _load(model: PreTrainedModel, spec: ModelSpec, new_tokens: list[int]) -> PeftModel:
    from peft import PeftModel

    name = str(spec.stored_lora)
    config = stored_config(name)
    if spec.has_score_head:
        config.task_type = "SEQ_CLS"  # This adds the score head to what trains.
    if set(new_tokens) - trained_rows(config.trainable_token_indices) and not config.modules_to_save:
        raise UserError(f"{name} has no embeddings for the tokens added now. Merge it first: zerotune export --merge.")
    try:
        return PeftModel.from_pretrained(model, name, config=config, is_trainable=True, autocast_adapter_dtype=False)
    except (RuntimeError, ValueError, KeyError, OSError) as error:
        raise UserError(
            f"--load_lora_from {name} does not fit {spec.name}: {' '.join(str(error).split())[:300]}"
        ) from None


def add_adapter(model: PreTrainedModel, spec: ModelSpec, new_tokens: list[int]) -> LoraConfig:
    """Add the spec's adapter, and return its config. Call this outside `zero.Init`: the engine shards it later."""
    from peft import get_peft_model

    ends = [model.get_input_embeddings(), getattr(model, "score", None) or model.get_output_embeddings()]
    weights = [parameter for module in ends for parameter in module.parameters()]  # peft copies rows out of these.
    with gathered(weights), with_true_shapes(model):
        if spec.new_lora:
            config = _new_config(model, spec, spec.new_lora, new_tokens)
            wrapped = get_peft_model(model, config, autocast_adapter_dtype=False)
        else:
            wrapped = _load(model, spec, new_tokens)
    if spec.new_lora and spec.new_lora.dropout:
        for module in [module for module in model.modules() if hasattr(module, "lora_dropout")]:
            module.lora_dropout["default"] = nn.Dropout(spec.new_lora.dropout)
    config = wrapped.peft_config["default"]
    config.base_model_name_or_path = str(Path(spec.name).resolve()) if Path(spec.name).is_dir() else spec.name
    return config
