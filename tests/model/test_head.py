from unittest.mock import patch

import torch
from hypothesis import given
from hypothesis import strategies as st

from zerotune.model import head
from zerotune.model.head import ChunkedHead, Transform


@given(
    st.integers(1, 20),
    st.integers(1, 400),
    st.booleans(),
    st.sampled_from([1.0, 0.25]),
    st.sampled_from([None, 1.5]),
    st.booleans(),
)
def test_chunked_equals_whole(tokens, chunk, bias, scale, softcap, total_only):
    torch.manual_seed(tokens)
    linear, hidden, targets = (
        torch.nn.Linear(6, 17, bias=bias),
        torch.randn(tokens, 6, requires_grad=True),
        torch.randint(17, (tokens,)),
    )
    logits = linear(hidden) * scale
    logits = (logits / softcap).tanh() * softcap if softcap else logits
    expected = -torch.nn.functional.cross_entropy(logits, targets, reduction="sum" if total_only else "none")
    upstream, inputs = torch.randn_like(expected), [hidden, *linear.parameters()]
    with patch.dict(head.CHUNK_ELEMENTS, cpu=chunk):
        ours = ChunkedHead(linear, Transform(scale, softcap))(hidden, targets, total_only)
        gradients = torch.autograd.grad(ours, inputs, upstream)
        with torch.no_grad():
            assert ChunkedHead(linear, Transform(scale, softcap))(hidden, targets, total_only).equal(ours)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, inputs, upstream))
