"""Sampling in whole batches, on transformers' own caches. It is for what a paged cache cannot serve.

That is a model with recurrent layers or with attention of its own, and weights that stay sharded.
"""

import itertools
from collections.abc import Callable, Iterator

from zerotune.episodes.turn import Completion, TurnRequest
from zerotune.inference.continuous import MOST_ROWS
from zerotune.inference.decoding import Decoder
from zerotune.inference.decoding_check import widest_padded_batch

_Waiting = tuple[int, TurnRequest]


class WholeBatches:
    """Decodes one batch to its end before the next begins. Each turn computes its history again."""

    def __init__(
        self, decoder: Decoder, cached_tokens: int, token_budget: int, any_rank: Callable[[bool], bool] = bool
    ) -> None:
        """If each forward pass is a collective, `any_rank` tells whether any rank has a true value."""
        self.decoder = decoder
        self.cached_tokens = cached_tokens
        self.token_budget = token_budget
        self.any_rank = any_rank
        self.widest_padded = widest_padded_batch(decoder.model)
        self._waiting: list[_Waiting] = []

    @property
    def has_work(self) -> bool:
        return bool(self._waiting)

    def submit(self, key: int, request: TurnRequest) -> None:
        """Ask for a completion. `advance` will return it under this key."""
        self._waiting.append((key, request))

    def _next_batch(self) -> Iterator[_Waiting]:
        """The first requests that fit together. They come by rising length, so the last one decides the width."""
        first = self._waiting[0][1].prompt
        previous = self._waiting[0][1]
        prompts = 1
        new_tokens = 0
        for rows, (key, request) in enumerate(self._waiting, start=1):
            prompts += (request.prompt, request.images) != (previous.prompt, previous.images)
            previous = request
            new_tokens = max(new_tokens, request.max_new_tokens)
            width = len(request.prompt) + new_tokens
            fits_the_cache = rows <= min(MOST_ROWS, self.cached_tokens // width)
            # The prefill computes each prompt once, however many completions it has.
            may_share = self.decoder.batching == "shared" and prompts * len(request.prompt) <= self.token_budget
            may_pad = len(request.prompt) == len(first) or width <= self.widest_padded
            if rows > 1 and not (fits_the_cache and may_pad and (prompts == 1 or may_share)):
                return
            yield key, request

    def advance(self) -> list[tuple[int, Completion]]:
        """Decode one batch. Ranks in lockstep all call this equally often, whether they have work or not."""
        if not self.any_rank(self.has_work):
            return []
        if not self.has_work:
            self.decoder([TurnRequest(self.decoder.stops.ids[:1], 0, 1)])  # The others need this rank's shards.
            return []
        self._waiting.sort(key=lambda waiting: (len(waiting[1].prompt), waiting[0]))
        keys, requests = zip(*self._next_batch(), strict=True)
        self._waiting = list(itertools.islice(self._waiting, len(keys), None))
        return list(zip(keys, self.decoder(requests), strict=True))
