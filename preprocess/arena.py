"""Chatbot Arena's votes: two answers or conversations, and the winner."""

import contextlib
import json
from dataclasses import replace

from . import completion, pairs
from .fields import BadRow, Dropped, Format, Row, required, text, zero_or_one


def _texts(value: object) -> list[str] | None:
    """The Kaggle edition has a JSON list with one text for each round."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value, str) and value.startswith("["):
            value = json.loads(value)
        if isinstance(value, list) and value and all(isinstance(item, str | None) for item in value):
            return [item or "" for item in value]
    return None


def _side(row: Row, name: str) -> object:
    """One model's answer as it stands, or its whole conversation if the row lists several rounds."""
    response = required(row, name)
    questions = _texts(row.get("prompt"))
    if not questions:
        return response
    answers = _texts(response)
    if not answers:
        return response
    if len(questions) != len(answers):
        raise BadRow(f"field '{name}' has {len(answers)} answers to {len(questions)} prompts")
    turns = []
    for question, answer in zip(questions, answers, strict=True):
        turns.append({"role": "user", "content": question})
        turns.append({"role": "assistant", "content": answer})
    return turns


def convert(row: Row) -> Row:
    """Make a prompt, a chosen answer and a rejected answer of the row. A tie is dropped."""
    winner = text(row, "winner").strip().lower().removeprefix("model_").removeprefix("response_")
    if winner.startswith(("tie", "both")):
        raise Dropped("tie")
    if winner not in ("a", "b"):
        raise BadRow(f"field 'winner' is {winner!r:.40}, not model_a, model_b or tie")
    loser = "b" if winner == "a" else "a"
    pair = {"chosen": _side(row, f"response_{winner}"), "rejected": _side(row, f"response_{loser}")}
    if _texts(row.get("prompt")) and isinstance(pair["chosen"], list):
        # The conversations already hold the prompts, so the prompt column must not be put in front of them.
        return pairs.convert(pair)
    return pairs.convert(row | pair)


def convert_votes(row: Row) -> Row:
    """The same, with a column of 0 or 1 for each side."""
    winners = [side for side in "ab" if zero_or_one(row, f"winner_model_{side}")]
    winner = winners[0] if len(winners) == 1 else "tie"
    return convert(row | {"winner": winner})


_SIDES = {"response_a": ("conversation_a", "answer_a"), "response_b": ("conversation_b", "answer_b")}
FORMAT = Format("arena", convert, {**_SIDES, "winner": ()}, {"prompt": completion.PROMPT})
VOTES = replace(
    FORMAT, name="arena_votes", convert=convert_votes, required={**_SIDES, "winner_model_a": (), "winner_model_b": ()}
)
