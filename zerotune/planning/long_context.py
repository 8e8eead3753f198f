"""The ways to run a long example: MLP tiles, activation offloading and sequence parallelism."""

import bisect
from collections.abc import Iterator

import numpy as np

from zerotune import console
from zerotune.errors import UserError
from zerotune.model import division_check
from zerotune.options.resolved import Execution
from zerotune.planning import host, speed
from zerotune.planning.memory import fits, footprint
from zerotune.planning.scenario import Scenario

_LONG = 8192
"""From this many tokens on, an example may be worth dividing or tiling even if it would fit without."""
_LARGEST_TILE = 16384
"""Matmuls are no faster on more tokens."""


def check(scenario: Scenario) -> None:
    """Refuse a division of the rows that the user has asked for and cannot have."""
    size = scenario.settings.speed.sequence_parallel
    if size in ("auto", 1):
        return
    if size not in _group_sizes(scenario.ranks):
        raise UserError(
            f"--sequence_parallel {size} must divide the number of ranks, which is {scenario.ranks}. "
            f"Start a multiple of {size} ranks, or leave the option out."
        )
    if scenario.is_padded:
        raise division_check.refusal(scenario.sizes.class_name, division_check.RUNS_PADDED, is_asked=True)


def is_long(scenario: Scenario) -> bool:
    """Whether an example is long, apart from a prefix that all have, which the ranks divide anyway."""
    data = scenario.computed
    return data.longest - data.overlap.universal_prefix > _LONG


def may_divide(scenario: Scenario) -> bool:
    """Whether more ranks could help with a single example."""
    return is_long(scenario) and scenario.settings.speed.sequence_parallel == "auto" and not scenario.is_padded


def _group_sizes(ranks: int) -> list[int]:
    return [size for size in range(1, ranks + 1) if ranks % size == 0]


def as_asked(scenario: Scenario) -> Scenario:
    """With only what the user has turned on, which then applies to every micro-batch."""
    options = scenario.settings.speed
    size = 1 if options.sequence_parallel == "auto" else options.sequence_parallel
    return scenario.with_execution(
        mlp_tile_tokens=0 if options.mlp_tile_tokens == "auto" else options.mlp_tile_tokens,
        offloaded_above=0 if options.activation_offloading == "true" else None,
        ranks_per_row=size,
        divides_every_row=size > 1,
        must_divide=size > 1,
    )


def divisions(scenario: Scenario) -> Iterator[Scenario]:
    """The scenario, and then with each size of group that may divide the examples over its token budget."""
    yield scenario
    if scenario.settings.speed.sequence_parallel != "auto" or scenario.is_padded:
        return
    if scenario.longest > scenario.budget:
        for size in _group_sizes(scenario.ranks)[1:]:
            yield scenario.with_execution(ranks_per_row=size)


def savings(scenario: Scenario) -> Iterator[Scenario]:
    """What a rank can add to gradient checkpointing, cheapest first. Neither touches an ordinary micro-batch."""
    options = scenario.settings.speed
    tile = min(scenario.budget, _LARGEST_TILE)
    if options.mlp_tile_tokens == "auto" and scenario.can_tile and scenario.largest_pass > tile:
        scenario = scenario.with_execution(mlp_tile_tokens=tile)
        yield scenario
    may_offload = options.activation_offloading == "auto" and scenario.device.is_gpu
    if may_offload and scenario.execution.checkpointed_layers and scenario.micro_batch > tile:
        yield scenario.with_execution(offloaded_above=tile)


def offloading_least(scenario: Scenario) -> Scenario:
    """Keep the activations of as many of the data's lengths on the device as fit there."""
    above = scenario.execution.offloaded_above
    if not above:
        return scenario
    on_a_rank = np.ceil(scenario.computed.lengths / scenario.execution.ranks_per_row)
    limits = np.unique([above, scenario.budget, *on_a_rank])
    limits = limits[(above <= limits) & (limits < scenario.micro_batch)].astype(int).tolist()

    def is_too_high(limit: int) -> bool:
        return not fits(scenario.with_execution(offloaded_above=limit))

    first_too_high = bisect.bisect_left(limits, True, key=is_too_high)
    return scenario.with_execution(offloaded_above=limits[max(0, first_too_high - 1)])


def _without(scenario: Scenario, *fields: str) -> Scenario:
    return scenario.with_execution(**{name: getattr(Execution, name) for name in fields})


def _cost(scenario: Scenario, *fields: str) -> str:
    """What these fields of the execution are estimated to do to a step's time, if memory were no limit."""
    ratio = speed.tokens_per_second(_without(scenario, *fields)) / speed.tokens_per_second(scenario)
    if ratio < 0.95:
        return f"an estimated {1 / ratio:.1f}x as fast"
    if ratio < 1.01:
        return "an estimated cost of under 1%"
    return f"an estimated cost of {ratio - 1:.0%}"


def in_words(scenario: Scenario) -> list[str]:
    """What the run does for long examples, and what each measure costs."""
    execution = scenario.execution
    measures = []
    if execution.mlp_tile_tokens:
        cost = _cost(scenario, "mlp_tile_tokens")
        measures.append(f"MLPs run in tiles of {execution.mlp_tile_tokens:,} tokens ({cost})")
    if execution.offloaded_above is not None and execution.checkpointed_layers:
        which = "in every micro-batch"
        if execution.offloaded_above:
            which = f"above {execution.offloaded_above:,} tokens per rank"
        host_bytes = footprint(scenario).host - footprint(_without(scenario, "offloaded_above")).host
        per_node = console.size(host_bytes * scenario.ranks_per_node)
        cost = _cost(scenario, "offloaded_above")
        measures.append(f"activations are offloaded {which} ({cost}, and {per_node} of host memory per node)")
    if execution.ranks_per_row > 1:
        which = "every micro-batch"
        if not execution.divides_every_row:
            which = f"each example of more than {scenario.budget:,} tokens"
        cost = _cost(scenario, "ranks_per_row", "divides_every_row")
        measures.append(f"{execution.ranks_per_row} ranks divide {which} ({cost})")
    return measures


def has_host_memory(scenario: Scenario) -> bool:
    """Whether a node has room for the offloaded activations. One that is not known is taken to have it."""
    if scenario.execution.offloaded_above is None or scenario.device.host_memory is None:
        return True
    return host.memory_bytes(scenario) <= scenario.device.host_memory
