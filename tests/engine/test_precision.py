"""Half precision on CPU ranks."""

import re

import pytest
import torch

from tests.support import plain, tiny
from tests.support.ranks import Launch, column, command, metrics, train, words


@pytest.mark.parametrize("name", ["zero3", "zero2", "zero3_offload"])
def test_fp16_with_loss_scaling_follows_fp32(flags, config, name):
    flags |= {"precision": "fp16", "micro_batch_tokens": 30}
    train(**flags | {"deepspeed_config": config(name, fp16={"initial_scale_power": 10})})
    folder = flags["model_name"]
    expected = plain.train(plain.load(folder), plain.sft(folder), tiny.rows("single", 11), flags)
    plain.assert_same_steps(flags["output_dir"], expected, tolerance=5e-3)


@pytest.mark.parametrize("name", ["zero3", "zero2"])
def test_a_step_that_overflows_is_skipped_and_a_resume_keeps_the_lowered_scale(flags, config, tmp_path, name):
    """Every step has the same rows, so the steps that are applied must be plain PyTorch's first steps."""
    flags |= {"precision": "fp16", "batch_size": 11, "max_steps": 10}
    flags |= {"deepspeed_config": config(name, fp16={"initial_scale_power": 21, "hysteresis": 1})}
    output = train(**flags)
    norms, losses = column(flags["output_dir"], "grad_norm"), column(flags["output_dir"], "loss")
    applied = [step for step, norm in enumerate(norms) if norm is not None]
    assert applied[0] >= 3 and len(applied) >= 3 and "overflow" in output
    assert all(losses[step + 1] == losses[step] for step in range(9) if step not in applied)

    folder = flags["model_name"]
    expected = plain.train(plain.load(folder), plain.sft(folder), tiny.rows("single", 11), flags)
    for ours, theirs in zip((losses, norms), expected, strict=True):
        assert [ours[step] for step in applied] == pytest.approx(theirs[: len(applied)], rel=5e-3)

    for steps in (2, 10):
        train(**flags | {"max_steps": steps, "output_dir": tmp_path / "resumed"})
    assert [line["grad_norm"] for line in metrics(tmp_path / "resumed")] == norms
    resumed, unbroken = (plain.weights(run / "final") for run in (tmp_path / "resumed", flags["output_dir"]))
    plain.assert_same_weights(resumed, unbroken, tolerance=0)


def train_and_print_rotary_frequencies(line):
    def report(module, _):
        if hasattr(module, "inv_freq") and not module.inv_freq.is_meta:
            print(f"frequencies {module.inv_freq.tolist()}\n", end="")

    torch.nn.modules.module.register_module_forward_pre_hook(report)
    command(line)


@pytest.mark.parametrize(
    "changes",
    [{}, {"deepspeed_config": "zero2"}, {"random_init": True}, {"lora_r": 2, "load_in_4bit": True}],
    ids=["zero3", "zero2", "random", "qlora"],
)
def test_rotary_frequencies_stay_in_fp32_in_a_bf16_run(flags, tmp_path, changes):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
    flags |= {"model_name": tiny.save(tmp_path / "model", "qwen3", **sizes), "precision": "bf16", "max_steps": 1}
    result = Launch(train_and_print_rotary_frequencies, words(**flags | changes)).finish()
    exact = plain.load(flags["model_name"]).model.rotary_emb.inv_freq
    assert result.statuses == [0, 0] and exact.bfloat16().tolist() != exact.tolist()
    assert set(re.findall(r"frequencies (\[.*\])", result.output)) == {str(exact.tolist())}
