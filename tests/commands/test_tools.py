"""preview, plan, tune, evaluate and report."""

import csv
import json

import pytest
import torch
import yaml
from transformers import AutoModelForSequenceClassification

from bench.synthetic import write_data, write_model
from tests.support import plain, tiny
from tests.support.ranks import column, metrics, train, zerotune


def test_preview_json_keeps_the_files_row_numbers(llama, tmp_path):
    rows = tiny.rows("pair", 4)
    rows[1]["rejected"] = rows[1]["chosen"]
    output = zerotune(
        "preview", model_name=llama, dataset_name=tiny.write_jsonl(tmp_path / "d.jsonl", rows), rows=0, json=True
    )
    lines = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    assert [line["row"] for line in lines] == [0, 2, 3]
    ids, start = plain.encoder(llama)(rows[3]["prompt"], rows[3]["rejected"])
    assert lines[2]["sequences"][1] == {"input_ids": ids, "labels": [-100] * start + ids[start:]}


def test_preview_does_not_let_data_drive_the_terminal(llama, tmp_path):
    data = tiny.write_jsonl(tmp_path / "d.jsonl", [{"prompt": "a\x1b[2J", "completion": "b\r\x07", "x\x1b]0;": 1}])
    output = zerotune("preview", model_name=llama, dataset_name=data)
    assert r"a\x1b[2J⟦b\r\x07</s>⟧" in output and "\x1b" not in output


def plan(**flags):
    return json.loads(zerotune("plan", "--ranks", flags.pop("count"), json=True, **flags).splitlines()[-1])


def test_plan_counts_what_the_run_then_does(flags):
    planned = plan(count=2, **flags)
    train(**flags)
    assert (planned["steps"], planned["tokens"]) == (4, sum(column(flags["output_dir"], "tokens")))
    written = sum(file.stat().st_size for file in flags["output_dir"].glob("step_4/rank_*"))
    assert planned["checkpoint_bytes"] == pytest.approx(written, rel=0.05)


@pytest.mark.slow
def test_plan_of_70b_needs_no_weights_and_says_what_would_fit(tmp_path):
    write_model(tmp_path, "70b")
    write_data(tmp_path / "d.jsonl", pairs=True, median=20)
    flags = {"model_name": tmp_path, "dataset_name": tmp_path / "d.jsonl", "gpu": "h100", "batch_size": 256}
    small, large = plan(count=4, **flags), plan(count=64, **flags, gradient_checkpointing="auto")
    assert small["parameters"] == 70_553_706_496
    assert not small["fits"] and "on 32 ranks" in small["would_fit"] and "--lora_r 16" in small["would_fit"]
    assert large["fits"] and large["memory_bytes"]["optimizer"] == 12 * large["parameters"] // 64
    assert large["gradient_checkpointing"] < 80


def greedy_answers(model, tokenizer, prompts, count):
    inputs = (tokenizer(prompt, return_tensors="pt") for prompt in prompts)
    outputs = (model.generate(ids.input_ids, max_new_tokens=count, do_sample=False)[0] for ids in inputs)
    texts = (tokenizer.decode(ids, skip_special_tokens=True) for ids in outputs)
    return [text.removeprefix(prompt) for text, prompt in zip(texts, prompts, strict=True)]


def test_evaluate_agrees_with_the_run(flags, files, tmp_path, charts):
    run = flags["output_dir"]
    flags |= {"dataset_name": files["pair"], "eval_fraction": 0.3, "eval_steps": 1, "checkpoint_steps": 1}
    train(**flags)
    train(1, **flags | {"objective": "reward", "output_dir": tmp_path / "judge"})
    (tmp_path / "my.py").write_text("def length(prompt, response):\n    return len(prompt) + 100 * len(response)\n")
    judges = {
        "scorer": f"{tmp_path}/my.py:length",
        "reward_model": tmp_path / "judge" / "final",
        "sample_prompts": files["pair"],
        "sample_max_new_tokens": 3,
    }
    zerotune("evaluate", run, run / "final", ranks=2, output=tmp_path / "out.csv", **judges)
    with (tmp_path / "out.csv").open() as file:
        rows = list(csv.DictReader(file))
    during = {line["step"]: line["eval_loss"] for line in metrics(run, "eval_loss")}
    assert [row["model"] for row in rows] == [f"{run} (start)", f"{run}/step_3", f"{run}/step_4", f"{run}/final"]
    assert [float(row["eval_loss"]) for row in rows] == pytest.approx([during[step] for step in (0, 3, 4, 4)], abs=1e-5)
    prompts, tokenizer = [row["prompt"] for row in tiny.rows("pair", 11)], tiny.tokenizer()
    judge = plain.load(judges["reward_model"], AutoModelForSequenceClassification)
    for row, folder in ((rows[0], flags["model_name"]), (rows[2], run / "final"), (rows[3], run / "final")):
        answers, encode = greedy_answers(plain.load(folder), tokenizer, prompts, 3), plain.encoder(folder)
        assert float(row["score"]) == pytest.approx((len("".join(prompts)) + 100 * len("".join(answers))) / 11)
        rewards = [
            judge(torch.tensor([encode(*texts)[0]])).logits.item() for texts in zip(prompts, answers, strict=True)
        ]
        assert float(row["sample_reward"]) == pytest.approx(sum(rewards) / 11, abs=1e-5)

    zerotune("report", run, tmp_path / "judge", output=tmp_path / "both.html")
    page = (tmp_path / "both.html").read_text()
    assert "Eval accuracy" in page and "#d55e00" in page and "http" not in page.replace("http-equiv", "")


@pytest.mark.parametrize("options", [{}, pytest.param({"streaming": True}, marks=pytest.mark.slow)])
def test_a_run_is_evaluated_on_its_stored_eval_set_once_the_file_has_gone(flags, tmp_path, options):
    held_out = tiny.write_jsonl(tmp_path / "eval.jsonl", tiny.rows("single", 3, seed=1))
    train(1, **flags | options | {"max_steps": 1}, eval_dataset=held_out)
    held_out.unlink()
    logged = metrics(flags["output_dir"], "eval_loss")[-1]["eval_loss"]
    assert f"{logged:.4f}" in zerotune("evaluate", flags["output_dir"])


def test_evaluate_a_model_on_a_file(llama, files, tmp_path):
    zerotune("evaluate", llama, eval_dataset=files["single"], output=tmp_path / "out.csv")
    expected = plain.sft(llama)(plain.load(llama), tiny.rows("single", 11)).item()
    assert float((tmp_path / "out.csv").read_text().splitlines()[1].split(",")[1]) == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_tune_writes_settings_that_train_alike(flags, config):
    with_a_key = config("zero3_offload_params", comet={"api_key": "SECRET"})
    output = zerotune("tune", bench_steps=1, **flags | {"deepspeed_config": with_a_key})
    assert not [path for path in flags["output_dir"].rglob("*") if path.is_file() and b"SECRET" in path.read_bytes()]
    assert output.count("chosen\n") == 1 and "differ" not in output and "failed" not in output
    tuned = flags["output_dir"] / "tuned.yaml"
    assert {"micro_batch_tokens", "gradient_checkpointing"} <= yaml.safe_load(tuned.read_text()).keys()
    train(1, config=tuned)
    plain.assert_follows_sft(flags)


def test_a_run_is_evaluated_by_another_objective_and_a_tilde_is_the_home_folder(flags, files, tmp_path):
    run = tmp_path / "run"
    train(1, **flags | {"dataset_name": files["pair"], "eval_fraction": 0.3, "max_steps": 1, "label_smoothing": 0.1})
    home = {"environment": {"HOME": str(tmp_path)}}
    zerotune("evaluate", "~/run", "--output=~/sft.csv", objective="sft", **home)
    assert (tmp_path / "sft.csv").read_text().splitlines()[
        0
    ] == "model,eval_loss,eval_mean_token_accuracy,eval_perplexity"
    (run / "evaluation.csv").write_text("mine")
    for _ in range(2):
        zerotune("evaluate", run, loss="ipo")
    assert [path.read_text() for path in run.glob("other_*")] == ["mine"]
    zerotune("evaluate", run, loss="simpo", label_smoothing=0.0, output=tmp_path / "default.csv")
    zerotune("evaluate", run, loss="simpo", label_smoothing=0.0, beta=2, output=tmp_path / "given.csv")
    assert (tmp_path / "default.csv").read_text() == (tmp_path / "given.csv").read_text()
    assert "--beta is for" in zerotune("evaluate", run, objective="sft", beta=0.2, status=2)
    zerotune("report", "~/run", "--output=~/r.html", **home)
    zerotune("export", "~/run", "~/model", **home)
    assert (tmp_path / "r.html").exists() and (tmp_path / "model" / "config.json").exists()
    zerotune("export", run, tmp_path / "half", dtype="bf16")
    rounded = {name: tensor.bfloat16() for name, tensor in plain.weights(tmp_path / "model").items()}
    torch.testing.assert_close(plain.weights(tmp_path / "half"), rounded, rtol=0, atol=0)
    assert "r.html is a file" in zerotune("export", run, tmp_path / "r.html" / "model", status=2)
