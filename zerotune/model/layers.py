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
    in_layers: set[int] = set()
    for layer in layers:
        in_layers.update(map(id, layer.parameters()))
    outside_layers = [parameter for parameter in model.parameters() if id(parameter) not in in_layers]
    current_layer = contextlib.ExitStack()

    def gather_layer(layer: nn.Module, _: object) -> None:
        # The previous layer is released before the all-gather, so a rank never holds more than one whole layer.
        current_layer.close()
        current_layer.enter_context(gathered(layer.parameters()))

    with contextlib.ExitStack() as stack:
        # There is no engine yet whose hooks would gather the embeddings, the final norm and the head.
        stack.enter_context(gathered(outside_layers))
        stack.enter_context(current_layer)
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(gather_layer))
        yield


@contextlib.contextmanager
def undisturbed(model: nn.Module, device: torch.device) -> Iterator[None]:
    """In this block the model runs without dropout or gradients, and leaves the random state as it is."""
    model.eval()
    cuda_devices = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(cuda_devices), torch.no_grad(), _runnable(model):
        torch.manual_seed(0)
        yield
