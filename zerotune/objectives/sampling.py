"""What the objectives that sample completions have in common."""

import itertools
from collections.abc import Iterator, Sequence

from pydantic import field_validator

from zerotune.data.example import Example
from zerotune.data.images import unmark
from zerotune.data.needs import Sampling
from zerotune.data.prefixes import common_length
from zerotune.episodes.episode import Episode
from zerotune.formats import LoggedRollout, SavedEpisode
from zerotune.objectives.base import Mean
from zerotune.options.fields import OnResume, Section, Words, option

_LOGGED_CHARACTERS = 4000
_MOST_TOKENS_PER_PROMPT = 1 << 23
MOST_GENERATIONS = 4096


class SamplingOptions(Section):
    """The base of their options."""

    max_completion_length: int = option(
        512, OnResume.FIXED, "The most tokens in a completion, with all its turns and tool results.", ge=1, le=1 << 20
    )
    temperature: float = option(1.0, OnResume.FIXED, "The temperature of sampling.", ge=1e-6)
    top_p: float = option(
        1.0, OnResume.FIXED, "Sample only from the likeliest tokens whose probabilities add up to this.", gt=0, le=1
    )
    top_k: int = option(0, OnResume.FIXED, "Sample only from this many likeliest tokens. 0 is all.", ge=0)
    stop_strings: Words = option((), OnResume.FIXED, "Texts that end a turn as a stop token does. The turn keeps them.")
    save_rollouts: bool = option(
        False, OnResume.FREE, "Keep every episode, with its tokens and rewards, in the folder rollouts/."
    )

    @field_validator("stop_strings")
    @classmethod
    def _none_is_empty(cls, strings: tuple[str, ...]) -> tuple[str, ...]:
        if "" in strings:
            raise ValueError("an empty text would end every turn at once")
        return strings

    def size_problems(self, count: int) -> Iterator[str]:
        """All completions of one prompt are planned and packed together, which limits their tokens."""
        if count * self.max_completion_length > _MOST_TOKENS_PER_PROMPT:
            yield (
                f"--num_generations {count} times --max_completion_length {self.max_completion_length} is over the "
                f"limit of {_MOST_TOKENS_PER_PROMPT:,} sampled tokens per prompt. Lower either."
            )

    def sampling(self, count: int) -> Sampling:
        """The rules for this many completions per prompt."""
        return Sampling(count, self.max_completion_length, self.temperature, self.top_p, self.top_k, self.stop_strings)


def as_example(episodes: Sequence[Episode]) -> Example:
    """The episodes of one prompt, whose sampled tokens are the targets."""
    sequences = []
    for index, episode in enumerate(episodes):
        sequences += [trace.as_sequence(index) for trace in episode.traces]
    prompt = sequences[0].keys
    for sequence in sequences:
        first_target = int(sequence.loss_mask.argmax())
        prompt = prompt[: common_length(prompt, sequence.keys[:first_target])]
    return Example(tuple(sequences), len(prompt), origin=episodes[0].origin, row=episodes[0].row)


def completion_measures(groups: Sequence[Sequence[Episode]], is_agent: bool = False) -> dict[str, Mean]:
    """The means over the episodes, and the entropy as a mean over their tokens."""
    episodes = list(itertools.chain.from_iterable(groups))
    count = len(episodes)
    tokens = sum(episode.sampled_tokens for episode in episodes)
    measures = {
        "completion_length": Mean(tokens, count),
        "truncated_share": Mean(sum(episode.is_truncated for episode in episodes), count),
        "entropy": Mean(sum(episode.entropy for episode in episodes), tokens),
    }
    if is_agent:
        measures["turns"] = Mean(sum(len(episode.texts) for episode in episodes), count)
        measures["tool_calls"] = Mean(sum(episode.calls for episode in episodes), count)
        measures["tool_failures"] = Mean(sum(episode.failures for episode in episodes), count)
        measures["unfinished_share"] = Mean(sum(episode.ending != "stop" for episode in episodes), count)
    return measures


def logged_rollout(episode: Episode, reward: float | None = None) -> LoggedRollout:
    """A rollout for people to read. Of a chat, only the last message is shown, and of a long text only its end.

    Every image has its label, also one that lies before what is shown.
    """
    text = unmark.labelled(episode.saved_opening[-1]["content"])[-_LOGGED_CHARACTERS:]
    labels = [unmark.label_of(unmark.reference_to(image)) for image in episode.images]
    prompt = "\n".join([*(label for label in labels if label not in text), text])
    return {"prompt": prompt, "completion": episode.text[-_LOGGED_CHARACTERS:], "reward": reward}


def saved_episode(episode: Episode, index: int, has_tokens: bool) -> SavedEpisode:
    """Without any reward. The tokens take time and memory, so they are left out unless they will be saved."""
    saved: SavedEpisode = {
        "row": episode.row,
        "index": index,
        "source": episode.source,
        "columns": episode.columns,
        "messages": episode.saved_opening + episode.messages,
        "prompt_messages": len(episode.opening_messages),
        "tools": episode.tools,
        "rewards": {},
        "reward": None,
        "advantage": None,
        "extra": {},
        "truncated": episode.is_truncated,
        "ending": episode.ending,
        "failures": episode.failures,
        "sequences": [],
        "sampler_logps": [],
    }
    if has_tokens:
        for trace in episode.traces:
            input_ids, labels = trace.as_sequence().as_lists()
            saved["sequences"].append({"input_ids": input_ids, "labels": labels})
    return saved
