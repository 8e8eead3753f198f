"""One optimizer step, and one evaluation."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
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
from zerotune.formats import SavedEpisode
from zerotune.hooks.base import StepReport
from zerotune.hooks.confusion import ClassifierMetrics, Confusion
from zerotune.inference.frozen import RunModels
from zerotune.model.sizes import ModelSizes
from zerotune.objectives.base import Objective, Term, Terms, Update
from zerotune.packing.shard import RankShare
from zerotune.training.terms import Contribution, PendingContribution, as_terms, checked, means, on_host, summed

_ROWS_IN_A_MESSAGE = 16


class LoadedStep(NamedTuple):
    """A step whose examples have been read."""

    step: Step
    examples: list[Example]
    packed: tuple[Update, list[MicroBatch]] | None = None
    """Its update and this rank's micro-batches, if the objective could prepare them ahead of time."""
    split: list[RankShare] | None = None
    """Otherwise, the split of the examples as they were read. It holds if the objective keeps their tokens."""


class Evaluation(NamedTuple):
    """The result of one pass over the eval set."""

    metrics: dict[str, float]
    """With each source's loss, if there are several."""
    episodes: list[SavedEpisode]


class _EvalPart(NamedTuple):
    """What one micro-batch adds to an evaluation."""

    terms: Terms
    predictions: tuple[torch.Tensor, torch.Tensor] | None = None
    """See `Update.predictions`."""

    def on_cpu(self) -> "_EvalPart":
        terms = {name: term._replace(total=term.total.cpu()) for name, term in self.terms.items()}
        if self.predictions is None:
            return _EvalPart(terms)
        labels, predicted = self.predictions
        return _EvalPart(terms, (labels.cpu(), predicted.cpu()))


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
    """Whether both hold the very same token arrays. Comparing identities spares reading the tokens."""

    def identities(example: Example) -> list[int]:
        return [id(sequence.input_ids) for sequence in example.sequences]

    return list(map(identities, first)) == list(map(identities, second))


def _read_contributions(
    micro_batches: Sequence[MicroBatch], pending: Sequence[PendingContribution | None]
) -> list[tuple[list[int], Contribution]]:
    """Each micro-batch's example indices with its contribution, on the host. A dummy batch has none."""
    indices = []
    on_device = []
    for micro, contribution in zip(micro_batches, pending, strict=True):
        if contribution is not None:
            indices.append(micro.indices)
            on_device.append(contribution)
    return list(zip(indices, on_host(on_device), strict=True))


def _not_finite(what: str, step: Step, examples: Sequence[Example]) -> ZerotuneError:
    rows = console.some([example.origin for example in examples[:_ROWS_IN_A_MESSAGE]], len(examples))
    error = ZerotuneError(
        f"the {what} is not finite at step {step.number}, on {rows}. This step was not saved. "
        "Look at those rows with `zerotune preview`, or lower --learning_rate. "
        "If you fix or remove them, --allow_changed_data resumes from the last checkpoint."
    )
    error.on_all_ranks = True
    return error


def _check_losses(results: Sequence[_RankResult], step: Step, examples: Sequence[Example]) -> None:
    """Raise if any micro-batch's loss is not finite, and name the rows of all such micro-batches."""
    faulty = set()
    for result in results:
        for indices, contribution in result.contributions:
            if not math.isfinite(contribution.values["loss"]):
                faulty.update(indices)
    if faulty:
        raise _not_finite("loss", step, [examples[index] for index in sorted(faulty)])


def _step_metrics(results: Sequence[_RankResult], update: Update) -> dict[str, float]:
    """The sum of the contributions of all ranks' micro-batches, and the update's own measures."""
    contributions = []
    for result in results:
        for _, contribution in result.contributions:
            contributions.append(contribution)
    contributions += on_host([PendingContribution.of(as_terms(update.measures))])
    return summed(contributions)


def _means(groups: Iterable[Sequence[_EvalPart]]) -> dict[str, float]:
    return means([[part.terms for part in group] for group in groups])


def _confusion(classes: Sequence[str], groups: Iterable[Sequence[_EvalPart]]) -> Confusion | None:
    """None unless the objective predicts classes."""
    outcomes: list[tuple[int, int]] = []
    for part in itertools.chain.from_iterable(groups):
        if part.predictions is not None:
            labels, predicted = part.predictions
            outcomes += zip(labels.tolist(), predicted.tolist(), strict=True)
    return Confusion.of(classes, outcomes) if outcomes else None


@dataclass(frozen=True)
class Trainer:
    """Applies an objective to a model. All ranks make the same calls."""

    runner: Runner
    objective: Objective
    models: RunModels
    seed: int

    def _sizes_in(self, step: Step) -> ModelSizes:
        """What counts a step's FLOPs. A frozen tower is left out if an earlier pass has normally cached its features.

        What the cache really holds is not asked, because all ranks and a resumed run must pack the step alike.
        """
        sizes = self.runner.sizes
        if not sizes.tower or not sizes.tower.cache_suffices:
            return sizes
        needs = self.objective.needs
        is_own_reference = needs.reference and not needs.reference_model
        if step.epoch > 1 or is_own_reference or needs.samples or needs.inference_passes:
            return sizes.without_image_flops()
        return sizes

    def _packer(self, step: Step) -> Runner:
        """A copy of the runner that balances the ranks by this step's FLOPs. It serves only to split and to pack."""
        return replace(self.runner, sizes=self._sizes_in(step))

    def _pack(self, step: Step, examples: Sequence[Example], split: list[RankShare] | None = None) -> list[MicroBatch]:
        if self.objective.needs.sums_over_sequences:
            return self._packer(step).pack_divisible(examples)
        return self._packer(step).pack(examples, split)

    def _expect_images(self, examples: Sequence[Example], own: Iterable[int]) -> None:
        self.runner.expect_images(image for index in own for image in examples[index].images)

    def prefetched(self, steps: Iterator[Step]) -> Iterator[LoadedStep]:
        """Read each step on another thread while the previous one trains, and pack it there too if that is possible.

        That thread also queues the copies to the device, so that a step's first kernel need not wait for them.
        """

        def load(step: Step | None) -> LoadedStep | None:
            if step is None:
                return None
            examples = self.models.training_examples(step.keys)
            if self.objective.needs.samples:
                self._expect_images(examples, self.runner.ranks.own_share(len(examples)))
                return LoadedStep(step, examples)
            if self.objective.needs.inference_passes or self.models.for_stream:  # Preparing it runs a model.
                split = self._packer(step).split(examples)
                self._expect_images(examples, [index for share in split for index in share.members])
                return LoadedStep(step, examples, split=split)
            update = self.objective.prepare(examples, self.models)
            micro_batches = [self.runner.on_device(micro) for micro in self._pack(step, update.examples)]
            return LoadedStep(step, examples, (update, micro_batches))

        device = self.runner.ranks.device
        with ThreadPoolExecutor(1, initializer=devices.use_in_this_thread, initargs=(device,)) as pool:
            # The iterator advances on this thread, because a stream's makes collectives.
            upcoming = pool.submit(load, next(steps, None))
            while True:
                with torch.profiler.record_function(meters.WAITING_FOR_DATA):
                    loaded = upcoming.result()
                    if loaded is None:
                        return
                    upcoming = pool.submit(load, next(steps, None))
                yield loaded

    def _prepare(self, loaded: LoadedStep, phase: meters.Phases) -> Update:
        self.models.begin(loaded.step.number, phase)
        # Sampling times its own phases. Any other objective's preparation counts as a forward pass.
        timer = contextlib.nullcontext() if self.objective.needs.samples else phase("forward")
        with timer:
            self.models.compute_for_step(loaded.examples)
            update = self.objective.prepare(loaded.examples, self.models)
        if self.runner.model.router_weight:
            # An MoE's load-balancing loss has a gradient even on the examples where the objective's has none.
            return update._replace(examples=[*update.examples, *update.idle], idle=())
        return update

    def _micro_batches(self, loaded: LoadedStep, update: Update) -> list[MicroBatch]:
        """This rank's micro-batches on the device, with whatever the prefetching thread has done for them reused."""
        if not update.examples:  # The optimizer still steps, on its momentum and its weight decay.
            micro_batches = [self.runner.idle_batch(loaded.examples)]
        elif loaded.packed:
            _, micro_batches = loaded.packed
        elif loaded.split and _have_same_tokens(loaded.examples, update.examples):
            micro_batches = self._pack(loaded.step, update.examples, loaded.split)
        else:
            micro_batches = self._pack(loaded.step, update.examples)
        return [self.runner.on_device(micro) for micro in micro_batches]

    def _accumulate(self, update: Update, micro: MicroBatch, phase: meters.Phases) -> PendingContribution | None:
        """One micro-batch's forward and backward pass. Its autograd graph is freed on return."""
        pending = None
        with phase("forward"):
            outputs = self.runner.forward(micro)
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
        if pending is None:
            return None
        return pending.detached()

    def step(
        self, loaded: LoadedStep, learning_rate: float, before_update: Callable[[], None] = lambda: None
    ) -> StepReport:
        """Train on one step's examples. `before_update` is called just before the optimizer changes the weights."""
        runner = self.runner
        started = time.perf_counter()
        phase = meters.Phases(runner.ranks.device)
        # Dropout is seeded by the step and the rank, so a resumed run has no random state to restore.
        torch.manual_seed(xxhash.xxh3_64_intdigest(f"{loaded.step.number} {runner.ranks.index}".encode(), self.seed))
        if loaded.packed:
            update, _ = loaded.packed
        else:
            update = self._prepare(loaded, phase)
        with phase("data"):
            micro_batches = self._micro_batches(loaded, update)

        runner.model.set_mode(training=True, dropout=self.objective.needs.dropout)
        pending = []
        for micro in micro_batches:
            pending.append(self._accumulate(update, micro, phase))
        # Once a rank has begun the update, the last step can no longer be saved. Without sharded weights, nothing
        # so far has made it wait for a rank that is slow or has failed. This barrier is on the host, so GPUs keep busy.
        runner.ranks.barrier()
        before_update()
        with phase("optimizer"):
            runner.training_engine.step(learning_rate)

        # The losses are read only now, so that the host can queue one micro-batch while the device runs another.
        contributions = _read_contributions(micro_batches, pending)
        result = self._measure(loaded.step, micro_batches, contributions, started, phase)
        # Every rank gets all results, so that all report the same metrics, and all raise if one loss is not finite.
        results = runner.ranks.gather(result)
        return self._report(loaded, update, learning_rate, results)

    def _measure(
        self,
        step: Step,
        micro_batches: Sequence[MicroBatch],
        contributions: list[tuple[list[int], Contribution]],
        started: float,
        phase: meters.Phases,
    ) -> _RankResult:
        """This rank's time, memory and work in the step that began at `started`."""
        device = self.runner.ranks.device
        meters.synchronize(device)  # Kernels run asynchronously, and the step's time must include them all.
        computed_tokens = 0
        predictions = 0
        sizes = self._sizes_in(step)
        tower_flops = 0
        useful_branches = []
        for micro in micro_batches:
            computed_tokens += micro.batch.input_ids.numel()
            useful_branches += micro.useful_branches
            if micro.batch.images:
                tower_flops += sum(map(sizes.image_flops, micro.batch.images.distinct))
            if not micro.is_dummy:
                predictions += len(micro.batch.own_predictions)
        return _RankResult(
            contributions=contributions,
            seconds=time.perf_counter() - started,
            phases=phase.seconds(),
            memory=meters.memory(device),
            computed_tokens=computed_tokens,
            padding_tokens=computed_tokens - sum(branch.tokens for branch in useful_branches),
            flops=sizes.flops(useful_branches, predictions) + tower_flops,
        )

    def _report(
        self, loaded: LoadedStep, update: Update, learning_rate: float, results: list[_RankResult]
    ) -> StepReport:
        """Combine the ranks' results. Raises on every rank if the loss or the gradient is not finite."""
        engine = self.runner.training_engine
        step = loaded.step
        examples = update.examples or loaded.examples  # A step may have had nothing to train on.
        _check_losses(results, step, examples)
        norm = engine.grad_norm()
        # In fp16 an overflow is expected now and then: the step is skipped, and the loss scale is lowered.
        if not engine.uses_fp16 and (norm is None or not 0 <= norm < math.inf):
            raise _not_finite("gradient", step, examples)
        slowest = max(results, key=lambda result: result.seconds)
        computed = sum(result.computed_tokens for result in results)
        padding = sum(result.padding_tokens for result in results)
        tokens_without_sharing = sum(example.unshared_tokens for example in examples)
        return StepReport(
            step=step.number,
            epoch=step.epoch,
            samples_seen=step.samples_seen,
            metrics=_step_metrics(results, update),
            grad_norm=norm,
            lr=learning_rate,
            samples=len(loaded.examples),
            tokens=sum(example.tokens for example in (*examples, *update.idle)),
            computed_tokens=computed,
            padding_tokens=padding,
            shared_tokens=tokens_without_sharing - (computed - padding),
            flops=sum(result.flops for result in results),
            seconds=slowest.seconds,
            phase_seconds=slowest.phases,
            peak_memory=max(result.memory.peak for result in results),
            reserved_memory=max(result.memory.reserved for result in results),
            allocator_retries=max(result.memory.allocator_retries for result in results),
            rollouts=update.rollouts,
            episodes=update.episodes,
        )

    def _local_eval_parts(self, update: Update, eval_batch_size: int) -> Iterator[_EvalPart]:
        """The results of each of this rank's micro-batches."""
        divides = self.objective.needs.sums_over_sequences
        for block in self.runner.blocks(len(update.examples)):
            examples = update.examples[block]
            for _, outputs in self.runner.forward_without_gradients(examples, eval_batch_size, divides=divides):
                predictions = update.predictions(outputs) if update.predictions else None
                yield _EvalPart(checked(update.loss(outputs)), predictions)

    def _eval_update(self, examples: Sequence[Example]) -> Update:
        """The examples are taken as one large step."""
        self.models.begin(0)
        return self.objective.evaluate(examples, self.models)

    def _eval_parts(self, update: Update, eval_batch_size: int) -> list[_EvalPart]:
        """The results of every rank's micro-batches."""
        # All passes are queued before the first term is copied, which makes the host wait for the device.
        on_device = list(self._local_eval_parts(update, eval_batch_size))
        # Every rank gets all terms, so that all compute the same metrics.
        parts_by_rank = self.runner.ranks.gather([part.on_cpu() for part in on_device])
        return [*itertools.chain.from_iterable(parts_by_rank), _EvalPart(as_terms(update.measures))]

    def evaluate(self, corpus: Corpus, eval_batch_size: int, step: int) -> Evaluation:
        """Evaluate the present weights, which are those of this step. An example counts once on any number of ranks."""
        self.models.evaluated_step = step
        episodes: list[SavedEpisode] = []
        remaining = iter(corpus.examples(corpus.eval))  # They are in the order of their sources.
        all_examples = []
        parts_by_source = {}
        for source, count in corpus.eval_sources.items():
            if count:
                examples = list(itertools.islice(remaining, count))
                all_examples += examples
                update = self._eval_update(examples)
                episodes += update.episodes
                parts_by_source[source] = self._eval_parts(update, eval_batch_size)

        has_several_sources = len(parts_by_source) > 1
        if has_several_sources and self.objective.needs.inference_passes:
            # An example's loss may depend on the others, so the overall metrics need a pass over all sources together.
            metrics = _means([self._eval_parts(self._eval_update(all_examples), eval_batch_size)])
        else:
            metrics = _means(parts_by_source.values())
        metrics |= self.objective.derived_metrics(metrics)
        confusion = _confusion(self.objective.needs.classes, parts_by_source.values())
        if confusion:
            metrics["macro_f1"] = confusion.macro_f1
        if has_several_sources:
            for source, parts in parts_by_source.items():
                metrics[f"loss_{source}"] = _means([parts])["loss"]
        metrics = {f"eval_{name}": value for name, value in metrics.items()}
        if confusion:
            metrics = ClassifierMetrics(metrics, confusion)
        return Evaluation(metrics, episodes)
