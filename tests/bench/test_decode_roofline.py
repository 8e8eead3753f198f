"""A decoding step never makes the host wait, and its count equals figures worked out by hand."""

import pytest

from bench.decode_roofline import count_step, empty_model
from zerotune.data.needs import Sampling
from zerotune.hardware import known_gpu

H100 = known_gpu("h100")


def waits(model, **sampling):
    return count_step(model, H100, 8, 200, Sampling(1, 1, **sampling))["total"]["synchronizations"]


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0}, {"top_p": 0.9, "top_k": 20}], ids=str)
def test_a_decoding_step_has_no_host_synchronization(sampling):
    assert waits(empty_model("tiny"), **sampling) == 0


@pytest.mark.parametrize(
    "wait",
    [
        lambda hidden: hidden.sum().item(),
        lambda hidden: hidden.tolist(),
        lambda hidden: hidden[hidden > 0],
        lambda hidden: hidden.new_tensor(1.0),
    ],
    ids=["item", "tolist", "masked selection", "copy from the host"],
)
def test_the_count_catches_a_synchronization(wait):
    def hook(module, inputs):
        wait(inputs[0])

    model = empty_model("tiny")
    model.model.norm.register_forward_pre_hook(hook)
    assert waits(model) == 1


@pytest.mark.slow
def test_a_step_of_the_8b_model_reads_its_weights_and_its_cache_once():
    result = count_step(empty_model("8b"), H100, 256, 1024, Sampling(1, 1))
    rows = {(row["part"], row["kind"]): row for row in result["rows"]}
    cache = 256 * 1024 * 32 * 2 * 8 * 128 * 2
    assert rows["attention and rotary", "attention"]["bytes"] == pytest.approx(cache, rel=0.02)
    assert rows["MLP projections", "matmul"]["flops"] == 32 * 3 * 2 * 256 * 4096 * 14336
    assert result["total"]["synchronizations"] == 0 and result["tokens_per_second"] > 10_000
