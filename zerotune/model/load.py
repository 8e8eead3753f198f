"""Load a model's config and weights. Under ZeRO-3 each rank keeps only its shard of them, from the start."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import torch
import xxhash
from transformers import AutoConfig
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from zerotune import console
from zerotune.data.tokenizer import added_tokens, not_loadable
from zerotune.errors import UserError, first_line, is_out_of_memory
from zerotune.model import quantized
from zerotune.model.adapters import add_adapter
from zerotune.model.layers import gathered
from zerotune.model.shape import freeze_unmatched, has_recurrent_state, model_class, shape_of, skeleton
from zerotune.options import Options

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def load_config(options: Options, flag: str = "--model_name") -> Any:
    name = str(options.model_name)
    try:
        config = AutoConfig.from_pretrained(
            name, revision=options.model_revision, trust_remote_code=options.trust_remote_code
        )
    except Exception as error:
        raise not_loadable(flag, name, error) from None
    if getattr(config, "quantization_config", None) and not options.random_init:
        raise UserError(
            f"{flag} {name} is stored quantized. Name the unquantized model, with --load_in_4bit if it is too large."
        )
    if options.objective == "reward":
        config.num_labels = 1
    return config


def positions(config: Any) -> int | None:
    """The longest sequence that the model was made for, if its config says."""
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def check_positions(config: Any, longest: int, name: str) -> None:
    """Learned position embeddings simply end; rotary ones go on, less well."""
    text = config.get_text_config()
    limit = positions(config) or longest
    if longest > limit and not getattr(text, "rope_parameters", None):
        raise UserError(
            f"{name} has {limit} positions and the data has {longest} tokens in a row. Pass --max_length {limit}."
        )
    if longest > limit:
        console.notice(
            f"the data has {longest} tokens in a row, past the {limit} that {name} was made for (see --max_length)"
        )


def config_digest(config: Any, adapter_scale: object = None) -> str:
    ignored = ("transformers_version", "_name_or_path", "dtype", "use_cache")
    values = {key: value for key, value in config.to_diff_dict().items() if key not in ignored}
    return xxhash.xxh3_64_hexdigest(json.dumps([values, adapter_scale], sort_keys=True, default=str).encode())


@contextlib.contextmanager
def _zero_init(deepspeed_config: dict[str, Any]) -> Iterator[None]:
    # transformers holds this object by a weak reference: were it dropped, the model would load unsharded.
    alive = HfDeepSpeedConfig(deepspeed_config)
    try:
        yield
    finally:
        del alive
        unset_hf_deepspeed_config()


def _sharding(deepspeed_config: dict[str, Any], options: Options) -> contextlib.AbstractContextManager[None]:
    if deepspeed_config["zero_optimization"]["stage"] != 3:
        return contextlib.nullcontext()
    return quantized.sharded_on_arrival(deepspeed_config) if options.load_in_4bit else _zero_init(deepspeed_config)


def _draw_scalar_head(weight: torch.Tensor, seed: int) -> None:
    """On the host, so that any device draws the same."""
    with torch.no_grad(), gathered([weight], writes=True):
        weight.copy_(torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed)) / weight.shape[1])


def _needs_hub_kernels(config: Any, options: Options) -> bool:
    """By default transformers fetches kernels from the hub, and at each change between training and evaluation puts
    them in place of zerotune's. Only recurrent layers need them, since their PyTorch code is many times slower."""
    return has_recurrent_state(skeleton(config, options.objective == "reward", options.trust_remote_code))


def _from_pretrained(config: Any, options: Options, dtype: torch.dtype, device: torch.device, use_kernels: bool) -> Any:
    extras: dict[str, Any] = {}
    if options.load_in_4bit:
        extras = {"device_map": {"": device}, "quantization_config": quantized.nf4_config(dtype)}
    scalar = options.objective == "reward"
    try:
        model, loading = model_class(scalar).from_pretrained(
            options.model_name,
            config=config,
            dtype=dtype,
            revision=options.model_revision,
            trust_remote_code=options.trust_remote_code,
            output_loading_info=True,
            use_kernels=use_kernels,
            **extras,
        )
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise UserError(f"the weights of {options.model_name} cannot be loaded: {first_line(error)}") from None
    # transformers fills in what it does not find with random numbers, and only logs it.
    missing = sorted(name for name in loading["missing_keys"] if not (scalar and name.startswith("score.")))
    problem = f"{len(missing)} are missing, such as {missing[0]}" if missing else None
    if problem := next(iter(loading["error_msgs"]), problem):
        if is_out_of_memory(RuntimeError(problem)):  # transformers reports some failures only as text.
            raise MemoryError(problem)
        raise UserError(f"the weights of {options.model_name} do not fit its config: {problem}.")
    if scalar and "score.weight" in loading["missing_keys"]:
        _draw_scalar_head(model.score.weight, options.seed)
    quantized.use_releasing_matmul(model)
    return model


def grow_vocabulary(model: Any, size: int) -> list[int]:
    """New rows start at the mean of the old, so they barely disturb the output, and are the same on every start."""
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


def load_model(
    config: Any, options: Options, tokenizer: Any, device: torch.device, deepspeed_config: dict[str, Any]
) -> tuple[Any, Any]:
    """The model, ready but for its engine, and its adapter's config if it has one."""
    dtype, use_kernels = DTYPES[options.precision], _needs_hub_kernels(config, options)
    torch.manual_seed(options.seed)
    with _sharding(deepspeed_config, options):
        if options.random_init:
            model = model_class(options.objective == "reward").from_config(
                config, dtype=dtype, trust_remote_code=options.trust_remote_code
            )
        else:
            model = _from_pretrained(config, options, dtype, device, use_kernels)
        new_tokens = grow_vocabulary(model, len(tokenizer))
    if options.objective == "reward":
        text = model.config.get_text_config()
        text.pad_token_id = next(each for each in (tokenizer.pad_token_id, tokenizer.eos_token_id) if each is not None)

    adapter = None
    if options.adapted:
        added = tokenizer.convert_tokens_to_ids(added_tokens(options))
        torch.manual_seed(options.seed)
        adapter = add_adapter(model, options, sorted({*new_tokens, *added}))
    elif options.trainable:
        freeze_unmatched(model, options.trainable)
    for parameter in model.parameters():
        if not hasattr(parameter, "ds_id") and not quantized.is_quantized(parameter):
            parameter.data = parameter.data.to(device, dtype)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)
    return model, adapter
