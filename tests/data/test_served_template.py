"""An export's template, given a row's messages and tools, renders the prompt that was trained."""

import pytest

from tests.support import templates, tiny
from tests.support.templates import TOOLS, agent_round, chat, said, turns_of
from zerotune.data.chat.sources import DEFAULT_TEMPLATE
from zerotune.data.served_template import with_template
from zerotune.errors import UserError

PLAIN = {"instruction": "Add.", "input": "", "output": "yes"}
WITH_INPUT = {"instruction": "Add.", "input": "one\n\ntwo", "output": "yes"}
PARAGRAPHS = {"instruction": "Add.\n\nBe quick.", "input": "", "output": "yes"}


def base_tokenizer(style="bytes", bos=False):
    """As a run loads the tokenizer of a model without a template."""
    tokenizer = tiny.tokenizer(style, bos=bos)
    tokenizer.chat_template = DEFAULT_TEMPLATE
    return tokenizer


def served(corpus, messages, **kwargs):
    exported = with_template(corpus.pipeline.tokenizer, corpus.served_template.source)
    return exported.apply_chat_template(messages, add_generation_prompt=True, **kwargs)["input_ids"]


def trained(corpus, key=0):
    prompt, _ = turns_of(corpus.pool[key])[-1]
    return prompt


@pytest.mark.parametrize(("style", "bos"), [("bytes", False), ("bytes", True), ("pieces", False), ("pieces", True)])
@pytest.mark.parametrize(
    ("row", "messages"),
    [
        (PLAIN, chat("Add.")),
        (WITH_INPUT, chat("Add.\n\none\n\ntwo")),
        (PARAGRAPHS, chat("Add.\n\nBe quick.")),
        (PARAGRAPHS | {"input": "one"}, chat("Add.\n\nBe quick.\n\none")),
        ({"problem": "Add.\n\nNow.", "solution": "yes"}, chat("Add.\n\nNow.")),
        (PLAIN | {"system": "Hello", "history": [["a", "b"]]}, [said("system", "Hello"), *chat("a", "b", "Add.")]),
    ],
)
def test_a_model_without_a_template_gets_one_that_writes_the_instruction_prompt(load, style, bos, row, messages):
    corpus = load([row], tokenizer=base_tokenizer(style, bos))
    assert "### Instruction:" in corpus.pipeline.tokenizer.decode(trained(corpus))
    assert served(corpus, messages) == trained(corpus)


def test_where_blank_lines_are_ambiguous_the_input_has_a_key(load):
    corpus = load([WITH_INPUT, WITH_INPUT, PARAGRAPHS], tokenizer=base_tokenizer())
    assert [witness.row for witness in corpus.served_template.ambiguous] == [2]
    for key, row in ((0, WITH_INPUT), (2, PARAGRAPHS)):
        assert served(corpus, [said("user", row["instruction"], input=row["input"])]) == trained(corpus, key)


def test_instruction_rows_get_the_models_template_unless_that_is_turned_off(load, words):
    corpus = load([WITH_INPUT])
    assert words.decode(trained(corpus)) == "<|im_start|>user\nAdd.\n\none\n\ntwo<|im_end|>\n<|im_start|>assistant\n"
    assert corpus.served_template.source == words.chat_template
    corpus = load([PLAIN], apply_chat_template=False)
    assert words.decode(served(corpus, chat("Add."))) == words.decode(trained(corpus))
    assert words.decode(trained(corpus)) == "### Instruction:\nAdd.\n\n### Response:\n"


def test_a_run_from_such_an_export_keeps_the_instruction_prompt(load):
    first = load([WITH_INPUT, PARAGRAPHS], tokenizer=base_tokenizer())
    exported = with_template(first.pipeline.tokenizer, first.served_template.source)
    assert load([WITH_INPUT, PARAGRAPHS], tokenizer=exported).identity == first.identity
    assert trained(load([{"messages": chat("Add.", "yes")}], tokenizer=exported)) == trained(
        load([PLAIN], tokenizer=exported)
    )


def test_raw_strings_leave_the_sources_template_or_none(load, words):
    for rows in (tiny.rows("single", 2), [{"text": "the cat"}]):
        assert load(rows).served_template.source == words.chat_template
        assert load(rows, tokenizer=base_tokenizer()).served_template.source is None


def test_beside_conversations_instruction_rows_get_their_template(load, tmp_path):
    files = {"a.jsonl": PLAIN, "b.jsonl": {"messages": chat("Add.", "yes")}}
    sources = tuple(str(tiny.write_jsonl(tmp_path / name, [row])) for name, row in files.items())
    corpus = load(sources, tokenizer=base_tokenizer())
    assert trained(corpus, 0) == trained(corpus, 1) == served(corpus, chat("Add."))


@pytest.mark.parametrize("name", ["smollm2", "gemma3", "gptoss", "llama3_1", "deepseekv3"])
def test_what_was_written_for_the_template_is_written_by_the_exports(load, name):
    turns = [said("system", "Be brief."), *agent_round(1, calls=2), *agent_round(2)]
    row = {"messages": turns, "tools": TOOLS}
    first = load([row], tokenizer=templates.tokenizer(name))
    assert served(first, turns[:-1], tools=TOOLS) == trained(first)
    exported = with_template(first.pipeline.tokenizer, first.served_template.source)
    assert trained(load([row], tokenizer=exported)) == trained(first)


@pytest.mark.parametrize(
    ("name", "turn", "options"),
    [
        ("qwen3", {}, {"chat_template_kwargs": {"enable_thinking": False}}),
        ("gptoss", {}, {"chat_template_kwargs": {"reasoning_effort": "it's {{ high }}"}}),
        ("gemma4", {"reasoning_content": "Hm."}, {}),
        ("qwen2_5", {}, {"system_prompt": "Say 'yes'.\n{% SYSTEM %}"}),
    ],
)
def test_the_runs_variables_become_the_templates_defaults(load, name, turn, options):
    tokenizer = templates.tokenizer(name)
    corpus = load([{"messages": [said("user", "a"), said("assistant", "b", **turn)]}], tokenizer=tokenizer, **options)
    plain = tokenizer.apply_chat_template(chat("a"), add_generation_prompt=True)["input_ids"]
    assert served(corpus, chat("a")) == trained(corpus) != plain


def test_a_run_whose_export_could_not_serve_its_prompts_is_refused(load):
    # This template prints the key of a loss mask, which training removes.
    template = tiny.CHATML.replace("{{ m.content }}", "{{ m.content }}{{ m.loss }}")
    turns = [said("user", "a"), said("assistant", "b", loss=False), *chat("c", "d")]
    corpus = load([{"messages": turns}], tokenizer=tiny.tokenizer(template=template))
    with pytest.raises(UserError, match="no chat template for the export gives row 0"):
        corpus.served_template.announce(is_new_run=True)
