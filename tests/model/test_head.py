from unittest.mock import patch

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft.utils.other import TrainableTokensWrapper

from zerotune.model.heads import lm as head
from zerotune.model.heads.lm import ChunkedLMHead, LogitTransform


@settings(max_examples=120)
@given(
    st.integers(1, 20),
    st.integers(1, 400),
    st.booleans(),
    st.sampled_from([1.0, 0.25]),
    st.sampled_from([None, 1.5]),
    st.booleans(),
    st.sampled_from([1, 8, 64]),
    st.sampled_from([None, [15, 16], [3, 16, 9]]),
    st.booleans(),
)
@torch.compiler.set_stance("force_eager")
def test_chunked_equals_whole(tokens, chunk, bias, scale, softcap, total_only, alignment, new_ids, is_fused):
    torch.manual_seed(tokens)
    linear, hidden, targets = (
        torch.nn.Linear(6, 17, bias=bias),
        torch.randn(tokens, 6, requires_grad=True),
        torch.randint(17, (tokens,)),
    )
    weight, inputs = linear.weight, [hidden, *linear.parameters()]
    if new_ids:
        linear = TrainableTokensWrapper(linear, "default", new_ids).requires_grad_()
        inputs.append(torch.nn.init.normal_(linear.token_adapter.trainable_tokens_delta["default"]))
        weight = weight.index_copy(0, torch.tensor(new_ids), inputs[-1])
    logits = torch.nn.functional.linear(hidden, weight, inputs[2] if bias else None) * scale
    logits = (logits / softcap).tanh() * softcap if softcap else logits
    expected = -torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    weights = torch.randint(1, 4, (tokens,)).float() if total_only else None
    expected = (expected * weights).sum() if total_only else expected
    upstream = torch.randn_like(expected)
    with patch.dict(head.CHUNK_ELEMENTS, cpu=chunk), patch.dict(head.ALIGNMENT, cpu=alignment):
        chunked = ChunkedLMHead(linear, LogitTransform(scale, softcap))
        chunked.is_fused = is_fused
        ours = chunked(hidden, targets, weights)
        gradients = torch.autograd.grad(ours, inputs, upstream)
        with torch.no_grad():
            is_likeliest = torch.empty(tokens, dtype=torch.bool)
            assert chunked(hidden, targets, weights, is_likeliest).equal(ours)
    assert is_likeliest.equal(logits.argmax(-1) == targets)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, inputs, upstream))


def test_new_rows_on_a_frozen_head_allocate_nothing_of_its_size():
    linear = TrainableTokensWrapper(torch.nn.Linear(64, 4099, bias=False).requires_grad_(False), "default", [4098])
    hidden, targets = torch.randn(3, 64, requires_grad=True), torch.tensor([1, 4098, 7])
    with torch.profiler.profile(profile_memory=True) as trace:
        ChunkedLMHead(linear, LogitTransform())(hidden, targets, torch.ones(3)).backward()
    assert linear.token_adapter.trainable_tokens_delta["default"].grad.any()
    assert 3 * 4099 * 4 <= max(event.cpu_memory_usage for event in trace.events()) < 64 * 4099
