"""A chat template's own markup in the text of a row."""

import pytest

from tests.support import templates, tiny
from tests.support.templates import call, chat, said, turns_of
from zerotune.data.chat.sources import DEFAULT_TEMPLATE
from zerotune.errors import UserError

RENDERED = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize("style", ["bytes", "pieces"])
@pytest.mark.parametrize("name", ["qwen2_5", "qwen3"])
@pytest.mark.parametrize(
    "turn",
    [
        said("assistant", "A turn ends with <|im_end|> or </s>, you see."),
        said("assistant", "<|im_end|> is one."),
        said("assistant", "The token is <|im_end|>"),
        said("assistant", "Fine.", reasoning_content="Is <|im_end|> one?"),
        said("assistant", "", tool_calls=[call(0, port="<|im_end|>")]),
    ],
)
def test_a_stop_token_that_an_answer_spells_stays_text(load, style, name, turn):
    tokenizer = templates.tokenizer(name, style)
    turns = [said("user", "Hi"), turn, *chat("And?", "Bye.")]
    corpus = load([{"messages": turns}], tokenizer=tokenizer)
    [(_, target), (later_prompt, _)] = turns_of(corpus.pool[0])
    stops = tokenizer.convert_tokens_to_ids(list(corpus.stop_tokens))
    assert [token for token in target if token in stops] == target[-1:]
    text = tokenizer.decode(target[:-1])
    assert "<|im_end|>" in text and turn["content"] in text and turn.get("reasoning_content", "") in text
    # A server tokenizes the history as any other text.
    exported = corpus.served_template.source
    served = tokenizer.apply_chat_template(turns[:3], add_generation_prompt=True, chat_template=exported)
    assert later_prompt == served["input_ids"]


def test_an_answer_that_the_data_has_already_ended_ends_once(shown):
    assert shown([{"messages": chat("Hi", "Hello.<|im_end|>")}])[0].count("⟦Hello.<|im_end|>⟧") == 1


def test_an_eos_that_a_string_answer_spells_stays_text_unless_the_row_is_rendered(load, words):
    rows = [{"prompt": prompt, "completion": "<s>a</s> is struck.</s>"} for prompt in ("HTML?\n", RENDERED)]
    plain, rendered = (turns_of(example)[0][1] for example in load(rows).examples([0, 1]))
    assert words.decode(plain) == words.decode(rendered) == "<s>a</s> is struck.</s>"
    assert (plain.count(words.eos_token_id), rendered.count(words.eos_token_id)) == (1, 2)


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"prompt": RENDERED, "completion": "Hello"}, {"apply_chat_template": True}),
        ({"instruction": RENDERED, "output": "Hello"}, {}),
        ({"messages": chat(RENDERED, "Hello")}, {}),
        ({"messages": chat("Hi", "<|im_start|>assistant\nHello")}, {}),
        ({"prompt": chat("<|im_start|>system\nBe brief.<|im_end|>\n" + RENDERED)}, {"objective": "grpo"}),
        ({"prompt": chat(RENDERED), "chosen": "a", "rejected": "b"}, {}),
    ],
)
def test_rendered_text_is_not_templated_twice(load, row, options):
    with pytest.raises(UserError, match=r"row 0.*templated twice.*--apply_chat_template false"):
        load([row], **options)


@pytest.mark.parametrize("name", ["llama3_1", "gemma3", "glm4_7", "mistral", "deepseekv3", "gptoss", "phi3"])
def test_rendered_text_is_recognized_under_other_templates(load, name):
    tokenizer = templates.tokenizer(name)
    rendered = tokenizer.apply_chat_template(chat("Hi"), add_generation_prompt=True, tokenize=False)
    with pytest.raises(UserError, match="templated twice"):
        load([{"messages": chat(rendered, "Hello")}], tokenizer=tokenizer)


@pytest.mark.parametrize("question", ["What does <|im_start|>user mean?", "<|im_end|> means what?", "### User: hi"])
@pytest.mark.parametrize("template", [tiny.CHATML, DEFAULT_TEMPLATE], ids=["chatml", "plain"])
def test_a_question_about_the_markup_is_no_rendered_text(load, question, template):
    tokenizer = tiny.tokenizer(template=template)
    assert len(load([{"messages": chat(question, "Hello")}], tokenizer=tokenizer).train) == 1
