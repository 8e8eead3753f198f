"""Runs with tools and environments, on real ranks."""

import json
import signal
import time

import pytest
import torch
from transformers import AutoTokenizer

from tests.checkpoint.runs import assert_same_run, steps_in, stopping_at
from tests.episodes import worlds
from tests.inference.test_sampler import with_little_room
from tests.support import agents, plain, tiny
from tests.support.ranks import Launch, column, metrics, train, words, zerotune
from tests.support.templates import chat

ROWS = [{"prompt": chat(f"GIVEN question {index}"), "level": index} for index in range(6)]
LENGTH = 200


def of_worlds(name):
    return f"{worlds.__file__}:{name}"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: agents.save(tmp_path_factory.mktemp(name), name) for name in ("chatml", "qwen3")}


@pytest.fixture
def agent(flags, models, tmp_path):
    return flags | {
        "model_name": models["chatml"],
        "dataset_name": tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS),
        "environment": of_worlds("Quiz"),
        "reward_funcs": [of_worlds("varied"), of_worlds("seen")],
        "num_generations": 4,
        "max_completion_length": LENGTH,
        "batch_size": 3,
        "max_steps": 2,
        "save_rollouts": True,
    }


def plain_loss(run):
    steps = iter(range(1, 100))

    def loss(model, _):
        terms = []
        for episode in agents.episodes(run, next(steps)):
            logps = agents.sampled_logps(model, episode)
            terms.append(-episode["advantage"] * (logps - logps.detach()).exp())
        return torch.cat(terms).mean()

    return loss


@pytest.mark.parametrize("template", [pytest.param("chatml", marks=pytest.mark.slow), "qwen3"])
def test_episodes_are_the_same_on_one_and_two_ranks_and_train_as_in_plain_pytorch(agent, models, tmp_path, template):
    agent["model_name"] = models[template]
    run, alone = agent["output_dir"], tmp_path / "alone"
    train(1, **agent | {"output_dir": alone})
    output = train(2, **agent, micro_batch_tokens=400)
    assert "tool calls failed" in output and "Tools: look_up" in output
    for step in (1, 2):
        assert agents.episodes(run, step) == agents.episodes(alone, step)
    model = plain.load(agent["model_name"])
    expected = plain.train(model, plain_loss(run), ROWS, agent)
    for folder in (run, alone):
        plain.assert_same_steps(folder, expected, 1e-3)
        plain.assert_same_weights(plain.load(folder / "final").state_dict(), model.state_dict(), 1e-3)

    tokenizer = AutoTokenizer.from_pretrained(agent["model_name"])
    episodes = agents.episodes(run, 1)
    assert [(episode["row"], episode["index"]) for episode in episodes] == [divmod(at, 4) for at in range(12)]
    results = []
    for episode in episodes:
        learned = [label for sequence in episode["sequences"] for label in sequence["labels"] if label != -100]
        turns = [message for message in episode["messages"] if message["role"] == "assistant"]
        text = tokenizer.decode(learned)
        assert "GIVEN" not in text and "error" not in text and "<|im_start|>" not in text
        assert text.count(agents.END) == len(turns) - episode["truncated"]
        assert episode["rewards"]["Quiz"] == len(episode["extra"]["keys"]) + episode["row"]
        assert episode["reward"] == pytest.approx(sum(episode["rewards"].values()))
        results += [message["content"] for message in episode["messages"] if message["role"] == "tool"]
    for kind in ("GIVEN red", "GIVEN no K", "Tool absent not found", "malformed"):
        assert any(kind in result for result in results), kind
    # Qwen3's template drops earlier reasoning once the user has spoken again.
    assert (max(len(episode["sequences"]) for episode in episodes) > 1) == (template == "qwen3")
    line = metrics(run)[0]
    assert line["tool_failures"] == pytest.approx(sum(episode["failures"] for episode in episodes) / 12)
    assert line["tool_calls"] >= len(results) / 12 and line["turns"] > 2 and line["sampler_mismatch"] < 1e-4


@pytest.mark.slow
def test_a_run_that_is_killed_between_two_updates_of_a_batch_resumes_to_the_same_bits(agent, tmp_path):
    agent |= {"num_iterations": 2, "steps_per_generation": 2, "batch_size": 1, "max_steps": 6, "beta": 0.1}
    agent |= {"checkpoint_steps": 1, "background_save": "false", "learning_rate": 0.02}
    run, unbroken = agent["output_dir"], tmp_path / "unbroken"
    train(2, **agent | {"output_dir": unbroken})
    killed = Launch(stopping_at, 3, 1, signal.SIGKILL, words(**agent)).finish()
    assert killed.statuses[1] == -signal.SIGKILL and "step_2" in train(2, **agent)
    assert_same_run(run, unbroken, 0)
    assert [agents.episodes(run, step)[0]["row"] for step in range(1, 7)] == [0, 1, 0, 1, 2, 3]
    assert all(agents.episodes(run, step) == agents.episodes(unbroken, step) for step in range(1, 7))
    assert column(run, "clipped_share")[0] == 0 < max(column(run, "clipped_share"))


@pytest.mark.slow
def test_ranks_in_lockstep_play_the_same_episodes(agent, tmp_path):
    """With one prompt, the second rank has no episode at all."""
    agent |= {"batch_size": 5, "num_generations": 2, "max_completion_length": 70}
    train(1, **agent)
    result = Launch(with_little_room, words(**agent | {"output_dir": tmp_path / "tight"})).finish()
    assert result.statuses == [0, 0] and "each token gathers the weights again" in result.output, result.output
    for step in (1, 2):
        assert agents.episodes(tmp_path / "tight", step) == agents.episodes(agent["output_dir"], step)


def test_a_broken_environment_stops_all_ranks_after_a_save(agent, monkeypatch):
    monkeypatch.setenv("BROKEN_LEVEL", "5")
    output = train(2, **agent, status=2)
    assert "Quiz.get_reward, on " in output and "row 5, raised OSError: the judge is down (line" in output
    assert steps_in(agent["output_dir"]) == [1]


@pytest.fixture
def waiting(agent, tmp_path):
    model = tiny.save(tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(100, 260))}))
    return agent | {"model_name": model, "reward_funcs": None, "max_steps": 1}


def test_all_episodes_wait_for_their_environments_at_once(waiting):
    train(1, **waiting | {"environment": of_worlds("Meeting")}, tool_timeout=2)
    assert column(waiting["output_dir"], "turns") == [3]


def test_replies_that_never_fit_or_that_spell_a_control_token_get_a_notice_and_a_long_task_is_refused(waiting):
    waiting |= {"environment": None, "environment_factory": of_worlds("Wordy"), "num_generations": 2}
    assert "allow 30. Shorten it" in train(1, **waiting, max_length=30, status=2)
    output = train(1, **waiting | {"max_steps": 5}, max_length=40)
    assert output.count("holds <|im_end|>") == output.count("have reached --max_completion_length") == 1


def test_code_that_is_bound_to_the_main_thread_works_and_rows_need_no_prompt(agent, tmp_path):
    rows = [{"environment": ("quiz", "database")[seed % 2], "seed": seed, "level": 1} for seed in range(6)]
    agent |= {"environment": of_worlds("BOTH"), "reward_funcs": None, "max_steps": 1, "batch_size": 4}
    output = train(2, **agent | {"dataset_name": tiny.write_jsonl(tmp_path / "seeds.jsonl", rows)})
    assert output.count("cannot run on threads of their own") == 1
    episodes = agents.episodes(agent["output_dir"], 1)
    assert episodes[4]["messages"][0] == {"role": "user", "content": "GIVEN task 1"}
    assert episodes[4]["rewards"] == {"Quiz": None, "Database": 1}
    assert "GIVEN row" in json.dumps(episodes) and "SQLite" not in json.dumps(episodes)


def test_the_limits_end_an_episode_and_evaluations_are_saved(agent, tmp_path):
    rows = [{"prompt": f"GIVEN question {index}"} for index in range(8)]
    agent |= {"environment": None, "tools": of_worlds("look_up"), "reward_funcs": of_worlds("varied"), "max_steps": 1}
    agent |= {"dataset_name": tiny.write_jsonl(tmp_path / "texts.jsonl", rows), "eval_fraction": 0.25}
    train(1, **agent | {"max_completion_length": 48, "num_generations": 16}, max_tool_calling_iterations=1)
    episodes = agents.episodes(agent["output_dir"], 1)
    assert {"stop", "no_room", "call_limit"} <= {episode["ending"] for episode in episodes}
    for episode in episodes:
        [sequence] = episode["sequences"]
        prompt_length = next(at for at, label in enumerate(sequence["labels"]) if label != -100)
        assert len(sequence["input_ids"]) - prompt_length <= 48 and sequence["labels"][-1] != -100
        assert episode["messages"][-1]["role"] == "assistant" and len(episode["messages"]) <= 4
    assert len(agents.episodes(agent["output_dir"], 0, "eval_")) == 2 * 16

    [shown, *_] = zerotune("preview", json=True, **agent).splitlines()
    prompt = json.loads(shown)["sequences"][0]["input_ids"]
    assert "Look a key up" in AutoTokenizer.from_pretrained(agent["model_name"]).decode(prompt)


@pytest.mark.slow
def test_twelve_slow_episodes_sleep_at_the_same_time(waiting, tmp_path, monkeypatch):
    """One after another, they would sleep for 72 seconds."""
    monkeypatch.setenv("SECONDS_PER_TURN", "2")
    started = time.monotonic()
    train(2, **waiting | {"environment": of_worlds("Slow")})
    assert column(waiting["output_dir"], "turns") == [3] and 6 < time.monotonic() - started < 36


@pytest.mark.slow
def test_a_hybrid_plays_episodes(agent, tmp_path):
    agent["model_name"] = agents.save(tmp_path / "model", family="qwen3_next")
    train(2, **agent, router_loss_weight=0)
    plain.assert_same_steps(
        agent["output_dir"], plain.train(plain.load(agent["model_name"]), plain_loss(agent["output_dir"]), ROWS, agent)
    )


@pytest.mark.slow
def test_a_rank_that_waits_for_anothers_long_episodes_has_not_hung(waiting, monkeypatch):
    monkeypatch.setenv("SECONDS_PER_TURN", "4")
    output = train(2, **waiting | {"environment": of_worlds("Slow"), "batch_size": 1}, hang_minutes=0.17)
    assert column(waiting["output_dir"], "turns") == [3] and "error" not in output
