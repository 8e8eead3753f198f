"""A prompt with a list of answers that are rated or ranked, as in UltraFeedback, Nectar and distilabel's output."""

import re
from typing import Any

from . import completion, rated
from .fields import BadRow, Format, Message, Prompt, Row, as_number, is_blank, optional_text, required
from .turns import from_json, is_message

_ANSWER = ("response", "answer", "completion", "text", "output", "content", "generation")
_RATING = ("rating", *rated.RATING, "pm_score")


def _list(row: Row, name: str) -> list[Any]:
    value = from_json(required(row, name), name)
    if not isinstance(value, list):
        raise BadRow(f"field '{name}' is not a list")
    return value


def _inline_rating(answer: object) -> object:
    """The rating that an answer carries among its own keys, or None."""
    if not isinstance(answer, dict):
        return None
    for key in _RATING:
        if key in answer:
            return answer[key]
    rank = answer.get("rank")
    if is_blank(rank):
        return rank
    return -as_number(rank, "answers")


def _ratings(row: Row, answers: list[Any]) -> list[object]:
    """A higher rating is better, so a rank counts as its negative."""
    if not is_blank(row.get("ratings")):
        return _list(row, "ratings")
    if not is_blank(row.get("ranks")):
        return [-as_number(rank, "ranks") for rank in _list(row, "ranks")]
    ratings = list(map(_inline_rating, answers))
    if answers and all(rating is None for rating in ratings):
        raise BadRow(
            "field 'answers' has no ratings or ranks. Name a list of them with --columns ratings=COLUMN or "
            "ranks=COLUMN, or if the best answer comes first, pass --columns ranked_answers=COLUMN"
        )
    return ratings


def _text(answer: object) -> object:
    """An entry of the list without its rating: a message, or whatever one of the usual keys holds."""
    if not isinstance(answer, dict):
        return answer
    if is_message(answer):
        return {key: value for key, value in answer.items() if key not in (*_RATING, "rank")}
    for key in _ANSWER:
        if key in answer:
            return answer[key]
    return answer


def _prompt(row: Row) -> str | list[Message]:
    """Nectar writes a conversation as Anthropic's HH does. Under a chat template, it becomes its turns."""
    written = row.get("prompt")
    if not (isinstance(written, str) and re.fullmatch(r"(?s)\s*Human:.*\n\nAssistant:\s*", written)):
        return completion.prompt(row)
    # Speakers and texts alternate. The first piece is empty, and the last two are the open "Assistant:" turn.
    pieces = re.split(r"(?:^\s*|\n\n)(Human|Assistant):", written)[1:-2]
    roles = {"Human": "user", "Assistant": "assistant"}
    turns = []
    for speaker, content in zip(pieces[::2], pieces[1::2], strict=True):
        turns.append({"role": roles[speaker], "content": content.strip()})
    return Prompt.of(written, turns, optional_text(row, "system"))


def convert(row: Row) -> list[Row]:
    """A prompt, a completion and a rating for each answer that has a rating."""
    answers = _list(row, "answers")
    shared = {"prompt": _prompt(row), "tools": row.get("tools")}
    ratings = _ratings(row, answers)
    if len(ratings) != len(answers):
        raise BadRow(f"field 'answers' has {len(answers)} answers, and there are {len(ratings)} ratings")
    examples = []
    for answer, rating in zip(answers, ratings, strict=True):
        if not is_blank(rating):
            examples.append(shared | {"completion": _text(answer), "rating": as_number(rating, "ratings")})
    return examples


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
