"""Offline PPO, as in HALOs: the data's responses are the rollouts, and the reference is the old policy."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from zerotune.data.example import Example
from zerotune.objectives.base import Loss, Measure, Objective, Scores, Term, Terms
from zerotune.options import Options


def advantages(values: np.ndarray, reward: float, gamma: float, lam: float) -> np.ndarray:
    """GAE (Schulman et al. 2016) for a response whose only reward comes with its last token."""
    surprises = np.append(gamma * values[1:].astype(np.float64), reward) - values
    running = 0.0
    for index in reversed(range(len(values))):
        surprises[index] = running = surprises[index] + gamma * lam * running
    return surprises


def reward_from_label(example: Example) -> float:
    return 1.0 if example.label else -1.0


class PPO(Objective):
    output = "logps+values"

    def __init__(self, options: Options, reward: Callable[[Example], float]) -> None:
        self.options, self.reward = options, reward

    def begin(self, step: Sequence[Example], measure: Measure) -> Loss:
        options = self.options
        rewards = {example: self.reward(example) for example in step}
        raw = [
            advantages(each["values"], rewards[example], options.ppo_gamma, options.ppo_lambda)
            for example, each in zip(step, measure(step), strict=True)
        ]
        together = np.concatenate(raw)
        mean, spread = together.mean(), np.sqrt(together.var() + 1e-8)
        whitened = {example: (each - mean) / spread for example, each in zip(step, raw, strict=True)}
        tokens = len(together)

        def terms(scores: Scores) -> Terms:
            advantage = scores.tensor(np.concatenate([whitened[example] for example in scores.examples]))
            returns = [
                rewards[example] * options.ppo_gamma ** np.arange(example.learned)[::-1] for example in scores.examples
            ]
            log_ratio = scores["logps"] - scores["reference"]
            ratio = log_ratio.clamp(max=20).exp()
            clipped = ratio.clamp(1 - options.ppo_clip, 1 + options.ppo_clip)
            errors = scores["values"] - scores.tensor(np.concatenate(returns))
            return {
                "policy_loss": Term(-torch.minimum(advantage * ratio, advantage * clipped).sum(), tokens, 1.0),
                "value_loss": Term(errors.square().sum(), tokens, options.ppo_value_weight),
                "kl": Term(log_ratio.sum(), tokens, options.ppo_kl_weight),
                "clip_fraction": Term((ratio != clipped).sum(), tokens),
            }

        return terms
