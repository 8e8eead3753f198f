"""What an adapter goes on in MoEs and hybrids, and experts in 4 bits."""

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import LoraConfig, PeftModel, get_peft_model

from tests.model import sweep
from tests.model.test_current_families import random_adapter
from tests.support import families, plain, tiny
from tests.support.ranks import column, train, zerotune

USUAL = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
ATTENTION = "q_proj ({0}), k_proj ({0}), v_proj ({0}), o_proj ({0})"


@pytest.mark.parametrize(
    ("family", "targets", "adapted"),
    [
        ("gpt_oss", None, ATTENTION.format(4) + ", experts.down_proj (4), experts.gate_up_proj (4)"),
        ("qwen3_moe", ["gate_proj"], "experts.gate_up_proj (4)"),
        ("qwen3_moe", ["v_proj", "gate"], "v_proj (4), gate.weight (4)"),
        (
            "nemotron_h",
            USUAL,
            "experts.down_proj (1), experts.up_proj (1), up_proj (2), down_proj (2), " + ATTENTION.format(1),
        ),
    ],
)
def test_the_run_says_what_it_adapts_and_dropout_works(tmp_path, family, targets, adapted):
    families.save(tmp_path / "model", family)
    flags = sweep.flags_for(tmp_path) | {"lora_r": 2, "lora_targets": targets, "learning_rate": 0.01}
    output = train(1, **flags, lora_dropout=0.5)
    assert f"Adapter: LoRA on {adapted}\n" in output
    assert ("has no gate_proj" in output) == (family == "nemotron_h")
    train(1, **flags | {"output_dir": tmp_path / "without"})
    assert column(tmp_path / "run", "grad_norm")[0] != pytest.approx(
        column(tmp_path / "without", "grad_norm")[0], rel=1e-2
    )
    model = PeftModel.from_pretrained(families.load(tmp_path / "model", family), tmp_path / "run" / "final")
    assert all(tensor.any() for name, tensor in model.named_parameters() if "lora_B" in name)


def in_4_bits(model):
    """The plain model with the values that NF4 leaves of its layers' linear modules and experts."""
    layers = model.get_decoder()
    for name, module in layers.named_modules():
        for key, weight in module.named_parameters(recurse=False):
            if (type(module) is torch.nn.Linear and key == "weight" and "layers" in name) or (
                weight.dim() == 3 and name.endswith("experts")
            ):
                weight.data = dequantize_4bit(*quantize_4bit(weight.data, compress_statistics=True, quant_type="nf4"))
    return model


@pytest.mark.parametrize(
    ("family", "checkpointing"), [("qwen3_5_moe", "all"), ("gpt_oss", "none"), ("llama4_text", "all")]
)
@pytest.mark.slow
def test_qlora_quantizes_the_experts_and_equals_peft_on_the_same_values(tmp_path, config, family, checkpointing):
    families.save(tmp_path / "model", family)
    flags = sweep.flags_for(tmp_path) | {"load_in_4bit": True, "deepspeed_config": config()}
    assert "quantizes only" not in train(1, **flags | {"output_dir": tmp_path / "new", "max_steps": 1}, lora_r=3)
    adapter = random_adapter(tmp_path, family, tmp_path / "new" / "final")
    train(**flags, load_lora_from=adapter, gradient_checkpointing=checkpointing, shard_frozen_weights="true")
    model, reference = (
        PeftModel.from_pretrained(in_4_bits(families.load(tmp_path / "model", family)), adapter, is_trainable=True)
        for _ in range(2)
    )
    expected = plain.train(model, plain.dpo(tmp_path / "model" / "tokenizer", reference), sweep.ROWS, sweep.STEPS)
    plain.assert_same_steps(tmp_path / "run", expected, tolerance=2e-3)


def test_an_adapter_that_was_made_on_the_text_class_or_with_the_towers_is_loaded_whole(tmp_path):
    source, rows = families.save(tmp_path / "model", "qwen3_5"), tiny.rows("single", 4)
    flags = sweep.flags_for(tmp_path) | {"dataset_name": tiny.write_jsonl(tmp_path / "single.jsonl", rows)}
    for name, base in {"text": plain.load(source), "towers": families.load(source, "qwen3_5")}.items():
        model = get_peft_model(base, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
        model.save_pretrained(adapter := tmp_path / name)
        train(1, **flags | {"output_dir": (run := tmp_path / f"run_{name}")}, load_lora_from=adapter)
        assert column(run, "loss")[0] == pytest.approx(
            plain.sft(source / "tokenizer")(model, rows[:3]).item(), rel=1e-4
        )
        assert plain.weights(run / "final").keys() == plain.weights(adapter).keys()
        zerotune("export", run, tmp_path / f"merged_{name}", merge=True)
