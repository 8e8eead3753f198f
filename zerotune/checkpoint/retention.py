"""Which checkpoints are kept: the newest few, the best, and those that were the best on an earlier eval set."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from zerotune import console
from zerotune.checkpoint.stored import checkpoints_in
from zerotune.formats import Best, CheckpointState, Json, Plateau, Retained
from zerotune.migration.records import eval_set_of_best


@dataclass(frozen=True)
class Retention:
    """The checkpoints that rotation must leave alone. Every checkpoint records them."""

    best: Best | None = None
    former_bests: tuple[int, ...] = ()
    plateau: Plateau | None = None

    @classmethod
    def of(cls, state: Retained) -> "Retention":
        """Read the record from a checkpoint's state."""
        return cls(state.get("best"), tuple(state.get("former_bests", ())), state.get("plateau"))

    @classmethod
    def resumed(cls, state: CheckpointState, folder: Path, options: Json, eval_set: str) -> "Retention":
        """The record to resume with. A best checkpoint that can no longer be compared is kept permanently."""
        recorded = cls.of(state).on_eval_set(eval_set)
        if not recorded.best:
            return replace(recorded, best=None)
        path = folder / f"step_{recorded.best['step']}"
        if not path.exists():
            return replace(recorded, best=None)
        if eval_set_of_best(state, options, eval_set) != eval_set:
            # `eval_identity` joins the digests of any scoring code to that of the examples with spaces.
            has_scoring_code = " " in eval_set
            what = "the eval set or the code that scores it" if has_scoring_code else "the eval set"
            console.notice(f"{what} has changed. {path}, the best on the earlier one, stays until you delete it")
            return cls(None, (*recorded.former_bests, recorded.best["step"]))
        if not options["keep_best"]:
            console.notice(f"{path}, the best while --keep_best was given, stays until you delete it")
        return recorded

    def after_evaluation(self, step: int, eval_loss: float, eval_set: str) -> "Retention":
        """A copy with this step as the best, if its eval loss is the lowest so far."""
        lowest = self.best["eval_loss"] if self.best else math.inf
        if eval_loss < lowest:
            return replace(self, best={"step": step, "eval_loss": eval_loss, "eval_set": eval_set})
        return self

    def on_eval_set(self, eval_set: str) -> "Retention":
        """A copy without a plateau that was measured on other examples."""
        if self.plateau and self.plateau["eval_set"] == eval_set:
            return self
        return replace(self, plateau=None)

    def with_plateau(self, eval_loss: float, eval_set: str) -> "Retention":
        """A copy that has counted one more evaluation. One that is not finite is no improvement."""
        lowest = self.plateau["eval_loss"] if self.plateau else math.inf
        if eval_loss < lowest:
            return replace(self, plateau={"eval_loss": eval_loss, "eval_set": eval_set, "evaluations": 0})
        if not self.plateau:
            return self
        return replace(self, plateau=self.plateau | {"evaluations": self.plateau["evaluations"] + 1})

    def has_run_out_of(self, patience: int) -> bool:
        """Whether `--early_stopping_patience` ends the run."""
        return self.plateau is not None and 0 < patience <= self.plateau["evaluations"]

    def as_state(self) -> Retained:
        """The keys that a checkpoint's state has for it."""
        return {"best": self.best, "former_bests": list(self.former_bests), "plateau": self.plateau}

    def prune(self, folder: Path, keep: int) -> None:
        """Delete all but the newest `keep` checkpoints and the best ones."""
        for old in checkpoints_in(folder)[:-keep]:
            is_best = self.best and old.step == self.best["step"]
            if not is_best and old.step not in self.former_bests:
                old.delete()
