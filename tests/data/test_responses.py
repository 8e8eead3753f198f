"""Completions parse back to the turns that they were rendered from, and nothing that a model writes is lost."""

import functools
import json

import pytest

from tests.support import templates
from tests.support.templates import said
from zerotune.data.chat.encoder import ChatEncoder, ChatRules
from zerotune.data.chat.probes import tool_call
from zerotune.data.chat.responses import ResponseParser
from zerotune.data.chat.template import TemplateLimit
from zerotune.data.text import TextTokenizer
from zerotune.preprocess.shapes import ParsedRow

# One template for each way of writing calls and reasoning.
QUICK = [
    "cohere2",
    "deepseekv3",
    "deepseekv4_1_flash",
    "gemma4",
    "glm4moe",
    "gptoss",
    "inkling",
    "lfm2_2_5",
    "llama3_1",
    "mistral_large_4",
    "muse_spark",
    "olmo3_instruct",
    "qwen3",
    "qwen3_5_think",
]
ALL = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in templates.NAMES]
ARGUMENTS = {
    "digits": ("string", "007"),
    "number_text": ("string", "1.5"),
    "word": ("string", "true"),
    "json_text": ("string", '{"a": [1]}'),
    "code": ("string", '  if a < b:\n\tprint("it\'s", c[0], {1: 2}, "\\n")\n'),
    "place": ("string", "Zoë in 東京 🌊"),
    "empty": ("string", ""),
    "count": ("integer", -3),
    "ratio": ("number", 2.5e-7),
    "exact": ("boolean", False),
    "nothing": (["string", "null"], None),
    "items": ("array", [1, "two's", None, [True], {"k": "v, w: }"}]),
    "nested": ("object", {"inner key": {"on": True, "text": 'a "b"\nc'}, "none": {}}),
}
RICH = tool_call("tide_at", {key: value for key, (_, value) in ARGUMENTS.items()})
SIMPLE = tool_call("tide_at", {"place": "Cork"})
EMPTY = tool_call("get-time.v2", {})
QUESTION = [said("user", "When is <think> high tide?")]


def schema(name, types):
    properties = {key: {"type": kind, "description": "d"} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": []}
    return {"type": "function", "function": {"name": name, "description": "d", "parameters": parameters}}


TOOLS = [schema("tide_at", {key: kind for key, (kind, _) in ARGUMENTS.items()}), schema("get-time.v2", {})]


class Model:
    """A tokenizer with its parser."""

    def __init__(self, tokenizer, **kwargs):
        self.tokenizer = tokenizer
        self.chat = ChatEncoder(TextTokenizer(tokenizer), ChatRules(kwargs=kwargs))
        self.stop_ids = tokenizer.convert_tokens_to_ids(list(self.chat.stop_tokens))
        self.parser = ResponseParser(self.chat, self.stop_ids)

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def rendered(self, turn, history=QUESTION):
        """The prompt's ids and the target's ids, as training has them."""
        row = ParsedRow("single", history, [[turn]], TOOLS)
        [[encoded]] = self.chat.encode(self.chat.render(row, [turn], set()))
        [(start, end)] = encoded.spans
        return encoded.ids[:start].tolist(), encoded.ids[start:end].tolist()

    @functools.cached_property
    def prompt(self):
        return self.ids(self.chat.prompt_text(ParsedRow("single", QUESTION, [], [])))

    def parse(self, text, tools=TOOLS):
        return self.parser.parse(self.prompt, self.ids(text) + self.stop_ids[:1], tools)


@functools.cache
def model(name, **kwargs):
    return Model(templates.tokenizer(name), **kwargs)


def answer(content="", reasoning=None, calls=None, key="reasoning_content"):
    message = said("assistant", content)
    if reasoning:
        message |= {"reasoning_content": reasoning, key: reasoning}
    if calls:
        message["tool_calls"] = calls
    return message


def assert_round_trips(model, history=QUESTION):
    """Each turn comes back, apart from what the template leaves out."""
    content = "High tide\n\nis at {six}."
    reasoning = "Look it up.\nThen answer."
    turns = [
        answer(content),
        answer(content, reasoning),
        answer(calls=[RICH]),
        answer(calls=[EMPTY]),
        answer(calls=[SIMPLE, EMPTY, RICH]),
        answer("", reasoning, [SIMPLE]),
        answer(content, calls=[SIMPLE]),
        answer(content, reasoning, [SIMPLE, EMPTY]),
    ]
    for turn in turns:
        try:
            prompt, completion = model.rendered(turn, history)
        except TemplateLimit:
            assert len(turn["tool_calls"]) > 1
            continue
        text = model.tokenizer.decode(completion)
        calls = [call for call in turn.get("tool_calls", []) if call["function"]["name"] in text]
        if len(calls) > 1 and EMPTY not in calls:
            calls = calls[:1]
        expected = [content * (content in text), reasoning * (reasoning in text)]
        if f"analysis<|message|>{content}" in text:  # gpt-oss's template writes a call's content as reasoning.
            expected.reverse()
        parsed = model.parser.parse(prompt, completion, TOOLS)
        assert [parsed["content"], parsed.get("reasoning_content", "")] == expected, text
        # As JSON, so that 0 does not pass for false.
        assert json.dumps(parsed.get("tool_calls", []), sort_keys=True) == json.dumps(calls, sort_keys=True), text
        assert calls or "tool_calls" not in turn


@pytest.mark.parametrize("name", ALL)
def test_a_rendered_turn_parses_back(name):
    assert model(name).parser.reads_calls
    assert_round_trips(model(name))
