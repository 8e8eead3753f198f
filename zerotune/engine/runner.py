"""Run examples through a model on all ranks: pack them into micro-batches, and make forward passes."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from zerotune.attention.paged import PagedKernel
from zerotune.data.example import Example
from zerotune.data.images.record import StoredImage
from zerotune.distributed import cpu_speed
from zerotune.distributed.ranks import Ranks
from zerotune.distributed.zero_engine import ZeroEngine
from zerotune.model.heads.lm import lazy_logits
from zerotune.model.outputs import OF_A_SCORE_HEAD, Output, Outputs
from zerotune.model.sizes import ModelSizes
from zerotune.model.wrapper import ModelWithHead
from zerotune.packing.batch import Batch, collate
from zerotune.packing.schedule import AttentionSchedule
from zerotune.packing.shard import RankShare, RowShard
from zerotune.packing.split import dummy_example, split_step
from zerotune.packing.tree import Branch, Layout
from zerotune.packing.work import divided

INFERENCE_BUDGET = 2
"""A pass without gradients keeps no activations, so its token budget is this many times that of training."""
BLOCK_PER_RANK = 64
"""A long pass is packed, and its results are exchanged, in blocks of this many examples per rank."""


class MicroBatch(NamedTuple):
    """What one rank runs in one forward pass."""

    indices: list[int]
    """Into the examples that were packed. It is empty for a dummy batch, which an idle rank runs because under
    ZeRO-3 every rank must take part in every pass. Of the ranks that divide one row, only the first has indices: it
    computes the loss and reports the results, and the others get their gradients from it."""
    examples: list[Example]
    batch: Batch
    is_on_device: bool = False

    @property
    def is_dummy(self) -> bool:
        return not self.indices and not self.batch.whole_row_shard

    @property
    def useful_branches(self) -> list[Branch]:
        """Of a dummy batch, only a piece of the common prefix is of use. Its own tokens are the last branch."""
        if self.is_dummy:
            return self.batch.branches[:-1]
        return self.batch.branches


@dataclass
class Runner:
    """A loaded model, and the limits on its micro-batches. All ranks make the same calls."""

    model: ModelWithHead
    engine: ZeroEngine | None
    """None for a model that neither trains nor is sharded."""
    sizes: ModelSizes
    ranks: Ranks
    token_budget: int
    examples_per_micro_batch: int | None
    teacher: "Runner | None" = None
    """A model that runs on each micro-batch first, and whose logits this one's head reads."""
    last_schedule: AttentionSchedule | None = None
    """That of the latest forward pass. It shows what the layers will ask of the next."""
    batching: Literal["shared", "fixed", "uncached"] | None = None
    """How the model must be decoded on transformers' caches, once the sampler has checked that."""
    paged_kernel: PagedKernel | Literal[False] | None = None
    """The same for a paged cache. It is False if no kernel gives the model's own logits."""
    uses_graphs: bool = False
    """Whether a CUDA graph can replay its decoding step."""

    @property
    def training_engine(self) -> ZeroEngine:
        assert self.engine is not None
        return self.engine

    @contextlib.contextmanager
    def whole_model(self) -> Iterator[PreTrainedModel]:
        """The model as transformers runs it, with all its weights and without gradients. This is a collective."""
        self.model.set_mode(training=False, dropout=False)
        with (
            torch.random.fork_rng([self.ranks.device] if self.ranks.device.type == "cuda" else []),
            self.training_engine.whole(self.model.model),
            self.model.own_attention() as model,
        ):
            yield model

    def split(
        self, examples: Sequence[Example], budget: int | None = None, limit: int | None = None
    ) -> list[RankShare]:
        """This rank's share of the examples, by micro-batch. Every rank computes the same split into equally many.

        `budget` replaces the token budget, and `limit` is a further limit on the examples in a micro-batch.
        """
        path = self.model.path
        budget = budget or self.token_budget
        limits = [count for count in (limit, self.examples_per_micro_batch) if count]
        if path.runs_examples_alone:
            limits.append(1)
        cap = min(limits, default=None)
        rounds = split_step(examples, path.layout, self.sizes, self.ranks.count, budget, cap, path.division)
        return [shares[self.ranks.index] for shares in rounds]

    def _collate(self, examples: Sequence[Example], shard: RowShard | None = None, with_groups: bool = True) -> Batch:
        model = self.model
        rope_positions = model.images.rope_positions if model.images else None
        return collate(examples, model.path.layout, model.pad_id, shard, with_groups, rope_positions)

    def expect_images(self, images: Iterable[StoredImage]) -> None:
        """Have these decoded in the background, for this model and for a teacher that runs beside it."""
        if self.model.images:
            images = list(images)
            self.model.images.expect(images)
            if self.teacher:
                self.teacher.expect_images(images)

    def pack(self, examples: Sequence[Example], split: list[RankShare] | None = None) -> list[MicroBatch]:
        """This rank's micro-batches, on the host. The default `split` is the one for training."""
        has_router_loss = self.model.router_weight > 0
        micro_batches = []
        for share in split or self.split(examples):
            members = [examples[index] for index in share.members]
            if not members:  # Under ZeRO-3 each pass is a collective, so an idle rank runs a dummy example.
                members = [dummy_example(examples, share.shard)]
            batch = self._collate(members, share.shard, has_router_loss)
            computes_loss = not batch.whole_row_shard or batch.whole_row_shard.rank == 0
            micro_batches.append(MicroBatch(share.members if computes_loss else [], members, batch))
        self.expect_images(
            image for micro in micro_batches if micro.batch.images for image in micro.batch.images.distinct
        )
        return micro_batches

    def pack_divisible(
        self, examples: Sequence[Example], budget: int | None = None, limit: int | None = None
    ) -> list[MicroBatch]:
        """`pack` for a loss that is a sum over sequences. An example over the budget spans several micro-batches."""
        path = self.model.path
        owners, parts = divided(examples, path.layout, (budget or self.token_budget) * path.division.ranks_per_row)
        micro_batches = []
        for micro in self.pack(parts, self.split(parts, budget, limit)):
            # The caller knows only the whole examples, so each part gets the index of the one that it came from.
            indices = [owners[index] for index in micro.indices]
            micro_batches.append(micro._replace(indices=indices))
        return micro_batches

    def on_device(self, micro: MicroBatch) -> MicroBatch:
        """Start the micro-batch's copy to the device, with all that the layers would otherwise stop to prepare."""
        if micro.is_on_device:
            return micro
        batch = micro.batch.to(self.ranks.device)
        if batch.schedule and self.last_schedule:
            batch.schedule.prepare_like(self.last_schedule)
        return micro._replace(batch=batch, is_on_device=True)

    def forward(self, micro: MicroBatch, per_target: bool = False) -> Outputs:
        """The model's outputs. With `per_target`, it returns `logps` in place of `total_logp`."""
        batch = self.on_device(micro).batch
        if batch.schedule and self.ranks.device.type == "cpu":
            cpu_speed.suit_heap_to(batch.schedule.longest)
        extras = {}
        if self.teacher:
            extras["teacher"] = self.teacher.logits(micro.examples, batch, self.model.path.layout)
        tensors = (self.engine or self.model)(batch=batch, per_target=per_target, **extras)
        self.last_schedule = batch.schedule
        return Outputs(micro.examples, batch, tensors)

    @torch.no_grad()
    def logits(self, examples: Sequence[Example], student: Batch, layout: Layout) -> Callable[[slice], torch.Tensor]:
        """Run the layers now. The function that is returned runs the head, for a range of the student's predictions.

        `layout` is that of the student's batch.
        """
        self.model.set_mode(training=False, dropout=False)
        path = self.model.path
        has_same_layout = path.layout == layout and path.division.ranks_per_row > 1
        if student.whole_row_shard and has_same_layout:
            batch = student
            chosen = torch.arange(len(batch.predictors), device=self.ranks.device)
        else:
            batch = self._collate(examples, with_groups=False).to(self.ranks.device)
            chosen = batch.prediction_of_target[student.target_of_prediction]
        operands = (self.engine or self.model)(batch=batch)["logits"]
        return lazy_logits(operands, path.logit_transform, chosen)

    def idle_batch(self, examples: Sequence[Example]) -> MicroBatch:
        """The dummy batch of a step that has nothing to train on, whose gradient is zero."""
        dummies = [dummy_example(examples, None)]
        return MicroBatch([], dummies, self._collate(dummies))

    def blocks(self, count: int) -> Iterator[slice]:
        """Divide a long pass over this many examples into blocks."""
        size = BLOCK_PER_RANK * self.ranks.count
        return (slice(start, start + size) for start in range(0, count, size))

    @torch.no_grad()
    def forward_without_gradients(
        self, examples: Sequence[Example], limit: int | None = None, per_target: bool = False, divides: bool = False
    ) -> Iterator[tuple[list[int], Outputs]]:
        """The indices and outputs of this rank's micro-batches, without dropout. Every rank must run it to its end."""
        self.model.set_mode(training=False, dropout=False)
        budget = INFERENCE_BUDGET * self.token_budget
        if divides:
            packed = self.pack_divisible(examples, budget, limit)
        else:
            packed = self.pack(examples, self.split(examples, budget, limit))
        for micro in packed:
            # A dummy batch runs too, because the other ranks need this one's shards.
            outputs = self.forward(micro, per_target)
            if micro.indices:
                yield micro.indices, outputs

    def infer_own(self, examples: Sequence[Example]) -> dict[int, dict[Output, np.ndarray]]:
        """The outputs of the examples that fall to this rank, by their index. They should be at most one block."""
        results: dict[int, dict[Output, np.ndarray]] = {}
        # All passes are queued before the first result is read, which makes the host wait for the device.
        for indices, outputs in list(self.forward_without_gradients(examples, per_target=True)):
            for name, values in outputs.tensors.items():
                if name in OF_A_SCORE_HEAD:
                    counts = [len(example.sequences) for example in outputs.examples]
                else:
                    counts = [example.targets for example in outputs.examples]
                for index, part in zip(indices, values.cpu().split(counts), strict=True):
                    # A view would keep the whole micro-batch's tensor alive.
                    results.setdefault(index, {})[name] = part.numpy().copy()
        return results

    def infer(self, examples: Sequence[Example]) -> list[dict[Output, np.ndarray]]:
        """Each example's outputs, on every rank, with one entry per target or, from a score head, per sequence."""
        results = []
        for block in self.blocks(len(examples)):
            local_results = self.infer_own(examples[block])
            # Each rank has computed only its share of the block, and every rank needs all of it.
            results.extend(self.ranks.gather_by_index(local_results))
        return results
