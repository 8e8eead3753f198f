"""Read an adapter that peft or zerotune has saved, and load it with every tensor accounted for."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn
from transformers.modeling_utils import load_state_dict

from zerotune.distributed import patches
from zerotune.distributed.parameters import gathered, is_sharded
from zerotune.errors import UserError, first_line, is_out_of_memory
from zerotune.model.source.accounting import Ledger
from zerotune.model.source.download import ADAPTER_FILES, weight_files
from zerotune.model.structure.quantized import plain_values
from zerotune.options.resolved import ModelSpec

if TYPE_CHECKING:  # peft is slow to import, and a run without LoRA does not need it.
    from peft import LoraConfig, PeftModel
    from transformers import PreTrainedModel

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."
"""What the names in an adapter's file start with."""

_UNSUPPORTED = ("alora_invocation_tokens", "layer_replication", "arrow_config", "megatron_config", "monteclora_config")
"""These change the tokens or layers that an adapter acts on, or its loss, in code of peft's that does not run here."""
_REWRITES_BASE = ("pissa", "olora", "loftq")
"""Loading such an adapter repeats its initialization, which subtracts the first factors from the base weights."""
_NOT_REPEATABLE = ("pissa_niter", "corda", "astra", "lora_ga")
"""These rewrite the base weights too, but from random numbers or from data that the adapter does not hold."""
_ERROR_CHARACTERS_SHOWN = 300


class LoadedAdapter(NamedTuple):
    """A stored adapter on its model."""

    wrapped: PeftModel
    frozen: dict[str, Tensor]
    """The file's tensors that do not train, such as resized embeddings, by their names in the file."""
    aliases: dict[str, str]
    """Where the file holds a trained parameter under further names, the first name for each of those."""
    has_tied_factors: bool
    """Whether two trained parameters are views of one tensor, which ZeRO would train apart."""


def is_adapter(folder: Path) -> bool:
    """Whether the folder holds an adapter, and not a whole model."""
    return (folder / CONFIG).exists() and not (folder / "config.json").exists()


def read_config(spec: ModelSpec) -> LoraConfig:
    """The config of the spec's stored adapter, set up for training."""
    from peft import PeftConfig

    name = str(spec.stored_lora)
    try:
        config = PeftConfig.from_pretrained(name, revision=spec.pinned(name))
    except Exception as error:
        raise UserError(f"{name} is not a peft adapter: {first_line(error)}") from None
    if config.peft_type != "LORA":
        raise UserError(f"{name} is a {config.peft_type.value} adapter, and only LoRA is supported.")
    for key in _UNSUPPORTED:
        if getattr(config, key, None):
            raise UserError(f"the adapter {name} sets {key}, which is not supported. Use it with peft.")
    if str(config.init_lora_weights).lower().startswith(_NOT_REPEATABLE) and spec.loading.checks_tensors:
        raise UserError(
            f"the adapter {name} began with init_lora_weights={config.init_lora_weights}, which changed the base "
            "weights in a way that cannot be repeated. Save it with peft's path_initial_model_for_weight_conversion, "
            "or set init_lora_weights to true in its config and name the changed base model."
        )
    config.inference_mode = False
    return config


def rewrites_base(config: LoraConfig) -> bool:
    """Whether loading the adapter changes the base weights that it adapts."""
    return str(config.init_lora_weights).lower().startswith(_REWRITES_BASE)


def with_base_model(spec: ModelSpec) -> ModelSpec:
    """A spec that names an adapter's folder becomes that adapter on its base model. Any other is returned as it is."""
    if not is_adapter(Path(spec.name)):
        return spec
    if spec.stored_lora or spec.trainable:
        raise UserError(
            f"{spec.flag} {spec.name} is an adapter. To train something else on top of it, merge it first: "
            f"zerotune export {spec.name} FOLDER --merge."
        )
    adapted = replace(spec, stored_lora=spec.name, new_lora=None)
    config = read_config(adapted)
    base = config.base_model_name_or_path
    if not base or (Path(base).is_absolute() and not Path(base).is_dir()):
        problem = "that does not name its base model"
        if base:
            problem = f"whose base model is no longer in {base}"
        raise UserError(
            f"{spec.name} is an adapter {problem}. To train it, pass --model_name BASE --load_lora_from {spec.name}. "
            "To merge it or to record the new place, run `zerotune export` with --base BASE."
        )
    return replace(adapted, name=base, revision=spec.pinned(base, config.revision))


def headers(spec: ModelSpec) -> dict[str, Tensor]:
    """The tensors of the spec's stored adapter, without their data."""
    name = str(spec.stored_lora)
    files = weight_files(name, spec.pinned(name), ADAPTER_FILES)
    if not files:
        raise UserError(f"the adapter {name} has no {WEIGHTS}.")
    try:
        return load_state_dict(str(files[0]), "meta")
    except Exception as error:
        raise UserError(f"the weights of the adapter {name} cannot be loaded: {first_line(error)}") from None


def trained_rows(indices: list[int] | dict[str, list[int]] | None) -> set[int]:
    """The tokens in the `trainable_token_indices` of an adapter's config, which may list them by module."""
    if not isinstance(indices, dict):
        return set(indices or [])
    rows: set[int] = set()
    for module_rows in indices.values():
        rows.update(module_rows)
    return rows


def stored_rows(model: PreTrainedModel, spec: ModelSpec) -> int | None:
    """The rows of the embeddings or the LM head, if the adapter's file holds either one whole."""
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    names = "|".join(re.escape(name) for name, module in model.named_modules() if module in tables)
    # The table may lie inside any number of peft's wrappers.
    pattern = rf"{re.escape(PREFIX)}({names})(\.(token_adapter|base_layer|original_module))*\.weight"
    for key, tensor in headers(spec).items():
        if re.fullmatch(pattern, key) and tensor.dim() == 2:
            return len(tensor)
    return None


def name_in_file(name: str) -> str:
    """The name that peft stores a tensor of the adapted model under."""
    name = re.sub(r"(\.modules_to_save)?\.default\b", "", name.removeprefix(PREFIX))
    return PREFIX + name.replace("lora_magnitude_vector.weight", "lora_magnitude_vector")


def _is_a_copy(key: str, tensors: Mapping[str, Tensor]) -> bool:
    """With `save_embedding_layers`, peft stores some tensors again under names that it never reads."""
    module, _, last = key.rpartition(".")
    return f"{module}.default.{last}" in tensors or f"{key}.default" in tensors or last == "trainable_tokens_original"


def _audit(wrapped: nn.Module, weights: Mapping[str, Tensor], ignored: str | None) -> Ledger:
    ledger = Ledger()
    tensors = wrapped.state_dict(keep_vars=True)
    for key, stored in weights.items():
        if key in tensors:
            ledger.check_match(name_in_file(key), stored, tensors[key])
        elif not _is_a_copy(key, tensors) and not (ignored and re.search(ignored, key)):
            ledger.without_a_place([key])
    # Tensors are compared by identity, because a tied parameter is loaded once any one of its names is stored.
    loaded = {id(tensors[key]) for key in weights if key in tensors}
    for name, parameter in wrapped.named_parameters():
        if parameter.requires_grad and id(parameter) not in loaded:
            ledger.missing([name_in_file(name)])
    return ledger


@torch.no_grad()
def _assign(target: Tensor, stored: Tensor) -> None:
    """A tensor that is not sharded takes the file's dtype too, so that a merge gets the exact values."""
    if is_sharded(target):
        # The file has the whole tensor, so the parameter is gathered for the copy and sharded again after it.
        with gathered([target], writes=True):
            target.copy_(stored)
    elif target.shape == stored.shape:
        target.data = stored.to(target.device, copy=True)
    else:
        raise ValueError(f"a tensor has the shape {list(stored.shape)}, not {list(target.shape)}")


def _fill(wrapped: PeftModel, weights: Mapping[str, Tensor], skips_frozen: bool) -> LoadedAdapter:
    """Copy the file's tensors into the model, and note what its exports must store besides the trained parameters."""
    # Tied factors are looked for first, because `_assign` gives each tensor that is not sharded storage of its own.
    trained = [weight for weight in wrapped.parameters() if weight.requires_grad and not is_sharded(weight)]
    storages = {weight.untyped_storage().data_ptr() for weight in trained}
    has_tied_factors = len(storages) < len(trained)

    # `named_parameters` lists a tied parameter once, and `state_dict` lists it under each of its names.
    first_names = {id(weight): name_in_file(key) for key, weight in wrapped.named_parameters()}
    frozen = {}
    aliases = {}
    for key, target in wrapped.state_dict(keep_vars=True).items():
        if key not in weights or (skips_frozen and not target.requires_grad):
            continue
        _assign(target, weights[key])
        stored_name = name_in_file(key)
        if not target.requires_grad:
            frozen[stored_name] = weights[key]
        elif first_names[id(target)] != stored_name:
            aliases[stored_name] = first_names[id(target)]
    return LoadedAdapter(wrapped, frozen, aliases, has_tied_factors)


def load(
    model: PreTrainedModel, spec: ModelSpec, whole: Collection[Tensor] = (), skips_frozen: bool = False
) -> LoadedAdapter:
    """Put the spec's stored adapter on the model. `whole` are sharded parameters that peft copies rows out of.

    With `skips_frozen`, the model keeps its own values of the frozen tensors that the adapter's file also holds.
    """
    from peft import PeftModel

    name = str(spec.stored_lora)
    config = read_config(spec)
    subject = f"the adapter {name} does not fit {spec.name}"
    if spec.has_score_head:
        config.task_type = "SEQ_CLS"  # This adds the score head to what trains.
    if spec.load_in_4bit and rewrites_base(config):
        raise UserError(
            f"the adapter {name} began with init_lora_weights={config.init_lora_weights}, which needs the base "
            "weights unquantized. Leave out --load_in_4bit."
        )

    if config.use_dora:
        patches.use_in_dora(lambda module: plain_values(module.weight))

    def while_wrapping(module: nn.Module) -> contextlib.AbstractContextManager[object]:
        """DoRA and some initializations read the weights of the module that peft wraps."""
        reads_base = config.use_dora or isinstance(config.init_lora_weights, str)
        if not reads_base:
            return contextlib.nullcontext()
        already_gathered = set(map(id, whole))
        parameters = [parameter for parameter in module.parameters() if id(parameter) not in already_gathered]
        return gathered(parameters, writes=rewrites_base(config))

    weights: dict[str, Tensor] = {}
    try:
        # peft hands the file's tensors over and loads none of them, so that they can be audited before they are used.
        with gathered(whole, writes=rewrites_base(config)), patches.adapter_loading(while_wrapping, weights.update):
            wrapped = PeftModel.from_pretrained(
                model,
                name,
                config=config,
                revision=spec.pinned(name),
                is_trainable=True,
                autocast_adapter_dtype=False,
                torch_device="cpu",
            )
    except KeyError as error:  # peft looks up the modules that train in full.
        raise UserError(f"{subject}:\n  missing from the file: {error.args[0]}") from None
    except (RuntimeError, ValueError, TypeError, IndexError, OSError) as error:
        if is_out_of_memory(error):
            raise
        on_one_line = " ".join(str(error).split())
        raise UserError(f"{subject}: {on_one_line[:_ERROR_CHARACTERS_SHOWN]}") from None
    if spec.loading.checks_tensors:
        _audit(wrapped, weights, spec.ignored_tensors).settle(subject)
    return _fill(wrapped, weights, skips_frozen)
