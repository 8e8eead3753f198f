"""Keep the inputs of checkpointed layers in pinned host memory, between the forward and the backward pass.

The copies run on a stream of their own. A layer's input goes to the host while that layer computes, and comes back
while the layer after it runs its backward pass. So the device holds two inputs at a time, and rarely waits for one.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from zerotune.distributed import patches
from zerotune.model.structure.skeleton import decoder_layers

BLOCK_BYTES = 1 << 26
"""PyTorch rounds pinned memory up to a power of two. Blocks of one such size waste little, and suit every row."""


def new_block(device: torch.device) -> Tensor:
    """Host memory that this device can copy to and from asynchronously."""
    return torch.empty(BLOCK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")


def _in_blocks(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.view(-1).view(torch.uint8).split(BLOCK_BYTES)


class _Link:
    """The copies between one device and the host. On a CPU, whose streams do nothing, they are synchronous."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.streams = torch.get_device_module(device)
        self.side = self.streams.Stream()
        # Only the side stream touches a block, and it works in order, so a free block can be reused without waiting.
        self.free: list[Tensor] = []

    def _copy(self, targets: list[Tensor], sources: list[Tensor]) -> Any:
        """Returns the event that marks the end."""
        # The main stream may still be writing the source, or reading what had the target's memory before.
        self.side.wait_stream(self.streams.current_stream())
        with self.streams.stream(self.side):
            for target, source in zip(targets, sources, strict=True):
                size = min(len(target), len(source))
                target[:size].copy_(source[:size], non_blocking=True)
            return self.side.record_event()

    def to_host(self, tensor: Tensor) -> tuple[list[Tensor], Any]:
        """Start copying a contiguous tensor. Returns its blocks, and the event that marks the end."""
        parts = list(_in_blocks(tensor))
        blocks = [self.free.pop() if self.free else new_block(self.device) for _ in parts]
        return blocks, self._copy(blocks, parts)

    def to_device(self, blocks: list[Tensor], tensor: Tensor) -> Any:
        """Start filling the tensor, and take its blocks back."""
        self.free += blocks
        return self._copy(list(_in_blocks(tensor)), blocks)

    def wait_for(self, event: Any) -> None:
        """The device's later work waits for a copy. The host does not."""
        self.streams.current_stream().wait_event(event)


class _Checkpoint:
    """One layer's input in one micro-batch. Autograd owns it, so it is freed if no backward pass will need it."""

    def __init__(self, link: _Link, hidden: Tensor, previous: "weakref.ref[_Checkpoint] | None") -> None:
        self.link = link
        self.previous = previous
        self.shape = hidden.shape
        self.dtype = hidden.dtype
        self.on_device: Tensor | None = hidden.detach()
        self.blocks: list[Tensor] = []
        self.copied: Any = None

    def pack(self, tensor: Tensor) -> "Tensor | _Checkpoint":
        """The saved-tensor hook. Any other input of the layer stays where it is."""
        assert self.on_device is not None
        if tensor.data_ptr() == self.on_device.data_ptr() and tensor.shape == self.shape:
            return self
        return tensor.detach()

    def offload(self) -> None:
        """Start the copy to the host."""
        assert self.on_device is not None
        self.blocks, self.copied = self.link.to_host(self.on_device)

    def release(self) -> None:
        """Give up the device's memory. Whatever gets it next runs after the copy, so no `record_stream` is needed."""
        self.link.wait_for(self.copied)
        self.on_device = None

    def fetch(self) -> Tensor:
        """Start the copy back, unless the input is on the device or on its way."""
        if self.on_device is None:
            self.on_device = torch.empty(self.shape, dtype=self.dtype, device=self.link.device)
            self.copied = self.link.to_device(self.blocks, self.on_device)
            self.blocks = []
        return self.on_device

    def take(self) -> Tensor:
        """The input for the layer's recomputation, which is the only use that it has left."""
        hidden = self.fetch()
        self.on_device = None
        if self.copied is not None:
            self.link.wait_for(self.copied)
        previous = self.previous() if self.previous else None
        if previous:
            previous.fetch()
        return hidden


def _unpack(saved: Tensor | _Checkpoint) -> Tensor:
    return saved if isinstance(saved, Tensor) else saved.take()


class _Offloader:
    def __init__(self, device: torch.device, above_tokens: int) -> None:
        self.link = _Link(device)
        self.above_tokens = above_tokens
        self.latest: weakref.ref[_Checkpoint] | None = None

    def run_layer(self, is_last: bool, forward: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        if not torch.is_grad_enabled() or not args or args[0].shape[:-1].numel() <= self.above_tokens:
            return forward(*args, **kwargs)
        hidden = args[0].contiguous()
        checkpoint = _Checkpoint(self.link, hidden, self.latest)
        # The last layer's input is the first to be needed, so it stays, and only starts the fetching.
        self.latest = None if is_last else weakref.ref(checkpoint)
        if not is_last:
            checkpoint.offload()
        # Only the innermost hooks run. Checkpointing saves its inputs before it installs its own, so these get them.
        with torch.autograd.graph.saved_tensors_hooks(checkpoint.pack, _unpack):
            output = forward(hidden, *args[1:], **kwargs)
        if not is_last:
            checkpoint.release()
        return output


def offload_first(model: nn.Module, count: int, above_tokens: int, device: torch.device) -> None:
    """Offload the inputs of the first `count` layers, which are checkpointed, in any longer micro-batch."""
    offloader = _Offloader(device, above_tokens)
    for index, layer in enumerate(decoder_layers(model)[:count]):
        patches.wrap_forward(layer, offloader.run_layer, index == count - 1)
