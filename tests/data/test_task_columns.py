"""A column that carries the task is never ignored."""

import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest
from PIL import Image

from zerotune.errors import UserError

ROW = {"prompt": "What colour is the car?", "completion": " Red."}
PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("image_path", "cars/1.jpg"),
        ("file_name", "my holiday 1.PNG"),
        ("url", "https://example.org/a.webp?size=2"),
        ("image_url", "https://example.org/photos/1234"),
        ("anything", ["a.jpeg", "b.jpeg"]),
        ("anything", '["a.jpeg", "b.jpeg"]'),
        ("anything", "data:image/png;base64,AAAA"),
        ("anything", "iVBORw0KGgoAAAANSUhEUgAAAAEAAAAB"),
        ("anything", {"url": "https://example.org/a.png"}),
        ("anything", {"bytes": None, "path": "1"}),
        ("anything", {"array": [0.1], "sampling_rate": 16000}),
        ("pixel_values", [[0.1, 0.2]]),
        ("tensor", [[[1, 2, 3]] * 8] * 8),
        ("clip", "C:\\clips\\1.mp4"),
        ("recording", "1.flac"),
        ("file", "WhatsApp Image 2024-01-01 at 10.11.12 (1).jpeg"),
        ("wave", [0.1, 0.2]),
    ],
)
@pytest.mark.parametrize("objective", ["sft", "grpo"])
def test_media_under_any_name_is_refused(load, column, value, objective):
    is_image = column not in ("clip", "recording", "wave") and "sampling_rate" not in value
    held = "an image, but no model is named" if is_image else "a video or audio"
    with pytest.raises(UserError, match=f"row 1.*'{column}' holds {held}.*--columns {column}="):
        load([ROW, ROW | {column: value}], objective=objective)


def test_a_files_bytes_are_refused(load, tmp_path):
    pyarrow.parquet.write_table(pa.Table.from_pylist([ROW | {"blob": PNG}]), tmp_path / "d.parquet")
    with pytest.raises(UserError, match="'blob' holds an image"):
        load(None, "d.parquet")


def test_a_path_in_a_column_that_is_read_is_refused_until_it_is_named(load):
    rows = [{"instruction": "Describe it.", "input": "images/1.png", "output": "A cat."}]
    with pytest.raises(UserError, match="'input' holds an image.*meant as text.*--columns input=input\\.$"):
        load(rows)
    assert len(load(rows, columns="input=input").train) == 1


def test_ignored_media_is_refused_where_the_prompt_refers_to_it(load):
    assert len(load([ROW | {"img": "1.jpg"}], columns="img=").train) == 1
    with pytest.raises(UserError, match="refers to its 'img' with <image>"):
        load([ROW | {"img": "1.jpg", "prompt": "<image>What is this?"}], columns="img=")


def test_other_columns_are_no_media(load):
    others = {"has_image": False, "image_id": 7, "image_size": [3, 4], "file": "src/a.py", "vector": [0.1, 0.2]}
    urls = ["https://example.org/a.jpg", "https://example.org/b", "https://example.org/c.html"]
    rows = [
        ROW | others | {"url": url, "prompt": "How do I open cat.png", "completion": "open cat.png"} for url in urls
    ]
    assert len(load(rows).train) == 3
    tool = {"name": "draw", "parameters": {"properties": {"image_type": {"default": "image/png"}}}}
    assert len(load([ROW | {"tools": [tool], "cases": [[[1, 2], [3]]]}]).train) == 1


@pytest.mark.parametrize("column", ["label_text", "sentiment", "Class Index", "summary"])
def test_a_label_beside_a_text_is_refused(load, shown, column):
    rows = [{"text": "the cat", column: 0}]
    with pytest.raises(UserError, match="only the text itself would be learned.*--columns label=.*--columns prompt="):
        load(rows)
    assert shown(rows, columns=f"{column}=") == shown([{"text": "the cat"}])
    assert shown(rows, columns=["prompt=text", f"completion={column}"]) == ["the cat⟦0</s>⟧"]


def test_a_category_is_a_label_only_if_it_varies(load):
    assert len(load([{"text": "a", "category": "news"}] * 2).train) == 2
    with pytest.raises(UserError, match=r"row 1.*'category'.*--columns category=\.$"):
        load([{"text": "a", "category": name} for name in ("news", "sport")])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"images": ["f.png"]}, "holds an image, but"),
        ({"attachments": [{"url": "https://example.org/a.mp3"}]}, "holds a video or audio"),
        ({"content": "Picture 1: <img>assets/1.jpg</img> What is it?"}, "would be read as text"),
        ({"content": "![](data:image/png;base64,AAAA) What is it?"}, "would be read as text"),
    ],
)
def test_a_messages_own_media_is_refused(load, keys, message):
    turns = [{"role": "user", "content": "What is it?"} | keys, {"role": "assistant", "content": "A cat."}]
    with pytest.raises(UserError, match=message):
        load([{"messages": turns}])


def test_a_workbooks_pictures_are_refused(load, tmp_path):
    Image.new("RGB", (2, 2)).save(tmp_path / "a.png")
    workbook = openpyxl.Workbook()
    for row in (["prompt", "completion", "photo"], ["What?", "A cat."], ["What?", "A dog."]):
        workbook.active.append(row)
    for cell in ("C2", "C3"):
        workbook.active.add_image(openpyxl.drawing.image.Image(tmp_path / "a.png"), cell)
    workbook.save(tmp_path / "d.xlsx")
    with pytest.raises(UserError, match="has 2 pictures"):
        load(None, "d.xlsx")
