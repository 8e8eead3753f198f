"""The runs in a sweep's folder share the frozen models' passes. The tests start those runs themselves."""

import csv
import re
import shutil

import pytest

from tests.support import tiny
from tests.support.ranks import Launch, column, command, train, words, zerotune
from zerotune.sweep.ledger import SweepLedger


@pytest.fixture
def sweep(tmp_path):
    SweepLedger.open(tmp_path / "sweep").begin({}, done=[])
    return tmp_path / "sweep"


@pytest.fixture
def dpo(base, files):
    return base | {"dataset_name": files["pair"], "eval_fraction": 0.3, "max_steps": 2}


def test_two_ranks_of_lora_side_by_side_make_one_pass_and_evaluate_one_start(sweep, dpo, tmp_path):
    launches = [Launch(command, words(**dpo, lora_r=rank, output_dir=sweep / f"r{rank}"), ranks=1) for rank in (2, 4)]
    results = [launch.finish() for launch in launches]
    assert [result.statuses for result in results] == [[0], [0]], results
    assert sum(result.output.count("Reference pass") for result in results) == 1

    output = zerotune("evaluate", sweep)
    assert output.count("Reference pass") == 1
    rows = list(csv.DictReader((sweep / "evaluation.csv").open()))
    assert [row["model"] for row in rows] == [f"{sweep}/{name}" for name in ("r2 (start)", "r2/step_2", "r4/step_2")]
    logged = [column(sweep / name, "eval_loss")[-1] for name in ("r2", "r4")]
    assert [float(row["eval_loss"]) for row in rows[1:]] == pytest.approx(logged, abs=1e-5)
    lowest = min(rows, key=lambda row: float(row["eval_loss"]))
    assert re.findall(r"^(\S+(?: \(start\))?) .* best$", output, re.MULTILINE) == [lowest["model"]]

    # The run that took the other's values needs neither that run nor the sweep.
    taker = "r4" if "Reusing" in results[1].output else "r2"
    moved = shutil.move(sweep / taker, tmp_path / "moved")
    shutil.rmtree(sweep)
    output = train(ranks=1, output_dir=moved, max_steps=3)
    assert "Resuming" in output and "Reference pass" not in output


@pytest.mark.slow
@pytest.mark.parametrize("change", ["lora", "teacher"])
def test_on_two_ranks_a_run_with_shared_outputs_equals_one_alone(sweep, base, dpo, tmp_path, change):
    first = dpo | {"lora_r": 2}
    second = dpo | {"lora_r": 4, "lora_targets": ["q_proj"]}
    if change == "teacher":
        first = base | {"teacher_model": tiny.save(tmp_path / "teacher", seed=1)}
        second = first | {"learning_rate": 1e-2}
    assert " pass: " in train(**first, output_dir=sweep / "first")
    assert " pass: " not in train(**second, output_dir=sweep / "second")
    assert " pass: " in train(**second, output_dir=tmp_path / "alone")
    assert column(sweep / "second", "loss") == column(tmp_path / "alone", "loss")


@pytest.mark.slow
def test_other_weights_or_another_precision_make_their_own_pass(sweep, dpo, tmp_path):
    lora = dpo | {"lora_r": 2}
    changes = [{}, {"model_name": tiny.save(tmp_path / "other", seed=1)}, {"precision": "bf16"}]
    for number, change in enumerate(changes):
        assert "Reference pass: 11 " in train(ranks=1, **lora | change, output_dir=sweep / str(number))
    # An adapter that has been trained changes the outputs, as a new one does not.
    continued = train(ranks=1, **dpo, load_lora_from=sweep / "0" / "final", output_dir=sweep / "continued")
    assert "Reference pass: 11 " in continued


@pytest.mark.slow
def test_a_damaged_file_in_the_pool_is_replaced(sweep, dpo):
    train(ranks=1, **dpo, output_dir=sweep / "first")
    [file] = sweep.glob("reference/*/*.npz")
    file.write_bytes(file.read_bytes()[:-40])
    assert "is damaged" in train(ranks=1, **dpo, output_dir=sweep / "second")
    assert "Reference pass" not in train(ranks=1, **dpo, output_dir=sweep / "third")
    assert column(sweep / "third", "loss") == column(sweep / "first", "loss")
