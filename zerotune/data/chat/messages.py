"""What a message holds besides its text: a loss mask, reasoning, tool calls, and keys that nothing reads."""

import math

from zerotune.data.chat.template import REASONING_KEYS, ChatTemplate
from zerotune.preprocess.fields import BadRow, Message
from zerotune.preprocess.turns import NEW_SPELLING

_WEIGHT_KEYS = ("weight", "loss_weight", "loss_scale", "loss", "loss_mask", "train", "training", "trainable")
_MASK_KEY = "masked"
"""torchtune's spelling, which is true for a turn that is not learned."""
_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_STANDARD_KEYS = {"role", "content", "tool_calls", "tool_call_id", "calls_as_written", NEW_SPELLING}
_MOST_KEYS = 20
_MOST_CALLS = 1000
_END_OF_REASONING = "</think>"


def _weight(key: str, value: object) -> float:
    word = str(value).strip().lower()
    try:
        weight = _WORDS[word] if word in _WORDS else float(word)
    except ValueError:
        raise BadRow(f"a message's '{key}' is {value!r:.40}, not true, false or a number") from None
    if key == _MASK_KEY:
        return float(not weight)
    return weight


def _weights(turn: Message) -> dict[str, float]:
    """The message's weight under each key that has one. It is NaN where pandas has written a missing value."""
    return {key: _weight(key, value) for key, value in turn.items() if key in _WEIGHT_KEYS or key == _MASK_KEY}


def check_weight(turn: Message) -> None:
    """Refuse a weight that cannot be applied. An assistant's turn is learned or masked, and no other is learned."""
    for key, weight in _weights(turn).items():
        if weight == 0 or math.isnan(weight):
            continue
        if turn["role"] != "assistant":
            error = BadRow(
                f"a {turn['role']} message has '{key}': {turn[key]!r:.40}, but only the assistant's are learned"
            )
            error.advice = "Remove the key from that message"
            raise error
        if weight != 1:
            error = BadRow(
                f"a message has '{key}': {turn[key]!r:.40}, but a turn can only be learned (1) or masked (0)"
            )
            error.advice = "Use 0 or 1. For bad answers, use --objective kto; for more weight, FILE::weight=N"
            raise error


def _standardize_weight(turn: Message) -> None:
    """Remove every spelling of the loss mask from the message, in place. A masked turn gets `"weight": 0`."""
    weights = _weights(turn)
    for key in weights:
        del turn[key]
    if 0 in weights.values():
        turn["weight"] = 0


def _pop_reasonings(turn: Message) -> list[str]:
    """Remove every spelling of the reasoning from the message, in place, and return those that are not empty."""
    reasonings = []
    for key in REASONING_KEYS:
        if isinstance(turn.get(key), str):
            reasoning = turn.pop(key)
            if reasoning:
                reasonings.append(reasoning)
    return reasonings


def _remark_on_unused_keys(turn: Message, extra_keys: list[str], template: ChatTemplate, remarks: set[str]) -> None:
    unknown = []
    for key in extra_keys:
        # A tool's name, like its call's id, only says which call the result belongs to.
        is_tool_name = key == "name" and turn["role"] == "tool"
        if key in turn and key != "weight" and not is_tool_name:
            unknown.append(key)
    for key in unknown[:_MOST_KEYS]:  # Each new key takes two more renderings.
        if not template.reads_key(turn, key):
            remarks.add(f"unused_key:{key:.40}")


def standardized(turn: Message, template: ChatTemplate, remarks: set[str]) -> Message:
    """The message with its loss mask under `weight`, and its reasoning under the key that the template reads."""
    if len(turn.get("tool_calls") or ()) > _MOST_CALLS:
        raise BadRow(f"a turn has {len(turn['tool_calls']):,} tool calls, and the limit is {_MOST_CALLS:,}")
    extra_keys = [key for key in turn if key not in _STANDARD_KEYS]
    if not extra_keys:
        return turn
    standard = dict(turn)
    _standardize_weight(standard)
    reasonings = []
    if turn["role"] == "assistant":
        reasonings = _pop_reasonings(standard)
    _remark_on_unused_keys(standard, extra_keys, template, remarks)
    if reasonings:
        standard[template.reasoning_key] = reasonings[0]
        if len(set(reasonings)) > 1 or _END_OF_REASONING in turn["content"]:
            remarks.add("two_reasonings")
    return standard


def split_reasoning(turn: Message) -> tuple[str, Message]:
    """An assistant turn's reasoning, whether in a key or in <think> tags in its text, and the turn without it."""
    reasoning = ""
    for key in REASONING_KEYS:
        if isinstance(turn.get(key), str):
            reasoning = turn[key]
            break
    if reasoning:
        return reasoning.strip(), {key: value for key, value in turn.items() if key not in REASONING_KEYS}
    if _END_OF_REASONING not in turn["content"]:
        return "", turn
    inline, _, answer = turn["content"].partition(_END_OF_REASONING)
    reasoning = inline.strip().removeprefix("<think>").strip()
    return reasoning, turn | {"content": answer.lstrip("\n")}


def in_think_tags(reasoning: str) -> str:
    """The reasoning as the start of a turn's text."""
    return f"<think>\n{reasoning.strip()}\n{_END_OF_REASONING}\n\n"


def losses(turn: Message, written: str) -> set[str]:
    """Remarks on the parts of an assistant turn that are missing from the text that was written for it."""
    reasoning, bare = split_reasoning(turn)
    parts = {"reasoning_lost": reasoning, "answer_stripped": bare["content"].strip()}
    lost = {remark for remark, part in parts.items() if part not in written}
    calls = turn.get("tool_calls")
    if calls:
        for part in filter(None, parts.values()):  # Either may mention a tool by name.
            written = written.replace(part, "", 1)
        names = [str(call["function"]["name"]) for call in calls]
        if any(written.count(name) < names.count(name) for name in set(names)):
            lost.add("call_lost")
    return lost


def has_null(value: object) -> bool:
    """Whether an object in the nested value has a null member, which Arrow adds wherever rows differ in their keys."""
    if isinstance(value, dict):
        return any(member is None or has_null(member) for member in value.values())
    return isinstance(value, list) and any(map(has_null, value))
