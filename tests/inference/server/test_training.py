"""Real runs on two ranks against the stand-ins for vLLM and SGLang."""

import csv
import json
import os
import signal
import threading
import time

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from tests.checkpoint.runs import steps_in
from tests.inference.server import runs
from tests.support import plain, tiny
from tests.support.ranks import Launch, column, command, train, words, zerotune
from tests.support.servers import Sglang, Vllm

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def adapter(llama, tmp_path_factory):
    """It differs from the base model from the start. SGLang would ignore its rank stabilization."""
    folder = tmp_path_factory.mktemp("adapter")
    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=2, use_rslora=True, init_lora_weights=False, target_modules="all-linear")
    get_peft_model(plain.load(llama), config).save_pretrained(folder)
    return folder


@pytest.fixture
def grpo(flags, tmp_path):
    own = {"batch_size": 3, "max_steps": 3, "learning_rate": 3e-3, "save_rollouts": True}
    return flags | runs.data_and_reward(tmp_path) | own


@pytest.fixture
def tuning(request, grpo, adapter):
    if request.param == "lora":
        grpo |= {"load_lora_from": adapter, "shard_frozen_weights": "true"}
    return request.param


def kinds(*cases):
    return pytest.mark.parametrize(("kind", "tuning"), cases, indirect=["tuning"])


every_kind = kinds((Vllm, "lora"), (Vllm, "full"), (Sglang, "lora"), (Sglang, "full"))


def assert_equals_plain_pytorch(flags):
    """Returns, for each step, how far the server's log-probs were from the policy's."""
    run = flags["output_dir"]
    model = plain.load(flags["model_name"])
    if "load_lora_from" in flags:
        model = PeftModel.from_pretrained(model, flags["load_lora_from"], is_trainable=True)
    loss = runs.CorrectedLoss(run, flags.get("temperature", 1.0))
    losses, norms = plain.train(model, loss, runs.ROWS, flags)
    assert column(run, "loss") == pytest.approx(losses, rel=1e-3, abs=1e-4)
    assert column(run, "grad_norm") == pytest.approx(norms, rel=1e-3)
    if "load_lora_from" in flags:
        result = PeftModel.from_pretrained(plain.load(flags["model_name"]), run / "final")
    else:
        result = plain.load(run / "final")
    plain.assert_same_weights(result.state_dict(), model.state_dict(), 1e-3)
    return loss.mismatches


def assert_cleaned_up(server, flags):
    assert not server.engine.adapters and not server.engine.is_paused
    assert not (flags["output_dir"] / "sampler_weights").exists()


def is_episode(job):
    """The probe's requests have other lengths."""
    return job.max_new_tokens == runs.LENGTH


def after_episodes(server, count, action):
    """Act once, in the middle of the first episode that follows so many."""
    once = threading.Lock()

    def before_token(job):
        is_due = is_episode(job) and job.ids and sum(map(is_episode, list(server.jobs))) >= count
        if is_due and once.acquire(blocking=False):
            action()

    server.before_token = before_token


@kinds(
    (Vllm, "lora"),
    pytest.param(Vllm, "full", marks=slow),
    pytest.param(Sglang, "lora", marks=slow),
    pytest.param(Sglang, "full", marks=slow),
)
def test_each_step_samples_from_the_present_policy_even_across_a_restart(kind, tuning, grpo, llama):
    def count_versions(path, body):
        on_disk.append(len(list(grpo["output_dir"].glob("sampler_weights/*/[0-9]*"))))

    on_disk = []
    grpo["temperature"] = 0.8
    with kind(llama, before_request=count_versions, authorization="Basic bWU6aHVudGVyMg==") as server:
        first_engine = server.engine
        after_episodes(server, 14, server.restart)
        output = train(**grpo, sampler_url=server.url.replace("://", "://me:hunter2@"))
        assert_cleaned_up(server, grpo)
    assert server.engine is not first_engine and max(on_disk) == 2
    assert max(assert_equals_plain_pytorch(grpo)) < 1e-3
    stored = [file.read_bytes() for file in grpo["output_dir"].rglob("*") if file.is_file()]
    assert not any(b"hunter2" in content for content in (output.encode(), *stored))


@pytest.mark.parametrize(
    ("kind", "tuning", "staleness"),
    [
        (Sglang, "full", 2),
        pytest.param(Vllm, "full", 2, marks=slow),
        pytest.param(Sglang, "lora", 2, marks=slow),
        pytest.param(Vllm, "lora", 1, marks=slow),
        pytest.param(Sglang, "full", 1, marks=slow),
    ],
    indirect=["tuning"],
)
def test_stale_episodes_overlap_training_and_are_corrected(kind, tuning, staleness, grpo, llama):
    """An episode of step 1 + `staleness` cannot end until step `staleness` has been trained."""

    def trained_steps():
        return (grpo["output_dir"] / "metrics.jsonl").read_text().count("\n")

    def hold_one_episode(job):
        is_of_that_step = job.prompt == prompt and sum(map(is_episode, list(server.jobs))) >= 12
        if is_of_that_step and len(job.ids) == 3 and once.acquire(blocking=False):
            held.append(job)
            deadline = time.monotonic() + 60
            while trained_steps() < staleness:
                assert time.monotonic() < deadline
                time.sleep(0.01)
            assert job.adapter is None or job.adapter in server.engine.adapters

    held = []
    once = threading.Lock()
    grpo["max_steps"] = 4
    rows = [{"prompt": row["prompt"]} for row in tiny.rows("single", 12)]
    tiny.write_jsonl(grpo["dataset_name"], rows)
    prompt = tiny.tokenizer().encode(rows[3 * staleness + 2]["prompt"])  # The second rank has this one.
    with kind(llama, before_token=hold_one_episode) as server:
        train(**grpo, sampler_url=server.url, max_staleness=staleness)
        assert_cleaned_up(server, grpo)
    [job] = held
    assert job.finish == "length"
    assert len(set(job.labels)) == (2 if tuning == "full" and staleness == 2 else 1)
    assert sum(map(is_episode, server.jobs)) == 4 * 12
    assert column(grpo["output_dir"], "staleness") == [min(step, staleness) for step in range(4)]
    first, *later = assert_equals_plain_pytorch(grpo)
    assert first < 1e-3 and min(later) > 0.05


@slow
def test_a_stream_has_the_prompts_of_the_steps_that_are_sampled_ahead(grpo, llama):
    with Vllm(llama, context_length=200) as server:
        train(**grpo | {"max_steps": 4}, sampler_url=server.url, max_staleness=2, streaming=True, shuffle_buffer=1)
    assert column(grpo["output_dir"], "staleness") == [0, 1, 2, 2]


_ENVIRONMENT = """
class Insistent:
    def reset(self, **row):
        self.answers = []

    def respond(self, message):
        self.answers.append(message["content"])
        return "yes" if len(self.answers) < 3 else None

    def get_reward(self):
        return len("".join(self.answers))
"""


@slow
def test_episodes_of_several_turns_run_ahead_in_an_environment(grpo, llama, tmp_path):
    (tmp_path / "environment.py").write_text(_ENVIRONMENT)
    tiny.write_jsonl(
        grpo["dataset_name"], [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in runs.ROWS]
    )
    grpo |= {"environment": f"{tmp_path / 'environment.py'}:Insistent", "reward_funcs": None, "lora_r": 2}
    grpo |= {"max_completion_length": 60, "stop_strings": ["e", "o"], "learning_rate": 0.02}
    with Vllm(llama, context_length=200) as server:
        train(**grpo, sampler_url=server.url, max_staleness=1)
        assert_cleaned_up(server, grpo)
    assert max(len(episode["messages"]) for episode in runs.episodes(grpo["output_dir"], 3)) == 6
    first, *later = column(grpo["output_dir"], "sampler_mismatch")
    assert first < 1e-4 < min(later)


@slow
@pytest.mark.parametrize(("stage", "family"), [(0, "llama"), (1, "gpt_neox"), (2, "qwen3_moe"), (3, "mixtral")])
def test_whole_weights_have_their_sources_names_at_any_stage(stage, family, grpo, config, tmp_path):
    model = tiny.save(tmp_path / "model", family)
    grpo |= {"model_name": model, "deepspeed_config": config(zero={"stage": stage}), "max_steps": 2}
    with Vllm(model) as server:
        train(**grpo, sampler_url=server.url)
    assert max(column(grpo["output_dir"], "sampler_mismatch")) < 1e-4


@slow
@kinds((Vllm, "lora"), (Sglang, "full"))
def test_a_server_that_stays_away_stops_the_run_with_its_last_step_saved(kind, tuning, grpo, llama):
    with kind(llama) as server:
        after_episodes(server, 24, server.go_away)
        output = zerotune("train", ranks=2, status=2, **grpo, sampler_url=server.url, sampler_timeout=2)
        assert "has not been available for 2 seconds" in output
        assert steps_in(grpo["output_dir"]) == [2]
        server.restart()
        assert "Resuming from" in train(**grpo, sampler_url=server.url)
        assert_cleaned_up(server, grpo)
    assert max(assert_equals_plain_pytorch(grpo)) < 1e-3


@slow
@kinds((Vllm, "full"), (Sglang, "lora"))
def test_a_server_that_goes_away_during_an_update_stops_the_run_too(kind, tuning, grpo, llama):
    def leave_at_the_third(path, body):
        if path in ("/collective_rpc", "/load_lora_adapter") and server.count(path) == 2:
            server.go_away()

    with kind(llama, before_request=leave_at_the_third) as server:
        output = zerotune("train", ranks=2, status=2, **grpo, sampler_url=server.url, sampler_timeout=2)
    assert "has not been available" in output and steps_in(grpo["output_dir"]) == [2]


@slow
@kinds((Vllm, "lora"), (Sglang, "full"))
def test_what_a_killed_run_leaves_is_removed(kind, tuning, grpo, llama):
    def kill_in_the_second_update(path, body):
        if path in ("/v1/load_lora_adapter", "/update_weights_from_disk") and server.count(path) == 1:
            for process in launch.processes:
                os.kill(process.pid, signal.SIGKILL)

    with kind(llama, before_request=kill_in_the_second_update) as server:
        launch = Launch(command, ["train", *words(**grpo, sampler_url=server.url)])
        assert launch.finish().statuses == [-signal.SIGKILL] * 2
        assert list(grpo["output_dir"].glob("sampler_weights/*/2/*.safetensors"))
        assert server.engine.adapters or server.engine.is_paused
        train(**grpo, sampler_url=server.url)
        assert_cleaned_up(server, grpo)


@slow
@every_kind
def test_an_ignored_update_is_noticed_although_it_is_far_within_the_tolerance(kind, tuning, grpo, llama):
    grpo |= {"learning_rate": 1e-4, "max_steps": 8}
    if tuning == "lora":
        grpo |= {"load_lora_from": None, "lora_r": 4}
    with kind(llama, ignores_updates=True) as server:
        output = zerotune("train", ranks=2, status=2, **grpo, sampler_url=server.url)
        assert_cleaned_up(server, grpo)
    assert "has ignored an update" in output and len(steps_in(grpo["output_dir"])) == 1
    assert max(column(grpo["output_dir"], "sampler_mismatch")) < 0.01


@slow
@pytest.mark.parametrize(
    "changes",
    [{}, {"learning_rate": 1e-6}, {"precision": "bf16", "learning_rate": 1e-4}, {"load_in_4bit": True, "lora_r": 4}],
    ids=["fp32", "small updates", "bf16", "4 bits"],
)
def test_rounding_is_not_taken_for_another_policy(changes, grpo, llama):
    with Vllm(llama, dtype=torch.bfloat16) as server:
        train(**grpo | changes | {"max_steps": 5}, sampler_url=server.url)
    assert max(column(grpo["output_dir"], "sampler_mismatch")) > 1e-4


def refusal(server, flags, **changes):
    with server:
        output = zerotune("train", ranks=2, status=2, **flags | changes, sampler_url=server.url)
    assert not any(map(is_episode, server.jobs)) and not server.engine.adapters
    return output


def test_a_server_with_another_model_is_refused(grpo, tmp_path):
    other = tiny.save(tmp_path / "other", seed=1)
    assert "does not have the policy" in refusal(Sglang(other), grpo, lora_r=2)


@slow
def test_a_server_with_another_tokenizer_is_refused(grpo, tmp_path):
    other = tiny.save(tmp_path / "other", words=tiny.tokenizer("pieces"))
    assert "has another tokenizer" in refusal(Vllm(other), grpo)


def test_logps_before_the_temperature_are_refused(grpo, llama):
    server = Vllm(llama, logprobs_mode="raw_logprobs")
    assert "--logprobs-mode processed_logprobs" in refusal(server, grpo, temperature=0.98)


@slow
@pytest.mark.parametrize(
    ("kind", "server_flags", "changes", "message"),
    [
        (Sglang, {"returns_original_logprob": True}, {"temperature": 0.9}, "SGLANG_RETURN_ORIGINAL_LOGPROB"),
        (Vllm, {}, {"top_p": 0.95}, "--logprobs-mode raw_logprobs"),
        (Vllm, {"has_dev_mode": False}, {}, "VLLM_SERVER_DEV_MODE=1"),
        (Vllm, {"allows_lora_updates": False}, {"lora_r": 2}, "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        (Vllm, {"max_lora_rank": 1}, {"lora_r": 2}, "--max-lora-rank"),
        (Sglang, {"context_length": 10}, {}, "--context-length"),
        (Sglang, {}, {"lora_r": 2, "modules_to_save": "norm"}, "--modules_to_save"),
    ],
)
def test_what_a_server_cannot_do_is_refused_with_the_way_out(kind, server_flags, changes, message, grpo, llama):
    assert message in refusal(kind(llama, **server_flags), grpo, **changes)


@slow
@pytest.mark.parametrize(
    ("kind", "server_flags", "temperature"), [(Sglang, {}, 0.7), (Vllm, {"logprobs_mode": "raw_logprobs"}, 1.0)]
)
def test_top_p_and_top_k_work_where_the_logps_come_before_them(kind, server_flags, temperature, grpo, llama):
    grpo |= {"temperature": temperature, "top_p": 0.5, "top_k": 7, "max_steps": 2}
    with kind(llama, **server_flags) as server:
        train(**grpo, sampler_url=server.url)
    assert {(job.top_p, job.top_k) for job in server.jobs if is_episode(job)} == {(0.5, 7)}
    assert max(assert_equals_plain_pytorch(grpo)) < 1e-3


@slow
@kinds((Vllm, "lora"))
def test_a_vllm_that_answers_for_any_name_never_samples_from_the_base_model(kind, tuning, grpo, llama):
    with kind(llama, skips_name_validation=True) as server:
        after_episodes(server, 14, server.restart)
        train(**grpo, sampler_url=server.url)
    assert any(job.adapter is None for job in server.jobs)
    assert max(assert_equals_plain_pytorch(grpo)) < 1e-3


@pytest.mark.parametrize("url", ["me:hunter2@127.0.0.1:1", "http://me:hunter2", "http://127.0.0.1:1?key=hunter2"])
def test_a_malformed_url_is_refused_and_not_shown(url, grpo):
    output = zerotune("train", status=2, **grpo, sampler_url=url)
    assert "--sampler_url must look like" in output and "hunter2" not in output
    assert not grpo["output_dir"].exists()


@slow
@kinds((Vllm, "full"), (Sglang, "lora"))
def test_evaluate_gives_the_server_each_checkpoint(kind, tuning, grpo, llama):
    def rewards():
        with (run / "evaluation.csv").open() as table:
            return [float(row["eval_reward"]) for row in csv.DictReader(table)]

    run = grpo["output_dir"]
    grpo |= {"eval_dataset": grpo["dataset_name"], "eval_fraction": None, "eval_steps": 1, "save_steps": 1}
    with kind(llama) as server:
        train(**grpo | {"max_steps": 2, "learning_rate": 0.02}, sampler_url=server.url, max_staleness=1)
        zerotune("evaluate", run, ranks=2, sampler_url=server.url)
        assert rewards() == pytest.approx(column(run, "eval_reward")) and len(set(rewards())) > 1
        assert_cleaned_up(server, grpo)
        server.log.clear()
        zerotune("evaluate", run)
        assert not server.log
    assert json.loads((run / "run.json").read_text())["options"]["sampler_url"] == server.url


@slow
def test_a_model_that_the_server_has_is_evaluated_without_an_update(llama, tmp_path):
    flags = runs.data_and_reward(tmp_path) | {"output": tmp_path / "table.csv", "output_dir": tmp_path}
    with Sglang(llama) as server:
        zerotune("evaluate", llama, **flags, sampler_url=server.url)
        assert server.engine.label == "default" and any(map(is_episode, server.jobs))
        zerotune("evaluate", tiny.save(tmp_path / "other", seed=1), llama, **flags, sampler_url=server.url)
        assert server.count("/update_weights_from_disk") == 2
    assert not (tmp_path / "sampler_weights").exists()
