"""run.json, which records what was run, on which hardware, and with which versions."""

import importlib.metadata
import platform
import uuid
from pathlib import Path

from zerotune import disk, ownership
from zerotune.checkpoint import folder, resume
from zerotune.checkpoint.stored import Checkpoint
from zerotune.engine.build import LoadedModel
from zerotune.formats import Json, KernelChoice, Lineage, RunRecord
from zerotune.plan.job import Job
from zerotune.redaction import without_credentials
from zerotune.version import VERSION

_LIBRARIES = ("torch", "deepspeed", "transformers", "tokenizers", "datasets", "peft")


def _earlier_run_id(job: Job, start: Checkpoint | None, identity: Json) -> str | None:
    """A run keeps its id, which is also W&B's, for as long as it stays in its folder."""
    settings = job.settings
    if start:
        return start.state()["run_id"] if start.is_in(settings.output) else None
    if settings.benchmarking.is_on or settings.saving.override_checkpoints:
        return None
    before = folder.read_run(settings.output)  # The run may have been killed before its first checkpoint.
    return before["run_id"] if before and before["identity"] == identity and before["mode"] == "train" else None


def open_records(
    job: Job, loaded: LoadedModel, start: Checkpoint | None, identity: Json, kernel_choices: dict[str, KernelChoice]
) -> tuple[Path, Lineage]:
    """Write run.json, and start metrics.jsonl. Returns their folder, and what every checkpoint records of the run.

    A benchmark in the folder of a training run keeps both files in a subfolder.
    """
    settings, saving = job.settings, job.settings.saving
    runner = loaded.runner
    earlier_origin = start.state().get("origin_id") if start and saving.resume_from else None
    lineage: Lineage = {
        "run_id": _earlier_run_id(job, start, identity) or uuid.uuid4().hex[:12],
        "origin": resume.origin(saving),
        "origin_id": resume.origin_id(saving) or earlier_origin,
        "identity": identity,
        "options": job.recorded_options,
        "kernel_choices": kernel_choices,
        "commits": dict(settings.commits),
    }
    home, history = settings.output, start.metrics() if start else b""
    if not settings.benchmarking.is_on:
        resume.clear_the_way(settings, start)
    elif folder.holds_training(home):
        home = home / "bench"
    versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    record: RunRecord = {
        "format_version": folder.FORMAT_VERSION,
        "mode": "measure" if settings.benchmarking.is_on else "train",
        **lineage,
        "steps": job.order.total,
        "deepspeed": without_credentials(job.setup.deepspeed_config()),
        "model": {
            "parameters": runner.sizes.parameters,
            "trainable": runner.model.trainable,
            "path": str(runner.model.path),
            "kernels": loaded.kernels,
        },
        "versions": {"zerotune": VERSION, "python": platform.python_version(), **versions},
        "hardware": {"device": job.device.name, "memory_bytes": job.device.memory, "ranks": settings.ranks},
        "data": job.corpus.summary(),
    }
    ownership.make_way(home / ownership.RUN, home / ownership.METRICS)
    disk.write_json(home / ownership.RUN, record)
    disk.write_bytes(home / ownership.METRICS, history)
    return home, lineage
