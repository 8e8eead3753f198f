"""Check a short decode against the model's own forward pass, and choose the fastest way of decoding that agrees.

Some models keep their state where the cache cannot reorder it, and some get their positions wrong with padding or
with any cache. Their samples would silently follow another distribution than the one that trains.
"""

import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor
from transformers import PreTrainedModel

from zerotune import console
from zerotune.attention.paged import PagedKernel
from zerotune.data.needs import Sampling
from zerotune.episodes.turn import Completion, StopRule, TurnRequest
from zerotune.errors import is_out_of_memory
from zerotune.inference.continuous import ContinuousBatch
from zerotune.inference.decoding import Batching, Decoder
from zerotune.inference.paged_model import PagedModel
from zerotune.model.structure.quantized import is_quantized
from zerotune.model.wrapper import ModelWithHead

_PROMPT_LENGTHS = (4, 13)
_ROWS_PER_PROMPT = 2
_NEW_TOKENS = 6
_NEW_TOKENS_IN_FIRST_ROW = 2
_TOKEN_IDS = 200
"""The probe draws only low ids, since high ones may stand for an image."""
_SPECIAL_IDS = 4
"""The prompts avoid the lowest ids, which are often special tokens."""
_EXACT = 2e-3
"""An error up to this share of the logits' spread is rounding in any precision."""
# Errors above these cannot be rounding. A GPU computes fp32 matmuls with fewer bits.
_ROUNDING_IN_FP32 = 0.02
_ROUNDING_IN_HALF = 0.25
_TIMES_THE_NOISE = 3
_ROUNDING_STEPS = 8
_NOTICES: dict[Batching, str] = {
    "fixed": "when a batch has padding or changes its rows, so each prompt is decoded in a batch of its own",
    "uncached": "when it uses its cache, so the whole sequence is computed again for every sampled token",
}


_Logits = dict[int, list[Tensor]]
"""For each request, the logits from which its tokens were drawn."""
_SAMPLING = Sampling(1, _NEW_TOKENS)
_NO_STOP = StopRule([])


@dataclass(frozen=True)
class _Probe(Decoder):
    logits: _Logits = field(default_factory=lambda: defaultdict(list))

    def observe(self, rows: list[int], logits: Tensor) -> None:
        for row, values in zip(rows, logits, strict=True):
            self.logits[row].append(values.float().clone())


class _PagedProbe(ContinuousBatch):
    def __init__(self, model: PagedModel) -> None:
        super().__init__(model, _NO_STOP, cached_tokens=1 << 12, token_budget=1 << 10)
        self.steps_per_read = 1
        self.logits: _Logits = defaultdict(list)

    def observe(self, keys: Sequence[int], logits: Tensor) -> None:
        for key, values in zip(keys, logits, strict=True):
            self.logits[key].append(values.float().clone())


def _token_ids(model: PreTrainedModel) -> int:
    return int(min(_TOKEN_IDS, model.config.get_text_config().vocab_size))


def _requests(prompt_lengths: Sequence[int], token_ids: int) -> list[TurnRequest]:
    """The first ends early, so that another takes its place in the batch."""
    requests: list[TurnRequest] = []
    for length in prompt_lengths:
        # The tokens are arbitrary but fixed, so that every rank and every run makes the same probe.
        prompt = [(7 * position + length) % (token_ids - _SPECIAL_IDS) + _SPECIAL_IDS for position in range(length)]
        for seed in range(length, length + _ROWS_PER_PROMPT):
            requests.append(TurnRequest(prompt, seed, _NEW_TOKENS if requests else _NEW_TOKENS_IN_FIRST_ROW))
    return requests


def _worst_row(
    model: PreTrainedModel, requests: Sequence[TurnRequest], completions: Sequence[Completion], logits: _Logits
) -> float:
    """The error of the worst row, which is its median over the tokens: rounding may send one to other experts."""
    token_ids = _token_ids(model)
    errors = []
    for row, (request, completion) in enumerate(zip(requests, completions, strict=True)):
        # A model may mask some tokens with a huge negative number, so only the probe's own are compared.
        decoded = torch.stack(logits[row])[:, :token_ids]  # [new tokens, token_ids]
        ids = torch.tensor([[*request.prompt, *completion.ids[:-1]]], device=decoded.device)
        expected = model(input_ids=ids, use_cache=False).logits[0, len(request.prompt) - 1 :, :token_ids].float()
        # A shift of all logits changes no probability, and the standard deviation ignores it.
        per_token = (decoded - expected).std(-1) / expected.std(-1).clamp(min=1e-6)
        is_only_ours_broken = decoded.isnan().any() and not expected.isnan().any()
        errors.append(math.inf if is_only_ours_broken else statistics.median(per_token.nan_to_num(0.0).tolist()))
    return max(errors)


def _infinite_if_failing(error_of: Callable[[], float]) -> float:
    try:
        return error_of()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return math.inf


def _error(model: PreTrainedModel, batching: Batching) -> float:
    # Only a shared batch has several prompts.
    requests = _requests(_PROMPT_LENGTHS if batching == "shared" else _PROMPT_LENGTHS[-1:], _token_ids(model))
    probe = _Probe(model, _SAMPLING, _NO_STOP, _token_ids(model), batching=batching)
    return _infinite_if_failing(lambda: _worst_row(model, requests, probe(requests), probe.logits))


def _paged_error(wrapper: ModelWithHead, paged: PagedModel) -> float:
    """One prompt is short. The other fills a shared page, forks within the next, and decodes into a third."""
    probe = _PagedProbe(paged)
    requests = _requests((_PROMPT_LENGTHS[0], 2 * paged.pool.page_size - 1), _token_ids(paged.model))
    for key, request in enumerate(requests):
        probe.submit(key, request)
    by_key: dict[int, Completion] = {}
    while probe.has_work:
        by_key.update(probe.advance())
    with wrapper.own_attention() as model:
        return _worst_row(model, requests, [by_key[key] for key in sorted(by_key)], probe.logits)


def widest_padded_batch(model: PreTrainedModel) -> float:
    """The most positions that a batch with padding may have. The probe is too short to find this limit.

    Llama 4 scales its queries by their place in the batch, padding included, from the `floor_scale`-th on.
    """
    widest = math.inf
    for module in model.modules():
        if getattr(module, "attn_temperature_tuning", False):
            widest = min(widest, module.floor_scale - 1)
    return widest


def _rounding(model: PreTrainedModel) -> float:
    is_coarse = any(is_quantized(weight) or weight.dtype != torch.float32 for weight in model.parameters())
    return _ROUNDING_IN_HALF if is_coarse else _ROUNDING_IN_FP32


@torch.no_grad()
def choose_batching(
    model: PreTrainedModel, worst_of_ranks: Callable[[float], float] = float, has_one_row: bool = False
) -> Batching:
    """All ranks call this, and make the same passes. `has_one_row` says that a batch will never have more."""
    # The worst error of any rank decides, so that all ranks choose alike.
    shared_error = math.inf
    if not has_one_row:
        shared_error = worst_of_ranks(_error(model, "shared"))
    if shared_error <= _EXACT:
        return "shared"
    # Fixed batches round as shared ones do, so where they are right, their error shows how much is noise.
    fixed_error = worst_of_ranks(_error(model, "fixed"))
    rounding = _rounding(model)
    if shared_error <= min(rounding, _TIMES_THE_NOISE * fixed_error):
        return "shared"
    batching: Batching = "fixed" if fixed_error <= rounding else "uncached"
    if batching == "uncached" or not has_one_row:
        console.notice(f"sampling is slower, because {type(model).__name__} gives other logits {_NOTICES[batching]}")
    return batching


@torch.no_grad()
def choose_paged_kernel(
    wrapper: ModelWithHead,
    make_paged: Callable[[PagedKernel, Sampling, int], PagedModel],
    worst_of_ranks: Callable[[float], float] = float,
) -> tuple[PagedKernel | Literal[False], bool]:
    """The first kernel that gives the model's own logits, if any does, and whether it runs under a CUDA graph."""
    model = wrapper.model
    on_gpu = model.get_input_embeddings().weight.is_cuda
    kernels: tuple[PagedKernel, ...] = ("flex", "gather") if on_gpu else ("pool",)
    for kernel in kernels:
        paged = make_paged(kernel, _SAMPLING, _token_ids(model))
        error = worst_of_ranks(_infinite_if_failing(functools.partial(_paged_error, wrapper, paged)))
        tolerance = _EXACT
        if _EXACT < error < math.inf:
            with wrapper.own_attention():
                noise = worst_of_ranks(_error(model, "fixed"))
            # Another kernel rounds in other places, even where transformers' cache repeats its forward pass exactly.
            least = _ROUNDING_STEPS * torch.finfo(model.get_input_embeddings().weight.dtype).eps
            tolerance = min(_rounding(model), max(least, _TIMES_THE_NOISE * noise))
        if error <= tolerance:
            return kernel, paged.uses_graphs
        if on_gpu:
            console.notice(f"sampling is slower, because the paged kernel '{kernel}' fails or gives other logits")
    return False, False
