"""LoRA through peft. The adapter's layers go into the model in place, so the rest of the code sees the same model."""

from pathlib import Path
from typing import Any

import torch

from zerotune.errors import UserError, first_line
from zerotune.model.layers import gathered
from zerotune.options import Options


def is_adapter_folder(name: str) -> bool:
    return (Path(name) / "adapter_config.json").exists() and not (Path(name) / "config.json").exists()


def stored_config(name: str) -> Any:
    from peft import PeftConfig

    try:
        config = PeftConfig.from_pretrained(name)
    except Exception as error:
        raise UserError(f"{name} is not a peft adapter: {first_line(error)}") from None
    if config.peft_type != "LORA":
        raise UserError(f"{name} is a {config.peft_type.value} adapter, and only LoRA is supported.")
    config.inference_mode = False
    return config


def unfold(options: Options) -> Options:
    """An adapter's folder as `--model_name` means its base model with that adapter."""
    name = str(options.model_name)
    if not is_adapter_folder(name):
        return options
    config = stored_config(name)
    if options.load_lora_from or options.trainable or options.lora_r not in (0, config.r):
        raise UserError(
            f"--model_name {name} is an adapter. To start anew from it, merge it first: zerotune export --merge."
        )
    update = {"model_name": config.base_model_name_or_path, "model_revision": config.revision, "load_lora_from": name}
    return options.model_copy(
        update=update | {"lora_r": 0, "lora_alpha": None, "lora_dropout": 0.0, "lora_targets": ()}
    )


def _new_config(model: Any, options: Options, new_tokens: list[int]) -> Any:
    from peft import LoraConfig

    scalar = options.objective == "reward"
    embedding, head = model.get_input_embeddings(), None if scalar else model.get_output_embeddings()
    untied = [] if head is None or head.weight is embedding.weight else [head]  # peft follows a tied head by itself
    rows = {name: new_tokens for name, module in model.named_modules() if module in (embedding, *untied)}
    targets = list(options.lora_targets)
    return LoraConfig(
        task_type="SEQ_CLS" if scalar else "CAUSAL_LM",
        r=options.lora_r,
        lora_alpha=options.lora_alpha or 2 * options.lora_r,
        lora_dropout=options.lora_dropout,
        target_modules="all-linear" if targets in ([], ["all-linear"]) else targets,
        trainable_token_indices=rows if new_tokens else None,
        revision=options.model_revision,
    )


def add_to_skeleton(model: Any, options: Options) -> None:
    from peft import get_peft_model

    names = [
        name
        for name, module in model.named_modules()
        if name and not list(module.children()) and list(module.parameters())
    ]
    if missing := [
        each
        for each in options.lora_targets
        if each != "all-linear" and not any(f".{name}".endswith(f".{each}") for name in names)
    ]:
        known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in names))
        raise UserError(f"--lora_targets {missing[0]} matches no module. The model has: {known}.")
    config = stored_config(options.load_lora_from) if options.load_lora_from else _new_config(model, options, [])
    config.trainable_token_indices = None  # the skeleton's vocabulary is not yet resized
    try:
        with torch.device("meta"):
            get_peft_model(model, config)
    except ValueError as error:
        raise UserError(f"LoRA cannot be added to {options.model_name}: {first_line(error)}") from None


def _load(model: Any, options: Options, new_tokens: list[int]) -> Any:
    from peft import PeftModel

    name = str(options.load_lora_from)
    config = stored_config(name)
    if options.objective == "reward":
        config.task_type = "SEQ_CLS"  # which adds the scalar head to what trains
    rows = config.trainable_token_indices or []
    covered = {row for each in (rows.values() if isinstance(rows, dict) else [rows]) for row in each}
    if set(new_tokens) - covered and not config.modules_to_save:
        raise UserError(f"{name} has no embeddings for the tokens added now. Merge it first: zerotune export --merge.")
    try:
        return PeftModel.from_pretrained(model, name, config=config, is_trainable=True, autocast_adapter_dtype=False)
    except (RuntimeError, ValueError, KeyError, OSError) as error:
        raise UserError(
            f"--load_lora_from {name} does not fit {options.model_name}: {' '.join(str(error).split())[:300]}"
        ) from None


def add_adapter(model: Any, options: Options, new_tokens: list[int]) -> Any:
    """Returns the adapter's config. Call it outside `zero.Init`: the engine shards the new weights later."""
    from peft import get_peft_model

    ends = [model.get_input_embeddings(), getattr(model, "score", None) or model.get_output_embeddings()]
    with gathered(parameter for module in ends for parameter in module.parameters()):  # peft copies rows out of these
        if options.load_lora_from:
            wrapped = _load(model, options, new_tokens)
        else:
            wrapped = get_peft_model(model, _new_config(model, options, new_tokens), autocast_adapter_dtype=False)
    config = wrapped.peft_config["default"]
    name = str(options.model_name)
    config.base_model_name_or_path = str(Path(name).resolve()) if Path(name).is_dir() else name
    return config
