"""With no flag, a run trains on all of the right thing, and its result serves what was trained."""

import json
import re

import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from tests.support import tiny
from tests.support.ranks import column, metrics, train, zerotune
from tests.support.templates import TOOLS, agent_round, chat

ALPACA = [{"instruction": row["prompt"].strip(), "output": row["completion"]} for row in tiny.rows("single", 6)]


def first_prompt(**flags):
    """The tokens before the last learned turn of the first row."""
    lines = zerotune("preview", "--json", **flags).splitlines()
    sequence = json.loads(next(line for line in lines if line.startswith("{")))["sequences"][-1]
    labels = sequence["labels"]
    start = max(at for at in range(1, len(labels)) if labels[at] != -100 and labels[at - 1] == -100)
    return sequence["input_ids"][:start]


def served(folder, messages, **kwargs):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, **kwargs)["input_ids"]


def test_a_base_models_export_has_the_instruction_prompt_or_no_template(tmp_path, files):
    model = tiny.save(tmp_path / "base", words=tiny.tokenizer("pieces", bos=True, template=None))
    flags = {"model_name": model, "dataset_name": tiny.write_jsonl(tmp_path / "alpaca.jsonl", ALPACA)}
    train(1, **flags, max_steps=1, output_dir=tmp_path / "run")
    assert served(tmp_path / "run/final", chat(ALPACA[0]["instruction"])) == first_prompt(**flags)
    pair = {"prompt": ALPACA[0]["instruction"], "chosen": "yes", "rejected": "no"}
    pairs = tiny.write_jsonl(tmp_path / "pairs.jsonl", [pair])
    for data in (pairs, flags["dataset_name"]):
        assert first_prompt(model_name=tmp_path / "run", dataset_name=data) == first_prompt(**flags)
    train(1, model_name=model, dataset_name=files["single"], max_steps=1, output_dir=tmp_path / "raw")
    assert AutoTokenizer.from_pretrained(tmp_path / "raw/final").chat_template is None


def test_a_merged_export_writes_the_tools_that_were_written_for_its_template(tmp_path, llama):
    turns = agent_round(1, calls=2)
    data = tiny.write_jsonl(tmp_path / "agent.jsonl", [{"messages": turns, "tools": TOOLS}])
    train(2, model_name=llama, dataset_name=data, lora_r=2, max_steps=1, output_dir=tmp_path / "run")
    zerotune("export", tmp_path / "run", tmp_path / "merged", "--merge")
    assert served(tmp_path / "merged", turns[:-1], tools=TOOLS) == first_prompt(model_name=llama, dataset_name=data)
    assert "GIVEN" not in (tmp_path / "run/run.json").read_text()


def test_a_run_inherits_the_format_of_the_run_that_it_starts_from(flags, files, tmp_path):
    train(1, **flags | {"max_steps": 1}, lora_r=2, apply_chat_template=True)
    moved = (tmp_path / "run/final").rename(tmp_path / "adapter")
    pairs = {"dataset_name": files["pair"]}
    templated = first_prompt(model_name=flags["model_name"], apply_chat_template=True, **pairs)
    assert first_prompt(model_name=moved, **pairs) == templated
    assert first_prompt(model_name=moved, apply_chat_template="false", **pairs) != templated
    train(1, model_name=moved, max_steps=1, output_dir=tmp_path / "dpo", **pairs)
    assert json.loads((tmp_path / "dpo/run.json").read_text())["options"]["apply_chat_template"] is True


def test_the_length_is_the_models_context_and_documents_are_split_at_2048(tmp_path):
    model = tiny.save(tmp_path / "model", max_position_embeddings=3000)
    rows = [{"prompt": "the cat " * count, "completion": "yes"} for count in (1200, 1600)]
    data = [
        tiny.write_jsonl(tmp_path / "rows.jsonl", rows),
        tiny.write_jsonl(tmp_path / "t.jsonl", [{"text": "a " * 2500}]),
    ]
    output = train(1, model_name=model, dataset_name=data, eval_fraction=0, max_steps=1, output_dir=tmp_path / "run")
    record = json.loads((tmp_path / "run/run.json").read_text())
    assert (record["options"]["max_length"], record["data"]["train_examples"]) == (3000, 3)
    assert record["data"]["lengths"]["median"] == 2048 and 2400 <= record["data"]["lengths"]["max"] < 2410
    assert re.search(r"dropped 1 row.*a model that reads 3,2\d\d tokens, and this one reads 3,000", output)


def test_a_run_that_does_not_fit_is_refused_before_it_trains(flags, tmp_path):
    model = tmp_path / "huge"
    config = tiny.model().config
    config.update({"hidden_size": 16384, "intermediate_size": 1 << 20})
    config.save_pretrained(model)
    tiny.tokenizer().save_pretrained(model)
    output = train(1, **flags | {"model_name": model}, random_init=True, status=2)
    assert "What would fit" in output and "--check_memory false" in output
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_a_warmup_that_is_longer_than_the_run_is_shortened(flags):
    output = train(1, **flags | {"warmup": 100, "max_steps": 3})
    assert column(flags["output_dir"], "lr") == [1e-3] * 3 and "shortened to 1" in output


def test_early_stopping_keeps_the_best_which_is_the_result_of_every_command(flags, tmp_path):
    run = flags["output_dir"]
    others = [{"prompt": "Hello\n", "completion": "big big big"}, {"prompt": "a\n", "completion": "no two"}]
    held_out = {"eval_dataset": tiny.write_jsonl(tmp_path / "others.jsonl", others), "eval_steps": 1}
    train(1, **flags | {"max_steps": 40, "learning_rate": 0.05}, **held_out, early_stopping_patience=2)
    evaluations = metrics(run, "eval_loss")[1:]
    best = min(evaluations, key=lambda line: line["eval_loss"])["step"]
    assert best == evaluations[-1]["step"] - 2
    said = f"best checkpoint, {run}/step_{best},"

    assert said in zerotune("export", run, tmp_path / "out")
    exported = load_file(tmp_path / "out/model.safetensors")
    torch.testing.assert_close(exported, load_file(run / "best/model.safetensors"), rtol=0, atol=0)
    assert json.loads((tmp_path / "out/zerotune.json").read_text())["step"] == best
    assert said in zerotune("evaluate", run) and said in zerotune("chat", run)
    zerotune("export", run / "final", tmp_path / "last")
    assert json.loads((tmp_path / "last/zerotune.json").read_text())["step"] == best + 2
