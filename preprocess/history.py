"""ms-swift's `query` and `response` after a `history` of earlier exchanges, which makes each row a conversation."""

from . import completion, pairs
from .fields import Format, Message, Row, is_blank, required
from .shapes import as_turns
from .turns import from_json, messages, text_or_messages, with_system

_ASKED = {"prompt": completion.PROMPT, "history": ("chat_history", "conversation_history")}


def _as_exchange(turn: object) -> object:
    """A [question, answer] pair as the object that `messages` reads as two turns. Anything else stays as it is."""
    if isinstance(turn, list) and len(turn) == 2:
        return {"user": turn[0], "assistant": turn[1]}
    return turn


def _prompt(row: Row) -> list[Message]:
    history = []
    if not is_blank(row.get("history")):
        history = from_json(row["history"], "history")
    if isinstance(history, list):
        history = list(map(_as_exchange, history))
    question = as_turns(text_or_messages(required(row, "prompt"), "prompt"), "user")
    return with_system(messages(history, "history") + question, row)


def convert(row: Row) -> Row:
    """Make a conversation of the row. As in ms-swift, the earlier answers are learned too."""
    answer = as_turns(text_or_messages(required(row, "completion"), "completion"), "assistant")
    return {"messages": _prompt(row) + answer, "tools": row.get("tools")}


def convert_pair(row: Row) -> Row:
    """Make a prompt, a chosen answer and a rejected answer of the row."""
    return {
        "prompt": _prompt(row),
        "tools": row.get("tools"),
        "chosen": required(row, "chosen"),
        "rejected": required(row, "rejected"),
    }


FORMAT = Format("history", convert, {**_ASKED, "completion": completion.ANSWER}, completion.OPTIONAL)
PAIRS = Format("history_pairs", convert_pair, {**_ASKED, **pairs.SIDES}, completion.OPTIONAL)
