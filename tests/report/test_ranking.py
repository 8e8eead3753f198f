"""The ranking of stored runs. They are a released run's record, with other options and metrics."""

import json
import re

import pytest

from tests.checkpoint.test_released_runs import FIXTURES
from tests.report.test_rewards import MARKUP, text_of
from zerotune import cli
from zerotune.checkpoint import sweep_folder
from zerotune.errors import UserError
from zerotune.report import charts
from zerotune.report.page import write_report
from zerotune.report.ranking import rank_runs
from zerotune.report.runs import RunFiles


@pytest.fixture
def store(tmp_path):
    def store(name, losses, accuracy=None, source="lora_dpo", eval_digest="same", metric="eval_loss", **options):
        """A run of two steps, with an evaluation for each of `losses` from step 0 on."""
        record = json.loads((FIXTURES / "ec0ed27" / source / "run" / "run.json").read_text())
        record["steps"] = 2
        record["options"] |= options
        record["identity"] |= {f"--{option}": value for option, value in options.items()}
        if eval_digest:
            record["data"]["eval_digest"] = eval_digest
        lines = [{"step": step, metric: loss} for step, loss in enumerate(losses)]
        if accuracy is not None:
            lines = [line | {"eval_accuracy": accuracy if line["step"] else 0} for line in lines]
        (tmp_path / name).mkdir()
        (tmp_path / name / "run.json").write_text(json.dumps(record))
        (tmp_path / name / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))

    return store


def ranked(parent):
    ranking = rank_runs([RunFiles.read(path, path.name) for path in sweep_folder.runs_in(parent)], {})
    return [(row[0], row[1], row[-1]) for row in ranking.table()[1:]], " ".join(ranking.notes)


def test_finished_runs_are_ranked_by_their_result(store, tmp_path):
    store("overfits", [0.7, 0.1, 0.6])
    store("kept", [0.7, 0.3, 0.9], keep_best=True)
    store("steady", [0.7, 0.6, 0.5])
    store("running", [0.7, 0.01])
    store("nan", [0.7, 0.02, None])
    rows, notes = ranked(tmp_path)
    assert rows == [
        ("kept", "1", "best"),
        ("steady", "2", ""),
        ("overfits", "3", ""),
        ("nan", "", "diverged"),
        ("running", "", "unfinished"),
    ]
    assert notes.startswith("overfits had a better eval loss on the way, 0.1000 at step 1, but that is not its result")


def test_a_winner_that_has_learned_nothing_is_named(store, tmp_path):
    store("a", [0.7, 0.9, 0.8])
    store("b", [0.7, 0.9, 0.9])
    assert "Even a is no better than its starting model, whose eval loss is 0.7000." in ranked(tmp_path)[1]


@pytest.mark.parametrize(("last", "is_named"), [(1.9, False), (5.9, True)])
def test_a_winner_that_has_made_the_chosen_answers_unlikely_is_named(store, tmp_path, last, is_named):
    store("a", [0.7, 0.1, 0.0])
    store("b", [0.7, 0.6, 0.5])
    with (tmp_path / "a" / "metrics.jsonl").open("a") as file:
        file.write(f'{{"step": 0, "eval_sft_loss": 1.1}}\n{{"step": 2, "eval_sft_loss": {last}}}\n')
    assert ("The eval SFT loss of a rose from 1.1000" in ranked(tmp_path)[1]) == is_named


def test_another_beta_is_ranked_by_accuracy_and_a_tie_by_a_loss_of_one_scale(store, tmp_path):
    store("a", [0.7, 0.7, 0.1], accuracy=0.6, beta=0.5)
    store("b", [0.7, 0.7, 0.6], accuracy=0.8, beta=0.1)
    store("c", [0.7, 0.7, 0.5], accuracy=0.7999999999999999, beta=0.1)
    store("d", [0.7, 0.7, 0.2], accuracy=0.8, beta=0.5)
    rows, notes = ranked(tmp_path)
    assert rows == [("c", "1", "best"), ("d", "1", "best"), ("b", "2", ""), ("a", "4", "")]
    assert "changes its scale with --beta" in notes and "standard error" in notes


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"eval_digest": "other"}, "the eval set"),
        ({"eval_digest": None, "eval_dataset": ["other.jsonl"]}, "the eval set"),
        ({"model_name": "other"}, "the reference model"),
        ({"loss": "simpo"}, "--loss"),
    ],
)
def test_runs_that_cannot_be_compared_are_ranked_in_groups(store, tmp_path, change, cause):
    store("a", [0.7, 0.7, 0.6], accuracy=0.6)
    store("b", [0.7, 0.7, 0.5], accuracy=0.7)
    store("c", [0.7, 0.7, 0.1], accuracy=0.9, **change)
    rows, notes = ranked(tmp_path)
    assert rows == [("b", "1 in group 1", "best of its group"), ("a", "2 in group 1", ""), ("c", "1 in group 2", "")]
    assert cause in notes


def test_the_highest_reward_wins_whatever_the_loss_options(store, tmp_path):
    store("a", [0.1, 0.2, 0.3], source="grpo", metric="eval_reward", beta=0.1)
    store("b", [0.1, 0.2, 0.9], source="grpo", metric="eval_reward", beta=0.0, temperature=0.5)
    store("c", [0.2, 0.4, 1.8], source="grpo", metric="eval_reward", reward_weights=[2.0])
    rows, notes = ranked(tmp_path)
    assert [row[:2] for row in rows] == [("b", "1 in group 1"), ("a", "2 in group 1"), ("c", "1 in group 2")]
    assert "differ in --reward_weights" in notes and "with its own --temperature" in notes


def test_the_report_of_a_parent_folder_marks_the_best_and_lists_a_run_that_never_began(store, tmp_path, capsys):
    store("run_10", [0.7, 0.6, 0.5])
    store("run_9 <i>", [0.7, 0.6, 0.55])
    (tmp_path / "notes").mkdir()
    failed = {"swept": {}, "options": {}, "state": "failed", "problem": MARKUP}
    sweep_folder.write_sweep(tmp_path, {"zerotune_sweep": 1, "date": "2026-01-01", "runs": {"broken": failed}})
    assert [path.name for path in sweep_folder.runs_in(tmp_path)] == ["run_9 <i>", "run_10"]
    cli.run(["report", str(tmp_path)])
    assert re.search(r"^run_10 +1 +0.5000 +2 +0.5000 at step 2 +best$", capsys.readouterr().out, re.MULTILINE)
    page = (tmp_path / "report.html").read_text()
    [best] = re.findall('<tr class="best">(.*?)</tr>', page)
    assert "run_10" in best and f"broken failed: {MARKUP}" in text_of(page)
    assert "<script" not in page and "<i>" not in page
    # Only a star has a black edge around a run's colour.
    assert re.findall("fill: (#\\w+); stroke: #000000", page) == [charts.colour(1)]


def test_a_folder_without_runs_is_refused(tmp_path):
    with pytest.raises(UserError, match="no subfolder has one"):
        write_report([tmp_path], tmp_path / "report.html")
