"""The rules for conversations, each on a real template that needs it."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import processors

from tests.support import templates, tiny
from tests.support.templates import TOOLS, agent_round, call, chat, said, turns_of
from zerotune.data.chat.encoder import ChatRules
from zerotune.data.chat.per_turn import PerTurnChats
from zerotune.data.chat.template import ChatTemplate
from zerotune.data.encode import Encoder
from zerotune.data.pipeline import Pipeline
from zerotune.errors import UserError
from zerotune.migration.tokens import FirstRelease
from zerotune.preprocess.shapes import parse_row

AGENT = {"messages": agent_round(1) + agent_round(2), "tools": TOOLS}
ONE_CALL = {"messages": agent_round(1, reasoning=False), "tools": TOOLS}
THOUGHT = {"messages": [said("user", "7 x 6?"), said("assistant", "42.", reasoning="Seven sixes.")]}
TWO_TURNS = {"messages": chat("7 x 6?", "42.", "8 x 6?", "48.")}


@pytest.fixture
def trained(load):
    """The first row's prompts and targets as text, its number of sequences, and the file's notices."""

    def trained(row, name, **options):
        tokenizer = templates.tokenizer(name) if isinstance(name, str) else name
        corpus = load([row], tokenizer=tokenizer, **options)
        example = corpus.pool[0]
        turns = turns_of(example, example.sequences[0].side)
        trained.prompts, trained.sequences = [tokenizer.decode(ids) for ids, _ in turns], len(example.sequences)
        trained.remarks, trained.corpus = set(corpus.pool.parts[0].counts.remarks), corpus
        trained.notices = "\n".join(corpus.pool.parts[0].counts.notices())
        return [tokenizer.decode(ids) for _, ids in turns]

    return trained


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss", "glm4moe", "gemma4_v10"])
def test_every_turns_reasoning_is_learned_although_the_history_drops_it(trained, name):
    targets = trained(AGENT, name)
    assert [target.count("Thought") for target in targets] == [1, 1, 1, 1]
    assert all(f"Thought {label}." in target for label, target in zip(["1a", "1b", "2a", "2b"], targets, strict=True))
    assert "Thought 1" not in trained.prompts[2] and "reasoning_lost" not in trained.remarks


def test_turns_that_continue_one_another_are_one_sequence(trained):
    trained(AGENT, "qwen3")
    assert trained.sequences == 2
    example = trained.corpus.pool[0]
    distinct = {tuple(one.input_ids[: end + 1]) for one in example.sequences for end in range(len(one))}
    assert example.tokens == len(distinct) < example.unshared_tokens


def test_whole_renders_once_and_reports_what_the_history_drops(trained):
    targets = trained(AGENT, "qwen3", chat_sequences="whole")
    assert ["Thought" in target for target in targets] == [False, False, True, True]
    assert trained.sequences == 1 and "reasoning_lost" in trained.remarks
    with pytest.raises(UserError, match="Use --chat_sequences per_turn"):
        trained(AGENT, "gptoss", chat_sequences="whole")


@pytest.mark.parametrize("name", ["gemma4_v9", "gemma4_v10"])
def test_gemma_stops_before_the_tools_result(trained, name):
    assert trained(ONE_CALL, name) == [
        '<|tool_call>call:tide_at{port:<|"|>Port10<|"|>}<tool_call|><|tool_response>',
        "Answer 1.<turn|>",
    ]
    assert trained.prompts[0].endswith("<|turn>model\n<|channel>thought\n<channel|>")


def test_a_template_without_a_generation_prompt(trained):
    first, second = trained(ONE_CALL, "mistral_large_4")
    assert first.startswith("[TOOL_CALLS]tide_at") and first.endswith("</s>") and second == "Answer 1.</s>"


def test_glm_learns_the_token_that_opens_the_next_message(trained):
    targets = trained({"messages": ONE_CALL["messages"] + chat("a", "b"), "tools": TOOLS}, "glm4moe")
    assert [target.rpartition("<|")[2] for target in targets] == ["observation|>", "user|>", "user|>"]
    assert trained.sequences == 1 and {"<|user|>", "<|observation|>"} <= set(trained.corpus.stop_tokens)


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("inkling", "<|end_message|><|content_model_end_sampling|>"),
        ("cohere2", "<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"),
    ],
)
def test_a_turn_ends_with_its_real_end_token(trained, name, ending):
    assert trained(THOUGHT, name)[0].endswith("42." + ending)
    assert trained.corpus.stop_tokens == (ending[ending.rindex("<|") :], "</s>")


def test_stop_tokens_come_from_the_generation_config_or_the_flag(trained, tmp_path):
    tokenizer = templates.tokenizer("cohere2")
    ids = [tokenizer.convert_tokens_to_ids("<|END_RESPONSE|>"), 100]  # The second is ordinary text.
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": ids}))
    assert trained(THOUGHT, tokenizer, model_name=str(tmp_path))[0].endswith("42.<|END_RESPONSE|>")
    assert trained.corpus.stop_tokens == ("<|END_RESPONSE|>", "</s>")
    options = {"model_name": str(tmp_path), "stop_tokens": "<|END_OF_TURN_TOKEN|>"}
    assert trained(THOUGHT, tokenizer, **options)[0].endswith("42.<|END_RESPONSE|><|END_OF_TURN_TOKEN|>")
    with pytest.raises(UserError, match="--stop_tokens END is not one of the tokenizer's added tokens"):
        trained(THOUGHT, tokenizer, stop_tokens="END")


def test_eos_is_appended_where_the_tokenizer_lacks_the_templates_end_token(trained):
    assert trained(TWO_TURNS, tiny.tokenizer(bos=True, template=templates.source("llama3"))) == [
        "42.<|eot_id|></s>",
        "48.<|eot_id|></s>",
    ]
    assert "</s>" not in trained.prompts[1] and trained.remarks == {"stop_appended"}


@pytest.mark.parametrize(
    ("name", "row", "prompt", "target", "remark"),
    [
        ("glm4_7", TWO_TURNS, "<|assistant|></think>", "48.<|user|>", "thinking_off"),
        ("nemotron_3_nano", TWO_TURNS, "<think></think>", "48.<|im_end|>", "thinking_off"),
        ("qwen3_5_nothink", THOUGHT, "<think>\n", "Seven sixes.\n</think>\n\n42.<|im_end|>", "thinking_on"),
        ("gemma4_v10", THOUGHT, "model\n", "<|channel>thought\nSeven sixes.\n<channel|>42.<turn|>", "thinking_on"),
        ("olmo3_think", THOUGHT, "<think>", "Seven sixes.</think>42.</s>", "reasoning_block"),
        ("olmo3_think", TWO_TURNS, "<think>", "</think>48.</s>", "reasoning_block"),
    ],
)
def test_the_prompt_and_the_turn_are_made_to_agree(trained, name, row, prompt, target, remark):
    assert trained(row, name)[-1] == target
    assert trained.prompts[-1].endswith(prompt) and trained.remarks == {remark}


def test_reasoning_in_the_text_is_learned_where_the_template_strips_it(trained):
    row = {"messages": chat("7 x 6?", "<think>\nSeven sixes.\n</think>\n\n42.")}
    assert trained(row, "deepseek_r1_distill") == ["Seven sixes.\n</think>\n\n42.<｜end▁of▁sentence｜>"]
    assert trained.prompts[0].endswith("<think>\n") and "reasoning_lost" not in trained.remarks


def test_a_switch_that_the_user_has_set_stays(trained):
    assert trained(THOUGHT, "qwen3", chat_template_kwargs='{"enable_thinking": false}') == ["42.<|im_end|>"]
    assert trained.prompts[0].endswith("<think>\n\n</think>\n\n") and trained.remarks == {"reasoning_lost"}
    assert (
        trained(TWO_TURNS | {"chat_template_kwargs": {"enable_thinking": True}}, "glm4_7")[0] == "</think>42.<|user|>"
    )
    assert trained.prompts[0].endswith("<think>") and trained.remarks == {"reasoning_block"}


def test_a_rows_variables_override_the_runs(trained):
    low, high = '{"reasoning_effort": "low"}', {"reasoning_effort": "high", "model_identity": None}
    trained(THOUGHT, "gptoss", chat_template_kwargs=low)
    assert "Reasoning: low" in trained.prompts[0]
    for column in (high, json.dumps(high)):
        trained(THOUGHT | {"chat_template_kwargs": column}, "gptoss", chat_template_kwargs=low)
        assert "Reasoning: high" in trained.prompts[0] and "None" not in trained.prompts[0] and not trained.notices
    trained(THOUGHT | {"chat_template_kwargs": {"reasoning_efort": "high"}}, "gptoss")
    assert "no variable 'reasoning_efort'" in trained.notices
    with pytest.raises(UserError, match="sets chat_template, which is not a template's variable"):
        trained(THOUGHT | {"chat_template_kwargs": {"chat_template": "x"}}, "gptoss")


@pytest.mark.parametrize(
    "mask",
    [{"weight": 0}, {"loss": False}, {"train": "false"}, {"training": False}, {"loss_weight": 0.0}, {"masked": True}],
)
@pytest.mark.parametrize("sequences", ["per_turn", "whole"])
def test_a_turn_is_masked_in_any_common_spelling(trained, mask, sequences):
    turns = chat("7 x 6?", "48.", "Check that.", "42.")
    turns[1] |= mask
    assert trained({"messages": turns}, "qwen2_5", chat_sequences=sequences) == ["42.<|im_end|>"]
    assert "48." in trained.prompts[0] and not trained.remarks


def test_keys_that_change_nothing_are_reported(trained):
    turns = [said("user", "a", name="Ann", loss_weight=0), said("assistant", "b", learn=False, weight=1.0)]
    assert trained({"messages": turns}, "qwen2_5") == ["b<|im_end|>"]
    assert trained.remarks == {"unused_key:name", "unused_key:learn"}
    trained({"messages": turns}, tiny.tokenizer(template=tiny.CHATML.replace("m.role }}", "m.role }}{{ m.name }}")))
    assert "unused_key:name" not in trained.remarks
    with pytest.raises(UserError, match="'train' is 'maybe', not true, false or a number"):
        trained({"messages": [turns[0], said("assistant", "b", train="maybe")]}, "qwen2_5")


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content", "thinking", "thought"])
def test_reasoning_under_any_key_is_learned(trained, key):
    row = {"messages": [said("user", "a"), said("assistant", "b", **{key: "Hm."})]}
    assert "Hm." in trained(row, "qwen3")[0] and not trained.remarks
    assert trained(row, "qwen2_5") == ["<think>\nHm.\n</think>\n\nb<|im_end|>"]
    assert trained.remarks == {"reasoning_as_text"}


@pytest.mark.parametrize(
    ("keys", "is_reported"),
    [({"thinking": "Two."}, True), ({"content": "<think>Two.</think>b"}, True), ({"thinking": "One."}, False)],
)
def test_reasoning_in_two_places_is_reported_unless_it_is_a_copy(trained, keys, is_reported):
    trained({"messages": [said("user", "a"), said("assistant", "b", reasoning="One.") | keys]}, "qwen3")
    assert ("two_reasonings" in trained.remarks) == is_reported


def test_a_quoted_boolean_among_the_variables_is_reported(trained):
    trained(THOUGHT, "qwen3", chat_template_kwargs='{"enable_thinking": "false"}')
    assert "sets 'enable_thinking' to text for 1 row" in trained.notices


def test_a_chat_whose_turns_are_all_masked_is_dropped_as_such(load):
    rows = [TWO_TURNS, {"messages": [said("user", "a"), said("assistant", "b", weight=0)]}]
    assert list(load(rows).pool.parts[0].counts.dropped) == ["all_masked"]


def test_a_syntax_error_in_the_template_names_its_line(load):
    with pytest.raises(UserError, match="not valid Jinja, at line 2"):
        load([TWO_TURNS], tokenizer=tiny.tokenizer(template="{{ bos_token }}\n{% for m in messages %}"))


@pytest.mark.parametrize(("role", "weight"), [("assistant", -1), ("assistant", 0.1), ("assistant", 2), ("user", 1)])
def test_a_weight_that_cannot_be_applied_is_refused(trained, role, weight):
    turns = [turn | {"weight": weight} if turn["role"] == role else turn for turn in chat("a", "b")]
    with pytest.raises(UserError, match=f"row 0.*'weight': {weight}, but"):
        trained({"messages": turns}, "qwen2_5")


@pytest.mark.parametrize("name", ["gptoss", "llama3_1", "gemma3"])
def test_parallel_calls_follow_one_another_where_the_template_has_no_place_for_them(trained, name):
    question, calls, first, second, answer = agent_round(1, calls=2, reasoning=False)
    targets = trained({"messages": [question, calls, second, first, answer], "tools": TOOLS}, name)
    assert [("Port10" in text, "Port11" in text) for text in targets] == [(True, False), (False, True), (False, False)]
    assert first["content"] in trained.prompts[1] and second["content"] not in trained.prompts[1]
    assert not trained.corpus.served_template.wrong


def test_of_parallel_calls_without_results_such_a_template_learns_the_first(trained):
    [target] = trained({"messages": agent_round(1, calls=2)[:2], "tools": TOOLS}, "llama3_1")
    assert "Port10" in target and "Port11" not in target and "first_call_only" in trained.remarks


def test_a_block_that_the_prompt_opens_after_a_result_is_closed(trained):
    _, answer = trained({"messages": agent_round(1), "tools": TOOLS}, "diffusion_gemma")
    assert trained.prompts[1].endswith("<|channel>thought\n") and answer.startswith("Thought 1b.\n<channel|>")


ONE_RESULT_MISSING = {"messages": [turn for index, turn in enumerate(agent_round(1, calls=2)) if index != 3]}


def test_a_call_that_the_template_drops_is_refused_and_a_dropped_system_message_is_reported(trained):
    with pytest.raises(UserError, match="leaves out a tool call"):
        trained(ONE_RESULT_MISSING, "gptoss")
    trained({"messages": [*chat("a", "b"), said("system", "Be brief."), *chat("c", "d")]}, "gptoss")
    assert trained.remarks == {"prompt_stripped"}


def test_a_limit_of_the_template_is_not_blamed_on_the_row(trained):
    with pytest.raises(UserError, match=r"single tool-calls.*The limit is the template's") as error:
        trained(ONE_RESULT_MISSING, "llama3_1")
    assert "Fix" not in str(error.value)


def test_arguments_are_json_text_for_a_template_that_needs_that(trained):
    assert 'tide_at<｜tool▁sep｜>{"port": "Port10"}<｜tool▁call▁end｜>' in trained(ONE_CALL, "deepseekv3_v5")[0]


def test_null_arguments_are_reported(trained):
    trained(
        {"messages": [said("user", "a"), said("assistant", "", tool_calls=[call(1, port="Cork", bay=None)])]}, "qwen3"
    )
    assert trained.remarks == {"null_arguments"}


@pytest.mark.parametrize("where", ["arguments", "schema", "reasoning"])
def test_special_strings_are_reported_wherever_they_are(trained, where):
    text = {where: "a <|im_start|> b"}
    turn = said("assistant", "", tool_calls=[call(1, port=text.get("arguments", "a"))], thinking=text.get("reasoning"))
    tools = [{"name": "tide_at", "description": text.get("schema", "a")}]
    trained({"messages": [said("user", "a"), turn], "tools": tools}, "qwen3")
    assert trained.remarks == {"special_strings"}


def test_typed_parts_equal_keys(trained):
    def parts(*pairs):
        return [{"type": kind, "value": value} for kind, value in pairs]

    typed = [
        said("user", parts(("text", "GIVEN question 1")), loss_weight=0.0),
        said(
            "assistant",
            parts(("reasoning", "Thought 1a."), ("tool_call", json.dumps(call(2, port="Port10")["function"]))),
        ),
        said("tool", parts(("text", "GIVEN result abcdefgh2"))),
        said("assistant", parts(("reasoning", "Thought 1b."), ("text", "Answer 1.")), loss_weight=1.0),
    ]
    expected = trained({"messages": agent_round(1), "tools": TOOLS}, "qwen3"), trained.prompts
    assert (trained({"messages": typed, "tools": json.dumps(TOOLS)}, "qwen3"), trained.prompts) == expected
    assert not trained.notices


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_5_think"])
@pytest.mark.parametrize("opening", [[], [said("system", "Be kind.")]])
def test_a_greeting_that_opens_the_chat_is_learned(trained, name, opening):
    targets = trained({"messages": [*opening, said("assistant", "Hello!"), *chat("a", "b")]}, name)
    assert targets[0] == "Hello!<|im_end|>" and len(targets) == 2


def test_an_indented_answer_follows_the_prompts_own_tokens(load):
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.train_from_iterator(["\n    a"] * 9, tiny.trainer())
    turns = chat("a", "    a", "b", "c")
    assert "ĊĠĠĠ" in tokenizer.tokenize(tokenizer.apply_chat_template(turns, tokenize=False))
    found = turns_of(load([{"messages": turns}], tokenizer=tokenizer).pool[0])
    served = [tokenizer.apply_chat_template(turns[:end], add_generation_prompt=True)["input_ids"] for end in (1, 3)]
    assert [prompt for prompt, _ in found] == served
    assert [tokenizer.decode(target) for _, target in found] == ["    a<|im_end|>", "c<|im_end|>"]


def test_a_tokenizer_that_appends_eos_leaves_none_after_the_prompt(shown):
    tokenizer = tiny.tokenizer(bos=True)
    tokens = [("<s>", 1), ("</s>", 2)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=tokens)
    rows = [{"prompt": "the cat", "completion": " sees"}]
    assert shown(rows, tokenizer=tokenizer) == ["<s>the cat⟦ sees</s>⟧"]
    assert shown(rows, tokenizer=tokenizer, pipeline=FirstRelease) == ["<s>the cat</s>⟦ sees</s>⟧"]


def test_strings_on_a_chat_model_get_a_notice(trained):
    trained({"prompt": "a", "completion": "b"}, "qwen3")
    assert "--apply_chat_template" in trained.notices
    for row, tokenizer in (
        ({"text": "a b"}, "qwen3"),
        ({"prompt": "a", "completion": "b"}, tiny.tokenizer(template=None)),
    ):
        trained(row, tokenizer)
        assert not trained.notices


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3"])
def test_truncation_keeps_whole_turns(trained, name):
    row = {"messages": chat("a", "one", "b", "two", "c", "x" * 400, "d", "four")}
    whole = trained(row, name)
    assert trained(row, name, max_length=300) == whole[:2] and trained.remarks == {"turns_dropped"}
    assert all(one.loss_mask[-1] for one in trained.corpus.pool[0].sequences)
    [cut] = trained({"messages": row["messages"][4:]}, name, max_length=300)
    assert cut.endswith("xx") and trained.remarks >= {"answer_cut"}


def test_a_long_prompt_loses_its_oldest_exchanges_and_keeps_its_system_message(trained):
    prompt = [said("system", "Be kind."), *chat("x" * 90, "one", "y" * 20, "two", "z")]
    trained({"prompt": prompt, "chosen": "yes", "rejected": "no"}, "qwen2_5", max_prompt_length=90)
    kept = templates.tokenizer("qwen2_5").apply_chat_template(
        [prompt[0], *prompt[3:]], tokenize=False, add_generation_prompt=True
    )
    assert trained.prompts == [kept] and trained.remarks == {"prompt_cut"}


@pytest.mark.parametrize("name", ["qwen3", "gptoss"])
def test_a_reward_model_reads_each_side_as_one_whole_conversation(load, name):
    tokenizer, turns = templates.tokenizer(name), AGENT["messages"]
    row = {"prompt": turns[:1], "chosen": turns[1:], "rejected": turns[1:4], "tools": TOOLS}
    sequences = load([row], tokenizer=tokenizer, objective="reward").pool[0].sequences
    expected = [tokenizer.apply_chat_template(side, tools=TOOLS)["input_ids"] for side in (turns, turns[:4])]
    assert [sequence.input_ids.tolist() for sequence in sequences] == expected


def test_a_preprocessor_may_return_a_list(load, shown, tmp_path):
    (tmp_path / "mine.py").write_text("def each(row):\n    return [{'text': text} for text in row['texts']]")
    rows, options = (
        [{"texts": ["a b", "c d"]}, {"texts": []}, {"texts": ["e f"]}],
        {"preprocessor": f"{tmp_path}/mine.py:each"},
    )
    assert shown(rows, **options) == ["a⟦ b</s>⟧", "c⟦ d</s>⟧", "e⟦ f</s>⟧"]
    pool = load(rows, **options).pool
    assert pool.column("row").tolist() == [0, 0, 2] and pool.parts[0].counts.dropped["filtered"].rows == [1]
    assert (
        str(load([{"texts": ["a <s> b", "c <s> d"]}], **options).pool.parts[0].counts.remarks["special_strings"])
        == "row 0"
    )


ORDINARY = ["qwen2_5", "llama3_1", "gemma3", "phi3", "smollm2", "mistral_large_4", "lfm2", "qwen3_instruct_2507"]


@pytest.mark.parametrize("style", ["bytes", "pieces"])
@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_templates_give_the_tokens_of_the_first_release(load, name, style):
    tokenizer = templates.tokenizer(name, style)
    rows = [{"messages": chat("the cat", "yes", "a dog", "no", "a bird")[:count]} for count in (2, 4, 5)]
    new, old = (load(rows, tokenizer=tokenizer, pipeline=pipeline) for pipeline in (Pipeline, FirstRelease))
    assert new.digests(new.train).tolist() == old.digests(old.train).tolist()


@pytest.mark.parametrize("name", [*ORDINARY, "glm4_7", "gemma4", "cohere2", "inkling"])
def test_renderings_do_not_grow_with_the_number_of_turns(name, monkeypatch):
    """Rendering, or tokenizing, each turn's prompt would make the characters grow with the square of the turns."""
    tokenizer, render, characters = templates.tokenizer(name), ChatTemplate.render, []

    def counted(*args, **kwargs):
        characters.append(len(text := render(*args, **kwargs)))
        return text

    monkeypatch.setattr(ChatTemplate, "render", counted)
    totals = []
    for rounds in (10, 40):
        encoder, turns = Encoder(tokenizer), []
        for number in range(rounds):
            turns += agent_round(number % 4, reasoning=False) + chat("a", "Ends in a newline.\n")
        assert encoder.chat
        characters.clear()
        [[answer]] = encoder.encode([encoder.render(parse_row({"messages": turns, "tools": TOOLS}, "no strings"))])
        assert [len(sequence.spans) for sequence in answer] == [3 * rounds]
        totals.append(sum(characters))
    assert totals[1] < 5 * totals[0]


TEXTS = st.sampled_from(["a", "the cat", " a ", "\n\nyes\n", "    no", "assistant", "<think>x</think>\n\ny", "user\n"])


@st.composite
def conversations(draw):
    turns = [said("system", draw(TEXTS))] * draw(st.integers(0, 1))
    for _ in range(draw(st.integers(1, 4))):
        turns.append(said("user", draw(TEXTS)))
        for calls in [*draw(st.lists(st.integers(1, 2), max_size=2)), 0]:
            made = [call(index, port="a") for index in range(calls)]
            keys = draw(st.sampled_from([{}, {}, {"reasoning_content": "Hm."}, {"weight": 0}]))
            content = "" if calls and draw(st.booleans()) else draw(TEXTS)
            turns.append(said("assistant", content, **keys, **({"tool_calls": made} if calls else {})))
            turns += [said("tool", draw(TEXTS), tool_call_id=one["id"]) for one in made]
    return turns


@pytest.mark.parametrize("style", [pytest.param("bytes", marks=pytest.mark.slow), "pieces"])
@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "glm4_7", "gemma4", "mistral_large_4", "nemotron_3_nano", "llama3"]
)
def test_the_shortcuts_give_what_rendering_and_tokenizing_each_turn_does(name, style):
    tokenizer = templates.tokenizer(name, style)
    encoder = Encoder(tokenizer, ChatRules())
    per_turn: PerTurnChats = encoder.chat.per_turn

    @settings(max_examples=25)
    @given(conversations())
    def check(turns):
        parsed = parse_row({"messages": turns, "tools": TOOLS}, "no strings")
        conversation = encoder.chat.conversation(parsed.answers[0], parsed, set())
        learned = [
            i for i, turn in enumerate(conversation.turns) if turn["role"] == "assistant" and "weight" not in turn
        ]
        served = [
            per_turn.served.render(request.applied_to(conversation), index)
            for request in per_turn.requests.of(conversation, learned)
            for index in request.learn
        ]
        [[answer]] = encoder.encode([encoder.render(parsed)])
        found = [(ids[:start].tolist(), ids[:end].tolist()) for ids, spans in answer for start, end in spans]
        assert len(found) == len(served)
        for (prompt, whole), turn in zip(found, served, strict=True):
            assert prompt == encoder.text.bare([turn.text[: turn.start]])[0]
            assert tokenizer.decode(whole) == tokenizer.decode(encoder.text.bare([turn.text[: turn.end]])[0])

    check()
