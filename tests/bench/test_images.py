"""The benchmarks and the walk-through on images, at tiny sizes."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from bench.image_results import Comparison, ImageRun
from tests.support import vision
from tests.support.ranks import ROOT, zerotune


def python(*words, cwd=ROOT):
    ended = subprocess.run([sys.executable, *map(str, words)], cwd=cwd, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def test_the_lead_is_over_the_fastest_rival_and_the_gap_is_the_worst_steps():
    seconds_and_losses = {"zerotune": (1, [2, 1]), "slow": (5, [2, 1]), "fast": (3, [2, 1.5])}
    runs = {name: [ImageRun(seconds, 0, losses, None)] for name, (seconds, losses) in seconds_and_losses.items()}
    comparison = Comparison(runs)
    assert comparison.rivals == ["fast", "slow"]
    assert (comparison.lead("fast"), comparison.loss_gap("fast"), comparison.loss_gap("slow")) == (3, 0.5, 0)


@pytest.mark.slow
@pytest.mark.parametrize("lora_r", [0, 4])
def test_trl_has_the_same_losses(lora_r, tmp_path):
    flags = ["--model=tiny", "--image_tokens=6", "--answer_tokens=4", "--batch_size=4", "--micro_batches=2"]
    python("-m", "bench.images", *flags, f"--lora_r={lora_r}", f"--output_dir={tmp_path}", "--zero_stages")
    runs = json.loads((tmp_path / "results.json").read_bytes())["runs"]
    assert list(runs) == ["SFT", "DPO", "GRPO"]
    for [ours], [theirs] in map(dict.values, runs.values()):
        assert theirs["losses"] == pytest.approx(ours["losses"], rel=1e-5)


@pytest.mark.slow
def test_memory_is_measured_for_both_layouts(tmp_path):
    python("-m", "bench.image_memory", "--images=20", f"--output_dir={tmp_path}")
    runs = json.loads((tmp_path / "results.json").read_bytes())["runs"]
    assert [run["layout"] for run in runs] == ["files", "Parquet"]
    assert all(run["peak_bytes"] and run["output_bytes"] for run in runs)


@pytest.mark.slow
def test_the_walkthroughs_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    vision.save(Path("HuggingFaceTB/SmolVLM-256M-Instruct"), "idefics3")  # It takes the place of the hub's model.
    section = (ROOT / "docs" / "walkthroughs.md").read_text().partition("\n## Images\n")[2]
    script = re.search(r"```sh(.*?)```", section, re.DOTALL)[1]
    for program, *words in map(shlex.split, script.replace("\\\n", "").strip().splitlines()):
        output = zerotune(*words) if program == "zerotune" else python(*words, cwd=tmp_path)
    assert len(re.findall(r"\d+ of 40", output)) == 3
