"""What the objectives that sample completions have in common."""

import itertools
import json
from collections.abc import Iterator, Sequence

from zerotune.data.example import Example
from zerotune.data.needs import Sampling
from zerotune.formats import LoggedRollout
from zerotune.objectives.base import Mean, Rollout
from zerotune.options.fields import OnResume, Section, option

_LOGGED_CHARACTERS = 4000
_MOST_TOKENS_PER_PROMPT = 1 << 23
MOST_GENERATIONS = 4096


class SamplingOptions(Section):
    """The base of their options."""

    max_completion_length: int = option(
        512, OnResume.FIXED, "The most tokens in a sampled completion.", ge=1, le=1 << 20
    )
    temperature: float = option(1.0, OnResume.FIXED, "The temperature of sampling.", ge=1e-6)
    top_p: float = option(
        1.0, OnResume.FIXED, "Sample only from the likeliest tokens whose probabilities add up to this.", gt=0, le=1
    )
    save_rollouts: bool = option(
        False, OnResume.FREE, "Keep every episode, with its tokens and rewards, in the folder rollouts/."
    )

    def size_problems(self, count: int) -> Iterator[str]:
        """All completions of one prompt are planned and packed together, which limits their tokens."""
        if count * self.max_completion_length > _MOST_TOKENS_PER_PROMPT:
            yield (
                f"--num_generations {count} times --max_completion_length {self.max_completion_length} is over the "
                f"limit of {_MOST_TOKENS_PER_PROMPT:,} sampled tokens per prompt. Lower either."
            )

    def sampling(self, count: int) -> Sampling:
        """The rules for this many completions per prompt."""
        return Sampling(count, self.max_completion_length, self.temperature, self.top_p)


def completion_measures(groups: Sequence[Sequence[Rollout]]) -> dict[str, Mean]:
    """The completions' mean length, and the share of them that were truncated."""
    rollouts = list(itertools.chain.from_iterable(groups))
    return {
        "completion_length": Mean(sum(len(rollout.ids) for rollout in rollouts), len(rollouts)),
        "truncated_share": Mean(sum(rollout.is_truncated for rollout in rollouts), len(rollouts)),
    }


def logged_rollout(example: Example, rollout: Rollout, reward: float | None = None) -> LoggedRollout:
    """A rollout for people to read. Of a chat, only the last message is shown, and of a long text only its end."""
    prompt = json.loads(example.record)["prompt"]
    if isinstance(prompt, list):
        prompt = prompt[-1]["content"]
    return {"prompt": prompt[-_LOGGED_CHARACTERS:], "completion": rollout.text[-_LOGGED_CHARACTERS:], "reward": reward}
