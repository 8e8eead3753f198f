"""When to save, how a save becomes visible, and which checkpoints are kept."""

import shutil
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from zerotune import console, disk
from zerotune.checkpoint import shards, stored, zero_state
from zerotune.checkpoint.folder import METRICS
from zerotune.data.order import Step
from zerotune.engine.runner import Runner
from zerotune.errors import ZerotuneError
from zerotune.options import Options


@dataclass
class Saver:
    folder: Path
    options: Options
    runner: Runner
    describe: Callable[[Path], None]
    """Writes the model's config, tokenizer and the like into a folder."""
    run: dict[str, Any]
    """What every checkpoint records of the run."""
    best: dict[str, Any] | None = None
    """The `step` and `eval_loss` of the best checkpoint so far."""
    saved_at: float = field(default_factory=time.monotonic)

    def _is_best(self, eval_loss: float | None) -> bool:
        return (
            self.options.keep_best
            and eval_loss is not None
            and (self.best is None or eval_loss < self.best["eval_loss"])
        )

    def is_due(self, step: Step, eval_loss: float | None) -> bool:
        options = self.options
        steps, epochs, minutes = options.checkpoint_steps, options.checkpoint_epochs, options.checkpoint_minutes
        return (
            (steps > 0 and step.number % steps == 0)
            or (epochs > 0 and step.epoch % epochs == 0)
            or (minutes > 0 and time.monotonic() - self.saved_at >= 60 * minutes)
            or self._is_best(eval_loss)
        )

    def save(self, step: Step, eval_loss: float | None, observed: bool) -> None:
        ranks, path = self.runner.ranks, self.folder / f"step_{step.number}"
        aside = disk.aside(path)
        if self._is_best(eval_loss):
            self.best = {"step": step.number, "eval_loss": eval_loss}
        buffers, optimizer = zero_state.capture(self.runner, with_frozen=not self.options.adapted)
        try:
            with ranks.together(), disk.writing(path):
                aside.mkdir(exist_ok=True)
                shards.write(mine := aside / f"rank_{ranks.index}.safetensors", buffers)
                entry = stored.entry(aside, mine)
            entries = dict(ranks.gather(entry))
            ranks.on_first(lambda: self._publish(path, step, {"optimizer": optimizer, "observed": observed}, entries))
        except ZerotuneError:
            if ranks.is_first:  # on a full disk, leave the room as it was
                shutil.rmtree(aside, ignore_errors=True)
            raise
        self.saved_at = time.monotonic()
        is_best = self.best and self.best["step"] == step.number
        console.say(f"Saved {path}, the best so far" if is_best else f"Saved {path}")

    def _publish(self, path: Path, step: Step, more: dict[str, Any], entries: dict[str, Any]) -> None:
        aside = disk.aside(path)
        if missing := [name for name in entries if not (aside / name).exists()]:
            raise ZerotuneError(
                f"the first rank cannot see {missing[0]}: --output_dir must be on storage that all nodes share."
            )
        tensors = zero_state.describe_tensors(self.runner, with_frozen=not self.options.adapted)
        state = {
            "id": uuid.uuid4().hex,
            "step": step.number,
            "epoch": step.epoch,
            "ranks": self.runner.ranks.count,
            "best": self.best,
        }
        with disk.writing(path):
            self.describe(aside / stored.DESCRIPTION)
            shutil.copyfile(self.folder / METRICS, aside / METRICS)
            disk.write_json(aside / stored.STATE, state | self.run | more | {"tensors": tensors})
            others = (each for each in sorted(aside.rglob("*")) if each.is_file() and each.name not in entries)
            files = entries | dict(stored.entry(aside, each) for each in others)
            disk.write_json(aside / stored.MANIFEST, {"format_version": stored.FORMAT_VERSION, "files": files})
            for folder in (aside / stored.DESCRIPTION, aside):
                disk.flush(folder)
            if path.exists():
                moved = path.rename(disk.unused_name(path.with_name(f"other_{path.name}")))
                console.notice(f"{path} was not written by this run, and is now {moved}")
            aside.rename(path)
            disk.flush(self.folder)
            prune(self.folder, self.options.keep_checkpoints, self.best)


def prune(folder: Path, keep: int, best: dict[str, Any] | None) -> None:
    for old in stored.checkpoints_in(folder)[:-keep]:
        if not (best and old.step == best["step"]):
            old.delete()
