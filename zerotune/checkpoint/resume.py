"""Find the checkpoint to resume from, and clear the output folder of what could later be mistaken for this run's."""

import os
from pathlib import Path

from zerotune import console, disk
from zerotune.checkpoint import folder, stored
from zerotune.checkpoint.identity import optimization_identity
from zerotune.checkpoint.stored import Checkpoint
from zerotune.distributed.ranks import Ranks
from zerotune.errors import UserError
from zerotune.formats import CheckpointState, Json
from zerotune.options.fields import OnResume
from zerotune.options.sections import Saving
from zerotune.settings import Settings, schema


def _fault(checkpoint: Checkpoint, ranks: Ranks) -> str | None:
    """The ranks each verify a share of the files, and all return the first fault that any of them has found."""
    with ranks.together():
        local_fault = checkpoint.fault(ranks.index, ranks.count)
    return ranks.first_of(local_fault)


def _newest_intact(output: Path, ranks: Ranks) -> tuple[Checkpoint | None, list[Checkpoint]]:
    """The newest intact checkpoint, and the damaged ones that are newer."""
    damaged: list[Checkpoint] = []
    # One rank lists the folder, so that all ranks verify the same checkpoints in the same order.
    checkpoints = ranks.on_first(lambda: stored.checkpoints_in(output))
    for checkpoint in reversed(checkpoints):
        fault = _fault(checkpoint, ranks)
        if not fault:
            return checkpoint, damaged
        console.notice(f"{checkpoint.path} is damaged and is skipped: {fault}")
        damaged.append(checkpoint)
    return None, damaged


def origin(saving: Saving) -> str | None:
    """The absolute path of the checkpoint that --resume_from names."""
    return saving.resume_from and str(Path(saving.resume_from).resolve())


def origin_id(saving: Saving) -> str | None:
    """The id of the checkpoint that --resume_from names, while that exists."""
    try:
        return saving.resume_from and Checkpoint(Path(saving.resume_from)).state()["id"]
    except (OSError, ValueError, KeyError, stored.Damaged):
        return None


def _has_same_origin(state: CheckpointState, settings: Settings) -> bool:
    """The origin may have been rotated out and the project moved, so its path from the output folder counts too."""

    def relative_origin(options: Json) -> str | None:
        return options["resume_from"] and os.path.relpath(options["resume_from"], options["output_dir"])

    named_id = origin_id(settings.saving)
    if named_id and named_id == state.get("origin_id"):
        return True
    if state["origin"] == origin(settings.saving):
        return True
    return relative_origin(state["options"]) == relative_origin(settings.as_json())


def _is_restart(state: CheckpointState, settings: Settings) -> bool:
    """Whether this is a --resume_from run that is started again, and so must not go back to where it began."""
    given = {name: value for name, value in settings.as_json().items() if name in settings.given}
    identity = optimization_identity(state["options"] | given, settings.deepspeed)
    if not _has_same_origin(state, settings):
        return False
    # A key that the checkpoint has not recorded counts as unchanged.
    return all(state["identity"].get(key, value) == value for key, value in identity.items())


def find(settings: Settings, ranks: Ranks) -> Checkpoint | None:
    """The checkpoint to resume from, or None to start at step 0. It changes nothing on disk."""
    saving = settings.saving
    output = settings.output
    newest = None
    damaged: list[Checkpoint] = []
    if not saving.override_checkpoints:
        newest, damaged = _newest_intact(output, ranks)
    if saving.resume_from and not (newest and _is_restart(newest.state(), settings)):
        chosen = Checkpoint(Path(saving.resume_from))
        if not chosen.is_ours:
            raise UserError(f"--resume_from: {chosen.path} is not a checkpoint. Name a run's step_N folder.")
        fault = _fault(chosen, ranks)
        if fault:
            raise UserError(f"--resume_from: {chosen.path} is damaged: {fault}. Choose another.")
        return chosen
    if damaged and newest is None:
        raise UserError(f"every checkpoint in {output} is damaged. Pass --override_checkpoints to start from scratch.")
    return newest


def _paths_in_use(settings: Settings, start: Checkpoint | None) -> list[str]:
    """The models and the checkpoint that this run reads, which must not be moved aside."""
    paths = []
    for name in schema.names_with(OnResume.SAME_WEIGHTS):
        if schema.is_path(name) and settings.values[name]:
            paths.append(str(settings.values[name]))
    if start:
        paths.append(str(start.path))
    return paths


def clear_the_way(settings: Settings, start: Checkpoint | None) -> None:
    """Move aside the checkpoints that are not this run's past.

    The first rank calls this once the run is sure to start.
    """
    saving = settings.saving
    output = settings.output
    continues_in_place = start is not None and start.is_in(output) and not saving.override_checkpoints
    last_kept_step = 0
    if start and continues_in_place:
        last_kept_step = start.state()["step"]
    later = [checkpoint for checkpoint in stored.checkpoints_in(output) if checkpoint.step > last_kept_step]
    if start and continues_in_place and origin(saving) != str(start.path.resolve()):
        with disk.writing(output):
            for damaged in later:  # `find` would have chosen them otherwise.
                damaged.path.rename(disk.unused_name(output / f"damaged_{damaged.path.name}"))
    elif later or saving.override_checkpoints or (start and not continues_in_place):
        folder.move_aside(output, later, last_kept_step, _paths_in_use(settings, start))
