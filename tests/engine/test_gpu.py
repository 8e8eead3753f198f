"""Whole runs on a GPU."""

import re

import pytest
import torch

from tests.support import plain, tiny
from tests.support.ranks import column, train

CUDA = {"DS_ACCELERATOR": "cuda"}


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
    assert re.search("packed, (flash-attn|torch-flash) attention", output) and "Fused kernels: Llama" in output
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
