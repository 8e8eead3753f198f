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
_JSON_OPTIMIZER, _JSON_SCHEDULER = "the DeepSpeed JSON's optimizer.params", "the DeepSpeed JSON's scheduler"


def options_that_name_the_model() -> list[str]:
    """The options that choose the starting weights of the model that trains."""
    return [name for name in schema.names_with(OnResume.SAME_WEIGHTS) if name not in schema.objective_fields()]


def data_identity(corpus: Corpus) -> str:
    """The number of training examples, and a digest of their tokens and order."""
    return f"{len(corpus.train):,} examples with digest {corpus.digest(corpus.train)}"


def optimization_identity(options: Json, json: DeepSpeedJson) -> Json:
    """The values that only --resume_from may change. The length of the schedule is free, as --max_steps is."""
    schedule = json.scheduler and {"type": json.scheduler.name} | {
        key: value for key, value in json.scheduler.params.items() if key != "total_num_steps"
    }
    values = {f"--{name}": options[name] for name in schema.names_with(OnResume.DELIBERATE)}
    return values | {_JSON_OPTIMIZER: json.optimizer.params if json.optimizer else {}, _JSON_SCHEDULER: schedule}


def run_identity(options: Json, json: DeepSpeedJson, objective: Objective, corpus: Corpus) -> Json:
    """What is known before the weights load. The caller adds each model's fingerprint once that model has loaded."""
    values = {f"--{name}": options[name] for name in schema.names_with(OnResume.FIXED)} | objective.identity()
    if json.optimizer:
        values["--optimizer"] = json.optimizer.name.lower()
    for name in set(schema.names_with(OnResume.SAME_WEIGHTS)) & set(schema.objective_fields()):
        values[f"has {name}"] = bool(options[name])
    # Turning on one such as momentum or amsgrad changes which state the optimizer has, so it is never allowed.
    params = json.optimizer.params if json.optimizer else {}
    values["the optimizer.params that are turned on"] = sorted(name for name, value in params.items() if value)
    return values | optimization_identity(options, json) | {TRAINING_DATA: data_identity(corpus)}


def _likely_causes(key: str) -> list[str]:
    """The options whose change would explain a difference in a digest."""
    if key == TRAINING_DATA:
        return [*schema.names_with(OnResume.SAME_DATA), "model_name"]
    return schema.names_with(OnResume.SAME_WEIGHTS) if "model" in key.split() else []


def eval_identity(corpus: Corpus, identity: Json) -> str:
    """Eval losses can be compared only while this stays the same: the examples, and any code that scores them."""
    code = [digest for key, digests in identity.items() if key.startswith(CODE_OF) for digest in digests]
    return " ".join([corpus.digest(corpus.eval), *code])


def mention_changed_code(recorded: Lineage, identity: Json) -> None:
    """Give a notice for the user's code that has been edited since the checkpoint, where that is allowed."""
    for key, digest in identity.items():
        if key.startswith(CODE_OF) and recorded["identity"].get(key, digest) != digest:
            console.notice(f"{key} has changed since the checkpoint, and the run continues with the new code")


def check_same_run(recorded: Lineage, identity: Json, options: Json, where: Path) -> None:
    """Raise a UserError that lists the differences.

    Other keys that only one side has are ignored, so releases can add some.
    """
    old_options = recorded["options"]
    # A run from before an option existed has run as its default says.
    old_values = Settings.recorded(old_options).as_json()
    newer = set(schema.names_with(OnResume.FIXED)) - set(old_options) - set(schema.objective_fields())
    before = {f"--{name}": old_values[name] for name in newer} | recorded["identity"]
    deliberate = {*(f"--{name}" for name in schema.names_with(OnResume.DELIBERATE)), _JSON_OPTIMIZER, _JSON_SCHEDULER}
    waived = [*deliberate] * bool(options["resume_from"]) + [TRAINING_DATA] * options["allow_changed_data"]
    waived += [key for key in identity if key.startswith(CODE_OF)]
    keys = [key for key in identity if key in before and identity[key] != before[key] and key not in waived]
    if not keys:
        return
    lines = [f"{where} belongs to a different run:"]
    for key in keys:
        lines.append(f"  {key}: was {before[key]}, is now {identity[key]}")
        changed = [name for name in _likely_causes(key) if options[name] != old_options.get(name, options[name])]
        lines += [f"    --{name}: was {old_options[name]}, is now {options[name]}" for name in changed]
    if deliberate.issuperset(keys):
        lines.append(f"To resume with the change, pass --resume_from {where}.")
    if keys == [TRAINING_DATA]:
        lines.append("To resume with the changed data, pass --allow_changed_data.")
    lines.append("To continue that run as it was, restore what has changed.")
    lines.append(
        "To start from scratch, choose another --output_dir, or pass --override_checkpoints, which moves the "
        "old run aside."
    )
    raise UserError("\n".join(lines))
