"""The text that `preview` shows for a sequence."""

import re

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from tests.support import templates, tiny
from tests.support.templates import said
from zerotune.commands import preview
from zerotune.data.example import TokenSequence
from zerotune.data.marked_text import marked_text

TEXT = "The tide at the port is high, é. "


def striped(tokenizer, text, width):
    ids = np.array(tokenizer(text)["input_ids"], np.int32)
    return TokenSequence(ids, np.arange(len(ids)) // width % 2 == 1)


def with_byte_fallback():
    core = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
    core.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return PreTrainedTokenizerFast(tokenizer_object=core)


def test_a_character_whose_bytes_straddle_the_loss_mask_is_shown_whole(words):
    ids = np.array(words("a€b")["input_ids"], np.int32)
    assert marked_text(words, TokenSequence(ids, np.arange(len(ids)) >= 2), colour=False) == "a⟦€b⟧"


@pytest.mark.parametrize(
    ("make", "text"),
    [(tiny.tokenizer, "潮汐 😀a"), (with_byte_fallback, "潮汐 😀a"), (lambda: tiny.tokenizer("pieces"), TEXT)],
)
def test_the_marks_are_all_that_is_added_to_the_text(make, text):
    tokenizer = make()
    shown = marked_text(tokenizer, striped(tokenizer, text * 20, 7), colour=False)
    assert re.sub("[⟦⟧]", "", shown) == text * 20


def test_decoding_grows_linearly_with_the_spans(words, monkeypatch):
    decode = words.decode
    lengths = []
    monkeypatch.setattr(words, "decode", lambda ids, **kwargs: lengths.append(len(ids)) or decode(ids, **kwargs))
    totals = []
    for repeats in (100, 200):
        lengths.clear()
        marked_text(words, striped(words, TEXT * repeats, 10), colour=False)
        totals.append(sum(lengths))
    assert totals[1] < 2.1 * totals[0]


@pytest.mark.parametrize("width", [10, 9000])
def test_a_long_sequence_is_shown_without_its_middle(words, width):
    sequence = striped(words, TEXT * 2000, width)
    whole = marked_text(words, sequence, colour=False)
    shown = marked_text(words, sequence, colour=False, abridges=True)
    assert len(shown) < 5000 and shown[:30] == whole[:30] and shown[-30:] == whole[-30:]
    gaps = re.findall(r"\[\.\.\. ([\d,]+) tokens not shown; ([\d,]+) of them in the loss\]", shown)
    tokens, targets = np.sum([[int(count.replace(",", "")) for count in gap] for gap in gaps], axis=0)
    assert 0 < len(sequence) - tokens < 2000 and 0 < sequence.targets - targets < 1000


def test_preview_leaves_out_the_middle_sequences_of_a_long_chat(tmp_path, capsys):
    templates.tokenizer("qwen3").save_pretrained(tmp_path / "model")
    turns = []
    for number in range(10):
        turns += [said("user", TEXT * 60), said("assistant", f"Answer {number}.", reasoning_content="Hm.")]
    data = tiny.write_jsonl(tmp_path / "d.jsonl", [{"messages": turns}])
    flags = ["--model_name", str(tmp_path / "model"), "--dataset_name", str(data)]
    preview.main(flags)
    output = capsys.readouterr().out
    assert re.findall(r"^--- .*sequence (\d+) of 10", output, re.MULTILINE) == ["1", "2", "3", "8", "9", "10"]
    assert "[... 4 sequences not shown; " in output
    preview.main([*flags, "--unabridged"])
    assert "not shown" not in capsys.readouterr().out
