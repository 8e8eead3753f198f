"""LoRA and QLoRA, through training, resuming and export."""

import json
import math

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from transformers import AutoTokenizer

from tests.support import plain, tiny
from tests.support.ranks import Launch, column, train, words, zerotune

IDS = torch.tensor([[9, 50, 200, 31, 7, 339]])


def adapter(folder, llama, **extras):
    """A stored adapter with random weights on both sides, so that every gradient is non-zero."""
    torch.manual_seed(3)
    config = LoraConfig(
        r=3, lora_alpha=5, init_lora_weights=False, task_type="CAUSAL_LM", **{"target_modules": "all-linear"} | extras
    )
    get_peft_model(plain.load(llama), config).save_pretrained(folder, save_embedding_layers=False)
    return folder


@pytest.mark.parametrize("targets", ["all-linear", ["v_proj", "lm_head"]])
def test_lora_equals_plain_peft_and_merges(flags, llama, tmp_path, targets):
    llama = tiny.save(tmp_path / "untied", tie_word_embeddings=False) if "lm_head" in targets else llama
    start, run = adapter(tmp_path / "adapter", llama, target_modules=targets), flags["output_dir"]
    train(
        **flags | {"model_name": llama, "load_lora_from": start, "micro_batch_tokens": 30}, shard_frozen_weights="true"
    )
    model = PeftModel.from_pretrained(plain.load(llama), start, is_trainable=True)
    plain.assert_same_steps(run, plain.train(model, plain.sft(llama), tiny.rows("single", 11), flags))

    zerotune("export", run / "step_4", tmp_path / "merged", merge=True)
    for loaded in (AutoPeftModelForCausalLM.from_pretrained(run / "final"), plain.load(tmp_path / "merged")):
        torch.testing.assert_close(loaded(IDS).logits, model(IDS).logits, rtol=1e-4, atol=1e-4)
    stored = json.loads((run / "step_4" / "state.json").read_text())["tensors"]
    assert stored and all("lora_" in name for name in stored)


def test_dpo_from_an_sft_adapter_starts_at_ln_2_and_keeps_it_in_the_reference(flags, files, llama, tmp_path):
    train(**flags | {"lora_r": 4, "lora_dropout": 0.0, "learning_rate": 0.02, "output_dir": tmp_path / "sft"})
    start = tmp_path / "sft" / "final"
    train(**flags | {"model_name": start, "dataset_name": files["pair"]})
    assert column(flags["output_dir"], "loss")[0] == pytest.approx(math.log(2), abs=1e-6)
    model, reference = (PeftModel.from_pretrained(plain.load(llama), start, is_trainable=True) for _ in range(2))
    plain.assert_same_steps(
        flags["output_dir"], plain.train(model, plain.dpo(llama, reference), tiny.rows("pair", 11), flags)
    )


@pytest.mark.parametrize(
    ("lora_r", "tied", "shards"),
    [(0, True, "auto"), (0, False, "auto"), (4, True, "true"), (4, False, "true"), (4, True, "auto")],
)
def test_added_tokens_train_and_are_saved(flags, tmp_path, lora_r, tied, shards):
    folder = tiny.save(tmp_path / "model", vocabulary=340, tie_word_embeddings=tied)
    rows = [row | {"completion": "<x>" + row["completion"] + "<y>"} for row in tiny.rows("single", 5)]
    data = tiny.write_jsonl(tmp_path / "d.jsonl", rows)
    changes = {
        "model_name": folder,
        "dataset_name": data,
        "eval_dataset": data,
        "special_tokens": ["<x>", "<y>"],
        "lora_r": lora_r,
        "shard_frozen_weights": shards,
        "sample_prompts": data,
        "sample_max_new_tokens": 2,
    }
    train(**flags | changes | {"learning_rate": 0.01})
    final = flags["output_dir"] / "final"
    assert AutoTokenizer.from_pretrained(final)("<x><y>")["input_ids"] == [340, 341]
    models = [AutoPeftModelForCausalLM.from_pretrained(final) if lora_r else plain.load(final)]
    if lora_r:
        zerotune("export", flags["output_dir"], tmp_path / "merged", merge=True)
        models.append(plain.load(tmp_path / "merged"))
    for model in models:
        assert plain.sft(final)(model, rows).item() == pytest.approx(
            column(flags["output_dir"], "eval_loss")[-1], rel=1e-4
        )
        new = model.get_input_embeddings()(torch.tensor([340, 341]))
        assert not torch.allclose(new[0], new[1])


def report_4bit_shards(line):
    from zerotune.commands import read_request
    from zerotune.distributed.stop import StopRequest
    from zerotune.settings.flags import Parser
    from zerotune.training import run

    ranks = run.join()
    job = run.resolve_on_ranks(read_request(Parser("train", ""), line)[1], ranks)
    built = run.Run(job, run.New(), ranks, StopRequest(None)).load()
    weight = built.runner.model.model.model.layers[0].self_attn.q_proj.base_layer.weight
    print("holds", weight.nbytes, weight.ds_tensor.nbytes, weight.quant_state.quant_type, weight.quant_state.nested)


def test_4bit_weights_are_sharded(flags):
    output = (
        Launch(report_4bit_shards, words(**flags, lora_r=2, load_in_4bit=True, shard_frozen_weights="true"))
        .finish()
        .output
    )
    assert output.count(f"holds 0 {32 * 32 // 2 // 2} nf4 True") == 2, output


def test_qlora_dpo_with_8bit_adam_learns_and_resumes(flags, files, tmp_path):
    folder = tiny.save(tmp_path / "model", hidden_size=64, head_dim=16, intermediate_size=128)
    flags |= {
        "model_name": folder,
        "dataset_name": files["pair"],
        "deepspeed_config": "zero3",
        "lora_r": 16,
        "load_in_4bit": True,
        "optimizer": "adamw_8bit",
    }
    train(**flags | {"output_dir": tmp_path / "unbroken", "max_steps": 6})
    train(**flags | {"max_steps": 3})
    train(1, **flags | {"max_steps": 6})
    losses = column(flags["output_dir"], "loss")
    assert losses[0] == pytest.approx(math.log(2), abs=1e-5)
    assert losses[3] < 0.6
    assert losses == pytest.approx(column(tmp_path / "unbroken", "loss"), rel=0.03)
