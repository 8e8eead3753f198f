"""Runs that each release stored on two ranks and stopped after step 2 of 4. Never write these fixtures again.

Beside each run are that release's own results: `unbroken` from a run without a stop, and `at_step_2` from its export.
"""

import json
import re
import shutil
from pathlib import Path

import pytest
from pydantic import TypeAdapter

from tests.support import plain
from tests.support.ranks import metrics, train, zerotune
from zerotune import formats
from zerotune.objectives.kto import KTO
from zerotune.settings import schema

FIXTURES = Path(__file__).parent / "fixtures"
RUNS = [f"{path.parent.parent.name}/{path.parent.name}" for path in sorted(FIXTURES.glob("*/*/options.yaml"))]
SCHEMAS = {
    "manifest.json": formats.Manifest,
    "state.json": formats.CheckpointState,
    "run.json": formats.RunRecord,
    "zerotune.json": formats.ExportOrigin,
    "bench.json": formats.BenchResult,
    "corpus.json": formats.StoredCorpus,
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    """It copies a release's folder, and works there."""
    return lambda release: monkeypatch.chdir(shutil.copytree(FIXTURES / release, tmp_path / "project"))


def assert_schemas_hold(folder):
    """Every key must be declared, and every value must have its declared type. Returns the names that were found."""
    files = [path for path in folder.rglob("*.json") if path.name in SCHEMAS]
    for path in files:
        declared = TypeAdapter(SCHEMAS[path.name]).validate_json(path.read_bytes(), strict=True)
        assert declared == json.loads(path.read_bytes())
    return {path.name for path in files}


@pytest.mark.parametrize("which", RUNS)
def test_it_exports_and_resumes_to_that_releases_own_result(project, which):
    release, name = which.split("/")
    project(release)
    stored, run = Path(name), Path(name) / "run"
    zerotune("export", run / "step_2", "exported")
    plain.assert_same_weights(plain.weights(Path("exported")), plain.weights(stored / "at_step_2"), 0)

    output = train(output_dir=run)  # Every other option comes from the record.
    assert "Resuming" in output and not re.search("(Reference|Reward|Teacher) pass", output)
    tolerance = 1e-4 if "qwen3_5" in name else 1e-5  # That release padded it, which rounds differently.
    plain.assert_same_weights(plain.weights(run / "final"), plain.weights(stored / "unbroken"), tolerance)
    for ours, theirs in zip(metrics(run, "step"), metrics(stored / "unbroken", "step"), strict=True):
        exact = {key: value for key, value in theirs.items() if "seconds" not in key and "memory" not in key}
        assert {key: ours[key] for key in exact} == pytest.approx(exact, rel=1e-4, abs=1e-6)
    assert assert_schemas_hold(run) == set(SCHEMAS) - {"bench.json"}


@pytest.mark.parametrize("release", ["ecbaaa1", "ec0ed27"])
def test_its_adapter_merges_into_a_moved_base_and_is_evaluated(project, release):
    project(release)
    zerotune("export", "lora_dpo/run", "merged", merge=True, base="model")
    assert {path.stat().st_mode for path in Path("merged").iterdir()} == {Path("merged/config.json").stat().st_mode}
    zerotune("evaluate", "lora_dpo/run", "merged", output="out.csv")
    losses = [float(line.split(",")[1]) for line in Path("out.csv").read_text().splitlines()[1:]]
    start, _, at_step_2, *_ = (line["eval_loss"] for line in metrics("lora_dpo/unbroken", "eval_loss"))
    assert losses == pytest.approx([start, at_step_2, at_step_2], abs=1e-5)


def test_the_schemas_describe_that_releases_files_and_a_benchmarks(flags):
    assert assert_schemas_hold(FIXTURES) == set(SCHEMAS) - {"bench.json", "corpus.json"}
    train(1, **flags, bench_start=0, bench_steps=1)
    assert assert_schemas_hold(flags["output_dir"]) == {"run.json", "bench.json"}


def test_a_new_run_records_every_option_that_the_release_did(project):
    project("ecbaaa1")
    train(1, config="kto/options.yaml", output_dir="new", max_steps=1)
    old, new = (json.loads(Path(run, "run.json").read_text()) for run in ("kto/run", "new"))
    changed = {"output_dir": "new", "max_steps": 1, "loss": None, "apply_chat_template": None}
    assert old["options"] | changed == {name: new["options"][name] for name in old["options"]}
    shared = old["identity"].keys() & new["identity"].keys()
    assert all(old["identity"][key] == new["identity"][key] for key in shared)
    of_other_objectives = schema.objective_fields().keys() - {"objective", *KTO.Options.model_fields}
    assert {key.split()[-1].removeprefix("--") for key in old["identity"].keys() - shared} <= of_other_objectives
