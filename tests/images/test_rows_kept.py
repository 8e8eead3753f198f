"""What becomes of rows with images: their digests, the token cache, the limits and the eval split."""

import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.images.reading import ANSWER, QUESTION, asked, blob, corpus_of, folder_with_pictures, notices, served
from tests.support import tiny, vision
from tests.support.vision import assistant, user
from zerotune.data.corpus import tokenize_corpus
from zerotune.data.images import files
from zerotune.data.images.resolution import with_settings
from zerotune.data.pipeline import Pipeline
from zerotune.errors import UserError


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ZEROTUNE_CACHE", str(tmp_path / "cache"))
    return folder_with_pictures(tmp_path)


def again(corpus, **options):
    spec = replace(corpus.spec, options=corpus.spec.options.model_copy(update=options))
    return tokenize_corpus(Pipeline(spec, corpus.pipeline.tokenizer))


@pytest.mark.parametrize("objective", ["sft", "grpo"])
def test_rows_that_differ_only_in_pixels_have_other_digests(seeing, folder, objective):
    rows = [{"question": QUESTION, "answer": ANSWER, "image": name} for name in ("0.png", "1.png", "0.png")]
    corpus = corpus_of(seeing("qwen3_vl"), folder, rows, objective=objective)
    examples = corpus.examples(corpus.train)
    assert len({example.sequences[0].input_ids.tobytes() for example in examples}) == 1
    own = [example.digest for example in examples]
    for first, other, same in (own, corpus.pool.column("digest"), corpus.pool.column("prompt_digest")):
        assert first == same != other


def test_the_cache_notices_a_changed_and_a_restored_image(seeing, folder):
    corpus = corpus_of(seeing("qwen3_vl"), folder, [asked("0.png")])
    tokens = corpus.pool.parts[0].store.path
    written = tokens.stat().st_mtime_ns
    file = folder / "0.png"
    times = file.stat()
    file.touch()
    assert again(corpus).identity == corpus.identity
    assert tokens.stat().st_mtime_ns == written
    file.write_bytes(blob(1))
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert again(corpus).identity != corpus.identity
    file.write_bytes(blob(0))
    assert again(corpus).identity == corpus.identity


def test_the_cache_notices_an_image_that_is_supplied_or_repaired(seeing, folder):
    (folder / "1.png").write_bytes(b"no picture")
    rows = [asked("0.png"), asked("1.png"), asked("new.png")]
    corpus = corpus_of(seeing("qwen3_vl"), folder, rows, skip_bad_rows=True)
    assert len(corpus.train) == 1
    for count, name in enumerate(["new.png", "1.png"], 2):
        (folder / name).write_bytes(blob(count))
        assert len(again(corpus).train) == count


@pytest.mark.parametrize("objective", ["sft", "grpo"])
def test_the_cache_notices_that_a_dropped_rows_image_has_shrunk(seeing, folder, objective):
    model = seeing("qwen3_vl")
    (folder / "1.png").write_bytes(blob(1, (40, 40)))
    limit = len(served(model, folder, [user(QUESTION)], ["0.png"])) + 10
    corpus = corpus_of(model, folder, [asked("0.png"), asked("1.png")], max_length=limit, objective=objective)
    assert len(corpus.train) == 1
    assert "dropped 1 row" in notices(corpus) and "--max_pixels" in notices(corpus)
    (folder / "1.png").write_bytes(blob(1))
    assert len(again(corpus).train) == 2


def test_embedded_images_come_back_after_the_cache_has_lost_them(seeing, folder):
    (folder / "my.py").write_text(
        "from PIL import Image\n"
        "def convert(row):\n"
        "    return {'prompt': 'a', 'completion': 'b', 'image': Image.new('RGB', (16, 16), row['colour'])}\n"
    )
    corpus = corpus_of(seeing("qwen3_vl"), folder, [{"colour": "red"}], preprocessor=f"{folder}/my.py:convert")
    shutil.rmtree(folder / "cache" / "images")
    assert files.load(again(corpus).pool[0].images[0]).getpixel((0, 0)) == (255, 0, 0)


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_max_pixels_gives_the_tokens_that_the_export_serves(seeing, folder, family, capsys):
    model = shutil.copytree(seeing(family), folder / "model")
    if family == "gemma4":  # The tiny model has the lowest setting already.
        file = model / "preprocessor_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"max_soft_tokens": 280}))
    (folder / "0.png").write_bytes(blob(0, (64, 48)))
    [whole] = corpus_of(model, folder, [asked("0.png")]).pool[0].images
    corpus = corpus_of(model, folder, [asked("0.png")], max_pixels=400)
    [limited] = corpus.pool[0].images
    processor = corpus.pipeline.encoder.images
    processor.pixels(limited)
    if family in ("gemma3", "llava"):
        assert limited == whole
        assert "--max_pixels has no effect" in capsys.readouterr().err
        return
    assert limited.placeholders < whole.placeholders and limited.digest != whole.digest
    stored = {path.name: path.read_bytes() for path in model.glob("*processor_config.json")}
    for name, content in with_settings(stored, processor.settings).items():
        (model / name).write_bytes(content)
    prompt = served(model, folder, [user(QUESTION)], ["0.png"])
    assert corpus.pool[0].sequences[0].input_ids[: len(prompt)].tolist() == prompt


def test_max_pixels_overrides_the_keys_of_qwens_older_files(seeing, folder):
    model = shutil.copytree(seeing("qwen2_5_vl"), folder / "model")
    file = model / "preprocessor_config.json"
    stored = json.loads(file.read_text()) | {"min_pixels": 128, "max_pixels": 3200}
    del stored["size"]
    file.write_text(json.dumps(stored))
    (folder / "0.png").write_bytes(blob(0, (64, 64)))
    assert corpus_of(model, folder, [asked("0.png")], max_pixels=256).pool[0].images[0].placeholders == 4


@pytest.mark.parametrize("family", ["mistral3", pytest.param("qwen3_5", marks=pytest.mark.slow)])
def test_no_limit_leaves_a_part_of_an_image(seeing, folder, family):
    rows = []
    for counts in ([0], [1], [2], [0, 1], [1, 2, 0, 1], [0, 0, 2]):
        turns = [turn for count in counts for turn in (user(QUESTION, count), assistant(ANSWER))]
        rows.append({"messages": turns, "images": [f"{index % 4}.png" for index in range(sum(counts))]})
    unlimited = corpus_of(seeing(family), folder, rows)
    placeholder = unlimited.pipeline.encoder.images.placeholder

    @settings(max_examples=20)
    @given(
        st.integers(30, unlimited.longest),
        st.none() | st.integers(10, 80),
        st.sampled_from(["per_turn", "whole"]),
    )
    def check(max_length, max_prompt_length, sequences):
        limits = {"max_length": max_length, "max_prompt_length": max_prompt_length, "chat_sequences": sequences}
        try:
            corpus = again(unlimited, **limits)
        except UserError as error:
            assert "nothing to train on" in str(error)
            return
        for example in corpus.examples(corpus.train):
            for sequence in example.sequences:
                ids = sequence.input_ids
                assert len(ids) <= max_length and sequence.targets
                names = [span.image.name for span in sequence.images]
                assert names == rows[example.row]["images"][: len(names)]
                counts = [np.count_nonzero(ids[span.start : span.end] == placeholder) for span in sequence.images]
                assert counts == [span.image.placeholders for span in sequence.images]
                assert sum(counts) == np.count_nonzero(ids == placeholder)

    check()


def test_max_prompt_length_drops_a_row_with_an_image_and_truncates_others(seeing, folder):
    corpus = corpus_of(seeing("qwen3_vl"), folder, [asked("0.png"), asked(None)], max_prompt_length=8)
    assert [example.row for example in corpus.examples(corpus.train)] == [1]
    assert "never truncated (raise the limit, or lower --max_pixels): row 0" in notices(corpus)


def test_questions_about_one_image_stay_on_one_side_of_the_split(seeing, folder):
    """An image that all rows have joins none of them."""
    for seed in range(12):
        (folder / f"p{seed}.png").write_bytes(blob(10 + seed))
    rows = [asked(["0.png", f"p{index % 12}.png"]) | {"question": f"q {index}"} for index in range(36)]
    parts = (tiny.write_jsonl(folder / "a.jsonl", rows[:20]), tiny.write_jsonl(folder / "b.jsonl", rows[20:]))
    corpus = corpus_of(seeing("qwen3_vl"), folder, parts, eval_fraction=0.25)
    trained, held_out = ({corpus.pool[key].images[1].name for key in keys} for keys in (corpus.train, corpus.eval))
    assert len(corpus.eval) == 9
    assert trained.isdisjoint(held_out)


def test_rows_about_a_single_image_are_still_split(seeing, folder):
    rows = [asked("0.png") | {"question": f"q {index}"} for index in range(8)]
    assert len(corpus_of(seeing("qwen3_vl"), folder, rows, eval_fraction=0.25).eval) == 2
