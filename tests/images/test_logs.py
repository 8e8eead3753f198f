"""Images in samples, rollouts and the report, and what reward functions and scorers are given."""

import base64
import csv
import io
import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image

from tests.support import tiny, vision
from tests.support.ranks import column, train, zerotune
from zerotune import ownership
from zerotune.data.images import files
from zerotune.report.page import write_report
from zerotune.report.thumbnails import Thumbnails

CODE = """
import json, pathlib

def _note(name, value):
    with open(pathlib.Path(__file__).with_name(name + ".jsonl"), "a") as file:
        file.write(json.dumps(value) + "\\n")

def _corners(images):
    return [image.getpixel((0, 0)) for image in images]

def seeing(prompts, completion_ids, images):
    for prompt, own in zip(prompts, images):
        _note("seeing", [prompt, _corners(own)])
        for image in own:
            image.putpixel((0, 0), (0, 0, 0))
    return [float(ids[0] % 7) for ids in completion_ids]

def blind(completions, **columns):
    _note("blind", {name: value for name, value in columns.items() if isinstance(value, list)})
    return [0.0] * len(completions)

def of_one(completions, image):
    return [image.width if image else 0 for image in image]

def score(prompt, response, images, row):
    _note("score", [prompt, row, _corners(images)])
    return len(images)

class Game:
    def reset(self, **row):
        _note("reset", row)
        Game.count = getattr(Game, "count", 0) + 1
        return f" {Game.count}"
"""
NAMES = [["0.png"], ["1.png"], ["2.png", "3.png"], []]


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def corners(folder, names):
    return [list(Image.open(folder / name).getpixel((0, 0))) for name in names]


def thumbnails_in(html):
    uris = re.findall(r'<img src="data:image/jpeg;base64,([^"]+)"', html)
    return [Image.open(io.BytesIO(base64.b64decode(uri))) for uri in uris]


def assert_no_marks(*folders):
    for folder in folders:
        for path in folder.rglob("*"):
            if path.suffix in (".jsonl", ".csv", ".html"):
                assert not re.search("\ufdd0|\\\\ufdd0", path.read_text()), path


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Four conversations with the same words. The folder's long name must survive the clipping of texts."""
    folder = tmp_path_factory.mktemp("data") / ("long" * 40)
    vision.rows(folder)
    rows = []
    for names in NAMES:
        rows.append({"messages": [vision.user("the cat", len(names)), vision.assistant("yes")], "images": names})
    tiny.write_jsonl(folder / "rows.jsonl", rows)
    return folder


@pytest.fixture
def code(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "my.py").write_text(CODE)
    return tmp_path / "code" / "my.py"


@pytest.fixture
def flags(flags, seeing, data):
    return flags | {"model_name": seeing("gemma3"), "dataset_name": data / "rows.jsonl", "max_steps": 1}


@pytest.fixture
def grpo(flags):
    return flags | {"batch_size": 4, "num_generations": 2, "max_completion_length": 3, "save_rollouts": True}


def test_a_grpo_run_gives_its_rewards_the_images_and_logs_references(grpo, data, code):
    run = grpo["output_dir"]
    samples = {"sample_prompts": data / "rows.jsonl", "sample_max_new_tokens": 3}
    output = train(1, **grpo, **samples, reward_funcs=[f"{code}:seeing", f"{code}:blind"])
    assert "\ufdd0" not in output
    assert_no_marks(run, code.parent)

    seen = lines(code.with_name("seeing.jsonl"))
    assert [pixels for _, pixels in seen] == [corners(data, names) for names in NAMES for _ in range(2)]
    assert seen[0][0] == [vision.user("the cat")]
    [columns] = lines(code.with_name("blind.jsonl"))
    assert columns["images"][::2] == NAMES
    assert columns["messages"][0][0] == vision.user("the cat")

    episodes = lines(run / "rollouts" / "step_1.jsonl")
    first, second, text = episodes[4]["messages"][0]["content"]
    assert [first["path"], second["path"], text["text"]] == [str(data / "2.png"), str(data / "3.png"), "the cat"]
    assert len({rollout["prompt"] for rollout in lines(run / "rollouts.jsonl")}) == 2
    [group] = lines(run / "groups.jsonl")
    assert group["prompt"][0]["images"][0]["checksum"] == files.checksum((data / "0.png").read_bytes())
    saved = lines(run / "samples" / "samples_epoch_0.jsonl")
    assert [[image["name"] for image in sample.get("images", [])] for sample in saved] == NAMES
    assert len({sample["prompt"] for sample in saved}) == 4
    assert all(map(ownership.is_ours, [*run.glob("*.jsonl"), *run.glob("samples/*"), *run.glob("rollouts/*")]))

    html = (run / "report.html").read_text()
    assert "default-src 'none'" in html and "img-src data:" in html
    for thumbnail, index in zip(thumbnails_in(html), [0, 0, 1, 2, 3], strict=True):
        pixels = np.asarray(Image.open(data / f"{index}.png"), float)
        assert np.abs(np.asarray(thumbnail) - pixels).mean() < 12


@pytest.mark.slow
def test_a_changed_image_is_named_in_the_report_and_its_sample_is_not_reused(flags, data, tmp_path):
    run = flags["output_dir"]
    own = shutil.copytree(data, tmp_path / "own")
    flags |= {"sample_prompts": own / "rows.jsonl", "sample_max_new_tokens": 3, "override_checkpoints": True}
    train(1, **flags)
    assert "samples are the earlier run's" in train(1, **flags)

    vision.picture(9).save(own / "0.png")
    (own / "1.png").rename(own / "away.png")
    write_report([run], tmp_path / "page.html")
    html = (tmp_path / "page.html").read_text()
    assert "0.png: the file has changed since the run read it" in html and "1.png: the file is gone" in html
    assert len(thumbnails_in(html)) == 2

    (own / "away.png").rename(own / "1.png")
    assert "samples are the earlier run's" not in train(1, **flags)


def test_thumbnails_are_small_and_few(tmp_path):
    path = tmp_path / "large.png"
    vision.picture(0, (2000, 1000)).save(path)
    image = {"name": "large.png", "path": str(path), "checksum": files.checksum(path.read_bytes())}
    thumbnail_of = Thumbnails()
    shown = [thumbnail_of(image) for _ in range(201)]
    assert thumbnails_in(f'<img src="{shown[199].uri}"')[0].size == (192, 96)
    assert not shown[200].uri and "at most 200" in shown[200].problem
    assert Thumbnails()(image | {"path": str(tmp_path)}).problem == "the file cannot be read"


@pytest.mark.slow
def test_episodes_with_differing_prompts_on_two_ranks_keep_their_images_and_can_be_trained_on(
    grpo, flags, code, tmp_path
):
    run = grpo["output_dir"]
    grpo |= {"num_iterations": 2, "max_steps": 2}
    train(2, **grpo, environment=f"{code}:Game", reward_funcs=f"{code}:seeing")
    assert_no_marks(run, code.parent)
    assert len(thumbnails_in((run / "report.html").read_text())) >= 2

    saved = [{"messages": episode["messages"]} for episode in lines(run / "rollouts" / "step_1.jsonl")]
    again = {"dataset_name": tiny.write_jsonl(tmp_path / "saved.jsonl", saved), "output_dir": tmp_path / "again"}
    assert "8 images" in train(1, **flags | again)


@pytest.mark.slow
def test_a_function_of_one_image_is_refused_a_row_with_two(grpo, code):
    output = train(1, status=2, **grpo, reward_funcs=f"{code}:of_one")
    assert re.search("has the parameter image, and .* has 2 images. Name it images", output)


@pytest.mark.slow
def test_evaluate_reads_images_for_a_run_a_model_and_a_scorer(flags, data, code, tmp_path):
    run = flags["output_dir"]
    rows = data / "rows.jsonl"
    train(1, **flags, eval_dataset=rows)
    losses = column(run, "eval_loss")
    table = tmp_path / "table.csv"
    judged = {"sample_prompts": rows, "sample_max_new_tokens": 3, "output": table}

    def evaluated(name):
        return [float(row[name]) for row in csv.DictReader(table.read_text().splitlines())]

    zerotune("evaluate", run, run / "final", scorer=f"{code}:score", **judged)
    assert evaluated("eval_loss") == pytest.approx([*losses, losses[-1]], rel=1e-4)
    assert evaluated("score") == [1, 1, 1]
    assert_no_marks(code.parent)
    scored = lines(code.with_name("score.jsonl"))[:4]
    assert [pixels for _, _, pixels in scored] == [corners(data, names) for names in NAMES]
    assert scored[0][:2] == ["the cat", lines(rows)[0]]

    zerotune("evaluate", flags["model_name"], eval_dataset=rows, output=table)
    assert evaluated("eval_loss") == pytest.approx(losses[:1], rel=1e-4)
    refusal = zerotune("evaluate", run, status=2, reward_model=flags["model_name"], **judged)
    assert "--reward_model would score the answers without their images" in refusal
