"""A frozen model that fits stays whole on each rank. Where weights are sharded, ZeRO-3 keeps its trace."""

import re

import pytest

from tests.checkpoint.runs import assert_same_run
from tests.support import tiny
from tests.support.ranks import Launch, command, train, words, zerotune


def counting_gathers(line):
    """Prints the models whose forward passes have gathered any weight."""
    from zerotune.distributed import cpu_speed, parameters
    from zerotune.engine.runner import Runner

    forward, all_gather, gathered, sharded = Runner.forward, cpu_speed.all_gather, [0], {}

    def counted(output_tensor, **kwargs):
        gathered[0] += output_tensor.numel()
        return all_gather(output_tensor, **kwargs)

    def watched(runner, *args):
        before = gathered[0]
        outputs = forward(runner, *args)
        role = "trained" if runner.model.trainable else "other"
        sharded[role] = sharded.get(role, 0) + gathered[0] - before
        assert (sharded[role] > 0) == any(map(parameters.is_sharded, runner.model.parameters()))
        return outputs

    Runner.forward, cpu_speed.all_gather = watched, counted
    command(line)
    print(f"gathered by {sorted(role for role, count in sharded.items() if count)} of {len(sharded)}\n", end="")


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"lora_r": 2}, []),
        ({"trainable": "mlp"}, []),
        ({"lora_r": 2, "deepspeed_config": "zero3_offload"}, []),
        ({}, ["trained"]),
        ({"lora_r": 2, "shard_frozen_weights": "true"}, ["other", "trained"]),
    ],
)
def test_only_what_trains_in_full_is_gathered(flags, files, llama, changes, expected):
    flags |= {"deepspeed_config": "zero3", "dataset_name": files["pair"], "ref_model": llama, "max_steps": 2}
    result = Launch(counting_gathers, words(**flags | changes)).finish()
    assert result.output.count(f"gathered by {expected} of 2") == 2, result.output


@pytest.mark.parametrize("changes", [{}, {"random_init": True}, {"load_in_4bit": True}], ids=str)
@pytest.mark.slow
def test_a_run_resumes_whether_or_not_its_base_is_sharded(flags, tmp_path, changes):
    folder = tiny.save(tmp_path / "model", hidden_size=64, intermediate_size=128, head_dim=16)
    flags |= changes | {"model_name": folder, "lora_r": 2, "learning_rate": 0.01}
    train(**flags | {"output_dir": tmp_path / "unbroken"})
    assert "ZeRO-3" in train(**flags | {"max_steps": 2}, shard_frozen_weights="true")
    assert "ZeRO-1" in train(**flags | {"max_steps": 3})
    train(**flags, shard_frozen_weights="true")
    assert_same_run(flags["output_dir"], tmp_path / "unbroken", 1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shard_frozen_weights": "true", "deepspeed_config": "zero2"}, "needs ZeRO stage 3"),
        ({"shard_frozen_weights": "false", "deepspeed_config": "zero3_offload_params"}, "with offload_param"),
        ({"shard_frozen_weights": "maybe"}, "'auto', 'true' or 'false'"),
        ({"disable_kernels": ["fused-head", "liger"]}, "--disable_kernels liger is unknown"),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, changes, message):
    assert message in zerotune("train", status=2, **flags | changes, lora_r=2)


def logging_the_trace(line):
    """One word for each training pass: whether ZeRO-3 still had a complete trace after its backward pass."""
    from zerotune.distributed.zero_engine import ZeroEngine

    backward, states = ZeroEngine.backward, []

    def logged(engine, loss):
        backward(engine, loss)
        states.append("kept" if engine._coordinator().is_complete_trace() else "none")

    ZeroEngine.backward = logged
    command(line)
    print(f"traces: {' '.join(states)}\n", end="")


@pytest.mark.parametrize("objective", ["kto", "ppo", "grpo"])
def test_passes_without_gradients_do_not_cost_the_prefetch_trace(flags, files, config, tmp_path, objective):
    flags |= {"objective": objective, "dataset_name": files["labelled"], "max_steps": 4, "batch_size": 2}
    flags["deepspeed_config"] = config(zero={"stage3_allgather_sequential": False})
    if objective == "grpo":
        (file := tmp_path / "my.py").write_text("def first(completion_ids):\n    return [i[0] for i in completion_ids]")
        flags |= {"reward_funcs": f"{file}:first", "max_completion_length": 3, "beta": 0.1, "lora_r": 2}
        flags |= {"dataset_name": files["single"], "shard_frozen_weights": "true"}
    result = Launch(logging_the_trace, words(**flags)).finish()
    assert re.findall("traces: (.*)", result.output) == ["none kept kept kept"] * 2, result.output
