"""Continued pre-training: a long document is split, and no token is lost."""

import random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support import tiny

TOKENIZERS = {has_bos: tiny.tokenizer(bos=has_bos) for has_bos in (False, True)}


def pieces(corpus, keys):
    return [part.as_lists() for example in corpus.examples(keys) for part in example.sequences]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(1, 60), st.integers(2, 20), st.booleans())
def test_every_token_but_the_first_is_learned_once(load, size, max_length, has_bos):
    words, text = TOKENIZERS[has_bos], tiny.sentence(random.Random(size), size, size)
    corpus = load([{"text": text}], tokenizer=words, max_length=max_length)
    whole, made = [*words(text).input_ids, words.eos_token_id], pieces(corpus, corpus.train)
    assert [label for _, labels in made for label in labels if label != -100] == whole[1:]
    assert [made[0][0][0]] + [token for ids, _ in made for token in ids[1:]] == whole
    starts = [words.bos_token_id if has_bos else ids[-1] for ids, _ in made[:-1]]
    assert [ids[0] for ids, _ in made[1:]] == starts
    assert {len(ids) for ids, _ in made[:-1]} <= {max_length} and 2 <= len(made[-1][0]) <= max_length


def test_documents_are_split_at_2048_tokens_unless_a_length_is_given(load):
    rows = [{"text": tiny.sentence(random.Random(0), 3000, 3000)}]
    assert load(rows).longest == 2048
    assert load(rows, max_length=2500).longest == load(rows, max_length=9999, document_length=2500).longest == 2500


@pytest.mark.parametrize(("opening", "expected"), [("{{ bos_token }}", "<s>"), ("", "")])
def test_plain_text_gets_a_bos_that_only_the_chat_template_writes(shown, opening, expected):
    words = tiny.tokenizer(template=opening + tiny.CHATML)
    words.bos_token = "<s>"
    assert shown([{"prompt": "a", "completion": " cat"}], tokenizer=words) == [f"{expected}a⟦ cat</s>⟧"]
    pieces = shown([{"text": "a cat sees a dog"}], tokenizer=words, max_length=3)
    assert len(pieces) > 1 and all(piece.startswith("<s>") == bool(expected) for piece in pieces)


def test_a_bos_that_opens_every_turn_is_not_put_before_plain_text(shown):
    words = tiny.tokenizer()
    words.bos_token = "<|im_start|>"
    assert shown([{"prompt": "a", "completion": " cat"}], tokenizer=words) == ["a⟦ cat</s>⟧"]


@pytest.mark.parametrize("content", [b"the cat\n\nsees a dog\n", b"\xef\xbb\xbfthe cat\r\n\r\nsees a dog\r\n"])
def test_a_text_file_is_one_document(shown, content):
    assert shown(content, "book.txt", max_length=4) == shown([{"text": "the cat\n\nsees a dog\n"}], max_length=4)


def test_a_folder_of_text_files_is_a_document_each(shown, tmp_path):
    (tmp_path / "books").mkdir()
    texts = {"a.txt": "the cat", "the last test.txt": "a dog"}
    for name, text in texts.items():
        (tmp_path / "books" / name).write_text(text)
    assert shown(None, "books") == shown([{"text": text} for text in texts.values()])


def test_the_pieces_of_a_document_are_held_out_together(load):
    rows = [{"text": tiny.sentence(random.Random(seed), 30, 40)} for seed in range(10)]
    corpus = load(rows, max_length=8, eval_fraction=0.3)
    train, held = (set(corpus.pool.row_ids()[keys]) for keys in (corpus.train, corpus.eval))
    assert (len(train), len(held), train & held) == (7, 3, set())


def test_truncation_is_reported_in_tokens(load, words):
    row = {"prompt": "Hello\n", "completion": "the cat sees a dog here today"}
    length = len(words(row["prompt"] + row["completion"]).input_ids) + 1
    [notice] = [text for text in load([row] * 2, max_length=5).pool.parts[0].counts.notices() if "truncated" in text]
    assert "2 rows" in notice and f"{2 * (length - 5)} tokens are left out" in notice
