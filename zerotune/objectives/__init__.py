"""The training objectives, one per file. Importing them does not import torch, so that `--help` stays quick."""

import pkgutil

from zerotune.objectives.base import Objective
from zerotune.options.fields import Rules

REGISTERED: dict[str, type[Objective]] = {}


def register(location: str) -> None:
    """Make the class at `MODULE:CLASS` available as an `--objective`, along with its options."""
    objective = pkgutil.resolve_name(location)
    for name, field in objective.Options.model_fields.items():
        if not any(isinstance(item, Rules) for item in field.metadata):
            raise TypeError(f"{location}: declare the option {name} with option(...), which says what a resume allows")
    REGISTERED[objective.name] = objective


def default_for(kind: str) -> type[Objective]:
    """The objective that this kind of data trains when `--objective` is not given."""
    return next(objective for objective in REGISTERED.values() if objective.default_for == kind)


register("zerotune.objectives.sft:SFT")
register("zerotune.objectives.csft:ConditionalSFT")
register("zerotune.objectives.dpo:DPO")
register("zerotune.objectives.kto:KTO")
register("zerotune.objectives.reward:RewardModeling")
register("zerotune.objectives.classify:Classification")
register("zerotune.objectives.ppo:OfflinePPO")
register("zerotune.objectives.grpo:GRPO")
register("zerotune.objectives.distill:Distillation")


def shorthands() -> dict[str, list[str]]:
    """The flags that the word after `zerotune` may stand for: an objective's name, or that of one of TRL's trainers."""
    flags = {name: ["--objective", name] for name in REGISTERED}
    for loss in ("orpo", "simpo"):
        flags[loss] = [*flags["dpo"], "--loss", loss]
    flags["distillation"] = flags["distill"]
    return flags
