"""The loop."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from zerotune.data.corpus import Corpus
from zerotune.data.order import Schedule, Step
from zerotune.engine.runner import Runner
from zerotune.engine.step import dealt_ahead, evaluate, train_step
from zerotune.engine.stop import StopRequest, stopped
from zerotune.hooks.base import Hooks
from zerotune.objectives.base import Objective
from zerotune.options import Options


class Saver(Protocol):
    def is_due(self, step: Step, eval_loss: float | None) -> bool: ...
    def save(self, step: Step, eval_loss: float | None) -> None: ...


@dataclass(frozen=True)
class Loop:
    options: Options
    runner: Runner
    objective: Objective
    corpus: Corpus
    schedule: Schedule
    rate: Callable[[int], float]
    hooks: Hooks
    stop: StopRequest
    saver: Saver | None
    sample: Callable[[int, int], None] | None
    """Given the step and the epoch, generates answers to the sample prompts."""

    def run(self, after: int) -> None:
        if after == 0:
            self._observe(0, 0, evaluates=True)
        for dealt in dealt_ahead(self.schedule.steps(after), self.corpus, self.runner):
            step, every = dealt.step, self.options.eval_steps
            is_last = step.number == self.schedule.total
            self.hooks.before_step(step.number)
            self.hooks.after_step(
                train_step(self.runner, self.objective, dealt, self.rate(step.number), self.options.seed)
            )

            epoch = -(-step.number // self.schedule.steps_per_epoch) if step.ends_epoch or is_last else None
            eval_loss = self._observe(step.number, epoch, evaluates=is_last or (every > 0 and step.number % every == 0))

            # Clocks and signals differ between ranks, and saving is collective: all act on what any one has seen.
            votes = self.runner.ranks.gather((self.stop.reason(), self.saver and self.saver.is_due(step, eval_loss)))
            reason = next((reason for reason, _ in votes if reason), None)
            if self.saver and (is_last or reason or any(due for _, due in votes)):
                self.saver.save(step, eval_loss)
            if reason and not is_last:
                raise stopped(reason, f"after step {step.number} of {self.schedule.total}", self.saver is not None)

    def _observe(self, step: int, epoch: int | None, evaluates: bool) -> float | None:
        """Evaluate and sample, before the step is saved, so that a checkpoint never has either still to do."""
        if self.sample and epoch is not None:
            self.sample(step, epoch)
        if not (evaluates and len(self.corpus.held_out)) or self.options.measuring:
            return None
        metrics = evaluate(
            self.runner, self.objective, self.corpus.examples(self.corpus.held_out), self.options.eval_batch_size
        )
        self.hooks.after_evaluation(step, metrics)
        return metrics["eval_loss"]
