"""What identifies a run, and the refusal to resume from a checkpoint of a different one."""

from pathlib import Path

from zerotune import console
from zerotune.data.corpus import Corpus
from zerotune.errors import UserError
from zerotune.formats import Json, Lineage
from zerotune.objectives.base import CODE_OF, Objective
from zerotune.options.deepspeed_json import DeepSpeedJson
from zerotune.options.fields import OnResume
from zerotune.settings import Settings, schema

TRAINING_DATA = "training data"
_JSON_OPTIMIZER = "the DeepSpeed JSON's optimizer.params"
_JSON_SCHEDULER = "the DeepSpeed JSON's scheduler"


def options_that_name_the_model() -> list[str]:
    """The options that choose the starting weights of the model that trains."""
    return [name for name in schema.names_with(OnResume.SAME_WEIGHTS) if name not in schema.objective_fields()]


def optimization_identity(options: Json, json: DeepSpeedJson) -> Json:
    """The values that only --resume_from may change."""
    values = {f"--{name}": options[name] for name in schema.names_with(OnResume.DELIBERATE)}
    values[_JSON_OPTIMIZER] = json.optimizer.params if json.optimizer else {}
    values[_JSON_SCHEDULER] = None
    if json.scheduler:
        schedule = {"type": json.scheduler.name} | json.scheduler.params
        schedule.pop("total_num_steps", None)  # The length of the schedule is free, as --max_steps is.
        values[_JSON_SCHEDULER] = schedule
    return values


def run_identity(settings: Settings, objective: Objective, corpus: Corpus) -> Json:
    """What is known before the weights load. The caller adds each model's fingerprint once that model has loaded."""
    options = settings.as_json()
    json = settings.deepspeed
    objective_options = objective.Options.model_fields.keys()
    of_other_objectives = schema.objective_fields().keys() - objective_options - {"objective"}
    values = {}
    for name in schema.names_with(OnResume.FIXED):
        if name not in of_other_objectives:
            values[f"--{name}"] = options[name]
    values |= objective.identity()
    for name in schema.names_with(OnResume.SAME_WEIGHTS):
        if name in objective_options:
            values[f"has {name}"] = bool(options[name])
    if json.optimizer:
        values["--optimizer"] = json.optimizer.name.lower()
    # Turning on one such as momentum or amsgrad changes which state the optimizer has, so it is never allowed.
    params = json.optimizer.params if json.optimizer else {}
    values["the optimizer.params that are turned on"] = sorted(name for name, value in params.items() if value)
    return values | optimization_identity(options, json) | {TRAINING_DATA: corpus.identity}


def _likely_causes(key: str) -> list[str]:
    """The options whose change would explain a difference in a digest."""
    if key == TRAINING_DATA:
        return [*schema.names_with(OnResume.SAME_DATA), "model_name"]
    if "model" in key.split():
        return schema.names_with(OnResume.SAME_WEIGHTS)
    return []


def eval_identity(corpus: Corpus, identity: Json) -> str:
    """Eval losses can be compared only while this stays the same: the examples, and any code that scores them."""
    digests = [corpus.digest(corpus.eval)]
    for key, value in identity.items():
        if key.startswith(CODE_OF):
            digests.extend(value)
    return " ".join(digests)


def mention_changed_code(recorded: Lineage, identity: Json) -> None:
    """Give a notice for the user's code that has been edited since the checkpoint, where that is allowed."""
    for key, digest in identity.items():
        if key.startswith(CODE_OF) and recorded["identity"].get(key, digest) != digest:
            console.notice(f"{key} has changed since the checkpoint, and the run continues with the new code")


def check_same_run(recorded: Lineage, identity: Json, settings: Settings, where: Path) -> None:
    """Raise a UserError that lists the differences. A key that only one side has is ignored."""
    deliberate = {f"--{name}" for name in schema.names_with(OnResume.DELIBERATE)}
    deliberate |= {_JSON_OPTIMIZER, _JSON_SCHEDULER}
    # Edited code is allowed, and `mention_changed_code` gives it a notice.
    waived = {key for key in identity if key.startswith(CODE_OF)}
    if settings.saving.resume_from:
        waived |= deliberate
    if settings.saving.allow_changed_data:
        waived.add(TRAINING_DATA)
    before = recorded["identity"]
    changed = []
    for key, value in identity.items():
        if key in before and value != before[key] and key not in waived:
            changed.append(key)
    if not changed:
        return

    options = settings.as_json()
    lines = [f"{where} belongs to a different run:"]
    for key in changed:
        lines.append(f"  {key}: was {before[key]}, is now {identity[key]}")
        for name in _likely_causes(key):
            was = recorded["options"].get(name, options[name])
            if was != options[name]:
                lines.append(f"    --{name}: was {was}, is now {options[name]}")
    if deliberate.issuperset(changed):
        lines.append(f"To resume with the change, pass --resume_from {where}.")
    if TRAINING_DATA in changed and settings.data_spec.needs.agent:
        lines.append("The tools' names, arguments and docstrings are part of the prompts, and so of the data.")
    if changed == [TRAINING_DATA]:
        lines.append("To resume with the changed data, pass --allow_changed_data.")
    lines.append("To continue that run as it was, restore what has changed.")
    lines.append(
        "To start from scratch, choose another --output_dir, or pass --override_checkpoints, which moves the "
        "old run aside."
    )
    raise UserError("\n".join(lines))
