"""Read a DeepSpeed JSON: refuse what cannot work, and take out the keys that are also options."""

import difflib
import json
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import resources
from typing import Any, NamedTuple

from zerotune import disk
from zerotune.errors import UserError
from zerotune.formats import Json

# Each of these updates a weight from its own gradient alone, so a shard boundary cannot change the result.
_ELEMENTWISE_OPTIMIZERS = ("Adam", "AdamW", "RMSprop", "SGD", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam")
TORCH_OPTIMIZERS = {name.lower(): name for name in _ELEMENTWISE_OPTIMIZERS}
SCHEDULERS = ("WarmupLR", "WarmupDecayLR", "WarmupCosineLR")
DERIVED_SIZES = (
    "reduce_bucket_size",
    "allgather_bucket_size",
    "sub_group_size",
    "stage3_prefetch_bucket_size",
    "stage3_param_persistence_threshold",
    "stage3_max_live_parameters",
    "stage3_max_reuse_distance",
)
_MAX_BYTES = 1 << 18
_MAX_DEPTH = 20
_TYPO_SIMILARITY = 0.85
_BATCH = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_SECTIONS = ("zero_optimization", "bf16", "bfloat16", "fp16", "optimizer", "scheduler", "data_types")
_MAY_BE_AUTO = (
    *(f"zero_optimization.{key}" for key in (*DERIVED_SIZES, "overlap_comm")),
    "zero_optimization.offload_optimizer.pin_memory",
    "zero_optimization.offload_param.pin_memory",
    "data_types.keep_in_fp32_modules",
)
# These arguments of an optimizer do not change the maths.
_KERNEL_CHOICES = ("torch_adam", "fp32_optimizer_states", "set_grad_none", "fused", "foreach")
_OWN_STEP = "it takes over gradient accumulation, and a step here is exactly --batch_size examples"
_SPLITS_MODEL = "only data, sequence and expert parallelism are supported"
_NVME = "checkpoints are read from memory, so offload to cpu"
_REFUSED: dict[str, tuple[Callable[[object], bool], str]] = {  # For each key, whether a value is refused, and why.
    "pipeline": (bool, _SPLITS_MODEL),
    "tensor_parallel.autotp_size": (lambda value: value not in (0, 1), _SPLITS_MODEL),
    "tensor_parallel.tp_size": (lambda value: value != 1, _SPLITS_MODEL),
    "tensor_parallel.tp.tp_size": (lambda value: value != 1, _SPLITS_MODEL),
    "sequence_parallel_size": (lambda value: value != 1, "zerotune divides rows itself, with --sequence_parallel"),
    "expert_parallel.expert_tensor_parallel_size": (lambda value: value != 1, _SPLITS_MODEL),
    "expert_parallel.deferred_dw_flush_period": (lambda value: value not in (0, 1), _OWN_STEP),
    "expert_parallel.load_balance_coeff": (lambda value: True, "--router_loss_weight balances the experts"),
    "compile.deepcompile": (bool, _OWN_STEP),
    "autotuning.enabled": (bool, "`zerotune tune` does that job"),
    "elasticity.enabled": (bool, "a run resumes on any number of ranks without it"),
    "hybrid_engine.enabled": (bool, "it replaces the model's layers"),
    "amp.enabled": (lambda value: value is True, "use bf16 or fp16"),
    "gradient_allreduce_op": (lambda value: value == "sum", "the gradient would grow with the number of ranks"),
    "zero_optimization.zenflow": (lambda value: True, _OWN_STEP),
    "zero_optimization.reflow": (lambda value: True, _OWN_STEP),
    "zero_optimization.mics_shard_size": (lambda value: value not in (-1, 0), "checkpoints shard over all ranks"),
    "zero_optimization.compute_grad_norm": (lambda value: not value, "every step reports its gradient norm"),
    "zero_optimization.offload_optimizer.super_offload": (bool, _OWN_STEP),
    "zero_optimization.offload_optimizer.ratio": (lambda value: value != 1, "offload the whole optimizer or none"),
    "zero_optimization.offload_optimizer.device": (lambda value: value == "nvme", _NVME),
    "zero_optimization.offload_param.device": (lambda value: value == "nvme", _NVME),
}


class JsonClass(NamedTuple):
    """An optimizer or a scheduler: its class's name, and those of its arguments that are not zerotune's options."""

    name: str
    params: Json


@dataclass(frozen=True)
class DeepSpeedJson:
    """A DeepSpeed config, split into the parts that zerotune handles itself and the rest."""

    file: str
    rest: Json
    """What goes to DeepSpeed as it stands, once the "auto" sizes are filled in."""
    options: Json
    """What the file says about our options. Flags and the YAML file override these."""
    micro_batch: int | None
    accumulation: int | None
    optimizer: JsonClass | None
    scheduler: JsonClass | None
    batch_follows_ranks: bool
    """Whether the batch size is the file's micro-batch size times the number of ranks, for lack of a stated one."""
    replaced: tuple[str, ...] = ()
    """The flags that took the place of the file's optimizer or scheduler."""

    @property
    def stage(self) -> int:
        return int(self.rest["zero_optimization"]["stage"])

    def offloads(self, what: str) -> bool:
        """Whether `what`, which is "optimizer" or "param", is kept in host memory."""
        return lookup(self.rest, f"zero_optimization.offload_{what}.device") == "cpu"

    def example_cap(self, batch_size: int, ranks: int) -> int | None:
        """The most examples in a micro-batch."""
        if self.micro_batch:
            return self.micro_batch
        if self.accumulation:
            return math.ceil(batch_size / self.accumulation / ranks)
        return None


def lookup(config: object, path: str) -> Any:
    """The value at a dotted path in nested dictionaries, or None if there is none."""
    for key in path.split("."):
        if not isinstance(config, dict):
            return None
        config = config.get(key)
    return config


def _leaves(config: Json, prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _is_deeper_than(value: object, levels: int) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list):
        return False
    return any(levels == 0 or _is_deeper_than(item, levels - 1) for item in value)


def _without_repeats(pairs: list[tuple[str, object]]) -> Json:
    """By default, `json` silently keeps the last value of a repeated key."""
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key} appears twice")
    return dict(pairs)


def load(name: str) -> Json:
    """The content of a JSON file, or of the shipped config with this name."""
    shipped = {}
    for file in resources.files("zerotune.ds_configs").iterdir():
        if file.name.endswith(".json"):
            shipped[file.name.removesuffix(".json")] = file
    try:
        file = shipped.get(name) or disk.user_path(name)
        with file.open("rb") as stream:
            content = stream.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise UserError(f"--deepspeed_config: {name} is over the limit of {_MAX_BYTES:,} bytes. Is it a data file?")
        config = json.loads(content, object_pairs_hook=_without_repeats)
    except OSError as error:
        known = ", ".join(sorted(shipped))
        raise UserError(
            f"--deepspeed_config: cannot read {name}: {error.strerror}. Give a JSON file or one of {known}."
        ) from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"--deepspeed_config: {name} is not valid JSON: {error}.") from None
    if not isinstance(config, dict):
        raise UserError(f"--deepspeed_config: {name} must hold a JSON object.")
    if _is_deeper_than(config, _MAX_DEPTH):
        raise UserError(f"--deepspeed_config: {name} is nested more than {_MAX_DEPTH} levels deep.")
    for path in (*_SECTIONS, "optimizer.params", "scheduler.params"):
        if not isinstance(lookup(config, path), dict | None):
            raise UserError(f"{name}: {path} must be a JSON object.")
    return {key: value for key, value in config.items() if value is not None}


def _stated(values: Json) -> Json:
    return {key: value for key, value in values.items() if value is not None and value != "auto"}


def _move_to_options(params: Json, options: Json, option_names: dict[str, str]) -> None:
    for param, option in option_names.items():
        if param in params:
            options[option] = params.pop(param)


def _take_optimizer(config: Json, options: Json, problems: list[str]) -> JsonClass | None:
    section = config.pop("optimizer", None)
    if not section:
        return None
    params = _stated(section.get("params") or {})
    name = TORCH_OPTIMIZERS.get(str(section.get("type")).lower())
    if name is None:
        problems.append(
            f"optimizer.type {section.get('type')} is not supported: it must update each weight on its own, so that "
            f"any number of ranks gives the same result. Use one of {', '.join(TORCH_OPTIMIZERS.values())}."
        )
        return None
    if params.pop("adam_w_mode", True) and name == "Adam":  # By default, DeepSpeed's Adam is AdamW.
        name = "AdamW"
    if not params.pop("bias_correction", True):
        problems.append("optimizer.params.bias_correction cannot be turned off. Remove it.")
    for key in _KERNEL_CHOICES:
        params.pop(key, None)
    names = {"lr": "learning_rate", "betas": "adam_betas", "eps": "adam_eps", "weight_decay": "weight_decay"}
    _move_to_options(params, options, names)
    return JsonClass(name, params)


def _take_scheduler(config: Json, options: Json, problems: list[str]) -> JsonClass | None:
    section = config.pop("scheduler", None)
    if not section:
        return None
    if section.get("type") not in SCHEDULERS:
        problems.append(f"scheduler.type {section.get('type')} is not supported. Use one of {', '.join(SCHEDULERS)}.")
    params = _stated(section.get("params") or {})
    _move_to_options(params, options, {"warmup_max_lr": "learning_rate", "warmup_num_steps": "warmup"})
    return JsonClass(section.get("type"), params)


def _take_precision(config: Json, options: Json, problems: list[str]) -> None:
    # DeepSpeed accepts bfloat16 as another name of the bf16 section.
    config["bf16"] = config.pop("bfloat16", None) or config.get("bf16", {})
    chosen = []
    has_auto = False
    for name in ("bf16", "fp16"):
        enabled = config.setdefault(name, {}).pop("enabled", None)
        if enabled not in (True, False, "auto", None):
            problems.append(f'{name}.enabled must be true, false or "auto".')
        elif enabled == "auto":
            has_auto = True
        elif enabled:
            chosen.append(name)
    if len(chosen) == 2:
        problems.append("bf16.enabled and fp16.enabled are both true. Choose one.")
    if chosen:
        options["precision"] = chosen[0]
    elif not has_auto:  # "auto" leaves the choice to --precision.
        options["precision"] = "fp32"


def _take_batch_sizes(config: Json, file: str, problems: list[str]) -> tuple[int | None, int | None, int | None]:
    """The global batch size, the micro-batch size and the accumulation steps, each None unless it is stated."""
    batch = _stated({key: config.pop(key, None) for key in _BATCH})
    for key, value in batch.items():
        # `isinstance` would take true and false for integers.
        if type(value) is not int or value < 1:
            raise UserError(f'{file}: {key} must be a positive whole number or "auto".')
    total, micro_batch, accumulation = map(batch.get, _BATCH)
    if total and micro_batch and accumulation and total % (micro_batch * accumulation):
        problems.append(
            f"train_batch_size {total} is not train_micro_batch_size_per_gpu {micro_batch} x "
            f"gradient_accumulation_steps {accumulation} x any number of ranks. "
            'Keep the first, and set the other two to "auto".'
        )
    return total, micro_batch, accumulation


def _unusable_keys(config: Json) -> Iterator[str]:
    for path, (is_refused, reason) in _REFUSED.items():
        value = lookup(config, path)
        if value is not None and is_refused(value):
            yield f"{path} is not supported: {reason}. Remove it."
    known = (*_SECTIONS, *_BATCH, "gradient_clipping")
    for key in config:  # DeepSpeed ignores a misspelt key, and would train without that section.
        if key not in known:
            similar = difflib.get_close_matches(key, known, n=1, cutoff=_TYPO_SIMILARITY)
            if similar:
                yield f"unknown key {key}. Did you mean {similar[0]}?"


def read(name: str, ranks: int) -> DeepSpeedJson:
    """Load a config and check it. Raises a UserError that lists every key that cannot be used."""
    config = load(name)
    problems = list(_unusable_keys(config))

    # Each `_take_` function removes its keys from `config`, so that DeepSpeed gets only the rest.
    total, micro_batch, accumulation = _take_batch_sizes(config, name, problems)
    follows_ranks = False
    if total is None and micro_batch is not None:
        total = micro_batch * (accumulation or 1) * ranks
        follows_ranks = True
    options = _stated({"batch_size": total, "max_grad_norm": config.pop("gradient_clipping", None)})
    optimizer = _take_optimizer(config, options, problems)
    scheduler = _take_scheduler(config, options, problems)
    _take_precision(config, options, problems)
    config.pop("amp", None)

    zero = config.setdefault("zero_optimization", {})
    zero.setdefault("stage", 0)
    if zero["stage"] not in (0, 1, 2, 3):
        problems.append("zero_optimization.stage must be 0, 1, 2 or 3.")
    for path, value in _leaves(config):
        if value == "auto" and path not in _MAY_BE_AUTO:
            problems.append(f'{path} cannot be "auto". Give it a value or remove it.')
    if problems:
        raise UserError("\n".join(f"{name}: {problem}" for problem in problems))
    return DeepSpeedJson(name, config, options, micro_batch, accumulation, optimizer, scheduler, follows_ranks)
