"""GRPO against a plain PyTorch loop and against TRL, each of which is given the run's own rollouts."""

import dataclasses
import json
import os
import signal

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import PeftModel
from transformers import AutoModelForSequenceClassification

from tests.checkpoint.runs import assert_same_run, steps_in, stopping_at
from tests.objectives import rewards
from tests.support import plain, tiny
from tests.support.ranks import Launch, column, metrics, train, words, zerotune
from tests.support.templates import chat
from zerotune.objectives.grpo_rewards import advantages
from zerotune.settings.recipes.table import KEYS
from zerotune.settings.schema import all_fields

ROWS = [{"prompt": row["prompt"], "level": index % 3} for index, row in enumerate(tiny.rows("single", 6))]
GROUP, LENGTH, WEIGHTS = 4, 6, [1.0, 0.5]
WORDS = tiny.tokenizer()
PREFILLED = [{"role": "user", "content": "w1"}, {"role": "assistant", "content": "w2"}]
STOPS = [2, *range(100, 160)]


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """It has many stop tokens, so that completions differ in length, and a generation config that must not leak."""
    folder = tiny.save(tmp_path_factory.mktemp("talker"))
    settings = {"eos_token_id": STOPS, "do_sample": True, "top_k": 1, "repetition_penalty": 5.0, "num_beams": 2}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture
def grpo(flags, talker, tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLOUTS", str(tmp_path / "sampled.jsonl"))
    return flags | {
        "model_name": talker,
        "dataset_name": tiny.write_jsonl(tmp_path / "prompts.jsonl", ROWS),
        "reward_funcs": [f"{rewards.__file__}:{name}" for name in ("parity", "recorded")],
        "reward_weights": WEIGHTS,
        "num_generations": GROUP,
        "max_completion_length": LENGTH,
        "batch_size": 3,
        "max_steps": 3,
        "learning_rate": 1e-2,
    }


def sampled():
    """The completions by step and prompt. The file is emptied."""
    found = {}
    with open(os.environ["ROLLOUTS"], "r+") as file:
        for step, prompt, _, ids in map(json.loads, file):
            found.setdefault((step, prompt), []).append(ids)
        file.truncate(0)
    return found


def total_rewards(row, group):
    texts = [WORDS.decode(ids[:-1] if ids[-1] in STOPS else ids) for ids in group]
    first = rewards.parity(group, [row["level"]] * GROUP)
    second = [len(text) * bool(row["level"]) / 10 for text in texts]
    return [WEIGHTS[0] * (one or 0) + WEIGHTS[1] * other for one, other in zip(first, second, strict=True)]


def plain_grpo(rollouts, reference, options):
    steps, temperature = iter(range(100)), options.get("temperature", 1)

    def logps(model, prompt, ids):
        logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1] / temperature
        return logits.log_softmax(-1)[range(len(ids)), ids]

    def loss(model, rows):
        step, terms = next(steps), []
        scores = torch.tensor([total_rewards(row, rollouts[step, row["prompt"]]) for row in rows], dtype=torch.float64)
        spread = {"group": scores.std(1, keepdim=True) + 1e-4, "batch": scores.std() + 1e-4, "none": 1}
        gains = (scores - scores.mean(1, keepdim=True)) / spread[options.get("scale_rewards", "group")]
        for row, own in zip(rows, gains, strict=True):
            prompt = WORDS(row["prompt"]).input_ids
            for ids, gain in zip(rollouts[step, row["prompt"]], own, strict=True):
                ours, theirs = logps(model, prompt, ids), logps(reference, prompt, ids).detach()
                penalty = (theirs - ours).exp() - (theirs - ours) - 1
                terms.append((ours - ours.detach()).exp() * (options.get("beta", 0) * penalty - gain))
        if options.get("loss") == "grpo":
            return torch.stack([term.mean() for term in terms]).mean()
        return torch.cat(terms).sum() / (len(terms) * LENGTH if options.get("loss") else sum(map(len, terms)))

    return loss


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss": "grpo", "beta": 0.3, "temperature": 0.7},
        {"loss": "dr_grpo", "scale_rewards": "batch", "top_p": 0.8},
    ],
    ids=["dapo", "grpo with KL", "dr_grpo"],
)
def test_one_and_two_ranks_sample_alike_and_equal_a_plain_loop(grpo, talker, tmp_path, options):
    train(1, **grpo | options | {"output_dir": tmp_path / "one"})
    rollouts = sampled()
    train(2, **grpo | options, micro_batch_tokens=20)
    assert sampled() == rollouts and {len(group) for group in rollouts.values()} == {GROUP}
    every = [ids for group in rollouts.values() for ids in group]
    assert all(not set(ids[:-1]) & set(STOPS) and (ids[-1] in STOPS or len(ids) == LENGTH) for ids in every)
    assert len(set(map(len, every))) > 3 and len({ids[0] for ids in every}) > 10

    model = plain.load(talker)
    expected = plain.train(model, plain_grpo(rollouts, plain.load(talker), options), ROWS, grpo)
    for run in (tmp_path / "one", grpo["output_dir"]):
        plain.assert_same_steps(run, expected, 1e-3)
        plain.assert_same_weights(plain.load(run / "final").state_dict(), model.state_dict(), 1e-3)
    first = metrics(tmp_path / "one")[0]
    scores = [score for row in ROWS[:3] for score in total_rewards(row, rollouts[0, row["prompt"]])]
    lengths = [len(ids) for row in ROWS[:3] for ids in rollouts[0, row["prompt"]]]
    assert [first[name] for name in ("reward", "reward_std", "completion_length")] == pytest.approx(
        [np.mean(scores), np.std(scores, ddof=1), np.mean(lengths)]
    )
    assert first["equal_rewards_share"] == pytest.approx(1 / 3) and first["logged_calls"] == 1
    assert (first["computed_tokens"] < 0.8 * first["tokens"]) == ("beta" not in options)


@pytest.mark.parametrize("stage", ["zero3", "zero2"])
def test_with_lora_the_reference_is_the_starting_adapter(grpo, talker, config, tmp_path, stage):
    train(1, **grpo | {"output_dir": tmp_path / "first", "max_steps": 1}, lora_r=2, modules_to_save="norm")
    sampled()
    adapter, grpo["deepspeed_config"] = tmp_path / "first" / "final", config(stage)
    train(2, **grpo, load_lora_from=adapter, beta=0.5, shard_frozen_weights="true" if stage == "zero3" else None)
    model, reference = (PeftModel.from_pretrained(plain.load(talker), adapter, is_trainable=True) for _ in range(2))
    expected = plain.train(model, plain_grpo(sampled(), reference, {"beta": 0.5}), ROWS, grpo)
    plain.assert_same_steps(grpo["output_dir"], expected, 1e-3)
    assert (
        column(grpo["output_dir"], "kl")[0] == pytest.approx(0, abs=1e-9) and column(grpo["output_dir"], "kl")[2] > 1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("beta", [0, 0.3])
@pytest.mark.parametrize("loss", ["dapo", "grpo", "dr_grpo"])
def test_trl_takes_the_same_steps_on_the_same_rollouts(grpo, talker, config, tmp_path, loss, beta):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    shared = {"max_steps": 2, "learning_rate": 0.1, "beta": beta, "temperature": 0.8, "weight_decay": 0}
    train(1, **grpo | shared | {"deepspeed_config": config(optimizer={"type": "SGD"})}, loss=loss, max_grad_norm=0)
    rollouts = sampled()

    def replay(prompts, trainer):
        groups = [rollouts[trainer.state.global_step, prompt] for prompt in prompts[::GROUP]]
        return {"prompt_ids": WORDS(prompts).input_ids, "completion_ids": sum(groups, []), "logprobs": None}

    def score(prompts, level, completion_ids, **_):
        groups = (({"level": level[at]}, completion_ids[at : at + GROUP]) for at in range(0, len(level), GROUP))
        return [reward for row, group in groups for reward in total_rewards(row, group)]

    settings = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "logging_steps": 1}
    settings |= {"optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 1e9, "shuffle_dataset": False}
    settings |= {"per_device_train_batch_size": 3 * GROUP, "num_generations": GROUP, "max_completion_length": LENGTH}
    arguments = trl.GRPOConfig(tmp_path / "trl", loss_type=loss, **settings, **shared)
    theirs = trl.GRPOTrainer(
        plain.load(talker),
        score,
        arguments,
        datasets.Dataset.from_list(ROWS),
        processing_class=tiny.tokenizer(),
        rollout_func=replay,
    )
    theirs.train()
    steps = [line for line in theirs.state.log_history if "loss" in line]
    plain.assert_same_steps(grpo["output_dir"], [[line[key] for line in steps] for key in ("loss", "grad_norm")], 1e-3)
    plain.assert_same_weights(plain.load(grpo["output_dir"] / "final").state_dict(), theirs.model.state_dict())


def test_a_killed_run_resumes_to_the_same_bits(grpo, tmp_path, charts):
    grpo |= {"max_steps": 4, "checkpoint_steps": 2, "beta": 0.1, "no_shuffle": None, "background_save": "false"}
    grpo |= {"eval_fraction": 0.3, "eval_steps": 1}
    train(2, **grpo | {"output_dir": tmp_path / "unbroken"})
    killed = Launch(stopping_at, 4, 1, signal.SIGKILL, words(**grpo)).finish()
    assert killed.statuses[1] == -signal.SIGKILL and "step_2" in train(2, **grpo)
    assert_same_run(grpo["output_dir"], tmp_path / "unbroken", 0)
    ours, theirs = ((run / "rollouts.jsonl").read_text() for run in (grpo["output_dir"], tmp_path / "unbroken"))
    assert ours == theirs and "<h2>Rollouts" in (grpo["output_dir"] / "report.html").read_text()
    assert column(grpo["output_dir"], "eval_reward") == [-loss for loss in column(tmp_path / "unbroken", "eval_loss")]


def test_steps_of_equal_rewards_cost_no_pass_and_get_a_notice(grpo):
    output = train(2, **grpo | {"reward_funcs": f"{rewards.__file__}:constant", "reward_weights": None, "max_steps": 5})
    assert output.count("teaches nothing") == 1
    assert {(line["loss"], line["grad_norm"], line["computed_tokens"]) for line in metrics(grpo["output_dir"])} == {
        (0, 0, 4)
    }


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("[1 / (text != BAD) for text in prompts]", "raised ZeroDivisionError: division by zero (line 3)"),
        ("['high' if text == BAD else 1 for text in prompts]", "returned 'high' for a completion"),
        ("[1 for text in prompts if text != BAD]", "It must return a number or None for each"),
    ],
)
@pytest.mark.slow
def test_a_failing_function_stops_all_ranks_after_a_save_and_can_be_mended(grpo, tmp_path, body, cause):
    (file := tmp_path / "my.py").write_text(f"BAD = {ROWS[4]['prompt']!r}\ndef reward(prompts):\n    return {body}")
    grpo |= {"reward_funcs": f"{file}:reward", "reward_weights": None}
    output = train(2, **grpo, status=2)
    assert "prompts.jsonl row 4, " in output and cause in output and steps_in(grpo["output_dir"]) == [1]
    file.write_text("def reward(completions):\n    return list(map(len, completions))")
    assert "the code of --reward_funcs has changed" in train(2, **grpo)


def test_chats_get_messages_and_their_columns_and_a_reward_model_scores_them(grpo, flags, files, tmp_path):
    train(
        1,
        **flags | {"dataset_name": files["pair"], "output_dir": tmp_path / "judge", "max_steps": 1},
        objective="reward",
    )
    rows = [{"prompt": chat(row["prompt"]), "question": "x", "answer": {"n": [at]}} for at, row in enumerate(ROWS)]
    (tmp_path / "my.py").write_text(
        "def reward(prompts, completions, answer, **rest):\n"
        "    assert 'question' in rest and 'trainer_state' in rest and prompts[0][0]['role'] == 'user'\n"
        "    assert [list(turn) for turn in completions[0]] == [['role', 'content']]\n"
        "    return [one['n'][0] for one in answer]"
    )
    grpo |= {
        "dataset_name": tiny.write_jsonl(tmp_path / "chats.jsonl", rows),
        "reward_funcs": f"{tmp_path}/my.py:reward",
    }
    train(2, **grpo | {"max_steps": 1}, reward_model=tmp_path / "judge" / "final")
    [line] = metrics(grpo["output_dir"])
    assert line["rewards_reward"] == 1 and line["reward"] == pytest.approx(1 + 0.5 * line["rewards_model"])

    judge = plain.load(tmp_path / "judge" / "final", AutoModelForSequenceClassification)
    logged = json.loads((grpo["output_dir"] / "rollouts.jsonl").read_text().splitlines()[0])
    text = WORDS.apply_chat_template(chat(logged["prompt"], logged["completion"]), tokenize=False)
    scores = [float(judge(**WORDS(one, return_tensors="pt")).logits.detach()) for one in (text, text.rstrip("\n"))]
    assert any(logged["reward"] == pytest.approx(0.5 * score, abs=1e-5) for score in scores)


def test_mistakes_are_found_before_any_weights_load(grpo, tmp_path):
    (tmp_path / "my.py").write_text("def reward(completions, solution): ...")
    output = train(1, **grpo | {"reward_funcs": f"{tmp_path}/my.py:reward", "reward_weights": None}, status=2)
    assert "has the parameter solution" in output and "level" in output and "Model:" not in output
    assert "1 weights for the rewards parity, recorded" in train(1, **grpo | {"reward_weights": 1}, status=2)
    assert "needs a reward" in train(1, **grpo | {"reward_funcs": None, "objective": "grpo"}, status=2)


@pytest.mark.slow
def test_the_plan_the_benchmark_and_evaluate_cover_it(grpo, tmp_path):
    plans = [
        json.loads(zerotune("plan", json=True, gpu="h100", **grpo | {"max_completion_length": length}).splitlines()[-1])
        for length in (LENGTH, 600)
    ]
    assert (
        plans[1]["peak_memory_bytes"] > plans[0]["peak_memory_bytes"]
        and plans[1]["seconds"][0] > 10 * plans[0]["seconds"][0]
    )
    train(2, **grpo, bench_start=0, bench_steps=1, profile_start=1, profile_steps=1)
    assert json.loads((grpo["output_dir"] / "bench.json").read_text())["phase_seconds"]["sample"] > 0
    assert '"sample"' in (grpo["output_dir"] / "trace.json").read_text()

    train(1, **grpo | {"output_dir": tmp_path / "trained", "eval_fraction": 0.3, "max_steps": 1})
    zerotune("evaluate", tmp_path / "trained", ranks=2, output=tmp_path / "out.csv")
    losses = [float(line.split(",")[1]) for line in (tmp_path / "out.csv").read_text().splitlines()[1:]]
    assert losses == pytest.approx(column(tmp_path / "trained", "eval_loss"))


@given(
    st.lists(st.lists(st.sampled_from([0.1, 0.7, -3.0, np.nan]), min_size=3, max_size=3), min_size=1, max_size=4),
    st.sampled_from(["group", "batch", "none"]),
)
def test_advantages_add_up_to_zero_and_are_exactly_zero_without_a_difference(table, scale):
    for scores, gains in zip(np.array(table), advantages(np.array(table), scale), strict=True):
        rated = ~np.isnan(scores)
        assert gains.sum() == pytest.approx(0, abs=1e-9) and not gains[~rated].any()
        assert gains.any() == (len(set(scores[rated])) > 1)


AS_FOR_TRL = """
import asyncio
from beside import SCALE

limit = asyncio.Semaphore(1)

async def one(text):
    async with limit:
        await asyncio.sleep(0)
        return None if len(text) % 3 == 0 else OFFSET + SCALE * len(text)

async def judge(completions, **kwargs):
    kwargs["log_extra"]("text", completions)
    kwargs["log_metric"]("step", kwargs["trainer_state"].global_step)
    return await asyncio.gather(*map(one, completions))
"""


def test_a_function_written_for_trl_works_and_its_edit_resets_the_best_checkpoint(grpo, tmp_path):
    (tmp_path / "beside.py").write_text("SCALE = 0.01")
    (file := tmp_path / "my.py").write_text(f"OFFSET = 100{AS_FOR_TRL}")
    grpo |= {"reward_funcs": f"{file}:judge", "reward_weights": None, "eval_fraction": 0.3, "eval_steps": 1}
    grpo |= {"keep_best": True, "scale_rewards": "false"}
    assert train(1, **grpo | {"max_steps": 2}).count("every reward function returned None") == 1
    assert column(grpo["output_dir"], "logged_step") == [0, 1]
    file.write_text(f"OFFSET = 0{AS_FOR_TRL}")
    output = train(1, **grpo | {"max_steps": 3, "early_stopping_patience": 1})
    assert "the code that scores it has changed" in output and "step_3, with eval reward 0." in output


def test_an_evaluation_without_any_reward_has_no_loss(grpo, tmp_path):
    (file := tmp_path / "my.py").write_text("def none(prompts):\n    return [None] * len(prompts)")
    grpo |= {"reward_funcs": f"{file}:none", "reward_weights": None, "eval_fraction": 0.3, "max_steps": 1}
    assert "best checkpoint" not in train(1, **grpo, keep_best=True, eval_steps=1)
    assert not any(line.get("eval_loss") is not None for line in metrics(grpo["output_dir"]))


def test_preview_names_an_assistant_prefill_and_keeps_a_prompt_of_the_greatest_length(grpo, tmp_path):
    grpo["dataset_name"] = tiny.write_jsonl(tmp_path / "chat.jsonl", [{"prompt": PREFILLED}])
    grpo["chat_template"] = "chatml"
    [line] = (line for line in zerotune("preview", json=True, **grpo).splitlines() if line.startswith("{"))
    output = zerotune("preview", **grpo | {"max_length": len(json.loads(line)["sequences"][0]["input_ids"])})
    assert "ends with an assistant turn" in output and "dropped" not in output


def test_every_key_of_trls_grpo_config_is_known():
    trl = pytest.importorskip("trl")
    assert {field.name for field in dataclasses.fields(trl.GRPOConfig)} <= {*KEYS, *all_fields()}
