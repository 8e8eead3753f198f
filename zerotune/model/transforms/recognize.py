"""Recognize norms, activations and rotary embeddings by what they compute, whatever the family calls them.

Each is run on a few random numbers in fp32, on the host, and compared with the kernels' formulas.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from zerotune.distributed.parameters import shape_of
from zerotune.kernels import elementwise
from zerotune.kernels.elementwise import Activation, NormKind


def _random(*shape: int, seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu")


def _gives(function: Callable[[], object], expected: Sequence[Tensor]) -> bool:
    """Whether the function runs, and returns these tensors up to rounding."""
    try:
        result = function()
    except (TypeError, ValueError, RuntimeError, AttributeError, IndexError):  # It expects something else.
        return False
    results = result if isinstance(result, tuple) else (result,)
    if len(results) != len(expected):
        return False
    for theirs, ours in zip(results, expected, strict=True):
        if not isinstance(theirs, Tensor) or theirs.shape != ours.shape:
            return False
        if not torch.allclose(theirs, ours, rtol=1e-5, atol=1e-5):
            return False
    return True


def norm_kind(module: Any, width: int, is_gated: bool) -> NormKind | None:
    """The module's constants, if it is an RMSNorm over this width. A gated one multiplies by SiLU of a second input."""
    eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    shapes = {name: shape_of(parameter) for name, parameter in module.named_parameters()}
    if not isinstance(eps, float) or shapes not in ({}, {"weight": (width,)}):
        return None
    if not shapes and getattr(module, "weight", None) is not None:  # Its weight is a buffer.
        return None
    # The stand-in gets a weight of its own, because the real one may be sharded, or all ones.
    stand_in = copy.copy(module)
    if shapes:
        weight = _random(width, seed=0)
        stand_in._parameters = {"weight": weight}
    else:
        weight = None
        stand_in._parameters = dict(module._parameters)
    # The smallest row shows the epsilon, and the largest any clamping.
    hidden = _random(1, 3, width, seed=1) * torch.tensor([[eps**0.5], [1.0], [1e4]], device="cpu")
    gates = 3 * _random(1, 3, width, seed=2)
    inputs = (hidden, gates) if is_gated else (hidden,)

    for offset in (0.0, 1.0):
        kind = NormKind(eps, offset)
        if is_gated:
            expected = elementwise.gated_norm_formula(hidden, gates, weight, kind)
        else:
            expected = (elementwise.normalized(hidden, weight, kind),)
        if _gives(functools.partial(type(module).forward, stand_in, *inputs), expected):
            return kind
    return None


def activation(module: nn.Module) -> Activation | None:
    """The kernels' function that the module computes, if there is one."""
    if list(module.parameters()):
        return None
    # The two extremes show any clamping.
    values = torch.cat([torch.linspace(-6, 6, 49, device="cpu"), torch.tensor([-1e4, 1e4], device="cpu")])
    for function in elementwise.ACTIVATIONS:
        # The module gets a copy, since it may work in place.
        if _gives(lambda: type(module).forward(module, values.clone()), [function(values)]):
            return function
    return None


@functools.cache
def _is_plain_rotary(original: Callable[..., object], shapes: tuple[torch.Size, ...], heads_dim: int | None) -> bool:
    inputs = [_random(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    *heads, cos, sin = inputs
    has_heads_first = heads_dim != 2
    expected = []
    for tensor in heads:
        by_token = tensor.transpose(1, 2) if has_heads_first else tensor  # [1, tokens, heads, size]
        if by_token.shape[1] != cos.shape[1] or by_token.shape[-1] < cos.shape[-1]:
            return False
        rotated = elementwise.rotated(by_token[0], cos[0], sin[0])[None]
        if has_heads_first:
            rotated = rotated.transpose(1, 2)
        expected.append(rotated)
    keywords = {}
    if heads_dim is not None:
        keywords["unsqueeze_dim"] = heads_dim
    return _gives(lambda: original(*heads, cos, sin, **keywords), expected)


def is_plain_rotary(original: Callable[..., object], args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether this call of a model's `apply_rotary_pos_emb` rotates the two halves of one or two tensors' heads."""
    heads_dim = kwargs.get("unsqueeze_dim")
    if not all(isinstance(value, Tensor) for value in args):
        return False
    # The kernel takes one or two tensors of heads, and then the [batch, tokens, rotated size] cosines and sines.
    dimensions = [value.dim() for value in args]
    if dimensions not in ([4, 3, 3], [4, 4, 3, 3]) or kwargs.keys() - {"unsqueeze_dim"}:
        return False
    *_, cos, sin = args
    if heads_dim not in (None, 1, 2) or sin.shape != cos.shape or sin.shape[-1] % 2:
        return False
    shapes_of_one_row = tuple(value[:1].shape for value in args)
    return _is_plain_rotary(original, shapes_of_one_row, heads_dim)
