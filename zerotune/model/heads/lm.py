"""The LM head and cross-entropy, computed in chunks so that no [tokens, vocab] tensor is ever held whole."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zerotune.distributed.parameters import shape_of
from zerotune.kernels import softmax
from zerotune.kernels.choice import Chooser
from zerotune.model.heads.goals import Goal, target_logp

CHUNK_ELEMENTS = {"cpu": 1 << 25, "cuda": 1 << 28}
CHUNK_TOKENS = {"cpu": 2048, "cuda": 1 << 28}
"""With a small vocabulary, a CPU gains nothing from a chunk of more tokens."""
ALIGNMENT = {"cpu": 1, "cuda": 64}
"""cuBLAS's fast kernels need aligned sizes, so the unaligned remainder of a vocabulary has its own matmul."""
FUSED = "fused-head"
_TRIAL_WIDTH = 64
_TINY = 2.0**-30
"""A logit so small that no soft cap changes it, so it shows the scale alone."""
_HUGE = 2.0**40
"""A logit so large that it saturates any soft cap, so it shows the cap."""


def chunk_tokens(vocabulary: int, device_type: str) -> int:
    """The most tokens whose logits exist at a time."""
    return max(1, min(CHUNK_TOKENS[device_type], CHUNK_ELEMENTS[device_type] // vocabulary))


class LogitTransform(NamedTuple):
    """What a model does to its logits after the head. The self-check confirms that this is all."""

    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def probe(cls, logits: Tensor) -> Tensor:
        """What to put in place of the head's output. Wide-ranging logits show any cap or scale."""
        probe = 50 * torch.randn(logits.shape, dtype=torch.float64, device=logits.device)
        probe.view(-1)[:2] = probe.new_tensor([_TINY, _HUGE])
        return probe

    @classmethod
    def measured(cls, logits: Tensor) -> "LogitTransform":
        """From the logits that the model has made of the probe. Families differ in how their configs name the two."""
        tiny, huge = logits.flatten()[:2].tolist()
        scale = tiny / _TINY
        if abs(scale - 1) < 1e-6:  # So small a difference is only rounding.
            scale = 1.0
        is_capped = huge < 1e-3 * scale * _HUGE
        return cls(scale, huge if is_capped else None)

    def tempered(self, temperature: float) -> "LogitTransform":
        """The transform whose result is this one's, divided by the temperature."""
        return LogitTransform(self.scale / temperature, self.softcap and self.softcap / temperature)

    def apply_(self, logits: Tensor) -> Tensor:
        """Scale and soft-cap the logits in place."""
        if self.scale != 1:
            logits.mul_(self.scale)
        if self.softcap:
            logits.div_(self.softcap).tanh_().mul_(self.softcap)
        return logits


class HeadInputs(NamedTuple):
    """The inputs of the LM head. The first four get gradients."""

    hidden: Tensor  # [tokens, hidden]
    weight: Tensor  # [vocab, hidden]
    bias: Tensor | None
    new_rows: Tensor | None
    """Under LoRA, the trainable rows that stand in for the frozen weight's rows `new_ids`."""
    new_ids: Tensor | None
    targets: Tensor  # [tokens]


_DIFFERENTIABLE_INPUTS = 4
"""The hidden states, the weight, the bias and the new rows."""


class _Rules(NamedTuple):
    """What is computed from the logits, and how."""

    transform: LogitTransform
    goal: Goal = target_logp
    is_fused: bool = False
    """Whether the targets' log-probs come from the fused kernel. Other goals have none."""


class _Chunks:
    """Computes the LM head for one chunk of tokens at a time, and accumulates the operands' gradients.

    The vocabulary is taken in blocks: the weight's aligned part, any unaligned remainder, and any new rows.
    """

    def __init__(self, operands: HeadInputs, rules: _Rules) -> None:
        self.operands = operands
        self.transform, self.goal, self.is_fused = rules
        hidden = operands.hidden
        vocabulary = len(operands.weight)
        self.values = hidden.new_empty(len(hidden), dtype=torch.float32)
        self.is_likeliest: Tensor | None = None
        """If it is set, `compute` fills in whether each target is the model's first choice."""
        self.gradients: list[Tensor | None] = [None] * _DIFFERENTIABLE_INPUTS

        chunk_size = chunk_tokens(vocabulary, hidden.device.type)
        # The short chunk comes first, so that the last one, which may be kept for the backward pass, is full.
        chunk_ends = reversed(range(len(hidden), 0, -chunk_size))
        self.chunks = [slice(max(0, end - chunk_size), end) for end in chunk_ends]

        aligned_size = vocabulary - vocabulary % ALIGNMENT[hidden.device.type]
        # Each block is a set of the logits' columns, with the [columns, hidden] weights that give them.
        self.blocks: list[tuple[slice | Tensor, Tensor]] = []
        for start, end in itertools.pairwise(sorted({0, aligned_size, vocabulary})):
            self.blocks.append((slice(start, end), operands.weight[start:end]))
        # The new rows come last, so that their logits overwrite those of the frozen rows.
        if operands.new_ids is not None and operands.new_rows is not None:
            self.blocks.append((operands.new_ids, operands.new_rows))

    def _logits(self, hidden: Tensor) -> Tensor:
        weight = self.operands.weight
        bias = self.operands.bias
        if len(self.blocks) == 1:
            if bias is None:
                return (hidden @ weight.T).float()
            return torch.addmm(bias, hidden, weight.T).float()
        logits = hidden.new_empty(len(hidden), len(weight), dtype=torch.float32)
        for columns, block in self.blocks:
            part = hidden @ block.T if bias is None else torch.addmm(bias[columns], hidden, block.T)
            if isinstance(columns, slice):
                logits[:, columns] = part
            else:
                # Assigning to a slice converts the dtype, but assigning through a tensor of indices does not.
                logits[:, columns] = part.float()
        return logits

    def logits(self, rows: slice) -> Tensor:
        """The model's logits for these rows, in fp32."""
        return self.transform.apply_(self._logits(self.operands.hidden[rows]))

    def _padded_logits(self, hidden: Tensor) -> Tensor:
        """The matmuls' own output, in the run's precision. Its rows are padded, so that each block of it is aligned."""
        vocabulary = len(self.operands.weight)
        bias = self.operands.bias
        padding = -vocabulary % ALIGNMENT[hidden.device.type]
        logits = hidden.new_empty(len(hidden), vocabulary + padding)
        logits[:, vocabulary:].zero_()
        for columns, block in self.blocks:
            if isinstance(columns, Tensor):
                # Scattered columns are not a view, so the matmul cannot write to them directly.
                block_bias = None if bias is None else bias[columns]
                logits[:, columns] = F.linear(hidden, block, block_bias)
            elif bias is None:
                torch.mm(hidden, block.T, out=logits[:, columns])
            else:
                torch.addmm(bias[columns], hidden, block.T, out=logits[:, columns])
        return logits

    def _with_fused_kernel(self, rows: slice, with_gradients: bool) -> Tensor | None:
        targets = self.operands.targets[rows]
        vocabulary = len(self.operands.weight)
        logits = self._padded_logits(self.operands.hidden[rows])
        if self.is_likeliest is not None:  # The transform keeps the logits' order.
            self.is_likeliest[rows] = logits[:, :vocabulary].argmax(-1) == targets
        # The copy starts at an aligned address, which a slice may not.
        column = targets[:, None].clone()
        self.values[rows], logit_grads = softmax.target_logps(
            logits, column, vocabulary, *self.transform, with_gradients
        )
        return logit_grads

    def _with_goal(self, rows: slice, with_gradients: bool) -> Tensor | None:
        cap = self.transform.softcap
        targets = self.operands.targets[rows, None]
        logits = self.logits(rows)
        cap_derivative = None
        if cap and with_gradients:
            # The derivative of cap * tanh(x / cap) is 1 - tanh^2. It is taken before the goal overwrites the logits.
            cap_derivative = (logits / cap).square_().neg_().add_(1)
        if self.is_likeliest is not None:
            self.is_likeliest[rows] = logits.argmax(-1) == targets.squeeze(1)
        self.values[rows] = self.goal(logits, rows, targets, with_gradients)
        if not with_gradients:
            return None
        # The goal has left its gradients in the place of the logits.
        if cap_derivative is not None:
            logits.mul_(cap_derivative)
        return logits

    def compute(self, rows: slice, with_gradients: bool) -> list[Tensor]:
        """Fill in the goal's `values`. Returns each block's logit gradients, [rows, columns]: -d value / d logit."""
        if self.is_fused and self.goal is target_logp:
            logit_grads = self._with_fused_kernel(rows, with_gradients)
        else:
            logit_grads = self._with_goal(rows, with_gradients)
        if logit_grads is None:
            return []
        by_block = []
        # The new rows go first, because their columns are then zeroed for the other blocks.
        for columns, block in reversed(self.blocks):
            by_block.append(logit_grads[:, columns].to(block.dtype))
            if isinstance(columns, Tensor):  # The frozen rows that the new ones stand in for take no part.
                logit_grads.index_fill_(1, columns, 0)
        return by_block[::-1]

    def _allocate_gradients(self, wanted: Sequence[bool]) -> None:
        for index, operand in enumerate(self.operands[:_DIFFERENTIABLE_INPUTS]):
            if operand is not None and wanted[index]:
                self.gradients[index] = torch.empty_like(operand)

    def add_gradients(self, rows: slice, logit_grads: list[Tensor], upstream: Tensor, wanted: Sequence[bool]) -> None:
        """Add one chunk's share to the gradients of the `wanted` operands. `upstream` is [tokens]."""
        is_first = all(gradient is None for gradient in self.gradients)
        if is_first:
            self._allocate_gradients(wanted)
        to_hidden, to_weight, to_bias, to_new_rows = self.gradients
        # This scales the [tokens, hidden] side of each matmul, which is far smaller than the [tokens, vocab] side.
        factor = -self.transform.scale * upstream[rows, None]
        if to_hidden is not None:
            # The generator runs one matmul at a time, and each result is added to the first in place.
            matmuls = (part @ block for part, (_, block) in zip(logit_grads, self.blocks, strict=True))
            to_hidden[rows] = functools.reduce(Tensor.add_, matmuls) * factor
        if to_bias is not None and is_first:
            to_bias.zero_()
        for part, (columns, _) in zip(logit_grads, self.blocks, strict=True):
            to_block = None
            if isinstance(columns, Tensor):
                to_block = to_new_rows
            elif to_weight is not None:
                to_block = to_weight[columns]
            if to_block is not None:
                scaled = (self.operands.hidden[rows] * factor).to(part.dtype)
                # With beta=0 the matmul ignores what the buffer holds, so the buffer need not be zeroed first.
                to_block.addmm_(part.T, scaled, beta=0 if is_first else 1)
            if to_bias is not None:
                to_bias[columns] += (part.T @ factor.to(part.dtype)).squeeze(1)


class _TokenLogProbs(torch.autograd.Function):
    """Each log-prob may get its own gradient, so the backward pass computes the logits again.

    It follows at once and needs a chunk's room anyway, so the last chunk is kept for it at no cost in memory.
    """

    @staticmethod
    def forward(ctx: Any, rules: _Rules, *operands: Tensor) -> Tensor:
        ctx.save_for_backward(*operands)
        ctx.rules = rules
        head = _Chunks(HeadInputs(*operands), rules)
        for rows in head.chunks[:-1]:
            head.compute(rows, with_gradients=False)
        # The backward pass starts with the last chunk, so keeping its logit gradients saves one matmul.
        ctx.kept = []
        if head.chunks:
            ctx.kept.append(head.compute(head.chunks[-1], with_gradients=True))
        return head.values

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        head = _Chunks(HeadInputs(*ctx.saved_tensors), ctx.rules)
        wanted = ctx.needs_input_grad[1:]
        for rows in reversed(head.chunks):
            # A local for the logit gradients would keep one chunk's alive while the next chunk's are computed.
            if ctx.kept:
                head.add_gradients(rows, ctx.kept.pop(), upstream, wanted)
            else:
                head.add_gradients(rows, head.compute(rows, with_gradients=True), upstream, wanted)
        return None, *head.gradients, None, None


class _TotalLogProb(torch.autograd.Function):
    """The gradient of a weighted sum is known up to a factor, so the forward pass computes it: 3 matmuls and not 4."""

    @staticmethod
    def forward(ctx: Any, rules: _Rules, weights: Tensor, *operands: Tensor) -> Tensor:
        head = _Chunks(HeadInputs(*operands), rules)
        wanted = ctx.needs_input_grad[2:]
        for rows in head.chunks:
            head.add_gradients(rows, head.compute(rows, with_gradients=True), weights, wanted)
        ctx.gradients = head.gradients
        return (head.values * weights).sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        ctx.gradients = None  # The graph would otherwise keep a [vocab, hidden] gradient alive.
        for gradient in gradients:
            if gradient is not None:
                gradient.mul_(upstream)
        return None, None, *gradients, None, None


def _without_gradients(head: _Chunks, is_likeliest: Tensor | None) -> Tensor:
    head.is_likeliest = is_likeliest
    for rows in head.chunks:
        head.compute(rows, with_gradients=False)
    return head.values


def lazy_logits(operands: HeadInputs, transform: LogitTransform, chosen: Tensor) -> Callable[[slice], Tensor]:
    """A function from some of the `chosen` rows to their logits."""
    chosen_operands = operands._replace(hidden=operands.hidden[chosen])
    return _Chunks(chosen_operands, _Rules(transform)).logits


def _trained_copy(head: Any) -> Any:
    """For a module that trains in full beside an adapter, peft keeps the original and a copy."""
    if hasattr(head, "modules_to_save"):
        return head.modules_to_save["default"]
    return head


class ChunkedLMHead(nn.Module):
    """Computes the targets' log-probs. It shares the parameters of the model's LM head, as tied weights do.

    It has no submodule with parameters, so ZeRO-3 gathers them once for the whole call, whatever the number of chunks
    on each rank. (Marking it a ZeRO-3 leaf would reduce a tied weight's gradient before the embedding has added to it.)
    """

    def __init__(self, head: Any, transform: LogitTransform) -> None:
        super().__init__()
        self.transform = transform
        self.is_fused = False
        head = _trained_copy(head)
        self.row_ids: Tensor | None = None
        self.rows = None
        self.lora_a = None
        self.lora_b = None
        if tokens := getattr(head, "token_adapter", None):  # These are peft's trainable rows for added tokens.
            self.rows = tokens.trainable_tokens_delta["default"]
            self.row_ids = torch.tensor(tokens.token_indices["default"])
            head = tokens.base_layer
        if hasattr(head, "lora_A"):
            self.lora_a = head.lora_A["default"].weight
            self.lora_b = head.lora_B["default"].weight
            self.lora_scale = head.scaling["default"]
            self.lora_dropout = head.lora_dropout["default"]
            head = head.base_layer
        self.weight = head.weight
        self.bias = head.bias

    @staticmethod
    def fits(head: Any) -> bool:
        """Whether the head is a linear layer, bare or under one of the adapters above."""
        head = _trained_copy(head)
        adapter = getattr(head, "token_adapter", head)
        inner = getattr(adapter, "base_layer", head)
        return type(inner) is nn.Linear and not getattr(head, "lora_variant", None)

    def choose_kernel(self, tokens: int, chooser: Chooser) -> None:
        """Compare the fused cross-entropy with the plain one, on one chunk of this head's vocabulary."""
        like = self.weight.data
        vocabulary = shape_of(self.weight)[0]
        rows = max(2, min(tokens, chunk_tokens(vocabulary, like.device.type)))

        @functools.cache
        def operands() -> HeadInputs:
            # Both kernels have the same matmuls, so a narrow one will do.
            generator = torch.Generator(like.device).manual_seed(0)
            hidden = like.new_empty(rows, _TRIAL_WIDTH).normal_(generator=generator)
            weight = like.new_empty(vocabulary, _TRIAL_WIDTH).normal_(std=0.5, generator=generator)
            targets = torch.randint(vocabulary, (rows,), generator=generator, device=like.device)
            return HeadInputs(hidden, weight, None, None, None, targets)

        def trial(is_fused: bool) -> list[Tensor]:
            head = _Chunks(operands(), _Rules(self.transform, is_fused=is_fused))
            head.compute(slice(0, rows), with_gradients=False)
            without_gradients = head.values.clone()
            logit_grads = head.compute(slice(0, rows), with_gradients=True)
            # Two rows and a matmul stand in for the [rows, vocab] gradients, which are too large to keep for comparing.
            _, weight = head.blocks[0]
            return [without_gradients, head.values, logit_grads[0][:2].clone(), logit_grads[0] @ weight]

        trials = {"pytorch": functools.partial(trial, False), FUSED: functools.partial(trial, True)}
        self.is_fused = chooser.choose("loss head", [rows, vocabulary, self.transform], trials) == FUSED

    def operands(self, hidden: Tensor, targets: Tensor) -> HeadInputs:
        """Under ZeRO-3, this works only within `forward`."""
        weight = self.weight
        rows = self.rows
        if self.row_ids is not None:
            self.row_ids = self.row_ids.to(hidden.device)  # Only the first call copies, and waits for the device.
        if self.lora_a is not None and self.lora_b is not None:
            # h W' + (s h A') B' is one slightly wider matmul, of [h, s h A'] with [W, B].
            hidden = torch.cat([hidden, F.linear(self.lora_dropout(hidden), self.lora_a) * self.lora_scale], dim=1)
            weight = torch.cat([weight, self.lora_b], dim=1)
            if rows is not None:
                rows = torch.cat([rows, self.lora_b[self.row_ids]], dim=1)
        return HeadInputs(hidden.to(weight.dtype), weight, self.bias, rows, self.row_ids, targets)

    def forward(
        self,
        hidden: Tensor,
        targets: Tensor,
        weights: Tensor | None = None,
        is_likeliest: Tensor | None = None,
        goal: Goal | None = target_logp,
    ) -> Tensor | HeadInputs:
        """The goal's value for each target, or with `weights` only their weighted sum.

        A pass without gradients fills `is_likeliest`, [targets], with whether each target has the highest logit.
        Without a goal, it returns what `lazy_logits` needs. Those tensors keep the gathered weights alive.
        """
        operands = self.operands(hidden, targets)
        if goal is None:
            detached: list[Any] = [None if operand is None else operand.detach() for operand in operands]
            return HeadInputs(*detached)
        rules = _Rules(self.transform, goal, self.is_fused)
        if not torch.is_grad_enabled():
            logps = _without_gradients(_Chunks(operands, rules), is_likeliest)
        elif weights is not None and operands.weight.dtype != torch.float16:
            # fp16 is left out because its gradients need the loss scale, which only the backward pass is given.
            return _TotalLogProb.apply(rules, weights, *operands)
        else:
            logps = _TokenLogProbs.apply(rules, *operands)
        if weights is None:
            return logps
        return (logps * weights).sum()
