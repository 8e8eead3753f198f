"""A run's folder stands for its result wherever a model is named, and runs no code that the command has not trusted."""

import json
import math
import shutil

import pytest

from tests.model.test_accounting import edit_config, loss_of
from tests.support import plain, tiny
from tests.support.ranks import column, train, zerotune


def test_a_finished_run_and_a_checkpoint_are_models(finished, flags, files, tmp_path):
    further = flags | {"max_steps": 1, "output_dir": tmp_path / "further", "model_name": finished}
    train(1, **further)
    assert column(tmp_path / "further", "loss") == pytest.approx(
        [loss_of(plain.load(finished / "final"), finished / "final")]
    )

    pairs = further | {"output_dir": tmp_path / "dpo", "dataset_name": files["pair"], "model_name": finished / "step_4"}
    train(**pairs, ref_model=finished)
    assert column(tmp_path / "dpo", "loss") == pytest.approx([math.log(2)])
    zerotune("plan", **further | {"output_dir": tmp_path / "planned"}, teacher_model=finished)
    zerotune("preview", **further)


def test_a_run_resumes_although_the_run_that_it_names_has_gone_on(finished, flags, tmp_path):
    shutil.rmtree(finished / "final")
    further = flags | {"max_steps": 1, "output_dir": tmp_path / "further", "model_name": finished, "lora_r": 2}
    assert f"stands for {finished}/export_of_step_4" in train(1, **further)
    train(1, **flags | {"max_steps": 7, "checkpoint_steps": 1})
    assert "Resuming" in train(1, **further | {"max_steps": 2})
    zerotune("export", tmp_path / "further", tmp_path / "merged", merge=True)


@pytest.mark.parametrize("changes", [{"special_tokens": "<x>", "chat_template": "chatml"}, {"objective": "reward"}])
def test_an_adapters_folder_merges_as_its_checkpoint_does(flags, files, tmp_path, changes):
    flags |= changes | {"model_name": tiny.save(tmp_path / "base", vocabulary=340), "dataset_name": files["pair"]}
    train(1, **flags, lora_r=2, apply_chat_template=True)
    run, expected, merged = flags["output_dir"], tmp_path / "expected", tmp_path / "merged"
    zerotune("export", run, expected, merge=True)
    shutil.rmtree(run / "step_4")
    zerotune("export", run, merged, merge=True)
    plain.assert_same_weights(plain.weights(merged), plain.weights(expected), 0)
    for file in (file for file in expected.iterdir() if file.name not in ("README.md", "zerotune.json", "config.json")):
        assert (merged / file.name).read_bytes() == file.read_bytes(), file.name
    assert json.loads((merged / "config.json").read_text()) == json.loads((expected / "config.json").read_text())

    tiny.save(tmp_path / "base", vocabulary=340, seed=1)
    assert "the base model has changed" in zerotune("export", run, tmp_path / "again", merge=True, status=2)


OWN_CODE = """
from pathlib import Path
from transformers import LlamaForCausalLM

Path({marker!r}).touch()


class OwnModel(LlamaForCausalLM):
    pass
"""


def test_a_models_own_code_runs_only_if_the_present_command_trusts_it(flags, files, tmp_path):
    model, marker, run = tiny.save(tmp_path / "model"), tmp_path / "ran", flags["output_dir"]
    (model / "own.py").write_text(OWN_CODE.format(marker=str(marker)))
    edit_config(model, auto_map={"AutoModelForCausalLM": "own.OwnModel"})
    train(1, **flags | {"model_name": model, "max_steps": 1}, trust_remote_code=True, eval_dataset=files["single"])
    commands = [("export", run, tmp_path / "export"), ("chat", run), ("evaluate", run), ("evaluate", run / "final")]
    marker.unlink()
    for line in commands:
        assert "pass --trust_remote_code" in zerotune(*line, status=2)
    assert not marker.exists()
    for line in commands[:3]:
        zerotune(*line, trust_remote_code=True)
    assert marker.exists()


def test_a_preprocessor_in_a_runs_folder_needs_trust_too(flags, files, tmp_path):
    (run := flags["output_dir"]).mkdir()
    (run / "my.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\ndef same(row):\n    return row")
    train(1, **flags | {"max_steps": 1}, preprocessor=f"{run}/my.py:same", eval_dataset=files["single"])
    (tmp_path / "ran").unlink()
    assert "pass --trust_remote_code" in zerotune("evaluate", run, status=2)
    assert not (tmp_path / "ran").exists()
    zerotune("evaluate", run, preprocessor=f"{run}/my.py:same")
