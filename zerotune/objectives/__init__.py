"""What is minimised. docs/architecture.md says how to add an objective."""

from collections.abc import Callable

from zerotune.data.corpus import Corpus
from zerotune.data.example import Example
from zerotune.objectives.base import Objective
from zerotune.objectives.kto import KTO
from zerotune.objectives.ppo import PPO, reward_from_label
from zerotune.objectives.preference import Preference
from zerotune.objectives.reward import Reward
from zerotune.objectives.sft import SFT
from zerotune.options import Options


def make_objective(
    options: Options, corpus: Corpus, longest: int, reward: Callable[[Example], float] | None = None
) -> Objective:
    """`longest` is the most tokens that the models can take in one sequence."""
    match options.objective:
        case "dpo":
            return Preference(options)
        case "kto":
            return KTO(options, corpus, longest)
        case "reward":
            return Reward()
        case "ppo":
            return PPO(options, reward or reward_from_label)
        case _:  # csft differs from sft only in its tokens
            return SFT()
