"""The DPO family. Each takes a micro-batch of pairs and gives one loss a pair."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from zerotune.options import Options


@dataclass(frozen=True)
class PairScores:
    """A number for each pair. It is what `--loss FILE.py:FUNCTION` is given, along with beta."""

    chosen: Tensor
    """The chosen answer's summed log-prob."""
    rejected: Tensor
    chosen_ratio: Tensor
    """That, less the reference's."""
    rejected_ratio: Tensor
    chosen_tokens: Tensor
    rejected_tokens: Tensor

    @property
    def margin(self) -> Tensor:
        return self.chosen_ratio - self.rejected_ratio

    @property
    def mean_margin(self) -> Tensor:
        return self.chosen_ratio / self.chosen_tokens - self.rejected_ratio / self.rejected_tokens


PairLoss = Callable[[PairScores, float], Tensor]


def _logistic(logits: Tensor, smoothing: float) -> Tensor:
    return -(1 - smoothing) * logsigmoid(logits) - smoothing * logsigmoid(-logits)


def sigmoid(pairs: PairScores, beta: float, smoothing: float = 0.0) -> Tensor:
    """DPO (Rafailov et al. 2023, eq. 7). With smoothing it is cDPO (Mitchell 2023)."""
    return _logistic(beta * pairs.margin, smoothing)


def robust(pairs: PairScores, beta: float, smoothing: float = 0.0) -> Tensor:
    """rDPO (Chowdhury et al. 2024): unbiased when that share of the pairs is flipped."""
    logits = beta * pairs.margin
    return (smoothing * logsigmoid(-logits) - (1 - smoothing) * logsigmoid(logits)) / (1 - 2 * smoothing)


def ipo(pairs: PairScores, beta: float) -> Tensor:
    """IPO (Azar et al. 2023), on log-ratios a token."""
    return (pairs.mean_margin - 1 / (2 * beta)).square()


def hinge(pairs: PairScores, beta: float) -> Tensor:
    """RSO's hinge (Liu et al. 2023)."""
    return (1 - beta * pairs.margin).relu()


def apo_zero(pairs: PairScores, beta: float) -> Tensor:
    """APO (D'Oosterlinck et al. 2024): the chosen goes up and the rejected down."""
    return torch.sigmoid(-beta * pairs.chosen_ratio) + torch.sigmoid(beta * pairs.rejected_ratio)


def apo_down(pairs: PairScores, beta: float) -> Tensor:
    """APO: both go down, the rejected further."""
    return torch.sigmoid(beta * pairs.chosen_ratio) + torch.sigmoid(-beta * pairs.margin)


def simpo(pairs: PairScores, beta: float, margin: float, smoothing: float = 0.0) -> Tensor:
    """SimPO (Meng et al. 2024)."""
    gap = pairs.chosen / pairs.chosen_tokens - pairs.rejected / pairs.rejected_tokens
    return _logistic(beta * (gap - margin), smoothing)


def slic(pairs: PairScores, beta: float, weight: float) -> Tensor:
    """SLiC-HF (Zhao et al. 2023)."""
    return (beta - pairs.chosen + pairs.rejected).relu() - weight * pairs.chosen


def orpo(pairs: PairScores, beta: float) -> Tensor:
    """ORPO (Hong et al. 2024), whose lambda is beta here."""

    def log_odds(mean_logp: Tensor) -> Tensor:
        return mean_logp - torch.log(-mean_logp.clamp(max=-1e-7).expm1())  # a certain answer has no finite odds

    chosen, rejected = pairs.chosen / pairs.chosen_tokens, pairs.rejected / pairs.rejected_tokens
    return -chosen - beta * logsigmoid(log_odds(chosen) - log_odds(rejected))


def built_in(options: Options) -> dict[str, PairLoss]:
    return {
        "sigmoid": lambda pairs, beta: sigmoid(pairs, beta, options.label_smoothing),
        "robust": lambda pairs, beta: robust(pairs, beta, options.label_smoothing),
        "simpo": lambda pairs, beta: simpo(pairs, beta, options.simpo_margin, options.label_smoothing),
        "slic": lambda pairs, beta: slic(pairs, beta, options.slic_lambda),
        **{loss.__name__: loss for loss in (ipo, hinge, apo_zero, apo_down, orpo)},
    }
