"""The end of a run: its export and its report, and recognising a run that has already ended."""

import threading
import time
from pathlib import Path

from zerotune import console, disk, ownership
from zerotune.checkpoint import folder, identity, upload
from zerotune.checkpoint.export import ExportOptions, export, has_all_files, is_export_of, mention_differences
from zerotune.checkpoint.retention import Retention
from zerotune.checkpoint.stored import Checkpoint
from zerotune.distributed.ranks import Ranks
from zerotune.distributed.stop import StopRequest
from zerotune.errors import Stopped, UserError, ZerotuneError
from zerotune.formats import Best, Json, Lineage
from zerotune.hooks.files import rewind_rollouts
from zerotune.plan.job import Job
from zerotune.report.page import write_report

_POLL_SECONDS = 0.1


def names_another_model(recorded: Lineage, job: Job) -> bool:
    """Whether the job names its starting model differently than the recorded run did."""
    return any(
        recorded["options"][name] != job.recorded_options[name] for name in identity.options_that_name_the_model()
    )


def is_finished_without_checkpoints(job: Job, run_identity: Json) -> bool:
    """Whether the folder holds this run's `final/`, whose checkpoints were deleted.

    It is never trained over unasked.
    """
    settings, final = job.settings, job.settings.output / ownership.FINAL
    if settings.benchmarking.is_on or settings.saving.override_checkpoints or not disk.is_occupied(final):
        return False
    record = folder.read_run(settings.output)
    steps = record and record.get(
        "planned_steps" if settings.general.early_stopping_patience else "steps", record["steps"]
    )
    if not record or steps != job.order.total or names_another_model(record, job) or not has_all_files(final):
        raise UserError(
            f"{final} exists, but it is not this run's whole result, and there is no checkpoint to resume from. "
            "Choose another --output_dir, or pass --override_checkpoints, which moves it aside."
        )
    identity.check_same_run(record, run_identity, job.recorded_options, settings.output)
    console.say(f"This run is already finished. The model is in {final}")
    return True


def _rewind_records(last: Checkpoint, planned_steps: int) -> bool:
    """Make the records end at the last step, if the run stopped early or was killed and then shortened.

    Returns whether they had more steps.
    """
    output, step = last.path.parent, last.state()["step"]
    if not (record := folder.read_run(output)) or record["steps"] <= step:
        return False
    ownership.make_way(output / ownership.METRICS)
    disk.write_bytes(output / ownership.METRICS, last.metrics())
    if ownership.is_ours(output / ownership.ROLLOUTS):
        rewind_rollouts(output / ownership.ROLLOUTS, step)
    disk.write_json(
        output / ownership.RUN,
        record | {"steps": step} | ({"planned_steps": planned_steps} if step < planned_steps else {}),
    )
    return True


def _export_once(checkpoint: Checkpoint, destination: Path, options: ExportOptions) -> bool:
    """Returns whether the export had yet to be made."""
    if disk.is_occupied(destination) and not ownership.read_origin(destination) and not destination.is_mount():
        ownership.move_aside(destination)  # A mount point cannot be renamed, so the export moves its files out instead.
    if is_new := not is_export_of(destination, checkpoint):
        export(checkpoint, destination, options)
    return is_new


def _export_best(output: Path, best: Best, options: ExportOptions) -> Path | None:
    checkpoint, destination = Checkpoint(output / f"step_{best['step']}"), output / ownership.BEST
    console.say(f"The best checkpoint is {checkpoint.path}, with eval loss {best['eval_loss']:.4f}")
    if fault := checkpoint.fault():
        console.notice(f"the best checkpoint cannot be exported: {fault}")
        return None
    _export_once(checkpoint, destination, options)
    console.say(f"Its export is in {destination}")
    return destination


def finish(last: Checkpoint, job: Job) -> None:
    """Write the exports and the report, unless that has been done. The first rank calls this."""
    output, state, saving = last.path.parent, last.state(), job.settings.saving
    final, report = output / ownership.FINAL, output / ownership.REPORT
    options = ExportOptions(trust_remote_code=job.settings.model.trust_remote_code)
    with disk.writing(output):
        Retention.of(state).prune(output, state["options"]["keep_checkpoints"])
    is_rewound = _rewind_records(last, job.order.total)
    if is_new := _export_once(last, final, options):
        mention_differences(last.state()["options"])
    if folder.read_run(output) and (is_new or is_rewound or not report.exists()):
        write_report([output], report)
    evaluations = [line for line in folder.read_metrics(output) if line.get("eval_loss") is not None]
    if len(evaluations) > 1:
        first, newest = (
            f"{line['eval_loss']:.4f} at step {line['step']}" for line in (evaluations[0], evaluations[-1])
        )
        console.say(f"Eval loss: {first}, and {newest}")
    best = _export_best(output, state["best"], options) if saving.keep_best and state["best"] else None
    start = evaluations[0]["eval_loss"] if evaluations and evaluations[0]["step"] == 0 else None
    if best and state["best"] and start is not None and start < state["best"]["eval_loss"]:
        console.notice(f"even the best checkpoint has a higher eval loss than the starting model's {start:.4f}")
    console.say(f"The {'adapter' if last.holds_adapter else 'model'} is in {final}, and a report in {report}")


def _upload(job: Job) -> None:
    saving, output = job.settings.saving, job.settings.output
    has_best = saving.keep_best and has_all_files(output / ownership.BEST)
    try:
        repository = upload.repository(str(saving.push_to_hub), saving.hub_private_repo)
        upload.push(output / (ownership.BEST if has_best else ownership.FINAL), repository)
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
            stopped.on_all_ranks = stopped.abandons_threads = True
            raise stopped
        time.sleep(_POLL_SECONDS)
