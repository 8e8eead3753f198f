"""LoRA through peft. The adapter's layers are inserted in place, so the rest of the code sees the same model."""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import nn

from zerotune.distributed.parameters import gathered
from zerotune.errors import UserError, first_line
from zerotune.formats import Json
from zerotune.model.lora import stored_adapter, targets
from zerotune.model.structure import towers, vocabulary
from zerotune.model.structure.quantized import is_quantized, with_true_shapes
from zerotune.model.structure.skeleton import freeze_unmatched, fused_weights
from zerotune.options.resolved import ModelSpec, NewLora

if TYPE_CHECKING:  # peft is slow to import, and a run without LoRA does not need it.
    from peft import LoraConfig
    from transformers import PreTrainedModel


class Adapter(NamedTuple):
    """The adapter that a model has been given."""

    config: LoraConfig
    stored: stored_adapter.LoadedAdapter | None
    """If it was loaded from a file, what else that holds, which its exports must keep."""


def _targets(model: PreTrainedModel, spec: ModelSpec, lora: NewLora) -> Json:
    """The keys of peft's config that say where the adapter goes. They must mean the same on the model with towers."""
    chosen, absent = targets.choose(model, lora.targets), towers.removed(model)
    if not spec.loading.chooses_targets:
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
    tables = set(vocabulary.token_tables(model) if spec.loading.grows_every_table else [embedding, head])
    if head is not None and head.weight is embedding.weight:  # peft follows a tied head by itself.
        tables.remove(head)
    rows = {name: new_tokens for name, module in model.named_modules() if module in tables - saved}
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

    config = _new_config(skeleton, spec, spec.new_lora, []) if spec.new_lora else stored_adapter.read_config(spec)
    config.trainable_token_indices = None  # The skeleton's vocabulary has not been resized.
    config.init_lora_weights = True  # Others would decompose weights that have no values.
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


def add_adapter(model: PreTrainedModel, spec: ModelSpec, new_tokens: list[int], skips_frozen: bool) -> Adapter:
    """Add the spec's adapter. Call this outside `zero.Init`: the engine shards it later.

    For `skips_frozen`, see `stored_adapter.load`.
    """
    from peft import get_peft_model

    # peft copies rows out of these modules.
    copied = [*vocabulary.token_tables(model), *filter(None, [getattr(model, "score", None)])]
    weights = [parameter for module in copied for parameter in module.parameters()]
    stored = None
    with with_true_shapes(model):
        if spec.new_lora:
            with gathered(weights):
                config = _new_config(model, spec, spec.new_lora, new_tokens)
                wrapped = get_peft_model(model, config, autocast_adapter_dtype=False)
        else:
            stored = stored_adapter.load(model, spec, weights, skips_frozen)
            wrapped = stored.wrapped
    if spec.new_lora and spec.new_lora.dropout:
        for module in [module for module in model.modules() if hasattr(module, "lora_dropout")]:
            module.lora_dropout["default"] = nn.Dropout(spec.new_lora.dropout)
    config = wrapped.peft_config["default"]
    config.base_model_name_or_path = str(Path(spec.name).resolve()) if Path(spec.name).is_dir() else spec.name
    config.revision = spec.revision
    return Adapter(config, stored)
