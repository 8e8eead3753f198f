"""What the GPU's decoding kernels rely on, as far as a CPU can show it."""

import pytest
import torch

from zerotune.attention import paged
from zerotune.attention.base import QKV, AttentionVariant
from zerotune.attention.paged import EMPTY_PAGE, DecodingPass, KVPool

PAGE = 16
TABLE = torch.tensor([[5, 2, 7], [5, 3, EMPTY_PAGE], [4, EMPTY_PAGE, EMPTY_PAGE]])


def decoding_pass(kernel, positions=(40, 16, 15)):
    torch.manual_seed(0)
    pool = KVPool(PAGE)
    pool.grow(8)
    pool.layers.append([torch.randn(2, 8 * PAGE, 16) for _ in range(2)])
    positions = torch.tensor(positions)
    slots = TABLE[torch.arange(3), positions // PAGE] * PAGE + positions % PAGE
    return DecodingPass(pool, positions[None], slots, TABLE, kernel, pool.pages)


def attended(kernel, positions=(40, 16, 15), **variant):
    packing = decoding_pass(kernel, positions)
    operands = QKV(torch.randn(3, 6, 16), torch.randn(3, 2, 16), torch.randn(3, 2, 16))
    return packing.attend(operands, AttentionVariant(0.25, **variant), sinks=torch.randn(6))


@pytest.mark.parametrize("window", [None, 1, 9, 10, 16, 17, 100])
def test_flex_lists_exactly_the_pages_in_which_a_row_sees_a_key(window):
    """Only the compiled kernel reads these lists."""
    mask = decoding_pass("flex")._block_mask(3, window)
    slots = torch.arange(8 * PAGE)
    for row in range(3):
        seen = slots[mask.mask_mod(torch.tensor(row), None, None, slots)] // PAGE
        listed = mask.kv_indices[row, 0, 0, : mask.kv_num_blocks[row, 0, 0]]
        assert sorted(listed.tolist()) == seen.unique().tolist()


@pytest.mark.parametrize("variant", [{}, {"window": 9, "softcap": 2.0}], ids=str)
def test_gathering_a_few_rows_at_a_time_equals_masking_the_pool(monkeypatch, variant):
    monkeypatch.setattr(paged, "_GATHERED_ELEMENTS", 2 * (2 * 3 * PAGE * 16))
    torch.testing.assert_close(attended("gather", **variant), attended("pool", **variant))


@pytest.mark.slow
def test_the_new_closures_of_each_step_compile_nothing_new(monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    compiled = torch.compile(paged.flex_attention, dynamic=False, fullgraph=True, backend=backend)
    monkeypatch.setattr(paged, "flex_attention", compiled)
    for positions in [(40, 16, 15), (41, 17, 3), (47, 31, 0)]:
        for variant in ({}, {"window": 9, "softcap": 2.0}):
            torch.testing.assert_close(attended("flex", positions, **variant), attended("pool", positions, **variant))
    assert len(graphs) == 2
