"""`preview` names each image, and folds its tokens."""

import json

import pytest

from tests.images.reading import QUESTION, asked, blob, folder_with_pictures, served
from tests.support import tiny
from tests.support.vision import user
from zerotune.commands import preview


@pytest.fixture
def shown(seeing, tmp_path, capsys):
    folder_with_pictures(tmp_path)

    def shown(family, rows, *flags):
        model = seeing(family)
        data = tiny.write_jsonl(tmp_path / "data.jsonl", rows)
        capsys.readouterr()
        preview.main(["--model_name", str(model), "--dataset_name", str(data), "--eval_fraction", "0", *flags])
        return capsys.readouterr().out

    return shown


def test_images_are_named_and_folded(shown):
    text = shown("qwen3_vl", [asked(["0.png", "2.png"])])
    assert "image 1: '0.png', 24 x 24 pixels, 9 tokens\nimage 2: '2.png', 40 x 16 pixels, 10 tokens\n" in text
    assert f"[image 1: 9 tokens]<|vision_end|><|vision_start|>[image 2: 10 tokens]<|vision_end|>{QUESTION}" in text
    assert "⟦a cat<|im_end|>⟧" in text and "<|image_pad|>" not in text


def test_only_the_same_image_is_shown_as_repeated(shown):
    first, other, same = shown("gemma4", [asked("0.png"), asked("1.png"), asked("0.png")]).split("--- ")[1:]
    assert "[image 1: 64 tokens]" in first and "[image 1: 64 tokens]" in other
    assert "tokens as in" in same and "image 1: '0.png'" in same


def test_a_name_stays_text(shown, tmp_path):
    name = "a\x1b[2J\n--- \u202e.png"
    (tmp_path / name).write_bytes(blob(0))
    assert r"image 1: 'a\x1b[2J\n--- \u202e.png', 24 x 24" in shown("qwen3_vl", [asked(name)])


def test_json_has_the_real_tokens_and_the_images(shown, seeing, tmp_path):
    lines = shown("mistral3", [asked("2.png"), asked(None)], "--json").splitlines()
    [seen], [text] = (json.loads(line)["sequences"] for line in lines)
    prompt = served(seeing("mistral3"), tmp_path, [user(QUESTION)], ["2.png"])
    assert seen["input_ids"][: len(prompt)] == prompt
    [image] = seen["images"]
    assert (image["name"], image["path"]) == ("2.png", str(tmp_path / "2.png"))
    assert (image["width"], image["height"], image["placeholders"]) == (40, 16, 10)
    ids = seen["input_ids"]
    assert ids[image["start"] : image["end"]].count(ids[image["start"]]) == ids.count(ids[image["start"]]) == 10
    assert "images" not in text
