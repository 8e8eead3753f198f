"""The output head: hidden states at supervised positions -> log-probs, never a tokens x vocabulary tensor."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CHUNK_ELEMENTS = {"cpu": 1 << 24, "cuda": 1 << 28}


class Transform(NamedTuple):
    """What a model does to its logits after the head. The self-check confirms that this is all."""

    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def of(cls, config: Any) -> "Transform":
        text = config.get_text_config()
        scale = (getattr(text, "logit_scale", None) or 1.0) / (getattr(text, "logits_scaling", None) or 1.0)
        return cls(scale, getattr(text, "final_logit_softcapping", None))

    def apply_(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits.mul_(self.scale)
        return logits.div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap else logits


def _chunks(hidden: Tensor, weight: Tensor) -> Iterator[slice]:
    count = math.ceil(len(hidden) * len(weight) / CHUNK_ELEMENTS.get(hidden.device.type, 1 << 26))
    rows = math.ceil(len(hidden) / count)
    return (slice(start, start + rows) for start in range(0, len(hidden), rows))


def _sweep(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    transform: Transform,
    wanted: tuple[bool, ...],
    upstream: Tensor | None,
) -> tuple[Tensor, list[Tensor | None]]:
    """Log-probs, and the `wanted` gradients of their sum, each weighted by `upstream`, for (hidden, weight, bias)."""
    logps = hidden.new_empty(len(hidden), dtype=torch.float32)
    to_hidden = torch.empty_like(hidden) if wanted[0] else None
    to_weight = to_bias = None
    for rows in _chunks(hidden, weight):
        logits = hidden[rows] @ weight.T if bias is None else torch.addmm(bias, hidden[rows], weight.T)
        logits = transform.apply_(logits.float())
        slope = 1 - (logits / transform.softcap) ** 2 if transform.softcap and any(wanted) else None
        chosen = targets[rows, None]
        logits = torch.log_softmax(logits, -1, out=logits)
        logps[rows] = logits.gather(1, chosen).squeeze(1)
        if not any(wanted):
            continue
        # d logp / d logit = onehot - softmax. The sign and each row's weight go on the narrow side of the products.
        wide = logits.exp_().scatter_(1, chosen, logps[rows, None].expm1())
        wide = (wide if slope is None else wide.mul_(slope)).to(weight.dtype)
        factor = -transform.scale * (logps.new_ones(len(wide), 1) if upstream is None else upstream[rows, None])
        if to_hidden is not None:
            to_hidden[rows] = (wide @ weight) * factor
        if wanted[1]:
            narrow = (hidden[rows] * factor).to(weight.dtype)
            to_weight = wide.T @ narrow if to_weight is None else to_weight.addmm_(wide.T, narrow)
        if wanted[2]:
            to_bias = (wide.T @ factor.to(wide.dtype)).squeeze(1) + (0 if to_bias is None else to_bias)
    return logps, [to_hidden, to_weight, to_bias]


class _TokenLogProbs(torch.autograd.Function):
    """Each log-prob may get its own gradient, so the logits are computed again in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: Transform
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.transform = transform
        return _sweep(hidden, weight, bias, targets, transform, (False,) * 3, None)[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets = ctx.saved_tensors
        return *_sweep(hidden, weight, bias, targets, ctx.transform, ctx.needs_input_grad[:3], upstream)[1], None, None


class _TotalLogProb(torch.autograd.Function):
    """A plain sum's gradient is known up to a factor, so it is made while the logits are at hand: 3 products, not 4."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: Transform
    ) -> Tensor:
        logps, ctx.gradients = _sweep(hidden, weight, bias, targets, transform, ctx.needs_input_grad[:3], None)
        return logps.sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if each is None else each.mul_(upstream) for each in gradients), None, None


class ChunkedHead(nn.Module):
    """Shares the parameters of the model's head, as tied weights do.

    It has no submodule with parameters, so ZeRO-3 gathers them once for the whole call, whatever the number of chunks
    on each rank. (Marking it a ZeRO-3 leaf would reduce a tied weight's gradient before the embedding has added to it.)
    """

    def __init__(self, head: Any, transform: Transform) -> None:
        super().__init__()
        self.transform = transform
        self.rows = self.lora_a = self.lora_b = None
        if tokens := getattr(head, "token_adapter", None):  # peft's trainable rows for added tokens
            self.rows, self.row_ids = tokens.trainable_tokens_delta["default"], tokens.token_indices["default"]
            head = tokens.base_layer
        if hasattr(head, "lora_A"):
            self.lora_a, self.lora_b = head.lora_A["default"].weight, head.lora_B["default"].weight
            self.lora_scale, self.lora_dropout = head.scaling["default"], head.lora_dropout["default"]
            head = head.base_layer
        self.weight, self.bias = head.weight, head.bias

    @staticmethod
    def fits(head: Any) -> bool:
        """Whether the head is a linear layer, bare or under one of the adapters above."""
        inner = getattr(getattr(head, "token_adapter", head), "base_layer", head)
        return type(inner) is nn.Linear and not getattr(head, "lora_variant", None)

    def forward(self, hidden: Tensor, targets: Tensor, total_only: bool = False) -> Tensor:
        """The log-prob of each target, or only their sum."""
        weight = self.weight
        if self.rows is not None:
            weight = weight.index_copy(0, torch.tensor(self.row_ids, device=weight.device), self.rows)
        if self.lora_a is not None and self.lora_b is not None:  # h W' + (s h A') B' is one product, a little wider
            hidden = torch.cat([hidden, F.linear(self.lora_dropout(hidden), self.lora_a) * self.lora_scale], dim=1)
            weight = torch.cat([weight, self.lora_b], dim=1)
        arguments = (hidden.to(weight.dtype), weight, self.bias, targets, self.transform)
        if total_only and torch.is_grad_enabled() and weight.dtype != torch.float16:  # fp16 needs the loss scale first
            return _TotalLogProb.apply(*arguments)
        logps = _TokenLogProbs.apply(*arguments)
        return logps.sum() if total_only else logps
