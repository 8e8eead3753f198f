"""The fused kernels, and whole runs on a GPU."""

import shutil

import pytest
import torch

from tests.support import plain, tiny
from tests.support.ranks import Launch, column, command, train, words
from zerotune.model.kernels import _Fuser

CUDA = {"DS_ACCELERATOR": "cuda"}


def counting_graphs(line):
    from torch._dynamo.utils import counters

    from zerotune.hooks.base import Hooks

    Hooks.before_step = lambda _, step: print("graphs before step", step, counters["stats"]["unique_graphs"])
    command(line)


def graphs(output):
    return [int(line.split()[-1]) for line in output.splitlines() if line.startswith("graphs before")]


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler on a CPU")
def test_compiled_kernels_change_nothing_and_new_lengths_compile_nothing(flags, llama):
    result = Launch(counting_graphs, words(**flags, kernels="compiled"), ranks=1).finish(600)
    assert result.statuses == [0] and "do not compile" not in result.output, result.output
    plain.assert_same_steps(
        flags["output_dir"], plain.train(plain.load(llama), plain.sft(llama), tiny.rows("single", 11), flags)
    )
    _, after_first, *later = graphs(result.output)
    assert after_first >= 3 and set(later) == {after_first}


def test_a_module_that_only_looks_alike_is_left_alone():
    fuser, layer = _Fuser(torch.device("cpu"), torch.float32), tiny.model("cohere").model.layers[0]
    with torch.compiler.set_stance("force_eager"):
        assert fuser.mlp_agrees(layer.mlp)
        assert not fuser.norm_agrees(layer.input_layernorm)  # it subtracts the mean


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("single", {}),
        ("pair", {}),
        ("single", {"deepspeed_config": "zero3_offload"}),
        ("single", {"deepspeed_config": "zero2"}),
    ],
)
def test_a_gpu_run_follows_plain_pytorch_and_resumes(flags, files, llama, kind, changes):
    flags |= changes | {"dataset_name": files[kind], "micro_batch_tokens": 45}
    ranks = min(2, torch.cuda.device_count())
    output = train(ranks, **flags | {"max_steps": 2}, environment=CUDA) + train(1, **flags, environment=CUDA)
    assert "packed" in output and "flash" in output and "do not compile" not in output
    loss = plain.sft(llama) if kind == "single" else plain.dpo(llama)
    plain.assert_same_steps(
        flags["output_dir"], plain.train(plain.load(llama), loss, tiny.rows(kind, 11), flags), tolerance=0.05
    )


@pytest.mark.gpu
def test_qlora_on_a_gpu_learns(flags, files):
    pytest.importorskip("bitsandbytes")
    changes = {
        "dataset_name": files["pair"],
        "lora_r": 8,
        "load_in_4bit": True,
        "optimizer": "adamw_8bit",
        "learning_rate": 0.01,
    }
    train(1, **flags | changes, environment=CUDA)
    losses = column(flags["output_dir"], "loss")
    assert losses[0] == pytest.approx(0.693, abs=0.02) and losses[3] < 0.6
