"""`zerotune sweep` itself. Each of its runs is a new process that imports torch, so most of these are slow."""

import csv
import json
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.support import tiny
from tests.support.ranks import column, metrics, train, words, zerotune


@pytest.fixture
def dpo(base, files, tmp_path):
    return base | {"dataset_name": files["pair"], "eval_fraction": 0.3, "output_dir": tmp_path / "sweep"}


@pytest.fixture
def start():
    """Starts a sweep as a user would, and ends any that a failed test leaves."""
    started = []

    def start(**flags):
        line = [sys.executable, "-m", "zerotune", "sweep", *words(**flags)]
        started.append(subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def finish(process, status=0):
    output, _ = process.communicate(timeout=900)
    assert process.returncode == status and "Traceback" not in output, output
    return output


def wait_for(condition, process):
    deadline = time.monotonic() + 600
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.01)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def states(folder):
    return [entry["state"] for entry in json.loads((folder / "sweep.json").read_text())["runs"].values()]


def test_a_combination_that_only_the_data_rules_out_stops_all_runs(dpo, files):
    both = [files["pair"], "--or", files["single"]]
    output = zerotune("sweep", status=2, **dpo | {"dataset_name": both}, beta=0.2)
    assert "1 of the 2 runs cannot train, so none has started.\ndataset_name=single.jsonl:\n  --beta is for" in output
    assert [path.name for path in dpo["output_dir"].iterdir()] == [".lock"]


def test_a_dry_run_lists_the_runs_and_warns_of_different_eval_sets(dpo):
    output = zerotune("sweep", **dpo, seed=[1, 2], dry_run=True)
    assert "seed=1      4\nseed=2      4\n" in output and "the runs differ in the eval set" in output
    assert not list(dpo["output_dir"].glob("seed*"))


def test_a_launcher_is_refused(dpo):
    assert "without a launcher" in zerotune("sweep", status=2, environment={"WORLD_SIZE": "2"}, **dpo, seed=[1, 2])


@pytest.mark.slow
def test_four_learning_rates_make_one_pass_survive_a_kill_and_equal_their_single_runs(dpo, start, tmp_path):
    rates = ["1e-5", "1e-4", "1e-3", "1e-2"]
    single = dpo | {"max_steps": 30, "checkpoint_steps": 5}
    flags = single | {"learning_rate": rates, "parallel": 2}
    runs = [dpo["output_dir"] / f"learning_rate={rate}" for rate in rates]

    sweep = start(**flags)
    wait_for((runs[2] / "step_10").exists, sweep)
    descendants = psutil.Process(sweep.pid).children(recursive=True)
    sweep.kill()
    time.sleep(2)
    assert descendants and not any(map(is_alive, descendants))
    assert states(dpo["output_dir"])[2] == "unfinished" and not (runs[2] / "final").exists()

    output = finish(start(**flags))
    logs = [(run / "train.log").read_text() for run in runs]
    assert sum(log.count("Reference pass") for log in logs) == 1 and "Resuming from" in logs[2]
    assert len({next(run.glob("tokens/*/part_0.arrow")).stat().st_ino for run in runs}) == 1
    for rate, run in zip(rates, runs, strict=True):
        alone = tmp_path / rate
        train(ranks=1, **single | {"learning_rate": rate, "output_dir": alone})
        assert column(run, "loss") == column(alone, "loss")
        assert (run / "final" / "model.safetensors").read_bytes() == (
            alone / "final" / "model.safetensors"
        ).read_bytes()

    by_loss = sorted(runs, key=lambda run: column(run, "eval_loss")[-1])
    assert [row["run"] for row in csv.DictReader((dpo["output_dir"] / "ranking.csv").open())] == [
        run.name for run in by_loss
    ]
    assert f"The best run's result is {by_loss[0] / 'final'}" in output

    again = zerotune("sweep", **flags)
    assert "0 of them to train" in again and "started" not in again
    assert "belongs to a different run" in zerotune("sweep", status=2, **flags, beta=0.3)


@pytest.mark.slow
def test_a_signal_saves_runs_of_two_ranks_and_the_same_command_resumes(dpo, start):
    flags = dpo | {"learning_rate": ["1e-4", "1e-3"], "max_steps": 100_000, "ranks": 2}
    first = dpo["output_dir"] / "learning_rate=1e-4"
    sweep = start(**flags)
    wait_for(lambda: (first / "metrics.jsonl").exists() and (first / "metrics.jsonl").stat().st_size > 1500, sweep)
    assert "another run is live" in zerotune("sweep", *words(**flags), status=2)
    sweep.send_signal(signal.SIGINT)
    assert "Stopped by SIGINT with 2 of 2 runs unfinished" in finish(sweep, status=75)
    stopped_at = len(metrics(first))
    assert [path.name for path in first.glob("step_*")] == [f"step_{stopped_at}"]

    finish(start(**flags | {"max_steps": stopped_at + 2}))
    assert "Resuming from" in (first / "train.log").read_text()
    assert states(dpo["output_dir"]) == ["finished", "finished"] and len(metrics(first)) == stopped_at + 2
    assert json.loads((first / "run.json").read_text())["hardware"]["ranks"] == 2


CRASHING_LOSS = """
import os, pathlib, signal

def loss(pairs, beta):
    if beta == 0.2 and pathlib.Path(__file__).with_name("crash").exists():
        os.kill(os.getpid(), signal.SIGKILL)
    return -(beta * (pairs.chosen_ratio - pairs.rejected_ratio)).sigmoid().log()
"""


@pytest.mark.slow
def test_a_run_that_is_killed_is_tried_again_and_one_that_diverges_is_not(dpo, start, tmp_path):
    (tmp_path / "loss.py").write_text(CRASHING_LOSS)
    (tmp_path / "crash").touch()
    flags = dpo | {"loss": f"{tmp_path / 'loss.py'}:loss", "beta": ["1e38", "0.2", "0.1"]}
    output = finish(start(**flags), status=1)
    assert states(dpo["output_dir"]) == ["diverged", "failed", "finished"]
    assert "1 of the 3 runs failed" in output and "it was killed" in (dpo["output_dir"] / "report.html").read_text()

    (tmp_path / "crash").unlink()
    assert finish(start(**flags)).count("started on") == 1
    assert states(dpo["output_dir"]) == ["diverged", "finished", "finished"]


@pytest.mark.slow
def test_a_sweep_inside_its_data_folder_is_not_read_as_data(dpo, start, tmp_path):
    tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.rows("pair", 11))
    flags = dpo | {"dataset_name": tmp_path, "learning_rate": ["1e-4", "1e-3"], "max_steps": 1, "parallel": 2}
    finish(start(**flags))
    assert "0 of them to train" in zerotune("sweep", **flags)
