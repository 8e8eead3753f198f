"""What the engine knows of a hook: a few events, and a read-only report."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class StepReport:
    """One optimizer step, over all ranks."""

    step: int
    epoch: float
    samples_seen: int
    metrics: Mapping[str, float]
    """`loss`, and whatever else the objective reports."""
    grad_norm: float | None
    """Before clipping. None where fp16 overflowed and the step was skipped."""
    lr: float
    samples: int
    tokens: int
    """Useful ones: no padding, and a pair's prompt once."""
    computed_tokens: int
    flops: float
    seconds: float
    """The slowest rank's, as are the phases."""
    phase_seconds: Mapping[str, float]
    peak_memory: int
    """The largest rank's, in bytes, since the run began."""
    reserved_memory: int = 0
    """The same, with what the CUDA allocator has cached."""
    allocator_retries: int = 0
    """How often, since the run began, a rank's CUDA allocator had to empty its cache to find room."""

    def as_line(self) -> dict[str, Any]:
        """As metrics.jsonl has it."""
        timing = {f"{name}_seconds": round(seconds, 6) for name, seconds in self.phase_seconds.items()}
        names = ("grad_norm", "lr", "tokens", "samples_seen", "seconds")
        rest = {name: getattr(self, name) for name in names} | timing | {"peak_memory_bytes": self.peak_memory}
        return {"step": self.step, "epoch": self.epoch, **self.metrics, **rest}


class Hook:
    """Override the events of interest."""

    def before_step(self, step: int) -> None:
        pass

    def after_step(self, report: StepReport) -> None:
        pass

    def after_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        pass

    def after_samples(self, step: int, epoch: int, samples: Sequence[tuple[str, str]]) -> None:
        """Each sample is a prompt and its response."""

    def close(self) -> None:
        """The run has ended, in whatever way."""


class Hooks(Hook):
    def __init__(self, hooks: Sequence[Hook]) -> None:
        self.hooks = hooks

    def before_step(self, step: int) -> None:
        for hook in self.hooks:
            hook.before_step(step)

    def after_step(self, report: StepReport) -> None:
        for hook in self.hooks:
            hook.after_step(report)

    def after_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        for hook in self.hooks:
            hook.after_evaluation(step, metrics)

    def after_samples(self, step: int, epoch: int, samples: Sequence[tuple[str, str]]) -> None:
        for hook in self.hooks:
            hook.after_samples(step, epoch, samples)

    def close(self) -> None:
        with contextlib.ExitStack() as stack:  # one that fails does not keep the others open
            for hook in reversed(self.hooks):
                stack.callback(hook.close)
