"""The fused projections equal peft's linear layers, and their fp8 form does not depend on the packing."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, inject_adapter_in_model
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from zerotune.kernels import fp8
from zerotune.kernels.linear import Projection, project
from zerotune.model.transforms.linear import projection_of

# A layer's number of outputs, whether it has a bias, its adapter's rank, and whether its own weights train.
LAYERS = st.lists(st.tuples(st.integers(1, 9), st.booleans(), st.integers(0, 3), st.booleans()), min_size=1, max_size=4)


def linears(layers, inputs=5, dropout=0.0):
    torch.manual_seed(0)
    modules = torch.nn.Sequential(*(torch.nn.Linear(inputs, width, bias) for width, bias, _, _ in layers))
    if ranks := {str(index): rank for index, (_, _, rank, _) in enumerate(layers) if rank}:
        config = LoraConfig(
            target_modules=list(ranks), rank_pattern=ranks, lora_alpha=3, lora_dropout=dropout, init_lora_weights=False
        )
        inject_adapter_in_model(config, modules)
    for module, (_, _, _, trains) in zip(modules, layers, strict=True):
        getattr(module, "base_layer", module).requires_grad_(trains)
    return modules


def with_gradients(function, hidden, modules):
    torch.manual_seed(1)
    outputs = function()
    inputs = [tensor for tensor in (hidden, *modules.parameters()) if tensor.requires_grad]
    loss = sum(output.sin().sum() for output in outputs)
    return [*outputs, *(torch.autograd.grad(loss, inputs) if inputs else ())]


@given(LAYERS, st.sampled_from([(1, 7), (3, 2), (1,)]), st.sampled_from([0.0, 0.0, 0.4]), st.booleans())
def test_it_equals_peft_with_the_same_dropout_masks(layers, tokens, dropout, input_trains):
    modules = linears(layers, dropout=dropout)
    hidden = torch.randn(*tokens, 5, requires_grad=input_trains)
    ours = with_gradients(lambda: project(hidden, list(map(projection_of, modules))), hidden, modules)
    theirs = with_gradients(lambda: [module(hidden) for module in modules], hidden, modules)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def test_in_bf16_it_is_closer_to_fp32_than_peft_is():
    modules = linears([(256, False, 3, False)] * 3, inputs=256).bfloat16()
    hidden = torch.randn(64, 256).bfloat16().requires_grad_()
    ours = with_gradients(lambda: project(hidden, list(map(projection_of, modules))), hidden, modules)
    theirs = with_gradients(lambda: [module(hidden) for module in modules], hidden, modules)
    hidden = hidden.detach().float().requires_grad_()
    exact = with_gradients(lambda: [module(hidden) for module in modules.float()], hidden, modules)

    def error(results):
        return sum((a.float() - b).norm() / b.norm() for a, b in zip(results, exact, strict=True))

    assert error(ours) < error(theirs)


def test_gradient_checkpointing_does_not_repeat_the_last_base_matmul():
    [module] = linears([(64, False, 1, False)], inputs=64)
    output = checkpoint(
        lambda hidden: project(hidden, [projection_of(module)])[0],
        torch.randn(10, 64, requires_grad=True),
        use_reentrant=False,
    )
    in_place = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left[0] * left[1] * right[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        output.sum().backward()
    base = 2 * 10 * 64 * 64
    assert base < counter.get_total_flops() < 1.2 * base  # That is the input's gradient alone.


def in_fp8(modules):
    return [projection_of(module)._replace(to_fp8=fp8.quantize) for module in modules]


@given(st.integers(2, 40), st.sampled_from([1e-6, 1.0, 1e4]), st.booleans())
def test_fp8_is_near_the_exact_result_and_ignores_the_other_tokens(tokens, magnitude, weights_train):
    modules = linears([(48, True, 2, weights_train), (32, False, 0, weights_train)], inputs=64)
    hidden = torch.randn(tokens, 64, requires_grad=True)
    ours = with_gradients(lambda: project(hidden, in_fp8(modules)), hidden, modules)
    exact = with_gradients(lambda: [module(hidden) for module in modules], hidden, modules)
    assert all(0 < (a - b).norm() < 0.1 * b.norm() for a, b in zip(ours, exact, strict=True))

    beside_others = torch.cat([hidden[:1], magnitude * hidden[1:]]).detach().requires_grad_()
    again = with_gradients(lambda: project(beside_others, in_fp8(modules)), beside_others, modules)
    torch.testing.assert_close([tensor[0] for tensor in again[:3]], [tensor[0] for tensor in ours[:3]])


def test_a_row_of_zeros_stays_zero_in_fp8():
    hidden = torch.zeros(2, 16, requires_grad=True)
    [output] = project(hidden, [Projection(torch.randn(16, 16), None, 16, to_fp8=fp8.quantize)])
    output.backward(torch.zeros_like(output))
    assert not output.any() and not hidden.grad.any()


@pytest.mark.skipif(torch.__version__ < "2.13", reason="it has no fp8 matmul with row scales on a CPU")
def test_the_emulation_equals_the_operator_that_a_gpu_runs(monkeypatch):
    modules = linears([(48, False, 0, False)], inputs=64).bfloat16()
    hidden = torch.randn(20, 64).bfloat16().requires_grad_()
    emulated = with_gradients(lambda: project(hidden, in_fp8(modules)), hidden, modules)
    monkeypatch.setattr(fp8, "EMULATED_ON", set())
    torch.testing.assert_close(with_gradients(lambda: project(hidden, in_fp8(modules)), hidden, modules), emulated)
