"""A progress bar on a terminal or in a notebook, and plain lines anywhere else."""

import sys
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path

from tqdm import tqdm
from typing_extensions import override

from zerotune import console
from zerotune.hooks.base import Hook, StepReport
from zerotune.hooks.notebook import CellProgress, is_in_a_kernel
from zerotune.hooks.rewards import in_reward_terms
from zerotune.objectives.base import MEAN_REWARD

_LINES_FOR_EVERY_STEP_UP_TO = 100
_SECONDS_BETWEEN_LINES = 10
_RECENT_STEPS = 20
"""The throughput and the remaining time are averaged over this many steps."""


class Progress(Hook):
    """Shows any reward, the loss, learning rate, gradient norm, epoch, throughput, memory and remaining time."""

    def __init__(self, done: int, total: int, folder: Path) -> None:
        self.total = total
        self.recent: deque[StepReport] = deque(maxlen=_RECENT_STEPS)
        self.printed_at = 0.0
        self.told_of_skips = False
        self.told_of_retries = False
        self.bar: tqdm | None = None
        self.cell = CellProgress(folder) if is_in_a_kernel() else None
        if sys.stderr.isatty() and not self.cell:
            layout = "{n_fmt}/{total_fmt} {desc} |{bar}|"
            self.bar = tqdm(initial=done, total=total, bar_format=layout, dynamic_ncols=True, leave=False)

    def _describe(self, report: StepReport) -> str:
        parts = []
        for name in (MEAN_REWARD, "loss", "accuracy"):
            if name in report.metrics:
                parts.append(f"{name} {report.metrics[name]:z.4f}")
        parts.append(f"lr {report.lr:.3g}")
        if report.grad_norm is not None:
            parts.append(f"grad norm {report.grad_norm:.3g}")
        seconds = sum(recent.seconds for recent in self.recent)
        tokens = sum(recent.tokens for recent in self.recent)
        seconds_left = (self.total - report.step) * seconds / len(self.recent)
        parts += [
            f"epoch {report.epoch:.2f}",
            f"{tokens / seconds:,.0f} tokens/s",
            console.size(report.peak_memory),
            f"{tqdm.format_interval(seconds_left)} left",
        ]
        return "  ".join(parts)

    def _mention_problems(self, report: StepReport) -> None:
        """Give each notice once per run."""
        if report.grad_norm is None and not self.told_of_skips:
            console.notice(
                f"fp16 overflowed in step {report.step}, which changed no weight; "
                "such steps have a null grad_norm in metrics.jsonl"
            )
            self.told_of_skips = True
        # One retry may be chance. Several within the recent steps show that memory is short.
        recent_retries = report.allocator_retries - self.recent[0].allocator_retries
        if recent_retries > 1 and not self.told_of_retries:
            console.notice(
                f"GPU memory is nearly full ({console.size(report.reserved_memory)} reserved), so the allocator keeps "
                "emptying its cache, which slows training; lower --micro_batch_tokens or raise --gradient_checkpointing"
            )
            self.told_of_retries = True

    @override
    def after_step(self, report: StepReport) -> None:
        self.recent.append(report)
        description = self._describe(report)
        self._mention_problems(report)
        if self.cell:
            self.cell.show(report.step, self.total, description)
        elif self.bar is not None:
            self.bar.set_description_str(description, refresh=False)
            self.bar.update()
        elif (
            self.total <= _LINES_FOR_EVERY_STEP_UP_TO
            or report.step == self.total
            or time.monotonic() - self.printed_at >= _SECONDS_BETWEEN_LINES
        ):
            console.say(f"step {report.step}/{self.total}  {description}")
            self.printed_at = time.monotonic()

    @override
    def after_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        shown = in_reward_terms(metrics)
        parts = [f"{name.removeprefix('eval_')} {console.metric(value)}" for name, value in shown.items()]
        console.say(f"Eval at step {step}:  " + "  ".join(parts))

    @override
    def close(self) -> None:
        if self.cell:
            self.cell.draw()
        if self.bar is not None:
            self.bar.close()
