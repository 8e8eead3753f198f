"""What surrounds sampling in a run: stop tokens, added tokens, the log, and reward functions that misbehave."""

import json
import os
import shutil

import pytest

from tests.model.test_accounting import edit_config
from tests.support import tiny
from tests.support.ranks import Launch, column, command, train, words, zerotune

REWARDS = """
import os

def highest(completion_ids):
    return list(map(max, completion_ids))

def wandering(completion_ids):
    os.chdir("/")
    return list(map(sum, completion_ids))

def some(completion_ids, skip):
    return [None if skipped else sum(ids) for ids, skipped in zip(completion_ids, skip)]
"""


@pytest.fixture
def grpo(flags, tmp_path):
    (tmp_path / "my.py").write_text(REWARDS)
    sampling = {"num_generations": 2, "max_completion_length": 4, "max_steps": 1}
    return lambda name, **changes: flags | sampling | {"reward_funcs": f"{tmp_path}/my.py:{name}"} | changes


def test_a_student_stops_on_its_teachers_stop_tokens(flags, tmp_path):
    """The teacher counts half of the vocabulary among them, so that even a random student soon draws one."""
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([f"<end{index}>" for index in range(340)], special_tokens=True)
    student, teacher = (tiny.save(tmp_path / name, words=tokenizer, vocabulary=680) for name in ("student", "teacher"))
    edit_config(teacher, "generation_config.json", eos_token_id=list(range(340, 680)))
    flags |= {"model_name": student, "teacher_model": teacher, "on_policy": True, "max_completion_length": 30}
    train(1, **flags | {"max_steps": 1})
    assert column(flags["output_dir"], "truncated_share") == [0]
    for name in ("generation_config.json", "config.json"):
        assert json.loads((flags["output_dir"] / "final" / name).read_text())["eos_token_id"] == [2, *range(340, 680)]


def test_added_tokens_are_sampled_and_endless_completions_get_a_notice(grpo):
    flags = grpo("highest", special_tokens=[f"<t{index}>" for index in range(1000)], max_steps=5)
    assert "nearly all completions have reached --max_completion_length" in train(1, **flags)
    assert min(column(flags["output_dir"], "reward")) > 341


def from_folder(folder, line):
    os.chdir(folder)
    command(line)


def test_a_reward_function_may_change_the_working_folder(grpo, tmp_path):
    flags = grpo("wandering", output_dir="relative", max_steps=3, checkpoint_steps=1)
    result = Launch(from_folder, tmp_path, words(**flags), ranks=1).finish()
    assert result.statuses == [0] and column(tmp_path / "relative", "step") == [1, 2, 3], result.output


def test_a_shortened_run_forgets_the_rollouts_of_later_steps(grpo):
    flags = grpo("highest", max_steps=3, checkpoint_steps=2)
    train(1, **flags)
    shutil.rmtree(flags["output_dir"] / "step_3")
    train(1, **flags | {"max_steps": 2})
    lines = (flags["output_dir"] / "rollouts.jsonl").read_text().splitlines()
    assert {json.loads(line)["step"] for line in lines} == {1, 2}


def test_the_unscored_share_counts_every_eval_source(grpo, tmp_path):
    def source(name, skipped):
        rows = [{"prompt": f"{name} {index}", "skip": index < skipped} for index in range(4)]
        return tiny.write_jsonl(tmp_path / f"{name}.jsonl", rows)

    flags = grpo("some", dataset_name=source("train", 0), eval_dataset=[source("a", 2), source("b", 0)])
    train(1, **flags)
    assert column(flags["output_dir"], "eval_unscored_share") == [0.25, 0.25]


def test_the_plan_loads_the_users_files(grpo, flags, files):
    assert "has no function 'absent'" in zerotune("plan", **grpo("absent"), status=2)
    assert "has the parameter skip" in zerotune("plan", **grpo("some"), status=2)
    for changes in ({"preprocessor": "absent.py:f"}, {"loss": "absent.py:f", "dataset_name": files["pair"]}):
        assert "cannot load absent.py" in zerotune("plan", **flags | changes, status=2)
