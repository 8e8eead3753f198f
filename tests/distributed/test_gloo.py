"""Direct sends give what Gloo's own collectives give."""

import pytest
import torch
import torch.distributed as dist

from tests.support.ranks import Launch
from zerotune.distributed import cpu_speed
from zerotune.distributed.startup import join


def compare(members):
    ranks, group = join(), dist.new_group(members)
    if ranks.index not in members:
        return
    torch.manual_seed(ranks.index)
    # Whole numbers, so that the order of a sum cannot matter.
    shards = [
        torch.randint(-9, 9, (size,)).to(dtype) for size, dtype in ((1, torch.bfloat16), (300_000, torch.float32))
    ]
    shards += [shards[1] + 1, torch.empty(0)]
    wholes = [shard.new_empty(len(members) * len(shard)) for shard in shards]
    pending = [
        cpu_speed.all_gather(whole, shard, group, async_op=True) for whole, shard in zip(wholes, shards, strict=True)
    ]
    for transfers in [*reversed(pending), pending[0]]:  # in any order, and one of them twice
        transfers.wait()
    for whole, shard in zip(wholes[:-1], shards, strict=False):
        dist.all_gather_into_tensor(expected := torch.empty_like(whole), shard, group)
        assert whole.equal(expected)

        whole += ranks.index
        dist.reduce_scatter_tensor(expected := torch.empty_like(shard), whole.clone(), group=group)
        for output in (torch.empty_like(shard), whole.chunk(len(members))[members.index(ranks.index)]):
            cpu_speed.reduce_scatter(output, whole, dist.ReduceOp.SUM, group)
            assert output.equal(expected)


@pytest.mark.parametrize("members", [[0, 1, 2], [0, 2]], ids=["all", "a subgroup"])
def test_ours_equal_gloos(members):
    result = Launch(compare, members, ranks=3).finish()
    assert result.statuses == [0, 0, 0], result.output
