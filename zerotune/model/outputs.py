"""What the model gives an objective's loss for one micro-batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from zerotune.data.example import Example
from zerotune.packing.batch import Batch

Output = Literal[
    "total_logp",
    "correct_tokens",
    "logps",
    "values",
    "rewards",
    "class_logits",
    "router_loss",
    "forward_kl",
    "reverse_kl",
    "top_k",
    "logits",
]
"""
- `total_logp`, a scalar: the sum of the targets' log-probs. It costs one matmul less than `logps`.
- `correct_tokens`, a scalar: how many targets have the highest logit. It comes with `total_logp` in evaluation.
- `logps`, [targets]: each target's log-prob.
- `values`, [targets]: a value head's estimate at the position before each target.
- `rewards`, [sequences]: a score head's output at the end of each sequence.
- `class_logits`, [sequences, classes]: the same from a classifier's head.
- `router_loss`, a scalar: an MoE's load-balancing loss, which the training step adds by itself.
- `forward_kl`, a scalar: the sum over the targets of KL(teacher || model) from the extra `teacher`, plus the loss on
  the target times the extra `target_weight`. It comes with a `total_logp` that has no gradient.
- `reverse_kl`, a scalar: the sum over the targets of KL(model || teacher), from a teacher that stays loaded.
- `top_k`, [targets, 2k + 1]: a teacher's likeliest ids, their probabilities, and the probability of all others.
- `logits`: those of a teacher that stays loaded, as the head's operands. They are computed a chunk at a time.
"""
OF_A_SCORE_HEAD: frozenset[Output] = frozenset(("rewards", "class_logits"))
"""These have an entry for each sequence."""


@dataclass(frozen=True)
class Outputs:
    """The outputs that the objective declared in its `Needs`. Targets are in the order of the examples' sequences."""

    examples: Sequence[Example]
    batch: Batch
    tensors: Mapping[Output, Tensor]

    def __getitem__(self, name: Output) -> Tensor:
        if name not in self.tensors:
            raise KeyError(f"{name} is not among the outputs that the objective's needs declare")
        return self.tensors[name]

    @property
    def extras(self) -> Mapping[str, Tensor]:
        """The sequences' extras, each with one entry per target."""
        return self.batch.extras

    def log_ratios(self) -> Tensor:
        """log p - log p_ref for each target. Subtracting before summing keeps the precision that long sums lose."""
        return self["logps"] - self.extras["reference"]

    def _per_example(self, per_sequence: Tensor, side: str | None) -> Tensor:
        example_of_sequence = self.batch.example_of_sequence  # [sequences]
        if side is not None:
            for example in self.examples:
                if not any(sequence.side == side for sequence in example.sequences):
                    raise ValueError(f"every example must have a sequence of the side {side!r}")
            of_side = self.batch.sequences_of_side[side]
            example_of_sequence = example_of_sequence[of_side]
            per_sequence = per_sequence[of_side]
        zeros = per_sequence.new_zeros(len(self.examples))
        return zeros.index_add(0, example_of_sequence, per_sequence).float()

    def sum_per_example(self, per_target: Tensor, side: str | None = None) -> Tensor:
        """[targets] -> [examples], summed in float64 over all of an example's sequences, or over those of one side."""
        zeros = per_target.new_zeros(len(self.batch.example_of_sequence), dtype=torch.float64)
        per_sequence = zeros.index_add(0, self.batch.sequence_of_target, per_target.double())
        return self._per_example(per_sequence, side)

    def rewards(self, side: str | None = None) -> Tensor:
        """[examples]: the score head's output for each example, or for one side of it."""
        return self._per_example(self["rewards"], side)

    def on_device(self, values: Sequence[float]) -> Tensor:
        """The numbers as an fp32 tensor on the model's device."""
        return torch.tensor(values, dtype=torch.float32).to(self.batch.input_ids.device, non_blocking=True)
