"""The work between a decoder layer's matmuls: norms, residual additions, rotary embeddings and gates.

Each public function is one kernel in the forward pass and one in the backward pass. It computes in fp32, and rounds
once. The private functions are the formulas, on tensors whose first dimension counts tokens.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zerotune.kernels.compiled import run_backward, run_compiled, run_fused

Activation = Callable[[Tensor], Tensor]


def _silu(values: Tensor) -> Tensor:
    return F.silu(values)


def _tanh_gelu(values: Tensor) -> Tensor:
    return F.gelu(values, approximate="tanh")


def _gelu(values: Tensor) -> Tensor:
    return F.gelu(values)


ACTIVATIONS: tuple[Activation, ...] = (_silu, _tanh_gelu, _gelu)


class NormKind(NamedTuple):
    """The constants of an RMSNorm."""

    eps: float
    offset: float
    """It is added to the weight: 1 in Gemma 2 and 3 and in Qwen3.5, and 0 in Llama."""


class Norm(NamedTuple):
    """An RMSNorm over the last dimension."""

    weight: Tensor | None
    kind: NormKind | None


NO_NORM = Norm(None, None)


def normalized(hidden: Tensor, weight: Tensor | None, kind: NormKind | None) -> Tensor:
    """The formula of RMSNorm, in fp32. Without a `kind`, it only changes the dtype."""
    hidden = hidden.float()
    if kind is None:
        return hidden
    hidden = hidden * torch.rsqrt(hidden.square().mean(-1, keepdim=True) + kind.eps)
    if weight is None:
        return hidden
    return hidden * (weight.float() + kind.offset)


def rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The formula of rotary embeddings, for [tokens, heads, size] and [tokens, rotated size] tensors."""
    unrotated = heads.shape[-1] - cos.shape[-1]
    if unrotated > 0:  # With partial rotary embeddings, the end of each head passes through unchanged.
        heads, rest = heads.split([cos.shape[-1], unrotated], dim=-1)
        return torch.cat([rotated(heads, cos, sin), rest], dim=-1)
    first, second = heads.chunk(2, dim=-1)
    return heads * cos[:, None].float() + torch.cat([-second, first], dim=-1) * sin[:, None].float()


def _rows(tensor: Tensor) -> Tensor:
    """[..., width] -> [rows, width]. Only the first dimension of a compiled function's input may vary."""
    return tensor.flatten(0, -2)


def _norm(hidden: Tensor, weight: Tensor | None, kind: NormKind) -> tuple[Tensor]:
    return (normalized(hidden, weight, kind).to(hidden.dtype),)


def rms_norm(hidden: Tensor, norm: Norm) -> Tensor:
    """RMSNorm on its own."""
    (result,) = run_fused(_norm, _rows(hidden), *norm)
    return result.view(hidden.shape)


def _fork(hidden: Tensor, weight: Tensor | None, kind: NormKind) -> tuple[Tensor, Tensor]:
    return hidden, normalized(hidden, weight, kind).to(hidden.dtype)


def fork_and_norm(hidden: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """The residual stream and its norm. Returning both lets the backward kernel add their two gradients itself."""
    residual, normed = run_fused(_fork, _rows(hidden), *norm)
    return residual.view(hidden.shape), normed.view(hidden.shape)


def _add(
    residual: Tensor,
    branch: Tensor,
    branch_weight: Tensor | None,
    branch_kind: NormKind | None,
    next_weight: Tensor | None,
    next_kind: NormKind | None,
) -> tuple[Tensor, ...]:
    total = residual.float() + normalized(branch, branch_weight, branch_kind)
    if next_kind is None:
        return (total.to(residual.dtype),)
    return total.to(residual.dtype), normalized(total, next_weight, next_kind).to(residual.dtype)


class _AddThenNorm(torch.autograd.Function):
    """If the branch has no norm of its own, the backward pass needs only the sum, and both terms get one gradient."""

    @staticmethod
    def forward(
        ctx: Any, residual: Tensor, branch: Tensor, weight: Tensor | None, kind: NormKind
    ) -> tuple[Tensor, Tensor]:
        total, normed = run_compiled(_add, residual, branch, *NO_NORM, weight, kind)
        ctx.kind = kind
        ctx.save_for_backward(total, weight)
        return total, normed

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        # From the sum on, this is `_fork`, whose inputs are the sum, the weight and the constants.
        wanted = (True, ctx.needs_input_grad[2], False)
        to_total, to_weight, _ = run_backward(_fork, [*ctx.saved_tensors, ctx.kind], wanted, upstream)
        return to_total, to_total, to_weight, None


def add_and_norm(residual: Tensor, branch: Tensor, branch_norm: Norm, next_norm: Norm) -> list[Tensor]:
    """`residual + branch_norm(branch)` and, if there is a `next_norm`, also that norm of the sum.

    At least one of the two norms must be given.
    """
    terms = (_rows(residual), _rows(branch))
    if branch_norm.kind is None:
        results = _AddThenNorm.apply(*terms, *next_norm)
    else:
        results = run_fused(_add, *terms, *branch_norm, *next_norm)
    return [result.view(residual.shape) for result in results]


def _gate(gates: Tensor, values: Tensor, activation: Activation) -> tuple[Tensor]:
    return ((activation(gates.float()) * values.float()).to(values.dtype),)


def gate(gates: Tensor, values: Tensor, activation: Activation) -> Tensor:
    """`activation(gates) * values`, as in SwiGLU and GeGLU."""
    (result,) = run_fused(_gate, _rows(gates), _rows(values), activation)
    return result.view(values.shape)


def gated_norm_formula(hidden: Tensor, gates: Tensor, weight: Tensor | None, kind: NormKind) -> tuple[Tensor]:
    """The norm at the end of a gated delta net."""
    return ((normalized(hidden, weight, kind) * F.silu(gates.float())).to(hidden.dtype),)


def gated_norm(hidden: Tensor, gates: Tensor, norm: Norm) -> Tensor:
    """`norm(hidden) * silu(gates)`"""
    (result,) = run_fused(gated_norm_formula, _rows(hidden), _rows(gates), *norm)
    return result.view(hidden.shape)


def _norm_and_rotate(
    heads: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, kind: NormKind | None
) -> tuple[Tensor]:
    return (rotated(normalized(heads, weight, kind), cos, sin).to(heads.dtype),)


def _rotate_back(upstream: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The transpose of a rotation is the rotation by the opposite angle."""
    first, second = sin.chunk(2, dim=-1)
    return rotated(upstream.float(), cos, -torch.cat([second, first], dim=-1)).to(upstream.dtype)


class _Rotate(torch.autograd.Function):
    """Without a norm the function is linear, so the backward pass does not need the heads."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return run_compiled(_norm_and_rotate, heads, cos, sin, *NO_NORM)[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return run_compiled(_rotate_back, upstream, *ctx.saved_tensors), None, None


def norm_and_rotate(heads: Tensor, cos: Tensor, sin: Tensor, norm: Norm) -> Tensor:
    """A QK norm, if there is one, and then rotary embeddings.

    `heads` is [batch, tokens, heads, size]. `cos` and `sin` are [batch or 1, tokens, rotated size].
    """
    batch_size = len(heads)
    cos = _rows(cos.expand(batch_size, -1, -1))  # [batch x tokens, rotated size]
    sin = _rows(sin.expand(batch_size, -1, -1))
    if norm.kind is None and not (cos.requires_grad or sin.requires_grad):
        result = _Rotate.apply(heads.flatten(0, 1), cos, sin)
    else:
        (result,) = run_fused(_norm_and_rotate, heads.flatten(0, 1), cos, sin, *norm)
    return result.view(heads.shape)
