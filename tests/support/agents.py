"""Tiny models that call tools, by following a script in the format of a real chat template."""

import json

import torch
from transformers.utils import get_json_schema

from bench import scripted
from tests.episodes import worlds
from tests.support import templates, tiny

END = "<|im_end|>"
_CALL = '{"name": "%s", "arguments": {"key": "'


def script(has_tags, thinks):
    """A turn has a few words, and then an answer, a call, a call of an unknown tool, or a malformed call."""
    opening, closing = ("<tool_call>", "</tool_call>") if has_tags else ("Calling:\n", END)
    starts = ["Hmm.", "Well."]
    steps = {
        "\n": ["<think>"] if thinks else starts,
        "<think>": ["\nLet me see.\n", "\nWho knows?\n"],
        "\nLet me see.\n": ["</think>"],
        "\nWho knows?\n": ["</think>"],
        "</think>": ["\n\nHmm.", "\n\nWell."],
        "Done.": [END],
        opening: [_CALL % "look_up", _CALL % "look_up" + "K", _CALL % "absent", '{"name": oops'],
        '{"name": oops': [closing],
        'red"}}': [closing],
        'blue"}}': [closing],
    }
    for start in (*starts, "\n\nHmm.", "\n\nWell."):
        steps[start] = ["Done.", opening]
    for call in steps[opening][:3]:
        steps[call] = ['red"}}', 'blue"}}']
    if has_tags:
        steps[closing] = [END]
    return steps


def save(folder, template="chatml", family="qwen3", **changes):
    """With ChatML, which knows no tools, a call is a line of JSON. With Qwen3's template, the model also reasons."""
    tokenizer = tiny.tokenizer() if template == "chatml" else templates.tokenizer(template)
    steps = script(has_tags=template != "chatml", thinks=template == "qwen3")
    scripted.add_pieces(tokenizer, steps)
    # The tiny tokenizer would spell the tools' part of the prompt in a thousand tokens.
    schema = get_json_schema(worlds.look_up)
    preamble = tokenizer.apply_chat_template(templates.chat("a"), tools=[schema], tokenize=False).splitlines()
    long_lines = [line for line in preamble if len(line) > 40 and "<|im_" not in line]
    tokenizer.add_tokens([*long_lines, json.dumps([schema["function"]])])
    model = tiny.model(family, vocabulary=len(tokenizer), tie_word_embeddings=False, **changes)
    with torch.no_grad():
        scripted.follow(model, tokenizer, steps)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def episodes(run, step, prefix=""):
    return [json.loads(line) for line in (run / "rollouts" / f"{prefix}step_{step}.jsonl").read_text().splitlines()]


def sampled_logps(model, episode, temperature=1.0):
    """The log-probs of an episode's labelled tokens, one sequence at a time through the model's own forward."""
    parts = []
    for sequence in episode["sequences"]:
        ids, labels = torch.tensor(sequence["input_ids"]), torch.tensor(sequence["labels"])
        logps = (model(input_ids=ids[None], use_cache=False).logits[0, :-1] / temperature).log_softmax(-1)
        parts.append(logps.gather(1, ids[1:, None])[:, 0][labels[1:] != -100])
    return torch.cat(parts)
