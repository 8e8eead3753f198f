"""The loop."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from zerotune.data.corpus import Corpus
from zerotune.data.order import Schedule
from zerotune.engine.runner import Runner
from zerotune.engine.step import dealt_ahead, evaluate, train_step
from zerotune.engine.stop import StopRequest
from zerotune.hooks.base import Hooks, StepReport
from zerotune.objectives.base import Objective
from zerotune.options import Options


class Saver(Protocol):
    """What the loop tells `checkpoint.saver.Saver`, and asks of it."""

    def before_update(self) -> None: ...
    def after_update(self, report: StepReport, observed: bool) -> None: ...
    def after_observing(self, metrics: Mapping[str, float]) -> None: ...
    def is_due(self) -> bool: ...
    def save(self, background: bool = False) -> None: ...
    def wait(self) -> None: ...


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
    """None in a benchmark or profile run."""
    sample: Callable[[int, int], None] | None
    """Given the step and the epoch, generates answers to the sample prompts."""

    def run(self, after: int, observed: bool) -> None:
        """Go on after that step, which has had its evaluation and samples if it is `observed`."""
        saver, ranks, seed = self.saver, self.runner.ranks, self.options.seed
        before_update = saver.before_update if saver else lambda: None
        if not observed:
            self._observe(after, may_stop=False)  # Every start gains a step, however short its --max_minutes.
        for dealt in dealt_ahead(self.schedule.steps(after), self.corpus, self.runner):
            step = dealt.step.number
            is_last, observes = step == self.schedule.total, self._samples(step) or self._evaluates(step)
            self.hooks.before_step(step)
            report = train_step(self.runner, self.objective, dealt, self.rate(step), seed, before_update)
            if saver:
                saver.after_update(report, observed=not observes)
            self.hooks.after_step(report)

            # Signals and clocks differ between ranks, and what follows is collective: all act on what any has seen.
            self._stop_if_asked(step, ranks.first_of(self.stop.reason()))
            if saver and ranks.first_of(is_last or saver.is_due()):
                saver.save(background=observes or not is_last)  # Save first: evaluating and sampling may fail.
            if observes:
                self._observe(step)
        if saver:
            saver.wait()

    def _stop_if_asked(self, step: int, reason: str | None) -> None:
        if reason and step < self.schedule.total:
            if self.saver:
                self.saver.save()
            raise self.stop.error(reason, f"after step {step} of {self.schedule.total}", self.saver is not None)

    def _samples(self, step: int) -> bool:
        return self.sample is not None and (step == self.schedule.total or step % self.schedule.steps_per_epoch == 0)

    def _evaluates(self, step: int) -> bool:
        every = self.options.eval_steps
        is_due = step in (0, self.schedule.total) or (every > 0 and step % every == 0)
        return is_due and not self.options.measuring and len(self.corpus.held_out) > 0

    def _observe(self, step: int, may_stop: bool = True) -> None:
        """Sample and evaluate, if either is due."""
        metrics: dict[str, float] = {}
        if self.sample and self._samples(step):
            self.sample(step, math.ceil(step / self.schedule.steps_per_epoch))
        if self._evaluates(step):
            held_out = self.corpus.examples(self.corpus.held_out)
            metrics = evaluate(self.runner, self.objective, held_out, self.options.eval_batch_size)
            self.hooks.after_evaluation(step, metrics)
        # This is also a barrier: if a hook has failed on the first rank, no saver moves on without that rank's.
        reason = self.runner.ranks.first_of(self.stop.reason() if may_stop else None)
        if self.saver:
            self.saver.after_observing(metrics)
        self._stop_if_asked(step, reason)
