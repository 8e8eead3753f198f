"""A row whose image cannot be trained on is refused before training, with its number and the real cause."""

import base64
import http.server
import os
import re
import struct
import threading
import zlib

import pytest

from tests.images.reading import ANSWER, QUESTION, asked, blob, corpus_of, folder_with_pictures, notices
from tests.support import tiny
from tests.support.vision import assistant, user
from zerotune.data.images import files
from zerotune.errors import UserError

WAVE = b"RIFF\0\0\0\0WAVEfmt " + bytes(30)
SOUND = "a video or audio, and only text and images can be trained on"


def png_that_claims(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return blob(0)[:12] + header + struct.pack(">I", zlib.crc32(header)) + blob(0)[33:]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = folder_with_pictures(tmp_path_factory.mktemp("bad"))
    contents = {
        "empty.png": b"",
        "page.jpg": b"<html>Not found</html>",
        "half.png": blob(0)[:200],
        "half.jpg": blob(0, (200, 200), "JPEG")[:1500],
        "large.png": png_that_claims(9000, 9000),
        "huge.png": png_that_claims(100_000, 100_000),
        "deep.pgm": b"P5 2 2 65535\n" + bytes(8),
        "thin.png": blob(0, (600, 2)),
    }
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    with open(folder / "heavy.png", "wb") as file:
        file.truncate(files.MAX_IMAGE_BYTES + 1)
    (folder / "album").mkdir()
    os.mkfifo(folder / "pipe.png")
    return folder


def chat(question, answer=ANSWER, images=("0.png",), **columns):
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return {"messages": turns, "images": list(images), **columns}


def of_image(image):
    return chat(QUESTION, images=[image])


REFUSALS = {
    "missing": (of_image("gone.png"), "gone.png does not exist"),
    "on windows": (of_image(r"C:\me\0.png"), "0.png is an absolute path on Windows"),
    "empty": (of_image("empty.png"), "empty.png is damaged, or is none of JPEG"),
    "page": (of_image("page.jpg"), "page.jpg is damaged"),
    "half a png": (of_image("half.png"), "half.png is damaged: .*truncated"),
    "half a jpeg": (of_image("half.jpg"), "half.jpg is damaged: .*truncated"),
    "large": (of_image("large.png"), "9,000 x 9,000 pixels, over the limit"),
    "huge": (of_image("huge.png"), "over the limit of 80,000,000 pixels"),
    "heavy": (of_image("heavy.png"), "over the limit of 128 MiB"),
    "16 bits": (of_image("deep.pgm"), "more than 8 bits"),
    "thin": (of_image("thin.png"), "refused by the processor at 600 x 2 pixels"),
    "folder": (of_image("album"), "not a regular file"),
    "pipe": (of_image("pipe.png"), "not a regular file"),
    "number": (of_image(7), "an image is a number"),
    "base64": (of_image("data:image/png;base64,A"), "not valid base64"),
    "surrogate": (of_image("\ud800.png"), "not valid Unicode"),
    "bucket": (of_image("s3://bucket/a.png"), "only http and https"),
    "too few": (chat("<image><image>"), "2 image placeholders, and the row has 1 image"),
    "too many": (chat("<image>", images=["0.png", "1.png"]), "1 image placeholder, and the row has 2 images"),
    "a tag alone": (chat("<image>", images=[]), "1 image placeholder, and the row has 0 images"),
    "a part alone": ({"messages": [user(QUESTION), assistant(ANSWER)]}, "1 image placeholder, and the row has 0"),
    "spelled": (chat("<|image_pad|>"), "spells the model's image token"),
    "spelled in an answer": (chat(QUESTION, "<|image_pad|>", images=[]), "spells the model's image token"),
    "answer's part": (chat(QUESTION, [{"type": "image"}]), "an assistant turn has an image"),
    "answer's tag": (chat(QUESTION, "here <image>"), "an assistant turn has an image"),
    "video column": (chat(QUESTION, videos=["a.mp4"]), SOUND),
    "frames": (chat(QUESTION, video=["0.png", "1.png"]), SOUND),
    "audio column": (chat(QUESTION, audios=["a.wav"]), SOUND),
    "video suffix": (of_image("a.mp4"), SOUND),
    "encoded audio": (of_image(base64.b64encode(WAVE).decode()), SOUND),
    "video part": (chat([{"type": "video", "video": "a.mp4"}]), "type 'video', and only text and images"),
    "audio part": (chat([{"type": "input_audio", "input_audio": {}}]), "type 'input_audio', and only text and images"),
    "stray column": (chat(QUESTION, thumbnail="1.png"), "'thumbnail' holds an image, which the model would not be"),
}


@pytest.mark.parametrize("case", ["missing", "half a png", "too few", "spelled", "video column"])
def test_a_bad_row_stops_the_run(seeing, folder, case):
    row, cause = REFUSALS[case]
    with pytest.raises(UserError, match=rf"data.jsonl, row 1 \(line 2\): .*{cause}.*--skip_bad_rows"):
        corpus_of(seeing("qwen3_vl"), folder, [chat(QUESTION), row])


def test_bad_rows_are_listed_with_their_causes(seeing, folder):
    rows = [row for row, _ in REFUSALS.values()]
    corpus = corpus_of(seeing("qwen3_vl"), folder, [*rows, chat("<image>", "the <image> tag")], skip_bad_rows=True)
    listed = corpus.pool.parts[0].counts.bad_rows
    for index, (_, cause) in enumerate(REFUSALS.values()):
        assert any(re.match(f"row {index} .*{cause}", line) for line in listed), (cause, listed)
    assert len(corpus.train) == 1


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([asked("0.png")], {"apply_chat_template": False}, "Leave out --apply_chat_template false"),
        ([{"text": "a cat", "image": "0.png"}], {}, "no question and answer.*--columns prompt="),
        ([{"prompt": [{"type": "image"}], "completion": "a"}], {}, "1 image placeholder, and the row has 0"),
        ([asked("0.png") | {"images": ["1.png"]}], {}, "two columns.*--columns image="),
        ([asked("0.png")], {"system_prompt": "<|image_pad|>"}, "spells the model's image token"),
    ],
)
def test_an_image_that_has_no_place_is_refused(seeing, folder, rows, options, message):
    with pytest.raises(UserError, match=f"row 0.*{message}"):
        corpus_of(seeing("qwen3_vl"), folder, rows, **options)


def test_a_preprocessors_array_is_refused(seeing, folder):
    source = "import numpy\ndef f(row):\n    return {'prompt': 'a', 'completion': 'b', 'image': numpy.ones((9, 9))}\n"
    (folder / "my.py").write_text(source)
    with pytest.raises(UserError, match="row 0.*an image is a ndarray, and not .* a Pillow image"):
        corpus_of(seeing("qwen3_vl"), folder, [asked(None)], preprocessor=f"{folder}/my.py:f")


@pytest.mark.parametrize("row", [asked("0.png"), {"messages": [user(QUESTION), assistant(ANSWER)]}])
def test_a_model_that_cannot_see_is_named(llama, folder, row):
    with pytest.raises(
        UserError, match=f"row 0.*holds an image, but {llama} is not a model that reads images.*--model"
    ):
        corpus_of(llama, folder, [row])


@pytest.fixture
def server(monkeypatch, tmp_path):
    """A server on the loopback interface. It has each N.png, and `requests` has the paths that it was asked for."""
    monkeypatch.setenv("ZEROTUNE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            number = re.match(r"/(\d)\.png", self.path)
            self.send_response(404 if "gone" in self.path else 200)
            self.end_headers()
            self.wfile.write(blob(int(number[1])) if number else b"<html>Sign in</html>")

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = requests
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_url_is_not_fetched_unless_asked(seeing, folder, server):
    with pytest.raises(UserError, match=r"row 0.*/0\.png is a URL.*--fetch_images\.$"):
        corpus_of(seeing("qwen3_vl"), folder, [asked(f"{server.url}/0.png?signature=secret")])
    assert server.requests == []


def test_a_url_is_fetched_once(seeing, folder, server):
    names = [name for name in ("0.png", "1.png", "gone.png", "login") for _ in range(6)]
    rows = [asked(f"{server.url}/{name}") for name in names]
    corpus = corpus_of(seeing("qwen3_vl"), folder, rows, fetch_images=True, skip_bad_rows=True)
    assert len(corpus.train) == 12
    assert "gone.png cannot be fetched: the server answers 404" in notices(corpus)
    assert "login is damaged" in notices(corpus)
    assert files.checksum(blob(1)) == corpus.pool[6].images[0].checksum
    assert len(corpus_of(seeing("qwen3_vl"), folder, rows[3:9], fetch_images=True).train) == 6
    assert sorted(server.requests) == ["/0.png", "/1.png", "/gone.png", "/login"]


def test_the_next_command_tries_a_failed_download_again(seeing, folder, server, tmp_path):
    rows = [asked(f"{server.url}/{name}") for name in ("0.png", "gone.png")]
    for _ in range(2):
        corpus_of(seeing("qwen3_vl"), folder, rows, fetch_images=True, skip_bad_rows=True)
    assert sorted(server.requests) == ["/0.png", "/gone.png"]
    for entry in (tmp_path / "cache").glob("*.arrow"):
        os.utime(entry, (0, 0))
    corpus_of(seeing("qwen3_vl"), folder, rows, fetch_images=True, skip_bad_rows=True)
    assert sorted(server.requests) == ["/0.png", "/gone.png", "/gone.png"]


def test_grounding_tags_are_not_learned(seeing, folder):
    row = asked("0.png") | {"answer": "<bbox>", "objects": {"ref": ["cat"], "bbox": [[1, 2, 10, 12]]}}
    with pytest.raises(UserError, match="the column 'objects' holds what <bbox>"):
        corpus_of(seeing("qwen3_vl"), folder, [row])


def test_the_advice_for_a_second_image_column_loses_no_image(seeing, folder):
    model = seeing("qwen3_vl")
    rows = [asked("0.png"), asked("1.png") | {"detail": "2.png"}]
    with pytest.raises(UserError, match=r"pass --columns image=image\+detail\. "):
        corpus_of(model, folder, rows)
    with pytest.raises(UserError, match=r"row 0.*the row's only image.*image=detail\+image"):
        corpus_of(model, folder, rows, columns="image=detail")
    corpus = corpus_of(model, folder, rows, columns="image=detail+image")
    assert [[image.name for image in example.images] for example in corpus.examples(corpus.train)] == [
        ["0.png"],
        ["2.png", "1.png"],
    ]


@pytest.mark.parametrize("column", ["image", "file_name"])
def test_an_image_that_is_named_as_the_prompt_is_not_read_as_its_path(seeing, folder, column):
    model = seeing("qwen3_vl")
    captions = corpus_of(
        model, folder, [{column: "0.png", "text": ANSWER}], columns=[f"prompt={column}", "completion=text"]
    )
    chats = corpus_of(model, folder, [{"messages": [user(""), assistant(ANSWER)], "images": ["0.png"]}])
    assert captions.has_images and captions.identity == chats.identity


def test_a_source_may_have_a_root_of_its_own(seeing, folder, tmp_path):
    (tmp_path / "0.png").write_bytes(blob(5, (16, 40)))
    data = tiny.write_jsonl(tmp_path / "eval.jsonl", [asked("0.png")])
    options = {"image_root": str(folder), "eval_dataset": f"{data}::image_root={tmp_path}"}
    corpus = corpus_of(seeing("qwen3_vl"), folder, [asked("0.png")], **options)
    assert [example.images[0].height for example in corpus.examples([*corpus.train, *corpus.eval])] == [24, 40]
