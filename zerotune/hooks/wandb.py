"""Weights & Biases."""

import contextlib
import netrc
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from typing_extensions import override

from zerotune import console
from zerotune.errors import first_line
from zerotune.formats import Json
from zerotune.hooks.base import StepReport
from zerotune.hooks.tracker import FINISH_SECONDS, Tracker, with_throughput
from zerotune.options.sections import Logging

if TYPE_CHECKING:
    import wandb

_CONNECT_SECONDS = 20
_SECONDS_BETWEEN_TABLES = 60  # W&B stores each table as an artifact.


class WandB(Tracker):
    """Logs the options, the metrics and the samples to one W&B run, which a resume continues."""

    name = "W&B"

    def __init__(self, options: Logging, config: Json, folder: Path, run_id: str) -> None:
        self.folder = folder
        self.samples_seen = 0
        self.rollouts_due = 0.0
        with self.guarded():
            self.run = self._start(options, config, folder, run_id)
            # W&B drops what is logged against a step of its own that has passed, as steps redone after a resume are.
            self.run.define_metric("*", step_metric="step")

    def _start(self, options: Logging, config: Json, folder: Path, run_id: str) -> "wandb.Run":
        import wandb

        arguments: Json = {
            "project": options.wandb_project or os.environ.get("WANDB_PROJECT") or "zerotune",
            "entity": options.wandb_entity,
            "name": options.wandb_name or options.run_name,
            "id": run_id,
            "resume": "allow",
            "dir": folder,
            "config": config,
            "allow_val_change": True,
            "settings": wandb.Settings(
                init_timeout=_CONNECT_SECONDS,
                login_timeout=_CONNECT_SECONDS,
                finish_timeout=FINISH_SECONDS,
                finish_timeout_raises=True,
                console="off",
                silent=True,
            ),
        }
        settings = wandb.setup().settings
        if settings.mode in ("offline", "dryrun", "disabled"):
            return wandb.init(**arguments)
        problem = "nobody is logged in"
        if has_login(settings):
            try:
                return wandb.init(**arguments)
            except Exception as error:
                problem = f"it cannot be reached ({first_line(error)})"
        console.notice(
            f"W&B runs offline, because {problem}. Upload the run later: wandb sync {folder}/wandb/offline-run-*"
        )
        return wandb.init(**arguments, mode="offline")

    @override
    def write(self, line: Json) -> None:
        # An evaluation's line has no count of samples, so it gets that of the step before it.
        self.samples_seen = line.get("samples_seen", self.samples_seen)
        self.run.log({"samples_seen": self.samples_seen, **with_throughput(line)})

    @override
    def after_step(self, report: StepReport) -> None:
        super().after_step(report)
        if report.rollouts and not self.has_failed and time.monotonic() >= self.rollouts_due:
            import wandb

            self.rollouts_due = time.monotonic() + _SECONDS_BETWEEN_TABLES
            rows = [[report.step, *rollout.values()] for rollout in report.rollouts]
            with self.guarded():
                table = wandb.Table(columns=["step", *report.rollouts[0]], data=rows)
                self.write({"step": report.step, "rollouts": table})

    @override
    def after_samples(self, step: int, epoch: int, samples: Sequence[tuple[str, str]]) -> None:
        if not self.has_failed:
            import wandb

            rows = [[epoch, prompt, response] for prompt, response in samples]
            with self.guarded():
                table = wandb.Table(columns=["epoch", "prompt", "response"], data=rows)
                self.write({"step": step, "samples": table})

    @override
    def close(self) -> None:
        if not self.has_failed:
            with self.guarded():
                try:
                    self.run.finish()
                except TimeoutError:
                    console.notice(
                        f"W&B did not finish uploading in {FINISH_SECONDS} seconds. "
                        f"Upload the rest later: wandb sync {self.folder}/wandb/latest-run"
                    )


def has_login(settings: "wandb.Settings") -> bool:
    """Whether anyone is logged in. This is asked first, because `wandb.init` would prompt for a key."""
    if settings.api_key or settings.identity_token_file:
        return True
    with contextlib.suppress(OSError, netrc.NetrcParseError):
        logins = netrc.netrc(os.path.expanduser(os.environ.get("NETRC") or "~/.netrc"))
        return logins.authenticators(urlsplit(settings.base_url).netloc) is not None  # W&B stores the port too.
    return False
