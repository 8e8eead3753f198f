"""Checkpoints that are stored quantized train, and are exported as plain tensors."""

import json

import pytest
import torch
from peft import PeftModel
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, FineGrainedFP8Config, Mxfp4Config

from tests.model.test_adapters import adapter
from tests.support import plain, tiny
from tests.support.ranks import column, train, zerotune

WIDE = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}


def rewrite(folder, weights, quantization):
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))


def mxfp4(folder):
    """Returns the model as transformers dequantizes it."""
    weights = {name: tensor.clone() for name, tensor in plain.weights(tiny.save(folder, "gpt_oss", **WIDE)).items()}
    for name in [name for name, tensor in weights.items() if tensor.dim() == 3]:
        experts, inputs, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.randint(120, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
    rewrite(folder, weights, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    return AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=Mxfp4Config(dequantize=True), dtype=torch.float32
    )


def fp8(folder):
    weights = {name: tensor.clone() for name, tensor in plain.weights(tiny.save(folder, "qwen3_moe", **WIDE)).items()}
    for name in [name for name in weights if name.endswith("proj.weight")]:
        weights[f"{name}_scale_inv"] = 0.005 + 0.01 * torch.rand(*(size // 16 for size in weights[name].shape))
        weights[name] = (100 * weights[name]).to(torch.float8_e4m3fn)
    rewrite(folder, weights, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]})
    config = FineGrainedFP8Config(dequantize=True, weight_block_size=(16, 16))
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, dtype=torch.float32)


def bnb(folder):
    whole = tiny.save(folder.with_name("whole"), **WIDE)
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    model = AutoModelForCausalLM.from_pretrained(whole, quantization_config=config, dtype=torch.float32)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return model.dequantize(torch.float32)


def plain_copy(model, tmp_path):
    """A checkpoint of the dequantized values that has never been quantized."""
    folder = tmp_path / "plain"
    vars(model.config).pop("quantization_config", None)
    copy = AutoModelForCausalLM.from_config(model.config)
    copy.load_state_dict(model.state_dict())
    copy.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("make", [mxfp4, fp8, bnb])
@pytest.mark.parametrize("with_lora", [pytest.param(False, marks=pytest.mark.slow), True])
def test_it_trains_as_its_dequantized_values_do(flags, tmp_path, make, with_lora):
    values = plain_copy(make(source := tmp_path / "model"), tmp_path)
    model, run = plain.load(values), flags["output_dir"]
    if with_lora:
        flags["load_lora_from"] = adapter(tmp_path / "adapter", values, target_modules=["q_proj", "o_proj"])
        model = PeftModel.from_pretrained(model, flags["load_lora_from"], is_trainable=True)
    output = train(**flags | {"model_name": source, "router_loss_weight": 0}, shard_frozen_weights="true")
    assert ("dequantized as it loads" in output) != (make is bnb and with_lora)
    plain.assert_same_steps(run, plain.train(model, plain.sft(values), tiny.rows("single", 11), flags), 3e-4)
    zerotune("export", run, export := tmp_path / "export", merge=with_lora)
    assert plain.weights(export).keys() == plain.weights(values).keys()
    trained = model.merge_and_unload() if with_lora else model
    plain.assert_same_weights(plain.load(export).state_dict(), trained.state_dict(), 1e-3)


def test_mxfp4_can_be_quantized_again_for_qlora(flags, tmp_path):
    values = plain_copy(mxfp4(source := tmp_path / "model"), tmp_path)
    flags |= {"lora_r": 2, "load_in_4bit": True, "max_steps": 2, "precision": "bf16"}
    train(**flags | {"model_name": source})
    train(**flags | {"model_name": values, "output_dir": tmp_path / "from_plain"})
    assert column(flags["output_dir"], "loss") == column(tmp_path / "from_plain", "loss")


def test_another_format_is_refused_by_name(flags, tmp_path):
    source = tiny.save(tmp_path / "model")
    rewrite(source, {"a": torch.zeros(1)}, {"quant_method": "awq"})
    assert "is stored quantized with awq" in train(1, **flags | {"model_name": source}, status=2)
