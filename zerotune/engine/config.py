"""The config that DeepSpeed is given: the user's JSON, with every "auto" resolved and the keys that zerotune fixes."""

import copy
import math
from dataclasses import dataclass

from transformers import PreTrainedConfig

from zerotune.distributed import cpu_speed
from zerotune.errors import UserError
from zerotune.formats import Json
from zerotune.model.sizes import ModelSizes
from zerotune.options.deepspeed_json import DeepSpeedJson, lookup
from zerotune.options.resolved import ModelSpec
from zerotune.options.sections import Precision

_GPU_GROUP = 1 << 28


def pinned_size(size: float) -> int:
    """The bytes that a block of pinned memory takes, since PyTorch rounds each one up to a power of two."""
    return 1 << (math.ceil(size) - 1).bit_length()


def optimizer_groups(sizes: ModelSizes, ranks: int, sub_group_size: float) -> list[int]:
    """The sizes of the groups in which ZeRO-3 updates a rank's weights. The shard that fills a group still joins it."""
    groups = [0]
    for size in sizes.trained_tensors:
        if groups[-1] >= sub_group_size:
            groups.append(0)
        groups[-1] += math.ceil(size / ranks)
    return groups


@dataclass(frozen=True)
class ZeroSettings:
    """What decides DeepSpeed's config, apart from the model."""

    json: DeepSpeedJson
    ranks: int
    on_gpu: bool
    precision: Precision
    max_grad_norm: float
    keeps_weights_whole: bool = False
    """Whether stage 3 gives way to a lower one, which shards only what belongs to the trained parameters."""

    def _sub_group_size(self, sizes: ModelSizes) -> int:
        """With offloading each group is pinned, so the size is chosen for groups that end just below a power of two."""
        if not self.json.offloads("optimizer"):
            return _GPU_GROUP
        candidates = range(_GPU_GROUP, _GPU_GROUP // 4, -_GPU_GROUP // 64)
        return min(candidates, key=lambda size: sum(map(pinned_size, optimizer_groups(sizes, self.ranks, size))))

    def derived_sizes(self, sizes: ModelSizes, is_4bit: bool) -> dict[str, int]:
        """Bucket sizes in elements. DeepSpeed's defaults suit the largest models, and cost others time and memory."""
        # 4-bit weights are packed into elements of the run's dtype, and ZeRO-3 counts those.
        per_element = 1
        if is_4bit:
            per_element = 8 if self.precision == "fp32" else 4
        saved_by_packing = sizes.quantizable - sizes.quantizable // per_element
        layer = sizes.layer_parameters + (sizes.adapter - saved_by_packing) // max(1, sizes.layers)
        unpacked = max(sizes.layer_parameters, 1 << 20)
        bucket = min(2 * unpacked, 500_000_000) if self.on_gpu else min(unpacked, 1 << 23)
        largest_adapter = max(sizes.trained_tensors) if sizes.adapter else 0
        adapter_limit = min(largest_adapter, sizes.smallest_matrix // per_element - 1, 1 << 20)
        return {
            "reduce_bucket_size": min(bucket, sizes.trainable + 1024),
            "allgather_bucket_size": bucket,
            # The optimizer updates a rank's weights in groups of this size, copying one group's gradient at a time.
            "sub_group_size": self._sub_group_size(sizes) if self.on_gpu else 1 << 22,
            "stage3_prefetch_bucket_size": 2 * layer,
            # Norms, biases and small adapters stay whole, because gathering them costs more than holding them.
            "stage3_param_persistence_threshold": max(10 * sizes.hidden, adapter_limit),
            "stage3_max_live_parameters": max(1_000_000_000, 3 * layer),
            # On a CPU, weights that stay gathered until the backward pass fragment the heap to three times their size.
            "stage3_max_reuse_distance": 1_000_000_000 if self.on_gpu else layer,
        }

    def config_for(self, sizes: ModelSizes, is_4bit: bool) -> Json:
        """The whole config for a model of these sizes."""
        config = copy.deepcopy(self.json.rest)
        on_gpu = self.on_gpu
        zero = config["zero_optimization"]
        zero["stage"] = max(zero["stage"], 1)  # Stage 1 computes the same as stage 0, and spares a third state layout.
        if self.keeps_weights_whole and zero["stage"] == 3 and not self.json.offloads("param"):
            # Stage 2 would reduce an adapter's gradients after every micro-batch, through one Python hook per tensor.
            # They are small enough to stay whole, so stage 1 reduces them once per step.
            zero["stage"] = 1 if sizes.adapter and not self.json.offloads("optimizer") else 2
        for key, value in self.derived_sizes(sizes, is_4bit).items():
            # DeepSpeed also accepts these keys without their prefix.
            has_short_form = key.startswith("stage3_") and key.removeprefix("stage3_") in zero
            if zero.get(key, "auto") == "auto" and not has_short_form:
                zero[key] = value
        if zero.get("overlap_comm") == "auto" or zero["stage"] == 1:
            zero["overlap_comm"] = on_gpu and zero["stage"] > 1
        for offload in filter(None, map(zero.get, ("offload_optimizer", "offload_param"))):
            if offload.get("pin_memory") == "auto" or not on_gpu:
                offload["pin_memory"] = on_gpu
        if not on_gpu and zero["stage"] == 3:
            for key, value in cpu_speed.STAGE_3_DEFAULTS.items():
                zero.setdefault(key, value)
        for name in ("bf16", "fp16"):
            config[name]["enabled"] = self.precision == name
        # Accumulating 128 micro-batches in bf16 loses 1% of the gradient norm.
        config.setdefault("data_types", {}).setdefault("grad_accum_dtype", "fp32")
        config.setdefault("timers", {"throughput": {"enabled": False}})  # It waits for the device in every micro-batch.
        return config | {
            # The loop decides where a step ends and what the loss is divided by, so DeepSpeed's batch sizes are unused.
            "managed_gradient_accumulation": False,
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 1,
            "gradient_clipping": self.max_grad_norm,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }


def check_expert_parallel(json: DeepSpeedJson, ranks: int, spec: ModelSpec, config: PreTrainedConfig) -> None:
    """Refuse expert parallelism except where checkpoints know how DeepSpeed lays out the experts."""
    if not lookup(json.rest, "expert_parallel.enabled"):
        return
    size = lookup(json.rest, "expert_parallel.autoep_size") or 1
    experts = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", 0)
    needs = {
        "a mixtral or qwen3_moe model": config.model_type in ("mixtral", "qwen3_moe"),
        "ZeRO stage 3": json.stage == 3,
        "full training, with no LoRA or --trainable": not (spec.uses_lora or spec.trainable),
        f"an autoep_size that divides the {ranks} ranks and the {experts} experts": (
            isinstance(size, int) and size > 0 and ranks % size == 0 == experts % size
        ),
    }
    if unmet := [need for need, is_met in needs.items() if not is_met]:
        raise UserError(
            f"{json.file}: expert_parallel needs {', and '.join(unmet)}. Without it, ZeRO shards the experts."
        )
