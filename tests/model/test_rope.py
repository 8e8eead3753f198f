"""The config that --rope_scaling gives a model, against what transformers makes of the same values."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import families, tiny
from zerotune import console
from zerotune.errors import UserError
from zerotune.model.description import write_config
from zerotune.model.loading.load import check_positions, load_base, load_config, positions
from zerotune.model.rope.config import entries, settings_of
from zerotune.options.resolved import ModelSpec

ORIGINAL = "original_max_position_embeddings"
LENGTH = "max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4}
LINEAR = {"rope_type": "linear", "factor": 4}
LONGROPE = {"rope_type": "longrope", "factor": 4, "short_factor": [1, 1, 1.5, 2], "long_factor": [1, 2, 3, 4]}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, ORIGINAL: 8192, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# The RoPE settings of these are in the format of transformers 4, as they are on the hub.
QWEN3 = {"model_type": "qwen3", LENGTH: 40960, "rope_theta": 1e6, "rope_scaling": None}
LLAMA31 = {"model_type": "llama", LENGTH: 131072, "rope_theta": 5e5, "rope_scaling": LLAMA3}
GEMMA3_TEXT = {"model_type": "gemma3_text", "rope_theta": 1e6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
GEMMA3 = {"model_type": "gemma3", "text_config": GEMMA3_TEXT | {"num_hidden_layers": 6}}
QWEN2_VL = {"model_type": "qwen2_vl", LENGTH: 32768, "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}
DEEPSEEK = {
    "model_type": "deepseek_v3",
    LENGTH: 163840,
    "rope_scaling": {"type": "yarn", "factor": 40, ORIGINAL: 4096, "mscale": 1.0, "mscale_all_dim": 1.0},
}
PHI3 = {"model_type": "phi3", "hidden_size": 256, LENGTH: 4096, ORIGINAL: 4096}
GPT_OSS = {"model_type": "gpt_oss"}
GEMMA4 = {"model_type": "gemma4_text"}


def stored(folder, config):
    (folder / "config.json").write_text(json.dumps({"num_hidden_layers": 6} | config))
    return str(folder)


def logits(model, length):
    with torch.no_grad():
        return model.eval()(input_ids=torch.arange(3, 3 + length)[None], use_cache=False).logits


@pytest.mark.parametrize(
    ("scaling", "by_hand", "length"),
    [
        ({"type": "linear", "factor": 4}, LINEAR, 64),
        ({"rope_type": "dynamic", "factor": 4}, {"rope_type": "dynamic", "factor": 4}, 16),
        (YARN, YARN | {ORIGINAL: 16}, 64),
        ({"rope_type": "yarn", LENGTH: 64, "beta_fast": 2}, YARN | {ORIGINAL: 16, "beta_fast": 2}, 64),
        (LONGROPE, LONGROPE | {ORIGINAL: 16}, 64),
        ({"rope_type": "llama3", "factor": 4}, LLAMA3 | {"factor": 4, ORIGINAL: 16}, 64),
        ({"rope_theta": 5000, LENGTH: 64}, {"rope_type": "default", "rope_theta": 5000}, 64),
    ],
)
def test_each_type_gives_the_logits_of_a_config_written_by_hand(tmp_path, scaling, by_hand, length):
    unscaled = tiny.model(max_position_embeddings=16, rope_theta=100.0)
    unscaled.save_pretrained(tmp_path)
    spec = ModelSpec(str(tmp_path), rope_scaling=scaling)
    config = load_config(spec)
    model, _ = load_base(config, spec, torch.device("cpu"), torch.float32, None)
    expected = tiny.model(max_position_embeddings=length, rope_parameters={"rope_theta": 100.0} | by_hand)
    assert positions(config) == 64
    logits(model, 60)  # A longer sequence before it must not change the next one's frequencies.
    torch.testing.assert_close(logits(model, 40), logits(expected, 40))
    assert not torch.allclose(logits(model, 40), logits(unscaled, 40), atol=1e-2)


@pytest.mark.parametrize(
    ("source", "scaling", "context", "expected"),
    [
        (QWEN3, {"type": "yarn", "factor": 4.0, ORIGINAL: 32768}, 131072, {"rope_type": "yarn", "rope_theta": 1e6}),
        (QWEN3, {"rope_theta": 5e6, LENGTH: 65536}, 65536, {"rope_type": "default", "rope_theta": 5e6}),
        (QWEN3, {"type": "dynamic", "factor": 2}, 81920, {"rope_type": "dynamic"}),
        (LLAMA31, {"factor": 16}, 262144, LLAMA3 | {"factor": 16}),
        (LLAMA31, YARN | {ORIGINAL: 131072, "replace": True}, 524288, YARN | {"low_freq_factor": None}),
        (GPT_OSS, {"rope_type": "yarn", "factor": 64}, 262144, {ORIGINAL: 4096, "truncate": False}),
        (DEEPSEEK, {"factor": 80}, 327680, {"factor": 80, "mscale_all_dim": 1.0}),
        (QWEN2_VL, YARN, 131072, YARN | {"mrope_section": [16, 24, 24]}),
        ({"model_type": "gpt_neox", "rotary_pct": 0.5}, LINEAR, 8192, {"partial_rotary_factor": 0.5}),
        (PHI3, LONGROPE | {ORIGINAL: 2048}, 8192, {ORIGINAL: 2048}),
        (GEMMA3, {"factor": 16}, 262144, {"rope_type": "linear", "factor": 16, "rope_theta": 1e6}),
        (GEMMA4, LINEAR, 524288, {"rope_type": "proportional", "factor": 4, "partial_rotary_factor": 0.25}),
    ],
)
def test_an_exported_config_has_the_scaling_in_its_sources_format(tmp_path, source, scaling, context, expected):
    (tmp_path / "export").mkdir()
    spec = ModelSpec(stored(tmp_path, source), rope_scaling=scaling)
    config = load_config(spec)
    export = stored(tmp_path / "export", source)
    write_config(tmp_path / "export", config, spec)

    exported = AutoConfig.from_pretrained(export)
    by_layer_type = entries(exported)
    entry = by_layer_type.get("full_attention") or by_layer_type[""]
    assert {key: entry.get(key) for key in expected} == expected and positions(exported) == context
    assert by_layer_type.get("sliding_attention") in (None, {"rope_type": "default", "rope_theta": 1e4})
    assert settings_of(exported) == settings_of(config)
    assert ("rope_parameters" in (tmp_path / "export/config.json").read_text()) == (source is GEMMA4)
    # One file of options may serve for SFT and then for DPO from its result.
    assert settings_of(load_config(ModelSpec(export, rope_scaling=scaling))) == settings_of(config)


def test_a_layer_type_can_be_named_and_is_exported_in_the_format_that_can_express_it(tmp_path):
    spec = ModelSpec(stored(tmp_path, GEMMA3_TEXT), rope_scaling={"sliding_attention": LINEAR})
    config = load_config(spec)
    write_config(tmp_path, config, spec)
    factors = {name: entry["factor"] for name, entry in entries(AutoConfig.from_pretrained(tmp_path)).items()}
    assert factors == {"sliding_attention": 4, "full_attention": 8}


@pytest.mark.parametrize(
    ("source", "scaling", "message"),
    [
        (QWEN3, {"rope_type": "ntk", "factor": 2}, "ntk is unknown. Choose one of .*yarn"),
        (QWEN3, {"factor": 2}, "needs a rope_type"),
        (QWEN3, {"rope_type": "yarn"}, "yarn needs a factor"),
        (QWEN3, YARN | {"type": "linear"}, "Keep one"),
        (QWEN3, YARN | {"facter": 2}, "no key facter"),
        (QWEN3, LINEAR | {"beta_fast": 2}, "linear has no key beta_fast"),
        (QWEN3, YARN | {"factor": 0.5}, "factor must be 1 or more"),
        (QWEN3, YARN | {"factor": "4"}, "factor must be a number"),
        (QWEN3, YARN | {"factor": float("nan")}, "factor must be a number"),
        (QWEN3, YARN | {"factor": 1e308}, "factor must be at most"),
        (QWEN3, YARN | {ORIGINAL: 1.5}, "whole number"),
        (QWEN3, YARN | {"beta_slow": 64}, "at least beta_slow"),
        (QWEN3, LONGROPE, "short_factor, with a number for each of the model's 64"),
        (QWEN3, {"rope_type": "dynamic", "factor": 2, LENGTH: 81920}, "Give only a factor"),
        (QWEN3, {"full_attention": YARN}, "one set for all layers"),
        (LLAMA31, YARN, 'llama3 scaling by 8, .*"factor": 16.*"replace": true'),
        (GPT_OSS, YARN, "would shorten its context.*the factor is 128"),
        (GEMMA4, YARN | {"replace": True}, "only with the rope_type linear"),
        ({"model_type": "ministral3"}, LINEAR | {"replace": True}, "scales its queries"),
        (PHI3, LINEAR, "cannot build .*longrope"),
        (PHI3, YARN, "longrope"),
        ({"model_type": "gpt2"}, YARN, "no rotary embeddings"),
        ({"model_type": "falcon", "alibi": True}, YARN, "no rotary embeddings"),
        ({"model_type": "granitemoehybrid"}, YARN, "no rotary embeddings"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_refused(tmp_path, source, scaling, message):
    with pytest.raises(UserError, match=f"^--rope_scaling: .*{message}"):
        load_config(ModelSpec(stored(tmp_path, source), rope_scaling=scaling))


@pytest.mark.parametrize("content", ["{", "[]", '{"vocab_size": 3}'])
def test_an_adapters_damaged_file_is_refused(tmp_path, llama, content):
    (tmp_path / "rope_config.json").write_text(content)
    with pytest.raises(UserError, match=r"rope_config\.json of the adapter"):
        load_config(ModelSpec(str(llama), stored_lora=str(tmp_path)))


def test_the_notice_of_a_long_sequence_names_the_flag_only_for_the_model_that_trains():
    with console.collecting_notices() as notices:
        for trains in (True, False):
            check_positions(AutoConfig.for_model("llama"), 5000, "m", trains=trains)
    assert ["--rope_scaling" in notice for notice in notices] == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "gemma4_text", "qwen3_5", "qwen2_5_vl", "deepseek_v3", "olmo3"])
def test_a_familys_scaled_model_is_the_one_that_its_export_loads_as(tmp_path, family):
    spec = ModelSpec(str(families.save(tmp_path, family)), rope_scaling=LINEAR)
    unscaled = families.load(tmp_path, family)
    config = load_config(spec)
    ours = families.auto_class(family).from_pretrained(tmp_path, config=config, attn_implementation="eager")
    write_config(tmp_path, config, spec)
    torch.testing.assert_close(logits(families.load(tmp_path, family), 20), logits(ours, 20))
    assert not torch.equal(logits(ours, 20), logits(unscaled, 20))


def test_dynamic_scaling_per_layer_type_forgets_a_longer_sequence(tmp_path):
    families.save(tmp_path, "gemma3_text", max_position_embeddings=16)
    spec = ModelSpec(str(tmp_path), rope_scaling={"rope_type": "dynamic", "factor": 4})
    model, _ = load_base(load_config(spec), spec, torch.device("cpu"), torch.float32, None)
    for length in (60, 40, 8, 16, 30):
        new = AutoModelForCausalLM.from_pretrained(tmp_path, config=load_config(spec))
        torch.testing.assert_close(logits(model, length), logits(new, length))
