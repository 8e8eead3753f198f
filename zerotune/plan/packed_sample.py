"""What a run's steps come to when they are packed as the run will pack them."""

from typing import NamedTuple

from zerotune.packing.balance import balance
from zerotune.packing.overlap import sampled_steps
from zerotune.packing.tree import Layout
from zerotune.packing.work import Bin, divided, work_of
from zerotune.plan import speed
from zerotune.plan.job import Job


class PackedSample(NamedTuple):
    """The means over a sample of the steps."""

    work: speed.Work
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

            def with_padding(bin: Bin, lengths: list[int] = lengths) -> float:
                return bin.flops * max(1, bin.tokens / (sum(lengths[index] for index in bin.members) or 1))

            plan = balance(work_of(examples, layout, scenario.sizes), scenario.ranks, budget, scenario.cap)
            flops += sum(max(map(with_padding, bins)) for bins in plan)
            rounds += len(plan)
            computed += sum(bin.tokens for bins in plan for bin in bins)
            whole += sum(lengths)
        return cls(speed.Work(flops / len(steps), rounds / len(steps)), max(0.0, 1 - computed / whole))
