"""Texts with class labels, as users have them."""

from collections import defaultdict

import datasets
import pyarrow as pa
import pytest
from tokenizers import processors

from tests.support import tiny
from zerotune import console
from zerotune.data.store import Store
from zerotune.errors import UserError
from zerotune.migration.tokens import SecondRelease
from zerotune.options.resolved import ModelSpec
from zerotune.preprocess.class_labels import class_indices
from zerotune.settings import request
from zerotune.training.classes import with_classes


def rows(*labels):
    return [{"text": f"the cat {index}", "label": label} for index, label in enumerate(labels)]


@pytest.fixture
def decided(load):
    """The corpus with its classes. `stored` are those of a trained head."""

    def decided(data, name="data.jsonl", stored=(), classes=(), **options):
        if classes:
            options |= {"objective": "classify", "classes": classes}
        return with_classes(load(data, name, **options), ModelSpec("model", classes=classes), stored)

    return decided


def targets(corpus, keys=None):
    indices = class_indices(corpus.classes)
    return [indices[example.class_name] for example in corpus.examples(corpus.train if keys is None else keys)]


def notices(corpus):
    with console.collecting_notices() as collected:
        corpus.announce("classify")
    return "\n".join(collected)


@pytest.mark.parametrize(
    ("labels", "classes", "indices"),
    [
        (["spam", " ham", "ham\t", "not  sure"], ("ham", "not sure", "spam"), [2, 0, 0, 1]),
        ([1, "0", 1.0, " 1.0 ", "+1"], ("0", "1"), [1, 0, 1, 1, 1]),
        ([True, False, "TRUE", "False"], ("false", "true"), [1, 0, 1, 0]),
        ([5, 1, 3, 2, 4], ("1", "2", "3", "4", "5"), [4, 0, 2, 1, 3]),
        ([10, 9, 2], ("2", "9", "10"), [2, 1, 0]),
        (["[urgent]", "None", "007"], ("007", "None", "[urgent]"), [2, 1, 0]),
        (["b", None, "", float("nan"), "a"], ("a", "b"), [1, 0]),
    ],
)
def test_labels_become_sorted_classes(decided, labels, classes, indices):
    corpus = decided(rows(*labels))
    assert (corpus.kind, corpus.classes, targets(corpus)) == ("classification", classes, indices)
    assert decided(rows(*reversed(labels))).classes == classes


def test_a_table_gives_the_examples_that_json_does(decided):
    table = decided(
        b"Review,Sentiment\nthe cat 0,1\nthe cat 1, 0\n", "d.csv", columns=["text=review", "label=sentiment"]
    )
    assert table.identity == decided(rows(1, 0)).identity


@pytest.mark.parametrize("form", ["parquet", "folder", "splits"])
def test_a_class_label_column_brings_its_names_and_their_order(decided, tmp_path, form):
    names = ["World", "Sports", "Sci/Tech", "Business"]
    dataset = datasets.Dataset.from_list(rows(2, 0, -1, 1)).cast_column("label", datasets.ClassLabel(names=names))
    name = "d.parquet" if form == "parquet" else "saved"
    if form == "parquet":
        dataset.to_parquet(tmp_path / name)
    elif form == "folder":
        dataset.save_to_disk(tmp_path / name)
    else:
        datasets.DatasetDict(train=dataset).save_to_disk(tmp_path / name)
    numbered = tiny.write_jsonl(tmp_path / "eval.jsonl", rows(3, "Sports"))
    corpus = decided(None, name, eval_dataset=str(numbered))
    assert corpus.classes == tuple(names)
    assert (targets(corpus), targets(corpus, corpus.eval)) == ([2, 0, 1], [3, 1])
    assert "dropped 1 row with no label" in notices(corpus) and "no training example of 'Business'" in notices(corpus)


def test_a_class_label_is_its_number_as_a_rating_and_its_name_as_text(load, shown, tmp_path):
    answers = [{"prompt": "a", "completion": " b", "label": label} for label in (0, 1)]
    dataset = datasets.Dataset.from_list(answers).cast_column("label", datasets.ClassLabel(names=["worse", "Better"]))
    dataset.to_parquet(tmp_path / "d.parquet")
    corpus = load(None, "d.parquet")
    assert [example.label for example in corpus.examples(corpus.train)] == [False, True]
    assert shown(None, "d.parquet", columns=["completion=label"]) == ["a⟦worse</s>⟧", "a⟦Better</s>⟧"]
    as_released = shown(None, "d.parquet", columns=["completion=label"], pipeline=SecondRelease)
    assert as_released == ["a⟦0</s>⟧", "a⟦1</s>⟧"]


def test_names_for_labels_that_count_from_minus_one_are_refused(decided):
    with pytest.raises(UserError, match="count the classes .* from 0"):
        decided(rows(-1, 0, 1), classes=("negative", "neutral", "positive"))
    with pytest.raises(UserError, match="--classes -1 1 keeps"):
        decided(rows(-1, 1))
    assert targets(decided(rows(-1, 0, 1), classes=("no", "yes"))) == [0, 1]


def test_minus_one_is_never_guessed_at_in_training_data(decided, tmp_path):
    with pytest.raises(UserError, match=r"1 row is -1.*\(row 1\).*--classes -1 0 1"):
        decided(rows(0, -1, 1))
    assert targets(decided(rows(0, -1, 1), classes=("-1", "0", "1"))) == [1, 0, 2]
    assert targets(decided(rows(0, -1, 1), classes=("0", "1"))) == [0, 1]
    test_rows = tiny.write_jsonl(tmp_path / "test.jsonl", rows(-1, 1, "-1"))
    assert targets(decided(rows(0, -1, 1), stored=("no", "yes"))) == [0, 1]
    with pytest.raises(UserError, match="1 row is -1"):
        decided(rows(0, -1, 1), stored=("-1", "0", "1"))
    corpus = decided(rows(0, 1), eval_dataset=str(test_rows))
    assert targets(corpus, corpus.eval) == [1] and "dropped 2 rows with the label -1" in notices(corpus)


def test_labels_that_only_resemble_a_mistake_are_classes(decided):
    assert targets(decided(rows("food", "food, drink"))) == [0, 1]
    assert targets(decided(rows("a", "b", "a,b"), classes=("a", "b", "a,b"))) == [0, 1, 2]
    assert targets(decided(rows(False, True, 1, 0), classes=("false", "true"))) == [0, 1, 1, 0]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([1, 0.25], "row 1: the label 0.25 is not a whole number, and regression"),
        (["1", "3,5"], "row 1: the label 3,5 is not a whole number"),
        ([0, [0, 1]], "row 1.*multi-label"),
        (["a", "['a', 'b']"], "row 1.*multi-label"),
        (["a", "b, a", "b"], "row 1: the label 'b, a' lists other labels"),
        ([False, True, 1], "row 2: the label is 1, and other rows have true"),
        ([0, {"a": 1}], "row 1.*is an object"),
        (["a", "a\x1b[2J"], r"row 1.*'a\\x1b\[2J', which holds a character"),
        (["a", "a"], "every row has the label 'a', and a classifier needs at least two"),
        ([f"answer {index}" for index in range(60)], "60 different labels.*completion=label"),
        ([None, None], "nothing to train on.*\n.*2 rows with no label"),
    ],
)
def test_labels_that_are_no_classes_are_refused(decided, labels, message):
    with pytest.raises(UserError, match=message):
        decided(rows(*labels))


def test_a_label_that_only_the_eval_data_has_needs_the_classes(decided, tmp_path):
    other = str(tiny.write_jsonl(tmp_path / "eval.jsonl", rows("a", "c")))
    with pytest.raises(UserError, match="eval.jsonl, row 1: the label 'c' is none of the classes 'a', 'b'.*--classes"):
        decided(rows("a", "b"), eval_dataset=other)
    assert "no training example of 'c'" in notices(decided(rows("a", "b"), eval_dataset=other, classes=("a", "b", "c")))
    assert decided(rows("a", "b", "c"), eval_rows=2).classes == ("a", "b", "c")
    assert "'Yes', 'yes' differ only in their case" in notices(decided(rows("yes", "no", "Yes")))


def test_given_classes_order_the_labels_or_name_their_numbers(decided):
    assert targets(decided(rows("low", "high"), classes=("low", "high"))) == [0, 1]
    assert targets(decided(rows(1, 0), classes=("sad", "glad"))) == [1, 0]
    assert targets(decided(rows(0.5, 1), classes=("0.5", "1.0"))) == [0, 1]
    with pytest.raises(UserError, match="row 0: the label '0' is none"):
        decided(rows(0, 1), classes=("1", "2"))
    with pytest.raises(UserError, match="'1' more than once"):
        request({"classes": ["1", "1.0"]}).checked()


def test_a_trained_head_keeps_its_classes_and_their_order(decided):
    stored = ("z", "y", "x")
    assert targets(decided(rows("x", "x"), stored=stored)) == [2, 2]
    assert decided(rows("b", "a"), stored=("LABEL_0", "LABEL_1"), classes=("b", "a")).classes == ("b", "a")
    with pytest.raises(UserError, match="'w' is none of the classes 'z', 'y', 'x'. They are those of the trained head"):
        decided(rows("x", "w"), stored=stored)
    for classes in (("x", "y", "z"), ("z", "y", "x", "w")):
        with pytest.raises(UserError, match="Keep its classes and their order"):
            decided(rows("x", "y"), stored=stored, classes=classes)
    with pytest.raises(UserError, match="is a reward model"):
        decided(rows("x", "y"), stored=("LABEL_0",))


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("around", ["$A", "<s> $A", "<s> $A </s>"])
def test_the_tokens_are_those_of_calling_the_tokenizer(load, around, side):
    tokenizer = tiny.tokenizer("pieces", bos=True, template="{{ bos_token }}" + tiny.CHATML)
    special = [("<s>", 1), ("</s>", 2)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(single=around, special_tokens=special)
    tokenizer.truncation_side = side
    texts = ["a", " the cat \n", "<s>the dog</s>", "one two red green small big today here"]
    corpus = load([{"text": text, "label": 0} for text in [*texts, " "]], tokenizer=tokenizer, max_length=6)
    ours = [example.sequences[0].input_ids.tolist() for example in corpus.examples(corpus.train)]
    assert ours == tokenizer(texts, truncation=True, max_length=6)["input_ids"]
    assert f"--max_length {len(tokenizer(texts[-1])['input_ids'])} would keep all" in notices(corpus)
    assert "truncated the text of" in notices(corpus) and "1 row with an empty text" in notices(corpus)


def test_a_long_text_is_one_example_or_none(load):
    data = [{"text": "the cat " * 40, "label": 0}, {"text": "a", "label": 1}]
    assert len(load(data, document_length=8).train) == 2
    assert len(load(data, max_length=8, drop_long_rows=True).train) == 1


def test_the_label_is_in_the_digests_and_equal_texts_stay_on_one_side(load):
    before, after = load(rows("a", "b")), load(rows("a", "c"), "other.jsonl")
    assert before.identity != after.identity
    assert [before.pool[key].digest == after.pool[key].digest for key in (0, 1)] == [True, False]

    texts = [*"abcdefgh", *(f"the cat {index}" for index in range(8))]
    corpus = load([{"text": text, "label": label} for label in "xyz" for text in texts], eval_fraction=0.5)
    sides = defaultdict(set)
    for side, keys in {"train": corpus.train, "eval": corpus.eval}.items():
        for example in corpus.examples(keys):
            sides[example.sequences[0].input_ids.tobytes()].add(side)
    assert len(corpus.eval) == 24 and all(len(found) == 1 for found in sides.values())


def test_tokens_that_were_stored_without_classes_still_open(load, tmp_path):
    store = load(tiny.rows("labelled", 3)).pool.parts[0].store
    table = pa.ipc.open_file(store.path).read_all().drop_columns("class_name")
    with pa.ipc.new_file(tmp_path / "old.arrow", table.schema) as writer:
        writer.write_table(table)
    old = Store(tmp_path / "old.arrow", "old")
    assert old.class_names().tolist() == [""] * 3 and old.example(1, 1).digest == store.example(1, 1).digest


def test_other_objectives_and_layouts_keep_their_meaning(load, shown):
    assert load([{"prompt": "a", "completion": " b", "text": "a b", "label": False}]).kind == "labelled"
    with pytest.raises(UserError, match="texts with class labels.*--columns prompt=text completion=label.*label=\\.$"):
        load(rows(0, 1), objective="sft")
    assert shown(rows(0), objective="sft", columns="label=") == ["t⟦he cat 0</s>⟧"]
    assert shown(rows(0), objective="sft", columns=["prompt=text", "completion=label"]) == ["the cat 0⟦0</s>⟧"]
    with pytest.raises(UserError, match="needs texts with class labels.*--columns text=COLUMN label=COLUMN"):
        load(tiny.rows("labelled", 2), objective="classify")
    with pytest.raises(UserError, match="'text_pair' holds a second text"):
        load([{"text": "a", "text_pair": "b", "label": 0}])
    with pytest.raises(UserError, match="--system_prompt is for --objective sft"):
        request({"objective": "classify", "system_prompt": "Sort it."}).checked()
