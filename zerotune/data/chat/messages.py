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
_MOST_KEYS, _MOST_CALLS = 20, 1000
_END_OF_REASONING = "</think>"


def _weight(key: str, value: object) -> float:
    word = str(value).strip().lower()
    try:
        weight = _WORDS[word] if word in _WORDS else float(word)
    except ValueError:
        raise BadRow(f"a message's '{key}' is {value!r:.40}, not true, false or a number") from None
    return float(not weight) if key == _MASK_KEY else weight


def standardized(turn: Message, template: ChatTemplate, remarks: set[str]) -> Message:
    """The message with its loss mask under `weight`, and its reasoning under the key that the template reads."""
    if len(turn.get("tool_calls") or ()) > _MOST_CALLS:
        raise BadRow(f"a turn has {len(turn['tool_calls']):,} tool calls, and the limit is {_MOST_CALLS:,}")
    others = [key for key in turn if key not in _STANDARD_KEYS]
    if not others:
        return turn
    standard, is_assistant = dict(turn), turn["role"] == "assistant"
    weights = [_weight(key, standard.pop(key)) for key in others if key in (*_WEIGHT_KEYS, _MASK_KEY)]
    weights = [weight for weight in weights if not math.isnan(weight)]  # pandas writes a missing value as NaN.
    if 0 in weights:
        standard["weight"] = 0
    elif weights and not is_assistant:
        remarks.add("prompt_weighted")
    elif any(weight != 1 for weight in weights):
        remarks.add("weight_ignored")

    reasonings = [standard.pop(key) for key in REASONING_KEYS if is_assistant and isinstance(turn.get(key), str)]
    # A tool's name, like its call's id, only says which call the result belongs to.
    unknown = [key for key in others if key in standard and key != "weight" and (key, turn["role"]) != ("name", "tool")]
    remarks.update(f"unused_key:{key:.40}" for key in unknown[:_MOST_KEYS] if not template.reads_key(standard, key))
    if reasoning := next(filter(None, reasonings), None):
        standard[template.reasoning_key] = reasoning
        if {*reasonings} - {"", reasoning} or _END_OF_REASONING in turn["content"]:
            remarks.add("two_reasonings")
    return standard


def split_reasoning(turn: Message) -> tuple[str, Message]:
    """An assistant turn's reasoning, whether in a key or in <think> tags in its text, and the turn without it."""
    reasoning = next((turn[key] for key in REASONING_KEYS if isinstance(turn.get(key), str)), "")
    if reasoning:
        return reasoning.strip(), {key: value for key, value in turn.items() if key not in REASONING_KEYS}
    if _END_OF_REASONING not in turn["content"]:
        return "", turn
    inline, _, answer = turn["content"].partition(_END_OF_REASONING)
    return inline.strip().removeprefix("<think>").strip(), turn | {"content": answer.lstrip("\n")}


def losses(turn: Message, written: str) -> set[str]:
    """Remarks on the parts of an assistant turn that are missing from the text that was written for it."""
    reasoning, bare = split_reasoning(turn)
    parts = {"reasoning_lost": reasoning, "answer_stripped": bare["content"].strip()}
    lost = {remark for remark, part in parts.items() if part not in written}
    if calls := turn.get("tool_calls"):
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
