"""zerotune's own formats, and their detection. Those of other tools and data sets are in test_layouts.py."""

import json
import re

import pytest

from tests.support.ranks import ROOT
from zerotune.errors import UserError


def turn(role, content):
    return {"role": role, "content": content}


def said(role, text):
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


def learned(text):
    return f"<|im_start|>assistant\n⟦{text}<|im_end|>⟧\n"


Q, A, B = turn("user", "q"), turn("assistant", "a"), turn("assistant", "b")
ALPACA = "### Instruction:\nq\n\n### Response:\n"
CHAT_PAIR = [said("user", "q") + learned("a"), said("user", "q") + learned("b")]
HUMAN = {"from": "human", "value": "q"}
HH = "\n\nHuman: q\n\nAssistant: x\n\nHuman: r\n\nAssistant:"
CASES = [
    ("alpaca", {"instruction": "q", "input": None, "output": " a\n", "text": "x"}, [ALPACA + "⟦ a\n</s>⟧"]),
    (
        "alpaca",
        {"instruction": "q", "input": "i", "response": "a"},
        ["### Instruction:\nq\n\n### Input:\ni\n\n### Response:\n⟦a</s>⟧"],
    ),
    (
        "alpaca",
        {"instruction": "q", "output": "a", "system": "s", "history": [["q", "h"]]},
        [f"s\n\n{ALPACA}h\n\n{ALPACA}⟦a</s>⟧"],
    ),
    ("alpaca", {"instruction": "q", "input": "", "output": "a", "prompt": "all of it"}, [ALPACA + "⟦a</s>⟧"]),
    ("completion", {"prompt": "q", "completion": [Q, A]}, CHAT_PAIR[:1]),
    ("pairs", {"prompt": "a b c", "chosen": "a b c d", "rejected": "a b c e"}, ["a b c⟦ d</s>⟧", "a b c⟦ e</s>⟧"]),
    (
        "pairs",
        {"prompt": [turn("system", "s")], "chosen": [Q, A], "rejected": [Q, B]},
        [said("system", "s") + each for each in CHAT_PAIR],
    ),
    ("magicoder", {"problem": "q", "solution": "a", "lang": "c"}, [ALPACA + "⟦a</s>⟧"]),
    ("completion", {"question": "q\n", "answer": 42}, ["q\n⟦42</s>⟧"]),
    ("completion", {"instruction": "q\n", "response": "a"}, ["q\n⟦a</s>⟧"]),
    (
        "completion",
        {"prompt": [Q, B, Q], "completion": "a"},
        [said("user", "q") + said("assistant", "b") + CHAT_PAIR[0]],
    ),
    (
        "messages",
        {"messages": [Q, A, turn("user", [{"type": "text", "text": "q"}]), B], "prompt": "q"},
        ["".join(CHAT_PAIR)],
    ),
    (
        "messages",
        {"messages": [Q, B | {"weight": 0}, Q, A]},
        [said("user", "q") + said("assistant", "b") + CHAT_PAIR[0]],
    ),
    (
        "sharegpt",
        {"system": "s", "conversations": [HUMAN, {"from": "gpt", "value": "a"}]},
        [said("system", "s") + CHAT_PAIR[0]],
    ),
    ("text", {"text": "a cat"}, ["a⟦ cat</s>⟧"]),
    ("pairs", {"prompt": "q\n", "chosen": "a", "rejected": "b"}, ["q\n⟦a</s>⟧", "q\n⟦b</s>⟧"]),
    (
        "alpaca_pairs",
        {"instruction": "q", "input": "", "output": "x", "chosen": "a", "rejected": "b"},
        [ALPACA + "⟦a</s>⟧", ALPACA + "⟦b</s>⟧"],
    ),
    ("pairs", {"chosen": HH + " the cat", "rejected": HH + " the dog"}, [HH + "⟦ the cat</s>⟧", HH + "⟦ the dog</s>⟧"]),
    ("pairs", {"prompt": "q", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A]}, CHAT_PAIR),
    (
        "pairs",
        {"chosen": [Q, B, Q, A], "rejected": [Q, B, Q, B]},
        [said("user", "q") + said("assistant", "b") + each for each in CHAT_PAIR],
    ),
    (
        "pairs",
        {"conversations": [HUMAN], "chosen": {"from": "gpt", "value": "a"}, "rejected": {"from": "gpt", "value": "b"}},
        CHAT_PAIR,
    ),
    ("openai_pairs", {"input": {"messages": [Q]}, "preferred_output": [A], "non_preferred_output": [B]}, CHAT_PAIR),
    ("labelled_completion", {"prompt": "q\n", "completion": "a", "label": 0}, ["q\n⟦a</s>⟧"]),
    (
        "labelled_messages",
        {"messages": [Q, B, Q, A], "label": True},
        [said("user", "q") + said("assistant", "b") + CHAT_PAIR[0]],
    ),
]


@pytest.mark.parametrize(("format", "row", "expected"), CASES)
def test_format_is_detected_and_read(load, shown, format, row, expected):
    assert shown([row], apply_chat_template=False) == expected
    assert load([row]).pool.parts[0].counts.format == format


def test_the_manuals_examples_are_in_the_formats_it_names(load):
    examples = re.findall(r"^\| `(\w+)` \| `(\{.*\})` \|", (ROOT / "docs" / "data.md").read_text(), re.MULTILINE)
    assert len(examples) >= 12
    assert [load([json.loads(row)]).pool.parts[0].counts.format for _, row in examples] == [
        name for name, _ in examples
    ]


def test_apply_chat_template_makes_turns_of_strings(shown):
    row = {"instruction": "q", "input": "i", "output": "a", "system": "s"}
    assert shown([row], apply_chat_template=True) == [said("system", "s") + said("user", "q\n\ni") + learned("a")]


@pytest.mark.parametrize(
    ("row", "message", "columns"),
    [
        (
            {"frage": "q\n", "antwort": "a"},
            "columns frage, antwort.*--columns prompt=YOUR_PROMPT completion=YOUR_ANSWER",
            ["prompt=frage", "completion=antwort"],
        ),
        (
            {"prompt": "q\n", "answer": "a", "response": "b"},
            "--columns completion=response or --columns completion=answer",
            ["completion=answer"],
        ),
        (
            {"question": "q\n", "answer": "a", "problem": "p", "solution": "s"},
            "more than one format",
            ["prompt=question"],
        ),
        ({"prompt": "q\n", "completion": "a", "label": "sports"}, "row 0 .*field 'label' is 'sports'", ["label="]),
    ],
)
def test_unclear_columns_are_refused_with_the_flag_that_mends_them(load, shown, row, message, columns):
    with pytest.raises(UserError, match=message):
        load([row])
    assert shown([row], columns=columns) == ["q\n⟦a</s>⟧"]


def test_a_users_preprocessor_is_run_again_when_it_is_edited(shown, tmp_path):
    for mark in "?!":
        (tmp_path / "my.py").write_text(
            f"def fn(row):\n    return {{'prompt': row['Q'] + '{mark}', 'completion': 'a'}} if row['Q'] else None\n"
        )
        assert shown([{"Q": "q"}, {"Q": ""}], preprocessor=f"{tmp_path}/my.py:fn") == [f"q{mark}⟦a</s>⟧"]
    with pytest.raises(UserError, match="row 1 .*raised KeyError: 'Q'"):
        shown([{"Q": "q"}, {"R": ""}], preprocessor=f"{tmp_path}/my.py:fn")


def test_a_packages_entry_point(shown, tmp_path, monkeypatch):
    (tmp_path / "theirs.py").write_text("def fn(row):\n    return {'text': 'a ' + row['x']}\n")
    (info := tmp_path / "theirs-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: theirs\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[zerotune.preprocessors]\nmine = theirs:fn\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert shown([{"x": "cat"}], preprocessor="mine") == ["a⟦ cat</s>⟧"]


def test_what_is_dropped_is_counted(load):
    sides = [("a", "b"), ("a", "a"), (" ", "b"), ("the " * 9 + "a", "the " * 9 + "b"), ("a", "cat " * 20)]
    rows = [{"prompt": "q\n", "chosen": a, "rejected": b} for a, b in sides] + [
        {"prompt": "the " * 20, "chosen": "a", "rejected": "b"}
    ]
    corpus = load([*rows, rows[0]], max_length=8)
    counts = corpus.pool.parts[0].counts
    assert {what: tally.rows for what, tally in (counts.dropped | counts.remarks).items()} == {
        "identical_pair": [1],
        "empty_answer": [2],
        "identical_once_cut": [3],
        "answer_cut": [4],
        "not_templated": [0, 4, 6],
        "too_long": [5],
    }
    assert (corpus.summary()["train_examples"], corpus.summary()["duplicates"]) == (3, 1)


def test_an_empty_prompt_is_reported(load):
    rows = [
        {"instruction": instruction, "input": given, "output": "a"} for instruction, given in (("", "i"), (" ", ""))
    ]
    assert load(rows).pool.parts[0].counts.remarks["empty_prompt"].rows == [1]
