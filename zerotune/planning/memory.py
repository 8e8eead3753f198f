"""How much memory a rank needs, by part. `make rehearse` holds this against real steps of large models."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from zerotune.distributed.cpu_speed import PASSES_BEFORE_PACKING
from zerotune.engine.config import optimizer_groups, pinned_size
from zerotune.engine.runner import INFERENCE_BUDGET
from zerotune.hardware import GIB, HEAP_LIMIT
from zerotune.inference.continuous import LARGEST_PREFILL, MOST_ROWS
from zerotune.options.resolved import SamplingRoom
from zerotune.planning import activations, vision
from zerotune.planning.scenario import Scenario

USABLE = 0.9
"""The fraction of a device's memory that a run may plan to use. The rest is left to the allocator's fragmentation."""
_FP32_BYTES = 4
_STATE_BYTES = {"adamw": 8.0, "rmsprop": 4.0, "adamw_8bit": 2.03}
"""The optimizer's state per trained weight, not counting the fp32 master weight."""
# These two are allowances.
_CUDA_CONTEXT = 1.0 * GIB
_NCCL_BUFFERS = 1.5 * GIB
_CPU_LIBRARIES = 0.55 * GIB
_ADAPTER_LIBRARIES = 0.08 * GIB
_DEFAULT_MAX_LIVE_PARAMETERS = 10**9  # This is DeepSpeed's default.
_FEW_SEQUENCES = 8
_OFFLOADED_WITH = {"gradients": "optimizer", "optimizer": "optimizer", "weights": "param"}
"""For each part, the kind of offloading that moves it to the host."""


@dataclass(frozen=True)
class Footprint:
    """The memory that one rank needs."""

    parts: dict[str, int]
    moment: str | None
    """When the peak comes, as in "the optimizer step". On a CPU the parts' own peaks add up, so there is none."""
    host: int
    """Bytes per rank that offloading keeps in host memory."""

    @property
    def peak(self) -> int:
        return sum(self.parts.values())


def _cpu_buffers(scenario: Scenario) -> float:
    """A CPU's heap gives little back, so the buffers' peaks add up, though they do not coincide."""
    sizes = scenario.sizes
    zero = scenario.zero
    element_bytes = scenario.element_bytes

    gathered = 0.0
    if scenario.gathers:
        in_use = zero.get("stage3_prefetch_bucket_size", 0) + sizes.layer_parameters + sizes.largest_parameter
        gathered = min(scenario.weight_bytes, scenario.kept_gathered + in_use * element_bytes)
    head_gradient = 0
    if not scenario.spec.uses_lora:
        head_gradient = sizes.hidden * sizes.vocabulary * element_bytes
    # The backward pass begins with the head's whole gradient beside the gathered weights. It ends with the
    # embedding's, its copy for reducing and, where they are tied, the head's still.
    backward_start = gathered + head_gradient
    backward_end = head_gradient * (sizes.tied + min(2, scenario.ranks))
    peak = max(backward_start, backward_end)
    if sizes.hidden * sizes.mlp_width * element_bytes < HEAP_LIMIT:
        peak += gathered  # Small tensors come from the heap, which does not give back what gathering leaves free.

    trained_fraction = sizes.trainable / (sizes.parameters + sizes.adapter)
    gradients_in_flight = (2 * zero["reduce_bucket_size"] + trained_fraction * sizes.layer_parameters) * element_bytes
    return peak + gradients_in_flight


def _gathered_on_gpu(scenario: Scenario) -> float:
    """ZeRO-3 prefetches until its limit of live parameters is passed. A prefetch is gathered into one flat buffer,
    which lasts until the last of its weights has been copied out and used."""
    if not scenario.gathers:
        return 0.0
    live = scenario.zero.get("stage3_max_live_parameters", _DEFAULT_MAX_LIVE_PARAMETERS)
    last_fetch = max(scenario.zero.get("stage3_prefetch_bucket_size", 0), scenario.sizes.largest_parameter)
    return min(1.5 * scenario.weight_bytes, (live + last_fetch) * scenario.element_bytes)


def _head_buffers(scenario: Scenario) -> float:
    """The head's gradient, if it trains. With an adapter on it, the head is also copied, with the adapter beside it."""
    sizes = scenario.sizes
    head_bytes = sizes.hidden * sizes.vocabulary * scenario.element_bytes
    if scenario.spec.uses_lora:
        return 2 * head_bytes if "lm_head" in scenario.spec.lora_targets else 0
    return head_bytes if sizes.head_trains else 0


def _optimizer_buffers(scenario: Scenario) -> float:
    """The flat fp32 gradient of what is being stepped: one group under ZeRO-3, and otherwise the rank's whole shard."""
    if scenario.settings.deepspeed.offloads("optimizer"):
        return 0.0
    if scenario.zero["stage"] < 3:
        return _FP32_BYTES * scenario.sizes.trainable / scenario.ranks
    return _FP32_BYTES * max(optimizer_groups(scenario.sizes, scenario.ranks, scenario.zero["sub_group_size"]))


def _gpu_working_memory(scenario: Scenario, tokens: float) -> tuple[str, float, float]:
    """The fullest moment of a micro-batch of this many tokens, and its activations and buffers."""
    sizes = scenario.sizes
    element_bytes = scenario.element_bytes

    gathered = _gathered_on_gpu(scenario)
    head = _head_buffers(scenario)
    layer_gradients = sizes.layer_parameters * element_bytes * sizes.trainable / (sizes.parameters + sizes.adapter)
    dequantized = 0
    if scenario.spec.load_in_4bit:
        dequantized = sizes.largest_quantizable * element_bytes
    embedding_gradient = 0
    if sizes.head_trains or scenario.spec.added_tokens:
        embedding_gradient = sizes.largest_parameter * element_bytes

    images = vision.in_training(scenario, tokens)

    # Each moment has its activations and its buffers. A tied head's gradient stays until the embedding's is added.
    moments = {
        "the LM head": (activations.in_head(scenario, tokens) + images.kept, gathered + head),
        "a layer's backward pass": (
            activations.in_layer(scenario, tokens) + images.kept,
            gathered + head * sizes.tied + layer_gradients + dequantized,
        ),
        "the embedding's backward pass": (
            tokens * sizes.hidden * element_bytes + images.kept,
            gathered / 2 + embedding_gradient * (2 + sizes.tied),
        ),
        "the optimizer step": (0.0, _optimizer_buffers(scenario)),
        "a pass without gradients": (activations.without_gradients(scenario), gathered + dequantized),
    }
    if sizes.tower:
        without_gradients = vision.without_gradients(scenario, activations.tokens_without_gradients(scenario))
        # A tower that trains has the last of the backward pass, while the embedding's gradient may still be held.
        held = embedding_gradient * sizes.tower.trains
        moments["the vision tower"] = (max(images.peak, without_gradients), gathered + held)
    moment = max(moments, key=lambda name: sum(moments[name]))
    in_use, buffers = moments[moment]
    reduce_bucket = scenario.zero["reduce_bucket_size"] * element_bytes
    return moment, in_use, buffers + reduce_bucket


def _loading_buffers(scenario: Scenario) -> float:
    """The memory for loading a 4-bit model.

    What is not quantized stays whole until the engine shards it, tensor by tensor. On a CPU the mapped file counts too.
    """
    sizes = scenario.sizes
    shards = _weight_shards(scenario)
    unsharded = (sizes.parameters - scenario.quantized) * (1 - 1 / shards) + sizes.largest_parameter / shards
    mapped_file = 0 if scenario.device.is_gpu else 2 * sizes.parameters
    return unsharded * scenario.element_bytes + mapped_file


def _weight_shards(scenario: Scenario) -> int:
    """The number of ranks among which the weights of the model that trains are divided."""
    return scenario.ranks if scenario.zero["stage"] == 3 else 1


def _host_allocation(scenario: Scenario, size: float, section: str) -> float:
    """The host memory that a tensor of this many bytes takes, under this offloading section of the config."""
    if scenario.zero[section].get("pin_memory"):
        return pinned_size(size)
    return size


def _offloaded_shards(scenario: Scenario, tensors: Iterable[int]) -> float:
    """The host memory for a rank's shards of parameters of these sizes. DeepSpeed pins each shard on its own."""
    allocations = []
    for elements in tensors:
        shard_bytes = math.ceil(elements / scenario.ranks) * scenario.element_bytes
        if shard_bytes:
            allocations.append(_host_allocation(scenario, shard_bytes, "offload_param"))
    return sum(allocations)


def _offloaded(scenario: Scenario, parts: dict[str, float]) -> float:
    """Bytes per rank in host memory. The fp32 weights and gradients of each optimizer group are pinned."""
    host = 0.0
    if scenario.settings.deepspeed.offloads("param"):
        shards = _offloaded_shards(scenario, scenario.sizes.tensors)
        # The trained shards are then copied into one flat buffer, and PyTorch's cache keeps their first memory.
        trained_bytes = scenario.sizes.trainable / scenario.ranks * scenario.element_bytes
        flat_buffer = _host_allocation(scenario, trained_bytes, "offload_param")
        host = shards + flat_buffer
        others = [_offloaded_shards(scenario, sizes.tensors) for sizes in scenario.others]
        if scenario.keeps_others:
            host += sum(others)
        else:
            host += max(others, default=0)
    if scenario.settings.deepspeed.offloads("optimizer"):
        groups = optimizer_groups(scenario.sizes, scenario.ranks, scenario.zero["sub_group_size"])
        pinned = sum(2 * _host_allocation(scenario, _FP32_BYTES * size, "offload_optimizer") for size in groups)
        # The fp32 weights are subtracted, because the optimizer's part counts them too.
        host += pinned - _FP32_BYTES * sum(groups)
        host += parts["optimizer"] + _host_allocation(scenario, parts["gradients"], "offload_optimizer")
    return host


def _resting(scenario: Scenario) -> tuple[dict[str, float], float]:
    """The parts that a rank holds at all times, and the bytes that it has offloaded."""
    trained_per_rank = scenario.sizes.trainable / scenario.ranks
    gradients = _FP32_BYTES * trained_per_rank
    if scenario.zero["stage"] == 1:  # Only the later stages shard the gradients.
        gradients *= scenario.ranks
    parts = {
        "weights": scenario.weight_bytes / _weight_shards(scenario) + scenario.scale_bytes,
        "gradients": gradients,
        "optimizer": (_FP32_BYTES + _STATE_BYTES[scenario.settings.optimizer.optimizer]) * trained_per_rank,
    }
    host = _offloaded(scenario, parts)
    if scenario.device.is_gpu:  # On a CPU, what is offloaded stays in the same memory.
        for name, offloading in _OFFLOADED_WITH.items():
            if scenario.settings.deepspeed.offloads(offloading):
                parts[name] = 0.0
    if towers := vision.frozen_weights(scenario):
        parts["vision tower"] = towers
    if scenario.keeps_others and scenario.others:
        parts["other models"] = _other_models(scenario)
    return parts, host


def _other_models(scenario: Scenario) -> float:
    """Their shards, and the largest tensor of one of them gathered, which a teacher's head stays while it is read."""
    if scenario.device.is_gpu and scenario.settings.deepspeed.offloads("param"):
        # The shards are on the host, so the GPU holds only what one model has fetched.
        live = scenario.zero.get("stage3_max_live_parameters", _DEFAULT_MAX_LIVE_PARAMETERS)
        fetched = max(min(sizes.parameters, live + sizes.largest_parameter) for sizes in scenario.others)
        return fetched * scenario.element_bytes
    shards = scenario.other_models_shards
    gathered = 0
    if shards > 1:
        gathered = max(sizes.largest_parameter for sizes in scenario.others)
    counts = [sizes.parameters for sizes in scenario.others]
    loaded = sum(counts) if scenario.keeps_others else max(counts)
    return (loaded / shards + gathered) * scenario.element_bytes


def _runtime(scenario: Scenario) -> float:
    if scenario.device.is_gpu:
        if scenario.ranks > 1:
            return _CUDA_CONTEXT + _NCCL_BUFFERS
        return _CUDA_CONTEXT
    if scenario.spec.uses_lora:
        return _CPU_LIBRARIES + _ADAPTER_LIBRARIES
    return _CPU_LIBRARIES


def _cached_token(scenario: Scenario) -> float:
    """The bytes per token in the key-value cache, with one layer's copies for growing it and for each query head."""
    sizes = scenario.sizes
    return 2 * ((sizes.layers + 1) * sizes.key_width + sizes.attention_width) * scenario.element_bytes


def _while_sampling(scenario: Scenario, gathers: bool) -> float:
    """What sampling needs apart from its cache: the weights, and the prompts' activations or the rows' logits."""
    sizes = scenario.sizes
    rows = min(MOST_ROWS, _sampled_rows(scenario))
    prompt_tokens = min(INFERENCE_BUDGET * scenario.budget, rows * scenario.data.sequence_length)
    is_paged = not sizes.state_size and gathers  # Only the paged sampler takes a prompt in pieces.
    if is_paged:
        prompt_tokens = min(prompt_tokens, LARGEST_PREFILL)
    prefill = prompt_tokens * 3 * (sizes.hidden + sizes.mlp_width) * scenario.element_bytes
    logits = 16 * rows * sizes.vocabulary
    working = max(prefill, logits, vision.one_image(scenario))
    if not gathers:
        return working + _gathered_on_gpu(scenario)

    weight_copies = 0
    if scenario.zero["stage"] == 3:  # The gathered weights lie beside their shards.
        weight_copies += 1
    is_long = not scenario.sampling or scenario.sampling.max_new_tokens > PASSES_BEFORE_PACKING
    if is_long and not scenario.device.is_gpu:  # `DecodingLinear` then copies the weights into oneDNN's layout.
        weight_copies += 1
    return working + scenario.weight_bytes * weight_copies


def _sampled_rows(scenario: Scenario) -> float:
    """One rank's share of the completions of a step, or of a full batch if the objective does not sample."""
    count = MOST_ROWS
    if scenario.sampling:
        count = scenario.sampling.per_prompt * scenario.settings.general.batch_size
        count *= scenario.sampling.steps_per_generation
    return max(1, count / scenario.ranks)


def _needed_tokens(scenario: Scenario) -> float:
    """The cache of a full batch at its greatest length, if nothing is shared."""
    return min(MOST_ROWS, _sampled_rows(scenario)) * int(scenario.data.widths.max())


def sampling_room(scenario: Scenario) -> SamplingRoom:
    """The weights are gathered once if that leaves room for a few sequences. The cache gets what then remains."""
    resting, _ = _resting(scenario)
    free = USABLE * scenario.device.memory - sum(resting.values()) - _runtime(scenario)
    longest = int(scenario.data.widths.max())
    per_token = max(1, _cached_token(scenario))  # A model without attention, such as Mamba, caches nothing per token.
    tokens_if_gathered = (free - _while_sampling(scenario, gathers=True)) / per_token
    tokens_if_sharded = (free - _while_sampling(scenario, gathers=False)) / per_token
    enough_tokens = min(_FEW_SEQUENCES, _sampled_rows(scenario)) * longest
    gathers = tokens_if_gathered >= min(tokens_if_sharded, enough_tokens)
    cached_tokens = tokens_if_gathered if gathers else tokens_if_sharded
    # Folding the adapter speeds decoding up, but less than a full batch does.
    tokens_if_folded = cached_tokens - scenario.weight_bytes / per_token
    can_fold = scenario.spec.uses_lora and not scenario.spec.load_in_4bit and not scenario.execution.fp8
    if gathers and can_fold and tokens_if_folded >= _needed_tokens(scenario):
        return SamplingRoom(gathers, int(tokens_if_folded), folds_adapter=True)
    return SamplingRoom(gathers, int(max(longest, cached_tokens)))


def _sampling(scenario: Scenario) -> float:
    """What sampling needs, with its cache."""
    room = sampling_room(scenario)
    cache = min(room.cached_tokens, _needed_tokens(scenario)) * _cached_token(scenario)
    folded = scenario.weight_bytes if room.folds_adapter else 0
    return _while_sampling(scenario, room.gathers) + cache + folded


def footprint(scenario: Scenario) -> Footprint:
    """A rank's peak memory, by part."""
    parts, host = _resting(scenario)
    host += activations.offloaded(scenario)
    moment = None
    if scenario.device.is_gpu:
        # The largest micro-batch that is not offloaded may need more than the largest of all.
        largest = scenario.micro_batch
        counts = (largest, min(largest, scenario.execution.offloaded_above or largest))
        moments = [_gpu_working_memory(scenario, tokens) for tokens in set(counts)]
        moment, in_use, buffers = max(moments, key=lambda parts: parts[1] + parts[2])
    else:
        in_use = activations.on_a_cpu(scenario) + vision.in_training(scenario, scenario.micro_batch).peak
        buffers = _cpu_buffers(scenario) + vision.prefetched(scenario)
    parts["activations"] = in_use
    parts["buffers"] = buffers

    if scenario.sampling:
        # Sampling and training take turns, so only what sampling needs beyond a training step counts.
        excess = _sampling(scenario) - in_use - buffers
        if excess > 0 and not scenario.has_server:
            moment = "sampling"
            parts["buffers"] += excess
    elif scenario.others and not scenario.keeps_others:
        # The other models are freed before the one that trains loads, so their peak replaces its peak if higher.
        other_weights = _other_models(scenario)
        other_weights += max(map(vision.frozen_parameters, scenario.others)) * scenario.element_bytes
        other_buffers = activations.logits(scenario, INFERENCE_BUDGET * scenario.budget) + buffers
        other_buffers += vision.one_image(scenario)
        if scenario.largest_pass > INFERENCE_BUDGET * scenario.budget:
            as_other_models = [replace(scenario, sizes=sizes) for sizes in scenario.others]
            other_buffers += max(map(activations.without_gradients, as_other_models))
        if other_weights + other_buffers > sum(parts.values()):
            moment = "the pass of another model"
            parts = dict.fromkeys(parts, 0.0) | {"weights": other_weights, "buffers": other_buffers}
    if scenario.spec.load_in_4bit:
        excess = parts["weights"] + _loading_buffers(scenario) - sum(parts.values())
        if excess > 0:
            moment = "loading"
            parts["buffers"] += excess
    parts["runtime"] = _runtime(scenario)
    return Footprint({name: int(size) for name, size in parts.items()}, moment, int(host))


def fits(scenario: Scenario) -> bool:
    """Whether the estimated peak stays within the usable part of the device's memory."""
    return footprint(scenario).peak <= USABLE * scenario.device.memory
