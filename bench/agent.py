"""The agent workload of `bench.grpo`: a model that calls a tool in every turn, its prompts, and a check of both."""

import itertools
import json
import random
from importlib import resources
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

from bench import scripted
from bench.agent_tools import TOOLS
from zerotune.formats import Json

TURNS = 3
CHECKED = {"turns": TURNS, "tool_calls": TURNS - 1, "tool_failures": 0, "equal_rewards_share": 0}
"""The means that every step must have. No episode can exceed these turns and calls, so each one then has them.
The last turn's call is parsed but not run, and a group whose rewards are all equal could be skipped."""
_WORDS_PER_TURN = 24
_CHOICES_PER_WORD = 4
_MARGIN = 36.0
"""One stray token would stop the comparison, and a real vocabulary has many."""
_END_OF_TURN = "<|im_end|>"
_TEMPLATE = "qwen2_5.jinja"
"""TRL parses this template's tool calls, and it never rewrites the history."""


def _script() -> scripted.Script:
    """After the newline that ends a prompt come varied words, and then a call as the template spells it."""
    words = [[f" word{place:02}{choice}" for choice in range(_CHOICES_PER_WORD)] for place in range(_WORDS_PER_TURN)]
    call = [
        ["\n<tool_call>"],
        ['\n{"name": "'],
        [tool.__name__ for tool in TOOLS],
        ['", "arguments": {"shop": '],
        list("123456789"),
        ["}}\n"],
        ["</tool_call>"],
    ]
    places = [["\n"], *words, *call, [_END_OF_TURN]]
    return {piece: following for pieces, following in itertools.pairwise(places) for piece in pieces}


def write_model(name: str, folder: Path) -> PreTrainedTokenizerBase:
    """Save a scripted model with the architecture and the byte-level tokenizer of `name`, and return its tokenizer."""
    script = _script()
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.add_special_tokens({"eos_token": _END_OF_TURN})
    tokenizer.chat_template = (resources.files("trl") / "chat_templates" / _TEMPLATE).read_text()
    scripted.add_pieces(tokenizer, script)
    config = AutoConfig.from_pretrained(name)
    if config.hidden_size < len(script):
        raise SystemExit(f"--agent needs a model whose hidden size is at least {len(script)}.")
    config.tie_word_embeddings = False
    config.vocab_size = max(config.vocab_size, len(tokenizer))
    config.eos_token_id = tokenizer.eos_token_id
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    scripted.follow(model, tokenizer, script, _MARGIN)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer


def write_prompts(path: Path, tokenizer: PreTrainedTokenizerBase, count: int, system_tokens: int) -> None:
    """All prompts have the same system prompt, and questions of one length, so that TRL pads nothing."""
    rng = random.Random(0)
    rules = "".join(f"Shop {rng.randrange(100)} opens at {rng.randrange(12)} daily. " for _ in range(system_tokens))
    system = tokenizer.decode(tokenizer.encode(rules, add_special_tokens=False)[:system_tokens])
    lines = []
    for index in range(count):
        question = f"Order {index:04}: which shop has the most fruit?"
        prompt = [{"role": "system", "content": system}, {"role": "user", "content": question}]
        lines.append(json.dumps({"prompt": prompt}) + "\n")
    path.write_text("".join(lines))


def check_episodes(trainer: str, run: Json) -> None:
    """Stop the comparison if a trainer has done less work than the workload asks for."""
    for name, expected in CHECKED.items():
        if any(mean != expected for mean in run[name]):
            raise SystemExit(f"{trainer} has left the script: its steps have {name} {run[name]}, and not {expected}.")
