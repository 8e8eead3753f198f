"""The config that DeepSpeed is given: the user's JSON, with every "auto" resolved and what exactness needs."""

import copy
import math
from typing import Any

from pydantic import ValidationError

from zerotune.errors import UserError, first_line
from zerotune.model.shape import Shape
from zerotune.options import Options, Settings
from zerotune.options.deepspeed_json import Json, lookup

_GPU_GROUP = 1 << 28


def pinned_size(size: float) -> int:
    """PyTorch rounds each block of pinned memory up to a power of two."""
    return 1 << (math.ceil(size) - 1).bit_length()


def optimizer_groups(shape: Shape, ranks: int, sub_group_size: float) -> list[int]:
    """The sizes of the groups in which ZeRO-3 steps a rank's weights. The shard that fills a group still joins it."""
    groups = [0]
    for size in shape.trained_tensors:
        if groups[-1] >= sub_group_size:
            groups.append(0)
        groups[-1] += math.ceil(size / ranks)
    return groups


def _sub_group_size(shape: Shape, settings: Settings) -> int:
    """With offload each group is pinned, so the size is chosen for groups that end just below a power of two."""
    if not settings.deepspeed.offloads("optimizer"):
        return _GPU_GROUP
    sizes = range(_GPU_GROUP, _GPU_GROUP // 4, -_GPU_GROUP // 64)
    return min(sizes, key=lambda size: sum(map(pinned_size, optimizer_groups(shape, settings.ranks, size))))


def weights_per_element(options: Options) -> int:
    """How many of a linear layer's weights ZeRO-3 counts as one element: 4-bit weights are packed into wider ones."""
    return 1 if not options.load_in_4bit else 8 if options.precision == "fp32" else 4


def derived_sizes(shape: Shape, settings: Settings, on_gpu: bool) -> dict[str, int]:
    """In elements. DeepSpeed's own defaults are sized for the largest models, and cost a small one time and memory."""
    packing = weights_per_element(settings.options)
    saved_by_packing = shape.linear_parameters - shape.linear_parameters // packing
    layer = shape.layer_parameters + (shape.adapter - saved_by_packing) // max(1, shape.layers)
    unpacked = max(shape.layer_parameters, 1 << 20)
    bucket = min(2 * unpacked, 500_000_000) if on_gpu else min(unpacked, 1 << 23)
    largest_adapter = max(shape.trained_tensors) if shape.adapter else 0
    adapter_limit = min(largest_adapter, shape.smallest_matrix // packing - 1, 1 << 20)
    return {
        "reduce_bucket_size": min(bucket, shape.trainable + 1024),
        "allgather_bucket_size": bucket,
        # The optimizer steps a rank's weights in groups of this size, copying one group's gradient at a time.
        "sub_group_size": _sub_group_size(shape, settings) if on_gpu else 1 << 22,
        "stage3_prefetch_bucket_size": 2 * layer,
        # Norms, biases and small adapters stay whole, because gathering them costs more than holding them.
        "stage3_param_persistence_threshold": max(10 * shape.hidden, adapter_limit),
        "stage3_max_live_parameters": max(1_000_000_000, 3 * layer),
        # Weights kept from the forward pass to the backward fragment a CPU's heap, to three times their size.
        "stage3_max_reuse_distance": 1_000_000_000 if on_gpu else layer,
    }


def deepspeed_config(settings: Settings, shape: Shape, on_gpu: bool) -> Json:
    options, config = settings.options, copy.deepcopy(settings.deepspeed.rest)
    zero = config["zero_optimization"]
    zero["stage"] = max(zero["stage"], 1)  # the same maths as stage 0, and one layout of optimizer state to save
    for key, value in derived_sizes(shape, settings, on_gpu).items():
        if zero.get(key, "auto") == "auto" and key.removeprefix("stage3_") not in set(zero) - {key}:
            zero[key] = value
    if zero.get("overlap_comm") == "auto" or zero["stage"] == 1:
        zero["overlap_comm"] = on_gpu and zero["stage"] > 1
    for offload in filter(None, map(zero.get, ("offload_optimizer", "offload_param"))):
        if offload.get("pin_memory") == "auto" or not on_gpu:
            offload["pin_memory"] = on_gpu
    if not on_gpu and zero["stage"] == 3:
        # Each weight goes straight from its shards to its place. Gathering several at once would add two copies.
        # DeepSpeed turns prefetching off with it.
        zero.setdefault("stage3_allgather_sequential", True)
        zero.setdefault("contiguous_gradients", False)  # one more copy, before the one that reducing makes
    for name in ("bf16", "fp16"):
        config[name]["enabled"] = options.precision == name
    config.setdefault("data_types", {}).setdefault("grad_accum_dtype", "fp32")  # bf16 loses 1% of the norm in 128 sums
    config.setdefault("timers", {"throughput": {"enabled": False}})  # It waits for the device in every micro-batch.
    return config | {
        # The loop decides where a step ends and what the loss is divided by, so DeepSpeed's batch sizes mean nothing.
        "managed_gradient_accumulation": False,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": options.max_grad_norm,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


def check_expert_parallel(settings: Settings, model_config: Any) -> None:
    """Checkpoints know where DeepSpeed puts the experts of these families, under ZeRO-3, when all weights train."""
    options, json = settings.options, settings.deepspeed
    if not lookup(json.rest, "expert_parallel.enabled"):
        return
    size = lookup(json.rest, "expert_parallel.autoep_size") or 1
    experts = getattr(model_config, "num_local_experts", None) or getattr(model_config, "num_experts", 0)
    needs = {
        "a mixtral or qwen3_moe model": model_config.model_type in ("mixtral", "qwen3_moe"),
        "ZeRO stage 3": json.stage == 3,
        "full training, with no LoRA or --trainable": not (options.adapted or options.trainable),
        f"an autoep_size that divides the {settings.ranks} ranks and the {experts} experts": (
            isinstance(size, int) and size > 0 and settings.ranks % size == 0 == experts % size
        ),
    }
    if unmet := [need for need, met in needs.items() if not met]:
        raise UserError(
            f"{json.file}: expert_parallel needs {', and '.join(unmet)}. Without it, ZeRO shards the experts."
        )


def check(config: Json, file: str) -> None:
    """Let DeepSpeed find fault with it now, and not after the weights have loaded."""
    from deepspeed.runtime.config import DeepSpeedConfig

    try:
        DeepSpeedConfig(copy.deepcopy(config))
    except ValidationError as error:
        problems = (
            f"{file}: DeepSpeed refuses the key {'.'.join(map(str, each['loc']))}: {each['msg']}."
            for each in error.errors()
        )
        raise UserError("\n".join(problems)) from None
    except Exception as error:
        raise UserError(f"{file}: DeepSpeed refuses it: {first_line(error)}") from None
