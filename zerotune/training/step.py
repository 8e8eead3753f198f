"""One optimizer step, and one evaluation."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import torch
import xxhash

from zerotune import console
from zerotune.data.corpus import Corpus
from zerotune.data.example import Example
from zerotune.data.order import Step
from zerotune.distributed import device as devices
from zerotune.distributed import meters
from zerotune.engine.runner import MicroBatch, Runner
from zerotune.errors import ZerotuneError
from zerotune.hooks.base import StepReport
from zerotune.inference.frozen import RunModels
from zerotune.objectives.base import Objective, Term, Terms, Update
from zerotune.packing.common_prefix import RankShare
from zerotune.training.terms import Contribution, PendingContribution, as_terms, checked, means, on_host, summed


class LoadedStep(NamedTuple):
    """A step whose examples have been read."""

    step: Step
    examples: list[Example]
    packed: tuple[Update, list[MicroBatch]] | None = None
    """Its update and this rank's micro-batches, if the objective could prepare them ahead of time."""
    split: list[RankShare] | None = None
    """Otherwise, the split of the examples as they were read. It holds if the objective keeps their tokens."""


class _RankResult(NamedTuple):
    contributions: list[tuple[list[int], Contribution]]
    """For each micro-batch, the indices of its examples and its contribution to the metrics."""
    seconds: float
    phases: dict[str, float]
    memory: meters.Memory
    computed_tokens: int
    padding_tokens: int
    flops: float


def _have_same_tokens(first: Sequence[Example], second: Sequence[Example]) -> bool:
    def arrays(examples: Sequence[Example]) -> list[list[int]]:
        return [[id(sequence.input_ids) for sequence in example.sequences] for example in examples]

    return arrays(first) == arrays(second)


def _not_finite(what: str, step: Step, examples: Sequence[Example]) -> ZerotuneError:
    rows = console.some([example.origin for example in examples[:16]], len(examples))
    error = ZerotuneError(
        f"the {what} is not finite at step {step.number}, on {rows}. This step was not saved. "
        "Look at those rows with `zerotune preview`, or lower --learning_rate. "
        "If you fix or remove them, --allow_changed_data resumes from the last checkpoint."
    )
    error.on_all_ranks = True
    return error


@dataclass(frozen=True)
class Trainer:
    """Applies an objective to a model. All ranks make the same calls."""

    runner: Runner
    objective: Objective
    models: RunModels
    seed: int

    def _pack(self, examples: Sequence[Example], split: list[RankShare] | None = None) -> list[MicroBatch]:
        if self.objective.needs.sums_over_sequences:
            return self.runner.pack_divisible(examples)
        return self.runner.pack(examples, split)

    def prefetched(self, steps: Iterator[Step], corpus: Corpus) -> Iterator[LoadedStep]:
        """Read each step on another thread while the previous one trains, and pack it there too if that is possible.

        That thread also queues the copies to the device, so that a step's first kernel need not wait for them.
        """

        def load_next() -> LoadedStep | None:
            if (step := next(steps, None)) is None:
                return None
            examples = corpus.examples(step.keys)
            if self.objective.needs.samples:
                return LoadedStep(step, examples)
            if self.objective.needs.inference_passes:  # Preparing it needs the weights that the previous step leaves.
                return LoadedStep(step, examples, split=self.runner.split(examples))
            update = self.objective.prepare(examples, self.models)
            micro_batches = [self.runner.on_device(micro) for micro in self._pack(update.examples)]
            return LoadedStep(step, examples, (update, micro_batches))

        device = self.runner.ranks.device
        with ThreadPoolExecutor(1, initializer=devices.use_in_this_thread, initargs=(device,)) as pool:
            coming = pool.submit(load_next)
            while True:
                with torch.profiler.record_function(meters.WAITING_FOR_DATA):
                    if (loaded := coming.result()) is None:
                        return
                coming = pool.submit(load_next)
                yield loaded

    def _prepare(self, loaded: LoadedStep, phase: meters.Phases) -> Update:
        self.models.begin(loaded.step.number, phase)
        with contextlib.nullcontext() if self.objective.needs.samples else phase("forward"):
            update = self.objective.prepare(loaded.examples, self.models)
        if self.runner.model.router_weight:
            return update._replace(examples=[*update.examples, *update.idle], idle=())
        return update

    def _accumulate(self, update: Update, micro: MicroBatch, phase: meters.Phases) -> PendingContribution | None:
        """One micro-batch's forward and backward pass. Its autograd graph is freed on return."""
        with phase("forward"):
            outputs, pending = self.runner.forward(micro), None
            # Every output takes part in the backward pass, even a dummy batch's. Otherwise the ranks would reduce
            # the gradients of different parameters, and hang.
            loss = torch.stack([output.sum() * 0.0 for output in outputs.tensors.values()]).sum()
            if micro.indices:
                terms = checked(update.loss(outputs))
                if "router_loss" in outputs.tensors:
                    weight = self.runner.model.router_weight
                    terms["router_loss"] = Term(outputs["router_loss"], len(update.examples), weight)
                pending = PendingContribution.of(terms)
                loss = loss + pending.values["loss"].float()
        with phase("backward"):
            self.runner.training_engine.backward(loss)
        return pending and pending.detached()

    def step(
        self, loaded: LoadedStep, learning_rate: float, before_update: Callable[[], None] = lambda: None
    ) -> StepReport:
        """Train on one step's examples. `before_update` is called just before the optimizer changes the weights."""
        runner, device = self.runner, self.runner.ranks.device
        started, phase = time.perf_counter(), meters.Phases(device)
        # Dropout is seeded by the step and the rank, so a resumed run has no random state to restore.
        torch.manual_seed(xxhash.xxh3_64_intdigest(f"{loaded.step.number} {runner.ranks.index}".encode(), self.seed))
        update = loaded.packed[0] if loaded.packed else self._prepare(loaded, phase)
        with phase("data"):
            split = loaded.split if loaded.split and _have_same_tokens(loaded.examples, update.examples) else None
            if not update.examples:  # The optimizer still steps, on its momentum and its weight decay.
                micro_batches = [runner.idle_batch(loaded.examples)]
            else:
                micro_batches = loaded.packed[1] if loaded.packed else self._pack(update.examples, split)
            micro_batches = [runner.on_device(micro) for micro in micro_batches]

        runner.model.set_mode(training=True, dropout=self.objective.needs.dropout)
        parts = [(micro.indices, self._accumulate(update, micro, phase)) for micro in micro_batches]
        # Once a rank has begun the update, the last step can no longer be saved. Without sharded weights, nothing
        # so far has made it wait for a rank that is slow or has failed. This barrier is on the host, so GPUs keep busy.
        runner.ranks.barrier()
        before_update()
        with phase("optimizer"):
            runner.training_engine.step(learning_rate)

        # The losses are read only now, so that the host can queue one micro-batch while the device runs another.
        finished = [(indices, pending) for indices, pending in parts if pending]
        contributions = on_host([pending for _, pending in finished])
        meters.synchronize(device)
        computed = sum(micro.batch.input_ids.numel() for micro in micro_batches)
        useful = [branch for micro in micro_batches for branch in micro.useful_branches]
        predictions = sum(len(micro.batch.predictors) for micro in micro_batches if micro.indices)
        result = _RankResult(
            contributions=[(indices, part) for (indices, _), part in zip(finished, contributions, strict=True)],
            seconds=time.perf_counter() - started,
            phases=phase.seconds(),
            memory=meters.memory(device),
            computed_tokens=computed,
            padding_tokens=computed - sum(branch.tokens for branch in useful),
            flops=runner.sizes.flops(useful, predictions),
        )
        return self._report(loaded, update, learning_rate, runner.ranks.gather(result))

    def _report(
        self, loaded: LoadedStep, update: Update, learning_rate: float, results: list[_RankResult]
    ) -> StepReport:
        """Combine the ranks' results. Raises on every rank if the loss or the gradient is not finite."""
        engine, step = self.runner.training_engine, loaded.step
        examples = update.examples or loaded.examples  # A step may have had nothing to train on.
        micro_batches = [entry for result in results for entry in result.contributions]
        if faulty := [
            index for indices, part in micro_batches if not math.isfinite(part.values["loss"]) for index in indices
        ]:
            raise _not_finite("loss", step, [examples[index] for index in sorted(set(faulty))])
        norm = engine.grad_norm()
        # In fp16 an overflow is expected now and then: the step is skipped, and the loss scale is lowered.
        if not engine.uses_fp16 and (norm is None or not 0 <= norm < math.inf):
            raise _not_finite("gradient", step, examples)
        slowest = max(results, key=lambda result: result.seconds)
        computed = sum(result.computed_tokens for result in results)
        padding = sum(result.padding_tokens for result in results)
        return StepReport(
            step=step.number,
            epoch=step.epoch,
            samples_seen=step.samples_seen,
            metrics=summed(
                [*(part for _, part in micro_batches), *on_host([PendingContribution.of(as_terms(update.measures))])]
            ),
            grad_norm=norm,
            lr=learning_rate,
            samples=len(loaded.examples),
            tokens=sum(example.tokens for example in (*examples, *update.idle)),
            computed_tokens=computed,
            padding_tokens=padding,
            shared_tokens=sum(example.unshared_tokens for example in examples) - (computed - padding),
            flops=sum(result.flops for result in results),
            seconds=slowest.seconds,
            phase_seconds=slowest.phases,
            peak_memory=max(result.memory.peak for result in results),
            reserved_memory=max(result.memory.reserved for result in results),
            allocator_retries=max(result.memory.allocator_retries for result in results),
            rollouts=update.rollouts,
        )

    def _eval_terms(self, examples: Sequence[Example], eval_batch_size: int) -> list[Terms]:
        """The terms of every rank's micro-batches, with the examples taken as one large step."""
        self.models.begin(0)
        update = self.objective.evaluate(examples, self.models)
        parts = [
            checked(update.loss(outputs))
            for block in self.runner.blocks(len(update.examples))
            for _, outputs in self.runner.forward_without_gradients(
                update.examples[block], eval_batch_size, divides=self.objective.needs.sums_over_sequences
            )
        ]
        moved = [{name: term._replace(total=term.total.cpu()) for name, term in terms.items()} for terms in parts]
        return [*itertools.chain(*self.runner.ranks.gather(moved)), as_terms(update.measures)]

    def evaluate(self, corpus: Corpus, eval_batch_size: int) -> dict[str, float]:
        """The eval set's metrics, and each source's loss. An example counts once on any number of ranks."""
        examples = iter(corpus.examples(corpus.eval))
        sources = {
            name: list(itertools.islice(examples, count)) for name, count in corpus.eval_sources.items() if count
        }
        terms = {name: self._eval_terms(own, eval_batch_size) for name, own in sources.items()}
        groups = list(terms.values())
        if len(groups) > 1 and self.objective.needs.inference_passes:  # An example's loss may depend on the others.
            groups = [self._eval_terms(sum(sources.values(), []), eval_batch_size)]
        metrics = means(groups)
        metrics |= self.objective.derived_metrics(metrics)
        metrics |= {f"loss_{name}": means([own])["loss"] for name, own in terms.items() if len(terms) > 1}
        return {f"eval_{name}": value for name, value in metrics.items()}
