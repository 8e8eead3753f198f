"""Work out the config's new RoPE settings from `--rope_scaling` and the model's own."""

import copy
import itertools
from collections.abc import Mapping
from typing import NamedTuple

from transformers import PreTrainedConfig

from zerotune.formats import Json
from zerotune.model.rope.config import (
    ALL_LAYERS,
    LENGTH,
    ORIGINAL_LENGTH,
    PARAMETERS,
    THETA,
    entries,
    has_rope,
    is_scaled,
    settings_of,
)
from zerotune.model.rope.request import KEYS_BY_TYPE, REPLACE, check_complete, check_keys, refusal, with_its_type

_SCALING_KEYS = frozenset((*itertools.chain.from_iterable(KEYS_BY_TYPE.values()), "alpha"))
"""The keys that go with a scaling that is replaced. With `alpha`, Hunyuan's dynamic scaling ignores its factor."""
_LLAMA3_DEFAULTS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_TO_REPLACE = f'To train with yours in its place, add "{REPLACE}": true'


class _Scaled(NamedTuple):
    entry: Json
    length: int
    """The new `max_position_embeddings`."""


def _is_windowed(layer_type: str) -> bool:
    """DeepSeek-V4 calls the entry of its sliding-window layers `main`."""
    return "sliding" in layer_type or layer_type == "main"


def _requests_by_layer_type(request: Mapping[str, object], own: dict[str, Json], name: str) -> dict[str, Json]:
    """A request goes to the layers that attend to the whole context, unless it names layer types itself."""
    named = {key: value for key, value in request.items() if isinstance(value, dict)}
    shared = {key: value for key, value in request.items() if key not in named}
    if unknown := named.keys() - (own.keys() - {ALL_LAYERS}):
        layer_types = ", ".join(own) or "one set for all layers"
        raise refusal(f"{name} has no RoPE parameters for {min(unknown)}. It has {layer_types}")
    if named:
        return {layer_type: shared | entry for layer_type, entry in named.items()}
    layer_types_in_use = [layer_type for layer_type in own if not _is_windowed(layer_type)]
    if layer_types_in_use:
        return dict.fromkeys(layer_types_in_use, shared)
    if shared.keys() != {LENGTH}:
        raise refusal(
            f"{name} has RoPE only in its sliding-window layers, which a longer context does not change. "
            f"Give only the new {LENGTH}"
        )
    return dict.fromkeys(own, shared)


def _fitting_type(rope_type: str, own: Json, name: str) -> str:
    """The type to put into the config, if the model can run with it."""
    if "llama_4_scaling_beta" in own and ORIGINAL_LENGTH not in KEYS_BY_TYPE[rope_type]:
        raise refusal(f"{name} scales its queries by {ORIGINAL_LENGTH}, which {rope_type} does not have. Use yarn")
    # `proportional` rotates other dimensions than the other types do, so the weights fit only one of the two kinds.
    if own["rope_type"] != "proportional":
        if rope_type == "proportional":
            raise refusal(f"{name} was not trained with proportional RoPE. The same scaling for it is linear")
        return rope_type
    if rope_type not in ("linear", "proportional"):
        raise refusal(f"{name} has proportional RoPE, which transformers scales only with the rope_type linear")
    return "proportional"


def _trained_length(own: Json, length: int) -> int:
    """The context before the model's own scaling."""
    if own["rope_type"] in ("linear", "proportional"):
        return round(length / own.get("factor", 1))
    return int(own.get(ORIGINAL_LENGTH) or length)


def _with_factor(own: Json, length: int) -> Json:
    """Where these types have no factor, transformers takes the ratio of the two lengths."""
    if own["rope_type"] in ("yarn", "longrope") and not own.get("factor"):
        return own | {"factor": length / own[ORIGINAL_LENGTH]}
    return own


def _check_unambiguous(request: Json, own: Json, name: str) -> None:
    """transformers has one scaling per layer, so a request cannot be added on top of the model's own."""
    if request.get(REPLACE) or not is_scaled(own):
        return
    if "alpha" in own and "factor" in request:
        raise refusal(f"{name} was trained with a scaling by alpha, which takes no factor. {_TO_REPLACE}")
    factor = own["factor"]
    has_its_own = f"{name} was trained with {own['rope_type']} scaling by {factor:g}"
    if request["rope_type"] != own["rope_type"]:
        raise refusal(
            f"{has_its_own}, and a model can have only one scaling. To double its context, pass "
            f"""'{{"factor": {2 * factor:g}}}'. {_TO_REPLACE}"""
        )
    asked = request.get("factor", factor)
    if asked < factor:
        raise refusal(
            f"{has_its_own}, so a factor of {asked:g} would shorten its context. For {asked:g} times its present "
            f"context, the factor is {asked * factor:g}. {_TO_REPLACE}"
        )


def _new_length(request: Json, entry: Json, own: Json, length: int, trained: int) -> int:
    rope_type = entry["rope_type"]
    if rope_type == "dynamic":
        if LENGTH in request:
            raise refusal(f"dynamic scaling starts at the config's {LENGTH}, so that cannot grow. Give only a factor")
        return trained
    if LENGTH in request:
        return int(request[LENGTH])
    if rope_type == "default":
        return trained
    if "factor" not in request and ORIGINAL_LENGTH not in request:
        return length
    if rope_type == own["rope_type"] == "llama3" and trained == own[ORIGINAL_LENGTH]:
        # Llama 3.1 has a factor of 8 and 16 times its original context, so only the factor's change counts.
        return round(length * entry["factor"] / own["factor"])
    return round(trained * entry["factor"])


def _frequencies(text: PreTrainedConfig, entry: Json, layer_type: str) -> int:
    if text.is_heterogeneous and layer_type:  # Its layers differ in the size of their heads.
        text = text.per_layer_config[layer_type]
    head_size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    return int(head_size * entry.get("partial_rotary_factor", 1)) // 2


def _scaled_entry(given: Json, own: Json, text: PreTrainedConfig, name: str) -> _Scaled:
    length = text.max_position_embeddings
    own = _with_factor(own, length)
    request = with_its_type(given, own["rope_type"])
    rope_type = _fitting_type(request["rope_type"], own, name)
    request["rope_type"] = rope_type
    check_keys(request, {*own, *(text.ignore_keys_at_rope_validation or ())} - _SCALING_KEYS)
    _check_unambiguous(request, own, name)
    if THETA in request and hasattr(text, "layer_rope_theta"):
        raise refusal(f"{name} has a {THETA} for each layer, which cannot be changed. Use a scaling, such as yarn")

    entry = dict(own)
    if request.get(REPLACE):
        entry = {key: value for key, value in own.items() if key not in _SCALING_KEYS}
    entry |= {key: value for key, value in request.items() if key not in (REPLACE, LENGTH, ORIGINAL_LENGTH)}
    trained = request.get(ORIGINAL_LENGTH) or _trained_length(own, length)
    if ORIGINAL_LENGTH in KEYS_BY_TYPE[rope_type]:
        entry[ORIGINAL_LENGTH] = trained
    if rope_type == "llama3":
        entry = _LLAMA3_DEFAULTS | entry
    if rope_type != "default" and "factor" not in entry:
        if request.get(LENGTH, 0) < trained:
            raise refusal(f"{rope_type} needs a factor, by which the context of {trained:,} tokens grows")
        entry["factor"] = request[LENGTH] / trained
    for key in ("factor", "attention_factor", "beta_fast", "beta_slow"):
        if key in request:  # transformers warns of an integer in some of these.
            entry[key] = float(entry[key])

    new_length = _new_length(request, entry, own, length, trained)
    # Some families repeat these two values under another key.
    for key, value in (("type", rope_type), (LENGTH, new_length)):
        if key in entry:
            entry[key] = value
    return _Scaled(entry, new_length)


def scaled_settings(config: PreTrainedConfig, request: Mapping[str, object], name: str) -> Json:
    """The values of `rope.config.SETTINGS` that the request gives the model. A second application changes nothing."""
    text = config.get_text_config()
    if not has_rope(config) or not getattr(text, LENGTH, None):
        raise refusal(f"{name} has no rotary embeddings that transformers can scale")
    own = entries(config)
    settings = settings_of(config)
    lengths = []
    for layer_type, given in _requests_by_layer_type(request, own, name).items():
        entry, length = _scaled_entry(given, copy.deepcopy(own[layer_type]), text, name)
        check_complete(entry, _frequencies(text, entry, layer_type))
        lengths.append(length)
        if layer_type != ALL_LAYERS:
            settings[PARAMETERS][layer_type] = entry
            continue
        settings[PARAMETERS] = entry
        # Phi-3 and a few others keep these outside the entry too, where they take precedence.
        for key in (ORIGINAL_LENGTH, THETA):
            if key in settings and key in entry:
                settings[key] = entry[key]
    settings[LENGTH] = max(lengths)
    return settings
