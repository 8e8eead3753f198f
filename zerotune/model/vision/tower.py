"""Run a model's vision tower and projector, and hand their output back in the form that its forward takes."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from zerotune.distributed.parameters import gathered
from zerotune.errors import UserError
from zerotune.model.structure import towers
from zerotune.model.structure.skeleton import body

Pixels = Mapping[str, Tensor]
ENCODER_OUTPUTS = "mm_encoder_outputs"


def check_takes_features(model: PreTrainedModel) -> None:
    """Refuse a model whose tower cannot run apart from its layers."""
    inner = body(model)
    if not hasattr(inner, "get_image_features") or ENCODER_OUTPUTS not in inspect.signature(inner.forward).parameters:
        raise UserError(
            f"{type(model).__name__} cannot be trained on images: transformers cannot run its vision tower apart from "
            "its language model."
        )


def stacked(images: Sequence[Pixels]) -> Pixels:
    """Several images as one batch. As in the processors, the smaller ones are padded with zeros."""
    batch = {}
    for name in images[0]:
        tensors = [image[name] for image in images]
        widest = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
        padded = []
        for tensor in tensors:
            missing = [width - size for width, size in zip(widest, tensor.shape[1:], strict=True)]
            padded.append(F.pad(tensor, [side for amount in reversed(missing) for side in (0, amount)]))
        batch[name] = torch.cat(padded)
    return batch


def _end_to_end(by_image: Tensor | Sequence[Tensor]) -> Tensor:
    return torch.cat([features.flatten(0, -2) for features in by_image])


class Tower:
    """The modules of a model that turn pixels into embeddings.

    Their output is called features here: [levels, placeholders, hidden]. The first level replaces the placeholders'
    embeddings. Qwen3-VL has further levels, which it adds after its first decoder layers.
    """

    def __init__(self, model: PreTrainedModel, device: torch.device, dtype: torch.dtype) -> None:
        self.model = model
        self.device = device
        self.dtype = dtype
        self.modules = towers.of_images(model)
        text = model.config.get_text_config()
        configs = [getattr(inner, "config", None) for module in self.modules.values() for inner in module.modules()]
        self._own_attention = {}
        for config in configs:
            if isinstance(config, PreTrainedConfig) and config is not text and config is not model.config:
                self._own_attention[id(config)] = (config, config._attn_implementation)
        self._last_output: tuple[type, bool] | None = None
        """The class of the tower's output, and whether that has one tensor for all images."""

    def own_output(self, pixels: Pixels) -> Any:
        """The result of the model's `get_image_features`."""
        # transformers gives a tower whatever attention its language model is given.
        for config, attention in self._own_attention.values():
            config._attn_implementation = attention
        inputs = {}
        for name, tensor in pixels.items():
            dtype = self.dtype if tensor.is_floating_point() else tensor.dtype
            inputs[name] = tensor.to(self.device, dtype, non_blocking=True)
        output = body(self.model).get_image_features(**inputs, return_dict=True)
        self._last_output = (type(output), isinstance(output.pooler_output, Tensor))
        return output

    @staticmethod
    def features_in(output: Any) -> Tensor:
        """The features in a result of `own_output`."""
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return torch.stack(list(map(_end_to_end, levels)))

    def __call__(self, pixels: Pixels) -> Tensor:
        """The features of one image or of a `stacked` batch, image after image."""
        return self.features_in(self.own_output(pixels))

    def as_input(self, features: Tensor) -> dict[str, object]:
        """The model's keyword argument for these features. The tower must have run once, as in the self-check."""
        assert self._last_output is not None
        kind, is_one_tensor = self._last_output
        first, *deeper = features
        output = kind(pooler_output=first[None] if is_one_tensor else (first,))
        if hasattr(output, "deepstack_features"):
            output.deepstack_features = [(level,) for level in deeper]
        return {ENCODER_OUTPUTS: {"image": output}}

    def unused_parameters(self, pixels: Pixels) -> list[str]:
        """The names of the parameters that the features do not depend on, such as those of LLaVA's last layer."""
        named: dict[str, Tensor] = {}
        for prefix, module in self.modules.items():
            named |= {name: tensor for name, tensor in module.named_parameters(prefix) if tensor.requires_grad}
        with gathered(named.values()), torch.enable_grad():
            gradients = torch.autograd.grad(self(pixels).sum(), list(named.values()), allow_unused=True)
        return [name for name, gradient in zip(named, gradients, strict=True) if gradient is None]
