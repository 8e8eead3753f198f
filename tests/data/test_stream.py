"""A stream's examples, without a model."""

import csv
import gzip
import itertools
import json
import re
from collections import Counter

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support import tiny
from zerotune import UserError, console, objects
from zerotune.data import stream_sample
from zerotune.data.order import DataOrder
from zerotune.data.stream.feed import Stream
from zerotune.options.sections import General


def numbered(count, start=0):
    return [{"prompt": f"row {index}\n", "completion": "yes"} for index in range(start, start + count)]


def folder_of(path, *sizes):
    path.mkdir(exist_ok=True)
    for index, (size, start) in enumerate(zip(sizes, itertools.accumulate(sizes, initial=0), strict=False)):
        tiny.write_jsonl(path / f"part{index}.jsonl", numbered(size, start))
    return str(path)


def content(example):
    return [sequence.as_lists() for sequence in example.sequences], example.label, example.record, example.origin


@pytest.fixture(autouse=True)
def small_sample(monkeypatch):
    monkeypatch.setattr(stream_sample, "_ROWS", 20)


class Reading:
    """The steps of a stream, from its start or from a stored position."""

    def __init__(self, corpus, steps, batch_size=1, done=0, stored=None, allows_changes=False):
        order = DataOrder(corpus.train, General(batch_size=batch_size, max_steps=steps))
        self.stream = Stream(corpus, order, lambda function: function())
        self.examples = []
        self.positions = {}
        with console.collecting_notices() as self.notices:
            try:
                self.stream.open([], done, stored, allows_changes)
                for step in self.stream.steps(done):
                    self.examples += self.stream.examples(step.keys)
                    self.positions[step.number] = self.stream.as_file(step.number)
                self.stream.announce_totals()
            finally:
                self.stream.close()
        decode = corpus.pipeline.tokenizer.decode
        texts = [decode(example.sequences[0].input_ids) for example in self.examples]
        self.rows = [int(number) for text in texts for number in re.findall(r"row (\d+)", text)]


@pytest.fixture
def streamed(load):
    return lambda data, **options: load(data, **{"streaming": True, "shuffle_buffer": 16} | options)


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    sizes=st.lists(st.integers(1, 30), min_size=1, max_size=7),
    buffer=st.integers(1, 50),
    batch_size=st.integers(1, 7),
    stop=st.floats(0, 1),
    no_shuffle=st.booleans(),
)
def test_each_pass_has_every_row_once_and_a_resume_takes_exactly_the_rest(
    streamed, tmp_path_factory, sizes, buffer, batch_size, stop, no_shuffle
):
    corpus = streamed(
        (folder_of(tmp_path_factory.mktemp("rows"), *sizes),), shuffle_buffer=buffer, no_shuffle=no_shuffle
    )
    total = sum(sizes)
    steps = 2 * total // batch_size + 2
    whole = Reading(corpus, steps, batch_size)
    assert sorted(whole.rows[:total]) == sorted(whole.rows[total : 2 * total]) == list(range(total))
    if no_shuffle:
        assert whole.rows[:total] == list(range(total))

    done = 1 + round(stop * (steps - 2))
    rest = Reading(corpus, steps, batch_size, done, whole.positions[done])
    assert rest.rows == whole.rows[done * batch_size :]
    assert rest.positions[steps] == whole.positions[steps]


def test_the_order_follows_the_seed_mixes_the_files_and_differs_between_passes(streamed, tmp_path):
    source = (folder_of(tmp_path / "rows", *[40] * 6),)
    first, again, other = (Reading(streamed(source, seed=seed), 480).rows for seed in (1, 1, 2))
    assert first == again != other
    assert first[:240] != first[240:]
    assert len({row // 40 for row in first[:16]}) == 4
    assert [row for row in first[:240] if row < 40] != list(range(40))


def test_the_sample_of_many_small_files_is_as_large_as_that_of_one(streamed, tmp_path):
    assert len(streamed((folder_of(tmp_path / "small", *[1] * 30),)).train) in (20, 21)
    assert len(streamed((folder_of(tmp_path / "large", *[30] * 6),)).train) == 20


def _write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=";")
        writer.writeheader()
        writer.writerows(rows)


WRITERS = {
    "a.jsonl": lambda path, rows: path.write_text("\n\n".join(map(json.dumps, rows))),
    "a.jsonl.gz": lambda path, rows: path.write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode())),
    "a.json": lambda path, rows: path.write_text(json.dumps(rows, indent=1)),
    "a.csv": _write_csv,
    "a.parquet": lambda path, rows: pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=70),
    "saved": lambda path, rows: datasets.Dataset.from_list(rows).save_to_disk(path),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("setting", ["", "::split=train[20:280]", "::limit=260"])
def test_every_kind_of_source_gives_the_examples_of_a_whole_read_and_resumes(load, streamed, tmp_path, name, setting):
    WRITERS[name](tmp_path / name, numbered(300))
    source = (f"{tmp_path / name}{setting}",)
    whole = load(source)
    expected = [content(example)[0] for example in whole.examples(whole.train)]
    corpus = streamed(source, no_shuffle=True, shuffle_buffer=50)
    read = Reading(corpus, len(expected) + 1)
    assert [content(example)[0] for example in read.examples] == [*expected, expected[0]]
    assert Reading(corpus, len(expected) + 1, done=230, stored=read.positions[230]).rows == read.rows[230:]


def _chat(index):
    turns = [("user", f"row {index}"), ("assistant", "yes"), ("user", "and"), ("assistant", "no")]
    return {"messages": [{"role": role, "content": text} for role, text in turns]}


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (list(map(_chat, range(50))), {}),
        (tiny.rows("pair", 50), {"objective": "dpo"}),
        (tiny.rows("pair", 50), {"objective": "kto"}),
        (tiny.rows("single", 50), {"max_length": 12}),
        ([{"text": f"{index} " + "the cat " * index} for index in range(50)], {"document_length": 16}),
        # A later buffer lacks a column that the file's first rows have.
        ([{"instruction": f"{n}", "output": "a"} | ({"input": "b"} if n < 3 else {}) for n in range(150)], {}),
    ],
    ids=["chats", "pairs", "split pairs", "truncated", "documents", "optional column"],
)
def test_a_pass_has_the_examples_of_a_whole_read(load, streamed, rows, options):
    whole = load(rows, **options)
    read = Reading(streamed(rows, **options), len(whole.train))
    assert sorted(map(content, read.examples), key=repr) == sorted(map(content, whole.examples(whole.train)), key=repr)


def test_no_later_row_with_an_eval_prompt_is_trained_on(streamed):
    rows = numbered(20) + [row | {"completion": "no"} for row in numbered(40)]
    corpus = streamed(rows, eval_fraction=0.2)
    held_out = {example.row for example in corpus.examples(corpus.eval)}
    assert len(held_out) == 4
    assert set(Reading(corpus, 120).rows) == set(range(40)) - held_out


def test_a_prompt_that_all_rows_have_holds_out_only_the_eval_rows(streamed):
    corpus = streamed([{"prompt": "count", "completion": f"row {index}"} for index in range(60)], eval_fraction=0.2)
    assert set(Reading(corpus, 56).rows) == set(range(60)) - {example.row for example in corpus.examples(corpus.eval)}


def test_a_validation_split_is_the_eval_set_and_only_its_start_is_read(streamed, tmp_path):
    folder_of(tmp_path / "rows", 50)
    tiny.write_jsonl(tmp_path / "rows" / "validation.jsonl", numbered(30, 45))
    corpus = streamed((str(tmp_path / "rows"),), eval_fraction=None, max_eval_examples=10)
    assert len(corpus.eval) == corpus.pool.parts[1].counts.rows == 10
    assert set(Reading(corpus, 100).rows) == set(range(45))


def test_weights_are_shares_of_the_rows_until_a_source_ends(streamed, tmp_path):
    large = tiny.write_jsonl(tmp_path / "large.jsonl", numbered(200))
    small = tiny.write_jsonl(tmp_path / "small.jsonl", numbered(20, 200))
    read = Reading(streamed((f"{large}::weight=3", str(small))), 220)
    assert sum(row >= 200 for row in read.rows[:64]) == 16
    assert sorted(read.rows) == list(range(220))
    assert any("small.jsonl has been read to its end" in notice for notice in read.notices)
    with pytest.raises(UserError, match="weights or limits have changed"):
        Reading(streamed((str(large), str(small))), 220, done=30, stored=read.positions[30])


def test_a_share_of_a_label_keeps_the_same_rows_in_each_pass(streamed):
    rows = [row | {"label": index % 2 == 0} for index, row in enumerate(numbered(400))]
    read = Reading(streamed(rows, objective="kto", undesirable_share=0.25), 1000)
    kept = Counter(row % 2 for row in set(read.rows))
    assert kept[0] == 200 and 30 < kept[1] < 70


def test_later_rows_that_are_dropped_or_bad_are_reported_with_their_numbers(streamed, tmp_path):
    rows = numbered(300)
    rows[150]["completion"] = rows[290]["completion"] = ""
    rows[210] = {"prompt": "row 210"}
    with pytest.raises(UserError, match=r"row 210 \(line 211\).*--skip_bad_rows.\n.*--allow_changed_data"):
        Reading(streamed(rows), 297)
    assert len(Reading(streamed(rows), 190).rows) == 190

    read = Reading(streamed(rows, skip_bad_rows=True), 297)
    assert set(read.rows) == set(range(300)) - {150, 210, 290}
    said = "\n".join(read.notices)
    assert "row 150" in said and "row 210 (line 211)" in said
    assert "in the stream, dropped 2 rows" in said and "in the stream, skipped 1 bad row" in said


@pytest.mark.parametrize("later", [tiny.rows("pair", 5), list(map(_chat, range(5)))], ids=["pairs", "chats"])
def test_a_later_file_of_another_kind_is_refused(streamed, tmp_path, later):
    folder_of(tmp_path / "rows", *[5] * 5)
    tiny.write_jsonl(tmp_path / "rows" / "part5.jsonl", later)
    with pytest.raises(UserError, match=r"part5\.jsonl has .* Remove them"):
        Reading(streamed((str(tmp_path / "rows"),), no_shuffle=True), 30)


def test_changed_files_are_refused_on_resume_unless_that_is_allowed(streamed, tmp_path):
    corpus = streamed(numbered(200))
    whole = Reading(corpus, 200)
    resume = {"done": 120, "stored": whole.positions[120]}

    tiny.write_jsonl(tmp_path / "data.jsonl", numbered(210))
    with pytest.raises(UserError, match=r"though not the rows .* --allow_changed_data"):
        Reading(corpus, 210, **resume)
    longer = Reading(corpus, 210, allows_changes=True, **resume)
    assert sorted(whole.rows[:120] + longer.rows) == list(range(210))
    assert Reading(corpus, 210, done=121, stored=longer.positions[121]).rows == longer.rows[1:]

    rows = numbered(200)
    rows[110], rows[115] = rows[115], rows[110]
    tiny.write_jsonl(tmp_path / "data.jsonl", rows)
    with pytest.raises(UserError, match="other rows where the run has reached"):
        Reading(corpus, 200, **resume)


def test_a_resume_under_a_lower_max_length_takes_the_remaining_rows_that_fit(streamed):
    rows = [row | {"completion": "yes " * (40 if index % 5 == 0 else 1)} for index, row in enumerate(numbered(64))]
    whole = Reading(streamed(rows), 64)
    expected = [row for row in whole.rows[20:] if row % 5]
    corpus = streamed(rows, max_length=20, drop_long_rows=True)
    assert Reading(corpus, 20 + len(expected), done=20, stored=whole.positions[20]).rows == expected


def test_moved_files_resume(streamed, tmp_path):
    whole = Reading(streamed((folder_of(tmp_path / "here", *[9] * 6),)), 54)
    (tmp_path / "here").rename(tmp_path / "there")
    assert (
        Reading(streamed((str(tmp_path / "there"),)), 54, done=30, stored=whole.positions[30]).rows == whole.rows[30:]
    )


def endless():
    for index in itertools.count():
        yield {"prompt": f"row {index}\n", "completion": "yes"} | ({"system": "be brief"} if index % 7 == 3 else {})


def test_an_iterable_dataset_needs_no_end_and_keeps_a_column_that_few_rows_have(streamed, words):
    with objects.available({"memory:rows": datasets.IterableDataset.from_generator(endless)}):
        corpus = streamed(("memory:rows",))
        read = Reading(corpus, 160)
        assert Reading(corpus, 160, done=130, stored=read.positions[130]).rows == read.rows[130:]
    assert sorted(read.rows) == list(range(160))
    with_system = ["be brief" in words.decode(example.sequences[0].input_ids) for example in read.examples]
    assert with_system == [row % 7 == 3 for row in read.rows]


def test_messages_that_depend_on_earlier_rows_are_refused(streamed):
    rows = [
        {"message_id": "a", "parent_id": None, "role": "prompter", "text": "Hello"},
        {"message_id": "b", "parent_id": "a", "role": "assistant", "text": "yes"},
    ]
    with pytest.raises(UserError, match="Leave --streaming out"):
        streamed(rows)


def rows_read(corpus):
    return [part.counts.rows for part in corpus.pool.parts]


def test_max_examples_tokenizes_few_more_rows_than_it_uses(load):
    corpus = load([*numbered(2000), {"prompt": "a bad row"}], max_examples=100, eval_fraction=None)
    assert (len(corpus.train), len(corpus.eval), rows_read(corpus)) == (100, 6, [110])


def test_max_examples_reads_on_past_dropped_rows_and_stops_at_the_end(load):
    rows = [row | {"completion": "" if index % 4 else "yes"} for index, row in enumerate(numbered(1000))]
    corpus = load(rows, max_examples=50)
    assert [example.row for example in corpus.examples(corpus.train)] == list(range(0, 200, 4))
    assert len(load(rows, max_examples=900).train) == 250


def test_max_examples_is_shared_among_the_sources_by_their_size(load, tmp_path):
    files = [tiny.write_jsonl(tmp_path / f"{size}.jsonl", numbered(size, size)) for size in (900, 300)]
    corpus = load(tuple(map(str, files)), max_examples=40)
    assert rows_read(corpus) == [30, 10] and len(corpus.train) == 40
