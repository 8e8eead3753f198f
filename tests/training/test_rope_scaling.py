"""Runs with --rope_scaling, against plain transformers on a model whose config was scaled by hand."""

import csv
import json
import math
import re

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.inference.server import runs
from tests.support import plain, tiny
from tests.support.ranks import column, train, zerotune
from tests.support.servers import Vllm
from tests.training.test_chat_runs import talk
from zerotune.inference import other_models
from zerotune.options.resolved import ModelSpec

YARN = '{"type": "yarn", "factor": 8}'
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    """Most rows are longer than its context."""
    return tiny.save(tmp_path_factory.mktemp("short"), max_position_embeddings=8)


@pytest.fixture(scope="module")
def by_hand(tmp_path_factory):
    """The same weights."""
    rope = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8}
    return tiny.save(tmp_path_factory.mktemp("by_hand"), max_position_embeddings=64, rope_parameters=rope)


@pytest.fixture
def scaled(flags, short):
    return flags | {"model_name": short, "rope_scaling": YARN}


def assert_same_logits(ours, theirs):
    ids = torch.arange(6, 56)[None]
    with torch.no_grad():
        torch.testing.assert_close(ours(input_ids=ids).logits, theirs(input_ids=ids).logits, atol=2e-3, rtol=0)


def eval_losses(*targets, output, **flags):
    zerotune("evaluate", *targets, output=output, **flags)
    with output.open() as file:
        return [float(row["eval_loss"]) for row in csv.DictReader(file)]


def test_a_run_and_its_export_equal_plain_training_of_the_scaled_model(scaled, by_hand):
    output = train(**scaled)
    assert "Context: 64 tokens with yarn scaling by 8. The model's own is 8 tokens with no RoPE scaling" in output
    model = plain.load(by_hand)
    plain.assert_follows(scaled, model, plain.sft(by_hand), tiny.rows("single", 11))
    assert_same_logits(plain.load(scaled["output_dir"] / "final"), model)
    assert json.loads((scaled["output_dir"] / "run.json").read_text())["options"]["max_length"] == 64


@slow
def test_plan_and_preview_take_the_longer_context(scaled):
    for command in ("plan", "preview"):
        assert "--rope_scaling extends that" in zerotune(command, **scaled | {"rope_scaling": None})
        output = zerotune(command, **scaled)
        assert "Context: 64 tokens" in output and "dropped" not in output and "truncated" not in output
    assert "no key facter" in zerotune("plan", status=2, **scaled | {"rope_scaling": '{"facter": 2}'})


@slow
def test_a_run_resumes_without_the_flag_and_not_with_another(scaled, by_hand):
    train(**scaled | {"max_steps": 2})
    other = '{"type": "yarn", "factor": 16}'
    assert "--rope_scaling: was" in zerotune("train", status=2, **scaled | {"rope_scaling": other})
    assert "Resuming" in train(**scaled | {"rope_scaling": None})
    expected = plain.train(plain.load(by_hand), plain.sft(by_hand), tiny.rows("single", 11), scaled)
    plain.assert_same_steps(scaled["output_dir"], expected)


@slow
@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_a_scaling_that_follows_the_length_trains_each_example_as_a_new_model_would(scaled, short, kind):
    rope = {"rope_type": kind, "factor": 8.0}
    if kind == "longrope":
        rope |= {"short_factor": [1.0] * 4, "long_factor": [1.0, 2.0, 4.0, 8.0], "original_max_position_embeddings": 8}
    train(**scaled | {"rope_scaling": json.dumps(rope)})
    model = tiny.model(max_position_embeddings=8 if kind == "dynamic" else 64, rope_parameters=rope)
    rotary = type(model.model.rotary_emb)
    model.model.rotary_emb.forward = lambda *args, **kwargs: rotary(model.config)(*args, **kwargs)
    plain.assert_follows(scaled, model, plain.sft(short), tiny.rows("single", 11))


@slow
@pytest.mark.parametrize("names_reference", [False, True])
def test_the_reference_is_the_starting_model_as_scaled(scaled, short, by_hand, files, tmp_path, names_reference):
    scaled |= {"dataset_name": files["pair"], "eval_dataset": files["pair"], "eval_fraction": None}
    train(**scaled, ref_model=short if names_reference else None)
    run = scaled["output_dir"]
    plain.assert_follows(scaled, plain.load(by_hand), plain.dpo(by_hand), tiny.rows("pair", 11))
    last = column(run, "eval_loss")[-1]
    assert eval_losses(run, output=tmp_path / "a.csv") == pytest.approx([math.log(2), last], rel=1e-4)
    assert eval_losses(run / "final", output=tmp_path / "b.csv") == pytest.approx([last], rel=1e-4)


def test_only_a_reference_with_the_same_rope_settings_is_scaled(short, by_hand, llama, tmp_path):
    tiny.model("gpt2").config.save_pretrained(tmp_path)
    trained = ModelSpec(str(short), rope_scaling=json.loads(YARN))
    specs = [other_models._scaled_alike(ModelSpec(str(name)), trained) for name in (short, by_hand, llama, tmp_path)]
    assert [bool(spec.rope_scaling) for spec in specs] == [True, True, False, False]


@slow
def test_a_teacher_keeps_its_own_config(scaled, short, by_hand, tmp_path):
    output = train(1, **scaled, teacher_model=short)
    assert "was made for (see --max_length)" in output
    unscaled = {"model_name": by_hand, "rope_scaling": None, "output_dir": tmp_path / "by_hand"}
    train(1, **scaled | unscaled, teacher_model=short)
    losses = column(scaled["output_dir"], "loss")
    assert losses == pytest.approx(column(tmp_path / "by_hand", "loss")) and losses[0] > 1e-3


@slow
def test_an_adapter_carries_the_scaling_to_every_command_and_its_card_loads_it(scaled, short, by_hand, files, tmp_path):
    start = tmp_path / "start"
    torch.manual_seed(0)
    config = LoraConfig(r=4, init_lora_weights=False, target_modules=["q_proj", "v_proj"])
    model = get_peft_model(plain.load(by_hand), config)
    model.save_pretrained(start)
    scaled |= {"load_lora_from": start, "eval_dataset": files["single"], "eval_fraction": None}
    train(**scaled)
    run = scaled["output_dir"]
    plain.assert_follows(scaled, model, plain.sft(by_hand), tiny.rows("single", 11))

    code = re.search(r"```python\n(.*?)```", (run / "final/README.md").read_text(), re.DOTALL)[1]
    variables = {"BASE": str(short), "ADAPTER": str(run / "final")}
    exec(code, variables)
    assert_same_logits(variables["model"], model)
    for source in ("step_4", "final"):
        merged = tmp_path / f"merged_{source}"
        zerotune("export", run / source, merged, merge=True, dtype="fp32")
        assert_same_logits(plain.load(merged), model)
        assert not (merged / "rope_config.json").exists()

    last = column(run, "eval_loss")[-1]
    losses = eval_losses(run / "final", output=tmp_path / "a.csv", eval_dataset=files["single"])
    assert losses == pytest.approx([last], rel=1e-4)
    answers = [talk("the cat\n", name, "--temperature", 0, "--max_new_tokens", 9) for name in (run, merged)]
    assert "longer than the model's" not in answers[0] and answers[0].endswith(answers[1])

    again = tmp_path / "again"
    changes = {"model_name": run / "final", "load_lora_from": None, "rope_scaling": None, "output_dir": again}
    train(1, **scaled | changes | {"max_steps": 1})
    assert column(again, "eval_loss")[0] == pytest.approx(last, rel=1e-4)
    assert (again / "final/rope_config.json").read_bytes() == (run / "final/rope_config.json").read_bytes()


@slow
def test_the_built_in_sampler_and_a_scaled_server_have_the_policy_and_another_server_is_told_how(
    scaled, short, by_hand, tmp_path
):
    scaled |= runs.data_and_reward(tmp_path) | {"batch_size": 3, "max_steps": 1, "lora_r": 2}
    with Vllm(short, context_length=8) as server:
        output = zerotune("train", status=2, **scaled, sampler_url=server.url)
    assert re.search(r"""--hf-overrides '\{"rope_parameters": .*"yarn".*"max_position_embeddings": 64""", output)
    with Vllm(by_hand, context_length=64) as server:
        assert "no sign" not in train(1, **scaled, sampler_url=server.url)
    assert column(scaled["output_dir"], "sampler_mismatch")[0] < 1e-4
    train(1, **scaled | {"output_dir": tmp_path / "built_in"})
    assert column(tmp_path / "built_in", "sampler_mismatch")[0] < 1e-4
