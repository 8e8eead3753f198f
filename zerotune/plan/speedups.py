"""From where a profiled step's time went, the one change that is most likely to make it faster."""

from collections.abc import Iterator, Mapping

from zerotune.distributed.meters import WAITING_FOR_DATA
from zerotune.hooks.time_shares import ATTENTION, COMMUNICATION, IDLE, MATMUL, OPTIMIZER, OTHER
from zerotune.plan import memory, speed
from zerotune.plan.choices import choose_execution
from zerotune.plan.scenario import Scenario

_WORTH_TRYING = 0.03
"""The fraction of a step's time that a change must save."""
_CHANGES_THE_RESULT = 0.5
"""What the gain of a change that alters the result counts for, against one that does not."""


def _traffic(scenario: Scenario) -> float:
    return max(1.0, speed.traffic(scenario, speed.approximate_work(scenario).micro_batches))


def _candidates(scenario: Scenario, shares: Mapping[str, float]) -> Iterator[tuple[float, str]]:
    """Changes that fit in memory, each with a rough guess at the share of a step that it would save."""
    execution, json, on_gpu = scenario.execution, scenario.settings.deepspeed, scenario.device.is_gpu
    compute, idle = shares[MATMUL] + shares[ATTENTION] + shares[OTHER], shares.get(IDLE, 0.0)
    passes = (2 if scenario.spec.uses_lora else 3) * scenario.sizes.layers + execution.checkpointed_layers

    free = scenario.with_options(gradient_checkpointing="auto", micro_batch_tokens=scenario.budget)
    fewest = choose_execution(free).execution.checkpointed_layers
    if (saved := execution.checkpointed_layers - fewest) > 0:
        yield (
            (compute + idle) * saved / passes,
            f"--gradient_checkpointing auto, which checkpoints {saved} fewer layers",
        )

    wider = scenario.with_execution(token_budget=2 * scenario.budget)
    fewer = 1 - speed.approximate_work(wider).micro_batches / speed.approximate_work(scenario).micro_batches
    if memory.fits(wider):
        gain = (shares[COMMUNICATION] + idle) * fewer
        yield gain, f"--micro_batch_tokens {wider.budget}, which runs fewer and larger micro-batches"

    if json.offloads("optimizer") and memory.fits(scenario.with_config("zero3")):
        yield on_gpu * 0.9 * shares[OPTIMIZER], "--deepspeed_config zero3, which steps the optimizer on the GPU"
    elif scenario.gathers and not json.offloads("optimizer") and memory.fits(whole := scenario.with_config("zero2")):
        gain = shares[COMMUNICATION] * (1 - _traffic(whole) / _traffic(scenario))
        yield gain, "--deepspeed_config zero2, which keeps the weights whole and so does not gather them"

    if on_gpu and scenario.settings.speed.kernels == "off":
        yield shares[OTHER] / 2, "--kernels auto, which fuses LoRA, norms, rotary embeddings, gates and the loss"
    if on_gpu and "flash" not in execution.attention:
        yield shares[ATTENTION] / 2, "--attention auto, which uses a flash kernel"
    if "packed" not in execution.layouts and not scenario.dry_run.why_padded:
        padding = 1 - scenario.data.step_tokens.sum() / scenario.computed.step_tokens.sum()
        yield compute * padding, "--layout auto, which computes no padding"
    if scenario.layout == "flat":
        yield compute * scenario.data.overlap.shared_fraction, "--prefix_sharing true, which computes a prefix once"
    yield shares[WAITING_FOR_DATA], "ZEROTUNE_CACHE on a local disk, or more CPU cores per rank, to read steps sooner"

    has_room = scenario.computed.share(scenario.budget, scenario.ranks, scenario.cap).tokens <= scenario.budget / 2
    per_step = shares[OPTIMIZER] + has_room * (shares[COMMUNICATION] + idle)
    yield (
        _CHANGES_THE_RESULT * per_step / 2,
        f"--batch_size {2 * scenario.settings.general.batch_size}, which spreads a step's fixed costs over "
        "more tokens, "
        "but changes the result",
    )


def likeliest_speedup(scenario: Scenario, shares: Mapping[str, float]) -> str:
    """One sentence of advice, given the fraction of a step that each kind of work took."""
    gain, change = max(_candidates(scenario, shares))
    return f"Most likely to help: {change}." if gain >= _WORTH_TRYING else "No flag is likely to make this run faster."
