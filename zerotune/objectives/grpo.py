"""GRPO (Shao et al. 2024): sample a group of completions for each prompt, and reinforce the better ones."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np
from pydantic import BeforeValidator, field_validator

from zerotune import console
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
from zerotune.objectives.reward_functions import Group, RewardFunction
from zerotune.objectives.sampling import MOST_GENERATIONS, SamplingOptions, completion_measures, logged_rollout
from zerotune.options.fields import Numbers, OnResume, Words, option

if TYPE_CHECKING:
    from zerotune.data.corpus import Corpus
    from zerotune.model.outputs import Outputs

LOSSES = ("dapo", "grpo", "dr_grpo")
_FIXED = OnResume.FIXED
_SMALLEST_SPREAD = 1e-4
_LOGGED_GROUPS = 2
_PATIENCE = 5
"""After this many steps in a row in which nothing could be learned, the run says so."""


def _from_boolean(scale: object) -> object:
    return {"true": "group", "false": "none"}.get(str(scale).lower(), scale)


class GRPOOptions(SamplingOptions, ReferenceOptions):
    """The options of `--objective grpo`."""

    reward_funcs: Words = option((), OnResume.FREE, "Reward functions with TRL's signature, each as FILE.py:FUNCTION.")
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
        centred = rewards - np.nanmean(rewards, 1, keepdims=True)
        centred *= np.nanmax(rewards, 1, keepdims=True) > np.nanmin(rewards, 1, keepdims=True)  # A mean is rounded.
        if scale != "none":
            centred /= np.nanstd(rewards, 1 if scale == "group" else None, ddof=1, keepdims=True) + _SMALLEST_SPREAD
    return np.nan_to_num(centred)


def _mean(values: np.ndarray) -> Mean:
    return Mean(float(np.nansum(values)), int(np.count_nonzero(~np.isnan(values))))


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
            sums_over_sequences=True,
            temperature=options.temperature,
        )

    @property
    def reward_names(self) -> list[str]:
        """A distinct name for each reward's metric."""
        names = [re.sub(r"\W", "_", name.rpartition(":")[2], flags=re.ASCII) for name in self.options.reward_funcs]
        names += ["model"] * bool(self.options.reward_model)
        return [f"{name}_{at + 1}" if names.count(name) > 1 else name for at, name in enumerate(names)]

    def problems(self) -> Iterator[str]:
        """There must be a reward, and a weight for each if there are weights."""
        yield from self.options.size_problems(self.options.num_generations)
        count, weights = len(self.reward_names), self.options.reward_weights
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

    def _scored(
        self, examples: Sequence[Example], count: int, models: Models
    ) -> tuple[list[Group], np.ndarray, dict[str, Mean]]:
        """The groups, their weighted rewards as [groups, completions], and the metrics."""
        rollouts = models.sample(examples, count)
        groups = list(map(Group, examples, rollouts))
        shares = models.divided(lambda mine: [function(mine, models.step) for function in self.functions], groups)
        by_function = [np.concatenate([scores.rewards for scores in theirs]) for theirs in zip(*shares, strict=True)]
        columns = [np.reshape(rewards, (len(groups), count)) for rewards in by_function]
        rewards = np.stack(columns + ([models.rewards(examples, rollouts)] if self.options.reward_model else []), -1)
        total = np.nansum(rewards * (self.options.reward_weights or 1), -1)
        total[np.isnan(rewards).all(-1)] = np.nan

        rated = total[~np.isnan(total)]
        if len(rated) < total.size and not self.told_of_unscored:
            console.notice(
                f"every reward function returned None for {total.size - len(rated)} of {total.size} completions, "
                "which teach nothing. unscored_share in metrics.jsonl counts such completions"
            )
            self.told_of_unscored = True
        measures = {MEAN_REWARD: _mean(total), "reward_std": Mean(float(rated.std(ddof=1)) if len(rated) > 1 else 0, 1)}
        measures |= {f"rewards_{name}": _mean(rewards[..., at]) for at, name in enumerate(self.reward_names)}
        if len(rated) < total.size:
            measures["unscored_share"] = Mean(total.size - len(rated), total.size)
        logged = [entry for theirs in shares for scores in theirs for entry in scores.logged]
        for name in dict(logged):
            values = np.array([value for key, value in logged if key == name])
            measures["logged_" + re.sub(r"\W", "_", name, flags=re.ASCII)] = _mean(values)
        return groups, total, measures | completion_measures(rollouts)

    def _logged(self, groups: list[Group], rewards: np.ndarray) -> list[LoggedRollout]:
        """The best and the worst completion of the first groups."""
        return [
            logged_rollout(example, rollouts[at], None if np.isnan(own[at]) else float(own[at]))
            for (example, rollouts), own in zip(groups[:_LOGGED_GROUPS], rewards, strict=False)
            for at in np.argsort(-own, kind="stable")[[0, -1]]
        ]

    def _watch(self, learns: bool) -> None:
        self.steps_without_signal = 0 if learns else self.steps_without_signal + 1
        if self.steps_without_signal == _PATIENCE:
            console.notice(
                f"for {_PATIENCE} steps, all completions of each prompt have had the same reward or none, which "
                "teaches nothing. Unless the task is solved, look at rollouts.jsonl, and give partial rewards or "
                "easier prompts"
            )

    def prepare(self, examples: Sequence[Example], models: Models) -> Update:
        """Sample and score the completions. A group whose gradient is zero is not trained on."""
        options = self.options
        groups, rewards, measures = self._scored(examples, options.num_generations, models)
        per_completion = advantages(rewards, options.scale_rewards)
        lengths = np.array([[len(rollout.ids) for rollout in group.rollouts] for group in groups])
        divisor = {"dapo": lengths.sum(), "grpo": lengths.size, "dr_grpo": lengths.size * options.max_completion_length}
        weights = 1 / lengths if options.loss == "grpo" else np.ones(lengths.shape)
        sampled = [
            example.with_completions([rollout.ids for rollout in rollouts]).with_extras(
                advantage=per_completion[at].repeat(lengths[at]), weight=weights[at].repeat(lengths[at])
            )
            for at, (example, rollouts) in enumerate(groups)
        ]
        has_signal = np.count_nonzero(per_completion, 1) > 0
        self._watch(bool(has_signal.any()))
        measures["equal_rewards_share"] = Mean(float((~has_signal).sum()), len(groups))

        def loss(outputs: Outputs) -> Terms:
            logps, extras = outputs["logps"], outputs.extras
            ratios = (logps - logps.detach()).exp()  # They are 1, and have the gradient of the log-probs.
            per_token, terms = -extras["advantage"] * ratios, {}
            if options.beta:  # This is Schulman's estimator. As in TRL, the ratio makes its gradient unbiased too.
                gaps = -outputs.log_ratios()
                penalties = (gaps.expm1() - gaps) * ratios
                per_token, terms = (
                    per_token + options.beta * penalties,
                    {"kl": Term(penalties.sum(), int(lengths.sum()))},
                )
            return {
                "loss": Term((per_token * extras["weight"]).double().sum(), int(divisor[options.loss]), 1.0),
                **terms,
            }

        if options.beta:
            trained, idle = models.with_current_reference(sampled), []
        else:
            trained, idle = (
                [one for one, has in zip(sampled, has_signal, strict=True) if has == wanted] for wanted in (True, False)
            )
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
        return {} if self.options.beta else {"ref_model": Unused("needs a KL term. Add --beta 0.04", "error")}

    def identity(self) -> dict[str, object]:
        """A function's code may change, since a run that it has stopped must be able to resume once it is fixed."""
        code = [function.digest for function in self.functions]
        return {"the rewards": self.reward_names, f"{CODE_OF}--reward_funcs": code}

    def __str__(self) -> str:
        return f"{self.name} ({self.options.loss})"
