"""A run owns its tokens and its options, so neither a new rule nor a new default can reach it."""

import json
import os
import shutil

import pytest

from tests.checkpoint.runs import assert_same_run, stop
from tests.support import tiny
from tests.support.ranks import Launch, column, command, train, words, zerotune


def as_a_later_release(line):
    """It ends every answer twice, draws another eval split, and has other defaults."""
    from zerotune.data import selection
    from zerotune.data.text import TextTokenizer
    from zerotune.options import sections

    completion = TextTokenizer.completion
    TextTokenizer.completion = lambda self, prompt, joint, answer: completion(
        self, prompt, [*joint, self.eos, self.eos], answer
    )
    selection._EVAL_STREAM += 10
    defaults = {
        sections.Data: {"max_length": 12, "max_eval_examples": 1},
        sections.General: {"seed": 1},
        sections.Optimizer: {"adam_betas": (0.5, 0.6)},
        sections.Adapters: {"lora_dropout": 0.5},
    }
    for section, values in defaults.items():
        for name, value in values.items():
            section.model_fields[name].default = value
        section.model_rebuild(force=True)
    command(line)


def train_later(flags, tmp_path, ranks=1):
    """The later release has a token cache of its own, as its code gives other keys."""
    cache = {"ZEROTUNE_CACHE": str(tmp_path / "later_cache")}
    result = Launch(as_a_later_release, words(**flags), ranks=ranks, environment=cache).finish()
    assert result.statuses == [0] * ranks, result.output
    return result.output


def stored_tokens(run):
    return sorted(path.name for path in (run / "tokens").iterdir())


def recorded(run):
    return json.loads((run / "run.json").read_text())


@pytest.fixture
def flags(flags, tmp_path):
    data = tiny.write_jsonl(tmp_path / "data.jsonl", tiny.rows("single", 20))
    return flags | {"dataset_name": data, "no_shuffle": None}


def test_a_run_resumes_unchanged_after_a_rule_and_defaults_have_changed(flags, tmp_path):
    flags |= {"eval_fraction": 0.2}
    train(**flags | {"output_dir": tmp_path / "unbroken"})
    stop(2, flags)
    moved = {"dataset_name": flags["dataset_name"].rename(tmp_path / "moved.jsonl")}
    output = train_later(flags | moved, tmp_path, ranks=2)
    assert "keeps options that the command leaves out: --seed 42, --max_length 2048" in output
    assert_same_run(flags["output_dir"], tmp_path / "unbroken", 0)
    assert column(flags["output_dir"], "eval_loss") == column(tmp_path / "unbroken", "eval_loss")

    train_later(flags | moved | {"output_dir": tmp_path / "new", "max_steps": 1, "max_length": 2048}, tmp_path)
    old, new = (recorded(run) for run in (flags["output_dir"], tmp_path / "new"))
    assert new["options"]["seed"] == 1 and new["data"]["held_out_examples"] == 1
    assert new["identity"]["training data"] != old["identity"]["training data"]


def test_new_eval_data_leaves_the_training_tokens_as_they_are(flags, files, tmp_path):
    run = flags["output_dir"]
    flags |= {"eval_dataset": files["single"], "keep_checkpoints": 1}
    train(1, **flags | {"max_steps": 1})
    before = stored_tokens(run)
    assert "Resuming" in train_later(
        flags | {"eval_dataset": tiny.write_jsonl(tmp_path / "e.jsonl", tiny.rows("single", 3))}, tmp_path
    )
    assert recorded(run)["data"]["held_out_examples"] == 3
    assert stored_tokens(run) == [recorded(run)["tokens"]] != before


def test_the_folder_alone_resumes_a_run_whose_data_is_gone(flags, tmp_path):
    flags |= {"eval_fraction": 0.2, "lora_r": 2, "eval_steps": 1, "deepspeed_config": None}
    assert "keeps options" not in train(1, **flags | {"output_dir": tmp_path / "unbroken"})
    stop(2, flags, ranks=1)
    flags["dataset_name"].unlink()
    run = flags["output_dir"].rename(tmp_path / "moved")
    output = train(1, output_dir=run, environment={"ZEROTUNE_CACHE": str(tmp_path / "empty")})
    assert "data.jsonl cannot be read, so the run continues on the tokens" in output and "--lora_r 2" in output
    assert_same_run(run, tmp_path / "unbroken", 0)
    assert "already finished" in train(1, output_dir=run)
    zerotune("evaluate", run / "step_4", output=tmp_path / "scores.csv")
    loss = float((tmp_path / "scores.csv").read_text().splitlines()[-1].split(",")[1])
    assert loss == pytest.approx(column(run, "eval_loss")[-1], rel=1e-5)


def test_the_tokens_are_linked_and_damaged_ones_are_made_again(flags, tmp_path):
    run, cache = flags["output_dir"], {"ZEROTUNE_CACHE": str(tmp_path / "cache")}
    train(1, **flags | {"max_steps": 1}, environment=cache)
    (part,) = run.glob("tokens/*/part_0.arrow")
    assert [part.samefile(cached) for cached in (tmp_path / "cache").glob("*.arrow")] == [True]
    intact = part.read_bytes()
    part.write_bytes(intact[:700] + bytes([intact[700] ^ 1]) + intact[701:])
    output = train(1, **flags, environment=cache)
    assert "is missing or damaged, so the data is tokenized again" in output and "keeps options" not in output
    assert part.read_bytes() == intact


def without_hard_links(line):
    def refuse(*_):
        raise OSError(18, "Invalid cross-device link")

    os.link = refuse
    command(line)


def test_a_run_that_is_moved_aside_takes_its_tokens_along(flags, files, tmp_path):
    run = flags["output_dir"]
    stop(2, flags, ranks=1)
    (old,) = stored_tokens(run)
    (run / "tokens" / "notes.txt").write_text("mine")
    line = words(**flags | {"dataset_name": files["single"], "max_steps": 1, "override_checkpoints": True})
    assert Launch(without_hard_links, line, ranks=1).finish().statuses == [0]
    assert stored_tokens(run) == sorted([recorded(run)["tokens"], "notes.txt"])
    assert stored_tokens(run / "previous") == [old]
    assert {path.stat().st_nlink for path in run.glob("tokens/*/*")} == {1}
    flags["dataset_name"].unlink()
    assert "Resuming" in train(1, output_dir=run / "previous")


def test_a_reward_file_in_the_runs_folder_is_not_run_unasked(flags, tmp_path):
    run = flags["output_dir"]
    run.mkdir()
    (run / "my.py").write_text("def one(completions):\n    return [1.0] * len(completions)")
    stop(1, flags | {"reward_funcs": f"{run}/my.py:one", "max_completion_length": 2, "max_steps": 2}, ranks=1)
    (run / "my.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "pass --trust_remote_code" in train(1, output_dir=run, status=2)
    assert not (tmp_path / "ran").exists()


def test_relative_paths_lead_to_the_same_files_from_another_folder(flags, llama, tmp_path, monkeypatch):
    project = tmp_path / "project"
    shutil.copytree(llama, project / "model")
    shutil.copy(flags["dataset_name"], project / "data.jsonl")
    (project / "my.py").write_text("def same(row):\n    return row\n")
    monkeypatch.chdir(project)
    flags |= {"model_name": "model", "dataset_name": "data.jsonl::limit=15", "preprocessor": "my.py:same", "lora_r": 2}
    train(1, **flags | {"output_dir": "unbroken"})
    train(1, **flags | {"output_dir": "runs/a", "max_steps": 1})

    # These files have the same names, and nothing to do with the run.
    tiny.write_jsonl(tmp_path / "data.jsonl", tiny.rows("single", 3))
    (tmp_path / "my.py").write_text("def same(row):\n    return None\n")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(project, "downloaded")
    (tmp_path / "downloaded" / "my.py").write_text("open('has_run', 'w')\n")
    zerotune("evaluate", "downloaded/runs/a", status=2)
    assert not os.path.exists("has_run")
    assert "Resuming" in train(1, output_dir="project/runs/a", max_steps=2)

    (tmp_path / "far" / "away").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "far" / "away")
    shutil.move(project / "runs" / "a", "a")
    train(1, output_dir="a", max_steps=4)
    assert column("a", "loss") == column(project / "unbroken", "loss")


def test_a_run_that_ends_in_its_reference_pass_restarts_from_its_folder(flags, files):
    flags |= {"dataset_name": files["pair"]}
    assert "reference pass" in train(1, **flags, max_minutes=1e-6, status=75)
    assert "no checkpoint" in zerotune("export", flags["output_dir"], flags["output_dir"].parent / "out", status=2)
    zerotune("report", flags["output_dir"])
    train(1, output_dir=flags["output_dir"])
    options = recorded(flags["output_dir"])["options"]
    assert (options["objective"], options["dataset_name"]) == ("dpo", [str(files["pair"])])


def test_a_changed_eval_set_is_reported_once(flags, tmp_path):
    flags |= {"eval_dataset": tiny.write_jsonl(tmp_path / "eval.jsonl", tiny.rows("single", 4))}
    train(1, **flags | {"max_steps": 1})
    tiny.write_jsonl(tmp_path / "eval.jsonl", tiny.rows("single", 3))
    assert "the eval set has changed from 4 to 3 examples" in train(1, **flags | {"max_steps": 2})
    assert "the eval set has changed" not in train(1, **flags | {"max_steps": 3})
