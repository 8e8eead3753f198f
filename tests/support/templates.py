"""The real chat templates in the installed trl, each with a tokenizer that has its family's control tokens."""

import functools
import importlib.util
import itertools
import re
from pathlib import Path

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from tests.support import tiny

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
_CONTROL = re.compile(r"<[|｜][\w▁|｜]+>|<\w+\|>|</?[a-z_]+>|\[/?[A-Z_]{3,}\]")
_ROLE_TOKENS = ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]


def source(name):
    return (FOLDER / f"{name}.jinja").read_text()


@functools.cache
def _core(style):
    return tiny.tokenizer(style).backend_tokenizer.to_str()


def tokenizer(name, style="bytes"):
    """Some templates build a role's token from its parts, so those are always added."""
    core = Tokenizer.from_str(_core(style))
    core.add_special_tokens(list(dict.fromkeys([*_CONTROL.findall(source(name)), *_ROLE_TOKENS])))
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="<pad>", chat_template=source(name)
    )


def call(number, **arguments):
    return {"id": f"abcdefgh{number}", "type": "function", "function": {"name": "tide_at", "arguments": arguments}}


def said(role, content, **keys):
    return {"role": role, "content": content, **keys}


def chat(*texts):
    return [said(("user", "assistant")[index % 2], text) for index, text in enumerate(texts)]


TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "tide_at",
            "description": "GIVEN schema",
            "parameters": {
                "type": "object",
                "properties": {"port": {"type": "string", "description": "A port."}},
                "required": ["port"],
            },
        },
    }
]


def agent_round(number, calls=1, reasoning=True):
    """A question, a turn with tool calls, their results, and the answer. All that must not be learned says GIVEN."""
    made = [call(2 * number + index, port=f"Port{number}{index}") for index in range(calls)]
    thoughts = [{"reasoning_content": f"Thought {number}{letter}."} if reasoning else {} for letter in "ab"]
    return [
        said("user", f"GIVEN question {number}"),
        said("assistant", "", tool_calls=made, **thoughts[0]),
        *(said("tool", f"GIVEN result {one['id']}", tool_call_id=one["id"]) for one in made),
        said("assistant", f"Answer {number}.", **thoughts[1]),
    ]


def turns_of(example, side=""):
    """The prompt's ids and the target's ids of each turn that is learned, in the order of the sequences."""
    turns = []
    for sequence in (sequence for sequence in example.sequences if sequence.side == side):
        ids, end = sequence.input_ids.tolist(), 0
        for is_target, run in itertools.groupby(sequence.loss_mask):
            start, end = end, end + len(list(run))
            turns += [(ids[:start], ids[start:end])] * bool(is_target)
    return turns
