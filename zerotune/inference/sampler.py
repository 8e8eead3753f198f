"""Completions from the model that a run has loaded, batched and split over the ranks."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from transformers import PreTrainedModel

from zerotune.data.needs import Sampling
from zerotune.distributed import patches
from zerotune.engine.runner import INFERENCE_BUDGET, Runner
from zerotune.inference.decoding import Batching, Decoder, Request, check_prompts
from zerotune.inference.decoding_check import choose_batching, widest_padded_batch
from zerotune.inference.linear import DecodingLinear
from zerotune.options.resolved import SamplingRoom

MOST_ROWS = 256
"""In one batch. Each has a row of logits."""


class Sampler(Protocol):
    """All that zerotune needs of whatever generates text."""

    def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[list[list[int]]]:
        """For each request, a completion for each of its seeds, from the current weights. Every rank gets them all."""


def _pieces(requests: Sequence[Request], sampling: Sampling, room: SamplingRoom, ranks: int) -> Iterator[Request]:
    """A group stays whole, unless its cache would not fit or some ranks would have nothing to do."""
    for prompt, seeds in requests:
        fitting = max(1, min(MOST_ROWS, room.cached_tokens // (len(prompt) + sampling.max_new_tokens)))
        size = min(fitting, -(-len(seeds) // max(1, ranks // len(requests))))
        yield from (Request(prompt, seeds[start : start + size]) for start in range(0, len(seeds), size))


@dataclass(frozen=True)
class ModelSampler:
    """Samples with the model that trains. All ranks make the same calls."""

    runner: Runner
    room: SamplingRoom
    stops: Sequence[int]
    vocabulary: int | None = None

    def _batches(self, pieces: list[Request], indices: list[int], new_tokens: int) -> list[list[int]]:
        """The pieces come by rising length, so the last one of a batch decides its width."""
        batches, rows = list[list[int]](), 0
        widest_padded = widest_padded_batch(self.runner.model.model)
        for index in indices:
            prompt, seeds = pieces[index]
            rows += len(seeds)
            fits = rows <= min(MOST_ROWS, self.room.cached_tokens // (len(prompt) + new_tokens))
            if batches and len(prompt) + new_tokens > widest_padded:
                fits = fits and len(pieces[batches[-1][0]].prompt) == len(prompt)
            if batches and fits and (len(batches[-1]) + 1) * len(prompt) <= INFERENCE_BUDGET * self.runner.token_budget:
                batches[-1].append(index)
            else:
                batches, rows = [*batches, [index]], len(seeds)
        return batches

    @contextlib.contextmanager
    def _plain_model(self) -> Iterator[PreTrainedModel]:
        """The model as transformers runs it, with its weights gathered if there is room."""
        engine = self.runner.engine
        self.runner.model.set_mode(training=False, dropout=False)
        with contextlib.ExitStack() as stack:
            model = stack.enter_context(self.runner.model.own_attention())
            if engine:
                stack.enter_context(engine.whole(model) if self.room.gathers else engine.allowing_direct_calls(model))
            if self.room.gathers:
                stack.enter_context(patches.linear_replaced(DecodingLinear()))
            yield model

    def _batching(self) -> Batching:
        runner = self.runner
        if runner.batching is None:
            with self._plain_model() as model:
                runner.batching = choose_batching(model, lambda error: max(runner.ranks.gather(error)))
        return runner.batching

    def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[list[list[int]]]:
        """For each request, a completion for each of its seeds."""
        batching = self._batching()
        ranks, engine = self.runner.ranks, self.runner.engine
        pieces = list(_pieces(requests, sampling, self.room, ranks.count))
        by_length = sorted(range(len(pieces)), key=lambda index: len(pieces[index].prompt))
        own = by_length[ranks.index :: ranks.count]
        batches = [[index] for index in own]
        if batching == "shared":
            batches = self._batches(pieces, own, sampling.max_new_tokens)
        in_lockstep = engine is not None and engine.communicates_in_forward(self.room.gathers)
        if in_lockstep:
            batches += [[]] * (max(ranks.gather(len(batches))) - len(batches))
        idle = Request(requests[0].prompt[:1], [0])
        mine: dict[int, list[list[int]]] = {}
        with self._plain_model() as model:
            check_prompts(model, requests)
            agree = (lambda wanted: any(ranks.gather(wanted))) if in_lockstep else bool
            decoder = Decoder(model, sampling, self.stops, self.vocabulary, agree, batching=batching)
            for batch in batches:
                completions = iter(decoder([pieces[index] for index in batch] or [idle]))
                mine |= {index: [next(completions) for _ in pieces[index].seeds] for index in batch}
        every = (completion for piece in ranks.gather_by_index(mine) for completion in piece)
        return [[next(every) for _ in request.seeds] for request in requests]
