"""The training loop."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from zerotune import console
from zerotune.checkpoint.saver import Saver
from zerotune.data.corpus import Corpus
from zerotune.data.order import DataOrder, Step
from zerotune.distributed.stop import StopRequest
from zerotune.hooks.base import Hooks
from zerotune.hooks.control import HookDesk
from zerotune.options.sections import General
from zerotune.training.step import Trainer


@dataclass(frozen=True)
class Loop:
    """Every rank runs the same loop. Only the first rank's `hooks` log anything."""

    trainer: Trainer
    corpus: Corpus
    order: DataOrder
    lr_schedule: Callable[[int], float]
    options: General
    hooks: Hooks
    desk: HookDesk
    stop: StopRequest
    saver: Saver | None
    """None in a benchmark or profile run, which neither saves nor evaluates."""
    generate_samples: Callable[[int, int], None] | None
    """Given the step and the epoch, it generates answers to the sample prompts."""

    def run(self, steps: Iterator[Step], finished_steps: int, is_evaluated: bool) -> int:
        """Train on the `steps` after `finished_steps`, to the end or to an early stop, and return the last step.

        `is_evaluated` is false if evaluation or sample generation is still due at `finished_steps`, which is the case
        at the start of a run and after an interruption.
        """
        saver = self.saver
        ranks = self.trainer.runner.ranks
        before_update = saver.before_update if saver else lambda: None
        if not is_evaluated:
            # Stopping is not allowed here, so that even a very short --max_minutes trains at least one step.
            self._sample_and_evaluate(finished_steps, *self._due_at(finished_steps), may_stop=False)

        step = finished_steps
        for loaded in self.trainer.prefetched(steps):
            if self._stops_early(step):
                break
            step = loaded.step.number
            samples, evaluates = self._due_at(step)

            self.hooks.before_step(step)
            report = self.trainer.step(loaded, self.lr_schedule(step), before_update)
            # From `after_update` on, the rescue thread may save this step, so its episodes are written first.
            try:
                if report.episodes:
                    self.hooks.after_episodes(step, report.episodes)
            finally:
                if saver:
                    saver.after_update(report, is_evaluated=not (samples or evaluates))
            with self.desk.attending():
                self.hooks.after_step(report)

            # A signal or a timer may have reached only one rank, but all ranks must stop or save together.
            # `first_of` all-gathers the ranks' values, and returns the first truthy one.
            self._stop_if_asked(step, ranks.first_of(self.stop.reason()))
            is_last = step == self.order.total or "stop" in self.desk.requests
            evaluates |= (self.desk.take("evaluate") or is_last) and self.desk.can_evaluate
            # Saving comes before evaluation and generation, which may fail. The save may run in the background
            # if training, evaluation or generation follows it.
            if saver and ranks.first_of(is_last or saver.is_due()):
                saver.save(background=samples or evaluates or not is_last)
            if samples or evaluates:
                self._sample_and_evaluate(step, samples, evaluates)
            if self._obey_hooks(step):
                break

        if saver:
            saver.wait()
        return step

    def _obey_hooks(self, step: int) -> bool:
        """Save if a hook has asked for that or for a stop, and return whether to stop."""
        stops = self.desk.take("stop")
        if self.saver and (self.desk.take("save") or stops):
            self.saver.save(background=not stops)
        if stops and step < self.order.total:
            console.say(f"Stopping early at step {step}, as a hook has asked")
        return stops

    def _stops_early(self, step: int) -> bool:
        """All ranks have the same eval losses, so they decide alike."""
        patience = self.options.early_stopping_patience
        if not (self.saver and self.saver.retention.has_run_out_of(patience)):
            return False
        console.say(f"Stopping early at step {step}: the last {patience} evaluations did not improve on the best")
        self.saver.save()
        return True

    def _stop_if_asked(self, step: int, reason: str | None) -> None:
        if reason and step < self.order.total:
            if self.saver:
                self.saver.save()
            raise self.stop.error(reason, f"after step {step} of {self.order.total}", saved=self.saver is not None)

    def _due_at(self, step: int) -> tuple[bool, bool]:
        """Whether the options ask for samples at this step, and whether for an evaluation."""
        return self._is_sampling_due(step), self._is_eval_due(step)

    def _is_sampling_due(self, step: int) -> bool:
        ends_an_epoch = step == self.order.total or step % self.order.steps_per_epoch == 0
        return ends_an_epoch and self.generate_samples is not None

    def _is_eval_due(self, step: int) -> bool:
        if not self.desk.can_evaluate:
            return False
        if step in (0, self.order.total):
            return True
        # A period of 0 is switched off.
        periods = (self.options.eval_steps, self.options.eval_epochs * self.order.steps_per_epoch)
        return any(step % period == 0 for period in periods if period)

    def _sample_and_evaluate(self, step: int, samples: bool, evaluates: bool, may_stop: bool = True) -> None:
        metrics: dict[str, float] = {}
        if self.generate_samples and samples:
            epoch = math.ceil(step / self.order.steps_per_epoch)
            self.generate_samples(step, epoch)
        if evaluates:
            metrics, episodes = self.trainer.evaluate(self.corpus, self.options.eval_batch_size, step)
            if episodes:
                self.hooks.after_eval_episodes(step, episodes)
            with self.desk.attending():
                self.hooks.after_evaluation(step, metrics)
        local_reason = self.stop.reason() if may_stop else None
        # This collective is also a barrier. If a hook has just raised on rank 0, the other ranks wait here, and so do
        # not mark the step as evaluated in its checkpoint.
        reason = self.trainer.runner.ranks.first_of(local_reason)
        if self.saver:
            self.saver.after_evaluation(metrics)
        self._stop_if_asked(step, reason)
