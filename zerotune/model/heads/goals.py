"""What the LM head computes from one chunk of fp32 logits.

A goal returns one value per row, which training raises. With gradients, it leaves -d value / d logit in place of the
logits. So a goal needs no memory beyond the chunk, and no [tokens, vocab] tensor ever exists.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Goal = Callable[[Tensor, slice, Tensor, bool], Tensor]
"""It is given the logits, their rows among all predictions, a column of target ids, and whether to differentiate."""


def target_logp(logits: Tensor, rows: slice, targets: Tensor, with_gradients: bool) -> Tensor:
    """The log-prob of each target. Its gradient is onehot - softmax."""
    logps = torch.log_softmax(logits, -1, out=logits).gather(1, targets)
    if with_gradients:
        logits.exp_().scatter_(1, targets, logps.expm1())
    return logps.squeeze(1)


@dataclass(frozen=True)
class TopKGoal:
    """Records a teacher's distribution. Each row of `result` has k ids, their probabilities, and that of all others."""

    result: Tensor
    vocabulary: int
    """The student's. The teacher's rows beyond it are padding, and count among the others."""

    def __call__(self, logits: Tensor, rows: slice, targets: Tensor, with_gradients: bool) -> Tensor:
        """Fill in these rows of the result."""
        count = self.result.shape[1] // 2
        if count == self.vocabulary:  # The student has no token left for the others.
            logits = logits[:, :count]
        probabilities = logits.softmax(-1)
        top, ids = probabilities[:, : self.vocabulary].topk(count)
        others = probabilities.scatter_(1, ids, 0).sum(1, keepdim=True)
        self.result[rows] = torch.cat([ids.float(), top, others], 1)  # fp32 holds an id up to 16 million exactly.
        return others.squeeze(1)


@dataclass(frozen=True)
class ForwardKLGoal:
    """Minus the sum of KL(teacher || student) on the outcomes of `TopKGoal`, and of the weighted loss on the target."""

    teacher: Tensor
    target_weights: Tensor
    target_logps: Tensor
    """It is filled in, for logging."""

    def __call__(self, logits: Tensor, rows: slice, targets: Tensor, with_gradients: bool) -> Tensor:
        """The values of these rows."""
        count, weight = self.teacher.shape[1] // 2, self.target_weights[rows, None]
        ids, top, others = self.teacher[rows].split([count, count, 1], 1)
        ids, logps = ids.long(), torch.log_softmax(logits, -1, out=logits)
        own_top, own_target = logps.gather(1, ids), logps.gather(1, targets)
        # The others are summed, because 1 minus the top's share would be mostly rounding error.
        own_others = logps.exp_().scatter_(1, ids, 0).sum(1, keepdim=True).clamp_(min=1e-30)
        divergence = (top.xlogy(top) - top * own_top).sum(1, keepdim=True) + others.xlogy(others / own_others)
        self.target_logps[rows] = own_target.squeeze(1)
        if with_gradients:
            logits.mul_(1 + weight - others / own_others).scatter_(1, ids, (1 + weight) * own_top.exp() - top)
            logits.scatter_add_(1, targets, -weight)
        return (weight * own_target - divergence).squeeze(1)


@dataclass(frozen=True)
class ReverseKLGoal:
    """Minus KL(student || teacher), over all the tokens that both have."""

    teacher_logits: Callable[[slice], Tensor]

    def __call__(self, logits: Tensor, rows: slice, targets: Tensor, with_gradients: bool) -> Tensor:
        """The values of these rows."""
        theirs = self.teacher_logits(rows)
        shared = min(logits.shape[1], theirs.shape[1])
        logits[:, shared:], theirs[:, shared:] = -torch.inf, -torch.inf
        own = torch.log_softmax(logits, -1, out=logits)[:, :shared]
        log_ratios = torch.log_softmax(theirs, -1, out=theirs)[:, :shared].neg_().add_(own)
        logits.exp_()
        divergence = log_ratios.mul_(own).sum(1, keepdim=True)
        if with_gradients:  # The gradient is q (log q - log p - KL).
            own.mul_(-divergence).add_(log_ratios)
        return -divergence.squeeze(1)
