import csv
import json
import os
import re
import select
import socket

import pytest
import torch
import wandb
from transformers import AutoTokenizer

from tests.support import plain, tiny
from tests.support.ranks import Launch, column, command, metrics, train, words
from zerotune.hooks.wandb import has_login


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dataset_name": "missing.jsonl"}, "missing.jsonl does not exist"),
        ({"batch_sise": 4}, "unknown flag --batch_sise. Did you mean --batch_size?"),
        ({"num_gpus": 4}, "It is a launcher's flag"),
        ({"config": "typo.yaml"}, "unknown key max_step. Did you mean max_steps?"),
        ({"model_name": "./no/such/model"}, "--model_name ./no/such/model is not a folder"),
        ({"deepspeed_config": "broken.json"}, "broken.json is not valid JSON"),
        ({"deepspeed_config": "wrong.json"}, "DeepSpeed refuses the key stage3_nonsense"),
        ({"dataset_name": "empty.jsonl"}, "nothing to train on"),
        ({"objective": "dpo"}, "needs pairs"),
        ({"trainable": "router"}, "matches no parameter"),
        ({"lora_r": 2, "lora_targets": ["q_proj", "vproj"]}, "vproj matches no module"),
        (
            {"lora_r": 2, "load_in_4bit": True, "deepspeed_config": "zero3_offload_params"},
            "cannot be used with offload_param",
        ),
        ({"attention": "flash"}, "--attention flash needs"),
    ],
)
def test_a_mistake_is_one_message_and_status_2(flags, tmp_path, changes, message):
    contents = {
        "typo.yaml": "max_step: 3",
        "broken.json": "{,}",
        "wrong.json": '{"zero_optimization": {"stage3_nonsense": 1}}',
        "empty.jsonl": '{"prompt": "a", "completion": ""}',
    }
    for name, content in contents.items():
        (tmp_path / name).write_text(content)
    changes = {key: tmp_path / value if str(value) in contents else value for key, value in changes.items()}
    # Before the ranks have met, the second waits some seconds for the first to speak. One such case is enough.
    output = train(2 if "learn" in message or "missing" in message else 1, **flags | changes, status=2)
    assert output.count("error:") == 1 and message in output and "Model:" not in output


def test_weights_that_are_missing_are_not_made_up(flags, tmp_path):
    folder = tiny.save(tmp_path / "model")
    tiny.model(num_hidden_layers=3).config.save_pretrained(folder)
    assert "missing from the file: model.layers.2" in train(**flags | {"model_name": folder}, status=2)


def test_random_init_is_the_same_on_any_number_of_ranks(flags, llama, tmp_path):
    tiny.model().config.save_pretrained(tmp_path / "config")
    flags |= {"model_name": tmp_path / "config", "random_init": True, "max_steps": 1}
    assert "--tokenizer_name" in train(1, **flags, status=2)
    for ranks in (1, 2):
        train(ranks, **flags | {"tokenizer_name": llama, "output_dir": tmp_path / str(ranks)})
    assert column(tmp_path / "1", "loss") == pytest.approx(column(tmp_path / "2", "loss"), rel=1e-6)


def test_benchmark_and_profile(flags, files):
    flags |= {"dataset_name": files["pair"], "max_steps": None, "num_train_epochs": 1, "batch_size": 6}
    output = train(**flags, bench_start=1, bench_steps=4, profile_start=1, profile_steps=2)
    run = flags["output_dir"]
    bench, timed = json.loads((run / "bench.json").read_text()), metrics(run)[1:]
    assert len(timed) == 4 and timed[-1]["epoch"] == 2.5
    assert f"Average iteration time = {bench['seconds_per_step']['mean']:.6f}" in output
    assert bench["tokens_per_second"] == pytest.approx(
        sum(line["tokens"] for line in timed) / sum(line["seconds"] for line in timed)
    )
    assert bench["padding_fraction"] == 0 and bench["reference_seconds"] > 0
    encode = plain.encoder(flags["model_name"])
    sides = [
        (encode(row["prompt"], row["chosen"]), encode(row["prompt"], row["rejected"]))
        for row in tiny.rows("pair", 11)[6:]
    ]
    assert timed[0]["tokens"] == sum(len(a) + len(b) - prompt for (a, prompt), (b, _) in sides)
    for name in ("trace.json", "trace_rank1.json"):
        spans = [
            event["name"] for event in json.loads((run / name).read_text())["traceEvents"] if event.get("ph") == "X"
        ]
        assert {"data", "forward", "backward"} <= set(spans) and spans.count("optimizer") == 2
    shares = dict(re.findall(r"^([a-z ]+?) +([\d.]+)%$", output, re.MULTILINE))
    assert sum(map(float, shares.values())) == pytest.approx(100, abs=0.5) and "waiting for data" in shares
    assert all(float(shares[kind]) > 0 for kind in ("matmul", "attention", "communication", "optimizer"))
    assert not list(run.glob("step_*")) and not (run / "final").exists()


def test_the_trace_is_written_when_the_run_ends_inside_the_window(flags):
    assert "ten costliest" in train(1, **flags, profile_start=3, profile_steps=9)
    assert "optimizer" in {
        event.get("name") for event in json.loads((flags["output_dir"] / "trace.json").read_text())["traceEvents"]
    }


@pytest.mark.parametrize("prompts", [["=cmd <script>"], ["the cat", "a", "big red dog sees the small bird today"]])
def test_samples_equal_plain_generation_and_leave_training_alone(flags, tmp_path, prompts):
    with (tmp_path / "prompts.csv").open("w") as file:
        csv.writer(file).writerows([["Prompt"], *zip(prompts)])
    flags |= {
        "model_name": tiny.save(tmp_path / "model", attention_dropout=0.2),
        "max_steps": 6,
        "learning_rate": 0.02,
        "deepspeed_config": "zero3" if len(prompts) == 1 else flags["deepspeed_config"],
    }
    run = flags["output_dir"]
    train(**flags | {"output_dir": tmp_path / "without"})
    train(**flags, sample_prompts=tmp_path / "prompts.csv", sample_max_new_tokens=6, wandb_name="samples")
    assert column(run, "loss") == column(tmp_path / "without", "loss")
    assert len(list(run.glob("wandb/offline-run-*/files/media/table/*"))) == 3
    for epoch, folder in ((0, flags["model_name"]), (2, run / "final")):
        model, tokenizer = plain.load(folder), AutoTokenizer.from_pretrained(folder)
        asked = [torch.tensor([tokenizer(prompt)["input_ids"]]) for prompt in prompts]
        expected = [
            tokenizer.decode(model.generate(ids, max_new_tokens=6)[0, ids.shape[1] :], skip_special_tokens=True)
            for ids in asked
        ]
        lines = (run / "samples" / f"samples_epoch_{epoch}.jsonl").read_text().splitlines()
        assert list(map(json.loads, lines)) == [
            {"prompt": prompt, "response": answer} for prompt, answer in zip(prompts, expected, strict=True)
        ]
    with (run / "samples" / "samples_epoch_1.csv").open(newline="") as file:
        assert [row["prompt"] for row in csv.DictReader(file)] == [prompt.replace("=", "'=") for prompt in prompts]
    assert "<script>" not in (run / "report.html").read_text()


def test_the_starting_models_samples_are_reused_only_for_the_same_model(flags, files, tmp_path):
    flags |= {"sample_prompts": files["pair"], "sample_max_new_tokens": 2, "override_checkpoints": True, "max_steps": 1}
    base = flags["output_dir"] / "samples" / "samples_epoch_0.jsonl"
    reused = "samples are the earlier run's"
    assert reused not in train(1, **flags)
    first = base.read_text()
    assert reused in train(1, **flags) and base.read_text() == first
    flags["model_name"] = tiny.save(tmp_path / "other", seed=1)
    assert reused not in train(1, **flags) and base.read_text() != first
    assert reused not in train(1, **flags, override_base=True)


def through_the_api(flags):
    import zerotune

    class Steps(zerotune.Hook):
        def after_step(self, report):
            print("hook saw", report.step, report.samples)

    folder = zerotune.train(**flags, hooks=[Steps()], adam_betas=(0.9, 0.95))
    print(f"returned {folder}")  # one write, or the ranks' words could interleave
    with pytest.raises(zerotune.UserError, match="unknown option batchsize"):
        zerotune.train(batchsize=1)
    zerotune.train(**flags | {"output_dir": flags["output_dir"] / "again"})


def test_the_python_api(flags):
    result = Launch(through_the_api, flags).finish()
    assert result.statuses == [0, 0], result.output
    assert result.output.count("hook saw 3 1") == 1 and f"returned {flags['output_dir']}" in result.output


def test_wandb_knows_without_prompting_whether_there_is_a_login(tmp_path, monkeypatch):
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    settings = wandb.Settings(mode="offline", base_url="http://localhost")
    assert not has_login(settings)
    (tmp_path / "netrc").write_text("machine localhost login user password key")
    assert has_login(settings)


def without_wandb_settings(line):
    for name in ("WANDB_MODE", "WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"):
        os.environ.pop(name, None)
    command(line)


def test_wandb_with_no_login_goes_offline_with_one_notice(flags, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:  # stands where W&B's would, to show that nothing calls it
        nobody = {"NETRC": str(tmp_path / "netrc"), "WANDB_CONFIG_DIR": str(tmp_path), "WANDB_ERROR_REPORTING": "false"}
        nobody["WANDB_BASE_URL"] = f"http://127.0.0.1:{server.getsockname()[1]}"
        output = (
            Launch(without_wandb_settings, words(**flags, wandb_name="a"), ranks=1, environment=nobody).finish().output
        )
        assert select.select([server], [], [], 0)[0] == []
    assert output.count("W&B") == 1 and "nobody is logged in" in output
    assert len(list(flags["output_dir"].glob("wandb/offline-run-*"))) == 1
    assert len(column(flags["output_dir"], "loss")) == 4


def with_a_look_at_wandb(flags):
    import zerotune

    class Look(zerotune.Hook):
        def before_step(self, step):
            print("waits for", wandb.run.settings.finish_timeout)

    zerotune.train(**flags, wandb_name="a", hooks=[Look()])


def test_wandb_cannot_hold_up_the_end_of_a_run(flags):
    assert "waits for 60" in Launch(with_a_look_at_wandb, flags, ranks=1).finish().output


def out_of_memory(flags):
    import zerotune

    class Greedy(zerotune.Hook):
        def before_step(self, step):
            torch.empty(1 << 50)

    with pytest.raises(zerotune.ZerotuneError, match=r"out of memory.*Try --micro_batch_tokens \d\d\. "):
        zerotune.train(**flags, hooks=[Greedy()])


def test_running_out_of_memory_says_what_to_change(flags):
    result = Launch(out_of_memory, flags, ranks=1).finish()
    assert result.statuses == [0], result.output
