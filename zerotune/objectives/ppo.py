"""Offline PPO, as in HALOs: the answers in the data are the rollouts, and the reference model is the old policy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from zerotune.data.example import Example
from zerotune.data.needs import ALL_KINDS, DataNeeds
from zerotune.objectives.base import Models, Needs, Objective, ReferenceOptions, Term, Terms, Update
from zerotune.options.fields import OnResume, option

if TYPE_CHECKING:
    from zerotune.model.outputs import Outputs


class PPOOptions(ReferenceOptions):
    """The options of `--objective ppo`."""

    reward_model: str | None = option(
        None,
        OnResume.SAME_WEIGHTS,
        "The model that scores the answers. Default: a reward of +1 or -1, from the row's label.",
        is_path=True,
    )
    ppo_gamma: float = option(0.99, OnResume.FIXED, "The discount factor.", ge=0, le=1)
    ppo_lambda: float = option(0.95, OnResume.FIXED, "The lambda of generalized advantage estimation.", ge=0, le=1)
    ppo_clip: float = option(0.5, OnResume.FIXED, "The probability ratio is clipped to 1 plus or minus this.", gt=0)
    ppo_value_weight: float = option(0.01, OnResume.FIXED, "The weight of the value loss.", ge=0)
    ppo_kl_weight: float = option(0.1, OnResume.FIXED, "The weight of the mean log-ratio, logged as kl.", ge=0)


def _advantages(values: np.ndarray, reward: float, gamma: float, lam: float) -> np.ndarray:
    """GAE (Schulman et al. 2016) for an answer whose only reward comes with its last token."""
    td_errors = np.append(gamma * values[1:].astype(np.float64), reward) - values
    advantages, running = np.empty_like(td_errors), 0.0
    for index in reversed(range(len(values))):
        advantages[index] = running = td_errors[index] + gamma * lam * running
    return advantages


class OfflinePPO(Objective):
    """The clipped policy loss, a value loss, and a penalty on the log-ratio, each a mean over the step's targets."""

    name = "ppo"
    Options = PPOOptions
    options: PPOOptions

    @property
    def needs(self) -> Needs:
        return Needs(
            DataNeeds(ALL_KINDS if self.options.reward_model else ("pair", "labelled"), answers="labelled"),
            outputs=("logps", "values"),
            learning_rate=1e-6,
            reference=True,
            reference_model=self.options.ref_model,
            reward_model=self.options.reward_model,
            inference_passes=1,
        )

    def _reward(self, example: Example, models: Models) -> float:
        if self.options.reward_model:
            return models.reward(example)
        return 1.0 if example.label else -1.0

    def prepare(self, examples: Sequence[Example], models: Models) -> Update:
        """Attach each token's return, and its advantage, whitened over the whole step."""
        options = self.options
        rewards = [self._reward(example, models) for example in examples]
        advantages = [
            _advantages(outputs["values"], reward, options.ppo_gamma, options.ppo_lambda)
            for outputs, reward in zip(models.infer(examples), rewards, strict=True)
        ]
        pooled = np.concatenate(advantages)
        mean, deviation, targets = pooled.mean(), np.sqrt(pooled.var() + 1e-8), len(pooled)
        prepared = [
            models.with_reference(example).with_extras(
                advantages=(advantage - mean) / deviation,
                returns=reward * options.ppo_gamma ** np.arange(example.targets)[::-1],
            )
            for example, reward, advantage in zip(examples, rewards, advantages, strict=True)
        ]

        def loss(outputs: Outputs) -> Terms:
            advantage, log_ratio = outputs.extras["advantages"], outputs.log_ratios()
            ratio = log_ratio.clamp(max=20).exp()
            clipped = ratio.clamp(1 - options.ppo_clip, 1 + options.ppo_clip)
            value_errors = outputs["values"] - outputs.extras["returns"]
            return {
                "policy_loss": Term(-(advantage * ratio).minimum(advantage * clipped).sum(), targets, weight=1.0),
                "value_loss": Term(value_errors.square().sum(), targets, weight=options.ppo_value_weight),
                # This is not a KL divergence, because the tokens were not sampled from the policy. It has no minimum.
                "kl": Term(log_ratio.sum(), targets, weight=options.ppo_kl_weight),
                "clip_fraction": Term((ratio != clipped).sum(), targets),
            }

        return Update(prepared, loss)
