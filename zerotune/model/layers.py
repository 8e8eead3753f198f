"""Run a model at start-up, before it has an engine."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from zerotune.distributed.parameters import gathered
from zerotune.model.structure.skeleton import decoder_layers


@contextlib.contextmanager
def _runnable(model: nn.Module) -> Iterator[None]:
    """Let a sharded model run, a layer at a time. An exception leaves nothing gathered."""
    layers = decoder_layers(model)
    inside = {id(parameter) for layer in layers for parameter in layer.parameters()}
    current = contextlib.ExitStack()

    def enter(layer: nn.Module, _: object) -> None:
        current.close()
        current.enter_context(gathered(layer.parameters()))

    with contextlib.ExitStack() as stack:
        stack.enter_context(gathered(tensor for tensor in model.parameters() if id(tensor) not in inside))
        stack.enter_context(current)
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(enter))
        yield


@contextlib.contextmanager
def undisturbed(model: nn.Module, device: torch.device) -> Iterator[None]:
    """In this block the model runs without dropout or gradients, and leaves the random state as it is."""
    model.eval()
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.no_grad(), _runnable(model):
        torch.manual_seed(0)
        yield
