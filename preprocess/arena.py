"""Chatbot Arena's votes: two answers or conversations, and the winner."""

import contextlib
import json
from dataclasses import replace

from . import completion, pairs
from .fields import BadRow, Dropped, Format, Row, required, text, zero_or_one


def _texts(value: object) -> list[str] | None:
    """The Kaggle edition has a JSON list with one text for each round."""
    with contextlib.suppress(ValueError, RecursionError):
        texts = json.loads(value) if isinstance(value, str) and value.startswith("[") else value
        if isinstance(texts, list) and texts and all(isinstance(one, str | None) for one in texts):
            return [one or "" for one in texts]
    return None


def _side(row: Row, name: str) -> object:
    answer = required(row, name)
    if not ((questions := _texts(row.get("prompt"))) and (answers := _texts(answer))):
        return answer
    if len(questions) != len(answers):
        raise BadRow(f"field '{name}' has {len(answers)} answers to {len(questions)} prompts")
    rounds = (zip(("user", "assistant"), said, strict=True) for said in zip(questions, answers, strict=True))
    return [{"role": role, "content": content} for turns in rounds for role, content in turns]


def convert(row: Row) -> Row:
    """Make a prompt, a chosen answer and a rejected answer of the row. A tie is dropped."""
    winner = text(row, "winner").strip().lower().removeprefix("model_").removeprefix("response_")
    if winner.startswith(("tie", "both")):
        raise Dropped("tie")
    if winner not in ("a", "b"):
        raise BadRow(f"field 'winner' is {winner!r:.40}, not model_a, model_b or tie")
    chosen, rejected = (_side(row, f"response_{side}") for side in ("ab" if winner == "a" else "ba"))
    pair = {"chosen": chosen, "rejected": rejected}
    return pairs.convert(pair if _texts(row.get("prompt")) and isinstance(chosen, list) else row | pair)


def convert_votes(row: Row) -> Row:
    """The same, with a column of 0 or 1 for each side."""
    winners = [side for side in "ab" if zero_or_one(row, f"winner_model_{side}")]
    return convert(row | {"winner": winners[0] if len(winners) == 1 else "tie"})


_SIDES = {"response_a": ("conversation_a", "answer_a"), "response_b": ("conversation_b", "answer_b")}
FORMAT = Format("arena", convert, {**_SIDES, "winner": ()}, {"prompt": completion.PROMPT})
VOTES = replace(
    FORMAT, name="arena_votes", convert=convert_votes, required={**_SIDES, "winner_model_a": (), "winner_model_b": ()}
)
