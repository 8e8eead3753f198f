"""What a run's steps come to when they are packed as the run will pack them."""

import math
from typing import NamedTuple

from zerotune.packing.common_prefix import RankShare, split_step
from zerotune.packing.overlap import sampled_steps
from zerotune.packing.tree import Layout
from zerotune.packing.work import divided
from zerotune.plan import speed
from zerotune.plan.job import Job


class PackedSample(NamedTuple):
    """The means over a sample of the steps."""

    work: speed.StepCost
    shared_fraction: float
    """The fraction of the sequences' tokens that prefix sharing saves."""

    @classmethod
    def of(cls, job: Job, layout: Layout, budget: int) -> "PackedSample":
        """Pack the sample in this layout, at this token budget."""
        scenario, steps = job.scenario, sampled_steps(job.corpus, job.order)
        flops, rounds, computed, whole = 0.0, 0, 0, 0
        for examples in steps:
            if job.objective.needs.sums_over_sequences:
                examples = divided(examples, layout, budget)[1]
            lengths = [example.unshared_tokens for example in examples]

            def with_padding(share: RankShare, lengths: list[int] = lengths) -> float:
                return share.flops * max(1, share.tokens / (sum(lengths[index] for index in share.members) or math.inf))

            divides_common_prefix = scenario.execution.divides_common_prefix
            plan = split_step(
                examples, layout, scenario.sizes, scenario.ranks, budget, scenario.cap, divides_common_prefix
            )
            flops += sum(max(map(with_padding, shares)) for shares in plan)
            rounds += len(plan)
            computed += sum(share.tokens for shares in plan for share in shares)
            whole += sum(lengths)
        return cls(speed.StepCost(flops / len(steps), rounds / len(steps)), max(0.0, 1 - computed / whole))
