"""An adapter that peft has saved continues at its own loss, and its exports keep all that it holds."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.model.test_accounting import ROWS, edit_config, loss_of, rewrite
from tests.model.test_adapters import adapter
from tests.support import families, plain, tiny
from tests.support.ranks import column, train, zerotune
from zerotune.model.structure.quantized import nf4_config

ENDS = ["embed_tokens", "lm_head"]
VARIANTS = {
    "dora": {"use_dora": True},
    "pissa": {"init_lora_weights": "pissa"},
    "olora": {"init_lora_weights": "olora"},
    "biases": {"bias": "all"},
    "changed embeddings": {"rows": 341, "embeddings": True},
    "added tokens": {"rows": 342, "tokens": 2},
    "shrunk to the tokenizer": {"rows": 340},
    "padded, in full": {"rows": 384, "tokens": 2, "modules_to_save": ENDS},
    "tied, in full": {"tied": True, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "tied rows": {"tied": True, "rows": 343, "tokens": 2, "trainable_token_indices": [340, 341]},
    "added rows": {"rows": 342, "tokens": 2, "trainable_token_indices": [340, 341]},
}


def trained_adapter(folder, base, rows=None, tokens=0, embeddings="auto", **config):
    torch.manual_seed(1)
    model, tokenizer = plain.load(base), tiny.tokenizer()
    tokenizer.add_tokens(["yes ", "the "][:tokens])
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
        for end in (model.get_input_embeddings(), model.get_output_embeddings()):
            end.weight.data += 0.1 * torch.randn_like(end.weight)
    model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM", **config))
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(folder, save_embedding_layers=embeddings)
    tokenizer.save_pretrained(folder)
    return model.eval()


SIMILAR_TO_OTHERS = ("olora", "changed embeddings", "shrunk to the tokenizer", "added rows", "tied rows")


@pytest.mark.parametrize(
    "variant", [pytest.param(name, marks=[pytest.mark.slow] * (name in SIMILAR_TO_OTHERS)) for name in VARIANTS]
)
def test_it_trains_resumes_and_merges_under_zero3_as_in_peft(flags, tmp_path, variant):
    changes, start, run = dict(VARIANTS[variant]), tmp_path / "adapter", flags["output_dir"]
    base = tiny.save(tmp_path / "base", "qwen2", tie_word_embeddings=changes.pop("tied", False))
    model = trained_adapter(start, base, **changes)
    first_loss = loss_of(model, start)
    flags |= {"model_name": start, "shard_frozen_weights": "true", "max_steps": 2}
    train(**flags | {"max_steps": 1})
    train(1, **flags | {"shard_frozen_weights": "auto"})
    plain.assert_same_steps(run, plain.train(model, plain.sft(start), tiny.rows("single", 11), flags))

    assert plain.weights(run / "final").keys() <= plain.weights(start).keys()
    zerotune("export", run / "final", tmp_path / "merged", merge=True)
    zerotune("export", start, tmp_path / "at_the_start", merge=True)
    assert loss_of(plain.load(tmp_path / "at_the_start"), tmp_path / "at_the_start") == pytest.approx(first_loss, 1e-5)
    resized = plain.load(base)
    resized.resize_token_embeddings(model.config.vocab_size)
    for exported in (plain.load(tmp_path / "merged"), PeftModel.from_pretrained(resized, run / "final")):
        assert loss_of(exported, start) == pytest.approx(loss_of(model, start), rel=1e-5)


@pytest.mark.parametrize("shards", [pytest.param("true", marks=pytest.mark.slow), "false"])
def test_dora_trains_on_4bit_weights_as_in_peft(flags, tmp_path, shards):
    base = tiny.save(tmp_path / "base", "qwen2", hidden_size=64, intermediate_size=128, head_dim=16)
    trained_adapter(start := tmp_path / "adapter", base, use_dora=True)
    train(**flags | {"model_name": start, "max_steps": 2}, load_in_4bit=True, shard_frozen_weights=shards)
    in_4bit = AutoModelForCausalLM.from_pretrained(
        base, quantization_config=nf4_config(torch.float32), device_map="cpu"
    )
    model = PeftModel.from_pretrained(in_4bit, start, is_trainable=True).train()
    expected = plain.train(model, plain.sft(base), tiny.rows("single", 11), flags | {"max_steps": 2})
    plain.assert_same_steps(flags["output_dir"], expected)


def test_factors_that_are_tied_merge_but_are_not_trained_apart(flags, llama, tmp_path):
    stored = adapter(tmp_path / "adapter", llama, target_modules=["q_proj", "embed_tokens"], ensure_weight_tying=True)
    assert "would train them apart" in train(1, **flags, load_lora_from=stored, status=2)
    zerotune("export", stored, tmp_path / "merged", merge=True)
    expected = loss_of(PeftModel.from_pretrained(plain.load(llama), stored), llama)
    assert loss_of(plain.load(tmp_path / "merged"), llama) == pytest.approx(expected, rel=1e-5)


def test_an_adapter_that_lacks_a_layer_is_refused_wherever_it_is_named(flags, files, llama, tmp_path):
    broken = adapter(tmp_path / "adapter", llama, target_modules=["q_proj"])
    rewrite(broken, lambda weights: {name: tensor for name, tensor in weights.items() if ".0." in name})
    outputs = [
        train(**flags, load_lora_from=broken, status=2),
        train(1, **flags | {"dataset_name": files["pair"]}, ref_model=broken, status=2),
        train(1, **flags, teacher_model=broken, status=2),
        zerotune("evaluate", broken, eval_dataset=files["single"], status=2),
        zerotune("chat", broken, status=2),
        zerotune("export", broken, tmp_path / "merged", merge=True, status=2),
    ]
    for output in outputs:
        assert "missing from the file: base_model.model.model.layers.1.self_attn.q_proj.lora_A.weight" in output


@pytest.mark.parametrize(
    "changes",
    [{"init_lora_weights": "pissa_niter_4"}, {"alora_invocation_tokens": [5]}, {"layer_replication": [[0, 2]]}],
)
def test_an_adapter_that_cannot_be_reproduced_is_refused_with_its_setting(flags, llama, tmp_path, changes):
    stored = edit_config(adapter(tmp_path / "adapter", llama), "adapter_config.json", **changes)
    assert next(iter(changes)) in train(1, **flags, load_lora_from=stored, status=2)


def test_flags_beside_an_adapter_may_only_repeat_its_settings(flags, llama, tmp_path):
    flags |= {
        "model_name": adapter(tmp_path / "adapter", llama, target_modules=["q_proj"]),
        "max_steps": 1,
        "lora_r": 3,
    }
    for name, value in {"lora_r": 4, "lora_alpha": 64, "lora_dropout": 0.1, "lora_targets": "k_proj"}.items():
        assert f"has its own --{name}" in train(1, **flags | {name: value}, status=2)
    train(1, **flags, lora_alpha=5, lora_targets="q_proj")


def test_a_reference_with_fewer_rows_grows_by_the_tokens_in_use_and_the_run_resumes(flags, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<x>"])
    pairs = [row | {"chosen": "<x>"} for row in tiny.rows("pair", 5)]
    flags["model_name"] = tiny.save(tmp_path / "model", words=tokenizer, vocabulary=341)
    flags["ref_model"] = tiny.save(tmp_path / "reference", vocabulary=340)
    flags["dataset_name"] = tiny.write_jsonl(tmp_path / "pairs.jsonl", pairs)
    train(1, **flags | {"max_steps": 1})
    assert "Resuming" in train(1, **flags | {"max_steps": 2})


def test_a_token_without_a_row_grows_the_model_only_if_it_is_used(flags, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    base, run = tiny.save(tmp_path / "base", words=tokenizer, vocabulary=340), flags["output_dir"]
    flags |= {"model_name": base, "max_steps": 1}
    train(1, **flags)
    assert plain.load(run / "final").config.vocab_size == 340
    train(1, **flags | {"output_dir": tmp_path / "lora"}, load_lora_from=adapter(tmp_path / "adapter", base))
    PeftModel.from_pretrained(plain.load(base), tmp_path / "lora" / "final")

    with_image = tiny.write_jsonl(tmp_path / "rows.jsonl", [row | {"completion": "<image>"} for row in ROWS])
    train(1, **flags | {"output_dir": tmp_path / "grown", "dataset_name": with_image})
    assert plain.load(tmp_path / "grown" / "final").config.vocab_size == 341
    zerotune("evaluate", tmp_path / "grown", dataset_name=flags["dataset_name"])


@pytest.mark.parametrize("shards", ["true", pytest.param("false", marks=pytest.mark.slow)])
def test_an_added_token_gets_a_trained_row_in_every_table(flags, tmp_path, shards):
    base, run = tmp_path / "base", flags["output_dir"]
    families.save(base, "gemma4_text", vocab_size=340, vocab_size_per_layer_input=340)
    rows = [row | {"prompt": "<x>" + row["prompt"]} for row in ROWS]
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    flags |= {"model_name": base, "tokenizer_name": base / "tokenizer", "dataset_name": data, "eval_dataset": data}
    train(**flags | {"max_steps": 1}, lora_r=2, special_tokens="<x>", shard_frozen_weights=shards)
    zerotune("export", run, merged := tmp_path / "merged", merge=True)
    AutoTokenizer.from_pretrained(base / "tokenizer", extra_special_tokens=["<x>"]).save_pretrained(tmp_path / "words")
    loss = plain.sft(tmp_path / "words")(plain.load(merged), rows).item()
    assert loss == pytest.approx(column(run, "eval_loss")[-1], rel=1e-4)
    table = plain.weights(merged)["model.embed_tokens_per_layer.weight"]
    assert 1e-4 < (table[-1] - table[:-1].mean(0)).abs().max() < 2e-3
    assert len(json.loads((run / "final" / "adapter_config.json").read_text())["trainable_token_indices"]) == 2
