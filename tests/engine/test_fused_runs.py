"""Whole runs on the fused kernels and the shipped config: each tensor's update is that of plain PyTorch and peft."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from tests.checkpoint.runs import assert_same_run
from tests.model.test_adapters import adapter
from tests.objectives.test_grpo import ROWS as PROMPTS
from tests.objectives.test_grpo import grpo, plain_grpo, sampled, talker  # noqa: F401
from tests.support import plain, tiny
from tests.support.ranks import Launch, column, command, train, train_uncompiled, words, zerotune
from zerotune.model.structure.quantized import nf4_config

FUSED = {"linear layers": "fused-linear", "norms and gates": "fused-layers", "loss head": "fused-head"}
SHIPPED = {"deepspeed_config": "zero3", "kernels": "compiled", "micro_batch_tokens": 30}
WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
"""Sizes that 4-bit and fp8 weights can have."""
# Ranks, the flags, and the ZeRO stage that must result with LoRA.
PLACEMENTS = {
    "one rank": (1, {"gradient_checkpointing": "none"}, 1),
    "whole": (2, {"gradient_checkpointing": 1}, 1),
    "sharded": (2, {"gradient_checkpointing": 1, "shard_frozen_weights": "true"}, 3),
}


def record_of(flags):
    return json.loads((flags["output_dir"] / "run.json").read_text())


def run_fused(flags, placement, has_lora):
    ranks, changes, stage = PLACEMENTS[placement]
    assert "is not used" not in train_uncompiled(ranks, **flags | SHIPPED | changes)
    assert record_of(flags)["model"]["kernels"].items() >= FUSED.items()
    assert record_of(flags)["deepspeed"]["zero_optimization"]["stage"] == (stage if has_lora else 3)


def starting_model(folder, start):
    return PeftModel.from_pretrained(plain.load(folder), start, is_trainable=True) if start else plain.load(folder)


@pytest.mark.parametrize("kind", [pytest.param("single", marks=pytest.mark.slow), "pair"])
@pytest.mark.parametrize(
    ("has_lora", "placement"), [*((True, name) for name in PLACEMENTS), (False, "one rank"), (False, "sharded")]
)
def test_sft_and_dpo(flags, files, tmp_path, kind, has_lora, placement):
    folder = tiny.save(tmp_path / "model", "qwen3" if kind == "single" else "gemma2")
    start = adapter(tmp_path / "adapter", folder) if has_lora else None
    flags |= {"model_name": folder, "dataset_name": files[kind], "load_lora_from": start}
    run_fused(flags, placement, has_lora)
    loss = plain.sft(folder) if kind == "single" else plain.dpo(folder, starting_model(folder, start))
    plain.assert_follows(flags, starting_model(folder, start), loss, tiny.rows(kind, 11))


@pytest.mark.parametrize(("has_lora", "placement"), [*((True, name) for name in PLACEMENTS), (False, "sharded")])
def test_grpo(grpo, talker, tmp_path, has_lora, placement):  # noqa: F811
    start = adapter(tmp_path / "adapter", talker) if has_lora else None
    options = {"beta": 0.3, "temperature": 0.7}
    flags = grpo | options | {"load_lora_from": start}
    run_fused(flags, placement, has_lora)
    loss = plain_grpo(sampled(), starting_model(talker, start), options)
    plain.assert_follows(flags, starting_model(talker, start), loss, PROMPTS, tolerance=1e-3)


@pytest.mark.parametrize("placement", ["whole", "sharded"])
def test_qlora(flags, tmp_path, placement):
    folder = tiny.save(tmp_path / "model", "qwen2", **WIDE)
    flags |= {"model_name": folder, "load_lora_from": adapter(tmp_path / "adapter", folder), "load_in_4bit": True}
    run_fused(flags, placement, has_lora=True)
    base = AutoModelForCausalLM.from_pretrained(folder, quantization_config=nf4_config(torch.float32), device_map="cpu")
    model = PeftModel.from_pretrained(base, flags["load_lora_from"], is_trainable=True).train()
    plain.assert_follows(flags, model, plain.sft(folder), tiny.rows("single", 11))


def test_the_comparison_of_updates_fails_if_the_optimizer_does_nothing(flags, llama):
    """In half precision, the tolerance for the losses alone would let this pass."""
    train(1, **flags | {"learning_rate": 0, "max_steps": 1})
    with pytest.raises(AssertionError, match="the update of"):
        plain.assert_follows(
            flags | {"max_steps": 1}, plain.load(llama), plain.sft(llama), tiny.rows("single", 11), 0.1
        )


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_with_whole_weights(flags, config, llama, tmp_path, precision):
    flags |= {"load_lora_from": adapter(tmp_path / "adapter", llama), "precision": precision}
    flags |= SHIPPED | {"deepspeed_config": config(fp16={"initial_scale_power": 8})}
    output = train_uncompiled(2, **flags)
    assert "ZeRO-1" in output and "Virtual Memory" not in output
    model = starting_model(llama, flags["load_lora_from"])
    plain.assert_follows(flags, model, plain.sft(llama), tiny.rows("single", 11), tolerance=0.05)


def test_dropout_gives_the_steps_of_pefts_own_forward(flags, tmp_path):
    flags |= {"lora_r": 4, "lora_dropout": 0.3, "learning_rate": 0.02, "gradient_checkpointing": 1}
    assert "fused-linear" in train(**flags | {"output_dir": tmp_path / "fused"})
    assert "fused-linear" not in train(**flags, kernels="off")
    assert_same_run(tmp_path / "fused", flags["output_dir"], 1e-4)


@pytest.mark.parametrize(
    "changes",
    [
        {"lora_r": 4, "lora_dropout": 0.1, "precision": "bf16"},
        {"lora_r": 4, "lora_dropout": 0.1, "load_in_4bit": True, "shard_frozen_weights": "true", "fp8": True},
        pytest.param({"objective": "dpo"}, marks=pytest.mark.slow),
    ],
    ids=["lora", "sharded qlora in fp8", "dpo in full"],
)
def test_a_resume_is_bit_identical(flags, files, tmp_path, changes):
    flags |= SHIPPED | changes | {"model_name": tiny.save(tmp_path / "model", **WIDE), "dataset_name": files["pair"]}
    flags["objective"] = changes.get("objective", "sft")
    train_uncompiled(2, **flags | {"output_dir": tmp_path / "unbroken"})
    train_uncompiled(2, **flags | {"max_steps": 2})
    assert "Resuming from" in train_uncompiled(2, **flags)
    assert_same_run(flags["output_dir"], tmp_path / "unbroken", 0)


def test_grpo_resumes_bit_identically(grpo, tmp_path):  # noqa: F811
    flags = grpo | SHIPPED | {"lora_r": 2, "beta": 0.1}
    train_uncompiled(2, **flags | {"output_dir": tmp_path / "unbroken"})
    for steps in (2, 3):
        train_uncompiled(2, **flags | {"max_steps": steps})
    assert_same_run(flags["output_dir"], tmp_path / "unbroken", 0)


@pytest.mark.parametrize("has_lora", [True, False])
def test_fp8_stays_near_the_exact_run_on_any_packing(flags, tmp_path, has_lora):
    folder = tiny.save(tmp_path / "model", **WIDE)
    start = adapter(tmp_path / "adapter", folder) if has_lora else None
    flags |= {"model_name": folder, "load_lora_from": start, "fp8": True, "max_steps": 1, "deepspeed_config": "zero3"}
    assert "fp32 with fp8 matmuls" in train(2, **flags, micro_batch_tokens=20)
    train(1, **flags | {"output_dir": tmp_path / "one"}, kernels="off", prefix_sharing=False)
    losses, norms = plain.train(starting_model(folder, start), plain.sft(folder), tiny.rows("single", 11), flags)
    assert 1e-5 < abs(column(flags["output_dir"], "loss")[0] / losses[0] - 1) < 0.03
    assert column(flags["output_dir"], "grad_norm") == pytest.approx(norms, rel=0.1)
    assert column(flags["output_dir"], "loss") == pytest.approx(column(tmp_path / "one", "loss"), rel=1e-4)
    assert "--fp8: was True, is now False" in zerotune("train", status=2, **flags | {"fp8": "false", "max_steps": 2})


def counting_graphs(line):
    from torch._dynamo.utils import counters

    from zerotune.hooks.base import Hooks

    def before_step(_, step):
        print(f"graphs {counters['stats']['unique_graphs']} breaks {len(counters['graph_break'])}\n", end="")

    Hooks.before_step = before_step
    command(line)


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler on a CPU")
def test_compiled_kernels_are_exact_compile_only_at_the_start_and_resume_bit_identically(flags, llama, tmp_path):
    flags |= SHIPPED | {"load_lora_from": adapter(tmp_path / "adapter", llama), "gradient_checkpointing": 1}
    result = Launch(counting_graphs, words(**flags)).finish(600)
    assert result.statuses == [0, 0] and "is not used" not in result.output, result.output
    plain.assert_follows(
        flags, starting_model(llama, flags["load_lora_from"]), plain.sft(llama), tiny.rows("single", 11)
    )
    counts = [line.split() for line in result.output.splitlines() if line.startswith("graphs")]
    assert len(counts) == 8 and int(counts[0][1]) >= 10 and counts[0][3] == "0"
    assert all(count == counts[-1] for count in counts[2:])

    for steps in (2, 4):
        train(**flags | {"max_steps": steps, "output_dir": tmp_path / "resumed"})
    assert_same_run(tmp_path / "resumed", flags["output_dir"], 0)


def without_a_compiler(line):
    torch._inductor.config.cpp.cxx = ("no-such-compiler",)
    torch._inductor.config.force_disable_caches = True
    command(line)


def test_without_a_compiler_each_kernel_costs_one_notice_and_the_files_name_what_ran(flags):
    flags |= {"kernels": "compiled", "bench_start": 1, "bench_steps": 3}
    result = Launch(without_a_compiler, words(**flags), ranks=1).finish()
    assert result.statuses == [0] and result.output.count("kernel is not used, because it does not run here") == 2
    losses, _ = plain.train(
        plain.load(flags["model_name"]), plain.sft(flags["model_name"]), tiny.rows("single", 11), flags
    )
    assert column(flags["output_dir"], "loss") == pytest.approx(losses, rel=1e-4)
    expected = {
        "attention": "sdpa",
        "linear layers": "fused-linear",
        "norms and gates": "pytorch",
        "loss head": "pytorch",
    }
    assert json.loads((flags["output_dir"] / "bench.json").read_text())["kernels"] == expected
    assert "linear layers: fused-linear; norms and gates: pytorch" in (flags["output_dir"] / "report.html").read_text()
