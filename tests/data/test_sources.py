"""Further kinds of files, and the settings of a source."""

import json

import datasets
import openpyxl
import pyarrow as pa
import pytest

from tests.support import tiny
from zerotune import console
from zerotune.errors import UserError

ROWS = [{"prompt": f"café {number}?", "completion": f"00{number}"} for number in range(10)]
SHOWN = [f"{row['prompt']}⟦{row['completion']}</s>⟧" for row in ROWS]
CSV = "prompt,completion\n" + "".join(f"{row['prompt']},{row['completion']}\n" for row in ROWS)


def write_zst(path, text):
    with pa.output_stream(path, compression="zstd") as stream:
        stream.write(text.encode())


def write_arrow(path, writer):
    table = pa.Table.from_pylist(ROWS)
    with writer(path, table.schema) as file:
        file.write_table(table)


def write_workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, lines in sheets.items():
        sheet = book.create_sheet(name)
        for line in lines:
            sheet.append(line)
    book.save(path)


TABLE = [list(ROWS[0]), *(list(row.values()) for row in ROWS)]
WRITERS = {
    "d.jsonl.zst": lambda path: write_zst(path, "\n".join(map(json.dumps, ROWS))),
    "d.csv.zst": lambda path: write_zst(path, CSV),
    "file.arrow": lambda path: write_arrow(path, pa.ipc.new_file),
    "stream.arrow": lambda path: write_arrow(path, pa.ipc.new_stream),
    "d.xlsx": lambda path: write_workbook(path, data=TABLE),
    "titled.xlsx": lambda path: write_workbook(path, empty=[], data=[["Our questions"], [], *TABLE, [None, None]]),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_kind_of_file_gives_the_same_examples(shown, tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert shown(None, name) == SHOWN


@pytest.mark.parametrize("name", ["d.jsonl.zst", "file.arrow", "d.xlsx"])
def test_a_file_that_is_cut_short_is_refused_by_name(load, tmp_path, name):
    WRITERS[name](tmp_path / name)
    content = (tmp_path / name).read_bytes()
    with pytest.raises(UserError, match=name):
        load(content[: len(content) // 2], name)


def test_a_workbooks_cells_are_read_as_they_show(shown, tmp_path):
    write_workbook(tmp_path / "d.xlsx", data=[["prompt", "completion"], ["a", 42], ["b", 1.5], ["c", "NA"]])
    assert shown(None, "d.xlsx") == ["a⟦42</s>⟧", "b⟦1.5</s>⟧", "c⟦NA</s>⟧"]


def test_one_of_several_sheets_must_be_chosen(shown, tmp_path):
    write_workbook(tmp_path / "d.xlsx", old=TABLE[:3], new=TABLE)
    with pytest.raises(UserError, match="only old, new.*::split=NAME"):
        shown(None, "d.xlsx")
    assert shown((f"{tmp_path}/d.xlsx::split=new",)) == SHOWN


def test_the_encoding_is_set_per_source(shown, tmp_path):
    (old := tmp_path / "a.csv").write_bytes(CSV.encode("cp1252"))
    (new := tmp_path / "b.jsonl").write_text("\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS))
    with pytest.raises(UserError, match=r"a\.csv::encoding="):
        shown((str(old), str(new)))
    assert shown((f"{old}::encoding=cp1252", str(new))) == SHOWN * 2
    with pytest.raises(UserError, match=r"b\.jsonl.*encoding="):
        shown((str(old), str(new)), encoding="cp1252")


@pytest.mark.parametrize(
    "split", ["train[:20%]", "train[25%:75%]", "train[-3:]", "train[2:5]+train[8:]", "train[:15%]"]
)
def test_a_slice_has_the_rows_that_the_datasets_library_gives(shown, tmp_path, split):
    file = tiny.write_jsonl(tmp_path / "d.jsonl", ROWS)
    theirs = datasets.load_dataset("json", data_files=str(file), split=split, cache_dir=str(tmp_path / "cache"))
    assert shown((f"{file}::split={split}",)) == [SHOWN[ROWS.index(row)] for row in theirs]


def test_a_weight_that_leaves_no_rows_is_reported(load, tmp_path):
    first, second = (tiny.write_jsonl(tmp_path / name, ROWS) for name in ("a.jsonl", "b.jsonl"))
    with console.collecting_notices() as notices:
        assert len(load((str(first), f"{second}::weight=0.01")).train) == len(ROWS)
    assert [notice for notice in notices if "b.jsonl: at weight=0.01, none of its 10 examples" in notice]


def test_eval_rows_are_shared_among_the_sources_by_their_size(load, tmp_path):
    sources = (
        tiny.write_jsonl(tmp_path / name, tiny.rows("single", size, seed=size))
        for name, size in (("a.jsonl", 30), ("b.jsonl", 10))
    )
    corpus = load(tuple(map(str, sources)), eval_rows=8)
    assert (corpus.eval_sources, len(corpus.train)) == ({"a": 6, "b": 2}, 32)


def test_a_folder_has_the_splits_that_its_files_are_named_after(load, tmp_path):
    (data := tmp_path / "chats" / "data").mkdir(parents=True)
    for size, name in enumerate(("train_sft", "test_sft", "train_gen", "test_gen"), 1):
        tiny.write_jsonl(data / f"{name}-00000-of-00001.jsonl", ROWS[:size])
    corpus = load((f"{data.parent}::split=train_sft",), eval_fraction=0.5, eval_split="test")
    assert (len(corpus.train), len(corpus.eval)) == (1, 2)


def test_a_formula_that_was_never_computed_is_named(load, tmp_path):
    write_workbook(tmp_path / "d.xlsx", data=[["prompt", "completion"], ["a", "=1+1"]])
    with pytest.raises(UserError, match="cell B2 is a formula"):
        load(None, "d.xlsx")


def test_a_sources_own_encoding_that_garbles_it_gets_a_notice(load, tmp_path):
    (tmp_path / "d.csv").write_text(CSV)
    assert "garbled" in next(load((f"{tmp_path}/d.csv::encoding=cp1252",)).pool.parts[0].counts.notices())


def test_a_workbooks_hidden_rows_are_left_out_and_counted(load, shown, tmp_path):
    write_workbook(tmp_path / "d.xlsx", data=[["prompt", "completion"], ["a", " cat"], ["a", " dog"], ["a", " bird"]])
    workbook = openpyxl.load_workbook(tmp_path / "d.xlsx")
    workbook["data"].row_dimensions[3].hidden = True
    workbook.save(tmp_path / "d.xlsx")
    assert shown(None, "d.xlsx") == ["a⟦ cat</s>⟧", "a⟦ bird</s>⟧"]
    assert "left out 1 hidden row of the sheet, at line 3" in next(load(None, "d.xlsx").pool.parts[0].counts.notices())
