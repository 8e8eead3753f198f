"""An adapter goes only with the weights that it was trained on."""

import json
import shutil

import pytest

from tests.checkpoint.runs import as_first_release
from tests.support import plain, tiny
from tests.support.ranks import train, zerotune


@pytest.fixture
def adapted(flags, tmp_path):
    """An adapter whose base model has been copied to `copy`, in other shards, and then replaced."""
    flags |= {"model_name": tiny.save(tmp_path / "base"), "lora_r": 2, "max_steps": 1}
    train(**flags)
    zerotune("export", flags["output_dir"], tmp_path / "expected", merge=True)
    shutil.copytree(tmp_path / "base", tmp_path / "copy", ignore=shutil.ignore_patterns("*.safetensors"))
    plain.load(tmp_path / "base").save_pretrained(tmp_path / "copy", max_shard_size="40KB")
    changed = plain.load(tmp_path / "base")
    changed.get_input_embeddings().weight.data[200, 3] += 1e-3
    changed.save_pretrained(tmp_path / "base")
    return flags["output_dir"]


@pytest.mark.parametrize("is_old", [False, True])
def test_merging_verifies_the_base_wherever_it_is(adapted, tmp_path, is_old):
    if is_old:
        as_first_release(adapted / "step_1")
    merged = tmp_path / "merged"
    assert "the base model has changed" in zerotune("export", adapted, merged, merge=True, status=2)
    moved = (tmp_path / "base").rename(tmp_path / "moved")
    assert "with --base MODEL" in zerotune("export", adapted, merged, merge=True, status=2)
    assert "the base model has changed" in zerotune("export", adapted, merged, merge=True, base=moved, status=2)
    assert not merged.exists()
    assert "cannot be verified" not in zerotune("export", adapted, merged, merge=True, base=tmp_path / "copy")
    plain.assert_same_weights(plain.weights(merged), plain.weights(tmp_path / "expected"), 0)


def test_training_on_from_an_adapter_verifies_its_base(adapted, flags, tmp_path):
    flags |= {"lora_r": None, "output_dir": tmp_path / "next"}
    for changes in ({"model_name": adapted / "final"}, {"load_lora_from": adapted / "final"}):
        assert "has changed since the adapter" in train(**flags | changes, status=2)
    zerotune("export", adapted, tmp_path / "adapter", base=tmp_path / "copy")
    config = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(tmp_path / "copy")
    assert "other weights" not in train(1, **flags | {"model_name": tmp_path / "adapter"})
    chosen = {"load_lora_from": tmp_path / "adapter", "output_dir": tmp_path / "chosen"}
    assert "has other weights" in train(1, **flags | chosen)


def test_an_adapter_whose_base_has_moved_says_how_to_name_it(flags, llama, tmp_path):
    base = shutil.copytree(llama, tmp_path / "base")
    train(1, **flags | {"model_name": base, "lora_r": 2, "max_steps": 1})
    base.rename(tmp_path / "moved")
    further = {"model_name": flags["output_dir"] / "final", "output_dir": tmp_path / "further"}
    assert "--model_name BASE --load_lora_from" in train(1, **flags | further, status=2)
