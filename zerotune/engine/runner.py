"""Run examples through a model over all ranks: dealing them out, and passes without gradients."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch

from zerotune.data.example import Example
from zerotune.data.packing import pack
from zerotune.engine.ranks import Ranks
from zerotune.model.batch import Batch, collate
from zerotune.model.scorer import Scorer
from zerotune.model.shape import Shape
from zerotune.objectives.base import Scores

# Without gradients no activations are kept, so this many times the tokens fit.
NO_GRADIENT_BUDGET = 2
BLOCK_PER_RANK = 64
"""A long pass is packed, and its results are shared, this many examples a rank at a time."""


class MicroBatch(NamedTuple):
    indices: list[int]
    """Into the examples that were dealt. Empty for a filler, which a rank runs only to keep step with the others."""
    examples: list[Example]
    batch: Batch


def budgeted_tokens(examples: Sequence[Example], padded: bool) -> list[int]:
    """What each example takes of the token budget. A padded sequence may be as long as the longest."""
    longest = max(example.longest for example in examples)
    return [longest * len(example.continuations) if padded else example.tokens for example in examples]


@dataclass
class Runner:
    engine: Any
    """A DeepSpeed engine around `scorer`, or for an unsharded model that does not train, `scorer` itself."""
    scorer: Scorer
    shape: Shape
    ranks: Ranks
    budget: int
    cap: int | None
    reference: dict[int, np.ndarray] = field(default_factory=dict)
    """Log-probs by `Example.digest`, for an objective that has a reference."""

    def deal(self, examples: Sequence[Example], budget: int, cap: int | None) -> list[MicroBatch]:
        """This rank's micro-batches, on the host. Every rank works out the same plan, and gets as many."""
        path = self.scorer.path
        tokens = budgeted_tokens(examples, padded=not path.backend)
        costs = [self.shape.flops(example) for example in examples]
        dealt = []
        for bins in pack(tokens, costs, self.ranks.count, budget, 1 if path.alone else cap):
            mine = [examples[index] for index in bins[self.ranks.index]] or [examples[0].filler()]
            batch = collate(mine, bool(path.backend), self.scorer.pad_id)
            dealt.append(MicroBatch(bins[self.ranks.index], mine, batch))
        return dealt

    def forward(self, micro: MicroBatch) -> Scores:
        batch = micro.batch.to(self.ranks.device)
        scores = Scores(micro.examples, batch, dict(self.engine(batch=batch)))
        if self.reference and micro.indices:
            scores.outputs["reference"] = scores.tensor(
                np.concatenate([self.reference[each.digest] for each in micro.examples])
            )
        return scores

    @contextlib.contextmanager
    def each_call_a_pass(self, model: torch.nn.Module) -> Iterator[None]:
        """For calls that go around the engine, do what its forward does for ZeRO-3.

        Prefetching must know when a pass begins. And a weight that is read outside its own module's forward, as peft
        reads the rows of added tokens, is gathered on access only while its module is marked as in a forward pass.
        """
        with contextlib.ExitStack() as stack:
            if self.engine is not self.scorer and self.engine.zero_optimization_stage() == 3:
                zero = self.engine.optimizer
                coordinator = getattr(zero, "parameter_offload", zero).get_param_coordinator()
                stack.enter_context(model.register_forward_pre_hook(lambda *_: coordinator.reset_step(), prepend=True))
                for module in model.modules():
                    stack.enter_context(patch.object(module._parameters, "_in_forward", True))
            yield

    def blocks(self, count: int) -> Iterator[slice]:
        size = BLOCK_PER_RANK * self.ranks.count
        return (slice(start, start + size) for start in range(0, count, size))

    @torch.no_grad()
    def scored(self, examples: Sequence[Example], cap: int | None = None) -> Iterator[tuple[list[int], Scores]]:
        """This rank's part of a pass without gradients or dropout. All ranks must run it to its end."""
        self.scorer.set_mode(training=False, dropout=False)
        caps = [each for each in (cap, self.cap) if each]
        for micro in self.deal(examples, NO_GRADIENT_BUDGET * self.budget, min(caps, default=None)):
            scores = self.forward(micro)
            if micro.indices:
                yield micro.indices, scores

    def measure(self, examples: Sequence[Example]) -> list[dict[str, np.ndarray]]:
        """Each example's outputs, on every rank."""
        results = []
        for block in self.blocks(len(examples)):
            mine: dict[int, dict[str, np.ndarray]] = {}
            for indices, scores in list(self.scored(examples[block])):
                for name, values in scores.outputs.items():
                    sizes = [len(each.continuations) if name == "rewards" else each.learned for each in scores.examples]
                    for index, part in zip(indices, values.cpu().split(sizes), strict=True):
                        mine.setdefault(index, {})[name] = part.numpy().copy()
            merged = {index: value for theirs in self.ranks.gather(mine) for index, value in theirs.items()}
            results += [merged[index] for index in range(len(merged))]
        return results
