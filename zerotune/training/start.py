"""Where a command finds its run: not begun, at a checkpoint, or finished with no checkpoint left."""

from dataclasses import dataclass, replace

from zerotune import disk, ownership
from zerotune.checkpoint import folder, resume, trust
from zerotune.checkpoint.past import Past
from zerotune.checkpoint.stored import Checkpoint
from zerotune.distributed.ranks import Ranks
from zerotune.formats import CheckpointState, RunRecord
from zerotune.migration.records import as_recipe_was_read
from zerotune.settings import Requested, Settings, inheritance


@dataclass(frozen=True)
class New:
    """The run starts at step 0."""

    past: Past | None = None
    """A run that was killed before its first checkpoint, if the command names nothing but its folder."""


@dataclass(frozen=True)
class Resume:
    """The run has an intact checkpoint, which may be its last."""

    checkpoint: Checkpoint
    state: CheckpointState
    past: Past


@dataclass(frozen=True)
class Finished:
    """The folder has a final/ and no checkpoint. It is never trained over unasked."""

    record: RunRecord | None
    past: Past | None


Start = New | Resume | Finished


def _without_checkpoint(settings: Settings, names_no_inputs: bool) -> New | Finished:
    output = settings.output
    record = folder.read_run(output)
    past = Past.without_checkpoint(output, record) if record and record["mode"] == "train" else None
    if disk.is_occupied(output / ownership.FINAL):
        return Finished(record, past)
    return New(past if names_no_inputs else None)


def find_start(requested: Requested, ranks: Ranks) -> Start:
    """Look into the output folder, and change nothing in it. All ranks call this."""
    settings = requested.settings()
    if settings.benchmarking.is_on:
        return New()
    if checkpoint := resume.find(settings, ranks):
        return Resume(checkpoint, checkpoint.state(), Past.of(checkpoint))
    if settings.saving.override_checkpoints:
        return New()
    return ranks.on_first(lambda: _without_checkpoint(settings, requested.names_no_inputs))


def with_recorded_options(requested: Requested, start: Start) -> Requested:
    """The request, with whatever it leaves out taken from the run's record."""
    if start.past is None:
        return requested
    record = start.past.record
    step = start.state["step"] if isinstance(start, Resume) else 0
    requested = replace(requested, given=as_recipe_was_read(record, requested.given, requested.origins))
    continuing = inheritance.continuing(requested, record, step)
    if not requested.settings().model.trust_remote_code:
        trust.check_plugins(start.past.folder, continuing.inherited)
    inheritance.mention(continuing, record)
    if "classes" in record["given"]:  # Only classes that the user has listed say what a label of -1 means.
        continuing = continuing.changed(classes=continuing.values.get("classes"))
    return continuing
