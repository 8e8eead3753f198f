import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from zerotune.model.recurrence.delta_rule import gated_delta_rule


@given(st.integers(1, 100), st.integers(1, 2), st.booleans(), st.sampled_from([0.01, 1.0, 30.0]))
def test_it_equals_the_rule_token_by_token(length, groups, has_state, decay):
    torch.manual_seed(length)
    query, key, value = (
        torch.randn(2, length, 2, 6),
        torch.randn(2, length, 2, 6),
        torch.randn(2, length, 2 * groups, 5),
    )
    gates = [-decay * torch.rand(2, length, 2 * groups), torch.rand(2, length, 2 * groups)]
    state = torch.randn(2, 2 * groups, 6, 5) if has_state else None
    inputs = [tensor.requires_grad_() for tensor in (query, key, value, *gates, state) if tensor is not None]

    def with_gradients(output, final):
        return [
            output,
            final,
            *torch.autograd.grad(output.sin().sum() + final.cos().sum(), inputs, materialize_grads=True),
        ]

    ours = with_gradients(*gated_delta_rule(query, key, value, *gates, state))
    theirs = with_gradients(*torch_recurrent_gated_delta_rule(query, key, value, *gates, state, True, True))
    for a, b in zip(ours, theirs, strict=True):
        torch.testing.assert_close(a, b, rtol=1e-3, atol=2e-4)
