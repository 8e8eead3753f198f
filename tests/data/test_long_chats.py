"""A row's tokens depend on that row alone, and preparing it takes work in proportion to what is kept."""

import random
import re

import pytest

from tests.support import templates
from tests.support.templates import TOOLS, agent_round, call, chat, said, turns_of
from zerotune.data.chat.template import ChatTemplate
from zerotune.data.encode import Encoder
from zerotune.errors import UserError
from zerotune.preprocess.shapes import parse_row

ODD = "<tool_response>5</tool_response>"


def tokens(example):
    return [sequence.as_lists() for sequence in example.sequences]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_v2", "qwen3_instruct_2507_v2"])
def test_an_odd_row_does_not_change_the_rows_after_it(load, name):
    tokenizer = templates.tokenizer(name)
    ordinary = {"messages": chat("Hi", "Hello.", "And?", "Bye.")}
    odd = {"messages": chat(ODD, "Hello.", "And?", "Bye.")}
    alone = [tokens(load([row], tokenizer=tokenizer).pool[0]) for row in (odd, ordinary)]
    for rows, expected in (([odd, ordinary], alone), ([ordinary, odd], alone[::-1])):
        pool = load(rows, tokenizer=tokenizer).pool
        assert [tokens(pool[0]), tokens(pool[1])] == expected


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v3", "gemma4_v9"])
def test_the_thinking_switch_holds_for_a_whole_request(load, name):
    tokenizer = templates.tokenizer(name)
    turns = agent_round(1) + agent_round(2, reasoning=False)
    corpus = load([{"messages": turns, "tools": TOOLS}], tokenizer=tokenizer)
    prompts = [tokenizer.decode(prompt) for prompt, _ in turns_of(corpus.pool[0])]
    assert ["<|think|>" in prompt for prompt in prompts] == [True, True, False, False]


def tool_loop(calls):
    turns = [said("user", "Look.")]
    for number in range(calls):
        turns.append(said("assistant", "", tool_calls=[call(number, port="a")], reasoning_content=f"Step {number}."))
        turns.append(said("tool", f"Result {number}."))
    return [*turns, said("assistant", "Done."), *chat("And?", "Bye.")]


def exchanges(count):
    turns = []
    for number in range(count):
        turns += agent_round(number) if number % 3 else chat(f"Question {number}", f"Answer {number}.")
    return turns


@pytest.mark.parametrize("make", [tool_loop, exchanges])
@pytest.mark.parametrize("name", ["qwen3", "gptoss"])
def test_rendering_grows_linearly_where_the_template_rewrites_the_history(name, make, monkeypatch):
    render = ChatTemplate.render
    messages = []

    def counted(self, conversation, *args, **kwargs):
        messages.append(len(conversation.turns))
        return render(self, conversation, *args, **kwargs)

    monkeypatch.setattr(ChatTemplate, "render", counted)
    encoder = Encoder(templates.tokenizer(name))
    assert encoder.chat
    totals = []
    for size in (15, 60):
        messages.clear()
        encoder.render(parse_row({"messages": make(size), "tools": TOOLS}, "no strings"))
        totals.append(sum(messages))
    assert totals[1] < 5 * totals[0]


def random_chat(rng):
    turns = [said("system", "Be brief.")] * rng.randint(0, 1)
    for number in range(rng.randint(10, 13)):
        exchange = agent_round(number % 4, reasoning=rng.random() < 0.6)
        if rng.random() < 0.5:
            exchange = [exchange[0], exchange[-1]]
        if number and rng.random() < 0.3:
            exchange[0] = said("user", rng.choice([ODD, " spaced ", "assistant"]))
        turns += exchange
    return turns


QUICK = ("qwen3", "gemma4", "glm4_7", "mistral_v2")
FAMILIES = [name for name in templates.NAMES if "training" not in name]


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]
)
def test_windows_of_the_history_give_what_rendering_all_of_it_does(name):
    chats = Encoder(templates.tokenizer(name)).chat
    for seed in range(2):
        parsed = parse_row({"messages": random_chat(random.Random(seed)), "tools": TOOLS}, "no strings")
        conversation = chats.conversation(parsed.answers[0], parsed, set())
        learn = [index for index, turn in enumerate(conversation.turns) if turn["role"] == "assistant"]
        expected = []
        for request in chats.per_turn.requests.of(conversation, learn):
            for index in request.learn:
                served = chats.per_turn.served.render(request.applied_to(conversation), index)
                expected.append((served.text[: served.start], served.target))
        sequences = chats.render(parsed, parsed.answers[0], set())
        assert [(text[:start], text[start:end]) for text, spans in sequences for start, end in spans] == expected


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "glm4_7", "gptoss"])
@pytest.mark.parametrize("limit", [20, 700])
def test_the_advised_length_keeps_every_turn(load, name, limit):
    tokenizer = templates.tokenizer(name)
    rows = [{"messages": exchanges(12), "tools": TOOLS}, {"messages": tool_loop(9), "tools": TOOLS}]
    whole = load(rows, tokenizer=tokenizer)
    try:
        notices = "\n".join(load(rows, tokenizer=tokenizer, max_length=limit).pool.parts[0].counts.notices())
    except UserError as error:
        notices = str(error)
    advised = max(map(int, re.findall(r"--max_length (\d+) would keep all", notices)))
    assert whole.longest <= advised < 1.5 * whole.longest
    assert load(rows, tokenizer=tokenizer, max_length=advised).identity == whole.identity
