"""GRPO (Shao et al. 2024): sample a group of completions for each prompt, and reinforce the better ones."""

from __future__ import annotations

import itertools
import re
import warnings
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np
from pydantic import BeforeValidator, field_validator

from zerotune import console
from zerotune.data.chat.responses import ResponseParser
from zerotune.data.example import Example
from zerotune.data.needs import DataNeeds
from zerotune.formats import Json, LoggedRollout
from zerotune.objectives.base import (
    CODE_OF,
    MEAN_REWARD,
    Mean,
    Models,
    Needs,
    Objective,
    ReferenceOptions,
    Term,
    Terms,
    Unused,
    Update,
)
from zerotune.objectives.reward_functions import Group, RewardFunction, Scores, name_of
from zerotune.objectives.sampling import MOST_GENERATIONS, SamplingOptions, completion_measures, logged_rollout
from zerotune.options.fields import Numbers, OnResume, Words, option

if TYPE_CHECKING:
    from zerotune.data.corpus import Corpus
    from zerotune.model.outputs import Outputs

LOSSES = ("dapo", "grpo", "dr_grpo")
_FIXED = OnResume.FIXED
_SMALLEST_SPREAD = 1e-4
"""It is added to the standard deviation that divides the advantages, which may be 0."""
_LOGGED_GROUPS = 2
_PATIENCE = 5
"""After this many steps in a row in which nothing could be learned, the run says so."""


def _from_boolean(scale: object) -> object:
    return {"true": "group", "false": "none"}.get(str(scale).lower(), scale)


class GRPOOptions(SamplingOptions, ReferenceOptions):
    """The options of `--objective grpo`."""

    reward_funcs: Words = option(
        (),
        OnResume.FREE,
        "Reward functions with TRL's signature, each as FILE.py:FUNCTION, MODULE.FUNCTION or one of TRL's names.",
    )
    parse_completions: bool = option(
        True,
        _FIXED,
        "Give the rewards a chat's reasoning, content and tool calls apart, and keep other special tokens. With false, "
        "they get one text without special tokens.",
    )
    reward_model: str | None = option(
        None, OnResume.SAME_WEIGHTS, "A model whose score is one more reward, after the functions'.", is_path=True
    )
    reward_weights: Numbers = option((), _FIXED, "A weight for each reward. Default: 1 for each.")
    num_generations: int = option(8, _FIXED, "Completions per prompt. Default: 8.", ge=2, le=MOST_GENERATIONS)
    num_generations_eval: int | None = option(
        None, OnResume.FREE, "Completions per eval prompt. Default: --num_generations.", ge=1, le=MOST_GENERATIONS
    )
    loss: str = option("dapo", _FIXED, f"How tokens are averaged: one of {', '.join(LOSSES)}. Default: dapo.")
    beta: float = option(0.0, _FIXED, "The weight of the KL term. Default: 0, which needs no reference model.", ge=0)
    scale_rewards: Annotated[Literal["group", "batch", "none"], BeforeValidator(_from_boolean)] = option(
        "group", _FIXED, "Whose standard deviation divides the advantages."
    )

    @field_validator("loss")
    @classmethod
    def _is_known(cls, loss: str) -> str:
        if loss not in LOSSES:
            raise ValueError(f"it should be one of {', '.join(LOSSES)}")
        return loss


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


def _mean(values: np.ndarray) -> Mean:
    """The mean of the values that are not NaN."""
    return Mean(float(np.nansum(values)), int(np.count_nonzero(~np.isnan(values))))


def _metric_name(name: str) -> str:
    return re.sub(r"\W", "_", name, flags=re.ASCII)


def _logged_measures(scores_by_rank: list[list[Scores]]) -> dict[str, Mean]:
    """The mean of each metric that the reward functions have passed to `log_metric`."""
    values_by_name: dict[str, list[float]] = {}
    for scores in itertools.chain.from_iterable(scores_by_rank):
        for name, value in scores.logged:
            values_by_name.setdefault(name, []).append(value)
    return {f"logged_{_metric_name(name)}": _mean(np.array(values)) for name, values in values_by_name.items()}


def _completion_lengths(groups: Sequence[Group]) -> np.ndarray:
    """The number of tokens in each completion, as [groups, completions]."""
    lengths = []
    for group in groups:
        lengths.append([len(rollout.ids) for rollout in group.rollouts])
    return np.array(lengths)


def _training_examples(
    groups: Sequence[Group], per_completion: np.ndarray, weights: np.ndarray, lengths: np.ndarray
) -> list[Example]:
    """An example for each group, in which every token has its completion's advantage and weight."""
    examples = []
    for index, (prompt, rollouts) in enumerate(groups):
        example = prompt.with_completions([rollout.ids for rollout in rollouts])
        token_advantages = per_completion[index].repeat(lengths[index])  # [targets]
        token_weights = weights[index].repeat(lengths[index])  # [targets]
        examples.append(example.with_extras(advantage=token_advantages, weight=token_weights))
    return examples


class GRPO(Objective):
    """Each rollout is trained on once, by the policy that sampled it. So PPO's ratio is 1, and needs no clipping."""

    name = "grpo"
    Options = GRPOOptions
    implied_by = "reward_funcs"
    options: GRPOOptions
    steps_without_signal = 0
    told_of_unscored = False

    @classmethod
    def demo(cls) -> Json:
        """Sums of two small numbers, to be answered with the number alone."""
        folder = resources.files("zerotune.demo")
        return {
            "dataset_name": str(folder / "sums.jsonl"),
            "reward_funcs": f"{folder / 'sums.py'}:is_exact",
            "max_completion_length": 8,
            "batch_size": 6,
            "max_steps": 48,
            "eval_steps": 8,
            "num_generations_eval": 4,
            "learning_rate": 1e-5,
            "lr_scheduler": "constant",
        }

    @property
    def needs(self) -> Needs:
        options = self.options
        return Needs(
            DataNeeds(answers="sampled", sampling=options.sampling(options.num_generations)),
            outputs=("logps",),
            learning_rate=1e-6,
            reference=options.beta > 0,
            reference_model=options.ref_model,
            reward_model=options.reward_model,
            parses_completions=options.parse_completions,
            sums_over_sequences=True,
            temperature=options.temperature,
        )

    @property
    def reward_names(self) -> list[str]:
        """A distinct name for each reward's metric."""
        names = [_metric_name(name_of(location)) for location in self.options.reward_funcs]
        if self.options.reward_model:
            names.append("model")
        distinct = []
        for number, name in enumerate(names, start=1):
            is_repeated = names.count(name) > 1
            distinct.append(f"{name}_{number}" if is_repeated else name)
        return distinct

    def problems(self) -> Iterator[str]:
        """There must be a reward, and a weight for each if there are weights."""
        yield from self.options.size_problems(self.options.num_generations)
        count = len(self.reward_names)
        weights = self.options.reward_weights
        if not count:
            yield "--objective grpo needs a reward: --reward_funcs FILE.py:FUNCTION, or --reward_model MODEL."
        elif len(weights) not in (0, count):
            yield f"--reward_weights has {len(weights)} weights for the rewards {', '.join(self.reward_names)}."

    def start(self, corpus: Corpus, seed: int, max_length: int) -> None:
        """Load the reward functions. A preprocessor may add columns, which the first example shows."""
        columns = corpus.columns()
        self.functions = [RewardFunction(location, columns) for location in self.options.reward_funcs]
        for function in self.functions:
            function.check_columns()
        if corpus.has_tools and self.options.parse_completions:
            ResponseParser(corpus.pipeline.encoder.chat, stop_ids=()).require_calls()
        weights = self.options.reward_weights or [1] * len(self.reward_names)
        weighted = [f"{name} (weight {weight:g})" for name, weight in zip(self.reward_names, weights, strict=True)]
        console.say(f"Rewards: {', '.join(weighted)}")
        self.steps_without_spread = np.zeros(len(weighted), int)

    def _scored(
        self, examples: Sequence[Example], count: int, models: Models
    ) -> tuple[list[Group], np.ndarray, dict[str, Mean]]:
        """The groups, their weighted rewards as [groups, completions], and the metrics."""
        rollouts = models.sample(examples, count)
        groups = list(map(Group, examples, rollouts))

        def score(rank_groups: Sequence[Group]) -> list[Scores]:
            return [function(rank_groups, models.trainer_state) for function in self.functions]

        # Reward functions can be slow, so each rank scores some of the groups, and then all ranks gather the scores.
        scores_by_rank = models.divided(score, groups)
        columns = []
        for function_scores in zip(*scores_by_rank, strict=True):
            flat = np.concatenate([scores.rewards for scores in function_scores])
            columns.append(np.reshape(flat, (len(groups), count)))
        if self.options.reward_model:
            columns.append(models.rewards(examples, rollouts))
        rewards = np.stack(columns, axis=-1)  # [groups, completions, rewards]
        total = np.nansum(rewards * (self.options.reward_weights or 1), axis=-1)  # [groups, completions]
        # `nansum` gives 0 for a completion without any reward, which would count as a real one.
        total[np.isnan(rewards).all(axis=-1)] = np.nan

        if models.step:  # Step 0 is an evaluation.
            self._watch_spread(rewards)
        measures = self._reward_measures(rewards, total)
        measures |= _logged_measures(scores_by_rank)
        measures |= completion_measures(rollouts)
        return groups, total, measures

    def _reward_measures(self, rewards: np.ndarray, total: np.ndarray) -> dict[str, Mean]:
        """The metrics of the rewards and of their weighted total. The first unscored completions cause a notice."""
        scored = total[~np.isnan(total)]
        unscored_count = total.size - len(scored)
        if unscored_count and not self.told_of_unscored:
            console.notice(
                f"every reward function returned None for {unscored_count} of {total.size} completions, "
                "which teach nothing. unscored_share in metrics.jsonl counts such completions"
            )
            self.told_of_unscored = True
        deviation = float(scored.std(ddof=1)) if len(scored) > 1 else 0
        measures = {MEAN_REWARD: _mean(total), "reward_std": Mean(deviation, 1)}
        for index, name in enumerate(self.reward_names):
            measures[f"rewards_{name}"] = _mean(rewards[..., index])
        if unscored_count:
            measures["unscored_share"] = Mean(unscored_count, total.size)
        return measures

    def _logged(self, groups: list[Group], rewards: np.ndarray) -> list[LoggedRollout]:
        """The best and the worst completion of the first groups."""
        logged = []
        for (example, rollouts), group_rewards in zip(groups[:_LOGGED_GROUPS], rewards, strict=False):
            best_first = np.argsort(-group_rewards, kind="stable")  # NaN sorts last.
            for index in (best_first[0], best_first[-1]):
                reward = None if np.isnan(group_rewards[index]) else float(group_rewards[index])
                logged.append(logged_rollout(example, rollouts[index], reward))
        return logged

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
                f"for {_PATIENCE} steps, the reward {self.reward_names[index]} has been the same for all completions "
                "of each prompt, so it teaches nothing. Compare what it expects with rollouts.jsonl"
            )

    def _watch_signal(self, has_signal: bool) -> None:
        if has_signal:
            self.steps_without_signal = 0
        else:
            self.steps_without_signal += 1
        if self.steps_without_signal == _PATIENCE:
            console.notice(
                f"for {_PATIENCE} steps, all completions of each prompt have had the same reward or none from "
                f"{', '.join(self.reward_names)}, which teaches nothing. Unless the task is solved, look at "
                "rollouts.jsonl, and give partial rewards or easier prompts"
            )

    def _averaging(self, lengths: np.ndarray) -> tuple[np.ndarray, int]:
        """The weight of each completion's tokens, as [groups, completions], and the divisor of their weighted sum."""
        if self.options.loss == "grpo":  # Every completion counts the same, whatever its length.
            return 1 / lengths, lengths.size
        if self.options.loss == "dr_grpo":  # The divisor does not depend on the lengths that were sampled.
            return np.ones(lengths.shape), lengths.size * self.options.max_completion_length
        # In DAPO, every token of the step counts the same.
        return np.ones(lengths.shape), int(lengths.sum())

    def prepare(self, examples: Sequence[Example], models: Models) -> Update:
        """Sample and score the completions. A group whose gradient is zero is not trained on."""
        options = self.options
        groups, rewards, measures = self._scored(examples, options.num_generations, models)
        per_completion = advantages(rewards, options.scale_rewards)  # [groups, completions]
        lengths = _completion_lengths(groups)
        weights, divisor = self._averaging(lengths)
        sampled = _training_examples(groups, per_completion, weights, lengths)
        has_signal = np.count_nonzero(per_completion, axis=1) > 0  # [groups]
        self._watch_signal(bool(has_signal.any()))
        measures["equal_rewards_share"] = Mean(float((~has_signal).sum()), len(groups))

        def loss(outputs: Outputs) -> Terms:
            logps = outputs["logps"]  # [targets]
            extras = outputs.extras
            ratios = (logps - logps.detach()).exp()  # They are 1, and have the gradient of the log-probs.
            per_token = -extras["advantage"] * ratios
            kl_terms = {}
            if options.beta:
                # This is Schulman's k3 estimator. As in TRL, the ratio makes its gradient unbiased too.
                gaps = -outputs.log_ratios()
                penalties = (gaps.expm1() - gaps) * ratios
                per_token = per_token + options.beta * penalties
                kl_terms["kl"] = Term(penalties.sum(), int(lengths.sum()))
            total = (per_token * extras["weight"]).double().sum()
            return {"loss": Term(total, divisor, weight=1.0), **kl_terms}

        if options.beta:
            # The KL term has a gradient even where the advantages are zero.
            trained = models.with_current_reference(sampled)
            idle = []
        else:
            # A group whose rewards are all equal has zero advantages, and so no gradient.
            trained = list(itertools.compress(sampled, has_signal))
            idle = list(itertools.compress(sampled, ~has_signal))
        return Update(trained, loss, measures, idle, self._logged(groups, rewards))

    def evaluate(self, examples: Sequence[Example], models: Models) -> Update:
        """Only sample and score. The eval loss is minus the mean reward, so the best model is the most rewarded."""
        count = self.options.num_generations_eval or self.options.num_generations
        _, rewards, measures = self._scored(examples, count, models)
        measures.setdefault("unscored_share", Mean(0, rewards.size))  # Every eval source counts towards the whole.
        loss = Mean(-measures[MEAN_REWARD].total, measures[MEAN_REWARD].divisor)
        return Update([], lambda outputs: {}, {"loss": loss} | measures)

    def unused_options(self) -> dict[str, Unused]:
        """A reference model is only for the KL term."""
        if self.options.beta:
            return {}
        return {"ref_model": Unused("needs a KL term. Add --beta 0.04", "error")}

    def identity(self) -> dict[str, object]:
        """A function's code may change, since a run that it has stopped must be able to resume once it is fixed."""
        code = [function.digest for function in self.functions]
        return {"the rewards": self.reward_names, f"{CODE_OF}--reward_funcs": code}

    def __str__(self) -> str:
        return f"{self.name} ({self.options.loss})"
