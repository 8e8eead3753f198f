"""A very long row has the tokens that the plain definition gives it, for work that is in proportion to its length."""

import json
import random
import tracemalloc

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tests.data.test_limits import rows_of
from tests.migration import tokenizers
from tests.support import templates, tiny
from tests.support.templates import TOOLS, call, chat, said
from zerotune.data import long_text
from zerotune.data.chat.edits import RenderedSequences
from zerotune.data.chat.template import ChatTemplate, Rendered
from zerotune.data.chat.tokens import TurnTokenizer
from zerotune.data.encode import Encoder
from zerotune.data.prefixes import depth_first
from zerotune.data.text import TextTokenizer
from zerotune.preprocess.shapes import parse_row


def prose(characters, seed=0):
    rng = random.Random(seed)
    odd = ["\n", "\n\n", ",", "  ", "12345", "潮汐の時間。", "прилив", "😀", "e\u0301", "</s>", "'s"]
    parts = []
    while characters > 0:
        parts.append(f" {tiny.sentence(rng, 3, 9)}{rng.choice(odd)}")
        characters -= len(parts[-1])
    return "".join(parts)


def trained(model, trainer, pre_tokenizer=None):
    core = Tokenizer(model)
    if pre_tokenizer:
        core.pre_tokenizer = pre_tokenizer
    core.train_from_iterator(prose(5000).splitlines(keepends=True), trainer)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


def in_threes():
    """It splits a text by the distance from its start, which no lead-in shows."""
    split = pre_tokenizers.Split(Regex(r"[\s\S]{1,3}"), "isolated")
    return trained(models.BPE(), trainers.BpeTrainer(vocab_size=300), split)


TOKENIZERS = {
    "bytes": lambda: tokenizers.named("bytes"),
    "pieces with BOS and EOS": lambda: tokenizers.named("pieces"),
    "tokens of several words": lambda: trained(models.BPE(), trainers.BpeTrainer(vocab_size=600)),
    "unigram": lambda: trained(models.Unigram(), trainers.UnigramTrainer(vocab_size=150, unk_token="?")),
    "in threes": in_threes,
}


def peak_of(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def recorded(monkeypatch, owner, name, measure):
    """A list that gets a measure of the first argument of each call, which runs as usual."""
    method = getattr(owner, name)
    measures = []

    def recording(self, first, *args, **kwargs):
        measures.append(measure(first))
        return method(self, first, *args, **kwargs)

    monkeypatch.setattr(owner, name, recording)
    return measures


@pytest.mark.parametrize("name", TOKENIZERS)
def test_a_text_in_pieces_has_the_tokens_of_the_whole(name, monkeypatch):
    monkeypatch.setattr(long_text, "_PIECE_CHARACTERS", 1000)
    tokenizer = TOKENIZERS[name]()
    text = TextTokenizer(tokenizer)
    long = prose(long_text.LONG_TEXT)
    texts = [long, "short", long + "er"]
    assert text.bare(texts) == tokenizer(texts, add_special_tokens=False)["input_ids"]
    expected = tokenizer(long)["input_ids"]
    assert text.from_the_start([long]) == [expected[: len(expected) - text.appends_eos]]


def test_a_long_prompt_is_tokenized_once_and_in_small_pieces(load, monkeypatch):
    lengths = recorded(monkeypatch, TextTokenizer, "_whole", lambda texts: list(map(len, texts)))
    prompt = prose(200_000)
    load([{"prompt": prompt, "chosen": " yes", "rejected": " no"}])
    assert max(max(call, default=0) for call in lengths) < 20_000
    assert sum(map(sum, lengths)) < 1.25 * len(prompt)


@pytest.mark.slow
@pytest.mark.parametrize("is_prompt", [False, True])
def test_more_long_rows_do_not_raise_the_peak(load, tmp_path, monkeypatch, is_prompt):
    monkeypatch.setattr("zerotune.data.rows._CHARACTERS_FOR_DETECTION", 1)
    (tmp_path / "my.py").write_text("def reward(completions, **columns):\n    return [0.0] * len(completions)\n")
    options = {"objective": "grpo", "reward_funcs": [f"{tmp_path}/my.py:reward"]} if is_prompt else {}
    peaks = []
    for count in (2, 8):
        rows = [{"prompt": prose(1_100_000, seed), "completion": " yes"} for seed in range(count)]
        path = tiny.write_jsonl(tmp_path / f"{count}.jsonl", rows)
        peaks.append(peak_of(lambda path=path: load((str(path),), **options)))
    assert peaks[1] < 1.3 * peaks[0]


def test_long_rows_of_a_parquet_file_are_not_all_held(tmp_path, monkeypatch):
    monkeypatch.setattr("zerotune.data.rows._CHARACTERS_FOR_DETECTION", 1)
    rows = [{"prompt": f"{row}" + "a" * 3_000_000, "completion": "b"} for row in range(12)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "d.parquet")
    assert peak_of(lambda: sum(1 for _ in rows_of(tmp_path / "d.parquet"))) < 6 * 3_000_000


@pytest.mark.parametrize("layout", ["{0}\n{0}\n", "[{0},\n{0}]", '{{"x": {0},\n"y": {0}}}'])
def test_a_million_tokens_of_escaped_text_are_read(tmp_path, layout):
    text = "прилив " * 450_000
    (tmp_path / "d.json").write_text(layout.format(json.dumps({"text": text})))
    assert [item.parsed.answers for item in rows_of(tmp_path / "d.json")] == [[text], [text]]


def test_the_exports_template_is_checked_even_if_every_row_is_huge(load, monkeypatch):
    monkeypatch.setattr("zerotune.data.witnesses._MOST_CHARACTERS", 1000)
    corpus = load([{"messages": chat(prose(long_text.LONG_TEXT).replace("</s>", ""), "Yes.")}])
    assert len(corpus.served_template.exact) == 1


def tool_loop(steps, text="", reasoning="", result="Result"):
    turns = [said("system", "Be brief."), said("user", "Look.")]
    for number in range(steps):
        made = call(number % 10, port=f"P{number}")
        keys = {"reasoning_content": f"{reasoning} {number}."} if reasoning else {}
        turns.append(said("assistant", text and f"{text} {number}.", tool_calls=[made], **keys))
        turns.append(said("tool", f"{result} {number}.", tool_call_id=made["id"]))
    return [*turns, said("assistant", "Done.")]


def with_reasoning(exchanges):
    turns = []
    for number in range(exchanges):
        turns.append(said("user", f"Question {number}." + " More." * 60))
        turns.append(said("assistant", f"Answer {number}.", reasoning_content=f"Thought {number}."))
    return turns


def parsed(turns):
    return parse_row({"messages": turns, "tools": TOOLS}, "no strings")


@pytest.mark.parametrize(("name", "text"), [("qwen3", ""), ("llama3_1", "Let me see")])
def test_rendering_a_tool_loop_grows_linearly(name, text, monkeypatch):
    encoder = Encoder(templates.tokenizer(name))
    assert encoder.chat
    messages = recorded(monkeypatch, ChatTemplate, "render", lambda conversation: len(conversation.turns))
    totals = []
    for steps in (30, 60):
        messages.clear()
        encoder.render(parsed(tool_loop(steps, text)))
        totals.append(sum(messages))
    assert totals[1] < 2.2 * totals[0]


def assert_each_turn_is_as_served(chats, turns):
    row = parsed(turns)
    conversation = chats.conversation(turns, row, set())
    learn = [
        index for index, turn in enumerate(conversation.turns) if turn["role"] == "assistant" and "weight" not in turn
    ]
    expected = []
    for request in chats.per_turn.requests.of(conversation, learn):
        for index in request.learn:
            served = chats.per_turn.served.render(request.applied_to(conversation), index)
            expected.append((served.text[: served.start], served.target))
    sequences = chats.render(row, turns, set())
    assert [(text[:start], text[start:end]) for text, spans in sequences for start, end in spans] == expected


QUICK = ("qwen3", "llama3_1")
FAMILIES = [name for name in templates.NAMES if "training" not in name]


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]
)
def test_windows_of_a_tool_loop_give_what_rendering_all_of_it_does(name):
    chats = Encoder(templates.tokenizer(name)).chat
    earlier = tool_loop(2, reasoning="Before")
    for turns in (tool_loop(18), tool_loop(18, text="Let me see"), earlier + tool_loop(18, reasoning="Hm")[1:]):
        assert_each_turn_is_as_served(chats, turns)


@pytest.mark.parametrize(
    "result",
    ["{{ loop.index }} {{ m.content }}", "{{ m.content }}{{ ' (recent)' if loop.revindex < 9 }}"],
    ids=["numbers its results", "rewrites old results"],
)
@pytest.mark.parametrize("masked", [0, 5])
def test_a_template_that_looks_beyond_a_window_is_rendered_whole(result, masked):
    template = (
        "{% for m in messages %}{{ m.role }}:{% if m.role == 'tool' %}" + result + "{% else %}{{ m.content }}"
        "{{ m.tool_calls | tojson if m.tool_calls }}{{ '!' if loop.last and m.role == 'assistant' }}{% endif %}</s>"
        "{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    turns = tool_loop(24)
    for index in range(masked):
        turns[2 + 2 * index]["weight"] = 0
    assert_each_turn_is_as_served(Encoder(tiny.tokenizer(template=template)).chat, turns)


@pytest.mark.parametrize("style", ["bytes", "pieces"])
def test_a_repeated_history_has_the_tokens_that_it_has_alone(style):
    encoder = Encoder(templates.tokenizer("qwen3", style))
    [sequences] = encoder.render(parsed(with_reasoning(20))).chats
    texts = [*sequences, *reversed(list(sequences))]
    assert encoder.chat.encode(texts) == [encoder.chat.encode([text])[0] for text in texts]


def test_a_repeated_history_is_held_and_cut_once(monkeypatch):
    encoder = Encoder(templates.tokenizer("qwen3"))
    cuts = []
    pieces = TurnTokenizer._pieces
    monkeypatch.setattr(TurnTokenizer, "_pieces", lambda *args: cuts.append(pieces(*args)) or cuts[-1])
    totals = []
    for exchanges in (40, 80):
        cuts.clear()
        rendered = encoder.render(parsed(with_reasoning(exchanges)))
        encoder.encode([rendered])
        totals.append(np.array([rendered.size, sum(map(len, cuts))]))
    assert (totals[1] < 2.2 * totals[0]).all()


def test_sequences_come_back_as_they_were_given():
    long = prose(40_000)
    texts = [long, long + "a", long[:20_000] + "\0" + long, long[:16_384], "", long[:5], long]
    sequences = [Rendered(text, [(0, index)]) for index, text in enumerate(texts)]
    assert list(RenderedSequences(sequences)) == sequences


def test_sorting_sequences_does_not_copy_their_common_history():
    rng = np.random.default_rng(0)
    history = rng.integers(0, 70_000, 400_000, np.int32)
    ends = [0, 4096, 8192, *range(10_000, 400_000, 10_000)]
    sequences = [np.append(history[:end], rng.integers(0, 70_000, end % 3, np.int32)) for end in ends]
    assert peak_of(lambda: list(depth_first(sequences))) < 3 * history.nbytes
    by_bytes = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
    assert [index for index, _ in depth_first(sequences)] == by_bytes
