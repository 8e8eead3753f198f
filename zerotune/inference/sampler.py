"""Sampling with the model that a run has loaded: its weights made ready, and the fastest engine that is right."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from transformers import PreTrainedModel

from zerotune.attention.paged import PagedKernel
from zerotune.data.needs import Sampling
from zerotune.distributed import patches
from zerotune.distributed.cpu_speed import PackedLinear
from zerotune.engine.runner import INFERENCE_BUDGET, Runner
from zerotune.episodes.turn import Completion, StopRule, TurnRequest
from zerotune.inference.batches import WholeBatches
from zerotune.inference.continuous import ContinuousBatch
from zerotune.inference.decoding import Decoder, check_prompts
from zerotune.inference.decoding_check import choose_batching, choose_paged_kernel
from zerotune.inference.drawing import Noise, counted_noise
from zerotune.inference.folding import folded
from zerotune.inference.paged_model import PagedModel
from zerotune.inference.prompt_images import PromptImages
from zerotune.model import layer_pass
from zerotune.model.structure.skeleton import recurrent_modules
from zerotune.options.resolved import SamplingRoom


class TurnEngine(Protocol):
    """Samples turns in one process. Requests may be submitted between any two calls of `advance`."""

    @property
    def has_work(self) -> bool: ...

    def submit(self, key: int, request: TurnRequest) -> None:
        """Ask for a completion."""

    def advance(self) -> list[tuple[int, Completion]]:
        """Do some of the work, and return the completions that have ended, with their keys."""


@dataclass(frozen=True)
class ModelSampler:
    """Samples with the model that trains. All ranks make the same calls."""

    runner: Runner
    room: SamplingRoom
    stops: StopRule
    vocabulary: int | None = None
    noise: Noise = counted_noise

    @property
    def is_in_lockstep(self) -> bool:
        """Whether each forward pass is a collective, so that all ranks must make as many."""
        engine = self.runner.engine
        return engine is not None and engine.communicates_in_forward(self.room.gathers)

    def any_rank(self, is_true: bool) -> bool:
        """For ranks in lockstep, whether any has a true value. Otherwise this rank's own value."""
        if self.is_in_lockstep:
            return any(self.runner.ranks.gather(is_true))
        return is_true

    @contextlib.contextmanager
    def _ready_weights(self) -> Iterator[PreTrainedModel]:
        """The model, with its weights gathered if there is room. The fused kernels are for long rows, and stay off."""
        engine = self.runner.engine
        model = self.runner.model.model
        self.runner.model.set_mode(training=False, dropout=False)
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.enter_context(layer_pass.unfused())
            if engine and self.room.gathers:
                stack.enter_context(engine.whole(model))
            elif engine:
                stack.enter_context(engine.allowing_direct_calls(model))
            if self.room.gathers:
                # The Python in ZeRO-3's linear function takes longer than a matmul with a few rows.
                linear = PackedLinear() if self.runner.ranks.device.type == "cpu" else torch._C._nn.linear
                stack.enter_context(patches.linear_replaced(linear))
            if self.room.gathers and self.room.folds_adapter:
                stack.enter_context(folded(model))
            yield model

    def _worst_of_ranks(self, error: float) -> float:
        return max(self.runner.ranks.gather(error))

    def _may_page(self) -> bool:
        """Only attention can be paged, so no other module may mix tokens."""
        path = self.runner.model.path
        mixes_elsewhere = recurrent_modules(self.runner.model.model) or path.has_unshared_modules
        has_chunks = any(use.variant.chunk for use in path.attention_uses)
        has_whole_weights = self.room.gathers and not self.is_in_lockstep
        is_packed = bool(path.backends) and not mixes_elsewhere and not has_chunks
        return is_packed and has_whole_weights and self.noise is counted_noise

    def _paged_model(self, kernel: PagedKernel, sampling: Sampling, vocabulary: int | None) -> PagedModel:
        model = self.runner.model
        images = PromptImages(model.images, model.path.two_way_layers) if model.images else None
        backends = model.path.backends
        return PagedModel(model.model, backends, kernel, sampling, vocabulary, self.runner.uses_graphs, images)

    @contextlib.contextmanager
    def engine(self, sampling: Sampling) -> Iterator[TurnEngine]:
        """An engine on the present weights. Its cache is freed afterwards. Entering and leaving are collectives."""
        runner = self.runner
        budget = INFERENCE_BUDGET * runner.token_budget
        images = runner.model.images
        if images:
            sampling = sampling._replace(banned=images.placeholder)
        with self._ready_weights() as model:
            if runner.paged_kernel is None and self._may_page():
                runner.uses_graphs = runner.ranks.device.type == "cuda"
                runner.paged_kernel, runner.uses_graphs = choose_paged_kernel(
                    runner.model, self._paged_model, self._worst_of_ranks
                )
            if runner.paged_kernel and self._may_page():
                paged = self._paged_model(runner.paged_kernel, sampling, self.vocabulary)
                yield ContinuousBatch(paged, self.stops, self.room.cached_tokens, budget)
                return
            with runner.model.own_attention():
                if runner.batching is None:
                    runner.batching = choose_batching(model, self._worst_of_ranks)
                decoder = Decoder(
                    model,
                    sampling,
                    self.stops,
                    self.vocabulary,
                    self.any_rank,
                    runner.batching,
                    self.noise,
                    images=images,
                )
                yield WholeBatches(decoder, self.room.cached_tokens, budget, self.any_rank)

    def sample(self, requests: Sequence[TurnRequest], sampling: Sampling) -> list[Completion]:
        """The completion of each request, on every rank."""
        ranks = self.runner.ranks
        check_prompts(self.runner.model.model, [request.prompt for request in requests])
        # Taking turns in order of length gives the ranks similar work.
        by_length = sorted(range(len(requests)), key=lambda index: len(requests[index].prompt))
        completions: dict[int, Completion] = {}
        with self.engine(sampling) as engine:
            own = by_length[ranks.index :: ranks.count]
            self.runner.expect_images(span.image for index in sorted(own) for span in requests[index].images)
            for index in own:
                engine.submit(index, requests[index])
            while self.any_rank(engine.has_work):
                completions.update(engine.advance())
        return ranks.gather_by_index(completions)
