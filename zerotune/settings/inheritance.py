"""A command that continues a run takes the options that it leaves out from that run's record."""

import json
from dataclasses import replace

from zerotune import console, objectives
from zerotune.formats import Json, Lineage
from zerotune.options.fields import OnResume
from zerotune.options.sections import NEW_LORA
from zerotune.settings import schema
from zerotune.settings.requested import Requested

_REPLACES = {
    "model_name": ("model_revision", "load_lora_from"),
    "load_lora_from": NEW_LORA,
    "num_train_epochs": ("max_steps",),
    "eval_fraction": ("eval_rows", "eval_dataset"),
    "max_length": ("document_length",),
    "eval_rows": ("eval_dataset",),
}
"""A new value for the first option would have no effect, or the wrong one, if the others kept theirs."""
_LONGEST_SHOWN = 60


def _left_behind(requested: Requested, record: Lineage, is_at_max_steps: bool) -> set[str]:
    """The recorded options that this command does not take over, although it does not give them."""
    now = requested.settings().as_json()
    recorded = record["options"]
    names = set(schema.names_with(OnResume.PER_START))
    for name, replaced in _REPLACES.items():
        is_new = name not in record["given"] or now[name] != recorded[name]
        if name in requested.given and is_new:
            names.update(replaced)

    objective = objectives.REGISTERED[recorded["objective"]]
    own = {"objective", *objective.Options.model_fields}
    if requested.given.get("objective", objective.name) != objective.name:
        own = set()
    names.update(schema.objective_fields().keys() - own)

    # A short trial has ended, and its command is now run without --max_steps. That asks for the whole run.
    if is_at_max_steps and "max_steps" in record["given"] and not requested.names_no_inputs:
        names.add("max_steps")
    return names


def continuing(requested: Requested, record: Lineage, step: int = 0) -> Requested:
    """The request as it applies to the recorded run, whose checkpoint is at this step."""
    is_at_max_steps = 0 < record["options"]["max_steps"] <= step
    excluded = _left_behind(requested, record, is_at_max_steps).union(requested.given)
    inherited = {name: value for name, value in record["options"].items() if name not in excluded}
    return replace(requested, inherited=inherited)


def _as_typed(value: object) -> str:
    if isinstance(value, list) and value:
        return " ".join(map(_as_typed, value))
    text = value if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."


def mention(requested: Requested, record: Lineage) -> None:
    """Give a notice for the inherited values that a new run of the same command would not have."""
    of_a_new_run: Json = replace(requested, inherited={}).settings().as_json()
    kept = []
    for name, value in requested.inherited.items():
        # A new run would derive such a value, and only one that the user gave can differ from the result.
        is_derived = of_a_new_run[name] in (None, "auto") and name not in record["given"]
        if value != of_a_new_run[name] and not is_derived:
            kept.append(f"--{name} {_as_typed(value)}")
    if kept:
        console.notice(f"this run keeps options that the command leaves out: {', '.join(kept)}")
