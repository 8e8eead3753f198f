"""A prompt with a list of answers that are rated or ranked, as in UltraFeedback, Nectar and distilabel's output."""

import re
from typing import Any

from . import completion, rated
from .fields import BadRow, Format, Message, Prompt, Row, as_number, is_blank, optional_text, required
from .turns import from_json, is_message

_ANSWER = ("response", "answer", "completion", "text", "output", "content", "generation")
_RATING = ("rating", *rated.RATING, "pm_score")


def _list(row: Row, name: str) -> list[Any]:
    if not isinstance(value := from_json(required(row, name), name), list):
        raise BadRow(f"field '{name}' is not a list")
    return value


def _own_rating(answer: object) -> object:
    if isinstance(answer, dict) and (key := next((key for key in (*_RATING, "rank") if key in answer), None)):
        return -as_number(answer[key], "answers") if key == "rank" and not is_blank(answer[key]) else answer[key]
    return None


def _ratings(row: Row, answers: list[Any]) -> list[object]:
    """A higher rating is better, so a rank counts as its negative."""
    if not is_blank(row.get("ratings")):
        return _list(row, "ratings")
    if not is_blank(row.get("ranks")):
        return [-as_number(rank, "ranks") for rank in _list(row, "ranks")]
    if all(rating is None for rating in map(_own_rating, answers)) and answers:
        raise BadRow(
            "field 'answers' has no ratings or ranks. Name a list of them with --columns ratings=COLUMN or "
            "ranks=COLUMN, or if the best answer comes first, pass --columns ranked_answers=COLUMN"
        )
    return list(map(_own_rating, answers))


def _text(answer: object) -> object:
    if isinstance(answer, dict) and is_message(answer):
        return {key: value for key, value in answer.items() if key not in (*_RATING, "rank")}
    return next((answer[key] for key in _ANSWER if key in answer), answer) if isinstance(answer, dict) else answer


def _prompt(row: Row) -> str | list[Message]:
    """Nectar writes a conversation as Anthropic's HH does. Under a chat template, it becomes its turns."""
    written = row.get("prompt")
    if not (isinstance(written, str) and re.fullmatch(r"(?s)\s*Human:.*\n\nAssistant:\s*", written)):
        return completion.prompt(row)
    _, *parts = re.split(r"(?:^\s*|\n\n)(Human|Assistant):", written)
    roles = {"Human": "user", "Assistant": "assistant"}
    turns = [
        {"role": roles[who], "content": said.strip()} for who, said in zip(parts[:-2:2], parts[1:-2:2], strict=True)
    ]
    return Prompt.of(written, turns, optional_text(row, "system"))


def convert(row: Row) -> list[Row]:
    """A prompt, a completion and a rating for each answer that has a rating."""
    answers, shared = _list(row, "answers"), {"prompt": _prompt(row), "tools": row.get("tools")}
    if len(ratings := _ratings(row, answers)) != len(answers):
        raise BadRow(f"field 'answers' has {len(answers)} answers, and there are {len(ratings)} ratings")
    return [
        shared | {"completion": _text(answer), "rating": as_number(rating, "ratings")}
        for answer, rating in zip(answers, ratings, strict=True)
        if not is_blank(rating)
    ]


def convert_ranked(row: Row) -> list[Row]:
    """The same for answers that stand in the order of their ranks."""
    answers = _list(row, "ranked_answers")
    return convert(row | {"answers": answers, "ranks": list(range(1, len(answers) + 1))})


_PROMPT = {"prompt": (*completion.PROMPT, "messages")}
_NUMBERS = {"ratings": ("scores", "rewards"), "ranks": ()}
_LISTS = ("responses", "completions", "generations", "outputs", "candidates")
FORMAT = Format("rated_list", convert, {**_PROMPT, "answers": _LISTS}, _NUMBERS | completion.OPTIONAL)
RANKED = Format(
    "ranked_list",
    convert_ranked,
    {**_PROMPT, "ranked_answers": tuple(f"ranked_{name}" for name in _LISTS)},
    completion.OPTIONAL,
)
