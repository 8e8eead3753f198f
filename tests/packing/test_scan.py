"""The layouts for recurrent layers and for padded micro-batches."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import trees
from zerotune.data.example import Example
from zerotune.packing.padded import padded_rounds, padded_tokens
from zerotune.packing.scan import CHUNK, Scan, VarlenScan, with_context
from zerotune.packing.tree import place

_RUNS = st.lists(st.tuples(st.integers(0, 2), st.sampled_from([1, 2, 20, 40, 130])), min_size=1, max_size=5)
SEQUENCES = st.lists(_RUNS.map(lambda runs: np.repeat(*np.array(runs, np.int32).T)), min_size=1, max_size=9)


def placed(sequences):
    row = place(sequences, "tree")
    return [path[:] for path in row.slots], row.branches, row.size


@given(SEQUENCES)
def test_a_scan_gives_each_token_the_sum_over_its_path(sequences):
    slots, branches, tokens = placed(sequences)
    scan, values = Scan.of(branches), torch.randint(1 << 40, (tokens,), generator=torch.Generator().manual_seed(0))
    inputs = iter(scan.gather.spread(values).split([one.count * one.width for level in scan.levels for one in level]))
    outputs, states = [], None
    for level in scan.levels:
        sums = [
            next(inputs).view(one.count, -1).cumsum(1) + (0 if one.parents is None else states[one.parents, None])
            for one in level
        ]
        outputs, states = [*outputs, *map(torch.flatten, sums)], torch.cat([one[:, -1] for one in sums])
    result = scan.gather.collect(torch.cat(outputs))
    assert all(torch.equal(result[path], values[path].cumsum(0)) for path in slots)
    assert (scan.gather.slots < tokens).sum() <= tokens + len(branches) * CHUNK // 2


@given(SEQUENCES)
def test_a_varlen_scan_does_so_with_one_call_per_level_and_no_padding(sequences):
    slots, branches, tokens = placed(sequences)
    scan, values = (
        VarlenScan.of(branches),
        torch.randint(1 << 40, (tokens,), generator=torch.Generator().manual_seed(0)),
    )
    outputs, states = [], None
    for level, row in zip(
        scan.levels, values[scan.gather.slots].split([one.tokens for one in scan.levels]), strict=True
    ):
        sums = [node.cumsum(0) for node in row.split(level.cu_seqlens.diff().tolist())]
        if level.parents is not None:
            sums = [node + state for node, state in zip(sums, states[level.parents], strict=True)]
        outputs, states = [*outputs, *sums], torch.stack([node[-1] for node in sums])
    result = scan.gather.collect(torch.cat(outputs))
    assert all(torch.equal(result[path], values[path].cumsum(0)) for path in slots)
    assert len(scan.levels) == len(Scan.of(branches).levels)


@given(SEQUENCES, st.integers(1, 9))
def test_a_convolution_sees_the_tokens_before_it_on_its_path(sequences, context):
    def convolve(values):
        return torch.nn.functional.pad(values, (context, 0)).unfold(0, context + 1, 1) @ torch.arange(1, context + 2)

    slots, branches, tokens = placed(sequences)
    gather, values = with_context(branches, context), torch.arange(1, tokens + 1) ** 2
    result = gather.collect(convolve(gather.spread(values)))
    assert all(torch.equal(result[path], convolve(values[path])) for path in slots)


@given(trees.examples(most=30), st.integers(1, 5), st.integers(1, 150), st.none() | st.integers(1, 4))
def test_padded_micro_batches_keep_to_the_limits(examples, ranks, budget, cap):
    rounds = padded_rounds(examples, ranks, budget, cap)
    bins = [bin for round in rounds for bin in round]
    assert all(len(round) == ranks and round[0] for round in rounds)
    assert sorted(index for bin in bins for index in bin) == list(range(len(examples)))
    assert all(len(bin) == 1 or padded_tokens([examples[index] for index in bin]) <= budget for bin in bins)
    assert all(len(bin) <= (cap or 99) for bin in bins)


def test_one_long_row_does_not_widen_the_other_micro_batches():
    examples = [Example.of(np.zeros(1), np.zeros(length - 1)) for length in (*[10] * 50, 500, *[10] * 50)]
    assert [list(map(len, round)) for round in padded_rounds(examples, 3, 500, None)] == [[1, 50, 50]]
