"""The output head: hidden states at supervised positions -> log-probs, never a tokens x vocabulary tensor."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CHUNK_ELEMENTS = {"cpu": 1 << 25, "cuda": 1 << 28}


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


class _Sweep:
    """The head over some rows at a time, and the gradients for (hidden, weight, bias) as they add up."""

    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: Transform
    ) -> None:
        self.hidden, self.weight, self.bias, self.targets, self.transform = hidden, weight, bias, targets, transform
        self.logps = hidden.new_empty(len(hidden), dtype=torch.float32)
        self.gradients: list[Tensor | None] = [None, None, None]
        size = max(1, CHUNK_ELEMENTS[hidden.device.type] // len(weight))
        # The odd one comes first, so that the last, which may be kept, is full.
        self.chunks = [slice(max(0, end - size), end) for end in range(len(hidden), 0, -size)][::-1]

    def score(self, rows: slice, with_slopes: bool) -> Tensor | None:
        """Fills in `logps`. The slopes, [rows, vocabulary], are -d logp / d logit = softmax - onehot."""
        hidden, cap, chosen = self.hidden[rows], self.transform.softcap, self.targets[rows, None]
        logits = hidden @ self.weight.T if self.bias is None else torch.addmm(self.bias, hidden, self.weight.T)
        logits = self.transform.apply_(logits.float())
        through_cap = (logits / cap).square_().neg_().add_(1) if cap and with_slopes else None
        logits = torch.log_softmax(logits, -1, out=logits)
        self.logps[rows] = logits.gather(1, chosen).squeeze(1)
        if not with_slopes:
            return None
        slopes = logits.exp_().scatter_(1, chosen, self.logps[rows, None].expm1())
        return (slopes if through_cap is None else slopes.mul_(through_cap)).to(self.weight.dtype)

    def add_gradients(self, rows: slice, slopes: Tensor | None, upstream: Tensor, wanted: Sequence[bool]) -> None:
        """The sign and each row's weight go on the narrow side of the products."""
        assert slopes is not None
        to_hidden, to_weight, to_bias = self.gradients
        factor = -self.transform.scale * upstream[rows, None]
        if wanted[0]:
            to_hidden = torch.empty_like(self.hidden) if to_hidden is None else to_hidden
            to_hidden[rows] = (slopes @ self.weight) * factor
        if wanted[1]:
            narrow = (self.hidden[rows] * factor).to(slopes.dtype)
            to_weight = slopes.T @ narrow if to_weight is None else to_weight.addmm_(slopes.T, narrow)
        if wanted[2]:
            to_bias = (slopes.T @ factor.to(slopes.dtype)).squeeze(1) + (0 if to_bias is None else to_bias)
        self.gradients = [to_hidden, to_weight, to_bias]


class _TokenLogProbs(torch.autograd.Function):
    """Each log-prob may get its own gradient, so the backward pass computes the logits again.

    It follows at once and needs a chunk's room anyway, so the last chunk is kept for it at no cost in memory.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: Transform
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, targets)
        sweep = _Sweep(hidden, weight, bias, targets, transform)
        ctx.transform, ctx.kept = transform, [sweep.score(rows, rows == sweep.chunks[-1]) for rows in sweep.chunks][-1:]
        return sweep.logps

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets = ctx.saved_tensors
        sweep, wanted = _Sweep(hidden, weight, bias, targets, ctx.transform), ctx.needs_input_grad
        for rows in reversed(sweep.chunks):
            sweep.add_gradients(rows, ctx.kept.pop() if ctx.kept else sweep.score(rows, True), upstream, wanted)
        return *sweep.gradients, None, None


class _TotalLogProb(torch.autograd.Function):
    """A plain sum's gradient is known up to a factor, so it is made while the logits are at hand: 3 products, not 4."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: Transform
    ) -> Tensor:
        sweep = _Sweep(hidden, weight, bias, targets, transform)
        ones = torch.ones_like(sweep.logps)
        for rows in sweep.chunks:
            sweep.add_gradients(rows, sweep.score(rows, True), ones, ctx.needs_input_grad)
        ctx.gradients = sweep.gradients
        return sweep.logps.sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if each is None else each.mul_(upstream) for each in gradients), None, None


def _without_gradients(sweep: _Sweep) -> Tensor:
    for rows in sweep.chunks:
        sweep.score(rows, False)
    return sweep.logps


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
        if not torch.is_grad_enabled():
            logps = _without_gradients(_Sweep(*arguments))
        elif total_only and weight.dtype != torch.float16:  # fp16 needs the loss scale first
            return _TotalLogProb.apply(*arguments)
        else:
            logps = _TokenLogProbs.apply(*arguments)
        return logps.sum() if total_only else logps
