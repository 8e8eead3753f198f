"""A run that format version 1 stored, stopped by two ranks in step 2 of 4. Never write these fixtures again."""

import shutil
from pathlib import Path

import pytest

from tests.support import plain
from tests.support.ranks import column, train, zerotune

FIXTURE = Path(__file__).parent / "fixtures" / "version_1"


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(FIXTURE, tmp_path / "copy"))


def test_it_resumes(stored):
    paths = {"model_name": stored / "model", "dataset_name": stored / "pairs.jsonl", "output_dir": stored / "run"}
    output = train(1, config=stored / "options.yaml", **paths)
    assert "Resuming" in output and "Reference pass" not in output
    assert column(stored / "run", "loss") == pytest.approx(column(stored / "unbroken", "loss"), rel=1e-4)
    plain.assert_same_weights(plain.weights(stored / "run" / "final"), plain.weights(stored / "unbroken"))


def test_it_exports_and_reports(stored, charts):
    zerotune("export", stored / "run" / "step_2", stored / "exported")
    plain.assert_same_weights(plain.weights(stored / "exported"), plain.weights(stored / "at_step_2"), 0)
    zerotune("report", stored / "run")
    assert "2 of 4" in (stored / "run" / "report.html").read_text()
