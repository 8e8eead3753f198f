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
    side: (*SIDES[side], *(f"{side}_{noun}" for noun in _NOUNS), *others)
    for side, others in (("chosen", ("response_j",)), ("rejected", ("response_k",)))
}
_HH_ANSWER = "\n\nAssistant:"


def _split_transcripts(chosen: str, rejected: str) -> Row:
    """Anthropic's HH splits at the last assistant marker that both share; other text, at the last shared word."""
    shared = os.path.commonprefix([chosen, rejected])
    if _HH_ANSWER in shared:
        cut = shared.rindex(_HH_ANSWER) + len(_HH_ANSWER)
    else:
        cut = max((space.start() for space in re.finditer(r"\s+", shared)), default=0)
    if cut == 0 and chosen != rejected:
        raise BadRow("field 'prompt' is missing, and 'chosen' and 'rejected' do not begin with the same prompt")
    return {"prompt": chosen[:cut], "chosen": chosen[cut:], "rejected": rejected[cut:]}


def _split_conversations(chosen: list[Message], rejected: list[Message], row: Row) -> Row:
    cut = 0
    while cut < min(len(chosen), len(rejected)) - 1 and chosen[cut] == rejected[cut]:
        cut += 1
    if cut == 0:
        raise BadRow("fields 'chosen' and 'rejected' are conversations that do not begin with the same turn")
    given = text_or_messages(row.get("prompt") or "", "prompt")
    earlier = [turn for turn in given if turn not in chosen[:cut]] if isinstance(given, list) else []
    return {"prompt": with_system(earlier + chosen[:cut], row), "chosen": chosen[cut:], "rejected": rejected[cut:]}


def _conversation(row: Row) -> list[Message]:
    turns = with_system(messages(row["conversations"], "conversations"), row)
    if row.get("prompt") and turns and turns[-1]["role"] == "assistant":  # The question follows a history.
        asked = text_or_messages(row["prompt"], "prompt")
        turns += as_turns(asked, "user")
    return turns


def convert(row: Row) -> Row:
    """Make a prompt, a chosen answer and a rejected answer of the row, wherever it keeps its prompt."""
    chosen, rejected = (text_or_messages(required(row, side), side) for side in SIDES)
    pair: Row = {"chosen": chosen, "rejected": rejected, "tools": row.get("tools")}
    if isinstance(chosen, list) and isinstance(rejected, list) and chosen[0]["role"] != "assistant":
        return pair | _split_conversations(chosen, rejected, row)
    if row.get("conversations"):
        return pair | {"prompt": _conversation(row)}
    if isinstance(chosen, str) and isinstance(rejected, str):
        repeated = _HH_ANSWER in os.path.commonprefix([chosen, rejected]) and chosen.lstrip().startswith("Human:")
        if repeated or "prompt" not in row:
            pair |= _split_transcripts(chosen, rejected)
            return pair | {"prompt": completion.prompt(row | {"prompt": pair["prompt"]})}
        asked = row["prompt"]  # Both answers may begin with a prompt of one or two words by chance.
        if (
            isinstance(asked, str)
            and len(asked.split()) > 2
            and chosen.startswith(asked)
            and rejected.startswith(asked)
        ):
            pair |= {"chosen": chosen[len(asked) :], "rejected": rejected[len(asked) :]}
    return pair | {"prompt": completion.prompt(row)}


FORMAT = Format(
    "pairs",
    convert,
    required=SIDES,
    optional={"prompt": completion.PROMPT, "conversations": ("messages", "conversation"), **completion.OPTIONAL},
)
# These spellings have a later tier, so that a file with both `chosen` and `chosen_messages` is not ambiguous.
RESPELLED = replace(FORMAT, name="respelled_pairs", required=MORE_SIDES)
