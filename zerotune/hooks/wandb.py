"""Weights & Biases. Whatever goes wrong with it costs one warning, and never the run."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from typing_extensions import override

from zerotune import console
from zerotune.errors import first_line
from zerotune.formats import Json
from zerotune.hooks.base import Hook, StepReport
from zerotune.options.sections import Logging

if TYPE_CHECKING:
    import wandb

_CONNECT_SECONDS = 20
_FINISH_SECONDS = 60
"""The longest that the end of a run waits for the upload, while the GPUs are still being paid for."""


def is_wanted(options: Logging) -> bool:
    """Whether any option asks for W&B."""
    return bool(options.wandb_name or options.wandb_project or options.wandb_entity)


class WandB(Hook):
    """Logs the options, the metrics and the samples to one W&B run, which a resume continues."""

    def __init__(self, options: Logging, config: Json, folder: Path, run_id: str) -> None:
        self.run: wandb.Run | None = None
        self.folder, self.samples_seen = folder, 0
        with self._guarded():
            self.run = self._start(options, config, folder, run_id)
            # W&B drops what is logged against a step of its own that has passed, as steps redone after a resume are.
            self.run.define_metric("*", step_metric="step")

    def _start(self, options: Logging, config: Json, folder: Path, run_id: str) -> "wandb.Run":
        import wandb

        arguments: Json = {
            "project": options.wandb_project or os.environ.get("WANDB_PROJECT") or "zerotune",
            "entity": options.wandb_entity,
            "name": options.wandb_name,
            "id": run_id,
            "resume": "allow",
            "dir": folder,
            "config": config,
            "allow_val_change": True,
            "settings": wandb.Settings(
                init_timeout=_CONNECT_SECONDS,
                login_timeout=_CONNECT_SECONDS,
                finish_timeout=_FINISH_SECONDS,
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

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            console.notice(f"W&B failed, and the run continues without it: {first_line(error)}")
            self.run = None

    def _log(self, values: Mapping[str, object]) -> None:
        if self.run is not None:
            with self._guarded():
                self.run.log({"samples_seen": self.samples_seen, **values})

    @override
    def after_step(self, report: StepReport) -> None:
        self.samples_seen = report.samples_seen
        self._log(report.as_line() | {"tokens_per_second": report.tokens / report.seconds})

    @override
    def after_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        self._log({"step": step, **metrics})

    @override
    def after_samples(self, step: int, epoch: int, samples: Sequence[tuple[str, str]]) -> None:
        if self.run is not None:
            import wandb

            rows = [[epoch, prompt, response] for prompt, response in samples]
            with self._guarded():
                self._log({"step": step, "samples": wandb.Table(columns=["epoch", "prompt", "response"], data=rows)})

    @override
    def close(self) -> None:
        if self.run is not None:
            with self._guarded():
                try:
                    self.run.finish()
                except TimeoutError:
                    console.notice(
                        f"W&B did not finish uploading in {_FINISH_SECONDS} seconds. "
                        f"Upload the rest later: wandb sync {self.folder}/wandb/latest-run"
                    )


def has_login(settings: "wandb.Settings") -> bool:
    """Whether anyone is logged in. This is asked first, because `wandb.init` would prompt for a key."""
    from requests.utils import get_netrc_auth

    return bool(settings.api_key or settings.identity_token_file or get_netrc_auth(settings.base_url))
