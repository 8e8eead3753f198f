"""Fuse the elementwise work of a Llama-like layer with `torch.compile`: RMS norm, rotary embedding and the MLP's gate.

Only these three pure functions are compiled, with the token count dynamic, so ZeRO-3's hooks stay outside the graphs
and a new length compiles nothing. Each replaces the model's own code only after giving its result and gradients.
"""

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zerotune import console
from zerotune.distributed import patches
from zerotune.distributed.parameters import shape_of
from zerotune.errors import first_line
from zerotune.model.skeleton import decoder_layers

Kernel = Callable[..., Any]


def _fused(token_dims: Sequence[int | None]) -> Callable[[Kernel], Kernel]:
    """`token_dims` gives, for each tensor argument, the dimension that changes from one micro-batch to the next."""

    def decorate(function: Kernel) -> Kernel:
        # On a GPU, the mixed-order reduction would compile a norm's backward pass again at certain token counts.
        compiled = functools.cache(lambda: torch.compile(function, options={"triton.mix_order_reduction": False}))

        @functools.wraps(function)
        def call(*args: Tensor) -> object:
            sized = [(arg, dim) for arg, dim in zip(args, token_dims, strict=False) if dim is not None]
            # Generating, one token at a time and in batches, would compile a graph for each special size.
            if args[0].shape[0] != 1 or any(arg.shape[dim] < 2 for arg, dim in sized):
                return function(*args)
            for arg, dim in sized:
                torch._dynamo.maybe_mark_dynamic(arg, dim)
            # A graph for each width, with and without gradients. One graph for all widths could replace, in a layer's
            # recomputation, the graph that its forward pass ran, and save other tensors.
            with torch._dynamo.config.patch(recompile_limit=32, automatic_dynamic_shapes=False):
                return compiled()(*args)

        return call

    return decorate


@_fused([1, None])
def rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMS normalisation, computed in fp32."""
    wide = hidden.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(hidden.dtype)


@_fused([1, 1])
def gate(gates: Tensor, values: Tensor) -> Tensor:
    """The SwiGLU activation."""
    return F.silu(gates) * values


@_fused([2, 2, 1, 1])
def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Apply rotary position embeddings to the queries and the keys."""

    def turned(heads: Tensor) -> Tensor:
        first, second = heads.chunk(2, dim=-1)
        return heads * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]

    return turned(query), turned(key)


def _norm_forward(norm: Any, hidden: Tensor) -> Tensor:
    # A view, so that the graph is not tied to a parameter whose storage ZeRO-3 swaps.
    return rms_norm(hidden, norm.weight.view(-1), norm.variance_epsilon)


def _mlp_forward(mlp: Any, hidden: Tensor) -> Tensor:
    return mlp.down_proj(gate(mlp.gate_proj(hidden), mlp.up_proj(hidden)))


class _Fuser:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.generator = torch.Generator().manual_seed(0)

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device, self.dtype).requires_grad_()

    def agree(self, ours: Kernel, theirs: Kernel, inputs: list[Tensor]) -> bool:
        def results(function: Kernel) -> list[Tensor]:
            outputs = function(*inputs)
            flat = torch.cat([tensor.flatten() for tensor in (outputs if isinstance(outputs, tuple) else [outputs])])
            return [
                flat,
                *torch.autograd.grad(flat, [tensor for tensor in inputs if tensor.requires_grad], flat.detach().cos()),
            ]

        try:
            expected = results(theirs)
        except (TypeError, RuntimeError, AttributeError):  # The model's function does something else.
            return False
        tolerance = 1e-4 if self.dtype == torch.float32 else 0.03
        pairs = zip(results(ours), expected, strict=True)
        return all(a.shape == b.shape and (a - b).float().norm() <= tolerance * b.float().norm() for a, b in pairs)

    def norm_agrees(self, norm: Any) -> bool:
        width = shape_of(norm.weight)[-1]
        stand_in = copy.copy(norm)  # It gets a weight of its own, because the real one may be sharded.
        stand_in._parameters = {"weight": nn.Parameter(self.random(width))}
        own = functools.partial(type(norm).forward, stand_in)
        return self.agree(functools.partial(_norm_forward, stand_in), own, [self.random(1, 7, width)])

    def mlp_agrees(self, mlp: Any) -> bool:
        stand_in = copy.copy(mlp)
        stand_in._modules = {
            **mlp._modules,
            "gate_proj": nn.Hardswish(),
            "up_proj": nn.Tanh(),
            "down_proj": nn.Softsign(),
        }
        own = functools.partial(type(mlp).forward, stand_in)
        return self.agree(functools.partial(_mlp_forward, stand_in), own, [self.random(1, 7, mlp.up_proj.out_features)])

    def rotary_agrees(self, own: Kernel) -> bool:
        heads = [self.random(1, 7, count, 64).transpose(1, 2) for count in (4, 2)]
        return self.agree(rotate, own, [*heads, *(self.random(1, 7, 64).detach() for _ in range(2))])


def _rotary(own: Kernel, *args: Tensor, **kwargs: object) -> object:
    plain = len(args) == 4 and not kwargs and args[0].dim() == 4 and args[2].dim() == 3
    return rotate(*args) if plain and args[0].shape[-1] == args[2].shape[-1] else own(*args, **kwargs)


def _has_one_input(module: nn.Module) -> bool:
    """An optional second input, such as a norm's gate, would be missed by comparing the results for one."""
    return len(inspect.signature(type(module).forward).parameters) == 2


def is_norm(module: nn.Module) -> bool:
    """Whether the module looks like Llama's RMS norm."""
    return hasattr(module, "variance_epsilon") and list(module._parameters) == ["weight"] and _has_one_input(module)


def is_gated_mlp(module: nn.Module) -> bool:
    """Whether the module looks like Llama's MLP."""
    children = dict(module.named_children())
    return (
        children.keys() == {"gate_proj", "up_proj", "down_proj", "act_fn"}
        and "silu" in type(children["act_fn"]).__name__.lower()
        and _has_one_input(module)
    )


def fuse(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Use the fused kernels wherever they agree with the model's own code. If one fails to compile, none is used."""
    fuser, layers = _Fuser(device, dtype), decoder_layers(model)
    modules = [module for layer in layers for module in layer.modules() if is_norm(module) or is_gated_mlp(module)]
    modeling = sys.modules[type(layers[0]).__module__]
    own_rotary = getattr(modeling, "apply_rotary_pos_emb", None)
    try:
        agreeing = {
            kind
            for kind, module in {type(module): module for module in reversed(modules)}.items()
            if (fuser.norm_agrees if is_norm(module) else fuser.mlp_agrees)(module)
        }
        fuses_rotary = own_rotary is not None and fuser.rotary_agrees(own_rotary)
    except Exception as error:
        console.notice(
            "the fused kernels do not compile here, so the model's slower ones run (--kernels off): "
            f"{first_line(error)}"
        )
        return
    for module in modules:
        if type(module) in agreeing:
            patches.replace_forward(module, _norm_forward if is_norm(module) else _mlp_forward, module)
    if own_rotary and fuses_rotary:
        patches.use_rotary_embedding(modeling, functools.partial(_rotary, own_rotary))
    names = sorted(kind.__name__ for kind in agreeing) + ["apply_rotary_pos_emb"] * fuses_rotary
    console.say(f"Fused kernels: {', '.join(names) or 'none, as this model has layers of another kind'}")
