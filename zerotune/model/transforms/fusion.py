"""Put the fused kernels into a layer, whose own `forward` still runs.

A kernel that spans several modules is reached in one of two ways:

- The first module computes the later ones' outputs too, and keeps them for their calls. Query, key and value do this.
- The first module returns its input in a small deferred object, and the operation that follows runs the kernel. An
  activation waits for its multiplication in this way. Any other use of such an object raises an error.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from zerotune.distributed import patches
from zerotune.kernels import elementwise
from zerotune.kernels.elementwise import NO_NORM, Activation, Norm, NormKind
from zerotune.kernels.linear import project
from zerotune.model import layer_pass
from zerotune.model.layer_pass import LayerPass
from zerotune.model.transforms.linear import projection_of
from zerotune.model.transforms.wiring import ROTARY, Wiring, modeling_file

Forward = Callable[..., Any]
LINEAR = "fused-linear"
ELEMENTWISE = "fused-layers"


@dataclass
class Switches:
    """Which kernels the layers of one model use. With none, they run only their own code."""

    kernels: frozenset[str] = frozenset()


def _elementwise_pass() -> LayerPass | None:
    running = layer_pass.current()
    if running and running.fuses_elementwise:
        return running
    return None


def _read_norm(module: nn.Module, kind: NormKind) -> Norm:
    return Norm(getattr(module, "weight", None), kind)


def _linear(module: nn.Module, group: Sequence[nn.Module], original: Forward, hidden: Tensor) -> Tensor:
    running = layer_pass.current()
    if not (running and running.fuses_linear):
        return original(hidden)
    precomputed = running.take(module, hidden)
    if precomputed is not None:
        return precomputed
    # The first module computes the whole group. A later one gets here only if nothing was kept for this input.
    members = group if module is group[0] else [module]
    outputs = project(hidden, [projection_of(member) for member in members])
    for member, output in zip(members[1:], outputs[1:], strict=True):
        running.keep(member, hidden, output)
    return outputs[0]


@dataclass(frozen=True)
class _DeferredActivation:
    gates: Tensor
    activation: Activation

    def __mul__(self, values: Tensor) -> Tensor:
        return elementwise.gate(self.gates, values, self.activation)

    __rmul__ = __mul__


def _activation(activation: Activation, original: Forward, gates: Tensor) -> object:
    if _elementwise_pass():
        return _DeferredActivation(gates, activation)
    return original(gates)


@dataclass(frozen=True)
class _DeferredQKNorm:
    heads: Tensor
    norm: Norm

    def transpose(self, first: int, second: int) -> "_DeferredQKNorm":
        return replace(self, heads=self.heads.transpose(first, second))


def _rotated(value: Tensor | _DeferredQKNorm, cos: Tensor, sin: Tensor, has_heads_first: bool) -> Tensor:
    """A query or a key after its QK norm, if that was deferred, and its rotary embedding."""
    if not isinstance(value, _DeferredQKNorm):
        value = _DeferredQKNorm(value, NO_NORM)
    if not has_heads_first:
        return elementwise.norm_and_rotate(value.heads, cos, sin, value.norm)
    # The kernel takes tokens first, which is how the projections and our attention lay the heads out in memory.
    heads = value.heads.transpose(1, 2)  # [batch, tokens, heads, size]
    return elementwise.norm_and_rotate(heads, cos, sin, value.norm).transpose(1, 2)


def _rotary(original: Forward, *args: Any, **kwargs: Any) -> object:
    running = _elementwise_pass()
    if not (running and running.fuses_rotary):
        return original(*args, **kwargs)
    # Families pass either the query and the key together, or one of them at a time.
    *inputs, cos, sin = args
    has_heads_first = kwargs.get("unsqueeze_dim", 1) == 1
    results = [_rotated(value, cos, sin, has_heads_first) for value in inputs]
    if len(results) > 1:
        return tuple(results)
    return results[0]


@dataclass(frozen=True)
class _DeferredBranch:
    """What attention or an MLP adds to the residual stream. In Gemma it passes through a norm of its own first."""

    values: Tensor
    norm: Norm
    next_norm: nn.Module | None
    wiring: Wiring
    running: LayerPass

    def __add__(self, residual: Tensor) -> Tensor:
        if self.next_norm is None:
            return elementwise.add_and_norm(residual, self.values, self.norm, NO_NORM)[0]
        next_norm = _read_norm(self.next_norm, self.wiring.norms[self.next_norm])
        total, normed = elementwise.add_and_norm(residual, self.values, self.norm, next_norm)
        self.running.keep(self.next_norm, total, normed)
        return total

    __radd__ = __add__


def _branch(module: nn.Module, wiring: Wiring, original: Forward, *args: Any, **kwargs: Any) -> object:
    result = original(*args, **kwargs)
    running = _elementwise_pass()
    if not running:
        return result
    next_norm = wiring.branches[module]
    if type(result) is tuple:  # Attention weights or router logits may follow the output.
        return _DeferredBranch(result[0], NO_NORM, next_norm, wiring, running), *result[1:]
    return _DeferredBranch(result, NO_NORM, next_norm, wiring, running)


def _norm(module: nn.Module, wiring: Wiring, original: Forward, *args: Any, **kwargs: Any) -> object:
    running = _elementwise_pass()
    if not running or len(args) != 1 or kwargs:
        return original(*args, **kwargs)
    hidden = args[0]
    precomputed = running.take(module, hidden)
    if precomputed is not None:
        return precomputed
    norm = _read_norm(module, wiring.norms[module])
    if module in wiring.qk_norms:
        return _DeferredQKNorm(hidden, norm)
    if module in wiring.branches:
        return _DeferredBranch(hidden, norm, wiring.branches[module], wiring, running)
    return elementwise.rms_norm(hidden, norm)


def _gated_norm(module: nn.Module, kind: NormKind, original: Forward, *args: Any, **kwargs: Any) -> object:
    if not _elementwise_pass() or len(args) != 2 or kwargs:
        return original(*args, **kwargs)
    return elementwise.gated_norm(args[0], args[1], _read_norm(module, kind))


def _layer(wiring: Wiring, switches: Switches, original: Forward, *args: Any, **kwargs: Any) -> object:
    if layer_pass.is_unfused():
        return original(*args, **kwargs)
    running = LayerPass(LINEAR in switches.kernels, ELEMENTWISE in switches.kernels, wiring.has_rotary)
    if running.fuses_elementwise and wiring.first_norm is not None:
        # The first norm runs ahead of the layer, so that one backward kernel also adds the residual stream's gradient.
        norm = _read_norm(wiring.first_norm, wiring.norms[wiring.first_norm])
        residual, normed = elementwise.fork_and_norm(args[0], norm)
        running.keep(wiring.first_norm, residual, normed)
        args = (residual, *args[1:])
    with layer_pass.running(running):
        return original(*args, **kwargs)


def install(layer: nn.Module, wiring: Wiring, switches: Switches) -> None:
    """Wrap the layer and its modules. Each runs its own code for as long as its switch is off."""
    for group in wiring.linear_groups:
        for module in group:
            patches.wrap_forward(module, _linear, module, group)
    for module, activation in wiring.gates.items():
        patches.wrap_forward(module, _activation, activation)
    for module in wiring.norms:
        patches.wrap_forward(module, _norm, module, wiring)
    for module, kind in wiring.gated_norms.items():
        patches.wrap_forward(module, _gated_norm, module, kind)
    # A branch that is a norm is deferred by `_norm` already.
    for module in wiring.branches.keys() - wiring.norms.keys():
        patches.wrap_forward(module, _branch, module, wiring)
    if wiring.has_rotary:
        patches.wrap_function(modeling_file(layer), ROTARY, _rotary)
    patches.wrap_forward(layer, _layer, wiring, switches)
