"""How much memory a rank needs, by part. `make rehearse` holds this against real steps of large models."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from zerotune.engine.config import optimizer_groups, pinned_size
from zerotune.engine.runner import BLOCK_PER_RANK, INFERENCE_BUDGET
from zerotune.hardware import GIB, HEAP_LIMIT
from zerotune.inference.linear import PASSES_BEFORE_PACKING
from zerotune.inference.sampler import MOST_ROWS
from zerotune.model.heads.lm import CHUNK_ELEMENTS
from zerotune.options.resolved import SamplingRoom
from zerotune.plan.scenario import Scenario

USABLE = 0.9
"""The fraction of a device's memory that a run may plan to use. The rest is left to the allocator's fragmentation."""
_STATE_BYTES = {"adamw": 8.0, "rmsprop": 4.0, "adamw_8bit": 2.03}
_CUDA_CONTEXT, _NCCL_BUFFERS = 1.0 * GIB, 1.5 * GIB  # These two are allowances.
_CPU_LIBRARIES, _ADAPTER_LIBRARIES = 0.55 * GIB, 0.08 * GIB
_FEW_SEQUENCES = 8
_OFFLOADED_WITH = {"gradients": "optimizer", "optimizer": "optimizer", "weights": "param"}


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


def _saved_by_layer(scenario: Scenario, tokens: float) -> list[float]:
    """What each layer keeps for the backward pass of a micro-batch, if it has no gradient checkpointing."""
    sizes, computed, width = scenario.sizes, scenario.computed, scenario.element_bytes
    if not scenario.dry_run.layers:
        # Each norm's input, normalized value and output; query, key, value and attention's output (twice); the MLP's
        # activation before and after, with a gated one's value and product; and each chosen expert's input and output.
        attention, mlp = 3 * sizes.attention_width + 2 * sizes.key_width, (4 if sizes.gated else 2) * sizes.mlp_width
        return [tokens * width * ((6 + 2 * sizes.chosen_experts) * sizes.hidden + attention + mlp)] * sizes.layers
    # The padded path's SDPA copies the keys and values for each query head, and its output is copied once more.
    copies = 2 * (3 * sizes.attention_width - 2 * sizes.key_width) if scenario.is_padded else 0
    pairs = max(min(tokens, float(computed.widths.max())) ** 2, tokens * computed.sequence_length)
    return [
        (layer.constant + (layer.per_token + copies) * tokens + layer.per_pair * pairs) * width / 2
        for layer in scenario.dry_run.layers
    ]


def _logits(scenario: Scenario, tokens: float) -> float:
    """One chunk in fp32, and in half precision the copy that the matmuls write and read.

    The fused kernel needs a third less, but it may fail its check.
    """
    limit = CHUNK_ELEMENTS["cuda" if scenario.device.is_gpu else "cpu"]
    elements = min(tokens * scenario.computed.targets_per_computed_token * scenario.sizes.vocabulary, limit)
    return elements * ((4 if scenario.element_bytes == 4 else 6) + 4 * scenario.sizes.caps_logits)


def _kept(scenario: Scenario, saved: list[float]) -> float:
    """The activations at the end of the forward pass. A layer with gradient checkpointing keeps only its input."""
    count = scenario.execution.checkpointed_layers
    return count * scenario.micro_batch * scenario.sizes.hidden * scenario.element_bytes + sum(saved[count:])


def _cpu_working_memory(scenario: Scenario) -> tuple[float, float]:
    """Activations and buffers. A CPU's heap gives little back, so their peaks add up, though they do not coincide."""
    sizes, zero, width, tokens = scenario.sizes, scenario.zero, scenario.element_bytes, scenario.micro_batch
    saved = _saved_by_layer(scenario, tokens)
    activations = _kept(scenario, saved) + 2 * max(saved, default=0) + _logits(scenario, tokens)
    gathered = 0.0
    if scenario.gathers:
        in_use = zero.get("stage3_prefetch_bucket_size", 0) + sizes.layer_parameters + sizes.largest_parameter
        gathered = min(scenario.weight_bytes, scenario.kept_gathered + in_use * width)
    # The backward pass begins with the head's whole gradient beside the gathered weights. It ends with the
    # embedding's, its copy for reducing and, where they are tied, the head's still.
    head = 0 if scenario.spec.uses_lora else sizes.hidden * sizes.vocabulary * width
    peak = max(gathered + head, head * (sizes.tied + min(2, scenario.ranks)))
    if sizes.hidden * sizes.mlp_width * width < HEAP_LIMIT:
        peak += gathered  # Small tensors come from the heap, which does not give back what gathering leaves free.
    trained = sizes.trainable / (sizes.parameters + sizes.adapter)
    return activations, peak + (2 * zero["reduce_bucket_size"] + trained * sizes.layer_parameters) * width


def _gathered_on_gpu(scenario: Scenario) -> float:
    """ZeRO-3 prefetches until its limit of live parameters is passed. A prefetch is gathered into one flat buffer,
    which lasts until the last of its weights has been copied out and used."""
    if not scenario.gathers:
        return 0.0
    zero, width = scenario.zero, scenario.element_bytes
    last_fetch = max(zero.get("stage3_prefetch_bucket_size", 0), scenario.sizes.largest_parameter)
    return min(1.5 * scenario.weight_bytes, (zero.get("stage3_max_live_parameters", 10**9) + last_fetch) * width)


def _head_buffers(scenario: Scenario) -> float:
    """The head's gradient, if it trains. With an adapter on it, the head is also copied, with the adapter beside it."""
    sizes, spec = scenario.sizes, scenario.spec
    copies = 2 * ("lm_head" in spec.lora_targets) if spec.uses_lora else sizes.head_trains
    return copies * sizes.hidden * sizes.vocabulary * scenario.element_bytes


def _optimizer_buffers(scenario: Scenario) -> float:
    """The flat fp32 gradient of what is being stepped: one group under ZeRO-3, and otherwise the rank's whole shard."""
    if scenario.settings.deepspeed.offloads("optimizer"):
        return 0.0
    if scenario.zero["stage"] < 3:
        return 4 * scenario.sizes.trainable / scenario.ranks
    return 4 * max(optimizer_groups(scenario.sizes, scenario.ranks, scenario.zero["sub_group_size"]))


def _gpu_working_memory(scenario: Scenario) -> tuple[str, float, float]:
    """The fullest of a step's moments, and its activations and buffers."""
    sizes, spec, width, tokens = scenario.sizes, scenario.spec, scenario.element_bytes, scenario.micro_batch
    saved, gathered, head = _saved_by_layer(scenario, tokens), _gathered_on_gpu(scenario), _head_buffers(scenario)
    kept, bucket = _kept(scenario, saved), scenario.zero["reduce_bucket_size"] * width
    hidden, mlp = sizes.hidden * width, (sizes.mlp_width + sizes.chosen_experts * sizes.hidden) * width  # Per token.

    # A layer with gradient checkpointing is recomputed after the layers without it have freed their activations.
    inputs = scenario.execution.checkpointed_layers * tokens * hidden
    in_layer = max(kept, inputs + max(saved, default=0)) + tokens * (2 * hidden + 2 * mlp)
    layer_gradients = sizes.layer_parameters * width * sizes.trainable / (sizes.parameters + sizes.adapter)
    dequantized = spec.load_in_4bit * sizes.largest_quantizable * width
    embedding = sizes.largest_parameter * width * (sizes.head_trains or bool(spec.added_tokens))
    unsaved = min(INFERENCE_BUDGET * scenario.budget, BLOCK_PER_RANK * scenario.computed.mean_length)

    moments = {
        "the LM head": (kept + 5 * tokens * hidden + _logits(scenario, tokens), gathered + head),
        "a layer's backward pass": (in_layer, gathered + head * sizes.tied + layer_gradients + dequantized),
        "the embedding's backward pass": (tokens * hidden, gathered / 2 + embedding * (2 + sizes.tied)),
        "the optimizer step": (0.0, _optimizer_buffers(scenario)),
        "a pass without gradients": (
            unsaved * 3 * hidden + max(unsaved * 3 * mlp, _logits(scenario, unsaved)),
            gathered + dequantized,
        ),
    }
    moment, (activations, buffers) = max(moments.items(), key=lambda item: sum(item[1]))
    return moment, activations, buffers + bucket


def _loading_buffers(scenario: Scenario) -> float:
    """The memory for loading a 4-bit model.

    What is not quantized stays whole until the engine shards it, tensor by tensor. On a CPU the mapped file counts too.
    """
    sizes, shards = scenario.sizes, scenario.ranks if scenario.zero["stage"] == 3 else 1
    unsharded = (sizes.parameters - scenario.quantized) * (1 - 1 / shards) + sizes.largest_parameter / shards
    return unsharded * scenario.element_bytes + (0 if scenario.device.is_gpu else 2 * sizes.parameters)


def _offloaded(scenario: Scenario, parts: dict[str, float]) -> float:
    """Bytes per rank in host memory. The fp32 weights and gradients of each optimizer group are pinned."""
    json, zero = scenario.settings.deepspeed, scenario.zero

    def block(size: float, section: str) -> float:
        return pinned_size(size) if zero[section].get("pin_memory") else size

    def shards(tensors: Iterable[int]) -> float:
        """DeepSpeed pins the shard of each parameter on its own."""
        sizes = (math.ceil(size / scenario.ranks) * scenario.element_bytes for size in tensors)
        return sum(block(size, "offload_param") for size in sizes if size)

    host = 0.0
    if json.offloads("param"):
        # The trained shards are then copied into one flat buffer, and PyTorch's cache keeps their first memory.
        flat = block(scenario.sizes.trainable / scenario.ranks * scenario.element_bytes, "offload_param")
        others = [shards(sizes.tensors) for sizes in scenario.others]
        host = shards(scenario.sizes.tensors) + flat + (sum(others) if scenario.sampling else max(others, default=0))
    if json.offloads("optimizer"):
        groups = optimizer_groups(scenario.sizes, scenario.ranks, zero["sub_group_size"])
        host += sum(2 * block(4 * size, "offload_optimizer") for size in groups) - 4 * sum(groups)
        host += parts["optimizer"] + block(parts["gradients"], "offload_optimizer")
    return host


def _resting(scenario: Scenario) -> tuple[dict[str, float], float]:
    """The parts that a rank holds at all times, and the bytes that it has offloaded."""
    sizes, ranks, stage = scenario.sizes, scenario.ranks, scenario.zero["stage"]
    trained = sizes.trainable / ranks
    parts = {
        "weights": scenario.weight_bytes / (ranks if stage == 3 else 1) + scenario.scale_bytes,
        "gradients": 4 * trained * (ranks if stage == 1 else 1),
        "optimizer": (4 + _STATE_BYTES[scenario.settings.optimizer.optimizer]) * trained,
    }
    host = _offloaded(scenario, parts)
    if scenario.device.is_gpu:
        parts |= {name: 0.0 for name, what in _OFFLOADED_WITH.items() if scenario.settings.deepspeed.offloads(what)}
    if scenario.sampling and scenario.others:
        parts["other models"] = _other_models(scenario)
    return parts, host


def _other_models(scenario: Scenario) -> float:
    """Their shards, and the largest tensor of one of them gathered, which a teacher's head stays while it is read."""
    if scenario.device.is_gpu and scenario.settings.deepspeed.offloads("param"):
        live = scenario.zero.get("stage3_max_live_parameters", 10**9)
        fetched = (min(sizes.parameters, live + sizes.largest_parameter) for sizes in scenario.others)
        return max(fetched) * scenario.element_bytes
    shards = scenario.other_models_shards
    gathered = max(sizes.largest_parameter for sizes in scenario.others) * (shards > 1)
    counts = [sizes.parameters for sizes in scenario.others]
    loaded = sum(counts) if scenario.sampling else max(counts)
    return (loaded / shards + gathered) * scenario.element_bytes


def _runtime(scenario: Scenario) -> float:
    if scenario.device.is_gpu:
        return _CUDA_CONTEXT + _NCCL_BUFFERS * (scenario.ranks > 1)
    return _CPU_LIBRARIES + _ADAPTER_LIBRARIES * scenario.spec.uses_lora


def _cached_token(scenario: Scenario) -> float:
    """The bytes per token in the key-value cache, with one layer's copies for growing it and for each query head."""
    sizes = scenario.sizes
    return 2 * ((sizes.layers + 1) * sizes.key_width + sizes.attention_width) * scenario.element_bytes


def _while_sampling(scenario: Scenario, gathers: bool) -> float:
    """What sampling needs apart from its cache: the weights, and the prompts' activations or the rows' logits."""
    sizes, rows = scenario.sizes, min(MOST_ROWS, _sampled_rows(scenario))
    prompts = min(INFERENCE_BUDGET * scenario.budget, rows * scenario.data.sequence_length)
    working = max(prompts * 3 * (sizes.hidden + sizes.mlp_width) * scenario.element_bytes, 16 * rows * sizes.vocabulary)
    is_long = not scenario.sampling or scenario.sampling.max_new_tokens > PASSES_BEFORE_PACKING
    copies = (scenario.zero["stage"] == 3) + (is_long and not scenario.device.is_gpu)
    return working + (scenario.weight_bytes * copies if gathers else _gathered_on_gpu(scenario))


def _sampled_rows(scenario: Scenario) -> float:
    count = scenario.sampling.per_prompt * scenario.settings.general.batch_size if scenario.sampling else MOST_ROWS
    return max(1, count / scenario.ranks)


def sampling_room(scenario: Scenario) -> SamplingRoom:
    """The weights are gathered once if that leaves room for a few sequences. The cache gets what then remains."""
    free = USABLE * scenario.device.memory - sum(_resting(scenario)[0].values()) - _runtime(scenario)
    longest = int(scenario.data.widths.max())
    per_token = max(1, _cached_token(scenario))  # A model without attention, such as Mamba, caches nothing per token.
    whole, sharded = ((free - _while_sampling(scenario, gathers)) / per_token for gathers in (True, False))
    gathers = whole >= min(sharded, min(_FEW_SEQUENCES, _sampled_rows(scenario)) * longest)
    return SamplingRoom(gathers, int(max(longest, whole if gathers else sharded)))


def _sampling(scenario: Scenario) -> float:
    gathers, most = sampling_room(scenario)
    needed = min(MOST_ROWS, _sampled_rows(scenario)) * int(scenario.data.widths.max())
    return _while_sampling(scenario, gathers) + min(most, needed) * _cached_token(scenario)


def footprint(scenario: Scenario) -> Footprint:
    """A rank's peak memory, by part."""
    spec, (parts, host) = scenario.spec, _resting(scenario)
    if scenario.device.is_gpu:
        moment, parts["activations"], parts["buffers"] = _gpu_working_memory(scenario)
    else:
        moment, parts["activations"], parts["buffers"] = None, *_cpu_working_memory(scenario)
    if scenario.sampling and (excess := _sampling(scenario) - parts["activations"] - parts["buffers"]) > 0:
        moment, parts["buffers"] = "sampling", parts["buffers"] + excess
    if scenario.others and not scenario.sampling:
        weights = _other_models(scenario)
        buffers = _logits(scenario, INFERENCE_BUDGET * scenario.budget) + parts["buffers"]
        if weights + buffers > sum(parts.values()):
            moment = "the pass of another model"
            parts = dict.fromkeys(parts, 0.0) | {"weights": weights, "buffers": buffers}
    if spec.load_in_4bit and (excess := parts["weights"] + _loading_buffers(scenario) - sum(parts.values())) > 0:
        moment, parts["buffers"] = "loading", parts["buffers"] + excess
    parts["runtime"] = _runtime(scenario)
    return Footprint({name: int(value) for name, value in parts.items()}, moment, int(host))


def fits(scenario: Scenario) -> bool:
    """Whether the estimated peak stays within the usable part of the device's memory."""
    return footprint(scenario).peak <= USABLE * scenario.device.memory
