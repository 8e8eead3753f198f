"""The loop."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from zerotune.data.corpus import Corpus
from zerotune.data.order import Schedule, Step
from zerotune.engine.runner import Runner
from zerotune.engine.step import dealt_ahead, evaluate, train_step
from zerotune.engine.stop import StopRequest
from zerotune.hooks.base import Hooks
from zerotune.objectives.base import Objective
from zerotune.options import Options


class Saver(Protocol):
    def is_due(self, step: Step, eval_loss: float | None) -> bool: ...
    def save(self, step: Step, eval_loss: float | None, observed: bool) -> None: ...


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

    def run(self, after: int, observed: bool) -> None:
        """Go on after that step, which has had its evaluation and samples if it is `observed`."""
        if not observed:
            self._observe(after)
        for dealt in dealt_ahead(self.schedule.steps(after), self.corpus, self.runner):
            step, is_last = dealt.step, dealt.step.number == self.schedule.total
            self.hooks.before_step(step.number)
            report = train_step(self.runner, self.objective, dealt, self.rate(step.number), self.options.seed)
            self.hooks.after_step(report)

            # Signals and clocks differ between ranks, and what follows is collective: all act on what any has seen.
            reason = None if is_last else self.runner.ranks.first_of(self.stop.reason())
            eval_loss = None if reason else self._observe(step.number)  # after SIGTERM there are only seconds left
            if self.saver and self.runner.ranks.first_of(is_last or reason or self.saver.is_due(step, eval_loss)):
                self.saver.save(step, eval_loss, observed=not reason)
            if reason:
                raise self.stop.error(
                    reason, f"after step {step.number} of {self.schedule.total}", self.saver is not None
                )

    def _observe(self, step: int) -> float | None:
        """Sample and evaluate, if either is due. Returns the held-out loss."""
        options, at_an_end = self.options, step in (0, self.schedule.total)
        if self.sample and (at_an_end or step % self.schedule.steps_per_epoch == 0):
            self.sample(step, math.ceil(step / self.schedule.steps_per_epoch))
        is_due = at_an_end or (options.eval_steps > 0 and step % options.eval_steps == 0)
        if not is_due or options.measuring or not len(self.corpus.held_out):
            return None
        metrics = evaluate(
            self.runner, self.objective, self.corpus.examples(self.corpus.held_out), options.eval_batch_size
        )
        self.hooks.after_evaluation(step, metrics)
        return metrics["eval_loss"]
