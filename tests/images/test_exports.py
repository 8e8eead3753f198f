"""An export of a run on images serves what was trained, in transformers and peft alone."""

import json
import shutil
from unittest import mock

import pytest
import torch
from huggingface_hub import ModelCard
from peft import PeftModel
from transformers import AutoProcessor, AutoTokenizer

from tests.support import plain, vision
from tests.support.ranks import column, train, zerotune
from zerotune.data.images.processor_class import load_processor

_WITHOUT_TORCHVISION = ("gemma3", "llava", "idefics3")


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.fixture
def flags(flags, pictures):
    """The last evaluation is of the exported weights."""
    data = pictures / "single.jsonl"
    return flags | {"dataset_name": data, "eval_dataset": data, "max_steps": 1, "learning_rate": 1e-2}


def oracle_of(export, family, pictures):
    """An adapter has no config.json, from which the oracle would read the family."""
    if family in _WITHOUT_TORCHVISION:
        processor = AutoProcessor.from_pretrained(export)
    else:
        processor = load_processor(str(export), None, family)
    with mock.patch.object(vision, "processor", return_value=processor):
        return vision.Oracle(export, pictures)


def assert_serves(export, model, family, flags, pictures):
    """With the export's own processor, the model has the run's last eval loss."""
    oracle = oracle_of(export, family, pictures)
    assert oracle.processor.chat_template == AutoTokenizer.from_pretrained(export).chat_template
    before, after = column(flags["output_dir"], "eval_loss")
    with torch.no_grad():
        assert oracle.sft(model, vision.rows(pictures)).item() == pytest.approx(after, rel=1e-4)
    assert after != pytest.approx(before, rel=1e-3)
    assert ModelCard.load(export / "README.md").data.pipeline_tag == "image-text-to-text"


def has_same_tower(export, source):
    assert plain.weights(export).keys() == plain.weights(source).keys()
    towers = [vision.tower_parameters(vision.load(folder)) for folder in (export, source)]
    return all(map(torch.equal, *towers))


def matrix(*quick):
    cases = [(family, trains_vision) for family in vision.FAMILIES for trains_vision in (False, True)]
    return [case if case in quick else slow(*case) for case in cases]


@pytest.mark.parametrize(("family", "trains_vision"), matrix(("idefics3", False)))
def test_a_whole_model_serves_the_trained_loss(seeing, pictures, flags, family, trains_vision):
    flags |= {"model_name": seeing(family), "train_vision": trains_vision}
    train(1, **flags, max_pixels=400, system_prompt="a red bird")
    final = flags["output_dir"] / "final"
    assert_serves(final, vision.load(final), family, flags, pictures)
    assert has_same_tower(final, seeing(family)) != trains_vision


@pytest.mark.parametrize(("family", "trains_vision"), matrix(("qwen3_5", True)))
def test_an_adapter_and_its_merges_serve_the_trained_loss(seeing, pictures, flags, tmp_path, family, trains_vision):
    flags |= {"model_name": seeing(family), "train_vision": trains_vision}
    train(1, **flags, lora_r=4, max_pixels=400)
    final = flags["output_dir"] / "final"
    assert_serves(final, PeftModel.from_pretrained(vision.load(seeing(family)), final), family, flags, pictures)
    for source in (flags["output_dir"] / "step_1", final):
        merged = tmp_path / f"merged_{source.name}"
        zerotune("export", source, merged, merge=True)
        assert_serves(merged, vision.load(merged), family, flags, pictures)
        assert has_same_tower(merged, seeing(family)) != trains_vision


@pytest.mark.parametrize("system_prompt", [None, "a red bird"])
@pytest.mark.parametrize("file", ["chat_template.json", "tokenizer_config.json", "processor_config.json"])
@pytest.mark.slow
def test_the_processor_gets_the_trained_template_wherever_the_source_has_its_own(
    seeing, pictures, flags, tmp_path, file, system_prompt
):
    source = shutil.copytree(seeing("gemma3"), tmp_path / "source")
    template = (source / "chat_template.jinja").read_text()
    (source / "chat_template.jinja").unlink()
    stored = json.loads((source / file).read_text()) if (source / file).exists() else {}
    (source / file).write_text(json.dumps(stored | {"chat_template": template}))
    train(1, **flags | {"model_name": source}, system_prompt=system_prompt)
    final = flags["output_dir"] / "final"
    assert_serves(final, vision.load(final), "gemma3", flags, pictures)


@pytest.mark.parametrize(("lora_r", "trains_vision"), [(None, False), (None, True), (4, False), (4, True)])
@pytest.mark.slow
def test_training_goes_on_from_an_export_at_its_resolution(seeing, pictures, flags, tmp_path, lora_r, trains_vision):
    first = flags["output_dir"]
    train(1, **flags | {"model_name": seeing("qwen3_vl")}, lora_r=lora_r, train_vision=trains_vision, max_pixels=400)
    flags |= {"model_name": first / "final", "output_dir": tmp_path / "second"}
    train(1, **flags)
    assert column(flags["output_dir"], "eval_loss")[0] == pytest.approx(column(first, "eval_loss")[-1], rel=1e-4)
    zerotune("export", flags["output_dir"], tmp_path / "whole", merge=bool(lora_r))
    assert_serves(tmp_path / "whole", vision.load(tmp_path / "whole"), "qwen3_vl", flags, pictures)


@pytest.mark.slow
def test_an_adapter_that_goes_on_with_text_keeps_its_resolution(seeing, files, flags, tmp_path):
    train(1, **flags | {"model_name": seeing("qwen3_vl")}, lora_r=4, max_pixels=400)
    on_text = {"dataset_name": files["single"], "eval_dataset": None, "output_dir": tmp_path / "second"}
    train(1, **flags | on_text | {"model_name": flags["output_dir"] / "final"})
    assert (
        load_processor(str(tmp_path / "second" / "final"), None, "qwen3_vl").image_processor.size["longest_edge"] == 400
    )
