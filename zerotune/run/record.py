"""run.json: what was run, on what, with what."""

import importlib.metadata
import platform
import uuid
from pathlib import Path
from typing import Any

import zerotune
from zerotune import disk, ownership
from zerotune.checkpoint import folder, resume
from zerotune.checkpoint.stored import Checkpoint
from zerotune.engine.config import deepspeed_config
from zerotune.engine.runner import Runner
from zerotune.run.job import Job

_LIBRARIES = ("torch", "deepspeed", "transformers", "tokenizers", "datasets", "peft")


def _lineage(job: Job, start: Checkpoint | None, identity: resume.Identity) -> dict[str, Any]:
    """What run.json and every checkpoint share. The id, which is W&B's too, lasts while a run stays in its folder."""
    options, output = job.settings.options, job.settings.output
    state, before = start.state() if start else {}, folder.read_run(output)
    if start:
        run_id = state["run_id"] if start.is_in(output) else None
    else:  # it may have been killed before its first checkpoint
        is_restart = before.get("identity") == identity and before["mode"] == "train"
        run_id = before["run_id"] if is_restart and not (options.measuring or options.override_checkpoints) else None
    return {
        "run_id": run_id or uuid.uuid4().hex[:12],
        "origin": resume.origin(job.settings),
        "origin_id": resume.origin_id(job.settings) or (state.get("origin_id") if options.resume_from else None),
        "identity": identity,
        "options": options.model_dump(mode="json"),
    }


def open_records(
    job: Job, runner: Runner, start: Checkpoint | None, identity: resume.Identity
) -> tuple[Path, dict[str, Any]]:
    """Write run.json and start metrics.jsonl. Beside a training run, a benchmark keeps its own in a folder apart."""
    settings, shape, lineage = job.settings, job.blueprint.shape, _lineage(job, start, identity)
    home, history = settings.output, start.metrics() if start else b""
    if settings.options.measuring:
        home = home / "bench" if folder.holds_training(home) else home
    else:
        resume.clear_the_way(settings, start)
    versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    record = {
        "format_version": folder.FORMAT_VERSION,
        "mode": "measure" if settings.options.measuring else "train",
        **lineage,
        "steps": job.schedule.total,
        "deepspeed": deepspeed_config(settings, shape, job.device.is_gpu),
        "model": {
            "parameters": shape.parameters,
            "trainable": runner.scorer.trainable,
            "path": str(runner.scorer.path),
        },
        "versions": {"zerotune": zerotune.__version__, "python": platform.python_version(), **versions},
        "hardware": {"device": job.device.name, "memory_bytes": job.device.memory, "ranks": settings.ranks},
        "data": job.corpus.summary(),
    }
    ownership.make_way(home / ownership.RUN, home / ownership.METRICS)
    disk.write_json(home / ownership.RUN, record)
    disk.write_bytes(home / ownership.METRICS, history)
    return home, lineage
