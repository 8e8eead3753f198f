"""The families that people fine-tune most are packed, exact on two ranks, and exported whole."""

import json

import pytest
import torch
from peft import PeftConfig, get_peft_model
from safetensors.torch import save_file

from tests.model import sweep
from tests.support import families, plain
from tests.support.ranks import column, train, zerotune

ONE_OF_EACH_KIND = ["qwen3_5", "qwen3_5_moe", "gemma4", "llama4", "lfm2_moe", "nemotron_h", "gpt_oss", "qwen4_exp"]
OTHERS = [
    *("qwen3_next", "qwen3_vl", "qwen2_5_vl", "gemma3", "mistral3", "lfm2", "granitemoehybrid", "falcon_h1"),
    *("qwen4", "qwen4_moe", "qwen3_5_text", "qwen3_5_moe_text", "gemma3_text", "gemma4_text", "llama4_text"),
    *("ministral3", "qwen4_text", "qwen4_moe_text", "qwen4_exp_text"),
]


def each_family(quick):
    """Runs a test for every family. All but the `quick` ones are slow tests."""
    slow = [pytest.param(name, marks=pytest.mark.slow) for name in (*ONE_OF_EACH_KIND, *OTHERS) if name not in quick]
    return pytest.mark.parametrize("family", [*quick, *slow])


def start(tmp_path, config, family, **changes):
    families.save(tmp_path / "model", family, **changes)
    return sweep.flags_for(tmp_path) | {"deepspeed_config": config(), "layout": "packed"}


@each_family(quick=["qwen3_5_moe", "gemma4", "llama4", "lfm2_moe", "gpt_oss", "qwen4_exp"])
def test_in_full(tmp_path, config, family):
    output = train(**start(tmp_path, config, family))
    sweep.assert_exact(tmp_path, family)
    assert ("Computed for each" in output) == family.startswith(("qwen4_exp", "qwen4_moe"))
    assert column(tmp_path / "run", "computed_tokens")[0] < column(tmp_path / "run", "tokens")[0]


def random_adapter(tmp_path, family, exported):
    """The adapter that a run has made, on the source's own class and with every gradient non-zero."""
    config = PeftConfig.from_pretrained(exported)
    config.lora_dropout, ours = 0.0, plain.weights(exported)
    get_peft_model(families.load(tmp_path / "model", family), config).save_pretrained(tmp_path / "adapter")
    assert plain.weights(tmp_path / "adapter").keys() == ours.keys()
    torch.manual_seed(0)
    weights = {name: 0.05 * torch.randn_like(tensor) for name, tensor in ours.items()}
    save_file(weights, tmp_path / "adapter" / "adapter_model.safetensors")
    return tmp_path / "adapter"


@each_family(quick=["nemotron_h"])
def test_with_lora(tmp_path, config, family):
    flags = start(tmp_path, config, family)
    train(1, **flags | {"output_dir": tmp_path / "new", "max_steps": 1}, lora_r=3, lora_dropout=0.1)
    adapter = random_adapter(tmp_path, family, tmp_path / "new" / "final")
    train(**flags, load_lora_from=adapter, shard_frozen_weights="true")
    trained, untrained = sweep.assert_exact(tmp_path, family, adapter)
    zerotune("export", tmp_path / "run", tmp_path / "merged", merge=True)
    sweep.assert_whole(tmp_path / "merged", tmp_path / "model")
    sweep.assert_same_outputs(families.load(tmp_path / "merged", family), trained, untrained)


def test_an_indexer_that_leaves_keys_out_runs_for_each_sequence(tmp_path, config):
    output = train(**start(tmp_path, config, "qwen4_text", indexer_budget=48), gradient_checkpointing="none")
    assert "without prefix sharing: sparse attention" in output
    sweep.assert_exact(tmp_path, "qwen4_text")


def test_a_recurrent_layer_of_an_unknown_kind_runs_for_each_sequence(tmp_path, config):
    assert "without prefix sharing: JambaMambaMixer" in train(**start(tmp_path, config, "jamba"))
    sweep.assert_exact(tmp_path, "jamba")


@pytest.mark.parametrize(
    ("family", "result"),
    [
        pytest.param("mamba", "Padded", marks=pytest.mark.slow),
        ("mamba2", "Packed"),
        pytest.param("gpt2", "Packed", marks=pytest.mark.slow),
        pytest.param("bloom", "Padded", marks=pytest.mark.slow),
        ("deepseek_v3", "Packed"),
        pytest.param("qwen3_5", "Packed", marks=pytest.mark.slow),
        ("recurrent_gemma", "Packed, with some modules"),
        ("bart", "Padded"),
        ("xlnet", "Refused"),
    ],
)
def test_each_structural_kind_trains_resumes_and_samples_on_the_shipped_config(family, result):
    """No attention, learned positions, ALiBi, latent attention, a hybrid with towers, state in modules, an encoder."""
    groups, details = sweep.outcome(family)
    assert groups[0].startswith(result), details


def test_the_plan_knows_layers_that_differ(tmp_path, files, llama):
    families.AutoConfig.for_model("gemma4_text").save_pretrained(tmp_path)
    flags = {"model_name": tmp_path, "tokenizer_name": llama, "dataset_name": files["single"], "gpu": "h100"}
    assert json.loads(zerotune("plan", json=True, **flags).splitlines()[-1])["layout"] == "packed"
