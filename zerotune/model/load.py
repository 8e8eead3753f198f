"""Load a model's config and weights. Under ZeRO-3 each rank keeps only its shard of them, from the start."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from zerotune import console
from zerotune.data.tokenizer import not_loadable
from zerotune.distributed.parameters import gathered, is_sharded, shape_of
from zerotune.errors import UserError, first_line, is_out_of_memory
from zerotune.formats import Json
from zerotune.model import quantized
from zerotune.model.adapters import add_adapter, stored_config, trained_rows
from zerotune.model.skeleton import freeze_unmatched, model_class
from zerotune.model.untrained import untrained_tokens
from zerotune.options.resolved import ModelSpec

if TYPE_CHECKING:
    from peft import LoraConfig

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def load_config(spec: ModelSpec) -> PreTrainedConfig:
    """The model's config, with one label if it is to have a score head."""
    name, flag = spec.name, spec.flag
    try:
        config = AutoConfig.from_pretrained(name, revision=spec.revision, trust_remote_code=spec.trust_remote_code)
    except Exception as error:
        raise not_loadable(flag, name, error) from None
    if getattr(config, "quantization_config", None) and not spec.random_init:
        raise UserError(
            f"{flag} {name} is stored quantized. Name the unquantized model, with --load_in_4bit if it is too large."
        )
    if spec.has_score_head:
        config.num_labels = 1
    return config


def positions(config: PreTrainedConfig) -> int | None:
    """The longest sequence that the model was made for, if its config says."""
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def check_positions(config: PreTrainedConfig, longest: int, name: str) -> None:
    """Refuse sequences that are longer than learned position embeddings allow. With rotary ones, give a notice."""
    text = config.get_text_config()
    limit = positions(config) or longest
    if longest > limit and not getattr(text, "rope_parameters", None):
        raise UserError(
            f"{name} has {limit} positions and the data has a sequence of {longest} tokens. Pass --max_length {limit}."
        )
    if longest > limit:
        console.notice(
            f"the data has a sequence of {longest} tokens, more than the {limit} that {name} was made for "
            "(see --max_length)"
        )


@contextlib.contextmanager
def _zero_init(deepspeed_config: Json) -> Iterator[None]:
    # transformers holds this object by a weak reference: were it dropped, the model would load unsharded.
    alive = HfDeepSpeedConfig(deepspeed_config)
    try:
        yield
    finally:
        del alive
        unset_hf_deepspeed_config()


def _sharding(deepspeed_config: Json, spec: ModelSpec) -> contextlib.AbstractContextManager[None]:
    if deepspeed_config["zero_optimization"]["stage"] != 3:
        return contextlib.nullcontext()
    return quantized.sharded_on_arrival(deepspeed_config) if spec.load_in_4bit else _zero_init(deepspeed_config)


def _draw_scalar_head(weight: torch.Tensor, seed: int) -> None:
    """The values are drawn on the host, so that they are the same on any device."""
    with torch.no_grad(), gathered([weight], writes=True):
        weight.copy_(torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed)) / weight.shape[1])


def _from_pretrained(
    config: PreTrainedConfig, spec: ModelSpec, dtype: torch.dtype, device: torch.device, use_kernels: bool
) -> PreTrainedModel:
    extras: Json = {}
    if spec.load_in_4bit:
        extras = {"device_map": {"": device}, "quantization_config": quantized.nf4_config(dtype)}
    scalar = spec.has_score_head
    try:
        model, loading = model_class(scalar).from_pretrained(
            spec.name,
            config=config,
            dtype=dtype,
            revision=spec.revision,
            trust_remote_code=spec.trust_remote_code,
            output_loading_info=True,
            use_kernels=use_kernels,
            **extras,
        )
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise UserError(f"the weights of {spec.name} cannot be loaded: {first_line(error)}") from None
    # transformers fills in what it does not find with random numbers, and only logs it.
    missing = sorted(name for name in loading["missing_keys"] if not (scalar and name.startswith("score.")))
    problem = f"{len(missing)} are missing, such as {missing[0]}" if missing else None
    if problem := next(iter(loading["error_msgs"]), problem):
        if is_out_of_memory(RuntimeError(problem)):  # transformers reports some failures only as text.
            raise MemoryError(problem)
        raise UserError(f"the weights of {spec.name} do not fit its config: {problem}.")
    if scalar and "score.weight" in loading["missing_keys"]:
        _draw_scalar_head(model.score.weight, spec.seed)
    quantized.use_releasing_matmul(model)
    return model


def grow_vocabulary(model: PreTrainedModel, size: int) -> list[int]:
    """Resize the embeddings, and return the new token ids. New rows start at the mean of the old ones."""
    weight = model.get_input_embeddings().weight
    old = shape_of(weight)[0]
    if size <= old:
        return []
    model.resize_token_embeddings(size, mean_resizing=False)
    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    parameters = [parameter for module in ends if module is not None for parameter in module.parameters()]
    with torch.no_grad(), gathered(parameters, writes=True):
        for parameter in parameters:
            parameter[old:] = parameter[:old].mean(0, dtype=torch.float32)
    return list(range(old, size))


def _trainable_rows(
    model: PreTrainedModel, spec: ModelSpec, tokenizer: PreTrainedTokenizerBase, new_tokens: list[int]
) -> list[int]:
    """The tokens whose embeddings an adapter must train: the new ones, and those that the model has never trained."""
    added = {*new_tokens, *tokenizer.convert_tokens_to_ids(list(spec.added_tokens))}
    untrained = untrained_tokens(model, spec.used_tokens) - added
    settled = spec.recorded_rows
    if spec.stored_lora:
        config = stored_config(spec.stored_lora)
        settled = tuple(untrained if config.modules_to_save else trained_rows(config.trainable_token_indices))
    frozen = untrained if settled is None else untrained - set(settled)
    names = console.some(tokenizer.convert_ids_to_tokens(sorted(frozen)[:10]), len(frozen))
    if frozen and settled is None:
        console.notice(f"{spec.name} has never trained the tokens {names}, so the adapter trains their embeddings too")
    elif frozen:
        console.notice(
            f"{spec.name} has never trained the tokens {names}, and their embeddings stay frozen, as they were when "
            "this adapter began. A new adapter would train them"
        )
    if spec.stored_lora:
        return sorted(added)
    return sorted(added | (untrained if settled is None else set(settled)))


def load_model(
    config: PreTrainedConfig,
    spec: ModelSpec,
    tokenizer: PreTrainedTokenizerBase,
    device: torch.device,
    dtype: torch.dtype,
    deepspeed_config: Json,
    use_kernels: bool = False,
) -> tuple[PreTrainedModel, "LoraConfig | None"]:
    """The model with its adapter, and the adapter's config if it has one.

    `use_kernels` lets transformers fetch kernels from the hub, which it puts in place of zerotune's at every change
    between training and evaluation. Only recurrent layers need them, since their PyTorch code is many times slower.
    """
    torch.manual_seed(spec.seed)
    with _sharding(deepspeed_config, spec):
        if spec.random_init:
            model = model_class(spec.has_score_head).from_config(
                config, dtype=dtype, trust_remote_code=spec.trust_remote_code
            )
        else:
            model = _from_pretrained(config, spec, dtype, device, use_kernels)
        new_tokens = grow_vocabulary(model, len(tokenizer))
    if spec.has_score_head:
        text = model.config.get_text_config()
        text.pad_token_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id

    adapter = None
    if spec.uses_lora:
        rows = _trainable_rows(model, spec, tokenizer, new_tokens)
        torch.manual_seed(spec.seed)
        adapter = add_adapter(model, spec, rows)
    elif spec.trainable:
        freeze_unmatched(model, spec.trainable)
    for parameter in model.parameters():
        if not is_sharded(parameter) and not quantized.is_quantized(parameter):
            parameter.data = parameter.data.to(device, dtype)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)
    return model, adapter
