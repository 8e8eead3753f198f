"""What an objective asks of the data."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from zerotune.options.resolved import ModelSpec
from zerotune.options.sections import Data
from zerotune.preprocess.shapes import Kind
from zerotune.toolbox import AgentCode

WITH_ANSWERS: tuple[Kind, ...] = ("single", "pair", "labelled")
ALL_KINDS: tuple[Kind, ...] = (*WITH_ANSWERS, "classification")


class Sampling(NamedTuple):
    """How completions are sampled."""

    per_prompt: int
    max_new_tokens: int
    temperature: float = 1.0
    """0 is greedy."""
    top_p: float = 1.0
    top_k: int = 0
    stop_strings: tuple[str, ...] = ()
    steps_per_generation: int = 1
    """How many steps' prompts are sampled together."""
    iterations: int = 1
    """How often those steps are taken before the next prompts are sampled."""
    banned: int | None = None
    """A token that is never drawn: an image's placeholder, for which the model would have no image."""


@dataclass(frozen=True)
class DataNeeds:
    """The kinds of row that an objective accepts, and how they become examples. The default takes any answers."""

    kinds: tuple[Kind, ...] = WITH_ANSWERS
    answers: Literal["together", "best", "labelled", "sampled"] = "together"
    """`together` keeps a row's answers in one example. `best` keeps only chosen and desirable answers. `labelled`
    makes an example of each answer, so a pair becomes a desirable and an undesirable one. `sampled` keeps only
    the prompt, and the rest of the row as the example's `record`."""
    sampling: Sampling | None = None
    """With `sampled` answers, what the objective will add to each prompt."""
    agent: AgentCode = AgentCode()
    """With it, every prompt is a conversation that offers these tools."""
    control_tokens: tuple[str, str] | tuple[()] = ()
    """New tokens to put between the prompt and a desirable or an undesirable answer, in that order."""
    is_scored: bool = False
    """Whether a score head reads each answer at its end, so that a chat must be one sequence."""
    keeps_minus_one: bool = False
    """Whether -1 is a class. Otherwise it marks a text that has no label."""


@dataclass(frozen=True)
class DataSpec:
    """All that decides a run's examples, apart from the tokenizer."""

    options: Data
    needs: DataNeeds
    seed: int
    objective: str | None
    """The objective's name, for messages. It is None if the data is to choose the objective."""
    model: ModelSpec | None = None
    """The model whose generation config names stop tokens."""
    context_length: int | None = None
    """The most tokens that the model reads, for advice on the length."""


def holds_out(spec: DataSpec) -> bool:
    """Whether the eval examples come from the training sources."""
    options = spec.options
    return (options.eval_fraction != 0 or bool(options.eval_rows)) and not options.eval_dataset
