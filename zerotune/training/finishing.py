"""The end of a run: its export and its report, and recognising a run that has already ended."""

import threading
import time
from pathlib import Path

from zerotune import console, disk, ownership
from zerotune.checkpoint import folder, identity, upload
from zerotune.checkpoint.export import ExportOptions, export, has_all_files, is_export_of
from zerotune.checkpoint.retention import Retention
from zerotune.checkpoint.stored import Checkpoint
from zerotune.distributed.ranks import Ranks
from zerotune.distributed.stop import StopRequest
from zerotune.errors import Stopped, UserError, ZerotuneError
from zerotune.formats import Best, Json, Lineage, RunRecord
from zerotune.hooks.confusion import of_the_result
from zerotune.hooks.episodes import rewind_episodes
from zerotune.hooks.files import rewind_lines
from zerotune.hooks.rewards import eval_result, is_judged_by_reward
from zerotune.planning.job import Job
from zerotune.report.page import write_report

_POLL_SECONDS = 0.1


def names_another_model(recorded: Lineage, job: Job) -> bool:
    """Whether the job names its starting model differently than the recorded run did."""
    options = job.settings.as_json()
    return any(recorded["options"][name] != options[name] for name in identity.options_that_name_the_model())


def _has_all_steps(record: RunRecord, job: Job) -> bool:
    if job.settings.general.early_stopping_patience:
        return record.get("planned_steps", record["steps"]) == job.order.total
    return record["steps"] == job.order.total


def check_result(record: RunRecord | None, job: Job, run_identity: Json) -> None:
    """Raise a UserError unless the folder's `final/`, whose checkpoints were deleted, is this run's whole result."""
    output = job.settings.output
    final = output / ownership.FINAL
    if not record or not _has_all_steps(record, job) or names_another_model(record, job) or not has_all_files(final):
        raise UserError(
            f"{final} exists, but it is not this run's whole result, and there is no checkpoint to resume from. "
            "Choose another --output_dir, or pass --override_checkpoints, which moves it aside."
        )
    identity.check_same_run(record, run_identity, job.settings, output)
    console.say(f"This run is already finished. The model is in {final}")


def _rewind_records(last: Checkpoint, planned_steps: int) -> bool:
    """Make the records end at the last step, if the run stopped early or was killed and then shortened.

    Returns whether they had more steps.
    """
    output = last.path.parent
    step = last.state()["step"]
    record = folder.read_run(output)
    if not record or record["steps"] <= step:
        return False
    ownership.make_way(output / ownership.METRICS)
    disk.write_bytes(output / ownership.METRICS, last.metrics())
    for name in (ownership.ROLLOUTS, ownership.GROUPS):
        if ownership.is_ours(output / name):
            rewind_lines(output / name, step)
    rewind_episodes(output, step)
    record["steps"] = step
    if step < planned_steps:
        record["planned_steps"] = planned_steps
    disk.write_json(output / ownership.RUN, record)
    return True


def _export_once(checkpoint: Checkpoint, destination: Path, options: ExportOptions) -> bool:
    """Returns whether the export had yet to be made."""
    if disk.is_occupied(destination) and not ownership.read_origin(destination) and not destination.is_mount():
        ownership.move_aside(destination)  # A mount point cannot be renamed, so the export moves its files out instead.
    if is_export_of(destination, checkpoint):
        return False
    export(checkpoint, destination, options)
    return True


def _export_best(output: Path, best: Best, options: ExportOptions, lines: list[Json]) -> None:
    checkpoint = Checkpoint(output / f"step_{best['step']}")
    destination = output / ownership.BEST
    is_reward = is_judged_by_reward(lines)
    console.say(f"The best checkpoint is {checkpoint.path}, with {eval_result(best['eval_loss'], is_reward)}")
    if fault := checkpoint.fault():
        console.notice(f"the best checkpoint cannot be exported: {fault}")
        return
    _export_once(checkpoint, destination, options)
    console.say(f"Its export, which is the run's result, is in {destination}")
    starting_loss = _eval_losses(lines).get(0)
    if starting_loss is not None and starting_loss < best["eval_loss"]:
        if is_reward:
            comparison = f"a lower eval reward than the starting model's {console.metric(-starting_loss)}"
        else:
            comparison = f"a higher eval loss than the starting model's {console.metric(starting_loss)}"
        console.notice(f"even the best checkpoint has {comparison}")


def _eval_losses(lines: list[Json]) -> dict[int, float]:
    """The eval loss by step."""
    return {line["step"]: line["eval_loss"] for line in lines if line.get("eval_loss") is not None}


def _compare_evaluations(lines: list[Json]) -> None:
    """Say what the first and the last evaluation found."""
    title = "Eval loss"
    values = _eval_losses(lines)
    if is_judged_by_reward(lines):
        title = "Eval reward"
        values = {step: -loss for step, loss in values.items()}
    if len(values) > 1:
        first, last = (f"{console.metric(values[step])} at step {step}" for step in (min(values), max(values)))
        console.say(f"{title}: {first}, and {last}")


def finish(last: Checkpoint, job: Job) -> None:
    """Write the exports and the report, unless that has been done. The first rank calls this."""
    output = last.path.parent
    state = last.state()
    final = output / ownership.FINAL
    report = output / ownership.REPORT
    options = ExportOptions(trust_remote_code=job.settings.model.trust_remote_code)
    with disk.writing(output):
        Retention.of(state).prune(output, state["options"]["keep_checkpoints"])
    folder.prune_tokens(output)
    is_rewound = _rewind_records(last, job.order.total)
    is_new = _export_once(last, final, options)
    if folder.read_run(output) and (is_new or is_rewound or not report.exists()):
        write_report([output], report)

    lines = folder.read_metrics(output)
    _compare_evaluations(lines)
    if result := of_the_result(folder.read_metric_lines(output), job.settings.saving.keep_best):
        step, confusion = result
        confusion.show(f"step {step:,}")
    if job.settings.saving.keep_best and state["best"]:
        _export_best(output, state["best"], options, lines)
    console.say(f"The {'adapter' if last.holds_adapter else 'model'} is in {final}, and a report in {report}")


def _upload(job: Job) -> None:
    saving = job.settings.saving
    output = job.settings.output
    has_best = saving.keep_best and has_all_files(output / ownership.BEST)
    try:
        repository = upload.repository(str(saving.push_to_hub), saving.hub_private_repo)
        upload.push(output / (ownership.BEST if has_best else ownership.FINAL), repository, saving.hub_revision)
    except ZerotuneError as error:
        console.notice(f"{error} The run itself is complete, and the same command tries the upload again")


def upload_result(job: Job, ranks: Ranks, stop: StopRequest) -> None:
    """Upload the best export or else the final one, if that was asked for. A signal to any rank ends the upload.

    All ranks call this. The first uploads in a thread, since the hub's library may wait in ways that no signal ends.
    """
    if not job.settings.saving.push_to_hub:
        return
    stop.deferred = True
    thread = threading.Thread(target=_upload, args=(job,), name="upload", daemon=True)
    if ranks.is_first:
        thread.start()
    while ranks.first_of(thread.is_alive()):
        if signal := ranks.first_of(stop.signal):
            stopped = Stopped(
                f"Stopped by {signal} during the upload. The run is complete, and the same command uploads it."
            )
            stopped.on_all_ranks = True
            stopped.abandons_threads = True
            raise stopped
        time.sleep(_POLL_SECONDS)
