"""The keys for long sequences: RoPE scaling, sequence parallelism and activation offloading."""

import contextlib
import json
import math
import os
from typing import Any

from pydantic import PositiveInt

from zerotune.errors import UserError
from zerotune.formats import Json
from zerotune.settings.recipes.reading import RecipeReader

_ROPE_KEYS = ("rope_scaling", "rope_parameters")
_BESIDE_ROPE = ("max_position_embeddings", "rope_theta")
_PREFIX = "parallelism_config_"
"""accelerate's own file starts its keys with this, and its launcher the environment variables that it sets."""
_AXOLOTL_OFFLOADING = ("legacy", "disk")


def _typed(value: Any) -> Any:
    """A YAML file gives every number and boolean as text."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_typed, value))
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value.lower())
    return value


def rope_scaling(reading: RecipeReader) -> Json:
    """LLaMA-Factory gives only the type, and derives the factor from its cutoff_len."""
    value = reading.values["rope_scaling"]
    if isinstance(value, str) and value.isalnum():
        example = json.dumps({"rope_type": value, "factor": 4})
        raise UserError(f"rope_scaling: {value} also needs the factor by which the context grows, as in '{example}'.")
    return {"rope_scaling": _typed(reading.get("rope_scaling", Json)) or None}


def model_arguments(reading: RecipeReader) -> Json:
    """Of the arguments of `from_pretrained`, those that extend the context."""
    arguments = reading.get("model_init_kwargs", Json)
    if others := arguments.keys() - {*_ROPE_KEYS, *_BESIDE_ROPE}:
        raise UserError(
            f"model_init_kwargs is not supported with {', '.join(sorted(others))}. "
            "Give dtype and the other model keys at the top level."
        )
    scaling: Json = {}
    for key, value in _typed(arguments).items():
        if key in _BESIDE_ROPE:
            scaling[key] = value
        elif isinstance(value, dict):
            scaling |= value
        else:
            raise UserError(f"model_init_kwargs.{key}: it should have keys such as rope_type and factor.")
    return {"rope_scaling": scaling} if scaling else {}


def _parallel_sizes(reading: RecipeReader) -> dict[str, int]:
    """As in accelerate, a size that the recipe leaves out comes from the variables that its launcher sets."""
    stated = {key.removeprefix(_PREFIX): value for key, value in reading.get("parallelism_config", Json, {}).items()}
    sizes = {}
    for key in ("cp_size", "sp_size", "tp_size"):
        value = stated.get(key, os.environ.get(f"{_PREFIX}{key}".upper()))
        sizes[key] = RecipeReader({key: value}, reading.ranks).get(key, PositiveInt, 1)
    return sizes


def ranks_per_sequence(reading: RecipeReader) -> int:
    """The ranks that get the same examples in Trainer. A single process, such as `preview`'s, divides nothing."""
    sizes = _parallel_sizes(reading)
    if sizes.pop("tp_size") > 1:
        raise UserError("parallelism_config: tp_size is not supported. ZeRO-3 shards the weights, so leave it out.")
    size = math.prod(sizes.values())
    if reading.ranks == 1:
        return 1
    if reading.ranks % size:
        raise UserError(f"parallelism_config: {reading.ranks} ranks cannot be divided into groups of {size}.")
    return size


def parallelism(reading: RecipeReader) -> Json:
    """Ring attention and Ulysses compute the same, so both become sequence parallelism."""
    size = ranks_per_sequence(reading)
    if size == 1:
        reading.passes_over("parallelism_config")
        return {}
    if "parallelism_config" not in reading:
        reading.defaults["sequence_parallel"] = size
        return {}
    return {"sequence_parallel": size}


def offloading(reading: RecipeReader) -> Json:
    """A recipe's false is only TRL's default, so the plan may still offload what would not fit otherwise."""
    value = str(reading.values["activation_offloading"]).lower()
    if value == "disk":
        reading.recipe.remarks.append("activation_offloading: disk keeps the activations in host memory")
    if value in _AXOLOTL_OFFLOADING:
        return {"activation_offloading": "true"}
    if value == "false" and reading.is_recipe:
        return {"activation_offloading": None}
    return {}
