"""`zerotune chat` with images answers as the model's own `generate` does with its own processor."""

import io
import json
import shutil
import sys
from unittest import mock

import pytest
from peft import PeftModel
from PIL import Image

from tests.commands import callers
from tests.images.test_exports import oracle_of
from tests.support import vision
from tests.support.ranks import Launch, command, train, words

_NEW_TOKENS = 6


class _Terminal(io.StringIO):
    def isatty(self):
        return True


def _recording(text, line, folder):
    from zerotune.inference.session import ChatModel

    generate = ChatModel.generate
    turns = []

    def recorded(model, prompt, *rest):
        generated = generate(model, prompt, *rest)
        turns.append({"prompt": prompt, "answer": generated, "has_tower": model.reader is not None})
        return generated

    sys.stdin = _Terminal(text)
    with mock.patch.object(ChatModel, "generate", recorded):
        command(line)
    (folder / "turns.json").write_text(json.dumps(turns))


def talk(folder, text, target, **flags):
    """The tokens of each turn, and all that was printed."""
    line = ["chat", str(target), *words(temperature=0, max_new_tokens=_NEW_TOKENS, **flags)]
    result = Launch(_recording, text, line, folder, ranks=1).finish()
    assert result.statuses == [0] and "\ufdd0" not in result.output, result.output
    return json.loads((folder / "turns.json").read_text()), result.output


def assert_answers(turn, model, oracle, names):
    """The processor gets the prompt's text with one token for each image, and must give the same ids."""
    processor = oracle.processor
    text = processor.tokenizer.decode(turn["prompt"])
    for name in names:
        alone = processor(
            text=[processor.image_token],
            images=[Image.open(oracle.image_folder / name)],
            add_special_tokens=False,
        )
        text = text.replace(processor.tokenizer.decode(alone["input_ids"][0]), "\0", 1)
    images = [Image.open(oracle.image_folder / name) for name in names]
    text = text.replace("\0", processor.image_token)
    inputs = processor(text=[text], images=images or None, add_special_tokens=False, return_tensors="pt")
    assert text.count(processor.image_token) == len(names)
    assert inputs["input_ids"][0].tolist() == turn["prompt"]
    banned = [model.config.image_token_id] if turn["has_tower"] else None
    generated = model.generate(**inputs, do_sample=False, max_new_tokens=len(turn["answer"]), suppress_tokens=banned)
    assert generated[0, len(turn["prompt"]) :].tolist() == turn["answer"]


def first_prompt(oracle, names):
    return oracle.inputs([vision.user("the cat", len(names))], names, generation=True)["input_ids"][0].tolist()


_QUICK = ("qwen3_5", "gemma3", "idefics3")


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name in _QUICK else pytest.mark.slow) for name in vision.FAMILIES]
)
def test_answers_are_the_models_own(seeing, pictures, tmp_path, family):
    typed = f"the cat\n/image {pictures}/3.png\na dog\nagain\n/image {pictures}/0.png\n/clear\nthe cat\n"
    turns, _ = talk(tmp_path, typed, seeing(family), image=[pictures / "1.png", pictures / "2.png"])
    oracle = vision.Oracle(seeing(family), pictures)
    model = vision.load(seeing(family))
    names = ["1.png", "2.png", "3.png"]
    assert turns[0]["prompt"] == first_prompt(oracle, names[:2])
    for turn, shown in zip(turns, [names[:2], names, names, []], strict=True):
        assert_answers(turn, model, oracle, shown)


def test_the_tower_loads_for_the_first_sound_image_and_mistakes_end_nothing(seeing, pictures, tmp_path):
    (tmp_path / "bad.png").write_text("not a picture")
    shutil.copy(pictures / "0.png", tmp_path / "my cat.png")
    windows_path = f"{tmp_path}/bad.png".replace("/", "\\")
    mistakes = [
        "/image",
        "/image none.png",
        f"/image {windows_path}",
        f"/image {tmp_path}",
        "/image http://127.0.0.1/a.png",
    ]
    later = [f"/image '{tmp_path}/my cat.png'", "a dog", "a <image>", "a bird", f"/image {tmp_path}/my cat.png"]
    typed = "\n".join([*mistakes, "the cat", *later])
    turns, output = talk(tmp_path, typed, seeing("llava"))
    assert [turn["has_tower"] for turn in turns] == [False, True, True]
    problems = ["does not exist", "name the file", "is damaged", "not a regular file", "is a URL", "were not sent"]
    for problem in [*problems, "no message has followed the last image"]:
        assert problem in output
    assert_answers(turns[2], vision.load(seeing("llava")), vision.Oracle(seeing("llava"), pictures), ["0.png"])


def _piped(text, line):
    sys.stdin = io.StringIO(text)
    command(line)


@pytest.mark.parametrize("as_flag", [True, False])
def test_a_script_gets_no_answer_without_its_image(llama, pictures, as_flag):
    image = str(pictures / "0.png")
    text, flags = ("the cat\n", ["--image", image]) if as_flag else (f"/image {image}\nthe cat\n", [])
    result = Launch(_piped, text, ["chat", str(llama), *flags], ranks=1).finish()
    assert result.statuses == [2] and "is not a model that reads images" in result.output


@pytest.mark.parametrize("text_template", [None, "{% for m in messages %}{{ m.content }}</s>{% endfor %}"])
@pytest.mark.slow
def test_images_get_the_processors_template(seeing, pictures, tmp_path, text_template):
    source = shutil.copytree(seeing("llava"), tmp_path / "source")
    template = source / "chat_template.jinja"
    (source / "chat_template.json").write_text(json.dumps({"chat_template": template.read_text()}))
    template.unlink()
    if text_template:
        template.write_text(text_template)
    turns, output = talk(tmp_path, f"a dog\n/clear\n/image {pictures}/0.png\nthe cat\n", source)
    assert turns[1]["prompt"] == first_prompt(vision.Oracle(source, pictures), ["0.png"])
    assert "plain one" not in output


@pytest.mark.parametrize(("lora_r", "trains_vision"), [(None, True), (4, False), (4, True)])
@pytest.mark.slow
def test_a_run_answers_with_its_weights_and_its_resolution(seeing, pictures, flags, tmp_path, lora_r, trains_vision):
    source = seeing("qwen3_vl")
    flags |= {"model_name": source, "dataset_name": pictures / "single.jsonl", "learning_rate": 3e-2, "max_steps": 2}
    train(1, **flags, lora_r=lora_r, train_vision=trains_vision, max_pixels=400)
    final = flags["output_dir"] / "final"
    model = PeftModel.from_pretrained(vision.load(source), final) if lora_r else vision.load(final)
    oracle = oracle_of(final, "qwen3_vl", pictures)
    [turn], _ = talk(tmp_path, "the cat\n", flags["output_dir"], image=pictures / "2.png")
    assert turn["prompt"] == first_prompt(oracle, ["2.png"]) != first_prompt(vision.Oracle(source, pictures), ["2.png"])
    assert_answers(turn, model, oracle, ["2.png"])


@pytest.mark.slow
def test_a_conversation_with_tools_takes_images(seeing, pictures, tmp_path):
    (tmp_path / "my.py").write_text(callers.CODE)
    typed = f"the cat\n/image {pictures}/3.png\na dog\nagain\n"
    source = seeing("qwen3_vl")
    turns, _ = talk(tmp_path, typed, source, image=pictures / "1.png", tools=f"{tmp_path}/my.py:add")
    oracle = vision.Oracle(source, pictures)
    assert "Add two numbers" in oracle.processor.tokenizer.decode(turns[1]["prompt"])
    assert_answers(turns[0], vision.load(source), oracle, ["1.png"])
    assert_answers(turns[1], vision.load(source), oracle, ["1.png", "3.png"])
    so_far = turns[1]["prompt"] + turns[1]["answer"]  # Without a new image, the sampled tokens stay as they are.
    assert turns[2]["prompt"][: len(so_far)] == so_far
