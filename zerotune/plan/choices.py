"""The settings that are left to the plan: sharding, the token budget, gradient checkpointing, and a batch size."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import replace

from zerotune.plan import speed
from zerotune.plan.memory import fits
from zerotune.plan.scenario import Scenario

_GPU_BUDGETS = (16384, 12288, 8192, 6144, 4096, 3072, 2048, 1024, 512)
_CPU_BUDGETS = (2048, 1024, 512)
_LARGER_BUDGETS = tuple(size << power for power in range(15, 9, -1) for size in (4, 3))
"""From 131,072 down to 3,072, for data with a long shared prefix."""
PREFIXES_PER_BUDGET = 8
"""Each micro-batch computes the prefix again. In a budget this many times as large, that costs little."""
_EXAMPLES_PER_BUDGET = 2
_SOME_SHARING = 0.05
_IDLE_BELOW, _BUSY_FROM = 0.5, 0.8
"""The GPUs count as idle or as busy at these fractions of the throughput that a large batch reaches."""
_LARGE_SHARE = 4 * _GPU_BUDGETS[0]
"""Tokens per rank and step, past which a larger batch gains next to nothing."""


def _layer_counts(scenario: Scenario) -> range:
    wanted, layers = scenario.settings.speed.gradient_checkpointing, scenario.sizes.layers
    if wanted is None:  # By default, memory is only spent on a model whose activations could be measured.
        wanted = "auto" if scenario.device.is_gpu and scenario.dry_run.layers else "all"
    if wanted == "auto":
        return range(layers + 1)
    count = min(layers, wanted) if isinstance(wanted, int) else layers if wanted == "all" else 0
    return range(count, count + 1)


def _budgets(scenario: Scenario) -> list[int]:
    """The token budgets to choose from, largest first."""
    if asked := scenario.settings.speed.micro_batch_tokens:
        return [asked]
    usual: Sequence[int] = _GPU_BUDGETS if scenario.device.is_gpu else _CPU_BUDGETS
    data, prefix = scenario.computed, scenario.computed.overlap.typical_prefix
    # Even if only a few of the examples share a long prefix, the longest must leave room for branches.
    most = max(PREFIXES_PER_BUDGET * prefix, 2 * data.longest) if prefix >= _SOME_SHARING * data.mean_length else 0
    if scenario.layout == "tree" and data.longest > data.smallest_budget:  # A chat that is split repeats its history.
        most = max(most, 2 * data.longest)
    if not scenario.device.is_gpu and scenario.spec.uses_lora and not scenario.gathers:
        # A CPU's matmuls are at full speed from a few hundred tokens on. With no weights to gather for each
        # micro-batch, a larger one would only take memory.
        enough = max(most, _EXAMPLES_PER_BUDGET * data.mean_length)
        usual = [budget for budget in usual if budget < 2 * enough] or usual[-1:]
    return [*(budget for budget in _LARGER_BUDGETS if usual[0] < budget <= most), *usual]


def _placements(scenario: Scenario) -> list[Scenario]:
    """The ways to keep the frozen weights, from the one that gathers least to the one that needs the least memory."""
    wanted = scenario.settings.speed.shard_frozen_weights
    if not scenario.can_keep_weights_whole:
        shardings = [True]
    elif wanted != "auto":
        shardings = [wanted == "true"]
    else:
        shardings = [False, True] if scenario.ranks > 1 else [False]
    own = shardings if scenario.has_frozen_weights else [True]
    others = shardings if scenario.others else [True]
    return [
        scenario.with_execution(shards_frozen_weights=shards_own, shards_other_models=shards_others)
        for shards_own, shards_others in itertools.product(own, others)
    ]


def choose_execution(scenario: Scenario) -> Scenario:
    """Choose the settings that are fastest and fit, or else those that need the least memory.

    Frozen weights stay whole if any token budget and gradient checkpointing then fit. The device's total memory
    decides, and not its free memory, so that a restart chooses alike.
    """
    counts = _layer_counts(scenario)
    for placed in _placements(scenario):
        fitting = []
        for budget in _budgets(placed):
            choices = [placed.with_execution(token_budget=budget, checkpointed_layers=count) for count in counts]
            fitting += choices[bisect.bisect_left(choices, True, key=fits) :][:1]
        if fitting:
            return max(fitting, key=speed.tokens_per_second) if scenario.device.is_gpu else fitting[0]
    return choices[-1]


def layers_to_checkpoint(scenario: Scenario) -> int:
    """The fewest layers that need gradient checkpointing at this token budget, within what the user allows."""
    counts = _layer_counts(scenario)
    return next((count for count in counts if fits(scenario.with_execution(checkpointed_layers=count))), counts[-1])


def busier_batch(asked: Scenario) -> tuple[int, float] | None:
    """If the batch size leaves the GPUs mostly idle: the smallest that would not, and how many times as fast it is."""
    sizes = [asked.settings.general.batch_size]
    while sizes[-1] < asked.data.examples and sizes[-1] * asked.data.mean_length < _LARGE_SHARE * asked.ranks:
        sizes.append(min(asked.data.examples, 1 << sizes[-1].bit_length()))

    def throughput(size: int) -> float:
        return speed.tokens_per_second(
            choose_execution(replace(asked.with_options(batch_size=size), data=asked.data.rebatched(size)))
        )

    now, most = throughput(sizes[0]), throughput(sizes[-1])
    if now >= _IDLE_BELOW * most:
        return None
    return next((size, rate / now) for size in sizes[1:] if (rate := throughput(size)) >= _BUSY_FROM * most)
