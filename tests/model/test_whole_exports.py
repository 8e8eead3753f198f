"""An export is the source checkpoint with the trained tensors changed."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import save_file
from transformers import AutoTokenizer

from tests.model import sweep
from tests.support import families, plain, tiny
from tests.support.ranks import column, train, zerotune

SIDE_FILES = {"preprocessor_config.json": "{}", "processor_config.json": "{ }", "tokenizer.model": "a stand-in"}


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


@pytest.fixture
def multimodal(tmp_path):
    """It also has a head that transformers does not load, in a dtype of its own."""
    source = families.save(tmp_path / "model", "qwen3_5")
    extra = {"mtp.fc.weight": torch.randn(5, 3).bfloat16(), "mtp.steps": torch.tensor(3)}
    save_file(plain.weights(source) | extra, source / "model.safetensors", {"format": "pt"})
    for name, text in SIDE_FILES.items():
        (source / ("tokenizer" if "tokenizer" in name else "") / name).write_text(text)
    return source


def assert_only_the_text_model_changed(export, before):
    after = plain.weights(export)
    assert after.keys() == before.keys()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed and not any("visual" in name or "mtp" in name for name in changed)
    assert all(before[name].dtype == after[name].dtype for name in before)
    assert {name: (export / name).read_text() for name in SIDE_FILES} == SIDE_FILES


def test_towers_do_not_train_and_are_exported_even_after_the_source_is_gone(tmp_path, multimodal):
    before = {name: tensor.clone() for name, tensor in plain.weights(multimodal).items()}
    flags = sweep.flags_for(tmp_path) | {"weight_decay": 0.5}
    train(**flags | {"max_steps": 1})
    output = train(1, **flags)
    text = sum(tensor.numel() for name, tensor in before.items() if "language_model" in name or "lm_head" in name)
    assert f"{text:,} parameters, {text:,} trainable" in output
    assert json.loads((tmp_path / "run/final/config.json").read_text()) == json.loads(
        (multimodal / "config.json").read_text()
    )
    shutil.rmtree(multimodal)
    zerotune("export", tmp_path / "run", tmp_path / "again", shard_gib=1e-4)
    for export in (tmp_path / "run" / "final", tmp_path / "again"):
        assert_only_the_text_model_changed(export, before)


def test_a_merge_keeps_what_is_not_loaded(tmp_path, multimodal):
    train(1, **sweep.flags_for(tmp_path), lora_r=2)
    assert not any("visual" in name for name in plain.weights(tmp_path / "run" / "final"))
    zerotune("export", tmp_path / "run", tmp_path / "merged", merge=True)
    assert_only_the_text_model_changed(tmp_path / "merged", plain.weights(multimodal))


@pytest.mark.slow
def test_a_multimodal_model_is_evaluated_samples_and_becomes_a_reward_model(tmp_path, multimodal):
    flags = sweep.flags_for(tmp_path)
    flags |= {
        "eval_dataset": flags["dataset_name"],
        "sample_prompts": flags["dataset_name"],
        "sample_max_new_tokens": 2,
    }
    train(**flags, special_tokens=[f"<t{index}>" for index in range(30)])
    assert families.load(tmp_path / "run" / "final", "qwen3_5").lm_head.weight.shape[0] == 370
    zerotune("evaluate", tmp_path / "run", output=tmp_path / "out.csv")
    loss = float((tmp_path / "out.csv").read_text().splitlines()[-1].split(",")[1])
    assert loss == pytest.approx(column(tmp_path / "run", "eval_loss")[-1], abs=1e-5)
    train(1, **sweep.flags_for(tmp_path) | {"output_dir": tmp_path / "reward"}, objective="reward")
    kept = plain.weights(tmp_path / "reward" / "final").keys()
    assert kept ^ plain.weights(multimodal).keys() == {"score.weight", "lm_head.weight"}


def test_a_source_in_transformers_own_layout_keeps_it(tmp_path, flags):
    tiny.model("qwen3_moe").save_pretrained(source := tmp_path / "model", save_original_format=False)
    tiny.tokenizer().save_pretrained(source)
    train(1, **flags | {"model_name": source, "max_steps": 1})
    assert "model.layers.0.mlp.experts.gate_up_proj" in plain.weights(source)
    sweep.assert_whole(flags["output_dir"] / "final", source)


@pytest.mark.parametrize("lora_r", [0, 2])
def test_files_in_the_format_of_transformers_4_stay_in_it(tmp_path, flags, lora_r):
    source = tiny.save(tmp_path / "model", vocabulary=340)
    old = {"rope_theta": 5e5, "torch_dtype": "bfloat16"}
    edit(source / "config.json", lambda new: {key: new[key] for key in new.keys() - {"rope_parameters", "dtype"}} | old)
    edit(source / "tokenizer_config.json", lambda new: new | {"tokenizer_class": "PreTrainedTokenizerFast"})
    train(1, **flags | {"model_name": source, "max_steps": 1}, lora_r=lora_r, special_tokens=["<new>"])
    zerotune("export", flags["output_dir"], export := tmp_path / "export", merge=bool(lora_r))
    before, after = (json.loads((folder / "config.json").read_text()) for folder in (source, export))
    assert after == before | {"vocab_size": 341, "torch_dtype": "float32"}
    assert (export / "tokenizer_config.json").read_bytes() == (source / "tokenizer_config.json").read_bytes()
    assert AutoTokenizer.from_pretrained(export)("<new>")["input_ids"] == [340]


@pytest.mark.parametrize(
    ("changes", "stays_tied"),
    [
        ({"lora_targets": ["q_proj", "lm_head"]}, False),
        ({"lora_targets": ["q_proj", "embed_tokens"]}, False),
        ({"modules_to_save": ["embed_tokens", "lm_head"], "special_tokens": ["<a>", "<b>"]}, False),
        ({"modules_to_save": ["norm", "post_attention_layernorm"], "use_rslora": True}, True),
    ],
)
def test_a_merged_model_equals_the_adapter_with_tied_embeddings(tmp_path, flags, llama, changes, stays_tied):
    train(**flags | {"learning_rate": 0.02, "eval_dataset": flags["dataset_name"], "lora_r": 4} | changes)
    run, merged = flags["output_dir"], tmp_path / "merged"
    zerotune("export", run, merged, merge=True)
    assert json.loads((merged / "config.json").read_text())["tie_word_embeddings"] == stays_tied
    base = plain.load(llama)
    base.resize_token_embeddings(plain.load(merged).config.vocab_size)
    for model in (plain.load(merged), PeftModel.from_pretrained(base, run / "final")):
        loss = plain.sft(llama)(model, tiny.rows("single", 11)).item()
        assert loss == pytest.approx(column(run, "eval_loss")[-1], rel=1e-4)
    config, saved = json.loads((run / "final" / "adapter_config.json").read_text()), plain.weights(run / "final")
    assert config["use_rslora"] == ("use_rslora" in changes)
    assert all(any(name.endswith(f".{one}.weight") for name in saved) for one in changes.get("modules_to_save", ()))


def test_rows_with_images_are_refused_by_name(tmp_path, flags):
    rows = [row | {"images": ["cat.png"] * (index == 3)} for index, row in enumerate(tiny.rows("single", 5))]
    flags["dataset_name"] = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    assert "row 3 (line 4): the column 'images' holds an image" in train(1, **flags, status=2)
    train(1, **flags | {"max_steps": 1}, columns="images=")
