"""Every CUDA path, once. `--gpu-tests-on-cpu` runs these tests' own logic where there is no GPU."""

import copy
import json
import math
import os
import re

import pytest
import torch
from peft import PeftModel

from tests.model import sweep
from tests.model.test_adapters import adapter
from tests.support import families, plain, tiny, trees
from tests.support.ranks import Launch, column, command, train, words, zerotune
from tests.support.stuck import stuck_in

pytestmark = pytest.mark.gpu
ON_GPU = torch.cuda.is_available()
RANKS = min(2, torch.cuda.device_count()) if ON_GPU else 2
DEVICE = {"DS_ACCELERATOR": "cuda" if ON_GPU else "cpu"}


def run(flags, ranks=RANKS):
    return train(ranks, environment=DEVICE, **flags)


def assert_follows_plain_pytorch(flags, kind="single", rows=None):
    folder = flags["model_name"]
    model = plain.load(folder)
    if start := flags.get("load_lora_from"):
        model = PeftModel.from_pretrained(model, start, is_trainable=True)
    loss = plain.sft(folder) if kind == "single" else plain.dpo(folder, copy.deepcopy(model))
    plain.assert_follows(flags, model, loss, rows or tiny.rows(kind, 11), tolerance=0.05 if kind == "single" else 0.1)


def assert_follows_another_run(flags, other, **tolerances):
    """The losses, and each tensor's update in the last step."""
    flags = flags | {"checkpoint_steps": 1}
    run(flags)
    train(1, **flags | other)
    assert column(flags["output_dir"], "loss") == pytest.approx(column(other["output_dir"], "loss"), **tolerances)
    plain.assert_same_updates(*(plain.last_updates(one["output_dir"]) for one in (flags, other)))


def on_the_cpu(tmp_path):
    return {"precision": "fp32", "kernels": "off", "output_dir": tmp_path / "cpu"}


@pytest.fixture
def flags(flags):
    return flags | {"micro_batch_tokens": 45, "precision": "auto" if ON_GPU else "bf16", "kernels": "off"}


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("single", "zero3"),
        ("pair", "zero3"),
        ("single", "zero2"),
        ("single", "zero3_offload"),
        ("single", "zero3_offload_params"),
    ],
)
def test_a_run_follows_plain_pytorch_and_resumes(flags, files, config, kind, name):
    flags |= {"dataset_name": files[kind], "deepspeed_config": config(name)}
    output = run(flags | {"max_steps": 2}) + run(flags, ranks=1)
    assert_follows_plain_pytorch(flags, kind)
    if ON_GPU:
        assert "gradient checkpointing on 0 of 2" in output
        assert re.search(r"packed, (flash-attn\S*|torch-flash) attention", output) or "fp16" in output


@pytest.mark.parametrize(
    ("family", "kind", "has_lora", "changes"),
    [
        ("llama", "single", True, {}),
        ("llama", "pair", True, {"shard_frozen_weights": "true", "gradient_checkpointing": "all"}),
        ("qwen3", "single", False, {}),
        ("gemma2", "pair", False, {"layout": "padded"}),
    ],
    ids=["lora", "sharded lora", "qk norms", "soft-capping"],
)
def test_the_fused_kernels_follow_plain_pytorch(flags, files, tmp_path, family, kind, has_lora, changes):
    folder = tiny.save(tmp_path / "model", family)
    flags |= changes | {"model_name": folder, "dataset_name": files[kind], "deepspeed_config": "zero3"}
    flags |= {"kernels": "compiled", "load_lora_from": adapter(tmp_path / "adapter", folder) if has_lora else None}
    output = run(flags)
    assert "linear layers: fused-linear; norms and gates: fused-layers; loss head: fused-head" in output
    assert_follows_plain_pytorch(flags, kind)


def test_kernels_are_timed_once_and_a_resume_keeps_them(flags, tmp_path, llama):
    flags |= {"kernels": "auto", "load_lora_from": adapter(tmp_path / "adapter", llama)}
    records = []
    for steps in (2, 4):
        train(
            RANKS, environment=DEVICE | {"ZEROTUNE_CACHE": str(tmp_path / str(steps))}, **flags | {"max_steps": steps}
        )
        records.append(json.loads((flags["output_dir"] / "run.json").read_text())["kernel_choices"])
    assert records[0] == records[1] and all(bool(choice["seconds"]) == ON_GPU for choice in records[0].values())
    assert_follows_plain_pytorch(flags)


@pytest.mark.parametrize("lora_r", [0, 4])
def test_fp8_stays_near_bf16(flags, tmp_path, lora_r):
    if ON_GPU and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no fp8")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "initializer_range": 0.05}
    flags |= {"model_name": families.save(tmp_path / "model", "llama", **sizes), "lora_r": lora_r, "max_steps": 2}
    flags |= {
        "tokenizer_name": tmp_path / "model" / "tokenizer",
        "fp8": True,
        "kernels": "compiled" if ON_GPU else "off",
    }
    assert_follows_another_run(flags, on_the_cpu(tmp_path) | {"fp8": None}, rel=0.03)


@pytest.mark.parametrize(
    "changes",
    [
        {"precision": "fp32"},
        {"attention": "sdpa", "gradient_checkpointing": "all"},
        {"layout": "padded"},
    ],
    ids=["fp32", "sdpa-checkpointed", "padded"],
)
def test_other_settings_follow_plain_pytorch(flags, changes):
    run(flags | changes)
    assert_follows_plain_pytorch(flags)


def test_fp16_follows_plain_pytorch(flags, config):
    run(flags | {"precision": "fp16", "deepspeed_config": config(fp16={"initial_scale_power": 8})})
    assert_follows_plain_pytorch(flags)


@pytest.mark.parametrize("family", ["mistral", "gemma2", "qwen3_moe", "lfm2"])
def test_windows_soft_caps_experts_and_state_follow_plain_pytorch(flags, tmp_path, family):
    flags |= {"model_name": tiny.save(tmp_path / "model", family), "router_loss_weight": 0, "max_steps": 2}
    run(flags)
    assert_follows_plain_pytorch(flags)


@pytest.mark.parametrize("attention", ["auto", "sdpa"])
@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_a_prefix_tree_follows_plain_pytorch(flags, tmp_path, family, attention):
    folder, rows = tiny.save(tmp_path / "model", family), trees.rows("single", 14, seed=0)
    rows = [row | {"prompt": "the cat sees a dog " * 30 + "\n" + row["prompt"]} for row in rows]  # Two GPUs divide it.
    flags |= {"model_name": folder, "dataset_name": tiny.write_jsonl(tmp_path / "rows.jsonl", rows), "batch_size": 14}
    flags |= {"micro_batch_tokens": None, "attention": attention, "router_loss_weight": 0, "max_steps": 2}
    assert "is not used" not in run(flags)
    assert column(flags["output_dir"], "computed_tokens")[0] < 0.7 * column(flags["output_dir"], "tokens")[0]
    assert_follows_plain_pytorch(flags, rows=rows)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4", "nemotron_h"])
def test_a_current_family_takes_the_steps_of_the_cpu(flags, tmp_path, family):
    families.save(tmp_path / "model", family, initializer_range=0.02)
    # Large weights magnify rounding, and so do large attention logits, which Gemma 4 does not scale down.
    model = families.load(tmp_path / "model", family)
    for name, parameter in model.named_parameters():
        parameter.data *= 0.25 if "q_norm" in name else 1
    model.save_pretrained(tmp_path / "model")
    flags = sweep.flags_for(tmp_path) | {"objective": "sft", "layout": "packed", "precision": flags["precision"]}
    assert_follows_another_run(flags | {"kernels": "compiled" if ON_GPU else "off"}, on_the_cpu(tmp_path), rel=0.03)


def test_4bit_experts_take_the_steps_of_the_cpu(flags, tmp_path):
    pytest.importorskip("bitsandbytes")
    flags |= {"model_name": families.save(tmp_path / "model", "qwen3_moe", moe_intermediate_size=64), "lora_r": 4}
    flags |= {"tokenizer_name": tmp_path / "model" / "tokenizer", "max_steps": 2}
    assert_follows_another_run(flags | {"load_in_4bit": True}, on_the_cpu(tmp_path), rel=0.05)


def test_a_run_that_takes_no_step_fails_that_comparison(flags, tmp_path):
    with pytest.raises(AssertionError, match="the update of"):
        assert_follows_another_run(
            flags | {"learning_rate": 0, "max_steps": 2}, on_the_cpu(tmp_path) | {"learning_rate": 1e-3}, rel=0.1
        )


@pytest.mark.parametrize("objective", ["kto", "reward", "ppo"])
def test_an_objective_takes_the_steps_of_the_cpu(flags, files, tmp_path, objective):
    flags |= {"dataset_name": files["pair"], "objective": objective, "max_steps": 2}
    assert_follows_another_run(flags, on_the_cpu(tmp_path), rel=0.05, abs=0.03)


@pytest.mark.parametrize("on_policy", [False, True])
def test_distillation_takes_the_steps_of_the_cpu(flags, tmp_path, on_policy):
    flags |= {"teacher_model": tiny.save(tmp_path / "teacher", "qwen3"), "max_steps": 2}
    flags |= {"on_policy": True, "max_completion_length": 8, "num_generations": 8} if on_policy else {}
    assert_follows_another_run(flags, on_the_cpu(tmp_path), rel=0.1)


@pytest.mark.parametrize("lora_r", [0, 4])
def test_grpo_raises_the_reward_and_resumes(flags, tmp_path, lora_r):
    (file := tmp_path / "my.py").write_text("def low(completion_ids):\n    return [-ids[0] for ids in completion_ids]")
    flags |= {"reward_funcs": f"{file}:low", "max_completion_length": 3, "beta": 0.01, "lora_r": lora_r}
    flags |= {
        "learning_rate": 0.02,
        "micro_batch_tokens": 400,
        "num_generations": 32,
        "max_steps": 12,
    }
    run(flags | {"max_steps": 6})
    run(flags, ranks=1)
    rewards, divergences = (column(flags["output_dir"], name) for name in ("reward", "kl"))
    assert divergences[0] < 0.01 < divergences[-1]
    if not lora_r:  # An adapter leaves the head as it is, and a tiny random head can hardly prefer any token.
        assert rewards[-1] > 0.8 * rewards[0]


def test_lora_with_added_tokens_evaluates_samples_and_merges(flags, files, tmp_path):
    flags |= {"lora_r": 8, "objective": "csft", "dataset_name": files["labelled"], "learning_rate": 0.01}
    run(flags | {"eval_dataset": files["labelled"], "sample_prompts": files["pair"], "sample_max_new_tokens": 3})
    before, after = column(flags["output_dir"], "eval_loss")
    assert after < before
    assert len((flags["output_dir"] / "samples" / "samples_epoch_0.jsonl").read_text().splitlines()) == 11
    zerotune("export", flags["output_dir"], tmp_path / "merged", merge=True, environment=DEVICE)
    assert len(plain.load(tmp_path / "merged").get_input_embeddings().weight) == 342


def test_qlora_with_8bit_adam_learns_and_resumes(flags, files, tmp_path):
    pytest.importorskip("bitsandbytes")
    flags |= {"model_name": tiny.save(tmp_path / "model", hidden_size=64, intermediate_size=128, head_dim=16)}
    flags |= {"dataset_name": files["pair"], "lora_r": 8, "load_in_4bit": True, "optimizer": "adamw_8bit"}
    for steps in (2, 4):
        run(flags | {"learning_rate": 0.01, "max_steps": steps})
    losses = column(flags["output_dir"], "loss")
    assert losses[0] == pytest.approx(math.log(2), abs=0.02) and losses[3] < 0.6


@pytest.mark.parametrize("optimizer", ["adamw", "adamw_8bit"])
def test_a_pinned_snapshot_holds_the_weights_of_its_own_step(flags, tmp_path, optimizer):
    """Step 1 is written while step 2 trains, and must equal a run that ends there and streams its state."""
    if optimizer == "adamw_8bit":
        pytest.importorskip("bitsandbytes")
    flags |= {"optimizer": optimizer, "attention": "sdpa", "precision": "fp32"}
    run(flags | {"max_steps": 2, "checkpoint_steps": 1})
    run(flags | {"max_steps": 1, "output_dir": tmp_path / "streamed"})
    zerotune("export", flags["output_dir"] / "step_1", tmp_path / "first")
    plain.assert_same_weights(plain.weights(tmp_path / "first"), plain.weights(tmp_path / "streamed" / "final"))


def test_a_signal_is_acted_on_while_a_rank_waits_in_a_collective(flags, tmp_path):
    launch = Launch(stuck_in, "step", tmp_path / "stuck", words(**flags), 0.1, ranks=RANKS, environment=DEVICE)
    assert launch.wait_for((tmp_path / "stuck").exists)
    launch.processes[0].terminate()
    assert launch.finish(60).statuses == [75] * RANKS
    assert f"Resuming from {flags['output_dir']}/step_3" in run(flags)
    assert_follows_plain_pytorch(flags)


def test_the_benchmark_and_the_profile_see_the_device(flags):
    output = run(flags | {"bench_start": 1, "bench_steps": 3, "profile_start": 2, "profile_steps": 2})
    bench = json.loads((flags["output_dir"] / "bench.json").read_text())
    assert 0 < bench["peak_memory_bytes"] <= bench["reserved_memory_bytes"] and bench["phase_seconds"]["backward"] > 0
    assert ("GPU idle" in output) == ON_GPU and float(re.search(r"\noptimizer +([\d.]+)%", output)[1]) > 0
    trace = (flags["output_dir"] / "trace.json").read_text()
    assert ('"cat": "kernel"' in trace) == ON_GPU


def exhaust_the_device(flags):
    import zerotune

    class Greedy(zerotune.Hook):
        def before_step(self, step):
            torch.empty(1 << 45, device=DEVICE["DS_ACCELERATOR"])

    with pytest.raises(zerotune.ZerotuneError, match="out of memory.*Try "):
        zerotune.train(**flags, hooks=[Greedy()])


def test_running_out_of_memory_is_explained(flags):
    result = Launch(exhaust_the_device, flags, ranks=1, environment=DEVICE).finish()
    assert result.statuses == [0], result.output


def failing_in_step_3(line):
    """The second rank fails before its backward pass, and leaves the first inside a collective."""
    from zerotune.distributed.zero_engine import ZeroEngine
    from zerotune.hooks.base import Hooks

    def run_out_of_memory(*_):
        raise torch.OutOfMemoryError("out of memory")

    def before_step(_, step):
        if step == 3 and os.environ["RANK"] == "1":
            ZeroEngine.backward = run_out_of_memory

    Hooks.before_step = before_step
    command(line)


@pytest.mark.skipif(RANKS < 2, reason="needs two GPUs")
def test_a_rank_that_fails_before_the_first_save_costs_no_finished_step(flags):
    launch = Launch(failing_in_step_3, words(**flags), environment=DEVICE)
    assert launch.wait_for((flags["output_dir"] / "step_2").exists) or (flags["output_dir"] / "step_2").exists()
    for process in launch.processes:  # The first rank may be left to NCCL's watchdog.
        process.kill()
    launch.finish()
    assert "Resuming" in run(flags)


@pytest.mark.parametrize("kernels", ["off", "compiled"])
def test_tiles_offloading_and_divided_rows(flags, kernels):
    flags |= {"mlp_tile_tokens": 7, "activation_offloading": True, "sequence_parallel": RANKS, "kernels": kernels}
    assert "activations are offloaded" in run(flags)
    assert_follows_plain_pytorch(flags)
