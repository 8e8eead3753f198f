"""Read and write the rotary embeddings' settings in a model's config."""

import copy

from transformers import PreTrainedConfig

from zerotune.formats import Json

PARAMETERS = "rope_parameters"
LENGTH = "max_position_embeddings"
ORIGINAL_LENGTH = "original_max_position_embeddings"
THETA = "rope_theta"
SETTINGS = (PARAMETERS, LENGTH, ORIGINAL_LENGTH, THETA)
"""The attributes that a scaling may change. Few families have the last two outside `rope_parameters`."""
ALL_LAYERS = ""
"""The layer type of the only entry, in a config that does not have one per layer type."""


def has_rope(config: PreTrainedConfig) -> bool:
    """Some families have `rope_parameters` even where another setting turns the rotation off."""
    text = config.get_text_config()
    if not getattr(text, PARAMETERS, None) or getattr(text, "alibi", False):
        return False
    embedding_type = getattr(text, "position_embedding_type", "rope")
    return embedding_type in ("rope", "rotary") and getattr(text, "use_mem_rope", True)


def entries(config: PreTrainedConfig) -> dict[str, Json]:
    """The RoPE parameters by layer type. Layers without RoPE are left out."""
    text = config.get_text_config()
    parameters = getattr(text, PARAMETERS, None)
    if not parameters:
        return {}
    if "rope_type" in parameters:
        return {ALL_LAYERS: parameters}
    return {name: entry for name, entry in parameters.items() if isinstance(entry, dict)}


def dynamic_factor(config: PreTrainedConfig) -> float:
    """Dynamic scaling starts at `max_position_embeddings`, so the context is this many times as long."""
    factors = [entry.get("factor") or 1 for entry in entries(config).values() if entry.get("rope_type") == "dynamic"]
    return max(factors, default=1)


def settings_of(config: PreTrainedConfig) -> Json:
    """A copy of those of `SETTINGS` that the text model has."""
    text = config.get_text_config()
    return {name: copy.deepcopy(getattr(text, name)) for name in SETTINGS if hasattr(text, name)}


def apply_settings(config: PreTrainedConfig, settings: Json) -> None:
    """Give the text model these values."""
    config.get_text_config().update(copy.deepcopy(settings))


def in_words(config: PreTrainedConfig) -> str:
    """Such as "yarn scaling by 4 in the full_attention layers"."""
    scalings = []
    for layer_type, entry in entries(config).items():
        if not is_scaled(entry):
            continue
        words = f"{entry['rope_type']} scaling"
        if entry.get("factor"):
            words += f" by {entry['factor']:g}"
        if layer_type != ALL_LAYERS:
            words += f" in the {layer_type} layers"
        scalings.append(words)
    return " and ".join(scalings) or "no RoPE scaling"


def is_scaled(entry: Json) -> bool:
    """The type `proportional` says which dimensions rotate, and scales them only if it has a factor."""
    if entry["rope_type"] == "proportional":
        return bool(entry.get("factor", 1) != 1)
    return bool(entry["rope_type"] != "default")
