"""Generate one batch of completions in one process, on transformers' own caches."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, TopKLogitsWarper, TopPLogitsWarper

from zerotune.data.needs import Sampling
from zerotune.distributed import patches
from zerotune.errors import UserError
from zerotune.inference.kv_cache import write_in_place
from zerotune.model.structure.vocabulary import rows_of

Batching = Literal["shared", "fixed", "uncached"]
"""In a shared batch, each prompt is computed once for all its completions, and a row that has ended leaves. A fixed
batch has one prompt, and keeps its rows. An uncached one is also computed whole for every token."""


class Request(NamedTuple):
    """A prompt, and a seed for each completion that is wanted of it."""

    prompt: Sequence[int]
    seeds: Sequence[int]


class _Completions(NamedTuple):
    ids: list[list[int]]
    sources: list[np.random.RandomState]

    @classmethod
    def of(cls, requests: Sequence[Request]) -> "_Completions":
        completions = cls([], [])
        for request in requests:
            for seed in request.seeds:
                completions.ids.append([])
                # RandomState takes a 64-bit seed only as two 32-bit words.
                completions.sources.append(np.random.RandomState(divmod(seed, 1 << 32)))
        return completions


def check_prompts(model: PreTrainedModel, requests: Sequence[Request]) -> None:
    """A tokenizer may have more tokens than its model, which grows only by those that the training data holds."""
    highest = max(max(request.prompt) for request in requests)
    if highest >= model.config.get_text_config().vocab_size and highest >= rows_of(model):
        raise UserError(f"a prompt holds the token with the id {highest}, which the model has no embedding for.")


def draw(logits: Tensor, sampling: Sampling, sources: Sequence[np.random.RandomState]) -> Tensor:
    """One token for each row, from that row's own source of random numbers.

    The Gumbel-max trick is applied twice: to blocks of the vocabulary, and then within the block. That needs only
    2 sqrt(vocab) random numbers, and unlike a cumulative sum it is hardly ever swayed by rounding in the logits.
    """
    if not sampling.temperature:
        return logits.argmax(-1)
    logits = logits.float() / sampling.temperature
    if sampling.top_k:
        logits = TopKLogitsWarper(sampling.top_k)(None, logits)
    if sampling.top_p < 1:
        logits = TopPLogitsWarper(sampling.top_p)(None, logits)
    row_count, vocabulary = logits.shape
    rows = torch.arange(row_count, device=logits.device)
    side = math.isqrt(vocabulary - 1) + 1  # This is the square root, rounded up.
    noise = logits.new_tensor(np.stack([source.gumbel(size=(2, side)) for source in sources]))  # [rows, 2, side]
    # The padding has probability zero, so it is never drawn.
    padded = torch.nn.functional.pad(logits, (0, side * side - vocabulary), value=-math.inf)
    blocks = padded.view(-1, side, side)  # [rows, blocks, tokens per block]
    block = (blocks.logsumexp(-1) + noise[:, 0]).argmax(-1)  # [rows]
    offset = (blocks[rows, block] + noise[:, 1]).argmax(-1)  # [rows]
    return block * side + offset


def _select(state: dict[str, Any], rows: Tensor) -> None:
    """Make the batch consist of these of its rows."""
    if state.get("cache") is not None:
        state["cache"].reorder_cache(rows)
    for name in ("attention_mask", "position_ids"):
        if state.get(name) is not None:
            # The rows are the second dimension from the end, also where positions have a further one in front.
            state[name] = state[name].index_select(-2, rows)


def _compacted(continuing: Sequence[bool]) -> list[int]:
    """The rows that go on, with the last ones in the places of those that have ended, so that few have to move."""
    count = sum(continuing)
    replacements = (row for row in range(count, len(continuing)) if continuing[row])
    kept = []
    for row in range(count):
        if continuing[row]:
            kept.append(row)
        else:
            kept.append(next(replacements))
    return kept


def _left_padded(rows: Sequence[Sequence[int]], padding: int) -> Tensor:
    """The rows as one [rows, width] tensor in which they all end together, where the next token is appended."""
    width = max(map(len, rows))
    return torch.tensor([[padding] * (width - len(row)) + list(row) for row in rows])


@dataclass(frozen=True)
class Decoder:
    """A model, and the rules by which it is sampled."""

    model: PreTrainedModel
    sampling: Sampling
    stops: Sequence[int]
    vocabulary: int | None = None
    """No token from this id on is sampled."""
    continues: Callable[[bool], bool] = bool
    """Given whether this batch has unfinished rows, whether to make another pass. Ranks in lockstep agree on it."""
    on_token: Callable[[int], None] = lambda token: None
    batching: Batching = "shared"

    def observe(self, rows: list[int], logits: Tensor) -> None:
        """It is given the logits from which the next token of these completions is drawn."""

    def has_ended(self, row: int, completion: list[int]) -> bool:
        """Whether this completion is complete."""
        return completion[-1] in self.stops or len(completion) == self.sampling.max_new_tokens

    def _extend(self, completions: _Completions, running: list[int], logits: Tensor) -> Tensor:
        """Draw and append the next token of each running completion."""
        self.observe(running, logits)
        sources = [completions.sources[row] for row in running]
        tokens = draw(logits[:, : self.vocabulary], self.sampling, sources)
        for row, token in zip(running, tokens.tolist(), strict=True):
            completions.ids[row].append(token)
            self.on_token(token)
        return tokens

    def _next_outputs(self, ids: Tensor, state: dict[str, Any]) -> Any:
        inputs = self.model.prepare_inputs_for_generation(ids, next_sequence_length=1, **state)
        return self.model(**inputs, return_dict=True)

    def _shared_loop(
        self, ids: Tensor, state: dict[str, Any], config: GenerationConfig, requests: Sequence[Request]
    ) -> list[list[int]]:
        completions = _Completions.of(requests)
        outputs = self.model._prefill(ids, config, state)
        write_in_place(outputs.get("cache"), ids.shape[1] + self.sampling.max_new_tokens)
        # Each prompt has been computed once, and its row of the cache is now repeated for its completions.
        # For each running completion, `cache_rows` has the row of the cache and of `ids` that it continues.
        cache_rows = []
        for row, request in enumerate(requests):
            cache_rows += [row] * len(request.seeds)
        running = list(range(len(cache_rows)))
        logits = outputs.logits[cache_rows, -1]  # [completions, vocab]
        while True:
            state = self.model._update_model_kwargs_for_generation(outputs, state, is_encoder_decoder=False)
            if running:
                tokens = self._extend(completions, running, logits)
            kept = _compacted([not self.has_ended(row, completions.ids[row]) for row in running])
            running = [running[index] for index in kept]
            # With sharded weights each forward pass is a collective, so a finished rank waits for all the others.
            if not self.continues(bool(running)):
                return completions.ids
            kept = kept or [0]  # A finished rank in lockstep goes on with a row that nobody reads.
            cache_rows = [cache_rows[index] for index in kept]
            if cache_rows != list(range(len(ids))):
                _select(state, ids.new_tensor(cache_rows))
            ids = torch.cat([ids[cache_rows], tokens[kept, None]], 1)
            cache_rows = list(range(len(kept)))
            outputs = self._next_outputs(ids, state)
            logits = outputs.logits[:, -1]

    def _fixed_loop(
        self, ids: Tensor, outputs: Any, advance: Callable[[Tensor, Any], Any], request: Request
    ) -> list[list[int]]:
        """Every row stays in the batch to the end. `advance` gives the next outputs from the ids and the last ones."""
        completions = _Completions.of([request])
        running = list(range(len(ids)))
        while True:
            tokens = ids[:, -1].clone()  # A row that has ended repeats its last token, which nobody reads.
            if running:
                tokens[running] = self._extend(completions, running, outputs.logits[running, -1])
            running = [row for row in running if not self.has_ended(row, completions.ids[row])]
            if not self.continues(bool(running)):
                return completions.ids
            ids = torch.cat([ids, tokens[:, None]], 1)
            outputs = advance(ids, outputs)

    def _cached_loop(
        self, ids: Tensor, state: dict[str, Any], config: GenerationConfig, requests: Sequence[Request]
    ) -> list[list[int]]:
        if self.batching == "shared":
            return self._shared_loop(ids, state, config, requests)

        def advance(ids: Tensor, outputs: Any) -> Any:
            state.update(self.model._update_model_kwargs_for_generation(outputs, state, is_encoder_decoder=False))
            return self._next_outputs(ids, state)

        return self._fixed_loop(ids, self.model._prefill(ids, config, state), advance, requests[0])

    @torch.no_grad()
    def _uncached_loop(self, ids: Tensor, request: Request) -> list[list[int]]:
        extras = {}
        if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
            extras["logits_to_keep"] = 1  # Only the last position's logits are read.

        def advance(ids: Tensor, _: object) -> Any:
            return self.model(input_ids=ids, use_cache=False, **extras)

        return self._fixed_loop(ids, advance(ids, None), advance, request)

    def __call__(self, requests: Sequence[Request]) -> list[list[int]]:
        """The completion for each seed, with its stop token if it has one. Only a shared batch has several prompts."""
        prompts = [request.prompt for request in requests]
        if self.batching != "shared":
            [request] = requests
            prompts *= len(request.seeds)
        device = self.model.get_input_embeddings().weight.device
        pad_id = self.stops[0]
        ids = _left_padded(prompts, pad_id)
        if self.batching == "uncached":
            return self._uncached_loop(ids.to(device), requests[0])
        mask = _left_padded([[1] * len(prompt) for prompt in prompts], 0)
        config = GenerationConfig(max_new_tokens=self.sampling.max_new_tokens, use_cache=True, pad_token_id=pad_id)

        def loop(
            model: object,
            input_ids: Tensor,
            logits_processor: object,
            stopping_criteria: object,
            generation_config: GenerationConfig,
            **model_kwargs: Any,
        ) -> Any:
            return self._cached_loop(input_ids, model_kwargs, generation_config, requests)

        # transformers prepares the cache and the positions as this model needs them, and then calls the loop.
        with patches.generation_config_replaced(self.model, config):
            completions: list[list[int]] = self.model.generate(
                input_ids=ids.to(device), attention_mask=mask.to(device), generation_config=config, custom_generate=loop
            )
        return completions
