"""The state of one pass through one decoder layer, which the fused modules inside it share.

Outside such a pass, every module runs its own code.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")


class _Ahead(NamedTuple):
    """A module's output, and the call that it is valid for."""

    input: Tensor
    input_version: int
    has_gradients: bool
    output: Tensor


@dataclass
class LayerPass:
    """Which kernels this pass uses, and the outputs that they have computed ahead of their modules' calls."""

    fuses_linear: bool
    fuses_elementwise: bool
    fuses_rotary: bool
    _ahead: dict[nn.Module, _Ahead] = field(default_factory=dict)

    def keep(self, module: nn.Module, input: Tensor, output: Tensor) -> None:
        """Keep what the module would return for this input."""
        self._ahead[module] = _Ahead(input, input._version, torch.is_grad_enabled(), output)

    def take(self, module: nn.Module, input: Tensor) -> Tensor | None:
        """The output that was kept for the module, but only if this is the very call that it was computed for."""
        ahead = self._ahead.pop(module, None)
        if ahead is None or ahead.input is not input:
            return None
        # PyTorch raises a tensor's version at each in-place change, after which the kept output would be stale.
        if ahead.input_version != input._version or ahead.has_gradients != torch.is_grad_enabled():
            return None
        return ahead.output


_current: ContextVar[LayerPass | None] = ContextVar("layer_pass", default=None)
_is_unfused: ContextVar[bool] = ContextVar("is_unfused", default=False)


@contextlib.contextmanager
def _set(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def current() -> LayerPass | None:
    """The pass that is running, or None if modules are to run their own code."""
    return _current.get()


def running(layer_pass: LayerPass | None) -> contextlib.AbstractContextManager[None]:
    """Wraps a layer's forward."""
    return _set(_current, layer_pass)


def is_unfused() -> bool:
    """Whether this is within `unfused`."""
    return _is_unfused.get()


@contextlib.contextmanager
def unfused() -> Iterator[None]:
    """In this block, all modules run their own code."""
    with _set(_is_unfused, True), _set(_current, None):
        yield
