"""The eval split does not leak."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support import tiny
from tests.support.templates import chat

UNSET = {"eval_fraction": None}


def rows_of(pairs):
    return [{"prompt": f"Question {prompt}\n", "completion": f"Answer {answer}"} for prompt, answer in pairs]


def sides(corpus, column):
    return [set(corpus.pool.column(column)[keys]) for keys in (corpus.train, corpus.eval)]


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 2)), min_size=1, max_size=30), st.integers(0, 9))
def test_equal_prompts_stay_on_one_side_and_failing_that_equal_rows(load, pairs, seed):
    corpus = load(rows_of(pairs), seed=seed, **UNSET)
    assert sorted([*corpus.train, *corpus.eval]) == list(range(len(pairs)))
    assert len(corpus.eval) <= len(corpus.train) and bool(len(corpus.eval)) == (len(set(pairs)) > 1)
    assert set.isdisjoint(*sides(corpus, "digest"))
    if len({prompt for prompt, _ in pairs}) > 1:
        assert set.isdisjoint(*sides(corpus, "prompt_digest"))


@pytest.mark.parametrize("objective", ["sft", "kto", "dpo", "grpo"])
def test_no_objective_has_a_prompt_on_both_sides(load, objective):
    rows = [{"prompt": chat(f"Question {n % 20}"), "chosen": f"yes {n}", "rejected": f"no {n}"} for n in range(60)]
    corpus = load(rows, objective=objective, eval_fraction=0.1)
    assert len(set(corpus.pool.row_ids()[corpus.eval])) == 6 and set.isdisjoint(*sides(corpus, "prompt_digest"))


def test_a_prompt_that_two_sources_have_stays_on_one_side(load, tmp_path):
    names = [str(tiny.write_jsonl(tmp_path / f"{n}.jsonl", rows_of((i, n) for i in range(40)))) for n in range(2)]
    corpus = load(tuple(names), eval_fraction=0.1)
    assert len(corpus.eval) == 8 and set.isdisjoint(*sides(corpus, "prompt_digest"))


def test_a_greeting_that_all_chats_open_with_is_not_their_prompt(load):
    greeting = [{"role": "assistant", "content": "Welcome."}]
    corpus = load([{"messages": greeting + chat(f"Question {n % 10}", f"Answer {n}")} for n in range(40)], **UNSET)
    assert len(corpus.eval) == 4 and len({key % 10 for key in corpus.eval}) == 1
    assert corpus.summary()["held_out_prompts_in_train"] == 0


def test_equal_documents_stay_on_one_side(load):
    corpus = load([{"text": f"the cat {n % 10}"} for n in range(40)], eval_fraction=0.2)
    assert len(corpus.eval) == 8 and set.isdisjoint(*sides(corpus, "digest"))


@pytest.mark.slow
def test_the_split_has_at_most_1000_rows_unless_its_size_is_given(load):
    rows = [{"input_ids": [5 + n // 300, 5 + n % 300]} for n in range(20_100)]
    assert len(load(rows, **UNSET).eval) == 1000
    assert len(load(None, eval_fraction=0.05).eval) == 1005


def test_a_test_split_is_used_only_on_request_and_a_validation_split_loses_its_leaks(load, tmp_path):
    (tmp_path / "set").mkdir()
    tiny.write_jsonl(tmp_path / "set" / "train.jsonl", rows_of((n, 0) for n in range(20)))
    tiny.write_jsonl(tmp_path / "set" / "test.jsonl", rows_of((n, 1) for n in range(18, 23)))
    corpus = load(None, "set", **UNSET)
    assert (len(corpus.train), len(corpus.eval), len(corpus.pool)) == (19, 1, 20)
    assert len(load(None, "set", eval_split="test", **UNSET).eval) == 5
    (tmp_path / "set" / "test.jsonl").rename(tmp_path / "set" / "validation.jsonl")
    corpus = load(None, "set", **UNSET)
    assert len(corpus.train) == 20 and np.array_equal(corpus.eval, [22, 23, 24])
