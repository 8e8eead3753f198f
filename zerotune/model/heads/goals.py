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
        # At the target the gradient is p - 1, and expm1 keeps that accurate where p is close to 1.
        logits.exp_().scatter_(1, targets, logps.expm1())
    return logps.squeeze(1)


@dataclass(frozen=True)
class TopKGoal:
    """Records a teacher's distribution. Each row of `result` has k ids, their probabilities, and that of all others."""

    result: Tensor  # [predictions, 2k + 1]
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

    teacher: Tensor  # [predictions, 2k + 1], as `TopKGoal` records it
    target_weights: Tensor  # [predictions]
    target_logps: Tensor
    """It is filled in, for logging."""

    def __call__(self, logits: Tensor, rows: slice, targets: Tensor, with_gradients: bool) -> Tensor:
        """The values of these rows."""
        count = self.teacher.shape[1] // 2
        weight = self.target_weights[rows, None]
        ids, teacher_top, teacher_others = self.teacher[rows].split([count, count, 1], 1)
        ids = ids.long()
        logps = torch.log_softmax(logits, -1, out=logits)
        top_logps = logps.gather(1, ids)  # [rows, k]
        target_logps = logps.gather(1, targets)  # [rows, 1]
        # The others are summed, because 1 minus the top's share would be mostly rounding error.
        student_others = logps.exp_().scatter_(1, ids, 0).sum(1, keepdim=True).clamp_(min=1e-30)
        divergence = (teacher_top.xlogy(teacher_top) - teacher_top * top_logps).sum(1, keepdim=True)
        divergence = divergence + teacher_others.xlogy(teacher_others / student_others)
        self.target_logps[rows] = target_logps.squeeze(1)
        if with_gradients:
            # `logits` holds the student's probabilities q by now. The gradient is (1 + weight) q - p - weight * onehot,
            # where p spreads the teacher's mass outside the top k in proportion to q.
            logits.mul_(1 + weight - teacher_others / student_others)
            logits.scatter_(1, ids, (1 + weight) * top_logps.exp() - teacher_top)
            logits.scatter_add_(1, targets, -weight)
        return (weight * target_logps - divergence).squeeze(1)


@dataclass(frozen=True)
class ReverseKLGoal:
    """Minus KL(student || teacher), over all the tokens that both have."""

    teacher_logits: Callable[[slice], Tensor]

    def __call__(self, logits: Tensor, rows: slice, targets: Tensor, with_gradients: bool) -> Tensor:
        """The values of these rows."""
        teacher_logits = self.teacher_logits(rows)
        shared = min(logits.shape[1], teacher_logits.shape[1])
        logits[:, shared:] = -torch.inf
        teacher_logits[:, shared:] = -torch.inf
        # `student` is a view of the logits. It holds log q, then q, and in the end the gradient.
        student = torch.log_softmax(logits, -1, out=logits)[:, :shared]
        teacher_logps = torch.log_softmax(teacher_logits, -1, out=teacher_logits)[:, :shared]
        log_ratios = teacher_logps.neg_().add_(student)
        logits.exp_()
        terms = log_ratios.mul_(student)  # q (log q - log p)
        divergence = terms.sum(1, keepdim=True)
        if with_gradients:  # The gradient is q (log q - log p - KL).
            student.mul_(-divergence).add_(terms)
        return -divergence.squeeze(1)
