import json
import shutil
import signal

import pytest

from tests.checkpoint.runs import assert_same_run, snapshot, stop
from tests.support import plain, tiny
from tests.support.ranks import column, metrics, train, zerotune


@pytest.mark.parametrize(
    ("kind", "number", "changes"),
    [
        ("single", signal.SIGTERM, {}),
        pytest.param("pair", signal.SIGUSR1, {}, marks=pytest.mark.slow),
        ("single", signal.SIGINT, {"precision": "bf16"}),
    ],
)
def test_on_the_same_ranks_it_is_bit_identical(epochs, files, tmp_path, kind, number, changes):
    epochs |= changes | {
        "model_name": tiny.save(tmp_path / "model", attention_dropout=0.2),
        "dataset_name": files[kind],
        "deepspeed_config": "zero3",
    }
    train(**epochs | {"output_dir": tmp_path / "unbroken"})
    stop(5, epochs, number=number)
    output = train(**epochs)
    assert "Resuming from" in output and "Reference pass" not in output
    assert_same_run(epochs["output_dir"], tmp_path / "unbroken", 0)


@pytest.mark.parametrize(
    ("kind", "optimizer"),
    [
        pytest.param("single", "adamw", marks=pytest.mark.slow),
        ("pair", "adamw"),
        pytest.param("single", "rmsprop", marks=pytest.mark.slow),
    ],
)
def test_through_2_1_and_3_ranks(epochs, files, tmp_path, kind, optimizer):
    epochs |= {"deepspeed_config": "zero3"} if kind == "pair" else {}
    epochs |= {"dataset_name": files[kind], "optimizer": optimizer, "learning_rate": 3e-4}
    train(**epochs | {"output_dir": tmp_path / "unbroken"})
    stop(4, epochs)
    stop(7, epochs | {"micro_batch_tokens": 20}, ranks=1)
    train(3, **epochs)
    assert_same_run(epochs["output_dir"], tmp_path / "unbroken", 1e-5)


@pytest.mark.slow
def test_through_other_zero_stages(epochs, config, tmp_path):
    train(**epochs | {"output_dir": tmp_path / "unbroken"})
    stop(2, epochs)
    stop(4, epochs | {"deepspeed_config": "zero2"})
    stop(6, epochs | {"deepspeed_config": config("zero2", zero={"stage": 1})}, ranks=1)
    train(**epochs | {"deepspeed_config": config("zero3_offload_params")})
    assert_same_run(epochs["output_dir"], tmp_path / "unbroken", 1e-5)


def test_a_finished_run_says_so_and_a_benchmark_leaves_it_alone(finished, flags):
    before = snapshot(finished)
    assert "already finished" in train(**flags)
    train(1, **flags, bench_start=1, bench_steps=2)
    assert {
        path: content for path, content in snapshot(finished).items() if "bench" not in str(path.relative_to(finished))
    } == before


def test_a_longer_run_keeps_its_wandb_run_and_the_users_files(finished, flags):
    (finished / "step_3" / "notes.txt").write_text("mine")
    for name in ("step_1", "step_5", "step_3_copy"):
        (finished / name).mkdir()
        (finished / name / "theirs.bin").write_text(name)
    train(1, **flags | {"max_steps": 10, "checkpoint_steps": 1, "wandb_name": "offline"})
    assert column(finished, "step") == list(range(1, 11))
    assert sorted(path.name for path in finished.glob("*step_*")) == [
        "kept_from_step_3",
        "other_step_5",
        "step_1",
        "step_10",
        "step_3_copy",
        "step_9",
    ]
    assert len({path.name.rpartition("-")[2] for path in finished.glob("wandb/offline-run-*")}) == 1
    assert len(list(finished.glob("wandb/offline-run-*"))) == 2
    assert json.loads((finished / "final" / "zerotune.json").read_text())["step"] == 10


@pytest.mark.parametrize("damage", ["truncated", "flipped", "no manifest"])
def test_a_damaged_checkpoint_is_named_and_passed_over(finished, finished_once, flags, damage):
    shard = finished / "step_4" / "rank_0.safetensors"
    content = shard.read_bytes()
    shard.write_bytes(
        {"truncated": content[:-100], "flipped": content[:-1] + bytes([content[-1] ^ 1])}.get(damage, content)
    )
    if damage == "no manifest":
        (finished / "step_4" / "manifest.json").unlink()
    assert "is damaged" in zerotune("export", finished / "step_4", finished / "out", status=2)
    output = train(1, **flags)
    assert f"{finished}/step_4 is damaged" in output and f"Resuming from {finished}/step_3" in output
    assert_same_run(finished, finished_once, 0)


def test_another_run_is_refused_with_the_difference(finished, flags, files, tmp_path):
    before, longer = snapshot(finished), flags | {"max_steps": 6}
    edited = tiny.write_jsonl(tmp_path / "edited.jsonl", tiny.rows("single", 10) + tiny.rows("single", 1, seed=1))
    for changes, shown in [
        ({"batch_size": 4}, "--batch_size: was 5, is now 4"),
        ({"dataset_name": edited}, "training data: was 11 examples"),
        ({"dataset_name": files["pair"], "objective": "dpo"}, "--objective: was sft, is now dpo"),
        ({"model_name": tiny.save(tmp_path / "other", seed=1)}, "--model_name: was"),
        ({"learning_rate": 0.5}, "To resume with the change, pass --resume_from"),
    ]:
        assert shown in train(1, **longer | changes, status=2)
    assert snapshot(finished) == before
    moved = {
        "model_name": shutil.copytree(flags["model_name"], tmp_path / "moved"),
        "dataset_name": shutil.copy(files["single"], tmp_path),
    }
    assert "Resuming" in train(1, **longer | moved)


def test_override_moves_the_old_run_aside(finished, finished_once, flags):
    train(1, **flags | {"batch_size": 3, "max_steps": 2, "override_checkpoints": True})
    assert [path.name for path in finished.glob("step_*")] == ["step_2"]
    assert sorted(path.name for path in (finished / "previous").glob("step_*")) == ["step_3", "step_4"]
    assert_same_run(finished / "previous", finished_once, 0)


def test_resume_from_goes_back_once_and_not_again_after_a_stop(finished, flags):
    flags |= {"resume_from": finished / "step_3", "max_steps": 7, "learning_rate": 5e-4, "keep_checkpoints": 1}
    stop(5, flags, ranks=1)
    assert (finished / "previous" / "step_4").is_dir()
    assert f"Resuming from {finished}/step_5" in train(1, **flags)
    assert column(finished, "lr") == [1e-3] * 3 + [5e-4] * 4


def test_resume_from_with_yet_another_rate_goes_back_again(finished, flags):
    for rate in (5e-4, 2e-4):
        train(1, **flags | {"resume_from": finished / "step_3", "learning_rate": rate})
        assert column(finished, "lr") == [1e-3] * 3 + [rate]


def test_a_stop_saves_first_and_evaluates_after_the_resume(flags, files):
    flags |= {"eval_dataset": files["single"], "eval_steps": 2}
    stop(2, flags, ranks=1)
    assert len(column(flags["output_dir"], "eval_loss")) == 1
    train(1, **flags)
    assert [line["step"] for line in metrics(flags["output_dir"], "eval_loss")] == [0, 2, 4]


def test_saves_by_epoch_by_minute_and_for_the_best(flags, tmp_path):
    held = tiny.write_jsonl(tmp_path / "held.jsonl", [{"prompt": "a\n", "completion": "QZX#" * 3}])
    train(
        1,
        **flags
        | {
            "max_steps": 7,
            "checkpoint_epochs": 1,
            "keep_best": True,
            "eval_steps": 1,
            "eval_dataset": held,
            "learning_rate": 0.02,
        },
    )
    best = min(metrics(flags["output_dir"], "eval_loss")[1:], key=lambda line: line["eval_loss"])["step"]
    assert best < 6
    assert {path.name for path in flags["output_dir"].glob("step_*")} == {f"step_{best}", "step_6", "step_7"}
    assert train(1, **flags | {"output_dir": tmp_path / "timed", "checkpoint_minutes": 1e-9}).count("Saved") == 4


def test_max_minutes_saves_and_leaves(flags):
    assert "Stopped by --max_minutes after step 1" in train(**flags, max_minutes=1e-9, status=75)
    assert (flags["output_dir"] / "step_1").is_dir() and not (flags["output_dir"] / "final").exists()


def test_new_weights_at_the_same_path_get_a_new_reference(flags, files, tmp_path):
    for seed in (1, 2):
        train(
            1,
            **flags
            | {
                "model_name": tiny.save(tmp_path / "model", seed=seed),
                "dataset_name": files["pair"],
                "override_checkpoints": True,
            },
        )
        assert column(flags["output_dir"], "loss")[0] == pytest.approx(0.693147, abs=1e-5)


def test_export_in_shards(finished, tmp_path):
    zerotune("export", finished / "step_4", tmp_path / "out", shard_gib=4e-5)
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 1
    plain.assert_same_weights(plain.load(tmp_path / "out").state_dict(), plain.load(finished / "final").state_dict(), 0)
    assert "not an empty folder" in zerotune("export", finished / "step_4", tmp_path / "out", status=2)


def test_a_killed_run_that_is_shortened_to_its_checkpoint_forgets_the_lost_steps(finished, flags):
    for name in ("step_4", "final"):
        shutil.rmtree(finished / name)
    assert "already finished" in train(1, **flags | {"max_steps": 3})
    assert column(finished, "step") == [1, 2, 3] and "3 of 3" in (finished / "report.html").read_text()


def test_without_checkpoints_only_a_whole_export_counts_as_finished(finished, flags):
    for name in ("step_3", "step_4"):
        shutil.rmtree(finished / name)
    assert "already finished" in train(1, **flags)
    (finished / "final" / "model.safetensors").unlink()
    assert "is not this run's whole result" in train(1, **flags, status=2)


@pytest.mark.parametrize(
    ("changes", "shards"),
    [({"special_tokens": "<x>"}, "true"), pytest.param({"objective": "csft"}, "auto", marks=pytest.mark.slow)],
)
def test_trainable_token_rows_of_a_tied_model_resume_on_the_shipped_config(epochs, files, tmp_path, changes, shards):
    epochs |= changes | {
        "deepspeed_config": "zero3",
        "lora_r": 2,
        "shard_frozen_weights": shards,
        "num_train_epochs": 1,
    }
    epochs["dataset_name"] = files["labelled" if "objective" in changes else "single"]
    train(**epochs | {"output_dir": tmp_path / "unbroken"})
    stop(2, epochs)
    train(**epochs)
    assert_same_run(epochs["output_dir"], tmp_path / "unbroken", 0)
