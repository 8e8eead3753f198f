"""`chosen` and `rejected`, after a prompt or a conversation, or with the prompt repeated inside both."""

import os
import re
from dataclasses import replace

from . import completion
from .fields import BadRow, Format, Message, Row, required
from .shapes import as_turns
from .turns import messages, text_or_messages, with_system

SIDES = {"chosen": ("chosen_response", "response_chosen"), "rejected": ("rejected_response", "response_rejected")}
_NOUNS = ("messages", "conversation", "conversations", "answer", "completion", "output", "text")
MORE_SIDES = {
    # The Stack Exchange pairs call the better answer j and the worse one k.
    "chosen": (*SIDES["chosen"], *(f"chosen_{noun}" for noun in _NOUNS), "response_j"),
    "rejected": (*SIDES["rejected"], *(f"rejected_{noun}" for noun in _NOUNS), "response_k"),
}
_HH_ANSWER = "\n\nAssistant:"
_MOST_WORDS_BY_CHANCE = 2
"""Both answers may begin with a prompt of this many words without being meant to repeat it."""


def _split_transcripts(chosen: str, rejected: str) -> Row:
    """Anthropic's HH splits at the last assistant marker that both share; other text, at the last shared word."""
    shared = os.path.commonprefix([chosen, rejected])
    if _HH_ANSWER in shared:
        prompt_end = shared.rindex(_HH_ANSWER) + len(_HH_ANSWER)
    else:
        prompt_end = max((space.start() for space in re.finditer(r"\s+", shared)), default=0)
    if prompt_end == 0 and chosen != rejected:
        raise BadRow("field 'prompt' is missing, and 'chosen' and 'rejected' do not begin with the same prompt")
    return {"prompt": chosen[:prompt_end], "chosen": chosen[prompt_end:], "rejected": rejected[prompt_end:]}


def _split_conversations(chosen: list[Message], rejected: list[Message], row: Row) -> Row:
    # Each side keeps at least its last turn as the answer.
    most_shared = min(len(chosen), len(rejected)) - 1
    prompt_end = 0
    while prompt_end < most_shared and chosen[prompt_end] == rejected[prompt_end]:
        prompt_end += 1
    if prompt_end == 0:
        raise BadRow("fields 'chosen' and 'rejected' are conversations that do not begin with the same turn")
    prompt = chosen[:prompt_end]
    given = text_or_messages(row.get("prompt") or "", "prompt")
    if isinstance(given, list) and given != prompt:
        # The prompt column may hold turns that the sides do not repeat, such as a system turn.
        earlier = [turn for turn in given if turn not in prompt]
        prompt = earlier + prompt
    return {"prompt": with_system(prompt, row), "chosen": chosen[prompt_end:], "rejected": rejected[prompt_end:]}


def _conversation(row: Row) -> list[Message]:
    turns = with_system(messages(row["conversations"], "conversations"), row)
    if row.get("prompt") and turns and turns[-1]["role"] == "assistant":  # The question follows a history.
        question = text_or_messages(row["prompt"], "prompt")
        turns += as_turns(question, "user")
    return turns


def _both_repeat(prompt: object, chosen: str, rejected: str) -> bool:
    if not isinstance(prompt, str) or len(prompt.split()) <= _MOST_WORDS_BY_CHANCE:
        return False
    return chosen.startswith(prompt) and rejected.startswith(prompt)


def convert(row: Row) -> Row:
    """Make a prompt, a chosen answer and a rejected answer of the row, wherever it keeps its prompt."""
    chosen = text_or_messages(required(row, "chosen"), "chosen")
    rejected = text_or_messages(required(row, "rejected"), "rejected")
    pair: Row = {"chosen": chosen, "rejected": rejected, "tools": row.get("tools")}
    if isinstance(chosen, list) and isinstance(rejected, list) and chosen[0]["role"] != "assistant":
        return pair | _split_conversations(chosen, rejected, row)
    if row.get("conversations"):
        return pair | {"prompt": _conversation(row)}
    if isinstance(chosen, str) and isinstance(rejected, str):
        shared = os.path.commonprefix([chosen, rejected])
        are_transcripts = _HH_ANSWER in shared and chosen.lstrip().startswith("Human:")
        if are_transcripts or "prompt" not in row:
            pair |= _split_transcripts(chosen, rejected)
            return pair | {"prompt": completion.prompt(row | {"prompt": pair["prompt"]})}
        if _both_repeat(row["prompt"], chosen, rejected):
            pair["chosen"] = chosen.removeprefix(row["prompt"])
            pair["rejected"] = rejected.removeprefix(row["prompt"])
    return pair | {"prompt": completion.prompt(row)}


FORMAT = Format(
    "pairs",
    convert,
    required=SIDES,
    optional={"prompt": completion.PROMPT, "conversations": ("messages", "conversation"), **completion.OPTIONAL},
)
# These spellings have a later tier, so that a file with both `chosen` and `chosen_messages` is not ambiguous.
RESPELLED = replace(FORMAT, name="respelled_pairs", required=MORE_SIDES)
