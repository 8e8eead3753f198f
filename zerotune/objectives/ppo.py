"""Offline PPO, as in HALOs: the answers in the data are the rollouts, and the reference model is the old policy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np

from zerotune.data.example import Example
from zerotune.data.needs import WITH_ANSWERS, DataNeeds
from zerotune.objectives.base import Models, Needs, Objective, ReferenceOptions, Term, Terms, Update
from zerotune.options.fields import OnResume, option

if TYPE_CHECKING:
    from zerotune.model.outputs import Outputs

_VARIANCE_EPSILON = 1e-8
_LARGEST_LOG_RATIO = 20
"""Clamping to this keeps the probability ratio from overflowing."""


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
    ppo_kl_weight: float = option(0.1, OnResume.FIXED, "The weight of the KL term.", ge=0)
    ppo_kl: Literal["k3", "log_ratio"] = option(
        "k3",
        OnResume.FIXED,
        "The KL term. k3 is never negative, and is 0 at the reference. log_ratio is that of HALOs, and has no minimum.",
    )


def _advantages(values: np.ndarray, reward: float, gamma: float, lam: float) -> np.ndarray:
    """GAE (Schulman et al. 2016) for an answer whose only reward comes with its last token."""
    # Nothing follows the last token, so its TD target is the reward. Every other token's is the next value, discounted.
    td_targets = np.append(gamma * values[1:].astype(np.float64), reward)  # [targets]
    td_errors = td_targets - values
    advantages = np.empty_like(td_errors)
    running = 0.0
    for index in reversed(range(len(values))):
        running = td_errors[index] + gamma * lam * running
        advantages[index] = running
    return advantages


class OfflinePPO(Objective):
    """The clipped policy loss, a value loss, and a KL term, each a mean over the step's targets."""

    name = "ppo"
    Options = PPOOptions
    options: PPOOptions

    @property
    def needs(self) -> Needs:
        # Without a reward model the rewards come from the labels, which single answers do not have.
        kinds = WITH_ANSWERS if self.options.reward_model else ("pair", "labelled")
        return Needs(
            DataNeeds(kinds, answers="labelled"),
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
        advantages = []
        for inferred, reward in zip(models.infer(examples), rewards, strict=True):
            advantages.append(_advantages(inferred["values"], reward, options.ppo_gamma, options.ppo_lambda))

        pooled = np.concatenate(advantages)  # [the step's targets]
        mean = pooled.mean()
        deviation = np.sqrt(pooled.var() + _VARIANCE_EPSILON)
        targets = len(pooled)
        prepared = []
        for example, reward, advantage in zip(examples, rewards, advantages, strict=True):
            whitened = (advantage - mean) / deviation
            tokens_until_reward = np.arange(example.targets)[::-1]
            returns = reward * options.ppo_gamma**tokens_until_reward
            prepared.append(models.with_reference(example).with_extras(advantages=whitened, returns=returns))

        def loss(outputs: Outputs) -> Terms:
            advantage = outputs.extras["advantages"]  # [targets]
            log_ratio = outputs.log_ratios()  # [targets]
            ratio = log_ratio.clamp(max=_LARGEST_LOG_RATIO).exp()
            clipped = ratio.clamp(1 - options.ppo_clip, 1 + options.ppo_clip)
            # With the reference as the old policy, this is Schulman's k3 estimator of KL(reference || policy).
            penalties = ratio - 1 - log_ratio.clamp(max=_LARGEST_LOG_RATIO) if options.ppo_kl == "k3" else log_ratio
            value_errors = outputs["values"] - outputs.extras["returns"]
            return {
                "policy_loss": Term(-(advantage * ratio).minimum(advantage * clipped).sum(), targets, weight=1.0),
                "value_loss": Term(value_errors.square().sum(), targets, weight=options.ppo_value_weight),
                "kl": Term(penalties.sum(), targets, weight=options.ppo_kl_weight),
                "clip_fraction": Term((ratio != clipped).sum(), targets),
            }

        return Update(prepared, loss)
