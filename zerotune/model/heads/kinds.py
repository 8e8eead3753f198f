"""One head for each output that an objective can declare. `model/outputs.py` describes the outputs.

A head holds no parameters of its own. It calls the modules that do, so that ZeRO-3 gathers them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zerotune.model.heads import goals
from zerotune.model.outputs import Output
from zerotune.packing.batch import Batch

TeacherLogits = Callable[[slice], Tensor]
"""It gives a loaded teacher's logits for a range of the batch's predictions."""


class HeadOptions(NamedTuple):
    """What the objective asks of the LM head."""

    temperature: float = 1.0
    top_k: int = 0
    student_vocabulary: int = 0
    """This and `top_k` are for a teacher."""


class HeadModules(NamedTuple):
    """What a head can call."""

    main: nn.Module | None
    """The chunked LM head or the score head. It is None if only the model's own forward can run its head."""
    value: nn.Module | None
    options: HeadOptions


class LayerOutputs(NamedTuple):
    """A micro-batch after the model's layers."""

    batch: Batch
    hidden: Tensor | None
    """As `Batch.for_head` gives them."""
    logits: Tensor | None
    """The model's own logits, if its head cannot run apart from it."""
    per_target: bool
    """Whether `logps` are wanted in place of `total_logp`."""
    teacher: TeacherLogits | None

    def predicting(self) -> Tensor:
        """[predictions, hidden]: the states from which the targets are predicted."""
        assert self.hidden is not None
        return self.hidden.index_select(0, self.batch.predictors)


class Head(ABC):
    """Computes one kind of output."""

    needs_chunked_head = False
    has_fused_kernel = False

    def __init__(self, modules: HeadModules) -> None:
        self.modules = modules

    @property
    def main(self) -> nn.Module:
        assert self.modules.main is not None
        return self.modules.main

    @abstractmethod
    def __call__(self, inputs: LayerOutputs) -> dict[Output, Tensor]:
        """The output, and any others that come with it."""


class LogProbs(Head):
    """Each target's log-prob."""

    has_fused_kernel = True

    def _own_logits(self, inputs: LayerOutputs) -> Tensor:
        assert inputs.logits is not None
        return inputs.logits.flatten(0, 1)[inputs.batch.predictors].float() / self.modules.options.temperature

    def __call__(self, inputs: LayerOutputs) -> dict[Output, Tensor]:
        """See `Head`."""
        batch = inputs.batch
        if inputs.logits is None:
            logps = self.main(inputs.predicting(), batch.predicted_ids)
        else:
            logps = -F.cross_entropy(self._own_logits(inputs), batch.predicted_ids, reduction="none")
        # Sequences with a shared prefix may have the same prediction, which is computed once for all of them.
        return {"logps": batch.per_target(logps)}


class TotalLogProb(LogProbs):
    """The sum of the targets' log-probs and, in a pass without gradients, the number of correct tokens."""

    def __call__(self, inputs: LayerOutputs) -> dict[Output, Tensor]:
        """See `Head`."""
        if inputs.per_target:
            return super().__call__(inputs)
        batch = inputs.batch
        is_likeliest = None
        if not torch.is_grad_enabled():
            is_likeliest = torch.empty_like(batch.predicted_ids, dtype=torch.bool)

        if inputs.logits is None:
            total = batch.total(self.main(inputs.predicting(), batch.predicted_ids, batch.multiplicity, is_likeliest))
        else:
            total = super().__call__(inputs)["logps"].sum()
            if is_likeliest is not None:
                is_likeliest = self._own_logits(inputs).argmax(-1) == batch.predicted_ids

        if is_likeliest is None:
            return {"total_logp": total}
        correct_tokens = (is_likeliest * batch.multiplicity.long()).sum()
        return {"total_logp": total, "correct_tokens": batch.total(correct_tokens)}


class Rewards(Head):
    """Each sequence's score."""

    def __call__(self, inputs: LayerOutputs) -> dict[Output, Tensor]:
        """See `Head`."""
        if inputs.logits is not None:
            return {"rewards": inputs.logits.float().squeeze(-1)}
        assert inputs.hidden is not None
        return {"rewards": self.main(inputs.batch.at_scores(inputs.hidden))}


class ClassLogits(Rewards):
    """Each sequence's logit for each class. A classifier's head is a score head with several outputs."""

    def __call__(self, inputs: LayerOutputs) -> dict[Output, Tensor]:
        """See `Head`."""
        return {"class_logits": super().__call__(inputs)["rewards"]}


class Values(Head):
    """The value estimate before each target."""

    def __call__(self, inputs: LayerOutputs) -> dict[Output, Tensor]:
        """See `Head`."""
        assert self.modules.value is not None
        values = self.modules.value(inputs.predicting())
        return {"values": inputs.batch.per_target(values)}


class TopK(Head):
    """A teacher's likeliest tokens, to be cached."""

    needs_chunked_head = True

    def __call__(self, inputs: LayerOutputs) -> dict[Output, Tensor]:
        """See `Head`."""
        batch = inputs.batch
        options = self.modules.options
        top = batch.multiplicity.new_empty(len(batch.predicted_ids), 2 * options.top_k + 1)
        goal = goals.TopKGoal(top, options.student_vocabulary)
        self.main(inputs.predicting(), batch.predicted_ids, goal=goal)
        return {"top_k": batch.per_target(top)}


class LazyLogits(Head):
    """What a student needs to compute a loaded teacher's logits, a chunk at a time."""

    needs_chunked_head = True

    def __call__(self, inputs: LayerOutputs) -> dict[Output, Tensor]:
        """See `Head`."""
        return {"logits": self.main(inputs.predicting(), inputs.batch.predicted_ids, goal=None)}


class ForwardKL(Head):
    """KL(teacher || student) from the teacher's cached top k, plus the weighted loss on the targets."""

    needs_chunked_head = True

    def __call__(self, inputs: LayerOutputs) -> dict[Output, Tensor]:
        """See `Head`."""
        batch = inputs.batch
        logps = torch.zeros_like(batch.multiplicity)
        goal: goals.Goal = goals.target_logp
        if batch.extras:  # A dummy batch has none, and its result is not used.
            first = batch.target_of_prediction
            goal = goals.ForwardKLGoal(batch.extras["teacher"][first], batch.extras["target_weight"][first], logps)
        total = self.main(inputs.predicting(), batch.predicted_ids, batch.multiplicity, goal=goal)
        return {"forward_kl": -batch.total(total), "total_logp": batch.total(logps @ batch.multiplicity)}


class ReverseKL(Head):
    """KL(student || teacher) over the whole vocabulary, from a teacher that stays loaded."""

    needs_chunked_head = True

    def __call__(self, inputs: LayerOutputs) -> dict[Output, Tensor]:
        """See `Head`."""
        assert inputs.teacher is not None
        batch = inputs.batch
        goal = goals.ReverseKLGoal(inputs.teacher)
        total = self.main(inputs.predicting(), batch.predicted_ids, batch.multiplicity, goal=goal)
        return {"reverse_kl": -batch.total(total)}


HEADS: dict[Output, type[Head]] = {
    "logps": LogProbs,
    "total_logp": TotalLogProb,
    "rewards": Rewards,
    "class_logits": ClassLogits,
    "values": Values,
    "top_k": TopK,
    "logits": LazyLogits,
    "forward_kl": ForwardKL,
    "reverse_kl": ReverseKL,
}
