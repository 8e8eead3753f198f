"""The files of episodes: what they hold, and whose they are."""

import json
import math
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from pydantic import TypeAdapter

from tests.checkpoint.runs import stopping_at
from tests.objectives import rewards
from tests.support import tiny
from tests.support.episodes import QUESTION, SYSTEM, episode
from tests.support.ranks import Launch, column, command, train, words
from zerotune import ownership
from zerotune.checkpoint import folder
from zerotune.errors import UserError
from zerotune.formats import LoggedGroup, SavedEpisode
from zerotune.hooks.episodes import EpisodeFiles, GroupsFile, rewind_episodes

GROUP = [episode(0), episode(1)]


def read(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_bytes().splitlines()]


def names(run):
    return {path.name for path in (run / "rollouts").iterdir()}


def files_of(*steps):
    return {f"{kind}_{step}.jsonl" for step in steps for kind in ("step", "eval_step")}


@pytest.fixture
def run(tmp_path):
    """It has the episodes of the steps 1, 2 and 10."""
    hooks = EpisodeFiles(tmp_path), GroupsFile(tmp_path / "groups.jsonl", 0)
    for step in (1, 2, 10):
        for hook in hooks:
            hook.after_episodes(step, GROUP)
            hook.after_eval_episodes(step, GROUP[:1])
    return tmp_path


def logged(tmp_path, episodes):
    path = tmp_path / "groups.jsonl"
    GroupsFile(path, 0).after_episodes(1, episodes)
    [group] = read(path)
    assert TypeAdapter(LoggedGroup).validate_python(group, strict=True) == group
    return group


def test_a_file_holds_the_episodes_as_they_are(run):
    assert read(run / "rollouts/step_2.jsonl") == GROUP
    assert read(run / "rollouts/eval_step_2.jsonl") == GROUP[:1]


def test_any_value_becomes_valid_json(tmp_path):
    nested = []
    for _ in range(2000):
        nested = [nested]
    extra = {"array": np.array([1.5, np.nan]), "path": Path("a"), (1, 2): np.int64(3), "nested": nested}
    odd = episode(0, reward=math.nan, answer="a\ud800", extra=extra, sampler_logps=[-math.inf])
    EpisodeFiles(tmp_path).after_episodes(1, [odd])
    [saved] = read(tmp_path / "rollouts/step_1.jsonl")
    assert (saved["reward"], saved["rewards"], saved["sampler_logps"]) == (None, {"is_correct": None}, [None])
    assert saved["messages"][-1]["content"] == "a\N{REPLACEMENT CHARACTER}"
    del saved["extra"]["nested"]
    assert saved["extra"] == {"array": [1.5, None], "path": "a", "(1, 2)": 3}
    assert logged(tmp_path, [odd])["episodes"][0]["extra"]["array"] == "[1.5, null]"


def test_a_resume_drops_only_our_own_episodes_of_later_steps(run):
    annotated = run / "rollouts/step_10.jsonl"
    annotated.write_text(json.dumps(GROUP[0] | {"note": "a hack"}) + "\n")
    (run / "rollouts/.step_11.jsonl.partial").write_text("{")
    with (run / "groups.jsonl").open("a") as file:
        file.write('{"step": 11, "ro')
    rewind_episodes(run, 2)
    GroupsFile(run / "groups.jsonl", 2)
    assert names(run) == files_of(1, 2) | {"step_10.jsonl"}
    assert [group["step"] for group in read(run / "groups.jsonl")] == [1, 2]

    EpisodeFiles(run).after_episodes(10, GROUP)
    assert read(run / "rollouts/other_step_10.jsonl")[0]["note"] == "a hack"
    EpisodeFiles(run).after_eval_episodes(0, GROUP)
    rewind_episodes(run, 0)
    assert names(run) == {"other_step_10.jsonl"}


def test_the_users_files_with_our_names_are_moved_aside(tmp_path):
    for name in ("groups.jsonl", "rollouts"):
        (tmp_path / name).write_text('{"step": 1, "members": []}\n')
    GroupsFile(tmp_path / "groups.jsonl", 0)
    rewind_episodes(tmp_path, 0)
    EpisodeFiles(tmp_path).after_episodes(1, GROUP)
    assert read(tmp_path / "other_groups.jsonl") == read(tmp_path / "other_rollouts") == [{"step": 1, "members": []}]


def test_they_are_neither_data_nor_inputs_but_a_copy_is(run):
    for path in (run / "groups.jsonl", run / "rollouts/step_1.jsonl", run / "rollouts/eval_step_1.jsonl"):
        assert ownership.is_output(path, run)
        for measuring in (False, True):
            with pytest.raises(UserError, match="is an input of this run"):
                folder.refuse_to_overwrite([str(path)], run, measuring)
    assert not ownership.is_output(Path(shutil.copy(run / "rollouts/step_1.jsonl", run)), run)


@pytest.mark.parametrize(("last_kept_step", "kept"), [(0, ()), (2, (1, 2))])
def test_the_episodes_of_abandoned_steps_move_to_previous(run, last_kept_step, kept):
    (run / "rollouts/notes.jsonl").write_text("{}\n")
    folder.move_aside(run, [], last_kept_step, [])
    assert names(run) == files_of(*kept) | {"notes.jsonl"}
    assert names(run / "previous") == files_of(1, 2, 10) - files_of(*kept)
    assert len(read(run / "previous/groups.jsonl")) == 3


def test_the_logged_group_is_the_first_that_teaches_something(tmp_path):
    teaching = [episode(index, index, index - 1.0, row=8) for index in range(3)]
    later = [one | {"row": 9} for one in teaching]
    group = logged(tmp_path, [*GROUP, *teaching, *later])
    assert (group["row"], [one["advantage"] for one in group["episodes"]]) == (8, [1, 0, -1])


def test_prompts_are_shared_as_far_as_they_are_equal(tmp_path):
    other = episode(1)
    other["messages"][1] = QUESTION | {"content": "What is 2 * 3?"}
    group = logged(tmp_path, [episode(0), other])
    assert group["prompt"] == [SYSTEM]
    own_prompts = [one["messages"][: one["prompt_messages"]] for one in group["episodes"]]
    assert own_prompts == [[QUESTION], [other["messages"][1]]]


def test_a_huge_group_makes_a_small_line_that_keeps_the_ends_of_its_texts(tmp_path):
    huge = f"start {'x' * 200_000} end"
    shared = {"tools": [{"name": "f", "description": huge}] * 20, "columns": {"tests": list(range(50_000))}}
    episodes = [episode(index, answer=huge, extra={"log": huge}, **shared) for index in range(8)]
    for one in episodes:
        one["messages"][0] = SYSTEM | {"content": huge}
    group = logged(tmp_path, episodes)
    assert (tmp_path / "groups.jsonl").stat().st_size < 55_000
    assert len(group["episodes"]) == 8 and group["prompt"][1] == QUESTION
    answer = group["episodes"][-1]["messages"][-1]["content"]
    assert answer.startswith("start x") and answer.endswith("x end") and len(answer) > 1500


@pytest.fixture
def grpo(flags, tmp_path):
    rows = [{"prompt": row["prompt"], "level": 1} for row in tiny.rows("single", 8)]
    return flags | {
        "dataset_name": tiny.write_jsonl(tmp_path / "prompts.jsonl", rows),
        "reward_funcs": f"{rewards.__file__}:parity",
        "num_generations": 3,
        "max_completion_length": 4,
        "batch_size": 2,
        "eval_fraction": 0.25,
        "eval_steps": 1,
        "save_rollouts": True,
    }


def checking_the_order(line):
    """Run, and fail if another thread could save a step that has no file yet."""
    from zerotune.checkpoint.saver import Saver

    after_update = Saver.after_update

    def checked(saver, report, is_evaluated):
        assert (saver.folder / f"rollouts/step_{report.step}.jsonl").exists()
        after_update(saver, report, is_evaluated)

    Saver.after_update = checked
    command(line)


def test_a_run_writes_a_steps_episodes_before_it_can_be_saved_and_speaks_of_rewards(grpo):
    run = grpo["output_dir"]
    result = Launch(checking_the_order, words(**grpo | {"max_steps": 1, "keep_best": True}), ranks=1).finish()
    assert result.statuses == [0], result.output
    assert names(run) == files_of(1) | {"eval_step_0.jsonl"}
    saved = TypeAdapter(list[SavedEpisode]).validate_python(read(run / "rollouts/step_1.jsonl"))
    assert [one["index"] for one in saved] == [0, 1, 2] * 2
    first, last = column(run, "eval_reward")
    assert f"Eval reward: {first:.4f} at step 0, and {last:.4f} at step 1" in result.output
    assert f"step_1, with eval reward {last:.4f}" in result.output
    assert "step 1/1  reward " in result.output and "Eval at step 1:  reward " in result.output
    assert "eval loss" not in result.output.lower()
    assert (run / "report.html").read_text().count("<article") == 3


@pytest.mark.slow
def test_the_episodes_follow_a_run_that_is_killed_shortened_and_started_anew(grpo, tmp_path):
    run = grpo["output_dir"]
    grpo |= {"checkpoint_steps": 2, "background_save": "false", "keep_checkpoints": 2}
    train(1, **grpo | {"output_dir": tmp_path / "unbroken"})
    Launch(stopping_at, 4, 0, signal.SIGKILL, words(**grpo), ranks=1).finish()
    assert "step_3.jsonl" in names(run)
    train(1, **grpo)
    for name in ("groups.jsonl", *(f"rollouts/{name}" for name in files_of(1, 2, 3, 4))):
        assert read(run / name) == read(tmp_path / "unbroken" / name)

    shutil.rmtree(run / "step_4")
    train(1, **grpo | {"max_steps": 2})
    kept = files_of(1, 2) | {"eval_step_0.jsonl"}
    assert names(run) == kept and len(read(run / "groups.jsonl")) == 2

    train(1, **grpo | {"max_steps": 1, "override_checkpoints": True, "save_rollouts": "false"})
    assert names(run / "previous") == kept and not names(run) and len(read(run / "groups.jsonl")) == 1
