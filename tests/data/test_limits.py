"""Files that are small on disk and huge once read, and what is read back from the token cache."""

import datetime
import gzip
import json
import shutil
import tracemalloc
from dataclasses import replace
from importlib import resources

import pytest
from backports import zstd

from tests.support import tiny
from zerotune.data import cache
from zerotune.data.chat.date import prints_date
from zerotune.data.chat.template import ChatTemplate, Conversation
from zerotune.data.corpus import load_corpus
from zerotune.data.prompts import load_prompts
from zerotune.data.read import records
from zerotune.data.read.parts import FilePart
from zerotune.data.read.sources import DataSource
from zerotune.data.rows import RowRules, Rows
from zerotune.errors import UserError
from zerotune.settings import Settings

ROW = json.dumps({"prompt": "a", "completion": "b"})


def rows_of(path, **changed_rules):
    rules = RowRules.of(Settings.of({}).data, DataSource(str(path)))
    return Rows(FilePart(path), replace(rules, **changed_rules))


def endless(path, start, repeated):
    """A gzip file of about a gigabyte, made of members that are joined as `cat` would join them."""
    member = gzip.compress((repeated * (10**7 // len(repeated))).encode())
    path.write_bytes(gzip.compress(start.encode()) + member * 100)
    return path


@pytest.mark.parametrize(
    ("name", "start", "repeated", "message"),
    [
        ("d.csv.gz", "prompt,completion\n", f'"{"a" * 99}\n",', "over the limit of 50,000,000 characters"),
        ("d.csv.gz", "prompt,completion\n", ",\n", "blank lines"),
        ("d.csv.gz", "", "prompt,completion\n", "blank lines"),
        ("d.jsonl.gz", ROW, "\n", "blank lines"),
        ("d.jsonl.gz", "", " " * 9999 + "\n", "blank characters"),
    ],
    ids=["cells", "empty cells", "headers", "empty lines", "spaces"],
)
def test_an_endless_file_is_refused(tmp_path, monkeypatch, name, start, repeated, message):
    monkeypatch.setattr(records, "_MAX_BLANK_LINES", 50_000)
    with pytest.raises(UserError, match=message):
        list(rows_of(endless(tmp_path / name, start, repeated)))


@pytest.mark.parametrize(
    "start",
    [f"[{ROW},", f'{{"data": [{ROW},', f'{{"x": {ROW}, "y": {ROW},', '{\n"text": "a"\n}'],
    ids=["array", "wrapped", "keyed by id", "indented"],
)
def test_json_that_is_read_whole_is_refused_over_its_limit_without_being_held(tmp_path, start):
    path = tmp_path / "d.json"
    with path.open("w") as file:
        file.write(start)
        file.truncate(2**32 + 1)  # The file is sparse, so it takes no room on disk.
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=r"d.json, .* over the limit of 4 GiB of text\. Save it as JSON Lines"):
            rows_of(path)
        assert tracemalloc.get_traced_memory()[1] < 2**28
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("ending", "pack"), [("", bytes), (".gz", gzip.compress), (".zst", zstd.compress)])
def test_the_limit_on_json_counts_unpacked_bytes_and_spares_json_lines(tmp_path, ending, pack):
    array = f"[{','.join([ROW] * 1000)}]".encode()
    path = tmp_path / f"d.json{ending}"
    path.write_bytes(pack(array))
    assert len(list(rows_of(path, whole_json_bytes=len(array)))) == 1000
    path.write_bytes(pack(array + b"\n"))
    with pytest.raises(UserError, match="JSON Lines"):
        rows_of(path, whole_json_bytes=len(array))
    assert len(list(rows_of(path, whole_json_bytes=None))) == 1000
    path.write_bytes(pack(f"{ROW}\n".encode() * 2000))
    assert len(list(rows_of(path, whole_json_bytes=len(array)))) == 2000


def test_a_huge_row_in_an_array_is_a_bad_row(tmp_path):
    huge = json.dumps({"prompt": "a" * records.MAX_ROW_CHARACTERS, "completion": "b"})
    (tmp_path / "d.json").write_text(f"[{ROW},\n{huge}]")
    with pytest.raises(UserError, match=r"row 1 \(line 2\): the row is over the limit.*--skip_bad_rows"):
        rows_of(tmp_path / "d.json")


def test_blank_lines_between_rows_do_not_add_up(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_MAX_BLANK_LINES", 10)
    (tmp_path / "d.jsonl").write_text(f"{ROW}\n\n\n" * 99)
    assert len(list(rows_of(tmp_path / "d.jsonl"))) == 99


def test_the_format_of_huge_rows_is_detected_from_a_few(tmp_path):
    row = json.dumps({"prompt": "a" * 7 * 10**6, "completion": "b"}) + "\n"
    path = endless(tmp_path / "d.jsonl.gz", "", row)
    tracemalloc.start()
    try:
        assert next(iter(rows_of(path)))[-1].answers == ["b"]
        assert tracemalloc.get_traced_memory()[1] < 10 * len(row)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("depth", [900, 100_000])
def test_json_inside_a_string_has_the_same_limit_on_nesting(tmp_path, depth):
    call = {"function": {"name": "f", "arguments": '{"a":' * depth + "1" + "}" * depth}}
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": [call]}]
    with pytest.raises(UserError, match="arguments', the row nests deeper than the limit"):
        list(rows_of(tiny.write_jsonl(tmp_path / "d.jsonl", [{"messages": chat}])))


@pytest.fixture
def cached(files, tmp_path):
    """A function that loads the same corpus through a cache of its own."""
    options, tokenizer = (
        Settings.of({"dataset_name": str(files["single"]), "eval_fraction": 0}).data_spec,
        tiny.tokenizer(),
    )

    def load():
        corpus = load_corpus(options, tokenizer, cache=tmp_path / "cache")
        return [
            [sequence.as_lists() for sequence in example.sequences] for example in corpus.examples(corpus.train)
        ], corpus.summary()

    return load


@pytest.mark.parametrize("suffix", ["arrow", "json"])
def test_a_damaged_token_cache_is_built_again(cached, tmp_path, capsys, suffix):
    expected = cached()
    (file,) = (tmp_path / "cache").glob(f"*.{suffix}")
    content = file.read_bytes()
    file.write_bytes(
        content[:1500] + bytes(512) + content[2012:] if suffix == "arrow" else content.replace(b"11", b"12")
    )
    assert cached() == expected and "is damaged, and is built again" in capsys.readouterr().err


def test_a_token_cache_that_has_the_data_is_only_read(cached, tmp_path, monkeypatch):
    """Permissions would not bind a test that runs as root, so the lock's place is what cannot be written."""
    expected = cached()
    monkeypatch.setattr(cache, "FileLock", lambda path, lock=cache.FileLock: lock("/dev/null/lock"))
    assert cached() == expected
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(UserError, match="Set ZEROTUNE_CACHE to another folder"):
        cached()


@pytest.mark.parametrize("chat", [False, True])
def test_half_a_surrogate_pair_in_a_sample_prompt_is_named(files, tmp_path, chat):
    prompts = tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "a"}, {"prompt": "b \ud83d"}])
    options = Settings.of({"dataset_name": str(files["single"]), "apply_chat_template": chat}).data_spec
    with pytest.raises(UserError, match=r"row 1 \(line 2\): the text holds half of a surrogate pair"):
        load_prompts(str(prompts), load_corpus(options, tiny.tokenizer()))


def test_a_stopped_clock_changes_nothing_but_the_date_in_real_templates():
    templates = [file.read_text() for file in (resources.files("trl") / "chat_templates").glob("*.jinja")]
    dated = [
        *filter(prints_date, templates),
        "  {% if true %}\n{{ strftime_now('%-d %B, %A') }}{% endif %}{{ messages }}",
    ]
    chat, tokenizer = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}], tiny.tokenizer()
    differing = 0
    for tokenizer.chat_template in dated:
        today = ChatTemplate(tokenizer, datetime.date.today()).render(Conversation(chat))
        assert today == tokenizer.apply_chat_template(chat, tokenize=False)
        differing += ChatTemplate(tokenizer, datetime.date(2020, 2, 2)).render(Conversation(chat)) != today
    assert differing >= 5


def test_a_truncated_sample_prompt_keeps_its_bos(files):
    tokenizer, data = tiny.tokenizer(bos=True), str(files["single"])
    corpus = load_corpus(Settings.of({"dataset_name": data, "max_prompt_length": 3}).data_spec, tokenizer)
    assert {(prompt.ids[0], len(prompt.ids)) for prompt in load_prompts(data, corpus)} == {(tokenizer.bos_token_id, 3)}
