"""Score groups of episodes with all of a run's rewards, and say what is wrong with those."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from zerotune import console
from zerotune.data.example import Example
from zerotune.episodes.episode import Episode
from zerotune.errors import UserError
from zerotune.formats import Json, SavedEpisode
from zerotune.objectives.base import MEAN_REWARD, Group, Mean, Models
from zerotune.objectives.grpo_options import GRPOOptions
from zerotune.objectives.reward_functions import RewardFunction, Scores, name_of
from zerotune.objectives.sampling import saved_episode
from zerotune.toolbox import GET_REWARD, Toolbox

if TYPE_CHECKING:
    from zerotune.data.corpus import Corpus

_SMALLEST_SPREAD = 1e-4
"""It is added to the standard deviation that divides the advantages, which may be 0."""
_PATIENCE = 5
"""After this many steps in a row in which nothing could be learned, the run says so."""


@dataclass
class ScoredEpisode:
    """An episode with all that its loss needs. A missing reward is NaN."""

    episode: Episode
    rewards: list[float]
    reward: float
    extra: Json
    advantage: float = 0.0
    old_logps: list[float] = field(default_factory=list)
    reference_logps: list[float] = field(default_factory=list)


ScoredGroup = list[ScoredEpisode]


def advantages(rewards: np.ndarray, scale: str) -> np.ndarray:
    """[groups, completions] -> the same shape. A completion without a reward, which is NaN, has an advantage of 0."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # A group may have under two rewards.
        centred = rewards - np.nanmean(rewards, axis=1, keepdims=True)
        # The mean of equal rewards may be off by a rounding error, but their advantages must be exactly 0.
        rewards_differ = np.nanmax(rewards, axis=1, keepdims=True) > np.nanmin(rewards, axis=1, keepdims=True)
        centred *= rewards_differ
        if scale != "none":
            axis = 1 if scale == "group" else None
            centred /= np.nanstd(rewards, axis=axis, ddof=1, keepdims=True) + _SMALLEST_SPREAD
    return np.nan_to_num(centred)


def or_none(reward: float) -> float | None:
    """A reward as JSON has it."""
    return None if math.isnan(reward) else reward


def _mean(values: np.ndarray) -> Mean:
    """The mean of the values that are not NaN."""
    return Mean(float(np.nansum(values)), int(np.count_nonzero(~np.isnan(values))))


def _metric_name(name: str) -> str:
    return re.sub(r"\W", "_", name, flags=re.ASCII)


def weighted_names(options: GRPOOptions) -> list[str]:
    """The rewards that --reward_weights is for."""
    names = [name_of(location) for location in options.reward_funcs]
    if options.reward_model:
        names.append("model")
    return names


def _distinct(names: list[str]) -> list[str]:
    names = list(map(_metric_name, names))
    distinct = []
    for number, name in enumerate(names, start=1):
        is_repeated = names.count(name) > 1
        distinct.append(f"{name}_{number}" if is_repeated else name)
    return distinct


def _logged_measures(verdicts: list[list[Scores]]) -> dict[str, Mean]:
    """The mean of each metric that the reward functions have passed to `log_metric`."""
    values_by_name: dict[str, list[float]] = {}
    for verdict in verdicts:
        for scores in verdict:
            for name, value in scores.logged:
                values_by_name.setdefault(name, []).append(value)
    return {f"logged_{_metric_name(name)}": _mean(np.array(values)) for name, values in values_by_name.items()}


def _extras(verdicts: list[list[Scores]]) -> list[Json]:
    """For each episode, what the reward functions have passed to `log_extra`."""
    extras = []
    for verdict in verdicts:
        of_episodes: list[Json] = [{} for _ in verdict[0].rewards] if verdict else []
        for scores in verdict:
            for column, values in scores.extra.items():
                for extra, value in zip(of_episodes, values, strict=False):
                    extra[column] = value
        extras += of_episodes
    return extras


def _environment_rewards(groups: list[list[Episode]], name: str) -> np.ndarray:
    rewards = []
    for group in groups:
        rewards.append([episode.environment_reward if episode.environment == name else None for episode in group])
    return np.array(rewards, np.float64)  # None becomes NaN.


@dataclass
class ScoredRound:
    """The groups of one round of sampling."""

    groups: list[ScoredGroup]
    logged: dict[str, Mean]
    staleness: int


class RewardSet:
    """The functions, then any reward model, and then each class of environment that has a reward of its own."""

    def __init__(self, options: GRPOOptions, corpus: Corpus, toolbox: Toolbox) -> None:
        """Load the reward functions. A preprocessor may add columns, which the first example shows."""
        self.options = options
        columns = corpus.columns()
        has_environment = bool(toolbox.environments)
        self.functions = [
            RewardFunction(location, columns, has_environment, corpus.has_images) for location in options.reward_funcs
        ]
        for function in self.functions:
            function.check_columns()
        rewarding = [kind.kind.__name__ for kind in toolbox.environments.values() if kind.has(GET_REWARD)]
        self.environments = list(dict.fromkeys(rewarding))
        names = weighted_names(options)
        self.weights = [*(options.reward_weights or [1.0] * len(names)), *[1.0] * len(self.environments)]
        self.names = _distinct(names + self.environments)
        if not self.names:
            raise UserError(
                f"--environment {options.environment} has no method {GET_REWARD}, so nothing scores the episodes. "
                "Add one, or pass --reward_funcs FILE.py:FUNCTION."
            )
        weighted = [f"{name} (weight {weight:g})" for name, weight in zip(self.names, self.weights, strict=True)]
        console.say(f"Rewards: {', '.join(weighted)}")
        self.steps_without_spread = np.zeros(len(self.names), int)
        self.steps_without_signal = 0
        self.told_of_unscored = False

    def play(self, examples: Sequence[Example], count: int, models: Models) -> ScoredRound:
        """Sample and score this many episodes of each prompt."""

        def judge(groups: Sequence[Group]) -> list[Scores]:
            return [function(groups, models.trainer_state) for function in self.functions]

        played = models.sample(examples, count, judge)
        columns = []
        for function_scores in zip(*played.verdicts, strict=True):
            flat = np.concatenate([scores.rewards for scores in function_scores])
            columns.append(np.reshape(flat, (len(examples), count)))
        if self.options.reward_model:
            columns.append(models.rewards(played.groups))
        columns += [_environment_rewards(played.groups, name) for name in self.environments]
        rewards = np.stack(columns, axis=-1)  # [groups, completions, rewards]
        total = np.nansum(rewards * self.weights, axis=-1)  # [groups, completions]
        # `nansum` gives 0 for a completion without any reward, which would count as a real one.
        total[np.isnan(rewards).all(axis=-1)] = np.nan
        gains = advantages(total, self.options.scale_rewards)
        if models.step:  # Step 0 is an evaluation.
            self._watch_spread(rewards)
            self._watch_signal(bool(gains.any()))

        extras = iter(_extras(played.verdicts))
        groups = []
        for index, episodes in enumerate(played.groups):
            scores = zip(episodes, rewards[index].tolist(), total[index].tolist(), gains[index].tolist(), strict=True)
            group = []
            for episode, by_name, reward, advantage in scores:
                group.append(ScoredEpisode(episode, by_name, reward, next(extras, {}), advantage))
            groups.append(group)
        return ScoredRound(groups, _logged_measures(played.verdicts), played.staleness)

    def measures(self, groups: Sequence[ScoredGroup]) -> dict[str, Mean]:
        """The metrics of the rewards and of their weighted total. The first unscored completions cause a notice."""
        episodes = sum(groups, [])
        total = np.array([scored.reward for scored in episodes])
        rewards = np.array([scored.rewards for scored in episodes])
        known = total[~np.isnan(total)]
        unscored_count = len(total) - len(known)
        if unscored_count and not self.told_of_unscored:
            console.notice(
                f"every reward function returned None for {unscored_count} of {len(total)} completions, "
                "which teach nothing. unscored_share in metrics.jsonl counts such completions"
            )
            self.told_of_unscored = True
        deviation = float(known.std(ddof=1)) if len(known) > 1 else 0
        measures = {MEAN_REWARD: _mean(total), "reward_std": Mean(deviation, 1)}
        for index, name in enumerate(self.names):
            measures[f"rewards_{name}"] = _mean(rewards[:, index])
        if unscored_count:
            measures["unscored_share"] = Mean(unscored_count, len(total))
        return measures

    def saved(self, groups: Sequence[ScoredGroup], is_trained_on: bool) -> list[SavedEpisode]:
        """The episodes for the run's files."""
        lines = []
        for group in groups:
            for index, scored in enumerate(group):
                line = saved_episode(scored.episode, index, self.options.save_rollouts)
                line["rewards"] = dict(zip(self.names, map(or_none, scored.rewards), strict=True))
                line["reward"] = or_none(scored.reward)
                line["extra"] = scored.extra
                line["advantage"] = scored.advantage if is_trained_on else None
                # The built-in sampler's are the trainer's, and their rounding would make equal episodes differ.
                if self.options.sampler_url and self.options.save_rollouts:
                    line["sampler_logps"] = scored.episode.logps
                lines.append(line)
        return lines

    def _watch_spread(self, rewards: np.ndarray) -> None:
        """Name each reward that has not varied within any group for some steps."""
        known = ~np.isnan(rewards)  # [groups, completions, rewards]
        highest = rewards.max(axis=1, where=known, initial=-np.inf)
        lowest = rewards.min(axis=1, where=known, initial=np.inf)
        varies = (highest > lowest).any(axis=0)  # [rewards]
        self.steps_without_spread = np.where(varies, 0, self.steps_without_spread + 1)
        if len(varies) == 1:  # `_watch_signal` says the same of a lone reward.
            return
        for index in np.flatnonzero(self.steps_without_spread == _PATIENCE):
            console.notice(
                f"for {_PATIENCE} steps, the reward {self.names[index]} has been the same for all completions "
                "of each prompt, so it teaches nothing. Compare what it expects with groups.jsonl"
            )

    def _watch_signal(self, has_signal: bool) -> None:
        if has_signal:
            self.steps_without_signal = 0
        else:
            self.steps_without_signal += 1
        if self.steps_without_signal == _PATIENCE:
            console.notice(
                f"for {_PATIENCE} steps, all completions of each prompt have had the same reward or none from "
                f"{', '.join(self.names)}, which teaches nothing. Unless the task is solved, look at "
                "groups.jsonl, and give partial rewards or easier prompts"
            )
