"""Check a short decode against the model's own forward pass, and choose the fastest way of decoding that agrees.

Some models keep their state where the cache cannot reorder it, and some get their positions wrong with padding or
with any cache. Their samples would silently follow another distribution than the one that trains.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import PreTrainedModel

from zerotune import console
from zerotune.data.needs import Sampling
from zerotune.errors import is_out_of_memory
from zerotune.inference.decoding import Batching, Decoder, Request
from zerotune.model.structure.quantized import is_quantized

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
_NOTICES: dict[Batching, str] = {
    "fixed": "when a batch has padding or changes its rows, so each prompt is decoded in a batch of its own",
    "uncached": "when it uses its cache, so the whole sequence is computed again for every sampled token",
}


@dataclass(frozen=True)
class _Probe(Decoder):
    """Records each row's logits, and ends the first row early, so that another takes its place."""

    logits: dict[int, list[Tensor]] = field(default_factory=lambda: defaultdict(list))

    def observe(self, rows: list[int], logits: Tensor) -> None:
        for row, values in zip(rows, logits, strict=True):
            self.logits[row].append(values.float().clone())

    def has_ended(self, row: int, completion: list[int]) -> bool:
        if row == 0:
            return len(completion) == _NEW_TOKENS_IN_FIRST_ROW
        return len(completion) == _NEW_TOKENS


def _batch_error(model: PreTrainedModel, batching: Batching, requests: list[Request], token_ids: int) -> float:
    """The error of the worst row, which is its median over the tokens: rounding may send one to other experts."""
    probe = _Probe(model, Sampling(1, _NEW_TOKENS), stops=[0], vocabulary=token_ids, batching=batching)
    completions = probe(requests)
    prompts = []
    for request in requests:
        prompts += [request.prompt] * len(request.seeds)
    device = probe.logits[0][0].device
    errors = []
    for row, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
        ids = torch.tensor([[*prompt, *completion[:-1]]], device=device)
        expected = model(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 :].float()
        # A model may mask some tokens with a huge negative number, so only the probe's own are compared.
        expected = expected[:, :token_ids]  # [new tokens, token_ids]
        decoded = torch.stack(probe.logits[row])[:, :token_ids]
        # A shift of all logits changes no probability, and the standard deviation ignores it.
        per_token = (decoded - expected).std(-1) / expected.std(-1).clamp(min=1e-6)
        errors.append(statistics.median(per_token.nan_to_num(0.0).tolist()))
    return max(errors)


def _error(model: PreTrainedModel, batching: Batching) -> float:
    token_ids = min(_TOKEN_IDS, model.config.get_text_config().vocab_size)
    requests = []
    for length in _PROMPT_LENGTHS:
        # The tokens are arbitrary but fixed, so that every rank and every run makes the same probe.
        prompt = [(7 * position + length) % (token_ids - _SPECIAL_IDS) + _SPECIAL_IDS for position in range(length)]
        requests.append(Request(prompt, range(length, length + _ROWS_PER_PROMPT)))
    if batching != "shared":  # Only a shared batch has several prompts.
        requests = requests[-1:]
    try:
        return _batch_error(model, batching, requests, token_ids)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return math.inf


def widest_padded_batch(model: PreTrainedModel) -> float:
    """The most positions that a batch with padding may have. The probe is too short to find this limit.

    Llama 4 scales its queries by their place in the batch, padding included, from the `floor_scale`-th on.
    """
    widest = math.inf
    for module in model.modules():
        if getattr(module, "attn_temperature_tuning", False):
            widest = min(widest, module.floor_scale - 1)
    return widest


def _is_coarse(model: PreTrainedModel) -> bool:
    return any(is_quantized(weight) or weight.dtype != torch.float32 for weight in model.parameters())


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
    rounding = _ROUNDING_IN_HALF if _is_coarse(model) else _ROUNDING_IN_FP32
    if shared_error <= min(rounding, _TIMES_THE_NOISE * fixed_error):
        return "shared"
    batching: Batching = "fixed" if fixed_error <= rounding else "uncached"
    if batching == "uncached" or not has_one_row:
        console.notice(f"sampling is slower, because {type(model).__name__} gives other logits {_NOTICES[batching]}")
    return batching
