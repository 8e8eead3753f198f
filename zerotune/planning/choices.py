"""The settings that are left to the plan: sharding, the token budget, what saves memory, and a batch size."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from zerotune.planning import long_context, speed
from zerotune.planning.memory import fits, footprint
from zerotune.planning.scenario import Scenario

_GPU_BUDGETS = (16384, 12288, 8192, 6144, 4096, 3072, 2048, 1024, 512)
_CPU_BUDGETS = (2048, 1024, 512)
_LARGER_BUDGETS = tuple(quarters << shift for shift in range(18, 9, -1) for quarters in (4, 3))
"""These are for data with a long shared prefix. They go from 1,048,576 and 786,432 down to 4,096 and 3,072."""
_SHORT = 2048
"""If examples of at most this many tokens do not fit, their length is not the reason."""
_WORTH_A_CHANGE = 1.1
"""A run that fits as it is tiles or divides its examples only if that is estimated to be this much faster."""
PREFIXES_PER_BUDGET = 8
"""Each micro-batch computes the prefix again. In a budget this many times as large, that costs little."""
_EXAMPLES_PER_BUDGET = 2
_SOME_SHARING = 0.05
"""A typical prefix counts as shared from this fraction of an example's mean length on."""
# The GPUs count as idle or as busy at these fractions of the throughput that a large batch reaches.
_IDLE_BELOW = 0.5
_BUSY_FROM = 0.8
_LARGE_SHARE = 4 * _GPU_BUDGETS[0]
"""Tokens per rank and step, past which a larger batch gains next to nothing."""


def _layer_counts(scenario: Scenario) -> range:
    """The numbers of layers with gradient checkpointing to choose from, fewest first."""
    wanted = scenario.settings.speed.gradient_checkpointing
    layers = scenario.sizes.layers
    if wanted is None:  # By default, memory is only spent on a model whose activations could be measured.
        is_measured = scenario.device.is_gpu and scenario.dry_run.layers
        offloads = scenario.settings.speed.activation_offloading == "true"
        wanted = "auto" if is_measured and not offloads else "all"
    if wanted == "auto":
        return range(layers + 1)
    if isinstance(wanted, int):
        count = min(layers, wanted)
    elif wanted == "all":
        count = layers
    else:
        count = 0
    return range(count, count + 1)


def _largest_budget_for_sharing(scenario: Scenario) -> float:
    """The token budget up to which prefix sharing gains from a larger one, or 0 if the data shares too little."""
    data = scenario.computed
    prefix = data.overlap.typical_prefix
    largest = 0.0
    if prefix >= _SOME_SHARING * data.mean_length:
        # Even if only a few of the examples share a long prefix, the longest must leave room for branches.
        largest = max(PREFIXES_PER_BUDGET * prefix, 2 * data.longest)
    if scenario.layout == "tree" and data.longest > data.smallest_budget:  # A chat that is split repeats its history.
        largest = max(largest, 2 * data.longest)
    return largest


def _budgets(scenario: Scenario) -> list[int]:
    """The token budgets to choose from, largest first."""
    asked = scenario.settings.speed.micro_batch_tokens
    if asked:
        return [asked]
    usual: Sequence[int] = _GPU_BUDGETS if scenario.device.is_gpu else _CPU_BUDGETS
    for_sharing = _largest_budget_for_sharing(scenario)
    if not scenario.device.is_gpu and scenario.spec.uses_lora and not scenario.gathers:
        # A CPU's matmuls are at full speed from a few hundred tokens on. With no weights to gather for each
        # micro-batch, a larger one would only take memory.
        enough = max(for_sharing, _EXAMPLES_PER_BUDGET * scenario.computed.mean_length)
        small_enough = [budget for budget in usual if budget < 2 * enough]
        usual = small_enough or usual[-1:]
    larger = [budget for budget in _LARGER_BUDGETS if usual[0] < budget <= for_sharing]
    return [*larger, *usual]


def _placements(scenario: Scenario) -> list[Scenario]:
    """The ways to keep the frozen weights, from the one that gathers least to the one that needs the least memory."""
    wanted = scenario.settings.speed.shard_frozen_weights
    if not scenario.can_keep_weights_whole:
        shardings = [True]
    elif wanted != "auto":
        shardings = [wanted == "true"]
    elif scenario.ranks > 1:
        shardings = [False, True]
    else:
        shardings = [False]
    for_trained_model = shardings if scenario.has_frozen_weights else [True]
    for_other_models = shardings if scenario.others else [True]
    placements = []
    for shards_frozen, shards_others in itertools.product(for_trained_model, for_other_models):
        placed = scenario.with_execution(shards_frozen_weights=shards_frozen, shards_other_models=shards_others)
        placements.append(placed)
    return placements


def _least_checkpointing(scenario: Scenario) -> Scenario:
    """With the fewest checkpointed layers that fit, or else with the most that the user allows."""
    return scenario.with_execution(checkpointed_layers=layers_to_checkpoint(scenario))


def _plain_choice(scenario: Scenario) -> Scenario:
    """The choice without any measure for long examples that the user has not asked for.

    Frozen weights stay whole if any token budget and gradient checkpointing then fit.
    """
    for placed in _placements(scenario):
        choices = [_least_checkpointing(placed.with_execution(token_budget=budget)) for budget in _budgets(placed)]
        fitting = list(filter(fits, choices))
        if not fitting:
            continue
        if scenario.device.is_gpu:
            return max(fitting, key=speed.tokens_per_second)
        return fitting[0]
    # Nothing fits. The last choice has the most sharding, the smallest budget and the most checkpointing.
    return choices[-1]


def _in_order_of_cost(scenario: Scenario) -> list[Scenario]:
    """With the most gradient checkpointing, and then with each further measure that a rank can take."""
    checkpointed = scenario.with_execution(checkpointed_layers=_layer_counts(scenario)[-1])
    return [checkpointed, *long_context.savings(checkpointed)]


def _leanest_choices(scenario: Scenario) -> Iterator[Scenario]:
    """For each placement and division of the rows, the settings that need the least memory."""
    for placed in _placements(scenario):
        for divided in long_context.divisions(placed.with_execution(token_budget=_budgets(placed)[-1])):
            yield _in_order_of_cost(divided)[-1]


def _long_choices(scenario: Scenario) -> Iterator[Scenario]:
    """For each placement, token budget and division of the rows: the cheapest measures that fit, if any do."""
    for placed in _placements(scenario):
        for budget in _budgets(placed):
            for divided in long_context.divisions(placed.with_execution(token_budget=budget)):
                choices = _in_order_of_cost(divided)
                if fits(choices[0]):
                    yield _least_checkpointing(divided)
                else:
                    yield from itertools.islice(filter(fits, choices[1:]), 1)


def _memory_needed(scenario: Scenario) -> tuple[int, int]:
    """Where sampling sets the device's peak, the host's memory breaks the tie."""
    needed = footprint(scenario)
    return needed.peak, needed.host


def choose_execution(scenario: Scenario) -> Scenario:
    """Choose the settings that are fastest and fit, or else those that need the least memory.

    The device's total memory decides, and not its free memory, so that a restart chooses alike.
    """
    scenario = long_context.as_asked(scenario)
    plain = _plain_choice(scenario)
    if not long_context.is_long(scenario) and (fits(plain) or scenario.longest <= _SHORT):
        return plain

    leanest = min(plain, *_leanest_choices(scenario), key=_memory_needed)
    if not fits(leanest):
        return leanest
    fitting = list(_long_choices(scenario))
    # If every choice needs more host memory than there is, the run is refused with the figure for the fastest.
    feasible = list(filter(long_context.has_host_memory, fitting)) or fitting
    best = max(feasible, key=speed.tokens_per_second)
    if fits(plain) and speed.tokens_per_second(best) < _WORTH_A_CHANGE * speed.tokens_per_second(plain):
        return plain
    if all(choice.execution.ranks_per_row > 1 for choice in fitting) and scenario.settings.speed.check_memory:
        best = best.with_execution(must_divide=True)
    return long_context.offloading_least(best)


def layers_to_checkpoint(scenario: Scenario) -> int:
    """The fewest layers that need gradient checkpointing at this token budget, within what the user allows."""
    counts = _layer_counts(scenario)
    if not fits(scenario.with_execution(checkpointed_layers=counts[-1])):
        return counts[-1]
    # Checkpointing more layers needs less memory, so a binary search finds the fewest that fit.
    first_fit = bisect.bisect_left(
        counts, True, key=lambda count: fits(scenario.with_execution(checkpointed_layers=count))
    )
    return counts[first_fit]


def _throughput(asked: Scenario, batch_size: int) -> float:
    """Tokens per second at another batch size, with the settings that the plan would choose for it."""
    rebatched = replace(asked.with_options(batch_size=batch_size), data=asked.data.rebatched(batch_size))
    return speed.tokens_per_second(choose_execution(rebatched))


def busier_batch(asked: Scenario) -> tuple[int, float] | None:
    """If the batch size leaves the GPUs mostly idle: the smallest that would not, and how many times as fast it is."""
    batch_size = asked.settings.general.batch_size
    current = _throughput(asked, batch_size)

    larger_sizes = []
    while batch_size < asked.data.examples and batch_size * asked.data.mean_length < _LARGE_SHARE * asked.ranks:
        next_power_of_two = 1 << batch_size.bit_length()
        batch_size = min(asked.data.examples, next_power_of_two)
        larger_sizes.append(batch_size)
    highest = _throughput(asked, batch_size)
    if current >= _IDLE_BELOW * highest:
        return None

    for batch_size in larger_sizes:
        throughput = _throughput(asked, batch_size)
        if throughput >= _BUSY_FROM * highest:
            break
    # The loop always breaks, because `highest` is the throughput of the last size.
    return batch_size, throughput / current
