"""Stop a run at a chosen step, and compare the folders of runs."""

import json
import os
import signal
from pathlib import Path

import pytest

from tests.support import plain
from tests.support.ranks import Launch, column, command, words
from zerotune import ownership
from zerotune.checkpoint.stored import Checkpoint
from zerotune.settings import request


def stopping_at(step, rank, number, line):
    """Run, and have one rank send itself a signal as that step begins."""
    from zerotune.hooks.base import Hooks

    Hooks.before_step = lambda _, now: now == step and os.environ["RANK"] == str(rank) and os.kill(os.getpid(), number)
    command(line)


def stop(step, flags, ranks=2, number=signal.SIGTERM):
    result = Launch(stopping_at, step, ranks - 1, number, words(**flags), ranks=ranks).finish()
    assert result.statuses == [75] * ranks, result.output
    assert result.output.count(f"Stopped by {number.name} after step {step} ") == 1


def assert_same_run(ours, theirs, tolerance):
    plain.assert_same_weights(plain.weights(ours / "final"), plain.weights(theirs / "final"), tolerance)
    for key in ("step", "epoch", "loss", "grad_norm", "lr"):
        assert column(ours, key) == pytest.approx(column(theirs, key), rel=10 * tolerance, abs=tolerance)


def snapshot(folder):
    """But for the lock, and W&B's own log, which its service goes on writing as it shuts down."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".log")
    return {path: path.read_bytes() for path in files if path.name != ".lock"}


def steps_in(folder):
    return sorted(int(path.name.removeprefix("step_")) for path in folder.glob("step_*"))


_SINCE_THE_SECOND_RELEASE = ("kernel_choices", "commits", "given", "working_folder", "loading", "tokens", "token_rules")


def begun_by_second_release(flags):
    """Write the run.json of a run of release ec0ed27 with these flags, which was killed before its first save."""
    record = json.loads((Path(__file__).parent / "fixtures/ec0ed27/instructions/run/run.json").read_text())
    options = request(flags | {"objective": "sft"}).settings().as_json()
    record["options"] |= {name: options[name] for name in record["options"] if name in options}
    flags["output_dir"].mkdir()
    (flags["output_dir"] / "run.json").write_text(json.dumps(record))


def as_first_release(checkpoint):
    """Take out of a checkpoint what release ecbaaa1 did not record."""
    state, metrics = Checkpoint(checkpoint).state(), Checkpoint(checkpoint).metrics()
    given = state["given"]
    for key in ("base_digest", "origin_id", "former_bests", *_SINCE_THE_SECOND_RELEASE):
        del state[key]
    for name in ("chat_template_date", "eval_split", "background_save", "save_only_model", "allow_changed_data"):
        del state["options"][name]
    if "lora_alpha" not in given:  # That release did not write the default out.
        state["options"]["lora_alpha"] = None
    state["identity"] = {key: value for key, value in state["identity"].items() if not key.startswith("the ")}
    (state["best"] or {}).pop("eval_set", None)
    (checkpoint / "state.json").write_text(json.dumps(state))
    (checkpoint / "metrics.jsonl").write_bytes(metrics)
    for name in ("examples.safetensors", "manifest.json"):
        (checkpoint / name).unlink()
    manifest = {"format_version": 1, "files": ownership.list_files(checkpoint)}
    (checkpoint / "manifest.json").write_text(json.dumps(manifest))
