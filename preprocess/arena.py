"""Chatbot Arena's votes: two answers or conversations, and the `winner`."""

from . import completion, pairs
from .fields import BadRow, Dropped, Format, Row, required, text


def convert(row: Row) -> Row:
    """Make a prompt, a chosen answer and a rejected answer of the row. A tie is dropped."""
    winner = text(row, "winner").strip().lower().removeprefix("model_").removeprefix("response_")
    if winner.startswith(("tie", "both")):
        raise Dropped("tie")
    if winner not in ("a", "b"):
        raise BadRow(f"field 'winner' is {winner!r:.40}, not model_a, model_b or tie")
    chosen, rejected = (required(row, f"response_{side}") for side in ("ab" if winner == "a" else "ba"))
    return pairs.convert(row | {"chosen": chosen, "rejected": rejected})


FORMAT = Format(
    "arena",
    convert,
    required={"response_a": ("conversation_a", "answer_a"), "response_b": ("conversation_b", "answer_b"), "winner": ()},
    optional={"prompt": completion.PROMPT},
    since=2,
)
