"""Load a model's config and weights. Under ZeRO-3 each rank keeps only its shard of them, from the start."""

import contextlib
import copy
import functools
import importlib.util
from collections.abc import Iterator
from dataclasses import replace

import torch
import transformers
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.initialization import no_init_weights
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config
from transformers.quantizers.base import get_keys_to_not_convert

from zerotune import console
from zerotune.data.images.processor import ImageProcessor
from zerotune.data.tokenizer import not_loadable, padding_id
from zerotune.distributed import patches
from zerotune.distributed.parameters import gathered, is_sharded
from zerotune.errors import UserError, first_line, is_out_of_memory
from zerotune.formats import Json
from zerotune.model.loading.audit import audited_config, untied
from zerotune.model.loading.blueprint import Blueprint, blueprint, has_same_type
from zerotune.model.loading.classifier import has_stored_head, head_settings
from zerotune.model.lora import stored_adapter
from zerotune.model.lora.adapters import Adapter, add_adapter
from zerotune.model.rope import config as rope
from zerotune.model.rope.dynamic import make_stateless
from zerotune.model.rope.request import refusal
from zerotune.model.rope.scaling import scaled_settings
from zerotune.model.rope.stored import adapter_settings
from zerotune.model.source.accounting import Ledger
from zerotune.model.source.weights import BNB_4BIT, READABLE, WeightSource, stored_format
from zerotune.model.structure import quantized, towers, vocabulary
from zerotune.model.structure.skeleton import freeze_unmatched
from zerotune.model.structure.untrained import untrained_tokens
from zerotune.model.vision.reader import probe_images
from zerotune.model.vision.tower import Tower
from zerotune.options.resolved import ModelSpec

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_TOKENS_SHOWN = 10


def _check_scaled(config: PreTrainedConfig, spec: ModelSpec) -> None:
    """Some families take only certain types of scaling. An export must load again, and with the same settings."""
    text = config.get_text_config()
    plain = ModelSpec(spec.name, trust_remote_code=spec.trust_remote_code)
    try:
        reloaded = type(text).from_dict(text.to_dict())
        blueprint(config, plain).skeleton(config, spec.trust_remote_code)
    except Exception as error:
        reason = first_line(error.__cause__ or error).removesuffix(".")
        raise refusal(f"transformers cannot build {spec.name} with {rope.in_words(config)}: {reason}") from None
    if rope.in_words(reloaded) != rope.in_words(config):
        raise refusal(f"transformers would read {rope.in_words(config)} of {spec.name} as {rope.in_words(reloaded)}")


def load_config(spec: ModelSpec) -> PreTrainedConfig:
    """The model's config, with the spec's classes or else one label if it is to have a score head.

    It has the RoPE settings that a stored adapter was trained with, and then the spec's scaling.
    """
    name = spec.name
    flag = spec.flag
    try:
        config = AutoConfig.from_pretrained(name, revision=spec.revision, trust_remote_code=spec.trust_remote_code)
    except Exception as error:
        raise not_loadable(flag, name, error) from None
    stored = stored_format(config)
    if stored and stored not in READABLE and not spec.random_init:
        raise UserError(
            f"{flag} {name} is stored quantized with {stored}, and only {', '.join(READABLE)} can be read. Name the "
            "unquantized model, with --load_in_4bit if it is too large."
        )
    if stored == BNB_4BIT and not importlib.util.find_spec("bitsandbytes"):
        raise UserError(f"{flag} {name} is stored in 4 bits, which needs bitsandbytes: pip install bitsandbytes.")
    if spec.classes:
        config.update(head_settings(spec.classes))
    elif spec.has_score_head:
        config.num_labels = 1
    rope.apply_settings(config, adapter_settings(spec))
    if spec.rope_scaling:
        rope.apply_settings(config, scaled_settings(config, spec.rope_scaling, spec.stored_lora or name))
        _check_scaled(config, spec)
    return config


def rope_overrides(spec: ModelSpec) -> Json:
    """The text model's RoPE settings if they differ from those in its own config.json, and otherwise nothing."""
    if not spec.rope_scaling and not spec.stored_lora:
        return {}
    settings = rope.settings_of(load_config(spec))
    own_settings = rope.settings_of(load_config(replace(spec, rope_scaling=None, stored_lora=None)))
    return {} if settings == own_settings else settings


def positions(config: PreTrainedConfig) -> int | None:
    """The longest sequence that the model was made for, if its config says."""
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    if not limit or limit < 0:
        return None
    return round(limit * rope.dynamic_factor(config))


def check_positions(config: PreTrainedConfig, longest: int, name: str, sampled: int = 0, trains: bool = True) -> None:
    """Refuse sequences that are longer than learned position embeddings allow. With rotary ones, give a notice.

    `sampled` is how many of the `longest` tokens are those of a completion. Only a model that `trains` can be scaled.
    """
    text = config.get_text_config()
    limit = positions(config) or longest
    if longest <= limit:
        return
    if getattr(text, "rope_parameters", None):
        flags = "--max_length and --rope_scaling" if trains and rope.has_rope(config) else "--max_length"
        console.notice(
            f"the data has a sequence of {longest} tokens, more than the {limit} that {name} was made for (see {flags})"
        )
        return

    if sampled:
        prompt = longest - sampled
        if prompt < limit:
            advice = f"--max_completion_length {limit - prompt}"
        else:
            advice = f"--max_prompt_length {limit // 2} --max_completion_length {min(sampled, limit // 2)}"
        found = f"a prompt of {prompt} tokens may get a completion of {sampled}. Pass {advice}"
    else:
        found = f"the data has a sequence of {longest} tokens. Pass --max_length {limit}"
    raise UserError(f"{name} has {limit} positions, and {found}.")


@contextlib.contextmanager
def _zero_init(deepspeed_config: Json | None) -> Iterator[None]:
    # transformers holds this object by a weak reference: were it dropped, the model would load unsharded.
    alive = deepspeed_config and HfDeepSpeedConfig(deepspeed_config)
    try:
        yield
    finally:
        del alive
        unset_hf_deepspeed_config()


def _draw_scalar_head(weight: torch.Tensor, seed: int) -> None:
    """The values are drawn on the host, so that they are the same on any device."""
    generator = torch.Generator().manual_seed(seed)
    # A sharded weight has its real shape, [outputs, hidden], only while it is gathered.
    with torch.no_grad(), gathered([weight], writes=True):
        weight.copy_(torch.randn(weight.shape, generator=generator) / weight.shape[1])


def quantizes_experts(config: PreTrainedConfig, spec: ModelSpec) -> bool:
    """Whether fused experts are quantized as they load. A model that is stored in 4 bits stays as it is."""
    return spec.load_in_4bit and spec.loading.quantizes_experts and stored_format(config) != BNB_4BIT


def _unquantized(config: PreTrainedConfig) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    return config


def _kept_in_full(skeleton: PreTrainedModel, spec: ModelSpec) -> list[str] | None:
    """The modules that 4-bit loading must skip, if they are more than transformers' own choice. A tower is small."""
    image_towers = towers.of_images(skeleton)
    if not image_towers or not spec.loading.reads_images:
        return None
    return [*image_towers, *get_keys_to_not_convert(skeleton)]


def _read_weights(
    form: Blueprint,
    config: PreTrainedConfig,
    spec: ModelSpec,
    dtype: torch.dtype,
    device: torch.device,
    zero: Json | None,
) -> tuple[PreTrainedModel, Json]:
    """The model, and transformers' report on what it has loaded."""
    stored = stored_format(config)
    skeleton = form.skeleton(config, spec.trust_remote_code)
    arrivals = quantized.Arrivals(dtype, quantizes_experts(config, spec), zero)
    stays_in_4bit = stored == BNB_4BIT and spec.load_in_4bit
    extras: Json = {
        "dtype": dtype,
        "output_loading_info": True,
        # Kernels from the hub would replace zerotune's at every change between training and evaluation.
        "use_kernels": False,
        # The report then names them, and the caller refuses.
        "ignore_mismatched_sizes": True,
    }
    if spec.load_in_4bit and not stays_in_4bit:
        extras["quantization_config"] = quantized.nf4_config(dtype, _kept_in_full(skeleton, spec))

    def edit(model: PreTrainedModel) -> None:
        towers.remove(model, form.towers)
        arrivals.expect(model)

    with contextlib.ExitStack() as stack:
        stack.enter_context(patches.once_built(type(skeleton), edit))
        # Under `zero.Init`, transformers gets the tensors of some families wrong that it has to rename or convert.
        if stored or spec.load_in_4bit or (zero and get_model_conversion_mapping(skeleton, add_legacy=False)):
            stack.enter_context(arrivals.receiving())
            extras["device_map"] = {"": device}
        else:
            stack.enter_context(_zero_init(zero))
            if not zero and device.type != "cpu":  # Otherwise each rank would first hold the whole model on the host.
                extras["device_map"] = {"": device}
        if not stored or stays_in_4bit:
            return form.auto_class.from_pretrained(
                spec.name, config=config, revision=spec.revision, trust_remote_code=spec.trust_remote_code, **extras
            )
        # The weights are dequantized as they load, so transformers must take them for those of a plain model.
        weights = WeightSource(spec.name, spec.revision, config, dtype).slices()
        if has_same_type(skeleton, config):
            plain_config = _unquantized(config)
        else:
            plain_config = _unquantized(config.get_text_config())
        model, report = type(skeleton).from_pretrained(None, config=plain_config, state_dict=weights, **extras)
    # `from_pretrained` had no name to find the generation config by. Not every model has one.
    with contextlib.suppress(OSError):
        model.generation_config = GenerationConfig.from_pretrained(spec.name, revision=spec.revision)
    return model, report


def _may_draw_head(config: PreTrainedConfig, spec: ModelSpec) -> bool:
    """Only a model that is to learn to score gets a new head, and only if it is not stored as a classifier."""
    if not spec.has_score_head:
        return False
    if spec.stored_lora or not spec.loading.checks_tensors:
        return True
    return spec.learns_to_score and not has_stored_head(config)


def _check_report(report: Json, config: PreTrainedConfig, spec: ModelSpec) -> None:
    """Raise if transformers reports a tensor that it has not loaded, other than a score head that may be new."""
    missing = report["missing_keys"]
    if _may_draw_head(config, spec):
        missing = [name for name in missing if not name.startswith("score.")]
    ledger = Ledger()
    ledger.missing(missing)
    for name, stored, expected in report["mismatched_keys"]:
        ledger.note("stored with another shape", f"{name} ({list(stored)}, not {list(expected)})")
    for message in report["error_msgs"]:
        if is_out_of_memory(RuntimeError(message)):  # transformers reports some failures only as text.
            raise MemoryError(message)
        ledger.note("not loaded", message)
    ledger.settle(f"the weights of {spec.name} do not fit its config")


@contextlib.contextmanager
def _without_load_report() -> Iterator[None]:
    """transformers' report reads like a failure where tensors are left out on purpose. `_check_report` judges them."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


@_without_load_report()
def _from_pretrained(
    form: Blueprint,
    config: PreTrainedConfig,
    spec: ModelSpec,
    dtype: torch.dtype,
    device: torch.device,
    zero: Json | None,
) -> PreTrainedModel:
    try:
        if spec.loading.checks_tensors:
            config = audited_config(form, config, spec, dtype)
        try:
            model, report = _read_weights(form, config, spec, dtype, device, zero)
        except (IndexError, ValueError):
            if not zero:
                raise
            # Some families compute with their weights' shapes as they are built, which sharding has emptied.
            # They load whole, and the engine shards them.
            model, report = _read_weights(form, config, spec, dtype, device, None)
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, UserError):
            raise
        raise UserError(f"the weights of {spec.name} cannot be loaded: {first_line(error)}") from None

    _check_report(report, config, spec)
    if "score.weight" in report["missing_keys"]:
        _draw_scalar_head(model.score.weight, spec.seed)
    return model


def _without_new_embeddings(spec: ModelSpec) -> UserError:
    return UserError(
        f"{spec.stored_lora} has no embeddings for the tokens added now. Merge it first: "
        f"zerotune export {spec.stored_lora} FOLDER --merge."
    )


def vocabulary_size(model: PreTrainedModel, spec: ModelSpec) -> int:
    """The rows that the embeddings are to have. A stored adapter was made for a certain number, and keeps it."""
    size = vocabulary.rows_of(model)
    if not spec.stored_lora:
        return max(size, spec.vocabulary)
    config = stored_adapter.read_config(spec)
    adapter_rows = stored_adapter.trained_rows(config.trainable_token_indices)
    stored_size = stored_adapter.stored_rows(model, spec)
    size = stored_size or max(size, max(adapter_rows, default=0) + 1)
    if spec.vocabulary > size and spec.loading.checks_tensors:
        raise _without_new_embeddings(spec)
    return max(size, spec.vocabulary)


def _settled_rows(model: PreTrainedModel, spec: ModelSpec, added: set[int], untrained: set[int]) -> set[int] | None:
    """The rows that a stored adapter or a resumed run has already settled on training, or None for a new adapter."""
    if not spec.stored_lora:
        if spec.recorded_rows is None:
            return None
        return set(spec.recorded_rows)
    config = stored_adapter.read_config(spec)
    has_all_rows = stored_adapter.stored_rows(model, spec) or (
        config.modules_to_save and not spec.loading.checks_tensors
    )
    if has_all_rows:
        return untrained
    rows = stored_adapter.trained_rows(config.trainable_token_indices)
    if added - rows:
        raise _without_new_embeddings(spec)
    return rows


def token_names(tokenizer: PreTrainedTokenizerBase, ids: set[int]) -> str:
    """The first of these tokens, for a message."""
    shown = tokenizer.convert_ids_to_tokens(sorted(ids)[:_TOKENS_SHOWN])
    return console.some(shown, len(ids))


def mention_frozen_tokens(spec: ModelSpec, tokenizer: PreTrainedTokenizerBase, ids: set[int]) -> None:
    """Give a notice for untrained tokens that an existing adapter has no rows for."""
    console.notice(
        f"{spec.name} has never trained the tokens {token_names(tokenizer, ids)}, and their embeddings stay frozen, "
        "as they were when this adapter began. A new adapter would train them"
    )


def _trainable_rows(
    model: PreTrainedModel, spec: ModelSpec, tokenizer: PreTrainedTokenizerBase, new_tokens: list[int]
) -> list[int]:
    """The tokens whose embeddings an adapter must train: the new ones, and those that the model has never trained."""
    added = {*new_tokens, *tokenizer.convert_tokens_to_ids(list(spec.added_tokens))}
    untrained = untrained_tokens(model, spec.used_tokens) - added
    settled = _settled_rows(model, spec, added, untrained)
    if settled is None:
        if untrained:
            names = token_names(tokenizer, untrained)
            console.notice(
                f"{spec.name} has never trained the tokens {names}, so the adapter trains their embeddings too"
            )
        return sorted(added | untrained)

    frozen = untrained - settled
    if frozen:
        mention_frozen_tokens(spec, tokenizer, frozen)
    return sorted(added | settled)


def load_base(
    config: PreTrainedConfig,
    spec: ModelSpec,
    device: torch.device,
    dtype: torch.dtype,
    zero: Json | None,
    draws_as_zero3: bool = False,
) -> tuple[PreTrainedModel, list[int]]:
    """The model without its adapter, and the ids of the tokens that it has grown by.

    `zero` is DeepSpeed's config if the weights are to be sharded. With `draws_as_zero3`, random weights are the same
    whether they are sharded or not.
    """
    form = blueprint(config, spec)
    torch.manual_seed(spec.seed)
    if spec.random_init:
        build = functools.partial(form.auto_class.from_config, dtype=dtype, trust_remote_code=spec.trust_remote_code)
        if draws_as_zero3 and not zero:
            # Under ZeRO-3, transformers builds the modules first and then draws each weight once, on the device.
            with device, no_init_weights():
                model = build(config)
            model.initialize_weights()
            model.tie_weights()
        else:
            with _zero_init(zero):
                model = build(config)
        towers.remove(model, form.towers)
    else:
        model = _from_pretrained(form, config, spec, dtype, device, zero)
        if not spec.loading.keeps_stored_tensors and draws_as_zero3 and not zero:
            model.tie_weights()  # ZeRO-3 follows the config, even if another head is stored.

    # Resizing builds new tables, which are to be sharded only if the old ones are.
    zero_for_tables = zero if is_sharded(model.get_input_embeddings().weight) else None
    with _zero_init(zero_for_tables):
        size = vocabulary_size(model, spec)
        new_tokens = vocabulary.resize(model, size, only_ends=not spec.loading.grows_every_table)
    if form.freezes_remains:
        towers.freeze_remains(model, form.trained_towers)
    make_stateless(model)
    return model, new_tokens


def load_tower(config: PreTrainedConfig, spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
    """The model with nothing but its vision tower and its projector, frozen, whole and never in 4 bits."""
    spec = replace(spec, load_in_4bit=False, stored_lora=None, trains_vision=False)
    config = untied(config)
    whole = Blueprint(blueprint(config, spec).auto_class)
    form = whole._replace(towers=towers.all_but_images(whole.skeleton(config, spec.trust_remote_code)))
    if spec.random_init:
        torch.manual_seed(spec.seed)
        model = form.skeleton(config, spec.trust_remote_code).to_empty(device=device)
        model.initialize_weights()
    else:
        model, report = _read_weights(form, config, spec, dtype, device, None)
        _check_report(report, config, spec)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(device, dtype)
    return model.to(device).requires_grad_(False).eval()


def _without_unused_tower_parts(
    model: PreTrainedModel, spec: ModelSpec, tower: Tower, processor: ImageProcessor
) -> ModelSpec:
    """Freeze what the images' features do not depend on, which weight decay would otherwise shrink."""
    for module in tower.modules.values():
        for tensor in (*module.parameters(), *module.buffers()):
            if not is_sharded(tensor):
                tensor.data = tensor.data.to(tower.device)
    unused = tower.unused_parameters(probe_images(processor)[0].pixels)
    for name in unused:
        model.get_parameter(name).requires_grad_(False)
    return replace(spec, unused_modules=tuple(dict.fromkeys(name.rpartition(".")[0] for name in unused)))


def load_model(
    config: PreTrainedConfig,
    spec: ModelSpec,
    tokenizer: PreTrainedTokenizerBase,
    device: torch.device,
    dtype: torch.dtype,
    deepspeed_config: Json,
    draws_as_zero3: bool = False,
    processor: ImageProcessor | None = None,
) -> tuple[PreTrainedModel, Adapter | None]:
    """The model, with its adapter if it has one. A vision tower that is to train needs the `processor`."""
    shards_weights = deepspeed_config["zero_optimization"]["stage"] == 3
    zero = deepspeed_config if shards_weights else None
    model, new_tokens = load_base(config, spec, device, dtype, zero, draws_as_zero3)
    if spec.has_score_head:
        model.config.get_text_config().pad_token_id = padding_id(tokenizer)

    if processor and spec.trains_vision and not spec.stored_lora:
        spec = _without_unused_tower_parts(model, spec, Tower(model, device, dtype), processor)
    adapter = None
    if spec.uses_lora:
        rows = _trainable_rows(model, spec, tokenizer, new_tokens)
        # With a fresh seed, the adapter's initial values do not depend on how many numbers loading has drawn.
        torch.manual_seed(spec.seed)
        skips_frozen = not spec.loading.keeps_stored_tensors and draws_as_zero3
        adapter = add_adapter(model, spec, rows, skips_frozen=skips_frozen)
    elif spec.trainable:
        freeze_unmatched(model, spec.trainable)
    for parameter in model.parameters():
        # A sharded parameter's data is only a placeholder, and a cast would corrupt packed 4-bit values.
        if not is_sharded(parameter) and not quantized.is_quantized(parameter):
            parameter.data = parameter.data.to(device, dtype)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)
    return model, adapter
