"""In every layout, a row's tokens are those that the model's own processor gives the conversation as it is served."""

import base64
import csv
import io
import json

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from PIL import Image

from tests.images.reading import ANSWER, BAD, QUESTION, asked, blob, corpus_of, folder_with_pictures, served
from tests.support import tiny, vision
from tests.support.vision import assistant, user
from zerotune.data.images import files
from zerotune.preprocess.images import IMAGE_MARK

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}]


@pytest.fixture
def folder(tmp_path):
    return folder_with_pictures(tmp_path)


def said(role, content, **keys):
    return {"role": role, "content": content, **keys}


def chat(content, answer=ANSWER, **keys):
    return [said("user", content, **keys), said("assistant", answer)]


def with_part(part):
    return {"messages": chat([part, {"type": "text", "text": QUESTION}])}


def assert_served(model, folder, example, turns, names, **variables):
    """Each learned turn follows exactly its serving prompt, with the pixels of the right files in it."""
    prompts = []
    for sequence in example.sequences:
        for start in 1 + np.flatnonzero(sequence.loss_mask[1:] & ~sequence.loss_mask[:-1]):
            pixels = [files.load(span.image).tobytes() for span in sequence.images_before(start)]
            prompts.append((sequence.input_ids[:start].tolist(), pixels))
    expected = []
    for index, turn in enumerate(turns):
        if turn["role"] == "assistant":
            own = names[: json.dumps(turns[:index]).count('"type": "image"')]
            pixels = [Image.open(folder / name).tobytes() for name in own]
            expected.append((served(model, folder, turns[:index], own, **variables), pixels))
    assert prompts == expected * (len(prompts) // len(expected))
    assert prompts


TAGGED = "<image>" + QUESTION
ENCODED = base64.b64encode(blob(0)).decode()
URI = "data:image/png;base64," + ENCODED
SHAREGPT = [{"from": "human", "value": TAGGED}, {"from": "gpt", "value": ANSWER}]
FILLED = [{"type": "image", "text": None, "index": 0}, {"type": "text", "text": QUESTION, "index": None}]
ONE = {"images": ["0.png"]}
SINGLES = {
    "trl": {"messages": [user(QUESTION), assistant(ANSWER)]} | ONE,
    "trl with one image": {"prompt": [user(QUESTION)], "completion": [assistant(ANSWER)], "image": "0.png"},
    "trl with null fill": {"messages": chat(FILLED)} | ONE,
    "trl with strings": {"messages": chat(QUESTION)} | ONE,
    "parts as the prompt": {"prompt": FILLED, "completion": ANSWER} | ONE,
    "llama-factory": {"messages": chat(TAGGED)} | ONE,
    "sharegpt": {"conversations": SHAREGPT} | ONE,
    "alpaca": {"instruction": TAGGED, "input": "", "output": ANSWER} | ONE,
    "llava": {"id": "7", "image": "0.png", "conversations": SHAREGPT},
    "swift": {"query": TAGGED, "response": ANSWER, "history": [], "images": [{"bytes": None, "path": "0.png"}]},
    "openai": with_part({"type": "image_url", "image_url": {"url": URI, "detail": "low"}}),
    "openai with a string": with_part({"type": "image_url", "image_url": "0.png"}),
    "responses": with_part({"type": "input_image", "image_url": URI}),
    "anthropic": with_part({"type": "image", "source": {"type": "base64", "data": ENCODED}}),
    "bedrock": with_part({"image": {"format": "png", "source": {"bytes": ENCODED}}}),
    "vertex": {
        "contents": [
            {"role": "user", "parts": [{"inlineData": {"mimeType": "image/png", "data": ENCODED}}, {"text": QUESTION}]},
            {"role": "model", "parts": [{"text": ANSWER}]},
        ]
    },
    "transformers": with_part({"type": "image", "path": "0.png"}),
    "a part and a column": with_part({"type": "image", "image": "0.png"}) | ONE,
    "ollama": {"messages": chat(QUESTION, images=[ENCODED])},
    "ollama with a tag": {"messages": chat(TAGGED, images=["0.png"])},
    "json text": {"messages": json.dumps([user(QUESTION), assistant(ANSWER)]), "images": '["0.png"]'},
    "plain": asked("0.png"),
    "capitals": {"Question": QUESTION, "Answer": ANSWER, "Image": "0.png"},
    "imagefolder": {"question": QUESTION, "answer": ANSWER, "file_name": "0.png"},
    "no video": {"messages": chat(TAGGED), "videos": [], "audios": None} | ONE,
}
SIDES = {"chosen": [assistant(ANSWER)], "rejected": [assistant(BAD)]}
PAIRS = {
    "trl pair": {"prompt": [user(QUESTION)], **SIDES},
    "implicit prompt": {side: [user(QUESTION), *turns] for side, turns in SIDES.items()},
    "strings": {"question": QUESTION, "chosen": ANSWER, "rejected": BAD},
    "sharegpt pair": {"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1], "rejected": {"from": "gpt", "value": BAD}},
    "alpaca pair": {"instruction": TAGGED, "input": "", "chosen": ANSWER, "rejected": BAD},
    "swift pair": {"messages": chat(TAGGED), "rejected_response": BAD},
    "swift query": {"query": TAGGED, "response": ANSWER, "rejected_response": BAD},
    "kto": {"messages": chat(TAGGED), "label": True},
    "kto tag": {"conversations": SHAREGPT, "kto_tag": False},
}
LAYOUTS = SINGLES | {name: row | ONE for name, row in PAIRS.items()}
EXCHANGE = [user(QUESTION), assistant(ANSWER)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_the_served_tokens(seeing, folder, layout):
    model = seeing("qwen3_vl")
    corpus = corpus_of(model, folder, [LAYOUTS[layout]])
    [example] = corpus.examples(corpus.train)
    assert_served(model, folder, example, EXCHANGE, ["0.png"])
    answers = [corpus.pipeline.tokenizer.decode(each.input_ids[each.loss_mask]) for each in example.sequences]
    assert answers == [f"{answer}<|im_end|>" for answer in (ANSWER, BAD)[: 1 + (corpus.kind == "pair")]]
    assert not {"not_templated", "prompt_stripped", "special_strings"} & set(corpus.pool.parts[0].counts.remarks)


@pytest.mark.parametrize("layout", ["trl", "trl with strings", "llava", "openai", "plain", "swift", "alpaca"])
def test_a_prompt_to_sample_from_gives_the_served_tokens(seeing, folder, layout):
    model = seeing("qwen3_vl")
    corpus = corpus_of(model, folder, [SINGLES[layout]], objective="grpo")
    [example] = corpus.examples(corpus.train)
    assert example.sequences[0].input_ids.tolist() == served(model, folder, EXCHANGE[:1], ["0.png"])
    record = json.loads(example.record)
    assert record["as_written"] in (QUESTION, [user(QUESTION)])
    assert ENCODED not in example.record.decode()
    assert not IMAGE_MARK.search(json.dumps(record["columns"], ensure_ascii=False))


def test_an_image_may_be_the_whole_prompt(seeing, folder):
    corpus = corpus_of(seeing("qwen3_vl"), folder, [{"prompt": "", "image": "0.png"}], objective="grpo")
    assert len(corpus.pool[0].images) == 1


def long_chat(exchanges):
    """Its first question has text between two images, and every third one after that has an image."""
    opening = [{"type": "text", "text": "is"}, {"type": "image"}, {"type": "text", "text": "like"}, {"type": "image"}]
    turns = [said("user", opening), assistant("yes")]
    for index in range(1, exchanges):
        turns += [user(f"and {index}", images=int(index % 3 == 2)), assistant(f"no {index}")]
    return turns, [f"{index % 4}.png" for index in range(2 + exchanges // 3)]


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_each_familys_chats_give_the_served_tokens(seeing, folder, family):
    model = seeing(family)
    chats = [(EXCHANGE, ["2.png"]), ([user("hi", 0), assistant("yes")], []), long_chat(3), long_chat(13)]
    corpus = corpus_of(model, folder, [{"messages": turns, "images": names} for turns, names in chats])
    for example, (turns, names) in zip(corpus.examples(corpus.train), chats, strict=True):
        assert_served(model, folder, example, turns, names)
    assert "prompt_stripped" not in corpus.pool.parts[0].counts.remarks


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_a_whole_chat_with_a_system_prompt_is_the_processors(seeing, folder, family):
    model = seeing(family)
    turns, names = long_chat(4)
    rows = [{"messages": turns, "images": names}]
    corpus = corpus_of(model, folder, rows, chat_sequences="whole", system_prompt="be brief")
    [sequence] = corpus.pool[0].sequences
    # Gemma 4's template puts a space after a system message's parts, and none after its string.
    system = said("system", "be brief") if family == "gemma4" else user("be brief", 0) | {"role": "system"}
    assert sequence.input_ids.tolist() == served(model, folder, [system, *turns], names, generation=False)
    assert [span.image.name for span in sequence.images] == names
    assert not any(sequence.loss_mask[span.start : span.end].any() for span in sequence.images)


@pytest.mark.parametrize("exchanges", [3, 14])
def test_a_template_that_drops_earlier_reasoning_keeps_the_images(seeing, folder, exchanges):
    model = seeing("qwen3_5")
    turns, names = long_chat(exchanges)
    for turn in turns[1::2]:
        turn["reasoning_content"] = "let me see"
    corpus = corpus_of(model, folder, [{"messages": turns, "images": names}])
    assert len(corpus.pool[0].sequences) == exchanges
    assert_served(model, folder, corpus.pool[0], turns, names, enable_thinking=True)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl"])
def test_tool_results_may_have_images(seeing, folder, family):
    call = {"type": "function", "function": {"name": "look", "arguments": {"at": "it"}}}
    result = user("here") | {"role": "tool"}
    calls = [said("assistant", "", tool_calls=[call] * count) for count in (1, 2)]
    turns = [user(QUESTION), calls[0], result, calls[1], result, result, assistant(ANSWER)]
    names = ["3.png", "0.png", "2.png", "1.png"]
    corpus = corpus_of(seeing(family), folder, [{"messages": turns, "images": names, "tools": TOOLS}])
    assert_served(seeing(family), folder, corpus.pool[0], turns, names, tools=TOOLS)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_a_rejected_answer_may_have_its_own_image(seeing, folder, family):
    row = {"messages": chat(TAGGED), "rejected_response": ANSWER, "rejected_images": ["1.png"]} | ONE
    example = corpus_of(seeing(family), folder, [row]).pool[0]
    assert [[span.image.name for span in each.images] for each in example.sequences] == [["0.png"], ["1.png"]]
    assert example.prompt_length == example.sequences[0].images[0].start


def test_rejected_images_alone_make_a_pair(seeing, folder):
    """ms-swift then takes the same answer for both sides."""
    corpus = corpus_of(seeing("qwen3_vl"), folder, [{"messages": chat(TAGGED), "rejected_images": ["1.png"]} | ONE])
    assert corpus.kind == "pair"
    chosen, rejected = corpus.pool[0].sequences
    assert chosen.input_ids.tolist() == rejected.input_ids.tolist()
    assert [chosen.images[0].image.name, rejected.images[0].image.name] == ["0.png", "1.png"]


def test_rated_answers_are_paired_only_about_the_same_image(seeing, folder):
    rated = [("0.png", ANSWER, 5), ("0.png", BAD, 1), ("1.png", ANSWER, 0), ("1.png", BAD, 9)]
    rows = [asked(name) | {"answer": answer, "rating": rating} for name, answer, rating in rated]
    corpus = corpus_of(seeing("qwen3_vl"), folder, rows, objective="dpo")
    assert names_by_row(corpus) == [["0.png"], ["1.png"]]


def names_by_row(corpus, keys=None):
    examples = corpus.examples(corpus.train if keys is None else keys)
    return [[image.name for image in example.images] for example in examples]


def test_a_table_lists_its_images_in_any_usual_way(seeing, folder):
    cells = ["0.png", '["0.png", "2.png"]', "['0.png', '2.png']", "['0.png' '2.png']", "", "[null]"]
    cells.append("{'bytes': None, 'path': '0.png'}")
    with open(folder / "d.csv", "w", newline="") as file:
        csv.writer(file).writerows([["question", "answer", "image"], *[[QUESTION, ANSWER, cell] for cell in cells]])
    corpus = corpus_of(seeing("qwen3_vl"), folder, folder / "d.csv")
    assert names_by_row(corpus) == [["0.png"], *[["0.png", "2.png"]] * 3, [], [], ["0.png"]]
    assert_served(seeing("qwen3_vl"), folder, corpus.pool[4], [user(QUESTION, 0), assistant(ANSWER)], [])


@pytest.mark.parametrize("way", ["bytes", "save_to_disk", "to_parquet"])
def test_images_may_be_stored_in_the_rows(seeing, folder, way):
    path = folder / ("saved" if way == "save_to_disk" else "d.parquet")
    if way == "bytes":
        pyarrow.parquet.write_table(pa.Table.from_pylist([asked(blob(0)), asked(None)]), path)
    else:
        rows = [{"messages": EXCHANGE, "images": [vision.picture(0)]}]
        rows.append({"messages": [user(QUESTION, 0), assistant(ANSWER)], "images": []})
        getattr(datasets.Dataset.from_list(rows), way)(path)
    corpus = corpus_of(seeing("qwen3_vl"), folder, path)
    assert_served(seeing("qwen3_vl"), folder, corpus.pool[0], EXCHANGE, ["0.png"])
    assert_served(seeing("qwen3_vl"), folder, corpus.pool[1], [user(QUESTION, 0), assistant(ANSWER)], [])


@pytest.mark.parametrize("objective", ["sft", "grpo"])
@pytest.mark.parametrize(
    "result",
    [
        "{'prompt': q, 'completion': a, 'image': row['photo']}",
        "{'prompt': q, 'completion': a, 'images': [Image.open(row['photo'])]}",
        "{'prompt': [{'role': 'user', 'content': [{'type': 'image', 'image': Image.open(row['photo'])}, "
        "{'type': 'text', 'text': q}]}], 'completion': a}",
    ],
    ids=["column", "object", "part"],
)
def test_a_preprocessor_may_return_images(seeing, folder, result, objective):
    source = f"from PIL import Image\ndef convert(row):\n    q, a = row['q'], row['a']\n    return {result}\n"
    (folder / "my.py").write_text(source)
    rows = [{"q": QUESTION, "a": ANSWER, "photo": str(folder / "0.png")}]
    corpus = corpus_of(seeing("qwen3_vl"), folder, rows, preprocessor=f"{folder}/my.py:convert", objective=objective)
    [sequence] = corpus.pool[0].sequences
    prompt = served(seeing("qwen3_vl"), folder, EXCHANGE[:1], ["0.png"])
    assert sequence.input_ids[: len(prompt)].tolist() == prompt
    assert files.load(sequence.images[0].image).tobytes() == vision.picture(0).tobytes()


def test_an_image_is_found_wherever_the_first_one_is(seeing, folder):
    model = seeing("qwen3_vl")
    text = tiny.write_jsonl(folder / "text.jsonl", [{"messages": chat(QUESTION)}] * 120)
    seen = tiny.write_jsonl(folder / "seen.jsonl", [SINGLES["trl"]])
    assert not corpus_of(model, folder, text).spec.model.loading.reads_images
    late = corpus_of(model, folder, [{"messages": chat(QUESTION)}] * 120 + [SINGLES["trl"]])
    second = corpus_of(model, folder, (text, seen))
    assert names_by_row(late) == names_by_row(second) == [[]] * 120 + [["0.png"]]
    held_out = corpus_of(model, folder, text, eval_dataset=[str(seen)])
    assert names_by_row(held_out, held_out.eval) == [["0.png"]]


def test_a_row_without_the_key_has_the_format_of_the_others(seeing, folder):
    corpus = corpus_of(seeing("qwen3_vl"), folder, [{"question": QUESTION, "answer": ANSWER}, asked("0.png")])
    assert_served(seeing("qwen3_vl"), folder, corpus.pool[0], [user(QUESTION, 0), assistant(ANSWER)], [])


def test_columns_names_the_image_column(seeing, folder):
    model = seeing("qwen3_vl")
    # The named columns win over `messages`, and over the column that is called `image`.
    row = {"q": QUESTION, "a": ANSWER, "scan": "0.png", "image": "gone.png", "messages": chat("other")}
    corpus = corpus_of(model, folder, [row], columns=["prompt=q", "completion=a", "image=scan"])
    assert_served(model, folder, corpus.pool[0], EXCHANGE, ["0.png"])

    rows = [{"messages": chat(QUESTION)}] * 101 + [{"messages": chat(QUESTION), "scan": "1.png"}]
    sources = (tiny.write_jsonl(folder / "a.jsonl", rows), tiny.write_jsonl(folder / "b.jsonl", [SINGLES["trl"]]))
    assert names_by_row(corpus_of(model, folder, sources, columns=["image=scan"]))[-2:] == [["1.png"], ["0.png"]]


def test_paths_start_from_the_image_root(seeing, folder):
    (folder / "rows").mkdir()
    corpus = corpus_of(seeing("qwen3_vl"), folder / "rows", [asked("0.png")], image_root=str(folder))
    assert corpus.pool[0].images[0].path == str(folder / "0.png")


def saved(image, kind, **settings):
    file = io.BytesIO()
    image.save(file, kind, **settings)
    return file.getvalue()


def test_every_kind_of_file_gives_the_served_pixels(seeing, folder):
    upright = vision.picture(5, (40, 16))
    exif = Image.Exif()
    exif[0x0112] = 6  # The camera was turned by a quarter.
    palette = upright.quantize(8)
    is_clear = (np.asarray(palette) == 0)[..., None]
    alpha = Image.fromarray(np.where(is_clear[..., 0], 0, 255).astype(np.uint8))
    grey = upright.convert("L")
    cases = [
        (saved(upright.transpose(Image.Transpose.ROTATE_90), "PNG", exif=exif), upright),
        (saved(palette, "PNG"), palette.convert("RGB")),
        (saved(palette, "PNG", transparency=0), np.where(is_clear, 255, palette.convert("RGB"))),
        (saved(Image.merge("RGBA", [*upright.split(), alpha]), "PNG"), np.where(is_clear, 255, upright)),
        (saved(Image.merge("LA", [grey, alpha]), "PNG"), np.where(is_clear, 255, grey.convert("RGB"))),
        (saved(grey, "PNG"), grey.convert("RGB")),
        (saved(upright.convert("CMYK"), "TIFF"), upright),
    ]
    for index, (content, _) in enumerate(cases):
        (folder / f"kind{index}").write_bytes(content)
    corpus = corpus_of(seeing("qwen3_vl"), folder, [asked(f"kind{index}") for index in range(len(cases))])
    for example, (_, expected) in zip(corpus.examples(corpus.train), cases, strict=True):
        [image] = example.images
        assert (image.width, image.height) == (40, 16)
        np.testing.assert_array_equal(files.load(image), expected)


def test_the_processors_template_wins_over_the_tokenizers(seeing, folder):
    model = vision.save(folder / "model", "qwen3_vl")
    own = (model / "chat_template.jinja").read_text()
    (model / "chat_template.jinja").unlink()
    (model / "chat_template.json").write_text(json.dumps({"chat_template": own}))
    config = json.loads((model / "tokenizer_config.json").read_text())
    for_text = "{% for m in messages %}{{ m.role + ': ' + m.content + eos_token }}{% endfor %}"
    (model / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": for_text}))
    assert_served(seeing("qwen3_vl"), folder, corpus_of(model, folder, [asked("0.png")]).pool[0], EXCHANGE, ["0.png"])
