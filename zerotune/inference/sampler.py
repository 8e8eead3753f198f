"""Completions from the model that a run has loaded, batched and split over the ranks."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from transformers import PreTrainedModel

from zerotune.data.needs import Sampling
from zerotune.distributed import patches
from zerotune.distributed.cpu_speed import PackedLinear
from zerotune.engine.runner import INFERENCE_BUDGET, Runner
from zerotune.inference.decoding import Batching, Decoder, Request, check_prompts
from zerotune.inference.decoding_check import choose_batching, widest_padded_batch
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
        fitting_rows = max(1, min(MOST_ROWS, room.cached_tokens // (len(prompt) + sampling.max_new_tokens)))
        ranks_per_request = max(1, ranks // len(requests))
        size = min(fitting_rows, math.ceil(len(seeds) / ranks_per_request))
        for start in range(0, len(seeds), size):
            yield Request(prompt, seeds[start : start + size])


def _by_request(completions: Iterable[list[int]], requests: Sequence[Request]) -> list[list[list[int]]]:
    """Group consecutive completions, so that each request has one for each of its seeds."""
    remaining = iter(completions)
    return [list(itertools.islice(remaining, len(request.seeds))) for request in requests]


@dataclass(frozen=True)
class ModelSampler:
    """Samples with the model that trains. All ranks make the same calls."""

    runner: Runner
    room: SamplingRoom
    stops: Sequence[int]
    vocabulary: int | None = None

    def _batches(self, pieces: list[Request], indices: list[int], new_tokens: int) -> list[list[int]]:
        """The pieces come by rising length, so the last one of a batch decides its width."""
        widest_padded = widest_padded_batch(self.runner.model.model)
        prefill_budget = INFERENCE_BUDGET * self.runner.token_budget

        def can_join(batch: list[int], rows: int, prompt: Sequence[int]) -> bool:
            """Whether this prompt may join the batch, which would then have this many rows."""
            width = len(prompt) + new_tokens
            if rows > min(MOST_ROWS, self.room.cached_tokens // width):
                return False
            needs_padding = len(pieces[batch[0]].prompt) != len(prompt)
            if needs_padding and width > widest_padded:
                return False
            # The prefill computes each prompt once, however many completions it has.
            return (len(batch) + 1) * len(prompt) <= prefill_budget

        batches: list[list[int]] = []
        rows = 0
        for index in indices:
            prompt, seeds = pieces[index]
            if batches and can_join(batches[-1], rows + len(seeds), prompt):
                batches[-1].append(index)
                rows += len(seeds)
            else:
                batches.append([index])
                rows = len(seeds)
        return batches

    @contextlib.contextmanager
    def _plain_model(self) -> Iterator[PreTrainedModel]:
        """The model as transformers runs it, with its weights gathered if there is room."""
        engine = self.runner.engine
        self.runner.model.set_mode(training=False, dropout=False)
        with contextlib.ExitStack() as stack:
            model = stack.enter_context(self.runner.model.own_attention())
            if engine and self.room.gathers:
                stack.enter_context(engine.whole(model))
            elif engine:
                stack.enter_context(engine.allowing_direct_calls(model))
            if self.room.gathers:
                # The Python in ZeRO-3's linear function takes longer than a matmul with a few rows.
                linear = PackedLinear() if self.runner.ranks.device.type == "cpu" else torch._C._nn.linear
                stack.enter_context(patches.linear_replaced(linear))
            yield model

    def _batching(self) -> Batching:
        runner = self.runner
        if runner.batching is None:
            with self._plain_model() as model:
                runner.batching = choose_batching(model, lambda error: max(runner.ranks.gather(error)))
        return runner.batching

    def _any_rank(self, is_true: bool) -> bool:
        return any(self.runner.ranks.gather(is_true))

    def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[list[list[int]]]:
        """For each request, a completion for each of its seeds."""
        batching = self._batching()
        ranks = self.runner.ranks
        engine = self.runner.engine
        pieces = list(_pieces(requests, sampling, self.room, ranks.count))
        # Taking turns in order of length gives the ranks similar work, and a batch little padding.
        by_length = sorted(range(len(pieces)), key=lambda index: len(pieces[index].prompt))
        assigned = by_length[ranks.index :: ranks.count]
        if batching == "shared":
            batches = self._batches(pieces, assigned, sampling.max_new_tokens)
        else:
            batches = [[index] for index in assigned]

        continues: Callable[[bool], bool] = bool
        if engine is not None and engine.communicates_in_forward(self.room.gathers):
            # Each forward pass is a collective, so all ranks must run as many batches, of as many passes.
            most_batches = max(ranks.gather(len(batches)))
            while len(batches) < most_batches:
                batches.append([])
            continues = self._any_rank

        idle = Request(requests[0].prompt[:1], [0])  # It stands in for an empty batch, and its result is dropped.
        by_piece: dict[int, list[list[int]]] = {}
        with self._plain_model() as model:
            check_prompts(model, requests)
            decoder = Decoder(model, sampling, self.stops, self.vocabulary, continues, batching=batching)
            for batch in batches:
                batch_pieces = [pieces[index] for index in batch]
                completions = decoder(batch_pieces or [idle])
                by_piece.update(zip(batch, _by_request(completions, batch_pieces), strict=True))
        # Every rank needs all completions. In the order of the pieces, they are also in the order of the requests.
        gathered = ranks.gather_by_index(by_piece)
        return _by_request(itertools.chain.from_iterable(gathered), requests)
