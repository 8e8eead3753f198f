"""The events that a hook can observe, and the report that it is given after each step."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from typing_extensions import override

from zerotune.formats import ImageReference, Json, LoggedRollout, SavedEpisode
from zerotune.hooks.control import Control


@dataclass(frozen=True)
class StepReport:
    """One optimizer step, over all ranks."""

    step: int
    epoch: float
    samples_seen: int
    metrics: Mapping[str, float]
    """`loss`, and whatever else the objective reports."""
    grad_norm: float | None
    """The norm before clipping. It is None if fp16 overflowed and the step was skipped."""
    lr: float
    samples: int
    tokens: int
    """The useful tokens: padding does not count, and the prompt of a pair counts once."""
    computed_tokens: int
    """The tokens that went through the layers in the training pass."""
    flops: float
    """The work that was done, without padding or recomputation."""
    seconds: float
    """This and the phases are the slowest rank's."""
    phase_seconds: Mapping[str, float]
    peak_memory: int
    """The highest peak of any rank since the run began, in bytes."""
    reserved_memory: int = 0
    """That peak, including the memory that the CUDA allocator has cached."""
    allocator_retries: int = 0
    """How often, since the run began, a rank's CUDA allocator had to empty its cache to find room."""
    padding_tokens: int = 0
    """The computed tokens that belong to no example."""
    shared_tokens: int = 0
    """The tokens of the step's sequences that were not computed, because another sequence has the same prefix."""
    rollouts: Sequence[LoggedRollout] = ()
    """A few of the step's sampled completions, each with the keys `prompt`, `completion` and `reward`."""
    episodes: Sequence[SavedEpisode] = ()
    """All of the step's episodes, group by group."""

    def as_line(self) -> Json:
        """The step's line of metrics.jsonl."""
        line: Json = {
            "step": self.step,
            "epoch": self.epoch,
            **self.metrics,
            "grad_norm": self.grad_norm,
            "lr": self.lr,
            "tokens": self.tokens,
            "computed_tokens": self.computed_tokens,
            "samples_seen": self.samples_seen,
            "seconds": self.seconds,
        }
        for phase, seconds in self.phase_seconds.items():
            line[f"{phase}_seconds"] = round(seconds, 6)
        line["peak_memory_bytes"] = self.peak_memory
        return line


class PromptWithImages(str):
    """A sample's prompt that has a label for each of these images."""

    images: list[ImageReference]


class Hook:
    """An observer of a run. Override the events that you need."""

    def before_training(self, control: Control) -> None:
        """The model has loaded. A hook that is to act on the run keeps `control`."""

    def before_step(self, step: int) -> None:
        """An optimizer step is about to begin. Steps count from 1."""

    def after_episodes(self, step: int, episodes: Sequence[SavedEpisode]) -> None:
        """A step has trained on these episodes. It cannot be saved until this returns, and `after_step` follows."""

    def after_step(self, report: StepReport) -> None:
        """A step has updated the weights."""

    def after_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        """The eval set has been evaluated. Step 0 is the starting model."""

    def after_eval_episodes(self, step: int, episodes: Sequence[SavedEpisode]) -> None:
        """An evaluation has sampled these episodes. `after_evaluation` follows."""

    def after_samples(self, step: int, epoch: int, samples: Sequence[tuple[str, str]]) -> None:
        """The sample prompts have been answered. Each sample is a prompt and its response."""

    def close(self) -> None:
        """The run has ended, in whatever way."""


class Hooks(Hook):
    """Passes each event on to several hooks, in order."""

    def __init__(self, hooks: Sequence[Hook]) -> None:
        self.hooks = hooks

    @override
    def before_training(self, control: Control) -> None:
        for hook in self.hooks:
            hook.before_training(control)

    @override
    def before_step(self, step: int) -> None:
        for hook in self.hooks:
            hook.before_step(step)

    @override
    def after_episodes(self, step: int, episodes: Sequence[SavedEpisode]) -> None:
        for hook in self.hooks:
            hook.after_episodes(step, episodes)

    @override
    def after_step(self, report: StepReport) -> None:
        for hook in self.hooks:
            hook.after_step(report)

    @override
    def after_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        for hook in self.hooks:
            hook.after_evaluation(step, metrics)

    @override
    def after_eval_episodes(self, step: int, episodes: Sequence[SavedEpisode]) -> None:
        for hook in self.hooks:
            hook.after_eval_episodes(step, episodes)

    @override
    def after_samples(self, step: int, epoch: int, samples: Sequence[tuple[str, str]]) -> None:
        for hook in self.hooks:
            hook.after_samples(step, epoch, samples)

    @override
    def close(self) -> None:
        with contextlib.ExitStack() as stack:  # A hook that fails does not keep the others from closing.
            for hook in reversed(self.hooks):  # The stack runs its callbacks from last to first.
                stack.callback(hook.close)
