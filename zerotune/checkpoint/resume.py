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
    with ranks.together():
        mine = checkpoint.fault(ranks.index, ranks.count)
    return ranks.first_of(mine)


def _newest_intact(output: Path, ranks: Ranks) -> tuple[Checkpoint | None, list[Checkpoint]]:
    """The newest intact checkpoint, and the damaged ones that are newer."""
    damaged: list[Checkpoint] = []
    for checkpoint in reversed(ranks.on_first(lambda: stored.checkpoints_in(output))):
        if not (fault := _fault(checkpoint, ranks)):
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

    def place(options: Json) -> str | None:
        return options["resume_from"] and os.path.relpath(options["resume_from"], options["output_dir"])

    if (named := origin_id(settings.saving)) and named == state.get("origin_id"):
        return True
    return state["origin"] == origin(settings.saving) or place(state["options"]) == place(settings.as_json())


def _is_restart(state: CheckpointState, settings: Settings) -> bool:
    """Whether this is a --resume_from run that is started again, and so must not go back to where it began."""
    given = {name: value for name, value in settings.as_json().items() if name in settings.given}
    now = optimization_identity(state["options"] | given, settings.deepspeed)
    return _has_same_origin(state, settings) and all(state["identity"].get(key, now[key]) == now[key] for key in now)


def find(settings: Settings, ranks: Ranks) -> Checkpoint | None:
    """The checkpoint to resume from, or None to start at step 0. It changes nothing on disk."""
    saving = settings.saving
    output = settings.output
    newest, damaged = (None, []) if saving.override_checkpoints else _newest_intact(output, ranks)
    if saving.resume_from and not (newest and _is_restart(newest.state(), settings)):
        chosen = Checkpoint(Path(saving.resume_from))
        if not chosen.is_ours:
            raise UserError(f"--resume_from: {chosen.path} is not a checkpoint. Name a run's step_N folder.")
        if fault := _fault(chosen, ranks):
            raise UserError(f"--resume_from: {chosen.path} is damaged: {fault}. Choose another.")
        return chosen
    if damaged and newest is None:
        raise UserError(f"every checkpoint in {output} is damaged. Pass --override_checkpoints to start from scratch.")
    return newest


def clear_the_way(settings: Settings, start: Checkpoint | None) -> None:
    """Move aside the checkpoints that are not this run's past.

    The first rank calls this once the run is sure to start.
    """
    saving = settings.saving
    output = settings.output
    is_own = start is not None and start.is_in(output) and not saving.override_checkpoints
    last_own = start.state()["step"] if start and is_own else 0
    later = [checkpoint for checkpoint in stored.checkpoints_in(output) if checkpoint.step > last_own]
    if start and is_own and origin(saving) != str(start.path.resolve()):
        with disk.writing(output):
            for damaged in later:  # `find` would have chosen them otherwise.
                damaged.path.rename(disk.unused_name(output / f"damaged_{damaged.path.name}"))
    elif later or saving.override_checkpoints or (start and not is_own):
        models = (settings.values[name] for name in schema.names_with(OnResume.SAME_WEIGHTS) if schema.is_path(name))
        folder.move_aside(output, later, [str(path) for path in (*models, start and start.path) if path])
