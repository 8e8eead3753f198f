"""What is learned, on both kinds of tokenizer, with and without BOS, and with pad equal to EOS."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import tiny
from zerotune.data.chat.sources import DEFAULT_TEMPLATE
from zerotune.data.encode import Encoder
from zerotune.preprocess.shapes import parse_row

TEMPLATES = {
    "chatml": tiny.CHATML,
    "adds a system prompt": "{{ bos_token or '' }}{% if messages[0].role != 'system' "
    "%}<|im_start|>system\nyes one<|im_end|>{% endif %}" + tiny.CHATML,
    "has generation tags": "{% for m in messages %}<|im_start|>{{ m.role }}{{ '\\n' }}{% if m.role == "
    "'assistant' %}{% generation %}"
    "{{ m.content }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
    + tiny.PROMPTED,
    "moves text to the last question": "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == "
    "'user' and loop.revindex <= 2 %}"
    "yes two {% endif %}{{ m.content | trim }}<|im_end|>{% endfor %}" + tiny.PROMPTED,
    "has no generation prompt": "{% for m in messages %}{% if m.role == 'user' %}[I] {{ m.content }} "
    "[/I]\n{% else %}{{ m.content }}"
    "<|im_end|>{% endif %}{% endfor %}",
}
STRIPS_REASONING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ '\\n' }}{% if m.role == 'assistant' and not loop.last %}"
    "{{ m.content.split('</think>')[-1] }}{% else %}{{ m.content }}{% endif %}<|im_end|>{% endfor %}" + tiny.PROMPTED
)
KNOWS_TOOLS = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}<|im_end|>{% endfor %}"
    + tiny.PROMPTED
)
KINDS = [(style, bos) for style in ("bytes", "pieces") for bos in (False, True)]
TOKENIZERS = {kind: tiny.tokenizer(*kind, pad="</s>") for kind in KINDS}


def conversation(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def learned_parts(text):
    return [part.partition("⟧")[0] for part in text.split("⟦")[1:]]


@pytest.mark.parametrize("kind", KINDS)
@given(
    st.lists(st.sampled_from(["the", "cat", "s", " ", " ", "\n", "Hel", "lo", ":"]), min_size=2, max_size=8), st.data()
)
def test_strings_keep_the_prompts_ids_and_every_space(kind, parts, data):
    tokenizer, cut = TOKENIZERS[kind], data.draw(st.integers(0, len(parts) - 1))
    prompt, answer, encoder = "a" + "".join(parts[:cut]), "".join(parts[cut:]), Encoder(tokenizer)
    [[[(ids, [(start, stop)])]]] = encoder.encode(
        [encoder.render(parse_row({"prompt": prompt, "completion": answer}, False))]
    )
    ids, joint = ids.tolist(), tokenizer(prompt + answer)["input_ids"]
    assert ids[:start] == tokenizer(prompt)["input_ids"]
    assert tokenizer.decode(ids) == tokenizer.decode(joint) + "</s>"
    assert stop == len(ids) and (joint[:start] != ids[:start] or ids[:-1] == joint)


@pytest.mark.parametrize("kind", KINDS)
def test_one_bos_and_one_learned_eos(shown, kind):
    tokenizer, bos = TOKENIZERS[kind], "<s>" * kind[1]
    rows = [{"prompt": "the cat", "completion": " sees"}, {"prompt": "Hel", "completion": "lo</s>"}]
    texts = [text.replace("<s> ", "<s>") for text in shown(rows, tokenizer=tokenizer)]
    assert texts == [f"{bos}the cat⟦ sees</s>⟧", f"{bos}Hel⟦lo</s>⟧"]
    assert shown([{"prompt": "<s>a", "completion": " cat"}], tokenizer=tokenizer)[0].count("<s>") == 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_answer_gets_no_eos_and_a_cut_prompt_keeps_its_bos(shown, kind):
    row = {"prompt": "the red cat sees", "completion": " a big green dog"}
    [text] = shown([row], tokenizer=TOKENIZERS[kind], max_prompt_length=2 + kind[1], max_length=4 + kind[1])
    assert text.strip() == "<s> " * kind[1] + "cat sees⟦ a big⟧"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("sequences", ["per_turn", "whole"])
def test_every_assistant_turn_is_learned_and_nothing_else(load, shown, kind, template, sequences):
    tokenizer = tiny.tokenizer(*kind, pad="</s>", template=TEMPLATES[template])
    turns = conversation("yes", "yes", "assistant", "the cat" + " " * ("trim" in TEMPLATES[template]))
    options = {"tokenizer": tokenizer, "chat_sequences": sequences}
    assert learned_parts("".join(shown([{"messages": turns}], **options))) == ["yes<|im_end|>", "the cat<|im_end|>"]
    ids, _ = load([{"messages": turns}], **options).pool[0].sequences[-1].as_lists()
    assert ids == tokenizer.apply_chat_template(turns)["input_ids"]
    pair = {"prompt": turns[:3], "chosen": "one", "rejected": "two"}
    assert [learned_parts(text) for text in shown([pair], **options)] == [
        ["one<|im_end|>"],
        ["two<|im_end|>"],
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_stripped_reasoning_and_special_strings_are_reported(load, shown, kind):
    tokenizer = tiny.tokenizer(*kind, template=STRIPS_REASONING)
    rows = [{"messages": conversation("a", "<think>no</think>one", "a</s>", "<think>yes</think>two")}]
    options = {"tokenizer": tokenizer, "chat_sequences": "whole"}
    assert learned_parts(shown(rows, **options)[0]) == ["one<|im_end|>", "<think>yes</think>two<|im_end|>"]
    assert set(load(rows, **options).pool.parts[0].counts.remarks) == {"reasoning_lost", "special_strings"}


@pytest.mark.parametrize("kind", KINDS)
def test_the_default_template_ends_a_turn_with_eos(shown, kind):
    [text] = shown(
        [{"messages": conversation("a", "one", "a", "two")}], tokenizer=tiny.tokenizer(*kind, template=DEFAULT_TEMPLATE)
    )
    assert learned_parts(text) == ["one</s>", "two</s>"] and text.count("<s>") == kind[1]


@pytest.mark.parametrize("template", [tiny.CHATML, KNOWS_TOOLS])
def test_tool_calls_are_learned_and_their_results_are_not(load, shown, template):
    call, tokenizer = '{"name": "find", "arguments": {"what": "cat"}}', tiny.tokenizer(template=template)
    turns = [("human", "a"), ("function_call", call), ("observation", "RESULT"), ("gpt", "yes")]
    rows = [
        {
            "conversations": [{"from": who, "value": text} for who, text in turns],
            "tools": '[{"name": "find", "description": "SCHEMA"}]',
        }
    ]
    [text] = shown(rows, tokenizer=tokenizer)
    assert learned_parts(text) == [
        (f"<call>{call}</call>" if template == KNOWS_TOOLS else call) + "<|im_end|>",
        "yes<|im_end|>",
    ]
    assert "RESULT" in text and "SCHEMA" in text
    assert ("tools_as_text" in load(rows, tokenizer=tokenizer).pool.parts[0].counts.remarks) == (
        template != KNOWS_TOOLS
    )


@pytest.mark.parametrize(
    ("sequences", "closing", "remark"), [("whole", "", "header_differs"), ("per_turn", "</think>", "reasoning_block")]
)
def test_a_header_that_opens_the_reasoning(load, shown, sequences, closing, remark):
    tokenizer = tiny.tokenizer(template=tiny.CHATML.replace("assistant{{ '\\n' }}", "assistant\n<think>"))
    earlier, options = (
        conversation("a", "<think>no</think>one", "b"),
        {"tokenizer": tokenizer, "chat_sequences": sequences},
    )
    rows = [{"prompt": earlier, "completion": answer} for answer in ("<think>yes</think>two", "two")]
    assert [learned_parts(text) for text in shown(rows, **options)] == [
        ["yes</think>two<|im_end|>"],
        [closing + "two<|im_end|>"],
    ]
    remarks = load(rows, **options).pool.parts[0].counts.remarks
    assert {what: tally.rows for what, tally in remarks.items()} == {remark: [1]}


def test_system_text_goes_into_the_question_where_the_template_refuses_it(shown):
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + tiny.CHATML
    [text] = shown([{"system": "s", "messages": conversation("q", "a")}], tokenizer=tiny.tokenizer(template=strict))
    assert text.startswith("<|im_start|>user\ns\n\nq<|im_end|>") and learned_parts(text) == ["a<|im_end|>"]
