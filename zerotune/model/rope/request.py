"""The keys and values that `--rope_scaling` takes. transformers only logs a warning for most mistakes in them."""

import math
from collections.abc import Collection, Mapping

from zerotune.errors import UserError
from zerotune.formats import Json
from zerotune.model.rope.config import LENGTH, ORIGINAL_LENGTH, THETA

REPLACE = "replace"
"""With this key, the request takes the place of the model's own scaling and is not merged into it."""
KEYS_BY_TYPE = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "proportional": ("factor",),
    "yarn": (
        "factor",
        ORIGINAL_LENGTH,
        "attention_factor",
        "beta_fast",
        "beta_slow",
        "mscale",
        "mscale_all_dim",
        "truncate",
    ),
    "longrope": ("factor", ORIGINAL_LENGTH, "attention_factor", "short_factor", "long_factor"),
    "llama3": ("factor", ORIGINAL_LENGTH, "low_freq_factor", "high_freq_factor"),
}
"""What transformers reads from `rope_parameters` to compute each type of scaling."""
EXAMPLE = """'{"rope_type": "yarn", "factor": 4}'"""

_OF_EVERY_TYPE = ("rope_type", THETA, LENGTH, ORIGINAL_LENGTH, REPLACE)
_FORMER_TYPES = {"su": "longrope", "mrope": "default"}
_SWITCHES = ("truncate", REPLACE)
_LISTS = ("short_factor", "long_factor")
_LEAST_VALUES = {"factor": 1, "mscale": 0, "mscale_all_dim": 0}
"""Every other number must be above 0."""
_LARGEST = 1 << 31


def refusal(reason: str) -> UserError:
    """The error for a request that cannot be followed."""
    return UserError(f"--rope_scaling: {reason}.")


def with_its_type(request: Mapping[str, object], own_type: str) -> Json:
    """The request with a known `rope_type`, and without nulls. If it names no type, it keeps the model's."""
    typed: Json = {key: value for key, value in request.items() if value is not None}
    older_key = typed.pop("type", None)
    names = [_FORMER_TYPES.get(str(name), str(name)) for name in (typed.get("rope_type"), older_key) if name]
    if len(set(names)) > 1:
        raise refusal(f"rope_type is {names[0]} and type is {names[1]}. Keep one of them")
    if not names and own_type == "default" and "factor" in typed:
        raise refusal(f"a factor needs a rope_type, as in {EXAMPLE}")
    typed["rope_type"] = names[0] if names else own_type
    if typed["rope_type"] not in KEYS_BY_TYPE:
        raise refusal(f"the rope_type {typed['rope_type']} is unknown. Choose one of {', '.join(KEYS_BY_TYPE)}")
    return typed


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < math.inf


def _unmet_requirement(key: str, value: object) -> str | None:
    if key in _SWITCHES:
        return None if isinstance(value, bool) else "true or false"
    if key in _LISTS:
        is_valid = isinstance(value, list) and all(_is_number(item) and item > 0 for item in value)
        return None if is_valid else "a list of numbers above 0"
    if key in (LENGTH, ORIGINAL_LENGTH):
        is_valid = isinstance(value, int) and 1 < value <= _LARGEST
        return None if is_valid else "a whole number of tokens"
    if not (isinstance(value, int | float) and _is_number(value)):
        return "a number"
    if value > _LARGEST and key != THETA:
        return f"at most {_LARGEST:,}"
    if key in _LEAST_VALUES:
        return None if value >= _LEAST_VALUES[key] else f"{_LEAST_VALUES[key]} or more"
    return None if value > 0 else "above 0"


def check_keys(request: Json, of_the_family: Collection[str]) -> None:
    """Refuse unknown keys and bad values. Keys `of_the_family`, such as `mrope_section`, are taken as they are."""
    rope_type = request["rope_type"]
    known = dict.fromkeys((*KEYS_BY_TYPE[rope_type], *_OF_EVERY_TYPE))
    for key, value in request.items():
        if key not in known and key not in of_the_family:
            raise refusal(f"the rope_type {rope_type} has no key {key}. Its keys are {', '.join(known)}")
        if key == "rope_type" or key not in known:
            continue
        if requirement := _unmet_requirement(key, value):
            raise refusal(f"{key} must be {requirement}, and is {str(value)[:40]}")


def check_complete(entry: Json, frequencies: int) -> None:
    """Refuse an entry whose values do not fit each other, or the number of frequencies that the model rotates by."""
    rope_type = entry["rope_type"]
    if rope_type == "yarn" and (entry.get("beta_fast") or 32) < (entry.get("beta_slow") or 1):
        raise refusal("beta_fast must be at least beta_slow")
    if rope_type == "llama3" and entry["high_freq_factor"] <= entry["low_freq_factor"]:
        raise refusal("high_freq_factor must be above low_freq_factor")
    if rope_type == "longrope":
        for key in _LISTS:
            if len(entry.get(key, ())) != frequencies:
                raise refusal(f"longrope needs {key}, with a number for each of the model's {frequencies} frequencies")
