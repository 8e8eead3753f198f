"""The same rows, however they were saved, give the same tokens or a message that names the cause."""

import csv
import gzip
import io
import json

import datasets
import numpy
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import tiny
from zerotune.data.read import json_files, records, tables
from zerotune.errors import UserError
from zerotune.preprocess import COLUMNS

CELLS = [("NA", "None", True), ("007", "1.10", False), ('a, "b"; c\n\nd', " é ", True), ("2024-01-02", "=1+1", False)]
ROWS = [dict(zip(("prompt", "completion", "label"), cells, strict=True)) for cells in CELLS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def sheet(header=("prompt", "completion", "label"), above=(), below=(), **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(
        [*above, header, *([a, b, str(label).upper()] for a, b, label in CELLS), *below]
    )
    return text.getvalue()


SAVED = {
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "lines.json": JSONL,
    "wrapped.json": json.dumps({"data": ROWS}),
    "wrapped_with_more.json": json.dumps({"type": "text2text", "instances": ROWS, "version": 1.0}, indent=1),
    "indented.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "number.jsonl": JSONL.replace('"1.10"', "1.10"),
    "plain.csv": sheet(),
    "plain.tsv": sheet(delimiter="\t"),
    "excel.CSV": "\ufeff" + sheet((" Prompt", "COMPLETION ", "Label"), delimiter=";"),
    "title.csv": sheet(above=[["My prompts, 2024", "", ""], []], below=[[], ["", "", ""]]),
    "hint.csv": "sep=;\n" + sheet(delimiter=";"),
    "crlf.csv": sheet(lineterminator="\n").replace("\n", "\r\n"),
}


def tokens(corpus):
    return [
        ([sequence.as_lists() for sequence in example.sequences], example.label)
        for example in corpus.examples(corpus.train)
    ]


@pytest.mark.parametrize("name", SAVED)
def test_text_files(load, name):
    assert tokens(load(SAVED[name].encode(), name)) == tokens(load(ROWS))


def test_cells_stay_as_typed(shown):
    assert shown(sheet().encode(), "d.csv") == [f"{a}⟦{b}</s>⟧" for a, b, _ in CELLS]


def test_a_single_column_is_never_split(shown):
    assert shown(b"text\na b\na | b; c, d\n", "d.csv") == ["a⟦ b</s>⟧", "a⟦ | b; c, d</s>⟧"]


def test_arrows_nulls_do_not_become_arguments(load, tmp_path):
    calls = [{"role": "assistant", "tool_calls": [{"name": "f", "parameters": {key: 1}}]} for key in "ab"]
    rows = [{"messages": [{"role": "user", "content": "q"}, call]} for call in calls]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "d.parquet")
    first, second = tokens(load(rows))
    assert first != second and tokens(load((str(tmp_path / "d.parquet"),))) == [first, second]


def test_other_containers(load, tmp_path):
    expected, table = tokens(load(ROWS)), datasets.Dataset.from_list(ROWS)
    table.to_parquet(tmp_path / "d.parquet")
    table.save_to_disk(tmp_path / "saved")
    (tmp_path / "folder").mkdir()
    for index in range(2):
        tiny.write_jsonl(tmp_path / "folder" / f"part{index}.jsonl", ROWS[2 * index : 2 * index + 2])
    for name in ("d.parquet", "saved", "folder"):
        assert tokens(load((str(tmp_path / name),))) == expected
    assert tokens(load(gzip.compress(JSONL.encode()), "d.jsonl.gz")) == expected
    assert tokens(load(sheet().encode("cp1252"), "d.csv", encoding="cp1252")) == expected


@pytest.mark.parametrize("spell", [json.dumps, repr, lambda turns: str(numpy.array(turns))])
def test_messages_in_a_cell(load, spell):
    turns, text = [{"role": role, "content": "the cat " * 6} for role in ("system", "user")], io.StringIO()
    csv.writer(text).writerows([("prompt", "completion"), (spell(turns), '{"role": "admin"}')])
    assert tokens(load(text.getvalue().encode(), "d.csv")) == tokens(
        load([{"prompt": turns, "completion": '{"role": "admin"}'}])
    )


GOOD = b'{"prompt": "a", "completion": "b"}\n'
BAD_ROWS = [
    (
        "d.jsonl",
        GOOD * 150 + b'{"prompt": "a", "completion": {"x": 1}}\n',
        r"d.jsonl, row 150 \(line 151\): field 'completion' is an object",
    ),
    ("d.jsonl", b'{"question": "a", "answer": "b"}\n{"question": "a"}\n', "row 1 .*field 'answer' is missing"),
    ("d.jsonl", GOOD + b'{"prompt": "a", "comp\n', r"row 1 \(line 2\): the line is not valid JSON"),
    ("d.jsonl", GOOD + b'{"prompt": "\\ud83d", "completion": "b"}\n', "row 1 .*surrogate"),
    ("d.jsonl", GOOD + b'{"prompt": ' + b"[" * 100_000 + b"\n", "row 1 .*nests deeper than the limit of 64"),
    (
        "d.jsonl",
        GOOD + b'{"prompt": "' + b"a" * records.MAX_ROW_CHARACTERS + b'"}\n',
        "row 1 .*over the limit of 50,000,000",
    ),
    (
        "d.jsonl",
        GOOD + b'{"prompt": [{"role": "critic", "content": "a"}], "completion": "b"}\n',
        "row 1 .*role 'critic'",
    ),
    ("d.jsonl", GOOD + b'{"prompt": [{"type": "image_url"}], "completion": "b"}\n', "row 1 .*holds an image"),
    ("d.csv", b"prompt,completion\na,b\nc,d, and more\n", r"row 1 \(line 3\): the row has 3 cells and the header 2"),
    (
        "d.jsonl",
        b'{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}], '
        b'"rejected_response": "c"}\n{"messages": [], "rejected_response": "c"}\n',
        "row 1 .*the conversation is empty",
    ),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD_ROWS, ids=[message[-24:] for *_, message in BAD_ROWS])
def test_a_bad_row_is_named_or_skipped(load, name, content, message):
    with pytest.raises(UserError, match=message):
        load(content, name)
    counts = load(content, name, skip_bad_rows=True).pool.parts[0].counts
    assert (counts.bad, len(counts.bad_rows), counts.examples) == (1, 1, counts.rows - 1)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.csv", sheet().encode("cp1252"), "not utf-8 text.*--encoding cp1252"),
        ("d.csv", b'prompt,completion\na,"b\nc,d\n', "line 2: a double quote is not closed"),
        ("d.csv", b"prompt,Prompt,completion\na,b,c\n", "two columns named prompt"),
        ("d.csv", b"prompt,completion\n", "holds no rows"),
        ("d.csv", b"\n" * 20 + b"prompt,completion\na,b\n", "line 21: the header must be within the first 20 rows"),
        ("d.json", b"[" + GOOD + b",", "ends before its list of rows is closed"),
        ("d.json", b"[" + GOOD + b', {"prompt" "a"}' + b" " * 99 + b"]", "line 2: not valid JSON"),
        ("d.json", b"", "holds no rows"),
        ("d.parquet", GOOD, "cannot read"),
        ("d.jsonl.gz", gzip.compress(GOOD * 99, mtime=0)[:-9], "cannot read"),
        ("d.docx", GOOD, "Readable are"),
        ("d.xlsx", GOOD, "as an Excel workbook"),
    ],
)
def test_a_broken_file_is_named(load, name, content, message):
    with pytest.raises(UserError, match=message):
        load(content, name, skip_bad_rows=True)


texts = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\r"), max_size=30)
some_rows = st.lists(
    st.fixed_dictionaries({"prompt": texts.map("q{}".format), "completion": texts}), min_size=1, max_size=8
)


def read_json(text):
    return json_files.read(io.TextIOWrapper(io.BytesIO(text.encode()), encoding="utf-8"))


@given(some_rows, st.sampled_from([None, 1]), st.integers(1, 300))
def test_a_json_array_reads_back(rows, indent, copies):
    text = json.dumps(rows * copies, indent=indent)
    assert [record.value for record in read_json(text)] == rows * copies


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ('\n{"a": 1}\n\n{"a": 2}\n', [2, 4]),
        ('\n[{"a":\n1},\n\n{"a": 2},\n]\n', [2, 5]),
        ('{"version": 1,\n"data": [\n{"a": 1},\n{"a": 2}],\n"name": "x"}', [3, 4]),
        ('{\n"x":\n{"a": 1},\n"y": {\n"a": 2}}', [3, 4]),
        ('{\n"a": 1\n}\n\n{\n"a": 2\n}', [1, 5]),
    ],
    ids=["lines", "array", "wrapped", "keyed by id", "indented"],
)
def test_a_json_row_has_the_line_on_which_it_starts(text, lines):
    assert list(read_json(text)) == [(lines[0], {"a": 1}), (lines[1], {"a": 2})]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"a": 1},\n{"a":\n2 3}]', "line 3: not valid JSON"),
        ('[{"a": 1},\n{"a": 2}]\nx', "line 3: more follows the list of rows"),
        ('{"data": [{"a": 1}],\n"more": []}', "line 2: more follows the list of rows"),
        ('{"x": {"a": 1},\n"y": {"a": 2},\n', "line 3: .* before its object of rows is closed"),
        ('{"x": {"a": 1},\n"y": {"a": 2}}\nx', "line 3: more follows the object of rows"),
        ('[{"a": 1},\n' + "[" * 100_000, "line 2: the row nests deeper"),
    ],
    ids=["in a row", "after an array", "in a wrapper", "unclosed object", "after an object", "deep"],
)
def test_a_fault_in_a_json_file_is_named_with_its_line(text, message):
    with pytest.raises(records.BrokenFile, match=message):
        list(read_json(text))


@given(some_rows, st.sampled_from(",;\t|"))
def test_a_table_reads_back(rows, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(
        [("prompt", "completion"), *((row["prompt"], row["completion"]) for row in rows)]
    )
    text.seek(0)
    assert [each.value for each in tables.read(text, COLUMNS, print)] == rows


def test_sources_mix_with_weights_limits_and_their_own_test_split(load, tmp_path):
    rows = tiny.rows("single", 12)
    datasets.DatasetDict(
        train=datasets.Dataset.from_list(rows[:4]), test=datasets.Dataset.from_list(rows[3:6])
    ).save_to_disk(tmp_path / "a")
    other = tiny.write_jsonl(
        tmp_path / "b.jsonl", [{"instruction": row["prompt"], "said": row["completion"]} for row in rows]
    )
    corpus = load((f"{tmp_path}/a::weight=2.5", f"{other}::limit=10,output=said"), eval_fraction=0.2, eval_split="test")
    summary = corpus.summary()
    assert [source["format"] for source in summary["sources"]] == ["completion", "completion", "alpaca"]
    assert (summary["train_examples"], summary["held_out_examples"], summary["held_out_in_train"]) == (10 + 8, 3 + 2, 1)


def test_the_halves_of_a_pair_are_held_out_together(load):
    corpus = load(tiny.rows("pair", 20), objective="kto", eval_fraction=0.25)
    rows = corpus.pool.column("row")
    assert len(corpus.eval) == 10 and not set(rows[corpus.train]) & set(rows[corpus.eval])


def test_the_cache_is_keyed_on_content_and_survives_damage(load, shown, tmp_path, monkeypatch):
    monkeypatch.setenv("ZEROTUNE_CACHE", str(tmp_path / "cache"))
    first = tokens(load(ROWS))
    [file] = (tmp_path / "cache").glob("*.arrow")
    written = file.stat().st_mtime_ns
    assert tokens(load(ROWS, "renamed.jsonl")) == first and file.stat().st_mtime_ns == written
    assert list((tmp_path / "cache").glob("*.arrow")) == [file]
    file.write_bytes(file.read_bytes()[:100])
    assert tokens(load(ROWS)) == first
    assert tokens(load(ROWS[::-1])) == first[::-1]
    assert tokens(load(ROWS, tokenizer=tiny.tokenizer(bos=True))) != first


def test_a_long_first_line_that_opens_like_a_wrapped_list_is_one_row():
    rows = [{"examples": [{"text": "x" * 100_000}], "prompt": "a"}, {"examples": [], "prompt": "b"}]
    assert [record.value for record in read_json("\n".join(map(json.dumps, rows)))] == rows


def test_json_as_python_and_people_write_it(shown):
    content = b'[{"prompt": "a\nb", "completion": 1e5, "system": NaN},]'
    assert shown(content, "data.json") == ["a\nb⟦1e5</s>⟧"]


def test_a_share_of_each_label_is_trained_on(load):
    corpus = load(tiny.rows("labelled", 30), objective="kto", desirable_share=0.25, undesirable_share=0.5)
    assert sorted(example.label for example in corpus.examples(corpus.train)) == [False] * 5 + [True] * 5
