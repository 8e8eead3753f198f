"""An export has the source's dtypes, unless they would round the training away."""

import json

import pytest
import torch

from tests.model.test_accounting import edit_config, rewrite
from tests.model.test_adapters import adapter
from tests.support import plain, tiny
from tests.support.ranks import train, zerotune


def in_bf16(folder, but=()):
    """The tensors whose names have one of these words are in fp32, with values that bf16 cannot tell apart."""

    def change(weights):
        exact = {name: 1 + 1e-3 * torch.rand_like(one) for name, one in weights.items() if any(map(name.count, but))}
        return {name: tensor.bfloat16() for name, tensor in weights.items()} | exact

    return edit_config(rewrite(folder, change), dtype="bfloat16")


def dtypes(weights):
    return {name: tensor.dtype for name, tensor in weights.items()}


@pytest.mark.parametrize(
    "changes", [{"learning_rate": 1e-12}, {"trainable": "lm_head"}, {"lora_r": 2, "lora_targets": "q_proj"}]
)
def test_fp32_tensors_of_a_bf16_model_keep_their_bits(flags, tmp_path, changes):
    source = in_bf16(tiny.save(tmp_path / "model", "qwen3_moe"), but=("layernorm", "mlp.gate."))
    train(**flags | {"model_name": source, "precision": "bf16", "max_steps": 2, "learning_rate": 0.02} | changes)
    zerotune("export", flags["output_dir"], tmp_path / "export", merge=True)
    before, after = plain.weights(source), plain.weights(tmp_path / "export")
    assert dtypes(after) == dtypes(before)
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    expected = changes.get("trainable") or changes.get("lora_targets")
    assert changed == {name for name in before if expected and expected in name}
    assert json.loads((tmp_path / "export" / "config.json").read_text())["dtype"] == "bfloat16"


def test_frozen_fp32_experts_keep_their_bits_in_a_bf16_run(flags, tmp_path):
    source = tiny.save(tmp_path / "model", "qwen3_moe")
    train(**flags | {"model_name": source, "precision": "bf16", "max_steps": 1}, trainable="q_proj")
    before, after = plain.weights(source), plain.weights(flags["output_dir"] / "final")
    assert dtypes(after) == dtypes(before)
    assert all(torch.equal(before[name], after[name]) != ("q_proj" in name) for name in before)


@pytest.mark.parametrize(("learning_rate", "dtype"), [(1e-5, torch.float32), (0.02, torch.bfloat16)])
def test_an_fp32_run_returns_to_the_sources_bf16_if_that_keeps_its_update(flags, tmp_path, learning_rate, dtype):
    source = in_bf16(tiny.save(tmp_path / "model"))
    output = train(1, **flags | {"model_name": source, "learning_rate": learning_rate})
    assert set(dtypes(plain.weights(flags["output_dir"] / "final")).values()) == {dtype}
    assert ("stored in float32" in output) == (dtype == torch.float32)


def test_a_bf16_run_says_how_to_export_an_update_that_its_own_weights_never_had(flags, tmp_path):
    source = in_bf16(tiny.save(tmp_path / "model"))
    output = train(1, **flags | {"model_name": source, "learning_rate": 1e-6, "precision": "bf16"})
    assert "`zerotune export --dtype fp32` has the optimizer's exact ones" in output
    zerotune("export", flags["output_dir"], tmp_path / "exact", dtype="fp32")
    before, exact = plain.weights(source), plain.weights(tmp_path / "exact")
    for name, tensor in plain.weights(flags["output_dir"] / "final").items():
        assert torch.equal(tensor, exact[name].bfloat16()) and not torch.equal(before[name].float(), exact[name])


def test_a_merge_of_a_runs_adapter_says_that_it_trained_on_4_bits(flags, tmp_path):
    train(1, **flags | {"lora_r": 2, "load_in_4bit": True, "max_steps": 1})
    for source in ("step_1", "final"):
        assert "trained on 4-bit" in zerotune("export", flags["output_dir"] / source, tmp_path / source, merge=True)


@pytest.mark.parametrize(("scale", "chosen"), [(1e-3, None), (1e-3, "bf16"), (1.0, None)])
def test_a_merge_keeps_a_small_update_unless_the_user_chose_the_dtype(tmp_path, scale, chosen):
    source, merged = in_bf16(tiny.save(tmp_path / "model", num_hidden_layers=6)), tmp_path / "merged"
    stored = adapter(tmp_path / "adapter", source)
    rewrite(stored, lambda weights: {name: one * (scale if "lora_B" in name else 1) for name, one in weights.items()})
    output = zerotune("export", stored, merged, merge=True, dtype=chosen)

    before, factors = plain.weights(source), plain.weights(stored)
    after = plain.AutoModelForCausalLM.from_pretrained(merged).state_dict()  # The config decides the dtype.
    errors = []
    for name in (name for name in before if "proj" in name):
        down, up = (factors[f"base_model.model.{name.removesuffix('weight')}lora_{side}.weight"] for side in "AB")
        update = 5 / 3 * up @ down
        errors.append((after[name].float() - before[name].float() - update).norm() / update.norm())
    assert (max(errors) < 0.02) == (chosen is None)
    is_widened = scale < 1 and not chosen
    for name, tensor in plain.weights(merged).items():
        assert tensor.dtype == (torch.float32 if is_widened and "proj" in name else torch.bfloat16)
    assert ("stored in float32" in output, "--dtype fp32 would keep it" in output) == (is_widened, bool(chosen))
