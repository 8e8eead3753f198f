"""One varlen call for each level of a tree, as flash-linear-attention takes it, and the check of such a kernel."""

import functools

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from tests.support.transformed import CPU, chooser
from zerotune.model.recurrence import delta_kernels


def varlen_kernel(fault, calls):
    """fla's interface on transformers' token-by-token rule. Like fla in transformers, it wraps the plain function."""

    @functools.wraps(qwen.torch_chunk_gated_delta_rule)
    def kernel(query, key, value, g, beta, initial_state, cu_seqlens, cu_seqlens_cpu, **_):
        assert len(query) == 1 and cu_seqlens.equal(cu_seqlens_cpu) and cu_seqlens[-1] == query.shape[1]
        calls.append(len(cu_seqlens) - 1)
        if initial_state is not None and fault == "drops the state":
            initial_state = None
        if initial_state is not None and fault == "gives the state no gradient":
            initial_state = initial_state.detach()
        parts = [tensor.split(cu_seqlens.diff().tolist(), 1) for tensor in (query, key, value, g, beta)]
        states = [None] * calls[-1] if initial_state is None else initial_state.split(1)
        results = [
            qwen.torch_recurrent_gated_delta_rule(*node, True, True) for node in zip(*parts, states, strict=True)
        ]
        output = torch.cat([output for output, _ in results], 1)
        if fault == "raises in the backward pass":
            output.register_hook(lambda _: 1 / 0)
        return output, torch.cat([state for _, state in results])

    return kernel


@pytest.mark.parametrize(
    "fault", [None, "drops the state", "gives the state no gradient", "raises in the backward pass"]
)
def test_a_kernel_is_used_only_if_it_hands_on_the_state_and_its_gradient(monkeypatch, capsys, fault):
    monkeypatch.setattr(delta_kernels, "has_fla", lambda _: True)
    monkeypatch.setattr(delta_kernels, "_TRIAL_TOKENS", 40)
    calls = []
    wrapper = delta_kernels.choose(varlen_kernel(fault, calls), 2, (16, 8), False, CPU, torch.float32, chooser("fla"))
    assert calls == [1, 2, 4]
    assert wrapper is (delta_kernels.in_pytorch if fault else delta_kernels.with_fla)
    assert capsys.readouterr().err.count("the fla kernel is not used") == bool(fault)
