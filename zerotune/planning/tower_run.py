"""Run a vision tower without weights on the processor's real output, to learn its FLOPs and its memory.

Families differ in how they cut, pad, tile, window and pool an image, so no formula fits all.
"""

import contextlib
import math
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import GradientCheckpointingLayer, PreTrainedConfig

from zerotune.data.images.processor import ImageProcessor
from zerotune.formats import Json
from zerotune.model.loading.blueprint import blueprint
from zerotune.model.lora import adapters
from zerotune.model.tower_sizes import CostedImage, ImageCost, TowerSizes
from zerotune.model.vision.tower import Pixels, Tower, stacked
from zerotune.options.resolved import ModelSpec
from zerotune.planning import hollow

_aten = torch.ops.aten
_MATMULS = (_aten.mm, _aten.bmm, _aten.addmm, _aten.baddbmm)


def _tensors(nested: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


def _flops(operator: Any, args: Sequence[Any], result: Any) -> tuple[int, int]:
    """An operator's FLOPs in the forward and in the backward pass, as `ModelSizes` counts them."""
    kind = operator.overloadpacket
    if kind is _aten._scaled_dot_product_flash_attention_for_cpu:
        query, key, value = args[:3]
        forward = 2 * math.prod(query.shape[:-1]) * key.shape[-2] * (key.shape[-1] + value.shape[-1])
        return forward, 2 * forward * any(operand.requires_grad for operand in args[:3])
    if kind in _MATMULS:
        operands = args[-2:]
        forward = 2 * result.numel() * operands[0].shape[-1]
    elif kind is _aten.convolution:
        operands = args[:2]
        forward = 2 * result.numel() * math.prod(operands[1].shape[1:])
    else:
        return 0, 0
    return forward, forward * sum(operand.requires_grad for operand in operands)


class _Meter(TorchDispatchMode):
    """Counts one forward pass. What autograd would save is noted and dropped, so the peak is that without it."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__()
        self.forward_flops = 0
        self.backward_flops = 0
        self.live = 0
        self.peak = 0
        self.saved = 0
        self.saved_if_checkpointed = 0
        self.saved_by_layer = [0]
        self.is_in_layer = False
        storages = list(map(hollow.storage_of, weights))
        self._allocated = weakref.WeakSet(storages)
        self._saved = weakref.WeakSet(storages)
        self._saved_if_checkpointed = weakref.WeakSet(storages)

    def __torch_dispatch__(self, operator: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        result = hollow.run(operator, args, kwargs or {})
        forward, backward = _flops(operator, args, result)
        self.forward_flops += forward
        self.backward_flops += backward
        for tensor in _tensors(result):
            storage = hollow.storage_of(tensor)
            size = self._bytes_if_new(tensor, self._allocated)
            if size:
                self.live += size
                weakref.finalize(storage, self._free, size)
        self.peak = max(self.peak, self.live)
        return result

    def _free(self, size: int) -> None:
        self.live -= size

    @staticmethod
    def _bytes_if_new(tensor: Tensor, known: weakref.WeakSet[torch.UntypedStorage]) -> int:
        storage = hollow.storage_of(tensor)
        if storage in known:
            return 0
        known.add(storage)
        return storage.nbytes()

    def save(self, tensor: Tensor) -> None:
        size = self._bytes_if_new(tensor, self._saved)
        self.saved += size
        if self.is_in_layer:
            self.saved_by_layer[-1] += size
        else:
            self.saved_if_checkpointed += self._bytes_if_new(tensor, self._saved_if_checkpointed)

    def enter_layer(self, _: nn.Module, args: object, kwargs: object) -> None:
        self.is_in_layer = True
        self.saved_by_layer.append(0)
        for tensor in _tensors((args, kwargs)):
            self.saved_if_checkpointed += self._bytes_if_new(tensor, self._saved_if_checkpointed)

    def leave_layer(self, *_: object) -> None:
        self.is_in_layer = False


def hollow_tower(config: PreTrainedConfig, spec: ModelSpec, dtype: torch.dtype) -> Tower:
    """The spec's tower without weights, and with its adapter if it has one."""
    form = blueprint(config, spec)
    if spec.trains_vision:
        model = form.skeleton(config, spec.trust_remote_code)
        adapters.mark_trainable(model, spec)
    else:
        model = form._replace(towers=()).skeleton(config, spec.trust_remote_code).requires_grad_(False)
    model.train(spec.trains_vision)
    tower = Tower(model, torch.device("cpu"), dtype)
    for module in tower.modules.values():
        hollow.hollow_out(module, dtype)
    return tower


def cost_of(tower: Tower, pixels: Pixels) -> ImageCost:
    """The cost of one pass of a hollow tower."""
    modules = nn.ModuleList(tower.modules.values())
    trains = any(parameter.requires_grad for parameter in modules.parameters())
    meter = _Meter([*modules.parameters(), *modules.buffers()])
    with contextlib.ExitStack() as stack:
        for layer in modules.modules():
            if trains and isinstance(layer, GradientCheckpointingLayer):
                stack.enter_context(layer.register_forward_pre_hook(meter.enter_layer, with_kwargs=True))
                stack.enter_context(layer.register_forward_hook(meter.leave_layer))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.set_grad_enabled(trains))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(meter.save, lambda _: torch.empty(0)))
        with meter:
            features = tower(pixels)
    pixel_bytes = 0
    for tensor in pixels.values():
        dtype = tower.dtype if tensor.is_floating_point() else tensor.dtype
        pixel_bytes += tensor.numel() * dtype.itemsize
    return ImageCost(
        forward_flops=meter.forward_flops,
        backward_flops=meter.backward_flops,
        pixels=pixel_bytes,
        features=features.numel() * features.element_size(),
        transient=meter.peak,
        saved=meter.saved,
        saved_if_checkpointed=meter.saved_if_checkpointed,
        saved_by_a_layer=max(meter.saved_by_layer),
    )


def with_costs(
    sizes: TowerSizes,
    tower: Tower,
    processor: ImageProcessor,
    shapes: Iterable[tuple[int, int]],
    settings: Json | None = None,
) -> TowerSizes:
    """The sizes, with the costs of images of these widths and heights. `settings` replace the processor's."""
    pixels_by_placeholders = {}
    for shape in shapes:
        # Idefics3 takes a tile of zeros for padding, and white is not normalized to zero.
        processed = processor.process(Image.new("RGB", shape, "white"), settings)
        pixels_by_placeholders[processor.placeholders_in(processed)] = processed.pixels
    probes = [
        CostedImage(count, cost_of(tower, pixels_by_placeholders[count])) for count in sorted(pixels_by_placeholders)
    ]
    sizes = replace(sizes, probes=tuple(probes))
    if not sizes.trains:  # It runs on one image at a time.
        return sizes
    placeholders, alone = probes[(len(probes) - 1) // 2]
    together = cost_of(tower, stacked([pixels_by_placeholders[placeholders]] * 2))
    excess = ImageCost(*(max(0, both - 2 * one) for both, one in zip(together, alone, strict=True)))
    return replace(sizes, interference=CostedImage(placeholders, excess))
