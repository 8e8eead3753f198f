"""What a run's steps come to when they are packed as the run will pack them."""

from typing import NamedTuple

from zerotune.packing.overlap import sampled_steps
from zerotune.packing.shard import RankShare
from zerotune.packing.split import split_step
from zerotune.packing.tree import Layout
from zerotune.packing.work import divided
from zerotune.planning import speed
from zerotune.planning.job import Job


def _flops_with_padding(share: RankShare, lengths: list[int]) -> float:
    """A share's FLOPs, scaled up if it computes more tokens than its examples have. `lengths` are the step's."""
    real_tokens = sum(lengths[index] for index in share.members)
    if not real_tokens:
        return share.flops
    return share.flops * max(1, share.tokens / real_tokens)


class PackedSample(NamedTuple):
    """The means over a sample of the steps."""

    work: speed.StepCost
    shared_fraction: float
    """The fraction of the sequences' tokens that prefix sharing saves."""

    @classmethod
    def of(cls, job: Job, layout: Layout, budget: int) -> "PackedSample":
        """Pack the sample in this layout, at this token budget."""
        scenario = job.scenario
        division = scenario.division
        steps = sampled_steps(job.corpus, job.order)
        sizes = scenario.sizes.without_image_flops()  # How often the tower runs is `vision.step_flops`'s to say.
        flops = 0.0
        round_count = 0
        computed_tokens = 0
        unshared_tokens = 0
        for examples in steps:
            if job.objective.needs.sums_over_sequences:
                _, examples = divided(examples, layout, budget * division.ranks_per_row)
            lengths = [example.unshared_tokens for example in examples]
            rounds = split_step(examples, layout, sizes, scenario.ranks, budget, scenario.cap, division)
            # A round has one micro-batch per rank, and lasts as long as the slowest of them.
            slowest_by_round = []
            for shares in rounds:
                slowest_by_round.append(max(_flops_with_padding(share, lengths) for share in shares))
                computed_tokens += sum(share.tokens for share in shares)
            flops += sum(slowest_by_round)
            round_count += len(rounds)
            unshared_tokens += sum(lengths)
        work = speed.StepCost(flops / len(steps), round_count / len(steps))
        return cls(work, max(0.0, 1 - computed_tokens / unshared_tokens))
