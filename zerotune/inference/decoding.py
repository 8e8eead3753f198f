"""Generate one batch of completions in one process, on transformers' own caches."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from zerotune.data.images.processor import GRID, TOKEN_TYPES
from zerotune.data.needs import Sampling
from zerotune.distributed import patches
from zerotune.episodes.turn import Completion, StopRule, TurnRequest
from zerotune.errors import UserError
from zerotune.inference.drawing import Noise, as_int64, counted_noise, draw
from zerotune.inference.kv_cache import write_in_place
from zerotune.inference.prompt_images import padded_inputs
from zerotune.model.structure.vocabulary import rows_of
from zerotune.model.vision.reader import ImageReader
from zerotune.model.vision.tower import ENCODER_OUTPUTS

Batching = Literal["shared", "fixed", "uncached"]
"""In a shared batch, each prompt is computed once for all its completions, and a row that has ended leaves. A fixed
batch has one prompt, and keeps its rows. An uncached one is also computed whole for every token."""


class _Completions:
    """What has been drawn for each request so far."""

    def __init__(self, requests: Sequence[TurnRequest], stops: StopRule) -> None:
        self.requests = requests
        self.stops = stops
        self.ids: list[list[int]] = [[] for _ in requests]
        self.logps: list[list[float]] = [[] for _ in requests]
        self.entropies = [0.0] * len(requests)

    def has_ended(self, row: int) -> bool:
        return self.stops.has_ended(self.ids[row]) or len(self.ids[row]) == self.requests[row].max_new_tokens

    def finished(self) -> list[Completion]:
        completions = []
        for ids, logps, entropy in zip(self.ids, self.logps, self.entropies, strict=True):
            completions.append(Completion(ids, logps, entropy, is_truncated=not self.stops.has_ended(ids)))
        return completions


def check_prompts(model: PreTrainedModel, prompts: Iterable[Sequence[int]]) -> None:
    """A tokenizer may have more tokens than its model, which grows only by those that the training data holds."""
    highest = max(map(max, prompts))
    if highest >= model.config.get_text_config().vocab_size and highest >= rows_of(model):
        raise UserError(f"a prompt holds the token with the id {highest}, which the model has no embedding for.")


def _runs_of_prompts(requests: Sequence[TurnRequest]) -> list[tuple[TurnRequest, int]]:
    """The first request of each run of requests with the same prompt, and the length of that run."""
    runs = [list(run) for _, run in itertools.groupby(requests, key=lambda request: request.keys)]
    return [(run[0], len(run)) for run in runs]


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
    stops: StopRule
    vocabulary: int | None = None
    """No token from this id on is sampled."""
    continues: Callable[[bool], bool] = bool
    """Given whether this batch has unfinished rows, whether to make another pass. Ranks in lockstep agree on it."""
    batching: Batching = "shared"
    noise: Noise = counted_noise
    on_token: Callable[[int], None] = lambda token: None
    images: ImageReader | None = None

    def observe(self, rows: list[int], logits: Tensor) -> None:
        """It is given the logits from which the next token of these completions is drawn."""

    def _extend(self, completions: _Completions, running: list[int], logits: Tensor) -> Tensor:
        """Draw and append the next token of each running completion."""
        self.observe(running, logits)
        seeds = torch.tensor([as_int64(completions.requests[row].seed) for row in running], device=logits.device)
        indices = seeds.new_tensor([len(completions.ids[row]) for row in running])
        drawn = draw(logits, self.sampling, seeds, indices, self.vocabulary, self.noise)
        for row, (token, logp, entropy) in zip(running, drawn.stacked().tolist(), strict=True):
            completions.ids[row].append(int(token))
            completions.logps[row].append(logp)
            completions.entropies[row] += entropy
            self.on_token(int(token))
        return drawn.tokens

    def _next_outputs(self, ids: Tensor, state: dict[str, Any]) -> Any:
        inputs = self.model.prepare_inputs_for_generation(ids, next_sequence_length=1, **state)
        return self.model(**inputs, return_dict=True)

    def _prefill(self, ids: Tensor, state: dict[str, Any], config: GenerationConfig) -> Any:
        outputs = self.model._prefill(ids, config, state)
        for name in (ENCODER_OUTPUTS, GRID, *TOKEN_TYPES):  # The later tokens are all text.
            state.pop(name, None)
        return outputs

    def _shared_loop(
        self, ids: Tensor, state: dict[str, Any], config: GenerationConfig, requests: Sequence[TurnRequest]
    ) -> list[Completion]:
        completions = _Completions(requests, self.stops)
        outputs = self._prefill(ids, state, config)
        write_in_place(outputs.get("cache"), ids.shape[1] + config.max_new_tokens)
        # Each prompt has been computed once, and its row of the cache is now repeated for its completions.
        # For each running completion, `cache_rows` has the row of the cache and of `ids` that it continues.
        cache_rows = []
        for row, (_, count) in enumerate(_runs_of_prompts(requests)):
            cache_rows += [row] * count
        running = list(range(len(cache_rows)))
        logits = outputs.logits[cache_rows, -1]  # [completions, vocab]
        while True:
            state = self.model._update_model_kwargs_for_generation(outputs, state, is_encoder_decoder=False)
            if running:
                tokens = self._extend(completions, running, logits)
            kept = _compacted([not completions.has_ended(row) for row in running])
            running = [running[index] for index in kept]
            # With sharded weights each forward pass is a collective, so a finished rank waits for all the others.
            if not self.continues(bool(running)):
                return completions.finished()
            kept = kept or [0]  # A finished rank in lockstep goes on with a row that nobody reads.
            cache_rows = [cache_rows[index] for index in kept]
            if cache_rows != list(range(len(ids))):
                _select(state, ids.new_tensor(cache_rows))
            ids = torch.cat([ids[cache_rows], tokens[kept, None]], 1)
            cache_rows = list(range(len(kept)))
            outputs = self._next_outputs(ids, state)
            logits = outputs.logits[:, -1]

    def _fixed_loop(
        self, ids: Tensor, outputs: Any, advance: Callable[[Tensor, Any], Any], requests: Sequence[TurnRequest]
    ) -> list[Completion]:
        """Every row stays in the batch to the end. `advance` gives the next outputs from the ids and the last ones."""
        completions = _Completions(requests, self.stops)
        running = list(range(len(ids)))
        while True:
            tokens = ids[:, -1].clone()  # A row that has ended repeats its last token, which nobody reads.
            if running:
                tokens[running] = self._extend(completions, running, outputs.logits[running, -1])
            running = [row for row in running if not completions.has_ended(row)]
            if not self.continues(bool(running)):
                return completions.finished()
            ids = torch.cat([ids, tokens[:, None]], 1)
            outputs = advance(ids, outputs)

    def _cached_loop(
        self, ids: Tensor, state: dict[str, Any], config: GenerationConfig, requests: Sequence[TurnRequest]
    ) -> list[Completion]:
        if self.batching == "shared":
            return self._shared_loop(ids, state, config, requests)

        def advance(ids: Tensor, outputs: Any) -> Any:
            state.update(self.model._update_model_kwargs_for_generation(outputs, state, is_encoder_decoder=False))
            return self._next_outputs(ids, state)

        return self._fixed_loop(ids, self._prefill(ids, state, config), advance, requests)

    @torch.no_grad()
    def _uncached_loop(
        self, ids: Tensor, requests: Sequence[TurnRequest], of_images: dict[str, Any]
    ) -> list[Completion]:
        extras = {}
        if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
            extras["logits_to_keep"] = 1  # Only the last position's logits are read.

        def advance(ids: Tensor, _: object) -> Any:
            inputs: dict[str, Any] = of_images | extras
            for name in inputs.keys() & TOKEN_TYPES:
                inputs[name] = F.pad(inputs[name], (0, ids.shape[1] - inputs[name].shape[1]))
            return self.model(input_ids=ids, use_cache=False, **inputs)

        return self._fixed_loop(ids, advance(ids, None), advance, requests)

    def __call__(self, requests: Sequence[TurnRequest]) -> list[Completion]:
        """The completion of each request. Only a shared batch may have different prompts."""
        rows = requests
        if self.batching == "shared":
            rows = [first for first, _ in _runs_of_prompts(requests)]
        prompts = [request.prompt for request in rows]
        device = self.model.get_input_embeddings().weight.device
        pad_id = next(iter(self.stops.ids), 0)
        ids = _left_padded(prompts, pad_id).to(device)
        with torch.no_grad():
            of_images = padded_inputs(self.images, ids, rows) if self.images else {}
        if self.batching == "uncached":
            return self._uncached_loop(ids, requests, of_images)
        mask = _left_padded([[1] * len(prompt) for prompt in prompts], 0)
        new_tokens = max(request.max_new_tokens for request in requests)
        config = GenerationConfig(max_new_tokens=new_tokens, use_cache=True, pad_token_id=pad_id)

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
            completions: list[Completion] = self.model.generate(
                input_ids=ids,
                attention_mask=mask.to(device),
                generation_config=config,
                custom_generate=loop,
                **of_images,
            )
        return completions
