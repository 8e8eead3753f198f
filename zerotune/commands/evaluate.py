"""`zerotune evaluate`: eval metrics for a run's checkpoints or for any model, as a table and a CSV."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from zerotune import console, disk, launchers, objectives, ownership, plugins
from zerotune.checkpoint import folder, sweep_folder, trust
from zerotune.checkpoint.past import Past
from zerotune.checkpoint.results import model_in, result_among
from zerotune.checkpoint.stored import DESCRIPTION, Checkpoint, checkpoints_in
from zerotune.commands import check_quickly
from zerotune.errors import UserError
from zerotune.formats import Json
from zerotune.options import sections
from zerotune.settings import Requested, Settings, conflicts, request, schema
from zerotune.settings.flags import Parser, given_values
from zerotune.settings.recipes.translation import translate
from zerotune.training.earlier_work import EarlierWork
from zerotune.training.scores import best_rows


def _of_data_and_loss(recorded: Json) -> Json:
    """The recorded options that also apply to a model that is evaluated beside the run."""
    names = (*sections.Data.model_fields, *schema.objective_fields(), *sections.Samples.model_fields)
    values = {name: recorded[name] for name in (*names, "seed")}
    # The run's server may be gone, or may be serving a run whose weights an evaluation must not replace.
    values.pop("sampler_url")
    return values


def _of_the_run(recorded: Json) -> Json:
    names = (*sections.Model.model_fields, *sections.Adapters.model_fields, "eval_batch_size", "layout")
    return _of_data_and_loss(recorded) | {name: recorded[name] for name in names}


def _recorded(options: Json) -> Json:
    """A run's options without the objective's own defaults, which may be others once a flag has changed the loss."""
    values = Settings.of(options | {"trust_remote_code": False}).as_json()
    for name in Settings.of(values).make_objective().Options.model_fields:
        if getattr(Settings.of(values | {name: None}).make_objective().options, name) == values[name]:
            values[name] = None
    return values


def _checkpoints(path: Path) -> list[Checkpoint]:
    found = [Checkpoint(path)] if Checkpoint(path).is_ours else checkpoints_in(path)
    if not found and folder.read_run(path):
        raise UserError(f"{path} has no checkpoint yet.")
    for checkpoint in found:
        if fault := checkpoint.fault():
            raise UserError(f"{checkpoint.path} is damaged: {fault}. Name the other checkpoints one by one.")
    if found and not Checkpoint(path).is_ours:
        result_among(found)  # It says which row of the table is the run's result.
    return found


def _for_a_model(name: str, recorded: Json | None) -> Json:
    """A model is evaluated with a run's data and loss, and with that run's starting model as the reference."""
    if not recorded:
        return {"model_name": name}
    values = _of_data_and_loss(recorded) | {"model_name": name}
    needs = Settings.of(recorded).needs
    if needs and needs.reference and not needs.reference_model and not recorded["random_init"]:
        values["ref_model"] = recorded["load_lora_from"] or recorded["model_name"]
    return values


def _check_code(run: Path, model: Path, options: Json, given: Json) -> None:
    """Refuse to run the code that comes with a run, unless this command trusts it or names it itself."""
    if Settings.of({"trust_remote_code": given.get("trust_remote_code")}).model.trust_remote_code:
        return
    trust.check_model_code(model, options, is_trusted=False)
    trust.check_plugins(run, {name: value for name, value in options.items() if name not in given})


def _its_run(model: Path, given: Json) -> Past | None:
    """The run whose final/ or best/ this is, unless the command names data of its own."""
    if model.name not in ownership.EXPORTS or "dataset_name" in given or "eval_dataset" in given:
        return None
    run = folder.read_run(model.parent)
    if run is None:
        return None
    _check_code(model.parent, model, run["options"], given)
    return Past.without_checkpoint(model.parent, run)


def _request(name: str, recorded: Json, given: Json) -> Requested:
    """The command's options over those that a run brings."""
    values = dict(recorded)
    for kind in objectives.REGISTERED.values():
        if any(map(given.get, kind.implied_by)):  # So an environment can also measure a run of another objective.
            values["objective"] = kind.name
    if "dataset_name" in given:  # All of it is evaluated, unless a fraction is asked for.
        values["eval_dataset"] = () if "eval_fraction" in given else given["dataset_name"]
    wanted = Settings.of(values | given)
    for option in conflicts.unused(wanted):  # A flag may have changed the objective or the loss.
        values.pop(option, None)
    values |= given
    if values.get("eval_dataset") and not (wanted.needs and wanted.needs.reads_training_data):
        values["dataset_name"] = values["eval_dataset"]  # This spares tokenizing the training data.
    if "dataset_name" not in values:
        raise UserError(f"{name} is not a run's folder, so name the data to evaluate it on: --eval_dataset FILE.")
    requested = request(values)
    # What the run had turned off stays off, whatever today's default is.
    turned_off = {option: None for option, value in values.items() if value is None}
    return replace(requested, suggested=turned_off | requested.suggested)


def _with_moved_data(given: Json, checkpoints: dict[str, list[Checkpoint]], recorded: dict[str, Json]) -> Json:
    """If --dataset_name only says where the runs' data is now, it goes into `recorded`, and they keep their splits."""
    from zerotune.checkpoint.kept_corpus import is_moved_data

    sources = Settings.of({"dataset_name": given["dataset_name"]}).data.dataset_name
    if not (recorded and all(is_moved_data(Past.of(checkpoints[name][-1]), sources) for name in recorded)):
        return given
    for options in recorded.values():
        options["dataset_name"] = sources
    return {option: value for option, value in given.items() if option != "dataset_name"}


def _with_parents_expanded(names: Sequence[str]) -> Iterator[str]:
    """A folder of runs stands for those of them that have a checkpoint."""
    for name in names:
        runs = sweep_folder.runs_in(Path(name))
        if not runs and not sweep_folder.read_sweep(Path(name)):
            yield name
            continue
        saved = [run for run in runs if checkpoints_in(run)]
        if not saved:
            raise UserError(f"no run in {name} has a checkpoint.")
        for run in runs:
            if run not in saved:
                console.notice(f"{run} has no checkpoint, and is left out")
        yield from map(str, saved)


def _targets(
    names: Sequence[str], given: Json
) -> Iterator[tuple[str, Requested, list[Checkpoint], Past | None, EarlierWork]]:
    earlier = EarlierWork()
    checkpoints = {name: _checkpoints(Path(name)) for name in _with_parents_expanded(names)}
    recorded = {name: _recorded(found[-1].state()["options"]) for name, found in checkpoints.items() if found}
    if "dataset_name" in given:
        given = _with_moved_data(given, checkpoints, recorded)
    for name, found in checkpoints.items():
        run = None
        if found:
            last = found[-1]
            _check_code(last.path.parent, last.path / DESCRIPTION, last.state()["options"], given)
            requested = _request(name, _of_the_run(recorded[name]), given)
            requested.checked()  # Its files need not exist any more, since the run has their tokens.
        else:
            # A model takes the options of a run that is named beside it, or else those of its own run.
            beside = [Past.of(kept[-1]) for kept in checkpoints.values() if kept]
            run = beside[0] if beside else _its_run(Path(name), given)
            options = next(iter(recorded.values()), None)
            if run and not beside:
                options = _recorded(run.record["options"])
            requested = _request(name, _for_a_model(name, options), given)
            check_quickly(requested)
        yield name, requested, found, run, earlier


def _publish(rows: dict[str, dict[str, float]], output: Path | None) -> None:
    metrics = list(dict.fromkeys(metric for row in rows.values() for metric in row))
    remarks, notes = best_rows(rows)
    shown = [["model", *(metric.removeprefix("eval_") for metric in metrics), ""]]
    stored: list[list[object]] = [["model", *metrics]]
    for model, row in rows.items():
        cells = [console.metric(row[metric]) if metric in row else "" for metric in metrics]
        shown.append([model, *cells, remarks.get(model, "")])
        stored.append([model, *(row.get(metric, "") for metric in metrics)])
    console.say("\n".join([console.table(shown), *notes]))
    if output is None:
        return
    if output.is_dir():
        output = output / ownership.EVALUATION
        ownership.make_way(output)
    disk.write_bytes(output, disk.as_csv(stored))
    console.say(f"Wrote {output}")


def _default_output(targets: Sequence[str]) -> Path:
    first = Path(targets[0])
    if len(targets) == 1 and (folder.read_run(first) or sweep_folder.runs_in(first)):
        return first
    return Path()


class EvalRequest(NamedTuple):
    """What to evaluate, and what to measure beside the objective's metrics."""

    targets: Sequence[str]
    scorer: str | None
    checks_calls: bool
    call_max_new_tokens: int | None


def show(
    asked: EvalRequest, values: Json, output: Path | None, quiets_libraries: bool = False
) -> dict[str, dict[str, float]]:
    """Evaluate each run or model, and print and return the metrics. They are also written to any `output`."""
    if not asked.targets:
        raise UserError("name a run, a checkpoint or a model to evaluate.")
    if asked.call_max_new_tokens is not None and asked.call_max_new_tokens < 1:
        raise UserError("--tool_call_max_new_tokens must be 1 or more.")
    given = translate(values, 1).options
    reward_model = given.pop("reward_model", None)
    targets = list(_targets(asked.targets, given))
    settings = targets[0][1].settings()
    if quiets_libraries and not settings.general.verbose:
        console.quiet_libraries()
    reward_model = reward_model and model_in(reward_model, settings.model.trust_remote_code)
    scorer = plugins.from_file(asked.scorer, "--scorer").function if asked.scorer else None

    from zerotune.distributed import patches
    from zerotune.distributed.startup import join
    from zerotune.training.evaluation import CallCheck, EvalTarget, Judges, evaluate_target

    calls = CallCheck(asked.checks_calls, asked.call_max_new_tokens)
    rows: dict[str, dict[str, float]] = {}
    with patches.undone_on_exit():
        ranks = join()
        with ranks.explaining_failures():
            for target in targets:
                rows |= evaluate_target(EvalTarget(*target), Judges(scorer, reward_model), calls, ranks)
            ranks.on_first(lambda: _publish(rows, output))
    return rows


def main(words: Sequence[str]) -> None:
    """Evaluate each run or model that is named, and write the table."""
    about = "Compute eval metrics. A run brings its own options, which training flags override. A model needs data."
    parser = Parser("evaluate", about, "RUN_OR_MODEL... [flags]")
    parser.add_argument(
        "targets",
        nargs="+",
        type=os.path.expanduser,
        metavar="RUN_OR_MODEL",
        help="A run's folder, a checkpoint, or a model.",
    )
    parser.add_argument(
        "--scorer",
        metavar="FILE.py:FUNCTION",
        help="Scores each answer, given (prompt, response) and any columns that it names.",
    )
    parser.add_argument(
        "--no_tool_call_accuracy", action="store_true", help="Do not generate the eval turns that have tool calls."
    )
    parser.add_argument(
        "--tool_call_max_new_tokens",
        type=int,
        metavar="N",
        help="The most tokens for such a turn. Default: twice those of the expected turn, and 64 more.",
    )
    parser.add_argument(
        "--output",
        type=disk.user_path,
        metavar="FILE",
        help="Default: evaluation.csv, in the run's folder if there is one run.",
    )
    parsed = parser.add_options().read(words)
    launchers.adopt_rank()
    asked = EvalRequest(
        parsed.targets, parsed.scorer, not parsed.no_tool_call_accuracy, parsed.tool_call_max_new_tokens
    )
    show(asked, given_values(parsed), parsed.output or _default_output(parsed.targets), quiets_libraries=True)
