import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from zerotune.data.example import Example
from zerotune.model import backends, selfcheck
from zerotune.model.backends import AttentionVariant
from zerotune.packing.batch import collate

layouts = st.lists(
    st.tuples(st.integers(1, 6), st.lists(st.integers(1, 6), min_size=1, max_size=3)), min_size=1, max_size=4
)


def spans_of(layout):
    examples = [Example.of(*(np.zeros(count, np.int32) for count in (prompt, *answers))) for prompt, answers in layout]
    return collate(examples, packed=True).spans


def visibility(layout, window):
    """From the definition: a token sees its example's context and its own continuation, up to itself."""
    tokens = []
    for example, (context, answers) in enumerate(layout):
        tokens += [(example, None, position) for position in range(context)]
        tokens += [
            (example, side, context + position) for side, count in enumerate(answers) for position in range(count)
        ]
    return torch.tensor(
        [[q[0] == k[0] and k[1] in (None, q[1]) and 0 <= q[2] - k[2] < (window or 99) for k in tokens] for q in tokens]
    )


@given(layouts, st.sampled_from([None, 1, 3]))
def test_the_flash_kernels_bounds_describe_the_right_mask(layout, window):
    """Reads the tensors as flash attention documents them: causal, and aligned at the bottom right."""
    spans = spans_of(layout)
    size = int(spans.cu_seqlens_q[-1])
    source = torch.arange(size) if spans.key_index is None else spans.key_index
    seen = torch.zeros(size, size, dtype=torch.bool)
    for span in range(len(spans.cu_seqlens_q) - 1):
        (q0, q1), (k0, k1) = spans.cu_seqlens_q[span : span + 2].tolist(), spans.cu_seqlens_k[span : span + 2].tolist()
        for query in range(q0, q1):
            own = k1 - (q1 - query)
            seen[query, source[max(k0, own - (window or 99) + 1) : own + 1]] = True
    assert spans.cu_seqlens_q.dtype == spans.cu_seqlens_k.dtype == torch.int32
    assert torch.equal(seen, visibility(layout, window))


@given(layouts, st.sampled_from([None, 1, 3]), st.sampled_from([None, 0.7]))
def test_span_by_span_equals_one_masked_softmax(layout, window, softcap):
    spans = spans_of(layout)
    torch.manual_seed(0)
    q, k, v = (torch.randn(sum(spans.query_lengths), heads, 8) for heads in (4, 2, 2))
    index = slice(None) if spans.key_index is None else spans.key_index
    logits = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(2, 1)) * 0.3
    logits = (logits / softcap).tanh() * softcap if softcap else logits
    weights = logits.masked_fill(~visibility(layout, window), -torch.inf).softmax(-1)
    expected = torch.einsum("hqk,khd->qhd", weights, v.repeat_interleave(2, 1))
    torch.testing.assert_close(
        backends.sdpa(q, k[index], v[index], spans, AttentionVariant(0.3, window=window, softcap=softcap)), expected
    )


@pytest.mark.parametrize("window", [None, 3])
def test_pytorchs_flash_operator_accepts_our_call(window):
    """On the meta device, which checks the signature and the shapes of both passes."""
    spans = spans_of([(3, [2, 4])]).to(torch.device("meta"))
    q, k, v = (
        torch.empty(size, heads, 64, dtype=torch.bfloat16, device="meta", requires_grad=True)
        for size, heads in ((9, 4), (12, 2), (12, 2))
    )
    backends.torch_flash(q, k, v, spans, AttentionVariant(0.1, window=window)).sum().backward()
    assert (q.grad.shape, k.grad.shape) == (q.shape, k.shape)


def test_a_kernel_that_aligns_top_left_fails_the_start_up_check(monkeypatch):
    def top_left(query, key, value, spans, variant):
        keys, values = (
            torch.cat(
                [part[:count] for part, count in zip(each.split(spans.key_lengths), spans.query_lengths, strict=True)]
            )
            for each in (key, value)
        )
        return backends.sdpa(
            query, keys, values, type(spans)(spans.query_lengths, spans.query_lengths, None, None, None), variant
        )

    monkeypatch.setitem(backends.BACKENDS, "wrong", top_left)
    verdicts = [selfcheck.backend_agrees(name, torch.device("cpu"), torch.bfloat16) for name in ("sdpa", "wrong")]
    assert verdicts == [True, False]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="the flash kernels have no CPU version")
@pytest.mark.parametrize("name", ["flash-attn", "torch-flash"])
@pytest.mark.parametrize(
    "variant", [AttentionVariant(0.1), AttentionVariant(0.1, window=70), AttentionVariant(0.1, softcap=2.0)]
)
def test_flash_equals_sdpa(name, variant):
    if name == "flash-attn":
        pytest.importorskip("flash_attn")
    elif variant.softcap:
        pytest.skip("PyTorch's kernel has no soft-capping, so this is SDPA itself")
    spans = spans_of([(130, [200, 1]), (1, [300]), (257, [64, 129])]).to(torch.device("cuda"))
    torch.manual_seed(0)
    shapes = ((sum(spans.query_lengths), 8, 64), *[(sum(spans.key_lengths), 2, 64)] * 2)
    half = [torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
    full = [each.detach().float().requires_grad_() for each in half]
    ours, theirs = backends.BACKENDS[name](*half, spans, variant), backends.sdpa(*full, spans, variant)
    upstream = torch.randn_like(ours)
    for a, b in zip(
        (ours, *torch.autograd.grad(ours, half, upstream)),
        (theirs, *torch.autograd.grad(theirs, full, upstream.float())),
        strict=True,
    ):
        assert (a.float() - b).norm() <= 0.02 * b.norm()
