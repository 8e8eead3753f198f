"""How long a step takes, at best and at worst. On a GPU every constant here is an assumption."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from zerotune.inference.sampler import MOST_ROWS
from zerotune.plan.scenario import Scenario

Range = NDArray[np.float64]
"""The best case and the worst."""

_UNRATED_FLOPS = 150e12  # For choosing settings on a GPU that is not in the table.
# The share of the matmul throughput that a pass reaches, counting recomputed work. Published runs of Llama 8B on
# H100s lie near the middle of the GPU's range.
_EFFICIENCY = {True: np.array([0.55, 0.3]), False: np.array([0.9, 0.5])}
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


class StepCost(NamedTuple):
    """The busiest rank's part of a mean step."""

    flops: float
    """The FLOPs, as `ModelSizes.flops` counts them."""
    micro_batches: float


def approximate_work(scenario: Scenario) -> StepCost:
    """Estimate the work from the token counts alone, which is quick enough to compare many settings."""
    computed = scenario.computed
    tokens, micro_batches = computed.share(scenario.budget, scenario.ranks, scenario.cap)
    per_token = scenario.sizes.flops_per_token(computed.sequence_length, computed.targets_per_computed_token)
    return StepCost(tokens * per_token, micro_batches)


def _link(scenario: Scenario) -> str:
    if not scenario.device.is_gpu:
        return "between CPU ranks"
    if scenario.ranks > scenario.ranks_per_node:
        return "between nodes"
    return "over NVLink" if scenario.device.has_nvlink else "over PCIe"


def traffic(scenario: Scenario, micro_batches: float) -> float:
    """Bytes that one rank receives in a step."""
    stage, gradients = scenario.zero["stage"], scenario.sizes.trainable * scenario.element_bytes
    if stage == 3:  # Weights are gathered for the forward pass, and again for the backward pass unless they were kept.
        moved = micro_batches * (2 * scenario.weight_bytes - scenario.kept_gathered + gradients)
    else:
        moved = gradients * (1 + (micro_batches if stage == 2 else 1))
    return moved * (scenario.ranks - 1) / scenario.ranks


def _optimizer_seconds(scenario: Scenario, micro_batches: float) -> Range:
    json, trained = scenario.settings.deepspeed, scenario.sizes.trainable / scenario.ranks
    if not json.offloads("optimizer"):
        return trained * _OPTIMIZER_BYTES / (scenario.device.memory_bandwidth * _BANDWIDTH_REACHED)
    moved = trained * (8 * micro_batches + scenario.element_bytes)
    moved += json.offloads("param") * 2 * micro_batches * scenario.weight_bytes / scenario.ranks
    return moved / _HOST_LINK + trained * scenario.ranks_per_node / _HOST_ADAM_WEIGHTS


def expert_launches(scenario: Scenario) -> int:
    """The matmuls in one layer's forward pass, where each expert has its own. An adapter triples their number."""
    if not scenario.loops_over_experts:
        return 0
    has_adapted_experts = scenario.sizes.active_adapter < scenario.sizes.adapter
    return scenario.sizes.experts * (6 if has_adapted_experts else 2)


def _launch_seconds(scenario: Scenario) -> Range:
    """The host's time for one pass through all layers."""
    for_adapters = 2 if scenario.spec.uses_lora else 1
    return scenario.sizes.layers * (for_adapters * _LAUNCH_SECONDS + expert_launches(scenario) * _EXPERT_LAUNCH_SECONDS)


def step_seconds(
    scenario: Scenario, work: StepCost, matmul_throughput: float | None = None, extra_passes: float = 0
) -> Range:
    """A step's time at best and at worst. `extra_passes` counts passes without gradients, such as the reference's."""
    spec, sizes, device = scenario.spec, scenario.sizes, scenario.device
    forward = 1 / 2 if spec.uses_lora else 1 / 3  # This is the forward pass's fraction of the FLOPs.
    repeats = extra_passes + scenario.execution.checkpointed_layers / max(1, sizes.layers)
    rate = matmul_throughput or device.flops or _UNRATED_FLOPS
    compute = work.flops * (1 + forward * repeats) / (rate * _EFFICIENCY[device.is_gpu])
    optimizer = np.zeros(2)
    if device.is_gpu:
        # However few its tokens, a pass reads every weight, expands the 4-bit ones, and launches every kernel.
        passes = work.micro_batches * (1 / forward + repeats)
        read = (sizes.parameters + scenario.quantized) * scenario.element_bytes
        reading = passes * read / (device.memory_bandwidth * _BANDWIDTH_REACHED)
        launching = passes * _launch_seconds(scenario)
        compute = np.maximum(np.hypot(compute, reading), launching)
        optimizer = _optimizer_seconds(scenario, work.micro_batches)
    waiting = traffic(scenario, work.micro_batches) / _LINKS[_link(scenario)]
    return np.array([max(compute[0], waiting[0]), compute[1] + waiting[1]]) + optimizer


def sampling_seconds(scenario: Scenario, matmul_throughput: float) -> Range:
    """The time to sample one step's completions, if all reach their greatest length."""
    if not (sampling := scenario.sampling):
        return np.zeros(2)
    sizes, device, (gathers, cached) = scenario.sizes, scenario.device, scenario.execution.sampling_room
    rows, length = (
        sampling.per_prompt * scenario.settings.general.batch_size / scenario.ranks,
        scenario.data.sequence_length,
    )
    batches = math.ceil(rows / max(1, min(MOST_ROWS, cached / length)))
    passes = batches * sampling.max_new_tokens
    # Each pass reads all weights and the cache, for one token per row.
    read = passes * sizes.parameters + rows * sampling.max_new_tokens * length * 2 * sizes.layers * sizes.key_width
    bandwidth = device.memory_bandwidth * _BANDWIDTH_REACHED if device.is_gpu else _CPU_BANDWIDTH
    tokens = scenario.data.step_tokens.mean() / scenario.ranks
    compute = tokens * 2 * sizes.parameters / (matmul_throughput * _EFFICIENCY[device.is_gpu])
    moved = scenario.gathers * scenario.weight_bytes * (1 if gathers else passes) * (1 - 1 / scenario.ranks)
    working = np.maximum(compute + read * scenario.element_bytes / bandwidth, passes * _launch_seconds(scenario))
    return np.asarray(working + moved / _LINKS[_link(scenario)])


def tokens_per_second(scenario: Scenario) -> float:
    """The middle of the range, for comparing one setting with another."""
    return float(scenario.data.step_tokens.mean() / step_seconds(scenario, approximate_work(scenario)).mean())


def assumptions(scenario: Scenario, matmul_throughput: float) -> list[str]:
    """What the estimate of the time rests on, in words."""
    best, worst = _EFFICIENCY[scenario.device.is_gpu]
    source = "the rated peak" if scenario.device.flops else "as just measured"
    lines = [f"passes run at {worst:.0%} to {best:.0%} of {matmul_throughput / 1e12:,.3g} TFLOP/s per rank, {source}"]
    if scenario.device.is_gpu:
        lines.append("small micro-batches are limited by kernel launches and memory bandwidth")
    if scenario.execution.fp8:
        lines.append("--fp8 gains nothing; python -m bench.roofline estimates what it does gain")
    if scenario.sampling:
        lines.append(
            "every completion reaches --max_completion_length and is trained on, and reward functions take no time"
        )
    if scenario.ranks > 1:
        wide, narrow = _LINKS[_link(scenario)] / 1e9
        lines.append(
            f"a rank receives {narrow:g} to {wide:g} GB/s {_link(scenario)}, "
            "overlapping with compute fully at best and not at all at worst"
        )
    return lines
