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

    @property
    def rows(self) -> set[int]:
        """The tokens whose embeddings it trains."""
        return stored_adapter.trained_rows(self.config.trainable_token_indices)


def _outside_towers(model: PreTrainedModel) -> str | None:
    """peft's `exclude_modules` for the towers that were not loaded."""
    tower_names = towers.removed(model)
    if not tower_names:
        return None
    any_tower = "|".join(map(re.escape, tower_names))
    return rf"({any_tower})(\..*)?"


def _as_trl_gives_them(model: PreTrainedModel, lora: NewLora) -> Json:
    modules: list[str] | str | None = list(lora.targets) or None
    if len(lora.targets) == 1 and not re.fullmatch(r"[\w.]+", lora.targets[0]):
        modules = lora.targets[0]  # peft takes a lone string for "all-linear" or for a regular expression.
    return {
        "target_modules": modules,
        "target_parameters": list(lora.parameters) or None,
        "exclude_modules": _outside_towers(model),
    }


def _targets(model: PreTrainedModel, spec: ModelSpec, lora: NewLora) -> Json:
    """The keys of peft's config that say where the adapter goes. They must mean the same on the model with towers."""
    if spec.loading.lets_peft_choose:
        return _as_trl_gives_them(model, lora)
    chosen = targets.choose(model, spec.lora_targets)
    if spec.trains_vision:
        chosen = targets.with_tower(model, chosen, spec.unused_modules)
    if not spec.loading.chooses_targets:
        if lora.targets in ((), ("all-linear",)):
            return {"target_modules": "all-linear"}
        return {"target_modules": list(lora.targets)}

    # peft takes a bare gate_proj or down_proj to mean the fused experts too.
    has_fused_experts = any(map(fused_weights, model.modules()))
    least_parts = 2 if has_fused_experts else 1
    return {
        "target_modules": targets.shortest_names(model, chosen.modules, least_parts),
        "target_parameters": targets.shortest_names(model, chosen.parameters, least_parts=2) or None,
        "exclude_modules": _outside_towers(model),
    }


def _fully_trained_modules(model: PreTrainedModel, spec: ModelSpec, names: list[str]) -> set[nn.Module]:
    """The modules of these names and all inside them. Raises a UserError if one of them is in 4 bits."""
    modules: set[nn.Module] = set()
    for name in names:
        module = model.get_submodule(name)
        if spec.load_in_4bit and any(map(is_quantized, module.parameters())):
            raise UserError("--modules_to_save names a module that is in 4 bits, and so cannot train in full.")
        modules.update(module.modules())
    return modules


def _token_indices(
    model: PreTrainedModel, spec: ModelSpec, new_tokens: list[int], fully_trained: set[nn.Module]
) -> dict[str, list[int]] | None:
    """peft's `trainable_token_indices`: the rows that train, for each table that does not already train in full."""
    embedding = model.get_input_embeddings()
    head = None if spec.has_score_head else model.get_output_embeddings()
    tables = {embedding, head}
    if spec.loading.grows_every_table:
        tables = set(vocabulary.token_tables(model))
    if head is not None and head.weight is embedding.weight:  # peft follows a tied head by itself.
        tables.remove(head)
    tables -= fully_trained
    rows = {name: new_tokens for name, module in model.named_modules() if module in tables}
    if not new_tokens or not rows:
        return None
    return rows


def _new_config(model: PreTrainedModel, spec: ModelSpec, lora: NewLora, new_tokens: list[int]) -> LoraConfig:
    from peft import LoraConfig

    target_keys = _targets(model, spec, lora)
    full_names = targets.whole_modules(model, lora.whole_modules)
    fully_trained = _fully_trained_modules(model, spec, full_names)
    token_indices = _token_indices(model, spec, new_tokens, fully_trained)
    modules_to_save = list(lora.whole_modules)
    if towers.removed(model):
        modules_to_save = full_names  # A short name could also match inside a tower, once the model has it again.
    dropout = lora.dropout
    if target_keys.get("target_parameters") or spec.loading.lets_peft_choose:  # peft may add parameters by itself.
        dropout = 0.0  # peft refuses to load a config that has both. `add_adapter` puts the dropout in.
    return LoraConfig(
        task_type="SEQ_CLS" if spec.has_score_head else "CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=dropout,
        use_rslora=lora.is_rank_stabilized,
        modules_to_save=modules_to_save or None,
        trainable_token_indices=token_indices,
        revision=spec.revision,
        **target_keys,
    )


def mark_trainable(skeleton: PreTrainedModel, spec: ModelSpec) -> None:
    """On a model without weights, add the spec's adapter or freeze what it does not train."""
    if spec.trainable:
        freeze_unmatched(skeleton, spec.trainable)
    if not spec.uses_lora:
        return
    from peft import get_peft_model

    if spec.new_lora:
        config = _new_config(skeleton, spec, spec.new_lora, new_tokens=[])
    else:
        config = stored_adapter.read_config(spec)
    if spec.has_score_head and config.task_type == "CAUSAL_LM":
        raise UserError(
            f"the adapter {spec.stored_lora} is a language model's, and has no head to score or classify with. Merge "
            f"it first, with zerotune export {spec.stored_lora} FOLDER --merge, and start from that."
        )
    config.trainable_token_indices = None  # The skeleton's vocabulary has not been resized.
    config.init_lora_weights = True  # Others would decompose weights that have no values.
    try:
        with torch.device("meta"):
            get_peft_model(skeleton, config)
    except (ValueError, re.error) as error:
        raise UserError(f"LoRA cannot be added to {spec.name}: {first_line(error)}") from None


def _with_counts(counts: Counter[str]) -> str:
    return ", ".join(f"{name} ({count})" for name, count in counts.items())


def adapted(model: nn.Module) -> str:
    """What the model's adapter trains, in words, with the number of modules of each name."""
    low_rank = Counter[str]()
    in_full = Counter[str]()
    for name, module in model.named_modules():
        # peft nests its wrappers if several parameters of one module are adapted.
        label = name.replace(".base_layer", "").rpartition(".")[2]
        if hasattr(module, "lora_A"):
            if hasattr(module, "parameter_name"):
                label = f"{label}.{module.parameter_name}"
            low_rank[label] += 1
        elif isinstance(getattr(module, "modules_to_save", None), nn.ModuleDict):
            in_full[label] += 1
    if in_full:
        return f"{_with_counts(low_rank)}; in full, {_with_counts(in_full)}"
    return _with_counts(low_rank)


def _parameters_peft_copies(model: PreTrainedModel) -> list[nn.Parameter]:
    """Those of the token tables and the score head. peft copies rows out of them, and so must see them gathered."""
    modules = vocabulary.token_tables(model)
    if score_head := getattr(model, "score", None):
        modules.append(score_head)
    parameters: list[nn.Parameter] = []
    for module in modules:
        parameters.extend(module.parameters())
    return parameters


def _check_rows_can_train(model: PreTrainedModel, config: LoraConfig) -> None:
    """peft cannot give one table both LoRA's factors and rows that train."""
    from peft.tuners.tuners_utils import check_target_module_exists

    if not config.trainable_token_indices:
        return
    tables = vocabulary.token_tables(model)
    for name, module in model.named_modules():
        if module in tables and check_target_module_exists(config, name):
            raise UserError(
                f"LoRA's targets include {name}, so the adapter cannot train its rows for new or untrained tokens. "
                "Leave it out of --lora_targets. --modules_to_save can train all of it."
            )


def adapts_token_tables(model: PreTrainedModel) -> bool:
    """Whether the embeddings or the LM head have LoRA's factors, so that none of their rows can train."""
    return hasattr(model.get_input_embeddings(), "lora_A") or hasattr(model.get_output_embeddings(), "lora_A")


def add_adapter(model: PreTrainedModel, spec: ModelSpec, new_tokens: list[int], skips_frozen: bool) -> Adapter:
    """Add the spec's adapter. Call this outside `zero.Init`: the engine shards it later.

    For `skips_frozen`, see `stored_adapter.load`.
    """
    from peft import get_peft_model

    copied = _parameters_peft_copies(model)
    stored = None
    with with_true_shapes(model):
        if spec.new_lora:
            with gathered(copied):
                config = _new_config(model, spec, spec.new_lora, new_tokens)
                _check_rows_can_train(model, config)
                wrapped = get_peft_model(model, config, autocast_adapter_dtype=False)
        else:
            stored = stored_adapter.load(model, spec, copied, skips_frozen)
            wrapped = stored.wrapped
    if spec.new_lora and spec.new_lora.dropout:
        lora_layers = [module for module in model.modules() if hasattr(module, "lora_dropout")]
        for module in lora_layers:
            module.lora_dropout["default"] = nn.Dropout(spec.new_lora.dropout)
    config = wrapped.peft_config["default"]
    if spec.new_lora and not config.target_parameters:
        config.lora_dropout = spec.new_lora.dropout
    config.base_model_name_or_path = spec.name
    if Path(spec.name).is_dir():  # The adapter must find its base from any working directory.
        config.base_model_name_or_path = str(Path(spec.name).resolve())
    config.revision = spec.revision
    return Adapter(config, stored)
