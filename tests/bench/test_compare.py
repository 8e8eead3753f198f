"""The comparison with TRL is only worth reading if both trainers do the same work."""

import json
import subprocess
import sys

import pytest

from bench import synthetic
from tests.support.ranks import ROOT


@pytest.mark.slow
def test_trl_without_deepspeed_starts_from_the_same_random_weights(tmp_path):
    synthetic.write_model(tmp_path / "model", "tiny")
    synthetic.write_data(tmp_path / "data.jsonl", False, 8)
    line = [sys.executable, "-m", "bench.compare", "--random_init", "--lora_r=16", "--ranks=1", "--batch_size=2"]
    line += ["--micro_batches=2", "--repeats=1", "--steps=2", "--no_defaults", "--no_checkpointing", "--no_baseline"]
    line += [f"--model_name={tmp_path}/model", f"--dataset_name={tmp_path}/data.jsonl", f"--output_dir={tmp_path}/out"]
    ended = subprocess.run(line, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    ours, theirs, *_ = json.loads((tmp_path / "out" / "results.json").read_bytes())["runs"]
    assert theirs["losses"] == pytest.approx(ours["losses"], rel=1e-5)
