"""Generate one batch of completions in one process, on transformers' own caches."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, TopKLogitsWarper, TopPLogitsWarper

from zerotune.data.needs import Sampling
from zerotune.distributed import patches
from zerotune.inference.kv_cache import write_in_place


class Request(NamedTuple):
    """A prompt, and a seed for each completion that is wanted of it."""

    prompt: Sequence[int]
    seeds: Sequence[int]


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
    rows, side = torch.arange(len(logits), device=logits.device), math.isqrt(logits.shape[1] - 1) + 1
    noise = logits.new_tensor(np.stack([source.gumbel(size=(2, side)) for source in sources]))
    blocks = torch.nn.functional.pad(logits, (0, side * side - logits.shape[1]), value=-math.inf).view(-1, side, side)
    block = (blocks.logsumexp(-1) + noise[:, 0]).argmax(-1)
    return block * side + (blocks[rows, block] + noise[:, 1]).argmax(-1)


def _select(state: dict[str, Any], rows: Tensor) -> None:
    """Make the batch consist of these of its rows."""
    if state.get("cache") is not None:
        state["cache"].reorder_cache(rows)
    for name in ("attention_mask", "position_ids"):
        if state.get(name) is not None:
            state[name] = state[name].index_select(-2, rows)


def _compacted(continuing: Sequence[bool]) -> list[int]:
    """The rows that go on, with the last ones in the places of those that have ended, so that few have to move."""
    count = sum(continuing)
    last = (row for row in range(count, len(continuing)) if continuing[row])
    return [row if continuing[row] else next(last) for row in range(count)]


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

    def _loop(
        self, ids: Tensor, state: dict[str, Any], config: GenerationConfig, requests: Sequence[Request]
    ) -> list[list[int]]:
        model, seeds = self.model, [seed for request in requests for seed in request.seeds]
        sources = [np.random.RandomState(divmod(seed, 1 << 32)) for seed in seeds]
        completions: list[list[int]] = [[] for _ in seeds]
        outputs = model._prefill(ids, config, state)
        write_in_place(outputs.get("cache"), ids.shape[1] + self.sampling.max_new_tokens)
        # Each prompt has been computed once, and its row of the cache is now repeated for its completions.
        rows = [row for row, request in enumerate(requests) for _ in request.seeds]
        logits, running = outputs.logits[rows, -1], list(range(len(seeds)))
        while True:
            state = model._update_model_kwargs_for_generation(outputs, state)
            if running:
                tokens = draw(logits[:, : self.vocabulary], self.sampling, [sources[index] for index in running])
                for index, token in zip(running, tokens.tolist(), strict=True):
                    completions[index].append(token)
                    self.on_token(token)
            kept = _compacted([not self._has_ended(completions[index]) for index in running])
            if not self.continues(bool(running := [running[at] for at in kept])):
                return completions
            kept = kept or [0]  # A finished rank in lockstep goes on with a row that nobody reads.
            if (rows := [rows[at] for at in kept]) != list(range(len(ids))):
                _select(state, ids.new_tensor(rows))
            ids, rows = torch.cat([ids[rows], tokens[kept, None]], 1), list(range(len(kept)))
            outputs = model(
                **model.prepare_inputs_for_generation(ids, next_sequence_length=1, **state), return_dict=True
            )
            logits = outputs.logits[:, -1]

    def _has_ended(self, completion: list[int]) -> bool:
        return completion[-1] in self.stops or len(completion) == self.sampling.max_new_tokens

    def __call__(self, requests: Sequence[Request]) -> list[list[int]]:
        """The completion for each seed, with its stop token if it has one. A row that has ended leaves the batch."""
        device, width = self.model.get_input_embeddings().weight.device, max(len(one.prompt) for one in requests)
        ids = torch.tensor([[self.stops[0]] * (width - len(prompt)) + [*prompt] for prompt, _ in requests])
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt, _ in requests])
        limit = self.sampling.max_new_tokens
        config = GenerationConfig(max_new_tokens=limit, use_cache=True, pad_token_id=self.stops[0])

        def loop(
            model: object,
            input_ids: Tensor,
            logits_processor: object,
            stopping_criteria: object,
            generation_config: GenerationConfig,
            **model_kwargs: Any,
        ) -> Any:
            return self._loop(input_ids, model_kwargs, generation_config, requests)

        # transformers prepares the cache and the positions as this model needs them, and then calls the loop.
        with patches.generation_config_replaced(self.model, config):
            completions: list[list[int]] = self.model.generate(
                input_ids=ids.to(device), attention_mask=mask.to(device), generation_config=config, custom_generate=loop
            )
        return completions
