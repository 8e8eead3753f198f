"""How long a step takes, at best and at worst. On a GPU every constant here is an assumption."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from zerotune.inference.continuous import MOST_ROWS
from zerotune.planning import vision
from zerotune.planning.scenario import Scenario

Range = NDArray[np.float64]
"""The best case and the worst."""

# These two are for choosing settings on a GPU that is not in the table, and on a CPU.
_UNRATED_FLOPS = 150e12
_CPU_FLOPS = 50e9
# The share of the matmul throughput that a pass reaches, counting recomputed work. Published runs of Llama 8B on
# H100s lie near the middle of the GPU's range.
_GPU_EFFICIENCY = np.array([0.55, 0.3])
_CPU_EFFICIENCY = np.array([0.9, 0.5])
# Links and bandwidths are in bytes per second.
_LINKS = {
    "over NVLink": np.array([300e9, 120e9]),
    "over PCIe": np.array([20e9, 5e9]),
    "between nodes": np.array([100e9, 10e9]),
    "between CPU ranks": np.array([2e9, 0.5e9]),
}
_LAUNCH_SECONDS = np.array([0.5e-3, 1.2e-3])  # The host's time for one pass through one layer, hooks included.
_EXPERT_LAUNCH_SECONDS = np.array([8e-6, 20e-6])  # For one expert's matmul, where PyTorch loops over the experts.
_BANDWIDTH_REACHED = np.array([0.8, 0.5])
_CPU_BANDWIDTH = np.array([20e9, 5e9])
_OPTIMIZER_BYTES = 60  # Moved per weight, in taking the norm, clipping, Adam's update and the copy to half precision.
_HOST_LINK = np.array([25e9, 8e9])
_HOST_ADAM_WEIGHTS = np.array([3e9, 0.7e9])  # Per second, on a whole node.
_OFFLOAD_OVERHEAD = 0.03  # Even hidden copies take some of the memory's bandwidth. Published runs lose 3% to 5%.


class StepCost(NamedTuple):
    """The busiest rank's part of a mean step."""

    flops: float
    """The FLOPs, as `ModelSizes.flops` counts them, and so without a vision tower's."""
    micro_batches: float


def approximate_work(scenario: Scenario) -> StepCost:
    """Estimate the work from the token counts alone, which is quick enough to compare many settings."""
    computed = scenario.computed
    tokens, micro_batches = scenario.load
    per_token = scenario.sizes.flops_per_token(computed.sequence_length, computed.targets_per_computed_token)
    return StepCost(tokens * per_token, micro_batches)


def _efficiency(scenario: Scenario) -> Range:
    return _GPU_EFFICIENCY if scenario.device.is_gpu else _CPU_EFFICIENCY


def _link(scenario: Scenario, ranks: int | None = None) -> str:
    """The slowest link among this many consecutive ranks, or among all."""
    if not scenario.device.is_gpu:
        return "between CPU ranks"
    if scenario.ranks > scenario.ranks_per_node and scenario.ranks_per_node % (ranks or scenario.ranks):
        return "between nodes"
    if scenario.device.has_nvlink:
        return "over NVLink"
    return "over PCIe"


def traffic(scenario: Scenario, micro_batches: float) -> float:
    """Bytes that one rank receives in a step."""
    stage = scenario.zero["stage"]
    gradients = scenario.sizes.trainable * scenario.element_bytes
    if stage == 3:  # Weights are gathered for the forward pass, and again for the backward pass unless they were kept.
        moved = micro_batches * (2 * scenario.weight_bytes - scenario.kept_gathered + gradients)
    else:
        # Stage 2 reduces the gradients after each micro-batch, and stage 1 once. Both then gather the new weights.
        reductions = micro_batches if stage == 2 else 1
        moved = gradients * (1 + reductions)
    # A rank already has its own shard.
    return moved * (scenario.ranks - 1) / scenario.ranks


def _optimizer_seconds(scenario: Scenario, micro_batches: float) -> Range:
    json = scenario.settings.deepspeed
    trained_per_rank = scenario.sizes.trainable / scenario.ranks
    if not json.offloads("optimizer"):
        return trained_per_rank * _OPTIMIZER_BYTES / (scenario.device.memory_bandwidth * _BANDWIDTH_REACHED)
    moved = trained_per_rank * (8 * micro_batches + scenario.element_bytes)
    if json.offloads("param"):  # The forward and the backward pass each fetch the rank's shards from the host.
        moved += 2 * micro_batches * scenario.weight_bytes / scenario.ranks
    # The ranks of a node share its CPUs for the update.
    update = trained_per_rank * scenario.ranks_per_node / _HOST_ADAM_WEIGHTS
    return moved / _HOST_LINK + update


def expert_launches(scenario: Scenario) -> int:
    """The matmuls in one layer's forward pass, where each expert has its own. An adapter triples their number."""
    if not scenario.loops_over_experts:
        return 0
    has_adapted_experts = scenario.sizes.active_adapter < scenario.sizes.adapter
    per_expert = 6 if has_adapted_experts else 2
    return scenario.sizes.experts * per_expert


def _launch_seconds(scenario: Scenario) -> Range:
    """The host's time for one pass through all layers."""
    adapter_factor = 2 if scenario.spec.uses_lora else 1
    per_layer = adapter_factor * _LAUNCH_SECONDS + expert_launches(scenario) * _EXPERT_LAUNCH_SECONDS
    return scenario.sizes.layers * per_layer


def _tile_recomputation(scenario: Scenario) -> float:
    """What tiles compute again, in forward passes of the whole model."""
    tile = scenario.execution.mlp_tile_tokens
    if not tile or scenario.micro_batch <= tile:
        return 0.0
    sizes = scenario.sizes
    data = scenario.computed
    with_attention = sizes.flops_per_token(data.sequence_length, 0)
    in_matmuls = 1 - sizes.attention_flops_per_token(data.sequence_length) / with_attention
    matrices = 3 if sizes.gated else 2
    one_matrix = in_matmuls * sizes.layers * sizes.hidden * sizes.mlp_width / max(1, sizes.active_parameters)
    # Gradient checkpointing recomputes all but the MLP's last matrix anyway.
    checkpointed = scenario.execution.checkpointed_layers / max(1, sizes.layers)
    return one_matrix * (checkpointed + matrices * (1 - checkpointed))


def _with_offloading(scenario: Scenario, compute: Range) -> Range:
    """The passes' time, if their layers' inputs go to the host and back meanwhile."""
    execution = scenario.execution
    if execution.offloaded_above is None:
        return compute
    fraction = scenario.computed.fraction_above(execution.offloaded_above * execution.ranks_per_row)
    layer_bytes = fraction * scenario.load.tokens * scenario.sizes.hidden * scenario.element_bytes
    copying = 2 * execution.checkpointed_layers * layer_bytes / _HOST_LINK
    return np.maximum(compute * (1 + fraction * _OFFLOAD_OVERHEAD), copying)


def _divided_fraction(scenario: Scenario) -> float:
    """The fraction of the tokens that are in divided rows."""
    if scenario.execution.ranks_per_row == 1:
        return 0.0
    return scenario.computed.fraction_above(0 if scenario.execution.divides_every_row else scenario.budget)


def exchanged(scenario: Scenario) -> float:
    """Bytes that one rank receives in a step, in exchanging heads for tokens."""
    fraction = _divided_fraction(scenario)
    if not fraction:
        return 0.0
    sizes = scenario.sizes
    size = scenario.execution.ranks_per_row
    # The queries, keys, values and outputs travel in both passes, and again in a recomputation.
    per_token = 2 * sum(sizes.widths_on_a_rank(size)) * scenario.element_bytes * (size - 1) / size
    layer_passes = 2 * sizes.layers + scenario.execution.checkpointed_layers
    return fraction * scenario.load.tokens * per_token * layer_passes


def _with_division(scenario: Scenario, compute: Range) -> Range:
    """The passes' time with the exchanges, which nothing hides, and with the wait for the rank that has most heads."""
    fraction = _divided_fraction(scenario)
    if not fraction:
        return compute
    sizes = scenario.sizes
    size = scenario.execution.ranks_per_row
    length = scenario.computed.sequence_length
    in_attention = sizes.attention_flops_per_token(length) / sizes.flops_per_token(length, 0)
    imbalance = sizes.widths_on_a_rank(size)[0] / sizes.widths_on_a_rank(1)[0] - 1
    return compute * (1 + fraction * in_attention * imbalance) + exchanged(scenario) / _LINKS[_link(scenario, size)]


def step_seconds(
    scenario: Scenario, work: StepCost, matmul_throughput: float | None = None, extra_passes: float = 0
) -> Range:
    """A step's time at best and at worst. `extra_passes` counts passes without gradients, such as the reference's."""
    sizes = scenario.sizes
    device = scenario.device
    # The backward pass has twice the forward pass's FLOPs, or as many if the weights need no gradients.
    forward_fraction = 1 / 2 if scenario.spec.uses_lora else 1 / 3
    extra_forwards = extra_passes + scenario.execution.checkpointed_layers / max(1, sizes.layers)
    extra_forwards += _tile_recomputation(scenario)
    assumed = _UNRATED_FLOPS if device.is_gpu else _CPU_FLOPS
    throughput = matmul_throughput or device.flops or assumed
    compute = work.flops * (1 + forward_fraction * extra_forwards) / (throughput * _efficiency(scenario))
    optimizer = np.zeros(2)
    if device.is_gpu:
        # However few its tokens, a pass reads every weight, expands the 4-bit ones, and launches every kernel.
        passes = work.micro_batches * (1 / forward_fraction + extra_forwards)
        bytes_read = (sizes.parameters + scenario.quantized) * scenario.element_bytes
        reading = passes * bytes_read / (device.memory_bandwidth * _BANDWIDTH_REACHED)
        launching = passes * _launch_seconds(scenario)
        # Computing and reading overlap in part, and the hypotenuse lies between the longer of the two and their sum.
        compute = np.maximum(np.hypot(compute, reading), launching)
        optimizer = _optimizer_seconds(scenario, work.micro_batches)
        compute = _with_offloading(scenario, compute)
    compute = _with_division(scenario, compute)
    compute = compute + vision.step_flops(scenario, work.micro_batches) / (throughput * _efficiency(scenario))
    communication = traffic(scenario, work.micro_batches) / _LINKS[_link(scenario)]
    # Communication overlaps with compute fully at best, and not at all at worst.
    best = max(compute[0], communication[0])
    worst = compute[1] + communication[1]
    return np.array([best, worst]) + optimizer


def sampling_seconds(scenario: Scenario, matmul_throughput: float) -> Range:
    """One step's share of the time to sample, if all reach their greatest length."""
    sampling = scenario.sampling
    if not sampling:
        return np.zeros(2)
    sizes = scenario.sizes
    device = scenario.device
    room = scenario.execution.sampling_room
    rows = sampling.per_prompt * scenario.settings.general.batch_size / scenario.ranks
    rows *= sampling.steps_per_generation
    length = scenario.data.sequence_length
    rows_per_batch = max(1, min(MOST_ROWS, room.cached_tokens / length))
    passes = math.ceil(rows / rows_per_batch) * sampling.max_new_tokens

    # Each pass reads all weights and the cache, for one token per row.
    weights_read = passes * sizes.parameters
    cache_read = rows * sampling.max_new_tokens * length * 2 * sizes.layers * sizes.key_width
    bandwidth = device.memory_bandwidth * _BANDWIDTH_REACHED if device.is_gpu else _CPU_BANDWIDTH
    reading = (weights_read + cache_read) * scenario.element_bytes / bandwidth
    tokens = sampling.steps_per_generation * scenario.data.step_tokens.mean() / scenario.ranks
    compute = tokens * 2 * sizes.parameters / (matmul_throughput * _efficiency(scenario))
    working = np.maximum(compute + reading, passes * _launch_seconds(scenario))

    moved = 0.0
    if scenario.gathers:
        gathers = 1 if room.gathers else passes
        moved = scenario.weight_bytes * gathers * (1 - 1 / scenario.ranks)
    steps = sampling.steps_per_generation * sampling.iterations
    return np.asarray(working + moved / _LINKS[_link(scenario)]) / steps


def tokens_per_second(scenario: Scenario) -> float:
    """The middle of the range, for comparing one setting with another."""
    seconds = step_seconds(scenario, approximate_work(scenario))
    return float(scenario.data.step_tokens.mean() / seconds.mean())


def assumptions(scenario: Scenario, matmul_throughput: float) -> list[str]:
    """What the estimate of the time rests on, in words."""
    best, worst = _efficiency(scenario)
    source = "the rated peak" if scenario.device.flops else "as just measured"
    lines = [f"passes run at {worst:.0%} to {best:.0%} of {matmul_throughput / 1e12:,.3g} TFLOP/s per rank, {source}"]
    if scenario.device.is_gpu:
        lines.append("small micro-batches are limited by kernel launches and memory bandwidth")
    tower = scenario.sizes.tower
    if tower:
        lines.append("no two examples have the same image, and decoding images never holds a step up")
    if tower and tower.cache_suffices:
        lines.append("the frozen vision tower runs once for each image, whose features then stay in the cache on disk")
    if scenario.execution.fp8:
        lines.append("--fp8 gains nothing; python -m bench.roofline estimates what it does gain")
    if scenario.sampling:
        lines.append(
            "every completion reaches --max_completion_length and is trained on, and reward functions take no time"
        )
    if scenario.ranks > 1:
        link = _link(scenario)
        fastest, slowest = _LINKS[link] / 1e9
        lines.append(
            f"a rank receives {slowest:g} to {fastest:g} GB/s {link}, "
            "overlapping with compute fully at best and not at all at worst"
        )
    return lines
