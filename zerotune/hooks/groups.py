"""One group of a step's episodes, shortened for people to read."""

import bisect
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

from zerotune.data.images import unmark
from zerotune.formats import Json, LoggedEpisode, LoggedGroup, LoggedMessage, SavedEpisode
from zerotune.hooks.strict_json import strict

# These are the characters that all texts of one part of a group may have together.
_COLUMNS_BUDGET = 4000
_PROMPT_BUDGET = 6000
_TOOLS_BUDGET = 6000
_EPISODES_BUDGET = 32000
_SHORTEST_CLIP = 120
"""No text is clipped to less, even if the part then exceeds its budget."""


def telling_group(episodes: Sequence[SavedEpisode]) -> list[SavedEpisode]:
    """The first group whose rewards differ, since only such a group teaches anything, or else the first."""
    groups: list[list[SavedEpisode]] = []
    for episode in episodes:
        if episode["index"] == 0:
            groups.append([])
        groups[-1].append(episode)
    for group in groups:
        if any(episode["advantage"] for episode in group):
            return group
    return groups[0]


def _text(value: object) -> str:
    """Lists and objects become text too, so that they can be clipped."""
    plain = strict(value)
    if isinstance(plain, str):
        return plain
    return json.dumps(plain, ensure_ascii=False)


def _texts_by_name(values: Json) -> dict[str, str]:
    return {_text(name): _text(value) for name, value in values.items()}


def _message(message: Json) -> LoggedMessage:
    content = message.get("content") or ""
    logged: LoggedMessage = {"role": _text(message.get("role")), "content": _text(content)}
    if images := unmark.references_in(content):
        logged["content"] = _text(unmark.labelled(content))
        logged["images"] = images
    if message.get("name"):
        logged["name"] = _text(message["name"])
    if message.get("reasoning_content"):
        logged["reasoning"] = _text(message["reasoning_content"])
    for call in message.get("tool_calls") or ():
        function = call.get("function", call)
        text = f"{_text(function.get('name'))}({_text(function.get('arguments', ''))})"
        logged.setdefault("calls", []).append(text)
    return logged


def _are_images(key: str, value: object) -> bool:
    """A clipped path would lead nowhere. A row's own column of this name is a text by now."""
    return key == "images" and isinstance(value, list)


def _lengths(value: object) -> Iterator[int]:
    """The length of each text in a JSON value."""
    if isinstance(value, str):
        yield len(value)
    elif isinstance(value, dict):
        yield from _lengths([item for key, item in value.items() if not _are_images(key, item)])
    elif isinstance(value, list):
        for item in value:
            yield from _lengths(item)


def _clipped(value: object, limit: int) -> Any:
    """A text keeps both ends, because an answer, an error and what an environment appends all come last."""
    if isinstance(value, dict):
        return {key: item if _are_images(key, item) else _clipped(item, limit) for key, item in value.items()}
    if isinstance(value, list):
        return [_clipped(item, limit) for item in value]
    if isinstance(value, str) and len(value) > limit:
        half = limit // 2
        shortened = f"{value[:half]} [… {len(value) - 2 * half:,} characters …] {value[-half:]}"
        return min(value, shortened, key=len)
    return value


def _within(budget: int, value: object) -> Any:
    """Clip the longest texts of a JSON value to one length, the greatest at which all fit in the budget."""
    lengths = list(_lengths(value))

    def total(limit: int) -> int:
        return sum(min(length, limit) for length in lengths)

    limit = bisect.bisect_right(range(budget + 1), budget, key=total) - 1
    return _clipped(value, max(limit, _SHORTEST_CLIP))


def _shared_messages(group: Sequence[SavedEpisode]) -> int:
    """How many messages all prompts begin with. An environment's `reset` may make them differ."""
    shortest = min(episode["prompt_messages"] for episode in group)
    for position, message in enumerate(group[0]["messages"][:shortest]):
        if any(episode["messages"][position] != message for episode in group):
            return position
    return shortest


def _episode(episode: SavedEpisode, shared: int) -> LoggedEpisode:
    return {
        "messages": [_message(message) for message in episode["messages"][shared:]],
        "prompt_messages": episode["prompt_messages"] - shared,
        "rewards": strict(episode["rewards"]),
        "reward": strict(episode["reward"]),
        "advantage": strict(episode["advantage"]),
        "extra": _texts_by_name(episode["extra"]),
        "ending": episode["ending"],
        "failures": strict(episode["failures"]),
    }


def _reward_for_sorting(episode: LoggedEpisode) -> float:
    return -math.inf if episode["reward"] is None else episode["reward"]


def logged_group(step: int, group: Sequence[SavedEpisode]) -> LoggedGroup:
    """The line of groups.jsonl, which has what the episodes share only once."""
    first = group[0]
    shared = _shared_messages(group)
    prompt = [_message(message) for message in first["messages"][:shared]]
    tools = [_text(tool.get("function", tool)) for tool in first["tools"]]
    episodes = [_episode(episode, shared) for episode in group]
    episodes.sort(key=_reward_for_sorting, reverse=True)
    return {
        "step": step,
        "row": strict(first["row"]),
        "source": strict(first["source"]),
        "columns": _within(_COLUMNS_BUDGET, _texts_by_name(first["columns"])),
        "prompt": _within(_PROMPT_BUDGET, prompt),
        "tools": _within(_TOOLS_BUDGET, tools),
        "episodes": _within(_EPISODES_BUDGET, episodes),
    }
