"""Kill ranks with SIGKILL at random moments, and check that every restart ends at the unbroken run's weights.

python -m tests.checkpoint.faults --kills 200
"""

import argparse
import os
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.support import plain, tiny
from tests.support.ranks import Launch, column, command, train, words
from zerotune.checkpoint.stored import checkpoints_in

STEPS = 12
BACKGROUND = "saving in the background"
_ADDED_TOKENS = {"lora_r": 2, "special_tokens": ["<x>", "<y>"]}
JOBS = {
    "sft": ("single", {"keep_best": True}),
    "added-tokens-sharded": ("single", _ADDED_TOKENS | {"shard_frozen_weights": "true"}),
    "lora-dpo": ("pair", {"lora_r": 2, "lora_dropout": 0.1}),
    "added-tokens": ("single", _ADDED_TOKENS),
    "kto": ("labelled", {}),
}
"""Each job's kind of data and its flags. All run on the shipped config, and save every step from a snapshot."""


def rows_of(kind):
    return [row | {"prompt": "<x>" + row["prompt"]} for row in tiny.rows(kind, 19)]


def doing(run):
    """What the folder shows the run to be in the middle of."""
    newest = max((each.step for each in checkpoints_in(run)), default=0)
    partial = [int(path.name.split("_")[1].split(".")[0]) for path in run.glob(".step_*.partial")]
    if any(step < newest for step in partial):
        return "rotating"
    return BACKGROUND if partial else "exporting" if (run / ".final.partial").exists() else "training"


def kill_once(flags, rng):
    """Returns what was interrupted, or None if the run finished first."""
    run, started = flags["output_dir"], time.time_ns()
    launch = Launch(command, words(**flags))
    aim = rng.choices([BACKGROUND, "rotating", "training", "starting"], [7, 1, 1, 1])[0]
    if aim == "starting":
        time.sleep(rng.uniform(0, 1))
    else:
        launch.wait_for(lambda: (run / "run.json").exists() and (run / "run.json").stat().st_mtime_ns > started)
        time.sleep(rng.uniform(0, 0.5))
        launch.wait_for(lambda: doing(run) in (aim, "exporting"))
        time.sleep(rng.uniform(0, {"training": 0.1, BACKGROUND: 0.02, "rotating": 0}[aim]))
    # Before the ranks have met, only a launcher would tell one that the other is gone.
    victims = (
        launch.processes
        if aim == "starting"
        else rng.choice([launch.processes, launch.processes[:1], launch.processes[1:]])
    )
    for process in victims:
        process.kill()
    moment = "starting" if aim == "starting" else doing(run)
    result = launch.finish(60)
    assert "Traceback" not in result.output and "damaged" not in result.output, result.output
    assert all(each.fault() is None for each in checkpoints_in(run))
    return moment if any(result.statuses) else None


def survive(folder, kills, seed):
    rng, moments, runs = random.Random(seed), Counter(), 0
    model = tiny.save(folder / "model", attention_dropout=0.1)
    jobs = [
        {
            "model_name": model,
            "dataset_name": tiny.write_jsonl(folder / f"{kind}.jsonl", rows_of(kind)),
            "output_dir": folder / name,
        }
        | {"batch_size": 4, "max_steps": STEPS, "checkpoint_steps": 1, "learning_rate": 1e-3, "eval_steps": 5}
        | changes
        for name, (kind, changes) in JOBS.items()
    ]
    while moments.total() < kills:
        unbroken = jobs[runs % len(jobs)]
        train(**unbroken)
        flags, runs = unbroken | {"output_dir": folder / f"run{runs}"}, runs + 1
        while (
            moments.total() < kills
            and not (flags["output_dir"] / "final").exists()
            and (moment := kill_once(flags, rng))
        ):
            moments[moment] += 1
        train(**flags)
        plain.assert_same_weights(
            plain.weights(flags["output_dir"] / "final"), plain.weights(unbroken["output_dir"] / "final"), 0
        )
        for key in ("loss", "eval_loss"):
            assert column(flags["output_dir"], key) == column(unbroken["output_dir"], key)
        ours, theirs = (sorted(path.name for path in job["output_dir"].glob("*step_*")) for job in (flags, unbroken))
        assert ours == theirs and {f"step_{STEPS - 1}", f"step_{STEPS}"} <= set(ours)
    return moments, runs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ZEROTUNE_CACHE"] = scratch
        moments, runs = survive(Path(scratch), arguments.kills, arguments.seed)
    print(
        f"{moments.total()} kills in {runs} runs, each of which ended bit for bit at the unbroken run's "
        f"weights: {dict(moments)}"
    )
    assert 2 * moments[BACKGROUND] >= moments.total(), "fewer than half of the kills fell in a background save"
