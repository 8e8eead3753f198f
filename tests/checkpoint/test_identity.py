"""What identifies a run includes all that changes its result, and not the date, the path or the number of ranks."""

import json
import os
import shutil
import time
from importlib import resources

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.checkpoint.runs import as_first_release, assert_same_run, steps_in, stop
from tests.support import tiny
from tests.support.ranks import Launch, column, command, metrics, train, words, zerotune
from zerotune.checkpoint.examples import _match
from zerotune.checkpoint.stored import Checkpoint
from zerotune.data.order import shuffled
from zerotune.inference.cache import OutputCache


def in_time_zone(zone, line):
    os.environ["TZ"] = zone
    time.tzset()
    command(line)


@pytest.mark.parametrize(("template", "is_old"), [("llama3_2", False), ("gptoss", False), ("llama3_2", True)])
def test_a_template_that_prints_the_date_resumes_on_another_day(flags, tmp_path, template, is_old):
    flags |= {"chat_template": resources.files("trl") / "chat_templates" / f"{template}.jinja"}
    flags |= {"apply_chat_template": True, "batch_size": 2}
    for steps, zone in ((1, "AAA+12"), (2, "AAA-12")):
        empty_cache = {"ZEROTUNE_CACHE": str(tmp_path / zone)}
        result = Launch(in_time_zone, zone, words(**flags | {"max_steps": steps}), ranks=1, environment=empty_cache)
        assert (result := result.finish()).statuses == [0], result.output
        if steps == 1:
            began = Checkpoint(flags["output_dir"] / "step_1").state()["options"]["chat_template_date"]
            if is_old:
                as_first_release(flags["output_dir"] / "step_1")
    assert "Resuming" in result.output
    assert Checkpoint(flags["output_dir"] / "step_2").state()["options"]["chat_template_date"] == began
    assert "--chat_template_date: was" in train(1, **flags, chat_template_date="2020-02-02", status=2)


def test_the_optimizer_and_scheduler_of_the_deepspeed_json_identify_the_run(flags, config):
    def json_with(momentum=0.9, scheduler="WarmupLR", **params):
        optimizer = {"type": "SGD", "params": {"momentum": momentum}}
        return {"deepspeed_config": config(optimizer=optimizer, scheduler={"type": scheduler, "params": params})}

    flags |= {"lr_scheduler": None, "max_steps": 1}
    train(1, **flags | json_with())
    flags |= {"max_steps": 2}
    for changed in (json_with(momentum=0.5), json_with(scheduler="WarmupDecayLR"), json_with(warmup_min_lr=1e-4)):
        assert "To resume with the change, pass --resume_from" in train(1, **flags | changed, status=2)
    flags |= {"resume_from": flags["output_dir"] / "step_1"}
    assert "turned on: was ['momentum']" in train(1, **flags | json_with(momentum=0), status=2)
    for momentum in (0.5, 0.7):
        assert f"Resuming from {flags['resume_from']}" in train(1, **flags | json_with(momentum))


@pytest.mark.parametrize("is_origin_gone", [False, True])
def test_a_moved_resume_from_run_goes_on_from_its_own_progress(finished_once, flags, tmp_path, is_origin_gone):
    def inside(project):
        return flags | {"resume_from": project / "a" / "step_3", "output_dir": project / "b", "max_steps": 6}

    shutil.copytree(finished_once, tmp_path / "project" / "a", symlinks=True)
    stop(5, inside(tmp_path / "project"), ranks=1)
    moved = (tmp_path / "project").rename(tmp_path / "moved")
    if is_origin_gone:
        shutil.rmtree(moved / "a")
    assert f"Resuming from {moved}/b/step_5" in train(1, **inside(moved))


@pytest.mark.slow
def test_a_json_with_only_a_micro_batch_size_resumes_on_fewer_ranks(flags, config, tmp_path):
    per_rank = {"train_batch_size": "auto", "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 1}
    flags |= {"deepspeed_config": config(**per_rank), "batch_size": None}
    train(**flags | {"output_dir": tmp_path / "unbroken"})
    stop(2, flags)
    assert "--batch_size: was 4, is now 2" in train(1, **flags | {"batch_size": 2}, status=2)
    assert "--batch_size 4 overrides 2" in train(1, **flags)
    assert_same_run(flags["output_dir"], tmp_path / "unbroken", 1e-5)


def recording_rows(line, file):
    """Run, and note the digests of the examples that are trained on and evaluated."""
    from zerotune.training.step import Trainer

    def noting(kind, function, examples_of):
        def noted(*arguments):
            with open(file, "a") as log:
                print(json.dumps([kind, [example.digest for example in examples_of(arguments[1])]]), file=log)
            return function(*arguments)

        return noted

    Trainer.step = noting("train", Trainer.step, lambda loaded: loaded.examples)
    Trainer.evaluate = noting("eval", Trainer.evaluate, lambda corpus: corpus.examples(corpus.eval))
    command(line)


def test_mended_data_resumes_with_the_same_eval_rows_and_the_unseen_examples(flags, tmp_path):
    rows, log = tiny.rows("single", 30), tmp_path / "log"
    data = tiny.write_jsonl(tmp_path / "data.jsonl", rows)
    flags |= {"dataset_name": data, "no_shuffle": None, "batch_size": 4, "eval_fraction": 0.2}

    def run(steps, **more):
        result = Launch(recording_rows, words(**flags | {"max_steps": steps}, **more), log, ranks=1).finish()
        assert result.statuses == [0], result.output
        return result.output

    run(2)
    trained_rows = np.setdiff1d(np.arange(30), shuffled(30, 42, 1)[:6])
    removed, edited = trained_rows[shuffled(24, 42, 0, 0)[[10, 20]]]  # Neither is in the first two steps.
    rows[edited] = {"prompt": "fixed\n", "completion": "row"}
    del rows[removed]
    tiny.write_jsonl(data, rows)
    assert "pass --allow_changed_data" in train(1, **flags, status=2)
    output = run(4, allow_changed_data=True)
    assert f"of its 24 examples 2 are gone, and 1 is new ({data} row {edited - (removed < edited)})" in output
    assert "has changed" not in run(6)
    noted = [json.loads(line) for line in log.read_text().splitlines()]
    trained = [digest for kind, digests in noted if kind == "train" for digest in digests]
    (held_out,) = {frozenset(digests) for kind, digests in noted if kind == "eval"}
    assert len(trained) == len(set(trained)) == 23 and len(held_out) == 6 and not held_out & set(trained)
    assert "may have been trained on" not in zerotune("evaluate", flags["output_dir"] / "step_6", output=tmp_path)


@given(*[st.lists(st.integers(0, 5), max_size=12)] * 2)
def test_matching_old_examples_to_new_uses_each_new_one_once(old, new):
    matched, added = _match(np.array(old, np.int64), np.array(new, np.int64))
    assert sorted([*matched[matched >= 0], *added]) == list(range(len(new)))
    assert all(new[position] == digest for digest, position in zip(old, matched, strict=True) if position >= 0)
    assert not {new[position] for position in added} & set(np.array(old)[matched < 0])


@pytest.mark.parametrize("is_old", [False, True])
def test_validation_is_held_out_unless_the_run_began_with_test(flags, tmp_path, is_old):
    (data := tmp_path / "data").mkdir()
    for seed, (split, count) in enumerate({"train": 9, "validation": 2, "test": 3}.items()):
        tiny.write_jsonl(data / f"{split}.jsonl", tiny.rows("single", count, seed))
    flags |= {"dataset_name": data, "eval_fraction": None}
    train(1, **flags | {"max_steps": 1, "eval_split": "test" if is_old else None})
    if is_old:
        as_first_release(flags["output_dir"] / "step_1")
    output = train(1, **flags | {"max_steps": 2})
    assert ("test.jsonl held out" if is_old else "validation.jsonl held out") in output
    assert f"{3 if is_old else 2} eval examples" in output


@pytest.fixture
def overfitting(flags, tmp_path):
    """A run whose eval loss is lowest early on."""
    held = tiny.write_jsonl(tmp_path / "held.jsonl", [{"prompt": "a\n", "completion": "QZX#" * 3}])
    return flags | {
        "keep_best": True,
        "eval_steps": 1,
        "eval_dataset": held,
        "learning_rate": 0.02,
        "keep_checkpoints": 1,
    }


def best_step(run):
    return min(metrics(run, "eval_loss")[1:], key=lambda line: line["eval_loss"])["step"]


def test_the_best_is_kept_through_a_stop_a_dropped_flag_and_another_eval_set(overfitting, files, tmp_path):
    run = overfitting["output_dir"]
    train(1, **overfitting | {"output_dir": tmp_path / "unbroken"})
    assert (best := best_step(tmp_path / "unbroken")) < 4
    stop(best, overfitting, ranks=1)
    train(1, **overfitting)
    assert steps_in(run) == [best, 4] and column(run, "eval_loss") == column(tmp_path / "unbroken", "eval_loss")
    assert f"step_{best}, the best while" in train(1, **overfitting | {"keep_best": "false", "max_steps": 5})
    assert steps_in(run) == [best, 5]
    output = train(1, **overfitting | {"eval_dataset": files["single"], "max_steps": 7})
    assert "the eval set has changed" in output and steps_in(run)[0] == best
    assert Checkpoint(run / "step_7").state()["best"]["step"] > 5


def test_damaged_reference_scores_are_computed_again(flags, files):
    train(1, **flags | {"dataset_name": files["pair"], "max_steps": 1})
    (file,) = flags["output_dir"].glob("reference/*/*.npz")
    content, whole = file.read_bytes(), OutputCache(file.parent, "logps").values
    for at in range(len(content)):
        file.write_bytes(content[:at] + bytes([content[at] ^ 1 << at % 8]) + content[at + 1 :])
        assert all(
            np.array_equal(values, whole[digest]) for digest, values in OutputCache(file.parent, "logps").values.items()
        )


def test_changed_data_that_leaves_no_step_is_refused(epochs, tmp_path):
    rows, data = tiny.rows("single", 20), tmp_path / "d.jsonl"
    epochs |= {"dataset_name": tiny.write_jsonl(data, rows), "num_train_epochs": 1}
    stop(2, epochs, ranks=1)
    tiny.write_jsonl(data, rows[:10])
    assert "a run of 2 steps, and 2 are already done" in train(1, **epochs, allow_changed_data=True, status=2)
