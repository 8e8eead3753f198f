"""`zerotune evaluate`: held-out metrics for a run's checkpoints or for any model, as a table and a CSV."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from zerotune import console, disk, ownership, plugins
from zerotune.checkpoint import folder
from zerotune.checkpoint.stored import Checkpoint, checkpoints_in
from zerotune.data.corpus import check_sources
from zerotune.errors import UserError
from zerotune.options import Options, Settings, conflicts, recorded_options, resolve, schema
from zerotune.options.flags import Parser, given_values

# What a run's options say of its data and its loss also holds for a model that is measured beside it.
_SHARED = (
    *schema.Data.model_fields,
    *schema.Objective.model_fields,
    *schema.Samples.model_fields,
    "seed",
    "trust_remote_code",
)
_OF_THE_RUN = (*_SHARED, *schema.Model.model_fields, *schema.Adapters.model_fields, "eval_batch_size", "layout")


def _checkpoints(path: Path) -> list[Checkpoint]:
    found = [Checkpoint(path)] if Checkpoint(path).is_ours else checkpoints_in(path)
    if not found and folder.read_run(path):
        raise UserError(f"{path} has no checkpoint yet.")
    for checkpoint in found:
        if fault := checkpoint.fault():
            raise UserError(f"{checkpoint.path} is damaged: {fault}. Name the other checkpoints one by one.")
    return found


def _for_a_model(name: str, recorded: dict[str, Any]) -> dict[str, Any]:
    """With a run's data and loss, and that run's starting model as the reference."""
    values: dict[str, Any] = {key: recorded[key] for key in _SHARED if key in recorded} | {"model_name": name}
    if Options.model_construct(**values).has_reference and not values["ref_model"] and not recorded["random_init"]:
        values["ref_model"] = recorded["load_lora_from"] or recorded["model_name"]
    return values


def _targets(names: Sequence[str], given: dict[str, Any]) -> Iterator[tuple[str, Settings, list[Checkpoint]]]:
    checkpoints = {name: _checkpoints(Path(name)) for name in names}
    recorded = {name: recorded_options(found[-1].state()) for name, found in checkpoints.items() if found}
    for name, found in checkpoints.items():
        if found:
            values = {key: recorded[name][key] for key in _OF_THE_RUN if key in recorded[name]}
        else:  # a model takes after a run named beside it, or else the run whose final/ it is
            run = folder.read_run(Path(name).parent) if Path(name).name == ownership.FINAL else {}
            own = recorded_options(run) if run else {}
            has_data = "dataset_name" in given or "eval_dataset" in given
            values = _for_a_model(name, next(iter(recorded.values()), {} if has_data else own))
        if "dataset_name" in given:  # data named here is all for measuring, unless a share of it is asked for
            values["eval_dataset"] = () if "eval_fraction" in given else given["dataset_name"]
        wanted = Options.model_construct(**values | given)
        values = {key: value for key, value in values.items() if key not in conflicts.inapplicable(wanted)} | given
        if values.get("eval_dataset") and values.get("objective") != "kto":  # kto borrows training rows' answers
            values["dataset_name"] = values["eval_dataset"]
        if "dataset_name" not in values:
            raise UserError(f"{name} is not a run's folder, so name the data to measure it on: --eval_dataset FILE.")
        settings = resolve(values)
        check_sources(settings.options)
        yield name, settings, found


def _publish(rows: dict[str, dict[str, float]], output: Path) -> None:
    names = list(dict.fromkeys(key for row in rows.values() for key in row))
    cells = [[name, *(f"{row[key]:.4f}" if key in row else "" for key in names)] for name, row in rows.items()]
    console.say(console.table([["model", *(key.removeprefix("eval_") for key in names)], *cells]))
    if output.is_dir():
        ownership.make_way(output := output / ownership.EVALUATION)
    lines = ([name, *(row.get(key, "") for key in names)] for name, row in rows.items())
    disk.write_bytes(output, disk.as_csv([["model", *names], *lines]))
    console.say(f"Wrote {output}")


def main(words: Sequence[str]) -> None:
    about = "Held-out metrics. A run brings its own options; training flags change them, or give a model its data."
    parser = Parser("evaluate", about, "RUN_OR_MODEL... [flags]")
    parser.add_argument(
        "targets",
        nargs="+",
        type=os.path.expanduser,
        metavar="RUN_OR_MODEL",
        help="A run's folder, a checkpoint, or a model.",
    )
    parser.add_argument(
        "--scorer", metavar="FILE.py:FUNCTION", help="(prompt, response) -> a number, for generated answers."
    )
    parser.add_argument(
        "--output",
        type=disk.user_path,
        metavar="FILE",
        help="Default: evaluation.csv, in the run's folder if there is one run.",
    )
    parsed = parser.add_options().read(words)
    given = given_values(parsed)
    reward_model = given.pop("reward_model", None)
    targets = list(_targets(parsed.targets, given))
    if not targets[0][1].options.verbose:
        console.quiet_libraries()
    scorer = plugins.from_file(parsed.scorer, "--scorer").function if parsed.scorer else None

    from zerotune.engine.ranks import join
    from zerotune.run.evaluation import Judges, Target, evaluate_target

    ranks = join()
    rows: dict[str, dict[str, float]] = {}
    with ranks.explaining_failures():
        for target in targets:
            rows |= evaluate_target(Target(*target), Judges(scorer, reward_model), ranks)
        first = Path(parsed.targets[0])
        output = parsed.output or (first if len(parsed.targets) == 1 and folder.read_run(first) else Path())
        ranks.on_first(lambda: _publish(rows, output))
