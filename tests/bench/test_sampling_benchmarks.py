"""The agent workload and the comparison of samplers are only worth reading if both sides do the same work."""

import json
import subprocess
import sys

import pytest

from bench import agent
from tests.support import tiny
from tests.support.ranks import ROOT


def results_of(module, folder, *flags):
    line = [sys.executable, "-m", module, f"--output_dir={folder}", "--repeats=1", *flags]
    ended = subprocess.run(line, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return json.loads((folder / "results.json").read_bytes())


@pytest.mark.slow
def test_both_trainers_play_three_turns(tmp_path):
    model = tiny.save(tmp_path / "model", hidden_size=128)
    flags = ["--agent", f"--model_name={model}", "--prompt_length=40", "--steps=1", "--ranks=1", "--batch_size=1"]
    flags += ["--num_generations=2", "--micro_batches=2", "--no_continuous_batching"]
    runs = results_of("bench.grpo", tmp_path / "out", *flags)["runs"]
    assert [run["turns"] for [run] in runs.values()] == [[3, 3], [3, 3]]


def test_a_step_with_a_shorter_episode_stops_the_comparison():
    run = {name: [mean, mean] for name, mean in agent.CHECKED.items()}
    agent.check_episodes("TRL", run)
    with pytest.raises(SystemExit, match="TRL has left the script"):
        agent.check_episodes("TRL", run | {"turns": [3, 47 / 16]})


@pytest.mark.slow
def test_every_sampler_returns_all_its_tokens(tmp_path):
    results = results_of("bench.decode", tmp_path, "--model_name=tiny", "--prompt_length=20", "--new_tokens=4")
    assert results["tokens"] == 64 and len(results["tokens_per_second"]) == 3
