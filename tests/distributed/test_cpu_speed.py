"""What only speeds a CPU up changes no result."""

import pytest
import torch

from zerotune.distributed import cpu_speed, patches


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_takes_both_passes_of_a_large_matmul_until_the_run_ends():
    torch.manual_seed(0)
    hidden, weight = torch.randn(130, 200, requires_grad=True), torch.randn(170, 200, requires_grad=True)

    def passes():
        with torch.profiler.profile() as profile:
            output = hidden @ weight.T
            results = [output, *torch.autograd.grad(output.square().sum(), [hidden, weight]), hidden[:2] @ weight.T]
        return results, sum(event.name == "mkldnn::_linear_pointwise" for event in profile.events())

    with patches.undone_on_exit():
        patches.wrap_cpu_matmul(cpu_speed.onednn_matmul)
        ours, calls_in_the_run = passes()
    expected, calls_afterwards = passes()
    assert (calls_in_the_run, calls_afterwards) == (3, 0)
    for result, other in zip(ours, expected, strict=True):
        assert (result - other).norm() < 1e-6 * other.norm()
