"""The losses of the DPO family. Each takes a micro-batch of pairs and returns one loss per pair.

A parameter after `pairs` and `beta` gets the value of the option of that name in `DPOOptions`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from zerotune.objectives.base import TIE, Term, Terms

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class PairScores:
    """Each field has one number per pair. `--loss FILE.py:FUNCTION` is called with this and beta."""

    chosen: Tensor
    """The sum of the chosen answer's log-probs."""
    rejected: Tensor
    chosen_ratio: Tensor
    """That sum minus the reference model's."""
    rejected_ratio: Tensor
    chosen_tokens: Tensor
    rejected_tokens: Tensor

    @property
    def margin(self) -> Tensor:
        return self.chosen_ratio - self.rejected_ratio

    @property
    def mean_margin(self) -> Tensor:
        """The margin between the log-ratios per token."""
        return self.chosen_ratio / self.chosen_tokens - self.rejected_ratio / self.rejected_tokens


PairLoss = Callable[[PairScores, float], "Tensor"]


def ranking_terms(chosen: Tensor, rejected: Tensor, pairs: int) -> Terms:
    """The metrics of a step of this many pairs, from the rewards of one micro-batch."""
    return {
        "accuracy": Term((chosen - rejected > TIE).sum(), pairs),
        "reward_margin": Term((chosen - rejected).sum(), pairs),
        "reward_chosen": Term(chosen.sum(), pairs),
        "reward_rejected": Term(rejected.sum(), pairs),
    }


def logsigmoid(logits: Tensor) -> Tensor:
    """PyTorch's function, imported on first use."""
    from torch.nn import functional

    return functional.logsigmoid(logits)


def _logistic(logits: Tensor, smoothing: float) -> Tensor:
    return -(1 - smoothing) * logsigmoid(logits) - smoothing * logsigmoid(-logits)


def sigmoid(pairs: PairScores, beta: float, label_smoothing: float) -> Tensor:
    """DPO (Rafailov et al. 2023, eq. 7). With label smoothing it is cDPO (Mitchell 2023)."""
    return _logistic(beta * pairs.margin, label_smoothing)


def robust(pairs: PairScores, beta: float, label_smoothing: float) -> Tensor:
    """rDPO (Chowdhury et al. 2024), which is unbiased when that fraction of the pairs is flipped."""
    logits = beta * pairs.margin
    flipped = label_smoothing
    return (flipped * logsigmoid(-logits) - (1 - flipped) * logsigmoid(logits)) / (1 - 2 * flipped)


def ipo(pairs: PairScores, beta: float) -> Tensor:
    """IPO (Azar et al. 2023), on the log-ratios per token."""
    return (pairs.mean_margin - 1 / (2 * beta)).square()


def hinge(pairs: PairScores, beta: float) -> Tensor:
    """The hinge loss of RSO (Liu et al. 2023)."""
    return (1 - beta * pairs.margin).relu()


def apo_zero(pairs: PairScores, beta: float) -> Tensor:
    """APO-zero (D'Oosterlinck et al. 2024) raises the chosen answer's likelihood and lowers the rejected one's."""
    return (-beta * pairs.chosen_ratio).sigmoid() + (beta * pairs.rejected_ratio).sigmoid()


def apo_down(pairs: PairScores, beta: float) -> Tensor:
    """APO-down lowers the likelihood of both answers, and that of the rejected one further."""
    return (beta * pairs.chosen_ratio).sigmoid() + (-beta * pairs.margin).sigmoid()


def simpo(pairs: PairScores, beta: float, simpo_margin: float, label_smoothing: float) -> Tensor:
    """SimPO (Meng et al. 2024), on the log-probs per token."""
    gap = pairs.chosen / pairs.chosen_tokens - pairs.rejected / pairs.rejected_tokens
    return _logistic(beta * (gap - simpo_margin), label_smoothing)


def slic(pairs: PairScores, beta: float, slic_lambda: float) -> Tensor:
    """SLiC-HF (Zhao et al. 2023), whose margin delta is beta here."""
    return (beta - pairs.chosen + pairs.rejected).relu() - slic_lambda * pairs.chosen


def orpo(pairs: PairScores, beta: float) -> Tensor:
    """ORPO (Hong et al. 2024), whose lambda is beta here."""

    def log_odds(mean_logp: Tensor) -> Tensor:
        # The clamp is for an answer of probability 1, whose odds would be infinite.
        return mean_logp - (-mean_logp.clamp(max=-1e-7).expm1()).log()

    chosen = pairs.chosen / pairs.chosen_tokens
    rejected = pairs.rejected / pairs.rejected_tokens
    return -chosen - beta * logsigmoid(log_odds(chosen) - log_odds(rejected))
