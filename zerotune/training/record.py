"""run.json, which records what was run, on which hardware, and with which versions."""

import importlib.metadata
import os
import platform
import uuid
from pathlib import Path

from zerotune import disk, ownership
from zerotune.checkpoint import folder, resume, tokens
from zerotune.engine.build import LoadedModel
from zerotune.formats import Json, KernelChoice, Lineage, ModelEntry, RunRecord
from zerotune.planning.job import Job
from zerotune.redaction import without_credentials
from zerotune.training.start import Resume, Start
from zerotune.version import VERSION

_LIBRARIES = ("torch", "deepspeed", "transformers", "tokenizers", "datasets", "peft")


def _earlier_run_id(job: Job, start: Start, identity: Json) -> str | None:
    """A run keeps its id, which is also W&B's, for as long as it stays in its folder."""
    settings = job.settings
    if isinstance(start, Resume):
        return start.state["run_id"] if start.checkpoint.is_in(settings.output) else None
    if settings.benchmarking.is_on or settings.saving.override_checkpoints:
        return None
    before = folder.read_run(settings.output)  # The run may have been killed before its first checkpoint.
    if before and before["identity"] == identity and before["mode"] == "train":
        return before["run_id"]
    return None


def _lineage(job: Job, start: Start, identity: Json, kernel_choices: dict[str, KernelChoice]) -> Lineage:
    settings = job.settings
    origin_id = resume.origin_id(settings.saving)
    if origin_id is None and settings.saving.resume_from and isinstance(start, Resume):
        origin_id = start.state.get("origin_id")  # The checkpoint that it began from has been rotated out.
    return {
        "run_id": _earlier_run_id(job, start, identity) or uuid.uuid4().hex[:12],
        "origin": resume.origin(settings.saving),
        "origin_id": origin_id,
        "identity": identity,
        "options": settings.as_json(),
        "given": sorted(settings.given),
        "working_folder": os.getcwd(),
        "kernel_choices": kernel_choices,
        "commits": dict(settings.commits),
        "loading": settings.loading._asdict(),
        "templates_strings": job.corpus.templates_strings,
        "tokens": None,
        "token_rules": start.past.record["token_rules"] if start.past else None,
    }


def _model_summary(loaded: LoadedModel) -> ModelEntry:
    runner = loaded.runner
    return {
        "parameters": runner.sizes.parameters,
        "trainable": runner.model.trainable,
        "path": str(runner.model.path),
        "kernels": loaded.kernels,
    }


def _run_record(job: Job, model: ModelEntry, lineage: Lineage) -> RunRecord:
    versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    return {
        "format_version": folder.FORMAT_VERSION,
        "mode": "measure" if job.settings.benchmarking.is_on else "train",
        **lineage,
        "steps": job.order.total,
        "deepspeed": without_credentials(job.setup.deepspeed_config()),
        "model": model,
        "versions": {"zerotune": VERSION, "python": platform.python_version(), **versions},
        "hardware": {"device": job.device.name, "memory_bytes": job.device.memory, "ranks": job.settings.ranks},
        "data": job.corpus.summary(),
    }


def record_intent(job: Job, start: Start, identity: Json) -> None:
    """Write a first run.json before the weights load, so that the folder alone can restart a run that ends there."""
    file = job.settings.output / ownership.RUN
    if os.path.lexists(file):
        return  # An earlier run's record stays until this one is certain to train.
    if job.settings.saving.override_checkpoints:
        return  # The record would be moved aside as if it were an earlier run's.
    sizes = job.setup.sizes
    model: ModelEntry = {"parameters": sizes.parameters, "trainable": sizes.trainable, "path": "not loaded"}
    disk.write_json(file, _run_record(job, model, _lineage(job, start, identity, {})))


def open_records(
    job: Job, loaded: LoadedModel, start: Start, identity: Json, kernel_choices: dict[str, KernelChoice]
) -> tuple[Path, Lineage]:
    """Store the tokens, write run.json, and start metrics.jsonl.

    Returns the folder of those two files, and what every checkpoint records of the run. A benchmark stores no tokens,
    and in the folder of a training run it keeps both files in a subfolder.
    """
    home = job.settings.output
    lineage = _lineage(job, start, identity, kernel_choices)
    checkpoint = start.checkpoint if isinstance(start, Resume) else None
    history = checkpoint.metrics() if checkpoint else b""
    if not job.settings.benchmarking.is_on:
        resume.clear_the_way(job.settings, checkpoint)
        lineage["tokens"] = tokens.store(job.corpus, home)
    elif folder.holds_training(home):
        home = home / "bench"
    ownership.make_way(home / ownership.RUN, home / ownership.METRICS)
    disk.write_json(home / ownership.RUN, _run_record(job, _model_summary(loaded), lineage))
    disk.write_bytes(home / ownership.METRICS, history)
    if lineage["tokens"]:
        folder.prune_tokens(home)
    return home, lineage
