"""What a run does with its images: how often it computes them, what it stores, and how it resumes."""

import json
import os
import shutil
import signal

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForSequenceClassification

from tests.checkpoint.runs import assert_same_run, stop, stopping_at
from tests.model.test_stored_quantized import rewrite
from tests.support import plain, tiny, vision
from tests.support.ranks import Launch, column, command, train, words, zerotune


def counting_the_tower(line, file):
    from zerotune.model.vision.tower import Tower

    def features(self, pixels, original=Tower.__call__):
        if pixels["pixel_values"].std() > 0:  # The plan counts a tower's FLOPs on white pictures, without its weights.
            with open(file, "a") as log:
                print(float(pixels["pixel_values"].sum()), file=log)
        return original(self, pixels)

    Tower.__call__ = features
    command(line)


def length(completions, **_):
    return [len(completion[0]["content"]) for completion in completions]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("pair", {"micro_batch_tokens": 40}),
        pytest.param("labelled", {"prefix_sharing": "false"}, marks=pytest.mark.slow),
        pytest.param(
            "prompt",
            {"reward_funcs": f"{__file__}:length", "max_completion_length": 4, "beta": 0.1},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_two_ranks_compute_each_image_once_in_a_whole_run(seeing, pictures, flags, tmp_path, kind, options):
    cache = tmp_path / "cache"
    line = words(**flags | options | {"model_name": seeing("idefics3"), "dataset_name": pictures / f"{kind}.jsonl"})
    result = Launch(counting_the_tower, line, tmp_path / "calls", environment={"ZEROTUNE_CACHE": str(cache)}).finish()
    assert result.statuses == [0, 0], result.output
    calls = (tmp_path / "calls").read_text().splitlines()
    assert len(calls) == len(set(calls)) == 4
    assert list((cache / "features").iterdir()) == []


@pytest.fixture
def own_pictures(flags, seeing, tmp_path):
    """Flags for data that the test may change."""
    data = tiny.write_jsonl(tmp_path / "data.jsonl", vision.rows(tmp_path, "pair"))
    return flags | {"model_name": seeing("qwen3_vl"), "dataset_name": data, "deepspeed_config": "zero3", "max_steps": 5}


@pytest.mark.parametrize(
    "options",
    [
        {"lora_r": 2, "lora_dropout": 0.1},
        pytest.param({"train_vision": True}, marks=pytest.mark.slow),
        pytest.param({"train_vision": True, "lora_r": 2, "precision": "bf16"}, marks=pytest.mark.slow),
    ],
    ids=["LoRA", "a trained tower", "LoRA in the tower"],
)
def test_a_run_resumes_bit_for_bit_after_a_sigkill(own_pictures, tmp_path, options):
    flags = own_pictures | options | {"checkpoint_steps": 1, "background_save": "false"}
    train(**flags | {"output_dir": tmp_path / "unbroken"})
    killed = Launch(stopping_at, 3, 0, signal.SIGKILL, words(**flags)).finish()
    assert killed.statuses[0] == -signal.SIGKILL, killed.output
    assert "Resuming from" in train(**flags)
    assert_same_run(flags["output_dir"], tmp_path / "unbroken", 0)


@pytest.mark.slow
def test_streamed_rows_with_images_train_as_tokenized_ones_do(own_pictures, tmp_path):
    flags = own_pictures | {"batch_size": 1, "max_steps": 7}
    train(**flags)
    train(**flags | {"streaming": True, "shuffle_buffer": 30, "output_dir": tmp_path / "streamed"})
    assert column(tmp_path / "streamed", "loss") == pytest.approx(column(flags["output_dir"], "loss"), rel=1e-4)


def test_a_changed_image_is_noticed_on_resume_and_a_moved_one_is_found(own_pictures, tmp_path):
    flags = own_pictures
    stop(2, flags, ranks=1)
    stored = b"".join(path.read_bytes() for path in flags["output_dir"].rglob("*") if path.is_file())
    original = (tmp_path / "2.png").read_bytes()
    assert b"2.png" in stored and original[-60:-20] not in stored

    times = os.stat(tmp_path / "2.png")
    vision.picture(9, (40, 16)).save(tmp_path / "2.png")
    os.utime(tmp_path / "2.png", ns=(times.st_atime_ns, times.st_mtime_ns))
    output = train(1, **flags, status=2)
    assert "2.png has changed" in output and "--allow_changed_data" in output

    (tmp_path / "2.png").write_bytes(original)
    (tmp_path / "moved").mkdir()
    for path in [*tmp_path.glob("*.png"), flags["dataset_name"]]:
        shutil.move(path, tmp_path / "moved")
    assert "Resuming from" in train(1, **flags | {"dataset_name": tmp_path / "moved" / "data.jsonl"})


@pytest.mark.slow
def test_an_adapter_is_previewed_and_evaluated_after_its_data_has_moved(own_pictures, tmp_path):
    run = own_pictures["output_dir"]
    train(1, **own_pictures | {"lora_r": 2, "max_steps": 1, "eval_fraction": 0.2})
    held_out = json.loads((run / "run.json").read_text())["data"]["held_out_examples"]
    (tmp_path / "moved").mkdir()
    for path in [*tmp_path.glob("*.png"), own_pictures["dataset_name"]]:
        shutil.move(path, tmp_path / "moved")
    data = tmp_path / "moved" / "data.jsonl"
    assert "image 1: '0.png'" in zerotune("preview", model_name=run, dataset_name=data)
    assert "name its new place with --dataset_name" in zerotune("evaluate", run, status=2)
    output = zerotune("evaluate", run, dataset_name=data)
    assert f": {held_out} eval examples" in output and "flatters" not in output
    assert f"{11 - held_out} of these are in the run's training data" in zerotune(
        "evaluate", run, eval_dataset=data, dataset_name=data
    )


def removing_an_image(line, file):
    from zerotune.hooks.base import Hooks

    Hooks.before_step = lambda _, step: step == 1 and os.environ["RANK"] == "0" and os.remove(file)
    command(line)


@pytest.mark.slow
def test_an_image_that_goes_during_the_run_ends_it_with_its_last_step_saved(flags, seeing, tmp_path):
    rows = vision.rows(tmp_path)
    data = tiny.write_jsonl(tmp_path / "data.jsonl", rows[:4] * 5 + rows[4:])
    flags |= {"model_name": seeing("llava"), "dataset_name": data, "max_steps": 6}
    result = Launch(removing_an_image, words(**flags), tmp_path / "3.png").finish()
    assert all(result.statuses) and "Traceback" not in result.output, result.output
    assert "3.png has changed or is gone" in result.output
    assert (flags["output_dir"] / "step_4").is_dir()


def with_plain_positions(line):
    """It stands for a model whose positions zerotune does not know how to ask for."""
    from zerotune.model.vision.reader import ImageReader

    ImageReader.rope_positions = None
    command(line)


def test_a_model_that_fails_the_check_on_images_is_padded_with_a_notice(flags, seeing, pictures):
    flags |= {"model_name": seeing("qwen2_5_vl"), "dataset_name": pictures / "single.jsonl"}
    result = Launch(with_plain_positions, words(**flags), ranks=1).finish()
    assert "falls back to the slower padded path" in result.output and "output on images differs" in result.output
    oracle = vision.Oracle(flags["model_name"], pictures)
    plain.assert_follows(flags, vision.load(flags["model_name"], False), oracle.sft, vision.rows(pictures))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_vision": True, "dataset_name": None}, "--train_vision needs images"),
        ({"random_init": True}, "would stay random"),
    ],
)
def test_options_that_would_train_blindly_are_refused(flags, seeing, pictures, options, message):
    given = {"model_name": seeing("llava"), "dataset_name": pictures / "single.jsonl"} | options
    given["dataset_name"] = given["dataset_name"] or flags["dataset_name"]
    assert message in train(1, **flags | given, status=2)


@pytest.mark.slow
def test_an_adapter_with_layers_in_the_tower_goes_on_training_them(own_pictures, tmp_path):
    train(1, **own_pictures | {"lora_r": 2, "train_vision": True, "output_dir": tmp_path / "first"})
    output = train(**own_pictures | {"load_lora_from": tmp_path / "first" / "final"})
    assert "--train_vision is on" in output
    assert json.loads((own_pictures["output_dir"] / "run.json").read_text())["options"]["train_vision"]
    before, after = (plain.weights(folder / "final") for folder in (tmp_path / "first", own_pictures["output_dir"]))
    assert all(not before[name].equal(after[name]) for name in before if "visual" in name)


@pytest.mark.slow
@pytest.mark.parametrize("trains_vision", [False, True])
def test_a_checkpoint_in_fp8_sees_as_its_dequantized_values_do(flags, pictures, tmp_path, trains_vision):
    """Ministral 3 is published so."""
    values = vision.save(tmp_path / "values", "mistral3", intermediate_size=48)
    weights = {name: tensor.clone() for name, tensor in plain.weights(values).items()}
    stored = dict(weights)
    for name in [name for name in weights if "language_model" in name and name.endswith("proj.weight")]:
        stored[name] = (64 * weights[name]).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = torch.full([size // 16 for size in weights[name].shape], 1 / 64)
        weights[name] = stored[name].float() / 64
    save_file(weights, values / "model.safetensors", {"format": "pt"})
    source = shutil.copytree(values, tmp_path / "fp8")
    rewrite(source, stored, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]})
    flags |= {"model_name": source, "dataset_name": pictures / "single.jsonl", "train_vision": trains_vision}
    train(**flags)
    oracle = vision.Oracle(values, pictures)
    plain.assert_follows(flags, vision.load(values, trains_vision), oracle.sft, vision.rows(pictures), noise=1e-6)


@pytest.mark.slow
def test_a_reward_model_scores_an_answer_with_its_image(flags, seeing, pictures):
    flags |= {"model_name": seeing("gemma3"), "dataset_name": pictures / "pair.jsonl", "objective": "reward"}
    train(**flags | {"max_steps": 1, "learning_rate": 0})
    model = AutoModelForSequenceClassification.from_pretrained(flags["output_dir"] / "final")
    oracle = vision.Oracle(seeing("gemma3"), pictures)

    def score(row, side):
        return model(**oracle.inputs(row["prompt"] + row[side], row["images"])).logits[0, 0]

    margins = torch.stack([score(row, "chosen") - score(row, "rejected") for row in vision.rows(pictures, "pair")[:5]])
    assert column(flags["output_dir"], "loss") == pytest.approx([-margins.sigmoid().log().mean().item()], rel=1e-4)
