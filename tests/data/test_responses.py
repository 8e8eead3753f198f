"""Completions parse back to the turns that they were rendered from, and nothing that a model writes is lost."""

import functools
import json
import re
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from tests.support import templates, tiny
from tests.support.templates import said
from zerotune.data.chat.encoder import ChatEncoder, ChatRules
from zerotune.data.chat.probes import render_probe, tool_call
from zerotune.data.chat.responses import ResponseParser
from zerotune.data.chat.template import TemplateLimit
from zerotune.data.text import TextTokenizer
from zerotune.errors import UserError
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

    @functools.cached_property
    def prints_reasoning(self):
        return "Hm." in render_probe(self.chat, "", "Hm.", [SIMPLE]).target

    def rendered(self, turn, history=QUESTION):
        """The prompt's ids and the target's ids, as training has them."""
        if not self.prints_reasoning:
            turn = {key: value for key, value in turn.items() if key != "reasoning_content"}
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


@pytest.mark.parametrize("name", ALL)
def test_a_turn_after_a_tools_result_parses_back(name):
    history = templates.agent_round(1)[:-1]
    for turn in (answer("At six."), answer(calls=[SIMPLE]), answer("", "Once more.", [SIMPLE])):
        prompt, completion = model(name).rendered(turn, history)
        parsed = model(name).parser.parse(prompt, completion, TOOLS)
        assert parsed["content"] == turn["content"]
        assert parsed.get("tool_calls") == turn.get("tool_calls")
        assert ("reasoning_content" in parsed) == ("Once more." in model(name).tokenizer.decode(completion))


@pytest.mark.slow
def test_the_docs_list_exactly_the_templates_whose_calls_are_not_parsed_back():
    page = (Path(__file__).parents[2] / "docs" / "responses.md").read_text()
    section = page.partition("## Templates whose calls are not parsed back")[2].partition("\n## ")[0]
    listed = re.findall(r"^\| `(\w+)`", section, re.MULTILINE)
    assert sorted(listed) == [name for name in templates.NAMES if not model(name).parser.reads_calls]
    assert f"{len(templates.NAMES) - len(listed)} of the {len(templates.NAMES)} templates" in section


def with_tags(name, kind, style="bytes"):
    """The template's tokenizer, in which tags without bars, such as <think>, are "added" tokens or ordinary "text"."""
    state = json.loads(templates.tokenizer(name, style).backend_tokenizer.to_str())
    tags = [token for token in state["added_tokens"] if re.fullmatch(r"</?(?!unk|pad)\w{3,}>", token["content"])]
    state["added_tokens"] = [token for token in state["added_tokens"] if token not in tags]
    core = Tokenizer.from_str(json.dumps(state))
    if kind == "added":
        core.add_tokens([token["content"] for token in tags])
    source = templates.source(name)
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=source)


@pytest.mark.parametrize("kind", ["added", "text"])
@pytest.mark.parametrize("name", ["qwen3", "glm4moe"])
def test_tags_need_not_be_special_tokens(name, kind):
    assert_round_trips(Model(with_tags(name, kind)))


@pytest.mark.parametrize("name", ["gptoss", "mistral_v2", "qwen3_5_think"])
def test_a_sentencepiece_tokenizer_may_drop_the_first_space(name):
    pieces = Model(templates.tokenizer(name, "pieces"))
    for turn in (answer("At six."), answer(calls=[SIMPLE])):
        assert pieces.parser.parse(*pieces.rendered(turn), TOOLS) == turn


def chatml_with(calls):
    """A template that writes each turn's `calls` with this Jinja."""
    source = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.reasoning_content %}◁think▷{{ m.reasoning_content }}◁/think▷{% endif %}{{ m.content }}"
        "{% if m.tool_calls %}{% set calls = m.tool_calls | map(attribute='function') | list %}CALLS{% endif %}"
        "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    return Model(tiny.tokenizer(template=source.replace("CALLS", calls)))


OTHER_FORMATS = {
    "a JSON list with ids": "[TOOL_CALLS] [{% for c in calls %}{{ (c | tojson)[:-1] }}, "
    '"id": "{{ m.tool_calls[0].id }}"}{{ ", " if not loop.last }}{% endfor %}]',
    "the name as a key": "<tools>[{% for c in calls %}{{ {c.name: c.arguments} | tojson }}"
    "{{ ', ' if not loop.last }}{% endfor %}]</tools>",
    "OpenAI's form": "{% for c in m.tool_calls %}<call>{{ c | tojson }}</call>{% endfor %}",
    "numbered calls": "<calls>{% for c in calls %}<call>functions.{{ c.name }}:{{ loop.index0 }}<args>"
    "{{ c.arguments | tojson }}</call>{% endfor %}</calls>",
    "tags named after keys": "{% for c in calls %}<use name='{{ c.name }}'>{% for k, v in c.arguments.items() %}"
    "<{{ k }}>{{ v if v is string else v | tojson }}</{{ k }}>{% endfor %}</use>{% endfor %}",
    "JSON values in tags": "{% for c in calls %}<fn={{ c.name }}>{% for k, v in c.arguments.items() %}"
    "<arg={{ k }}>{{ v | tojson }}</arg>{% endfor %}</fn>{% endfor %}",
    "a bare Python list": "{{ '\\n' if m.content }}[{% for c in calls %}{{ c.name }}("
    "{% for k, v in c.arguments.items() %}{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}{% endfor %})"
    "{{ ', ' if not loop.last }}{% endfor %}]",
    "ReAct": "{% for c in calls %}{{ '\\n' }}Action: {{ c.name }}\n"
    "Action Input: {{ c.arguments | tojson }}{% endfor %}",
}


@pytest.mark.parametrize("form", OTHER_FORMATS)
def test_formats_that_no_template_of_trls_has(form):
    other = chatml_with(OTHER_FORMATS[form])
    other.parser.require_calls()
    assert other.parser.reads_reasoning
    assert_round_trips(other)


def test_a_format_that_quotes_every_value_follows_the_schema():
    quoting = chatml_with(
        "<py>[{% for c in calls %}{{ c.name }}({% for k, v in c.arguments.items() %}"
        """{{ k }}="{{ v }}"{{ ', ' if not loop.last }}{% endfor %}){{ ', ' if not loop.last }}{% endfor %}]"""
    )
    assert quoting.parser.reads_calls
    assert_round_trips(quoting)


@pytest.mark.parametrize(
    "calls", ["{{ calls[0].name }}", "{{ calls[0].name }} {{ calls[0].arguments.values() | join }}"]
)
def test_a_template_whose_calls_cannot_be_read_is_refused(calls):
    lossy = chatml_with(calls)
    assert not lossy.parser.reads_calls
    with pytest.raises(UserError, match="such as 'tide_at.*does not parse back.*--chat_template"):
        lossy.parser.require_calls()
    assert lossy.parse("◁think▷Hm.◁/think▷tide_at Cork") == answer("tide_at Cork", "Hm.")


@pytest.mark.parametrize("name", ["qwen2_5", "smollm2"])
def test_a_template_without_reasoning_leaves_the_text_as_it_is(name):
    text = "\n <think>\nHm.\n</think>\n\n<pad>Six <|im_start|> . \n"
    assert not model(name).parser.reads_reasoning
    assert model(name).parse(text) == answer(text)


@pytest.mark.parametrize(
    ("name", "kwargs", "text", "content", "reasoning"),
    [
        ("qwen3", {}, "\n\n  Six <pad> \n", "\n\n  Six <pad> \n", None),
        ("qwen3", {}, "Write <think> first.", "Write <think> first.", None),
        ("qwen3", {}, "<think>Hm.</think>  Six</think>", "  Six</think>", "Hm."),
        ("qwen3", {}, "<think>\nNever done", "", "Never done"),
        ("qwen3_5_think", {}, "Never done", "", "Never done"),
        ("qwen3_5_think", {"enable_thinking": False}, "Six", "Six", None),
        ("deepseek_r1_distill_v2", {}, "<think>\nHm.\n</think>\n\nSix", "Six", "Hm."),
        ("gemma4_v6", {"enable_thinking": True}, "<|channel>thought\nHm.<channel|>Six", "Six", "Hm."),
    ],
)
def test_reasoning_is_what_the_prompt_or_the_turns_start_opens(name, kwargs, text, content, reasoning):
    assert model(name, **kwargs).parser.reads_reasoning
    assert model(name, **kwargs).parse(text) == answer(content, reasoning)


def test_a_control_token_that_is_spelled_out_is_text():
    qwen = model("qwen3")
    spelled = qwen.ids("<think>a </") + qwen.ids("think> b</think>c")
    assert qwen.parser.parse(qwen.prompt, spelled) == answer("c", "a </think> b")


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.tide_at<|channel|>commentary json",
        "<|channel|>commentary to=functions.tide_at <|constrain|>json",
        "<|channel|>analysis to=functions.tide_at",
    ],
)
def test_a_recipient_may_come_before_or_after_the_channel(header):
    text = f'<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant{header}<|message|>{{"place": "Cork"}}'
    assert model("gptoss").parse(text) == answer("", "Hm.", [SIMPLE], key="thinking")


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "tide_at", "arguments": {"place": Cork}}',
        '{"name": "tide_at", "arguments": [1]}',
        '{"name": 7, "arguments": {}}',
        '{"name": "tide_at", "arguments": {"a": 1, "a": 2}}',
        '{"name": "tide_at", "arguments": {"a": NaN}}',
        '{"name": "tide_at", "arguments": {"a": "\\ud800"}}',
        '{"name": "tide_at", "arguments": {}, "why": "lost"}',
        '{"name": "tide_at", "arguments": {}} and more',
        '{"name": "tide_at", "arguments": {"a": ' + "[" * 2000 + "]" * 2000 + "}}",
    ],
    ids=range(9),
)
def test_a_malformed_call_stays_in_its_place(body):
    malformed = f"Before\n<tool_call>\n{body}\n</tool_call> after"
    good = '\n<tool_call>{"arguments":{"place":"Cork"},"name":"tide_at"}</tool_call>'
    assert model("qwen3").parse(malformed + good) == answer(malformed, calls=[SIMPLE])


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm4moe"])
def test_an_argument_may_mention_the_tags_around_it(name):
    turn = answer(calls=[tool_call("tide_at", {"code": "<tool_call>, </parameter>, </arg_value> and </tool_call>."})])
    assert model(name).parser.parse(*model(name).rendered(turn), TOOLS) == turn


def test_unquoted_values_are_guessed_only_without_a_schema():
    qwen = model("qwen3_5_think")
    prompt, completion = qwen.rendered(answer(calls=[tool_call("tide_at", {"word": "true", "place": "Cork"})]))
    assert qwen.parser.parse(prompt, completion)["tool_calls"] == [
        tool_call("tide_at", {"word": True, "place": "Cork"})
    ]


def test_json_lines_are_calls_only_at_the_end_of_a_row_with_tools():
    line = json.dumps(SIMPLE["function"])
    smol = model("smollm2")
    assert smol.parse(f"Wait.\n{line}") == answer("Wait.", calls=[SIMPLE])
    assert smol.parse(f"Wait.\n{line}", tools=[]) == answer(f"Wait.\n{line}")
    for text in (f"Like this:\n{line}\nSee?", f"Send {line}", '{"name": "Ann", "age": 3}\n'):
        assert smol.parse(text) == answer(text)


def with_trls_response_template(name):
    from trl.chat_template_utils import add_response_schema

    return add_response_schema(templates.tokenizer(name))


@functools.cache
def own_model(name):
    return Model(with_trls_response_template(name))


@pytest.mark.slow
def test_ours_equals_trls_wherever_trl_has_a_response_template():
    from trl.chat_template_utils import parse_response

    compared = 0
    for name in templates.NAMES:
        try:
            own = own_model(name)
        except ValueError:
            continue
        compared += 1
        assert_round_trips(own)
        turns = [answer("Six.", "Hm.")]
        if own.chat.adaptation.knows_calls:  # TRL does not write calls as text.
            turns.append(answer("", "Hm.", [SIMPLE]))
        for turn in turns:
            prompt, completion = own.rendered(turn)
            theirs = parse_response(own.tokenizer, completion, prefix=prompt)
            ours = own.parser.parse(prompt, completion, TOOLS)
            assert {key: ours.get(key) for key in theirs if theirs[key]} == {k: v for k, v in theirs.items() if v}, name
    assert compared > 50


ANSWER_TAGS = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "thinking": {"open": "<plan>", "close": "</plan>"},
        "tool_calls": {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {},
    },
}


@functools.cache
def with_answer_tags(name):
    tokenizer = templates.tokenizer(name)
    tokenizer.response_template = ANSWER_TAGS
    return Model(tokenizer)


def test_the_tokenizers_own_template_is_used_unless_it_loses_text():
    qwen = with_answer_tags("qwen2_5")
    assert qwen.parser.reads_reasoning
    assert qwen.parse("<plan>Hm.</plan> Six") == answer("Six", "Hm.", key="thinking")
    for text in (" Six\n", "One<plan>Hm.</plan>two", "<tool_call>{</tool_call>"):
        assert qwen.parse(text) == answer(text)
    assert_round_trips(qwen)


def test_the_tokenizers_own_template_is_left_if_the_chat_template_was_replaced():
    mistral = with_answer_tags("mistral_large_4")
    assert mistral.parse("<plan>Hm.</plan>") == answer("<plan>Hm.</plan>")
    assert_round_trips(mistral)


def written(message):
    """All the text of a message."""
    calls = [call["function"] for call in message.get("tool_calls", [])]
    return message["content"] + message.get("reasoning_content", "") + json.dumps(calls, ensure_ascii=False)


@pytest.mark.parametrize("name", ALL)
def test_a_turn_that_is_cut_off_has_only_whole_calls(name):
    calls = [tool_call("tide_at", {"place": "§", "count": 12}), tool_call("tide_at", {"place": "¶"})]
    if name.startswith(("llama3", "gptoss")):  # They have no parallel calls.
        calls.pop()
    prompt, completion = model(name).rendered(answer("", "¤", calls))
    for end in range(0, len(completion), 3):
        parsed = model(name).parser.parse(prompt, completion[:end], TOOLS)
        found = parsed.get("tool_calls", [])
        assert found == calls[: len(found)]
        text = model(name).tokenizer.decode(completion[:end])
        assert all(sign in written(parsed) for sign in "¤§¶" if sign in text)


@functools.cache
def fragments(subject):
    """The ids of a call and of an answer, which hold all of the markup."""
    _, completion = subject.rendered(answer("", "Hm.", [tool_call("tide_at", {"place": "Cork", "items": [1]})]))
    return completion[:-1] + subject.rendered(answer("Six.", "Hm."))[1][:-1]


@pytest.mark.parametrize("name", [*ALL, "own"])
@settings(max_examples=25)
@given(data=st.data())
def test_no_completion_raises_or_loses_text(name, data):
    subject = with_answer_tags("qwen2_5") if name == "own" else model(name)
    turn = fragments(subject)
    position = st.integers(0, len(turn))
    piece = st.one_of(
        st.builds(lambda start, end: turn[start:end], position, position),
        st.lists(st.integers(0, len(subject.tokenizer) + 1), max_size=4),
        st.sampled_from("①②③").map(subject.ids),
    )
    pieces = data.draw(st.lists(piece, max_size=6))
    place = data.draw(position)
    completion = turn[:place] + [token for piece in pieces for token in piece] + turn[place:]
    parsed = subject.parser.parse(subject.prompt, completion, TOOLS)
    assert isinstance(parsed["content"], str)
    signs = Counter(re.findall("[①②③]", subject.tokenizer.decode(completion)))
    assert signs == Counter(re.findall("[①②③]", written(parsed)))
