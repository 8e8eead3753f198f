"""Every chat template in trl: each turn follows its serving prompt, teaches only the assistant's text, and stops."""

import json
import re

import pytest

from tests.support import templates
from tests.support.templates import TOOLS, agent_round, chat, said, turns_of
from zerotune.data.served_template import with_template

# The tokens that each family's servers stop at. No generation config is given, so zerotune must find them itself.
STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],
    "diffusion_gemma": ["<turn|>", "<|tool_response>"],
    "gemma4": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "idefics": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama3": ["<|eot_id|>", "<|eom_id|>"],
    "llava": ["</s>"],
    "mistral": ["</s>"],
    "muse": ["<|eot|>"],
    "olmo3": ["</s>", "<|im_end|>"],
    "phi3": ["<|end|>"],
    "phi4_mini": ["<|end|>"],
    "smolvlm": ["<end_of_utterance>"],
    "": ["<|im_end|>"],
}
# Llama 3's format has no text beside a call, and these two of Gemma 4 never write reasoning.
WITHOUT_A_PLACE = ("llama3_1", "llama3_2", "gemma4_v2", "gemma4_v6")
SYSTEM = [said("system", "GIVEN system")]
PLAIN = chat("GIVEN one", "Answer 1.", "GIVEN two", "Answer 2.", "GIVEN three", "Answer 3.")
ROWS = {
    "plain": {"messages": SYSTEM + PLAIN},
    "pair": {"prompt": PLAIN[:3], "chosen": [said("assistant", "Good.")], "rejected": [said("assistant", "Bad.")]},
    "agent": {"messages": SYSTEM + agent_round(1, calls=2) + agent_round(2), "tools": TOOLS},
    "single calls": {"messages": agent_round(1, reasoning=False) + agent_round(2, reasoning=False), "tools": TOOLS},
}


def rendered(tokenizer, turns, tools, **kwargs):
    """As transformers renders it, in the first form of the messages that the template takes. None if it takes none."""

    def with_text_arguments(turn):
        calls = [
            one | {"function": one["function"] | {"arguments": json.dumps(one["function"]["arguments"])}}
            for one in turn.get("tool_calls", [])
            if isinstance(one["function"]["arguments"], dict)
        ]
        return turn | {"tool_calls": calls} if calls else turn

    with_parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
    for form in (turns, list(map(with_text_arguments, turns)), with_parts):
        try:
            text = tokenizer.apply_chat_template(form, tools=tools or None, tokenize=False, **kwargs)
        except Exception:
            continue
        if "GIVEN" in text:
            return text
    return None


def serving_prompts(tokenizer, turns, tools):
    switches = [{}, *({name: value} for name in ("enable_thinking", "thinking") for value in (True, False))]
    for switch in switches:
        if text := rendered(tokenizer, turns, tools, add_generation_prompt=True, **switch):
            yield tokenizer(text, add_special_tokens=False)["input_ids"]


def check_side(corpus, tokenizer, stops, turns, first, tools, may_lose, side=""):
    """The oracle is transformers with the template of the export, which is given the row as it is."""
    remarks = set(corpus.pool.parts[0].counts.remarks)
    served = corpus.served_template
    assert not served.wrong and served.source.endswith(tokenizer.chat_template)
    if not remarks and not tools:
        assert served.source == tokenizer.chat_template
    exported = with_template(tokenizer, served.source)
    if "calls_in_sequence" in remarks:
        turns = corpus.pipeline.encoder.chat.adaptation.with_calls_in_sequence(turns)
    wanted = [index for index in range(first, len(turns)) if turns[index]["role"] == "assistant"]
    found = turns_of(corpus.pool[0], side)
    assert len(found) == len(wanted)
    for index, (prompt, target) in zip(wanted, found, strict=True):
        turn, text = turns[index], tokenizer.decode(target)
        assert prompt in serving_prompts(exported, turns[:index], tools), tokenizer.decode(prompt)
        assert "GIVEN" not in text and turn["content"] in text
        tokens = tokenizer.convert_ids_to_tokens(target)
        assert [token for token in tokens if token in stops] == tokens[-1:] and tokens[-1] in corpus.stop_tokens, text
        assert not set(tokens[:-1]) & set(corpus.stop_tokens)
        assert turn.get("reasoning_content", "") in text or (may_lose and remarks & {"reasoning_lost"})
        assert all(one["function"]["arguments"]["port"] in text for one in turn.get("tool_calls", []))


def test_there_are_over_a_hundred():
    assert len([name for name in templates.NAMES if "training" not in name]) > 100


def _is_quick(name):
    """Revisions of a template, and TRL's variants with generation tags, are left to the slow set."""
    return not re.search(r"_training$|_v\d+$", name)


@pytest.mark.parametrize(
    "name", [name if _is_quick(name) else pytest.param(name, marks=pytest.mark.slow) for name in templates.NAMES]
)
def test_each_turn_is_trained_as_it_is_served(load, name):
    tokenizer, stops = templates.tokenizer(name), next(STOPS[family] for family in STOPS if name.startswith(family))
    for kind, row in ROWS.items():
        tools = row.get("tools", [])
        corpus = load([row], tokenizer=tokenizer, max_length=8192)
        if kind != "pair":
            check_side(corpus, tokenizer, stops, row["messages"], 0, tools, name.startswith(WITHOUT_A_PLACE))
        for side in ("chosen", "rejected") if kind == "pair" else ():
            check_side(corpus, tokenizer, stops, row["prompt"] + row[side], len(row["prompt"]), tools, False, side)
