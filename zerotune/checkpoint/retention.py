"""Which checkpoints are kept: the newest few, the best, and those that were the best on an earlier eval set."""

import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from zerotune import console
from zerotune.checkpoint.stored import checkpoints_in
from zerotune.options import Options

_CHOOSES_EVAL_SET = ("eval_dataset", "eval_fraction", "max_eval_examples")


@dataclass(frozen=True)
class Retention:
    """The fields are keys of a checkpoint's state."""

    best: dict[str, Any] | None = None
    """The `step` and `eval_loss` of the best checkpoint so far, and the digest of the `eval_set` that it is best on."""
    former_bests: tuple[int, ...] = ()

    @classmethod
    def of(cls, state: dict[str, Any]) -> "Retention":
        return cls(state.get("best"), tuple(state.get("former_bests", ())))

    @classmethod
    def resumed(cls, state: dict[str, Any], folder: Path, options: Options, eval_set: str) -> "Retention":
        """Carry on from a checkpoint in this folder. A best one that can no longer be compared stays for good."""
        recorded, now = cls.of(state), options.model_dump(mode="json")
        if not recorded.best or not (path := folder / f"step_{recorded.best['step']}").exists():
            return replace(recorded, best=None)
        # The first release did not record the digest, so the options that choose the eval set stand in for it.
        same_options = all(state["options"][name] == now[name] for name in _CHOOSES_EVAL_SET)
        if recorded.best.get("eval_set", eval_set if same_options else None) != eval_set:
            console.notice(f"the eval set has changed. {path}, the best on the earlier one, stays until you delete it")
            return cls(None, (*recorded.former_bests, recorded.best["step"]))
        if not options.keep_best:
            console.notice(f"{path}, the best while --keep_best was given, stays until you delete it")
        return recorded

    def after_evaluation(self, step: int, eval_loss: float, eval_set: str) -> "Retention":
        if eval_loss < (self.best["eval_loss"] if self.best else math.inf):
            return replace(self, best={"step": step, "eval_loss": eval_loss, "eval_set": eval_set})
        return self

    def as_state(self) -> dict[str, Any]:
        return asdict(self)

    def prune(self, folder: Path, keep: int) -> None:
        """Delete all but the newest `keep` checkpoints and the best ones."""
        for old in checkpoints_in(folder)[:-keep]:
            if old.step not in self.former_bests and not (self.best and old.step == self.best["step"]):
                old.delete()
