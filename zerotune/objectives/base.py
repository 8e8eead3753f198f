"""What an objective declares, and what it is given. No other folder knows one objective from another."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Generic, Literal, NamedTuple, Protocol, TypeVar

import numpy as np

from zerotune.data.example import Example
from zerotune.data.needs import DataNeeds
from zerotune.episodes.episode import Episode, EpisodeRules
from zerotune.formats import Json, LoggedRollout, SavedEpisode
from zerotune.options.fields import OnResume, Section, option

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import TrainerState

    from zerotune.data.corpus import Corpus
    from zerotune.model.outputs import Output, Outputs

TIE = 1e-5
"""An accuracy counts a margin up to this as a tie. A model that equals its reference has margins of pure rounding,
whose signs depend on the packing."""
MEAN_REWARD = "reward"
"""The metric that shows the progress of an objective whose loss does not."""
CODE_OF = "the code of "
"""A key of `Objective.identity` that starts with this may change on a resume, with a notice."""
SFT_WEIGHT = "Add the SFT loss on the answers, or on the chosen ones, with this weight."

R = TypeVar("R")


@dataclass(frozen=True)
class Needs:
    """All that the rest of zerotune has to provide for an objective, and the defaults that it brings."""

    data: DataNeeds
    outputs: tuple[Output, ...]
    """What the loss reads from the model. `model.outputs.Output` describes each."""
    learning_rate: float
    """The default for full fine-tuning. With LoRA it is ten times as high."""
    dropout: bool = False
    """Whether the model's own dropout is on. With it on, a model would differ from its own reference."""
    reference: bool = False
    """Whether `prepare` calls `Models.with_reference` or, if it samples, `Models.reference_logps_of`."""
    reference_model: str | None = None
    """The reference, if it is not the starting model."""
    reward_model: str | None = None
    """The model behind `Models.reward` and `Models.rewards`."""
    teacher_model: str | None = None
    teacher_top_k: int | None = None
    """How many tokens per position `Models.with_teacher` gives. With None, the teacher stays loaded instead."""
    temperature: float = 1.0
    """It divides the logits of the model and of its reference."""
    inference_passes: int = 0
    """How often `prepare` calls `Models.infer`. With none, a step is prepared while the previous one trains."""
    reads_training_data: bool = False
    """Whether the loss of an eval example depends on the training examples too."""
    episodes: EpisodeRules = EpisodeRules()
    sampler_url: str | None = None
    sampler_timeout: float = 0.0
    """How many seconds that server may stay away."""
    max_staleness: int = 0
    """How many rounds of sampling the server may be ahead of training."""
    sums_over_sequences: bool = False
    """Whether the loss is a sum over sequences, so that those of one example may run in different micro-batches."""
    classes: tuple[str, ...] = ()
    """The names of the `class_logits`. Where the options leave them open, the data decides."""

    @property
    def has_score_head(self) -> bool:
        return "rewards" in self.outputs or "class_logits" in self.outputs

    @property
    def samples(self) -> bool:
        return self.data.sampling is not None


class Group(NamedTuple):
    """The episodes of one prompt."""

    episodes: Sequence[Episode]
    environments: Sequence[object]
    """The instance that has served each, or None."""


Judge = Callable[[Sequence[Group]], R]
"""It is called on each rank with a run of the groups, before their environments are reset."""


@dataclass
class Played(Generic[R]):
    """What `Models.sample` gives to every rank."""

    groups: list[list[Episode]]
    verdicts: list[R]
    """The judge's results, in the order of the groups."""
    staleness: int = 0
    """How many updates the weights have had since the episodes began."""


class SampledTogether(NamedTuple):
    """The prompts of the steps that share one round of sampling."""

    first_step: int
    steps: int
    batches: Callable[[], list[list[Example]]]
    """The steps take these in turn."""


class Models(Protocol):
    """The models that an objective may use while it prepares a step. Every rank makes the same calls."""

    step: int
    """The step that is being prepared, if the objective samples. It is 0 in every evaluation."""
    trainer_state: TrainerState
    """The run's progress as transformers describes it, if the objective samples."""

    def with_reference(self, example: Example) -> Example:
        """The example with the reference model's log-probs as the extra `reference`."""

    def reward(self, example: Example) -> float:
        """The reward model's score of the example."""

    def infer(self, examples: Sequence[Example]) -> list[dict[Output, np.ndarray]]:
        """Each example's outputs from the model that trains, at its current weights and without gradients."""

    def with_teacher(self, example: Example) -> Example:
        """The example with the teacher's `top_k` output as the extra `teacher`."""

    # The remaining methods are for an objective whose data needs have a `sampling`.

    def sampled_together(self) -> SampledTogether:
        """The cycle of the step that is being prepared."""

    def sample(self, examples: Sequence[Example], count: int, judge: Judge[R]) -> Played[R]:
        """This many episodes of each prompt. If the judge raises a `UserError` on one rank, all ranks raise it."""

    def current_logps(self, examples: Sequence[Example]) -> list[np.ndarray]:
        """The log-probs of each example's targets, from the model that trains at its current weights."""

    def reference_logps_of(self, examples: Sequence[Example]) -> list[np.ndarray]:
        """The same from the reference model, for examples that have just been sampled."""

    def rewards(self, groups: Sequence[Sequence[Episode]]) -> np.ndarray:
        """The reward model's score of each episode, as [groups, episodes]."""


class Term(NamedTuple):
    """One micro-batch's contribution to a mean over the whole step.

    An objective never divides by a count, because a mean of micro-batch means would depend on the packing.
    """

    total: Tensor
    """The sum over this micro-batch."""
    divisor: int
    """The number of tokens or examples in the whole step, over all ranks."""
    weight: float = 0.0
    """The mean's weight in the loss. A term of weight 0 is only logged."""


Terms = dict[str, Term]


class Mean(NamedTuple):
    """A metric of a whole step that needs no pass through the model."""

    total: float
    divisor: int


class Update(NamedTuple):
    """What one optimizer step trains on."""

    examples: Sequence[Example]
    loss: Callable[[Outputs], Terms]
    """Called with the model's outputs for each micro-batch of the examples."""
    measures: Mapping[str, Mean] = {}
    idle: Sequence[Example] = ()
    """Further examples, whose loss has no gradient. They are trained on only for an MoE's load-balancing loss."""
    rollouts: Sequence[LoggedRollout] = ()
    episodes: Sequence[SavedEpisode] = ()
    predictions: Callable[[Outputs], tuple[Tensor, Tensor]] | None = None
    """For an evaluation's confusion matrix: the true and the predicted class of each example of a micro-batch."""


class Unused(NamedTuple):
    """Why an objective does not read one of its own options, given its other options."""

    reason: str
    severity: Literal["error", "notice"]


class ReferenceOptions(Section):
    """The base of the options of an objective that has a reference model."""

    ref_model: str | None = option(
        None,
        OnResume.SAME_WEIGHTS,
        "The reference model, which must have the same vocabulary. Default: the starting model.",
        is_path=True,
    )


class Objective(ABC):
    """Subclass this in a file of its own, and add one line to `objectives/__init__.py`."""

    name: ClassVar[str]
    """The value of `--objective`."""
    Options: ClassVar[type[Section]] = Section
    """Its own options, each of which becomes a flag."""
    default_for: ClassVar[str | None] = None
    """The kind of data that trains this objective when `--objective` is not given."""
    implied_by: ClassVar[tuple[str, ...]] = ()
    """The options that choose this objective when `--objective` is not given."""

    def __init__(self, options: Section) -> None:
        self.options = options

    @property
    @abstractmethod
    def needs(self) -> Needs:
        """A plain class attribute will do, if they do not depend on the options."""

    @abstractmethod
    def prepare(self, examples: Sequence[Example], models: Models) -> Update:
        """Turn a whole step's examples, or the whole eval set, into an update. Every rank is given the same ones."""

    # The remaining methods are optional.

    @classmethod
    def demo(cls) -> Json:
        """The options of its demo, where they differ from the other objectives'."""
        return {}

    def problems(self) -> Iterator[str]:
        """One message for each of its options that is missing, or conflicts with another."""
        return iter(())

    def evaluate(self, examples: Sequence[Example], models: Models) -> Update:
        """`prepare` for eval examples. A measure that is named `loss` stands in for the loss."""
        return self.prepare(examples, models)

    def start(self, corpus: Corpus, seed: int, max_length: int) -> None:  # noqa: B027
        """Check the data or keep what is needed of it. This is called once, before any weights load.

        `max_length` is the most tokens that a sequence of the objective's own making may have.
        """

    def longest_sequence(self, corpus: Corpus) -> int:
        """The most tokens in any sequence that `prepare` would make, if it did not truncate them."""
        return corpus.longest

    def needing_reference(self, example: Example) -> list[Example]:
        """The examples that `prepare` passes to `Models.with_reference` in a step that holds this one."""
        return [example]

    def derived_metrics(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Eval metrics that are not means, and are computed from those that are."""
        return {}

    def unused_options(self) -> dict[str, Unused]:
        """Those of its own options that have no effect in this run."""
        return {}

    def identity(self) -> dict[str, object]:
        """Values that a resume must match, where those of the options say too little, such as the hash of a file."""
        return {}

    def carried_over(self, step: int) -> bytes | None:
        """What it must remember to take the step after this one. A checkpoint stores it. Any thread may call this."""
        return None

    def take_over(self, carried: bytes) -> None:  # noqa: B027
        """A run resumes from a checkpoint with this."""

    def without_reference(self) -> dict[str, str]:
        """The options for evaluating a model on the same data when no reference model is available."""
        return {"objective": "sft"}

    def __str__(self) -> str:
        return self.name
