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
    return running if running and running.fuses_elementwise else None


def _read_norm(module: nn.Module, kind: NormKind) -> Norm:
    return Norm(getattr(module, "weight", None), kind)


def _linear(module: nn.Module, group: Sequence[nn.Module], own: Forward, hidden: Tensor) -> Tensor:
    running = layer_pass.current()
    if not (running and running.fuses_linear):
        return own(hidden)
    if (ahead := running.take(module, hidden)) is not None:
        return ahead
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


def _activation(activation: Activation, own: Forward, gates: Tensor) -> object:
    return _DeferredActivation(gates, activation) if _elementwise_pass() else own(gates)


@dataclass(frozen=True)
class _DeferredQKNorm:
    heads: Tensor
    norm: Norm

    def transpose(self, first: int, second: int) -> "_DeferredQKNorm":
        return replace(self, heads=self.heads.transpose(first, second))


def _rotary(own: Forward, *args: Any, **kwargs: Any) -> object:
    running = _elementwise_pass()
    if not (running and running.fuses_rotary):
        return own(*args, **kwargs)
    *inputs, cos, sin = args
    has_heads_first = kwargs.get("unsqueeze_dim", 1) == 1
    results = []
    for value in inputs:
        deferred = value if isinstance(value, _DeferredQKNorm) else _DeferredQKNorm(value, NO_NORM)
        # The kernel takes tokens first, which is how the projections and our attention lay the heads out in memory.
        heads = deferred.heads.transpose(1, 2) if has_heads_first else deferred.heads
        rotated = elementwise.norm_and_rotate(heads, cos, sin, deferred.norm)
        results.append(rotated.transpose(1, 2) if has_heads_first else rotated)
    return tuple(results) if len(results) > 1 else results[0]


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


def _branch(module: nn.Module, wiring: Wiring, own: Forward, *args: Any, **kwargs: Any) -> object:
    result = own(*args, **kwargs)
    if not (running := _elementwise_pass()):
        return result
    values = result[0] if type(result) is tuple else result
    deferred = _DeferredBranch(values, NO_NORM, wiring.branches[module], wiring, running)
    return (deferred, *result[1:]) if type(result) is tuple else deferred


def _norm(module: nn.Module, wiring: Wiring, own: Forward, *args: Any, **kwargs: Any) -> object:
    running = _elementwise_pass()
    if not running or len(args) != 1 or kwargs:
        return own(*args, **kwargs)
    hidden = args[0]
    if (ahead := running.take(module, hidden)) is not None:
        return ahead
    norm = _read_norm(module, wiring.norms[module])
    if module in wiring.qk_norms:
        return _DeferredQKNorm(hidden, norm)
    if module in wiring.branches:
        return _DeferredBranch(hidden, norm, wiring.branches[module], wiring, running)
    return elementwise.rms_norm(hidden, norm)


def _gated_norm(module: nn.Module, kind: NormKind, own: Forward, *args: Any, **kwargs: Any) -> object:
    if not _elementwise_pass() or len(args) != 2 or kwargs:
        return own(*args, **kwargs)
    return elementwise.gated_norm(args[0], args[1], _read_norm(module, kind))


def _layer(wiring: Wiring, switches: Switches, own: Forward, *args: Any, **kwargs: Any) -> object:
    if layer_pass.is_unfused():
        return own(*args, **kwargs)
    running = LayerPass(LINEAR in switches.kernels, ELEMENTWISE in switches.kernels, wiring.has_rotary)
    if running.fuses_elementwise and wiring.first_norm is not None:
        norm = _read_norm(wiring.first_norm, wiring.norms[wiring.first_norm])
        residual, normed = elementwise.fork_and_norm(args[0], norm)
        running.keep(wiring.first_norm, residual, normed)
        args = (residual, *args[1:])
    with layer_pass.running(running):
        return own(*args, **kwargs)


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
    for module in wiring.branches.keys() - wiring.norms.keys():
        patches.wrap_forward(module, _branch, module, wiring)
    if wiring.has_rotary:
        patches.wrap_function(modeling_file(layer), ROTARY, _rotary)
    patches.wrap_forward(layer, _layer, wiring, switches)
