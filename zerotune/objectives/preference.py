"""Training on pairs: DPO and its relatives."""

from collections.abc import Sequence

import torch
from torch import Tensor

from zerotune import plugins
from zerotune.data.example import Example
from zerotune.errors import UserError, first_line
from zerotune.objectives import losses
from zerotune.objectives.base import Loss, Measure, Objective, Scores, Term, Terms
from zerotune.objectives.losses import PairLoss, PairScores
from zerotune.options import Options


def ranking_terms(chosen: Tensor, rejected: Tensor, count: int) -> Terms:
    return {
        "accuracy": Term((chosen > rejected).sum(), count),
        "reward_margin": Term((chosen - rejected).sum(), count),
        "reward_chosen": Term(chosen.sum(), count),
        "reward_rejected": Term(rejected.sum(), count),
    }


def _users_loss(spec: str) -> PairLoss:
    """Tried on made-up pairs now, so that a slip does not wait for the weights and the reference pass."""
    function = plugins.from_file(spec, "--loss").function
    logps = -torch.arange(1.0, 13.0).view(4, 3).requires_grad_()
    try:
        result = function(PairScores(logps[0], logps[1], logps[2], logps[3], torch.ones(3), torch.ones(3)), 0.1)
    except Exception as error:
        raise UserError(
            f"--loss {spec}, called with (pairs, beta), raised {type(error).__name__}: {first_line(error)}"
        ) from None
    if not (isinstance(result, Tensor) and result.shape == (3,) and result.requires_grad):
        raise UserError(f"--loss {spec} must return a differentiable tensor of one loss for each pair, not their mean.")
    return function


class Preference(Objective):
    def __init__(self, options: Options) -> None:
        assert options.beta is not None
        self.beta, self.sft_weight = options.beta, options.sft_weight
        self.loss = losses.built_in(options).get(options.loss) or _users_loss(options.loss)
        self.has_reference = options.has_reference
        self.rewards_per_token = options.loss in ("simpo", "orpo")

    def begin(self, step: Sequence[Example], measure: Measure) -> Loss:
        chosen_tokens = sum(int(example.continuations[0].learned.sum()) for example in step)

        def terms(scores: Scores) -> Terms:
            logps, tokens = scores.per_sequence(scores["logps"]), scores.batch.targets_per_sequence.float()
            ratios = scores.log_ratios() if self.has_reference else logps
            pairs = PairScores(logps[0::2], logps[1::2], ratios[0::2], ratios[1::2], tokens[0::2], tokens[1::2])
            rewards = self.beta * (ratios / tokens if self.rewards_per_token else ratios)
            return {
                "loss": Term(self.loss(pairs, self.beta).sum(), len(step), 1.0),
                "sft_loss": Term(-pairs.chosen.sum(), chosen_tokens, self.sft_weight),
                **ranking_terms(rewards[0::2], rewards[1::2], len(step)),
            }

        return terms
