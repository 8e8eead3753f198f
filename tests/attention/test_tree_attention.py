"""Attention over a prefix tree equals attention over each sequence alone, on every back end."""

import itertools
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.hollow import Hollow
from tests.support import trees
from tests.support.transformed import chooser
from zerotune.attention import backends, check, choice, tiled
from zerotune.attention.backends import BACKENDS
from zerotune.attention.base import QKV, AttentionVariant
from zerotune.attention.interface import AttentionUse
from zerotune.attention.tree import GROUP_ELEMENTS, tree_attention
from zerotune.packing import dense
from zerotune.packing.schedule import KEYS_PER_TOKEN, AttentionSchedule, Reach
from zerotune.packing.shard import RowShard
from zerotune.packing.tree import place

CPU = torch.device("cpu")
windows = st.sampled_from([None, None, 1, 3, 14])


def placed(sequences):
    row = place([np.array(tokens, np.int32) for tokens in sequences], "tree")
    return row._replace(slots=[path[:] for path in row.slots])


def fan(prefix, branches, length):
    return [[0] * prefix + [1 + branch] * length for branch in range(branches)]


def random_operands(tokens, heads=(4, 2, 2), size=8, **where):
    torch.manual_seed(0)
    return QKV(*(torch.randn(tokens, count, size, **where).requires_grad_() for count in heads))


def alone(operands, slots, variant, sinks):
    """One sequence, from the definition."""
    groups = operands.query.shape[1] // operands.key.shape[1]
    query, key, value = (part[slots].float() for part in operands)
    logits = torch.einsum("qhd,khd->hqk", query, key.repeat_interleave(groups, 1)) * variant.scale
    logits = (logits / variant.softcap).tanh() * variant.softcap if variant.softcap else logits
    age = torch.arange(len(slots), device=query.device)[:, None] - torch.arange(len(slots), device=query.device)
    logits = logits.masked_fill((age < 0) | (age >= (variant.window or len(slots))), -torch.inf)
    if sinks is not None:
        logits = torch.cat([logits, sinks[:, None, None].expand(-1, len(slots), 1)], -1)
    return torch.einsum("hqk,khd->qhd", logits.softmax(-1)[..., : len(slots)], value.repeat_interleave(groups, 1))


def both_results(name, placement, operands, variant, sinks=None, dense_backend=None):
    """Ours and the definition's: the outputs of all sequences, and the gradients."""
    schedule = AttentionSchedule.of(placement.branches).to(operands.query.device)
    ours = tree_attention(BACKENDS[name], operands, schedule, variant, sinks, dense_backend)
    ours = ours[np.concatenate(placement.slots)].float()
    theirs = torch.cat([alone(operands, slots, variant, sinks) for slots in placement.slots])
    upstream, inputs = torch.randn_like(ours), [*operands, *([] if sinks is None else [sinks])]
    return ([output, *torch.autograd.grad(output, inputs, upstream)] for output in (ours, theirs))


@settings(max_examples=200)
@given(trees.sequences(), windows, st.sampled_from(["sdpa", "eager", "soft-capped"]), st.booleans())
def test_equals_each_sequence_alone(sequences, window, kind, has_sinks):
    placement, variant = placed(sequences), AttentionVariant(0.3, 0.0, window, 0.7 if kind == "soft-capped" else None)
    operands, sinks = random_operands(placement.size), torch.randn(4, requires_grad=True) if has_sinks else None
    with patch.object(tiled, "_CPU_TILE", (5, 1 << 24)), patch.object(tiled, "_FEWEST_QUERIES", 1):
        ours, theirs = both_results("sdpa" if kind == "sdpa" else "eager", placement, operands, variant, sinks)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


@given(trees.sequences(), windows, st.booleans(), st.integers(1, 400))
def test_groups_of_heads_change_nothing(sequences, window, has_sinks, elements):
    placement, variant = placed([*sequences, [9] * 7]), AttentionVariant(0.3, window=window)
    operands = random_operands(placement.size, heads=(10, 5, 5))
    sinks = torch.randn(10, requires_grad=True) if has_sinks else None
    with patch.dict(GROUP_ELEMENTS, cpu=elements):
        ours, theirs = both_results("sdpa", placement, operands, variant, sinks)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


class OnlyDense(tiled.Sdpa):
    """It takes what cuDNN takes: one span of a round size, which is a square if it is causal."""

    def forward(self, operands, call, variant):
        [queries], [keys] = call.query_lengths, call.key_lengths
        assert (dense.rounded(queries), dense.rounded(keys)) == (queries, keys) and (queries == keys or not call.causal)
        return super().forward(operands, call, variant)


@given(trees.sequences(), st.integers(1, 3), st.booleans())
def test_dense_blocks_change_nothing(sequences, block, has_sinks):
    placement, variant = placed([*sequences, [9] * 7]), AttentionVariant(0.3)
    operands, sinks = random_operands(placement.size), torch.randn(4, requires_grad=True) if has_sinks else None
    with patch.object(dense, "BLOCK", block):
        assert any(
            call.is_dense for call in AttentionSchedule.of(placement.branches).calls(Reach(has_dense_kernel=True))
        )
        ours, theirs = both_results("sdpa", placement, operands, variant, sinks, OnlyDense())
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def test_a_million_lengths_round_to_few_shapes_and_lose_little():
    lengths = range(8 * dense.BLOCK, 1 << 20, 97)
    assert len(set(map(dense.rounded, lengths))) <= 56
    assert all(7 / 8 * length < dense.rounded(length) <= length for length in lengths)


@settings(max_examples=300)
@given(
    trees.sequences(most=16),
    windows,
    st.none() | st.lists(st.integers(0, 30), min_size=3, max_size=3).map(sorted),
    st.booleans(),
)
def test_the_flash_kernels_arguments_describe_each_pair_once(sequences, window, cuts, has_dense_kernel):
    """Reads the tensors as flash attention documents them: a causal mask is aligned at the bottom right."""
    piece = cuts and RowShard((0, *cuts), rank=1)
    slots, _, branches, size = placed(
        [[0] * (piece.divided + 1) + tokens for tokens in sequences] if piece else sequences
    )
    seen, expected = np.zeros((size, size), int), np.zeros((size, size), int)
    computed = piece.own(torch.arange(size)).numpy() if piece else np.arange(size)
    with patch.object(dense, "BLOCK", 2):
        calls = AttentionSchedule.of(branches, piece).calls(Reach(window, None, has_dense_kernel and not window))
    for call in calls:
        queries, keys = torch.tensor(computed)[call.queries].numpy(), torch.arange(size)[call.keys].numpy()
        assert seen[queries].any(1).all() != call.causal  # A causal call starts a query's result, and others add to it.
        assert call.cu_seqlens_q.dtype == call.cu_seqlens_k.dtype == torch.int32
        assert len(set(queries)) == len(queries) and len(keys) <= KEYS_PER_TOKEN * size
        bounds = (itertools.pairwise(starts.tolist()) for starts in (call.cu_seqlens_q, call.cu_seqlens_k))
        for (q0, q1), (k0, k1) in zip(*bounds, strict=True):
            assert q0 < q1 and k0 < k1
            for query in range(q0, q1):
                end = k1 - (q1 - query) + 1 if call.causal else k1
                seen[queries[query], keys[max(k0, end - (window or end)) : end]] += 1
    for path in slots:
        for position, slot in enumerate(path):
            expected[slot, path[max(0, position + 1 - (window or size)) : position + 1]] = slot in computed
    assert (seen == expected).all()


def test_a_long_prefix_takes_one_more_call_and_a_short_one_none():
    long, short = (AttentionSchedule.of(placed(fan(prefix, 64, 20)).branches).calls(Reach()) for prefix in (2000, 10))
    assert [call.causal for call in long] == [True, False] and len(short) == 1
    assert all(isinstance(index, slice) for call in long for index in (call.queries, call.keys))


def test_the_backward_pass_draws_the_same_dropout_masks():
    placement = placed(fan(12, 4, 2))
    schedule, variant = AttentionSchedule.of(placement.branches), AttentionVariant(0.3, dropout=0.4)
    operands = random_operands(placement.size)

    def total(*tensors, dropout=0.4):
        torch.manual_seed(1)
        return tree_attention(BACKENDS["eager"], QKV(*tensors), schedule, variant._replace(dropout=dropout)).sum()

    directions = [1e-2 * torch.randn_like(operand) for operand in operands]
    slope = sum((a * b).sum() for a, b in zip(torch.autograd.grad(total(*operands), operands), directions, strict=True))
    above, below = (total(*(a + sign * b for a, b in zip(operands, directions, strict=True))) for sign in (1, -1))
    assert slope.item() == pytest.approx((above - below).item() / 2, rel=1e-2)
    assert total(*operands) != total(*operands, dropout=0.0)


def peak_bytes(name, sequences, variant, device="cpu"):
    placement = placed(sequences)
    with (memory := Hollow()):
        operands = random_operands(placement.size, (8, 2, 2), 128, device=device)
        output = tree_attention(BACKENDS[name], operands, AttentionSchedule.of(placement.branches), variant)
        torch.autograd.grad(output, operands, torch.ones_like(output))
    return memory.peak


@pytest.mark.parametrize("window", [None, 1500])
@pytest.mark.parametrize("name", ["torch-flash", "sdpa", "eager"])
def test_memory_does_not_grow_with_the_number_of_branches(name, window):
    """Both trees have the same tokens. Copying the prefix for each branch would take 30 times the keys."""
    few, many = (
        peak_bytes(name, fan(2000, count, 1280 // count), AttentionVariant(0.1, window=window)) for count in (8, 64)
    )
    assert many <= 1.2 * few


@pytest.mark.parametrize("name", ["sdpa", "eager"])
def test_memory_is_linear_in_the_length_of_a_pair(name):
    short, long = (peak_bytes(name, fan(length, 2, length), AttentionVariant(0.1)) for length in (2000, 8000))
    assert long <= 4.2 * short


@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("name", ["torch-flash", "sdpa"])
def test_pytorchs_cuda_operators_accept_our_calls(name, window):
    """On the meta device, which checks the signatures and the shapes of both passes."""
    placement = placed([*fan(12, 4, 2), [5, 5, 6], [5, 5, 7]])
    schedule = AttentionSchedule.of(placement.branches).to(torch.device("meta"))
    operands = random_operands(placement.size, size=64, dtype=torch.bfloat16, device="meta")
    tree_attention(BACKENDS[name], operands, schedule, AttentionVariant(0.1, 0.1, window)).sum().backward()
    assert [operand.grad.shape for operand in operands] == [operand.shape for operand in operands]


def test_cudnns_operators_accept_our_calls(monkeypatch):
    monkeypatch.setattr(dense, "BLOCK", 2)
    placement = placed(fan(13, 9, 2))
    schedule = AttentionSchedule.of(placement.branches).to(torch.device("meta"))
    assert {call.causal for call in schedule.calls(Reach(has_dense_kernel=True)) if call.is_dense} == {True, False}
    operands = random_operands(placement.size, size=64, dtype=torch.bfloat16, device="meta")
    cudnn = backends.DENSE_BACKENDS["cudnn"]
    tree_attention(BACKENDS["torch-flash"], operands, schedule, AttentionVariant(0.1), None, cudnn).sum().backward()
    assert [operand.grad.shape for operand in operands] == [operand.shape for operand in operands]


class BaseTwoLse(tiled.Sdpa):
    def forward(self, operands, call, variant):
        result = super().forward(operands, call, variant)
        return result._replace(lse=result.lse / np.log(2))


class IgnoresTheMergedOutput(tiled.Sdpa):
    def backward(self, upstream, operands, merged, call, variant):
        return super().backward(upstream, operands, self.forward(operands, call, variant), call, variant)


class IgnoresTheWindow(tiled.Sdpa):
    def forward(self, operands, call, variant):
        return super().forward(operands, call, variant._replace(window=None))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("wrong", [BaseTwoLse, IgnoresTheMergedOutput, IgnoresTheWindow])
def test_a_wrong_kernel_fails_the_start_up_check(monkeypatch, capsys, wrong, dtype):
    assert check.choose_backends(["sdpa"], CPU, dtype) == ("sdpa", "eager")
    monkeypatch.setitem(backends.BACKENDS, "sdpa", wrong())
    assert check.choose_backends(["sdpa"], CPU, dtype) == ("eager",)
    assert "sdpa attention gives wrong results" in capsys.readouterr().err


@pytest.mark.parametrize("kernel", [tiled.Sdpa, BaseTwoLse, IgnoresTheMergedOutput])
def test_a_newer_kernel_is_used_only_if_it_agrees_on_the_models_shapes(monkeypatch, capsys, kernel):
    monkeypatch.setattr(dense, "BLOCK", 8)
    monkeypatch.setitem(BACKENDS, "flash-attn-3", kernel())
    monkeypatch.setitem(backends.DENSE_BACKENDS, "cudnn", kernel())
    monkeypatch.setattr(backends, "_generation", lambda *_: 9)
    monkeypatch.setattr(backends, "newer_flash_backends", lambda *_: ["flash-attn-3"])
    uses = [AttentionUse(AttentionVariant(0.2), ((4, 16), (2, 16), (2, 16)), "sdpa")]
    chosen = choice.choose_attention(
        ("sdpa", "eager"), uses, 64, 60, CPU, torch.float32, chooser("flash-attn-3", "cudnn")
    )
    is_right = kernel is tiled.Sdpa
    assert chosen == ((("flash-attn-3", "sdpa", "eager"), "cudnn") if is_right else (("sdpa", "eager"), None))
    assert capsys.readouterr().err.count("gives wrong results") == (0 if is_right else 2)


def test_flashattention_4_alone_is_not_taken_for_flashattention_2(monkeypatch, tmp_path):
    (tmp_path / "flash_attn" / "cute").mkdir(parents=True)
    (tmp_path / "flash_attn_4-4.0.dist-info").mkdir()
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    monkeypatch.setattr(backends, "_generation", lambda *_: 10)
    assert backends.flash_backends(CPU, torch.bfloat16) == ["torch-flash"]
    assert backends.newer_flash_backends(CPU, torch.bfloat16) == ["flash-attn-4"]


@pytest.mark.gpu
def test_cudnn_equals_each_sequence_alone():
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if not backends.dense_backends(device, torch.bfloat16):
        pytest.skip("cuDNN is not used here")
    placement = placed([*fan(2200, 9, 260), [7] * 2048, [8] * 30])
    operands = random_operands(placement.size, (8, 2, 2), 64, dtype=torch.bfloat16, device=device)
    results = both_results(
        "torch-flash", placement, operands, AttentionVariant(0.1), None, backends.DENSE_BACKENDS["cudnn"]
    )
    for ours, theirs in zip(*results, strict=True):
        assert (ours.float() - theirs.float()).norm() <= 0.02 * theirs.float().norm()


@pytest.mark.gpu
@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("feature", ["plain", "window", "softcap", "sinks"])
def test_a_cuda_back_end_equals_each_sequence_alone(name, feature):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    where = (torch.device(device), torch.bfloat16)
    if "flash" in name and name not in backends.flash_backends(*where) + backends.newer_flash_backends(*where):
        pytest.skip(f"{name} cannot run here")
    nested = [[0] * 700 + [1] * 300 + [2 + branch] * 30 for branch in range(6)]
    placement = placed([*fan(700, 9, 33), *nested, [7] * 300, [7] * 20 + [8] * 129, [9]])
    variant = AttentionVariant(0.1, 0.0, 70 if feature == "window" else None, 2.0 if feature == "softcap" else None)
    operands = random_operands(placement.size, (8, 2, 2), 64, dtype=torch.bfloat16, device=device)
    if not BACKENDS[name].accepts(operands, variant):
        pytest.skip(f"{name} has no soft-capping")
    sinks = (5 + torch.randn(8, device=device)).requires_grad_() if feature == "sinks" else None
    for ours, theirs in zip(*both_results(name, placement, operands, variant, sinks), strict=True):
        assert (ours.float() - theirs.float()).norm() <= 0.02 * theirs.float().norm()
