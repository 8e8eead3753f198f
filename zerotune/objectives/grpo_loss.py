"""GRPO's losses, as functions of three log-probs of each sampled token.

They are those of the policy that trains, of the "old" policy, which is the trainer as it was when the episodes came
in, and of the sampler. The ratio of the first two is clipped. That of the last two corrects for a server.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from zerotune.objectives.base import Term, Terms
from zerotune.objectives.grpo_options import GRPOOptions

if TYPE_CHECKING:
    from torch import Tensor

    from zerotune.model.outputs import Outputs


def clipped_surrogate(ratios: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """PPO's loss (Schulman et al. 2017) for each token, and whether clipping has removed its gradient."""
    is_clipped = ((ratios < low) & (advantages < 0)) | ((ratios > high) & (advantages > 0))
    return -advantages * ratios.clamp(low, high).where(is_clipped, ratios), is_clipped


def cispo(logps: Tensor, ratios: Tensor, advantages: Tensor, high: float) -> tuple[Tensor, Tensor]:
    """CISPO (MiniMax 2025) clips the ratio as a weight, so that every token keeps a gradient."""
    return -ratios.detach().clamp(max=high) * advantages * logps, (ratios > high) & (advantages > 0)


def kl_penalties(logps: Tensor, reference: Tensor, log_ratios: Tensor) -> Tensor:
    """Schulman's k3 estimator. As in TRL, the ratio makes its gradient unbiased too."""
    gaps = reference - logps
    return (gaps.expm1() - gaps) * log_ratios.exp()


@dataclass(frozen=True)
class PolicyLoss:
    """The loss of one step. Its counts are those of the whole step."""

    options: GRPOOptions
    episodes: int
    divisor: int
    """That of the tokens' losses, each times its extra `weight`."""
    tokens: int
    tokens_with_signal: int
    """Those whose advantage is not zero."""

    def _episode_sums(self, per_token: Tensor, outputs: Outputs) -> Tensor:
        """For each token, the sum over its episode. All sequences of an episode are in one micro-batch."""
        episode = outputs.extras["episode"]
        sums = per_token.double().new_zeros(self.episodes).index_add(0, episode, per_token.double())
        return sums[episode].float()

    def _correction(self, mismatch: Tensor, outputs: Outputs) -> Tensor:
        """Truncated or masked importance sampling, for a sampler that is not quite the old policy."""
        options = self.options
        level, _, treatment = options.vllm_importance_sampling_mode.partition("_")
        if level == "sequence":
            mismatch = self._episode_sums(mismatch, outputs)
        ratios = mismatch.exp()
        clamped = ratios.clamp(options.vllm_importance_sampling_clip_min, options.vllm_importance_sampling_clip_max)
        if treatment == "truncate":
            return clamped
        return clamped * (clamped == ratios)

    def __call__(self, outputs: Outputs) -> Terms:
        """The terms of one micro-batch."""
        options = self.options
        logps = outputs["logps"]  # [targets]
        extras = outputs.extras
        advantages = extras["advantage"]
        # Before the first update, the old policy is the present one. The ratios are then 1, but have a gradient.
        old = extras.get("old", logps.detach())
        log_ratios = logps - old
        ratios = log_ratios.exp()
        if options.importance_sampling_level == "sequence":  # GSPO (Zheng et al. 2025) takes their geometric mean.
            ratios = (self._episode_sums(log_ratios, outputs) / extras["length"]).exp()

        if options.loss == "cispo":
            per_token, is_clipped = cispo(logps, ratios, advantages, options.highest_ratio)
        else:
            per_token, is_clipped = clipped_surrogate(ratios, advantages, 1 - options.epsilon, options.highest_ratio)
        mismatch = old - extras["sampler"]
        if options.sampler_url and options.vllm_importance_sampling_correction:
            per_token = per_token * self._correction(mismatch, outputs)

        terms = {
            "clipped_share": Term(is_clipped.sum(), self.tokens),
            "sampler_mismatch": Term((mismatch.abs() * (advantages != 0)).sum(), self.tokens_with_signal),
        }
        if options.beta:
            penalties = kl_penalties(logps, extras["reference"], log_ratios)
            per_token = per_token + options.beta * penalties
            terms["kl"] = Term(penalties.sum(), self.tokens)
        total = (per_token * extras["weight"]).double().sum()
        return {"loss": Term(total, self.divisor, weight=1.0), **terms}
