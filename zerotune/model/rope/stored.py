"""RoPE settings in an export: in a file beside an adapter, or in config.json as older programs read them."""

import json
from pathlib import Path

from transformers.utils import cached_file

from zerotune.errors import UserError, first_line
from zerotune.formats import Json
from zerotune.model.rope.config import PARAMETERS, SETTINGS, THETA
from zerotune.options.resolved import ModelSpec

ADAPTER_FILE = "rope_config.json"
"""The values that an adapter changes in the config of its base's text model. peft's config has no place for them."""
_OLDER_KEY = "rope_scaling"


def adapter_settings(spec: ModelSpec) -> Json:
    """What the spec's stored adapter changes in its base model's config. It is empty for most."""
    name = spec.stored_lora
    if not name:
        return {}
    try:
        path = cached_file(name, ADAPTER_FILE, revision=spec.pinned(name))
    except (OSError, ValueError):  # If the adapter itself cannot be read, loading it reports that.
        return {}
    try:
        settings = json.loads(Path(path or "").read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"the {ADAPTER_FILE} of the adapter {name} cannot be read: {first_line(error)}") from None
    if not isinstance(settings, dict) or not settings.keys() <= set(SETTINGS):
        raise UserError(f"the {ADAPTER_FILE} of the adapter {name} may only set {', '.join(SETTINGS)}.")
    return settings


def in_current_format(stored: Json, after: Json) -> Json:
    """A stored config with new `rope_parameters`. transformers would prefer the older key, so that must go."""
    edited = {key: value for key, value in stored.items() if key != _OLDER_KEY}
    return edited | {PARAMETERS: after}


def in_stored_format(stored: Json, before: Json, after: Json) -> Json:
    """The same under `rope_scaling` and `rope_theta`, if the config has those and not `rope_parameters`."""
    if PARAMETERS in stored:
        return in_current_format(stored, after)
    if "full_attention" in after:  # The older keys describe only these layers.
        before = before.get("full_attention") or {}
        after = after["full_attention"] or {}
    edited = dict(stored)
    scaling = dict(after)
    for key in (THETA, "partial_rotary_factor"):
        if key not in scaling or key in (stored.get(_OLDER_KEY) or {}):
            continue
        value = scaling.pop(key)
        if value != before.get(key):
            edited[key] = value
    edited[_OLDER_KEY] = None if scaling == {"rope_type": "default"} else scaling
    return edited
