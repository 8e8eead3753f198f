"""The options of a TRL recipe that depend on the model, the objective or the number of steps."""

import math

from transformers import PreTrainedConfig

from zerotune.settings import Settings
from zerotune.settings.recipes.table import OBJECTIVE_DEFAULTS


def with_trainer_defaults(settings: Settings, config: PreTrainedConfig) -> Settings:
    """The objective must be known by now."""
    if not settings.general.follow_trainer:
        return settings
    assert settings.needs is not None
    defaults = OBJECTIVE_DEFAULTS.get(str(settings.objective_name), {})
    chosen = {name: value for name, value in defaults.items() if name not in settings.given}
    if settings.adapters.lora_r and not settings.adapters.lora_targets:
        from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as BY_MODEL_TYPE

        if isinstance(targets := BY_MODEL_TYPE.get(config.model_type), list):
            chosen["lora_targets"] = tuple(targets)
    if not settings.needs.dropout:  # TRL's disable_dropout also covers LoRA's.
        chosen["lora_dropout"] = 0.0
    return settings.with_options(**chosen)


def with_intervals(settings: Settings, steps: int) -> Settings:
    """Turn the intervals that are a fraction of the run into steps."""
    return settings.with_options(
        **{name: math.ceil(steps * share) for name, share in settings.recipe.step_shares.items()}
    )
