"""A progress bar on a terminal, and plain lines anywhere else."""

import sys
import time
from collections import deque
from collections.abc import Mapping

from tqdm import tqdm
from typing_extensions import override

from zerotune import console
from zerotune.hooks.base import Hook, StepReport
from zerotune.objectives.base import MEAN_REWARD

_LINES_FOR_EVERY_STEP_UP_TO, _SECONDS_BETWEEN_LINES = 100, 10


class Progress(Hook):
    """Shows the loss, learning rate, gradient norm, epoch, throughput, memory and remaining time."""

    def __init__(self, done: int, total: int) -> None:
        self.total, self.recent = total, deque[StepReport](maxlen=20)
        self.printed_at, self.told_of_skips, self.told_of_retries = 0.0, False, False
        layout = "{n_fmt}/{total_fmt} {desc} |{bar}|"
        self.bar = (
            tqdm(initial=done, total=total, bar_format=layout, dynamic_ncols=True, leave=False)
            if sys.stderr.isatty()
            else None
        )

    @override
    def after_step(self, report: StepReport) -> None:
        self.recent.append(report)
        seconds = sum(recent.seconds for recent in self.recent)
        parts = [
            *(
                f"{name} {report.metrics[name]:z.4f}"
                for name in ("loss", "accuracy", MEAN_REWARD)
                if name in report.metrics
            ),
            f"lr {report.lr:.3g}",
            *([] if report.grad_norm is None else [f"grad norm {report.grad_norm:.3g}"]),
            f"epoch {report.epoch:.2f}",
            f"{sum(recent.tokens for recent in self.recent) / seconds:,.0f} tokens/s",
            console.size(report.peak_memory),
            f"{tqdm.format_interval((self.total - report.step) * seconds / len(self.recent))} left",
        ]
        if report.grad_norm is None and not self.told_of_skips:
            console.notice(
                f"fp16 overflowed in step {report.step}, which changed no weight; "
                "such steps have a null grad_norm in metrics.jsonl"
            )
            self.told_of_skips = True
        if report.allocator_retries > self.recent[0].allocator_retries + 1 and not self.told_of_retries:
            console.notice(
                f"GPU memory is nearly full ({console.size(report.reserved_memory)} reserved), so the allocator keeps "
                "emptying its cache, which slows training; lower --micro_batch_tokens or raise --gradient_checkpointing"
            )
            self.told_of_retries = True
        if self.bar is not None:
            self.bar.set_description_str("  ".join(parts), refresh=False)
            self.bar.update()
        elif (
            self.total <= _LINES_FOR_EVERY_STEP_UP_TO
            or report.step == self.total
            or time.monotonic() - self.printed_at >= _SECONDS_BETWEEN_LINES
        ):
            console.say("  ".join([f"step {report.step}/{self.total}", *parts]))
            self.printed_at = time.monotonic()

    @override
    def after_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        console.say(
            f"Eval at step {step}:  "
            + "  ".join(f"{name.removeprefix('eval_')} {console.metric(value)}" for name, value in metrics.items())
        )

    @override
    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
