"""A checkpoint or an adapter gives the model that was stored, or is refused by the name of a tensor."""

import json
import random
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import save_file
from transformers import AutoModelForSequenceClassification

from tests.checkpoint.runs import begun_by_second_release
from tests.model.test_adapters import IDS, adapter
from tests.support import plain, tiny
from tests.support.ranks import Launch, column, train, zerotune

ROWS = tiny.rows("single", 11)[:5]
"""Those of the first step."""


def rewrite(folder, change):
    [file] = folder.glob("*.safetensors")
    weights = {name: tensor.clone() for name, tensor in plain.weights(folder).items()}
    save_file(change(weights), file, {"format": "pt"})
    return folder


def edit_config(folder, name="config.json", **changes):
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))
    return folder


def loss_of(model, tokenizer):
    return plain.sft(tokenizer)(model, ROWS).item()


def damaged(weights, rng):
    """Rename, drop, add, reshape or retype one tensor."""
    key = rng.choice(sorted(weights))
    tensor, kind = weights[key], rng.choice(["rename", "drop", "add", "reshape", "retype"])
    other_names = [
        key.replace(".0.", ".7.").replace(".1.", ".9."),
        key.replace("experts.", "experts.1"),
        key.replace("weight", "bias"),
        key.partition(".")[2],
        key.replace("model.", "model._orig_mod.", 1),
        f"mtp.{key}",
        f"{key}_scale_inv",
        "lm_head.bias",
    ]
    new_name = rng.choice([name for name in other_names if name not in weights])
    if kind in ("rename", "drop"):
        del weights[key]
    if kind in ("rename", "add"):
        weights[new_name] = tensor if kind == "rename" else torch.randn_like(tensor)
    if kind == "reshape":
        reshaped = [tensor[None], tensor[:-1], tensor.reshape(-1, 1), tensor.reshape(tensor.shape[::-1]), tensor[:0]]
        weights[key] = rng.choice(reshaped).clone()
    if kind == "retype":
        types = [torch.float64, torch.bfloat16, torch.int8, torch.int64, torch.bool, torch.float8_e4m3fn]
        weights[key] = tensor.to(rng.choice(types))
    return weights


def load_each(cases, expected):
    """Load every case whole and under ZeRO-3, as a run does."""
    from zerotune.data.tokenizer import load_tokenizer
    from zerotune.distributed.parameters import gathered
    from zerotune.distributed.startup import join
    from zerotune.errors import UserError
    from zerotune.model.loading.load import load_config, load_model
    from zerotune.options.resolved import ModelSpec

    device = join().device
    specs = [ModelSpec(str(model), stored_lora=stored and str(stored)) for model, stored in cases]
    tokenizer = load_tokenizer(specs[0])
    for index, spec in enumerate(specs):
        zero = {"zero_optimization": {"stage": 3 * (index % 2)}, "train_micro_batch_size_per_gpu": 1}
        try:
            model, _ = load_model(load_config(spec), spec, tokenizer, device, torch.float32, zero)
        except UserError as error:
            assert "do not fit its config:" in str(error) or "does not fit" in str(error), error
            print("refused")
            continue
        with gathered(model.parameters()), torch.no_grad():
            torch.testing.assert_close(model.eval()(IDS).logits, expected, msg=f"{spec} loads as another model")
        print("right")


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("llama", None),
        ("gpt2", None),
        ("qwen3_moe", None),
        ("llama", {"modules_to_save": ["norm"]}),
        ("qwen2", {"use_dora": True, "bias": "all"}),
    ],
)
def test_a_damaged_file_gives_the_sources_logits_or_is_refused(tmp_path, family, lora):
    def in_bf16(weights):  # Retyping to bf16 then loses nothing.
        return {name: tensor.bfloat16().float() for name, tensor in weights.items()}

    base = valid = rewrite(tiny.save(tmp_path / "model", family), in_bf16)
    source = plain.load(base)
    if lora:
        valid = rewrite(adapter(tmp_path / "adapter", base, **lora), in_bf16)
        source = PeftModel.from_pretrained(source, valid)
    rng, folders = random.Random(f"{family} {lora}"), [valid, valid]
    for index in range(40):
        folders.append(rewrite(shutil.copytree(valid, tmp_path / f"case_{index}"), lambda all: damaged(all, rng)))
    cases = [(base, folder) if lora else (folder, None) for folder in folders]
    result = Launch(load_each, cases, source(IDS).logits.detach(), ranks=1).finish()
    outcomes = [line for line in result.output.splitlines() if line in ("right", "refused")]
    assert result.statuses == [0] and len(outcomes) == len(cases), result.output
    assert outcomes[:2] == ["right", "right"] and outcomes.count("refused") > 20


def test_a_config_that_leaves_out_stored_tensors_is_refused_by_name(flags, tmp_path):
    model = edit_config(tiny.save(tmp_path / "model", attention_bias=True), attention_bias=False, num_hidden_layers=1)
    output = train(**flags | {"model_name": model}, status=2)
    assert output.count("without a place in the model: model.layers.0.self_attn.k_proj.bias") == 1
    train(1, **flags | {"model_name": model, "max_steps": 1}, ignore_tensors=r"bias$|layers\.1\.")
    assert plain.weights(flags["output_dir"] / "final").keys() == plain.weights(model).keys()


@pytest.mark.parametrize("changes", [{}, {"deepspeed_config": "zero2"}, {"lora_r": 2, "shard_frozen_weights": "true"}])
def test_a_stored_head_is_kept_although_the_config_ties_it(flags, tmp_path, changes):
    model = edit_config(tiny.save(tmp_path / "model", tie_word_embeddings=False), tie_word_embeddings=True)
    flags |= changes | {"model_name": model, "max_steps": 1, "learning_rate": 1e-12}
    train(**flags)
    zerotune("export", flags["output_dir"], tmp_path / "export", merge=True)
    expected = loss_of(plain.load(model), model)
    assert column(flags["output_dir"], "loss") == pytest.approx([expected], rel=1e-5)
    assert loss_of(plain.load(tmp_path / "export"), model) == pytest.approx(expected, rel=1e-5)
    assert not json.loads((tmp_path / "export" / "config.json").read_text())["tie_word_embeddings"]


def test_a_run_under_the_earlier_rules_loads_what_it_began_with(flags, tmp_path):
    """They dropped stray biases and, under ZeRO-3, a head that the config ties. They also grew the embeddings."""
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    model = tiny.save(
        tmp_path / "model", words=tokenizer, vocabulary=340, tie_word_embeddings=False, attention_bias=True
    )
    edit_config(model, tie_word_embeddings=True, attention_bias=False)
    flags |= {"model_name": model, "max_steps": 1, "lora_r": 2}
    begun_by_second_release(flags)
    train(1, output_dir=flags["output_dir"], deepspeed_config=flags["deepspeed_config"])
    expected = plain.load(model)
    expected.resize_token_embeddings(341, mean_resizing=False)
    expected.lm_head.weight = weight = expected.get_input_embeddings().weight
    weight.data[340] = weight[:340].mean(0)
    assert column(flags["output_dir"], "loss") == pytest.approx([loss_of(expected, model)], rel=1e-5)


def test_only_a_model_that_learns_to_score_gets_a_new_head(flags, files, llama, tmp_path):
    scorer = tmp_path / "scorer"
    AutoModelForSequenceClassification.from_pretrained(llama, num_labels=1).save_pretrained(scorer)
    tiny.tokenizer().save_pretrained(scorer)
    rewrite(scorer, lambda weights: {name.replace("score", "value_head"): one for name, one in weights.items()})
    headless = adapter(tmp_path / "adapter", llama)
    edit_config(headless, "adapter_config.json", task_type="SEQ_CLS")
    for changes in (
        {"objective": "ppo", "reward_model": scorer},
        {"objective": "grpo", "reward_model": scorer},
        {"objective": "ppo", "reward_model": headless},
        {"objective": "reward", "model_name": scorer, "dataset_name": files["pair"]},
    ):
        output = train(1, **flags | changes, status=2)
        assert "missing from the file" in output and "score.weight" in output
    assert "score.weight" in zerotune("evaluate", llama, objective="reward", eval_dataset=files["pair"], status=2)


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
BLOCKS = FP8 | {"weight_block_size": [16, 16]}
COMPRESSED = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "config_groups": {"group_0": {"weights": {"strategy": "block", "block_structure": [16, 16]}}},
}


def in_fp8(folder, suffix, described, block, width=50):
    """Returns the values that the checkpoint stands for."""
    values, stored = plain.weights(tiny.save(folder, intermediate_size=width)), {}
    for name, weight in values.items():
        stored[name] = weight.clone()
        if "mlp" in name:
            scales = 2.0 ** -torch.randint(
                6, 10, [-(-size // step) for size, step in zip(weight.shape, block, strict=True)]
            )
            spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
            spread = spread[: weight.shape[0], : weight.shape[1]]
            stored[name], stored[name.removesuffix("weight") + suffix] = (
                (weight / spread).to(torch.float8_e4m3fn),
                scales,
            )
            values[name] = stored[name].float() * spread
    values = {name: tensor.clone() for name, tensor in values.items()}
    rewrite(edit_config(folder, **{"quantization_config": described} if described else {}), lambda _: stored)
    return values


def loaded_weights(folder):
    from zerotune.model.loading.load import load_base, load_config
    from zerotune.options.resolved import ModelSpec

    spec = ModelSpec(str(folder))
    return dict(load_base(load_config(spec), spec, torch.device("cpu"), torch.float32, None)[0].named_parameters())


@pytest.mark.parametrize(
    ("suffix", "described", "block", "width"),
    [
        ("weight_scale_inv", BLOCKS, (16, 16), 50),
        ("scale", BLOCKS, (16, 16), 50),
        ("qscale_weight", BLOCKS, (16, 16), 50),
        ("weight_scale_inv", FP8, (128, 128), 160),
        ("weight_scale_inv", BLOCKS, (1, 8), 48),
        ("weight_scale", COMPRESSED, (16, 16), 50),
        ("weight_scale", COMPRESSED, (1, 64), 50),
    ],
)
def test_fp8_weights_get_the_scales_of_their_blocks(tmp_path, suffix, described, block, width):
    expected = in_fp8(tmp_path, suffix, described, block, width)
    plain.assert_same_weights(loaded_weights(tmp_path), expected, 0)


@pytest.mark.parametrize(
    ("suffix", "described", "block", "problem"),
    [
        ("weight_scale_inv", None, (16, 16), "needs scales: model.layers.0.mlp.down_proj.weight"),
        ("unheard_of", BLOCKS, (16, 16), "needs scales: model.layers.0.mlp.down_proj.weight"),
        (
            "weight_scale_inv",
            BLOCKS,
            (8, 8),
            "do not fit the block size: model.layers.0.mlp.down_proj.weight_scale_inv",
        ),
    ],
)
def test_fp8_weights_without_fitting_scales_are_refused(tmp_path, suffix, described, block, problem):
    from zerotune import UserError

    in_fp8(tmp_path, suffix, described, block)
    with pytest.raises(UserError, match=problem):
        loaded_weights(tmp_path)
