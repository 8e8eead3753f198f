"""Read linear modules, bare, in 4 bits or with LoRA, as the projections that the kernels compute.

peft's modules remain the owners of the weights, so checkpoints and exports keep their names.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from zerotune.distributed import patches
from zerotune.errors import UserError
from zerotune.kernels import fp8
from zerotune.kernels.choice import Chooser
from zerotune.kernels.linear import LoraFactors, Projection, project
from zerotune.model.structure import quantized
from zerotune.model.structure.skeleton import decoder_layers, weight_shape

_ADAPTER = "default"
_TO_FP8 = "zerotune_to_fp8"
"""The attribute of a linear module that holds its quantizer, if it runs in fp8."""


def _is_bare(module: nn.Module) -> bool:
    """A subclass may compute anything, so only PyTorch's own class and that of bitsandbytes count."""
    return type(module) is nn.Linear or (isinstance(module, nn.Linear) and quantized.is_quantized(module.weight))


def _has_plain_lora(module: Any) -> bool:
    """Whether it is peft's LoRA around a linear module, and no variant such as DoRA."""
    is_lora = type(module).__module__ in ("peft.tuners.lora.layer", "peft.tuners.lora.bnb")
    if not is_lora or not _is_bare(getattr(module, "base_layer", None) or module):
        return False
    has_one_adapter = list(module.lora_A) == [_ADAPTER]
    return has_one_adapter and not module.lora_variant and module.lora_B[_ADAPTER].bias is None


def linear_modules(layer: nn.Module) -> list[nn.Module]:
    """The modules in the layer that `projection_of` can read. What is inside one of peft's modules is left out."""
    if _is_bare(layer) or _has_plain_lora(layer):
        return [layer]
    if hasattr(layer, "lora_A"):
        return []
    modules = []
    for child in layer.children():
        modules.extend(linear_modules(child))
    return modules


def projection_of(module: Any) -> Projection:
    """The module as it is now. Its dropout depends on whether it trains."""
    adapter = None
    if not isinstance(module, nn.Linear):
        dropout = module.lora_dropout[_ADAPTER]
        adapter = LoraFactors(
            a=module.lora_A[_ADAPTER].weight,
            b=module.lora_B[_ADAPTER].weight,
            scale=module.scaling[_ADAPTER],
            # Without dropout, peft has an Identity module here.
            dropout=getattr(dropout, "p", 0.0) if dropout.training else 0.0,
        )
        module = module.base_layer
    weight = module.weight
    dequantize = quantized.dequantized if quantized.is_quantized(weight) else None
    return Projection(weight, module.bias, module.out_features, adapter, dequantize, vars(module).get(_TO_FP8))


def _projected(module: nn.Module, hidden: Tensor) -> Tensor:
    return project(hidden, [projection_of(module)])[0]


def _plain(module: nn.Linear, hidden: Tensor) -> Tensor:
    """PyTorch's own linear function, which ZeRO-3 replaces with one that saves its inputs only after the matmul.

    Saving them first lets the recomputation stop before a layer's last matmul, which is a quarter of its work.
    """
    return torch._C._nn.linear(hidden, module.weight, module.bias)


def _base_layers(layer: nn.Module) -> list[Any]:
    return [getattr(module, "base_layer", module) for module in linear_modules(layer)]


def _is_router(name: str) -> bool:
    return "router" in name or name.removesuffix(".base_layer").endswith(".gate")


def _fp8_modules(model: nn.Module) -> list[nn.Linear]:
    """A router stays as it is, because a small error there would send a token to other experts."""
    routers = {module for name, module in model.named_modules() if _is_router(name)}
    modules = []
    for layer in decoder_layers(model):
        for module in _base_layers(layer):
            if module in routers:
                continue
            if all(size % fp8.ALIGNMENT == 0 for size in weight_shape(module.weight)):
                modules.append(module)
    return modules


def _choose_quantizer(
    modules: Sequence[nn.Linear], tokens: int, device: torch.device, dtype: torch.dtype, chooser: Chooser
) -> fp8.Quantizer:
    shapes = sorted({tuple(weight_shape(module.weight)) for module in modules})

    def trial(quantizer: fp8.Quantizer) -> list[Tensor]:
        results = []
        generator = torch.Generator(device).manual_seed(0)
        for outputs, inputs in shapes:
            weight = torch.randn(outputs, inputs, generator=generator, device=device, dtype=dtype)
            upstream = torch.randn(tokens, outputs, generator=generator, device=device, dtype=dtype)
            # The backward pass quantizes the transposed weight and the output's gradient.
            for matrix in (weight, weight.T, upstream):
                in_fp8, scales = quantizer(matrix)
                results += [in_fp8[:8].float(), scales]
        return results

    quantizers = {"pytorch": fp8.quantize, "fused-fp8": fp8.fused_quantize}
    trials = {name: functools.partial(trial, quantizer) for name, quantizer in quantizers.items()}
    return quantizers[chooser.choose("fp8 scaling", [tokens, shapes], trials)]


def use_fp8(model: nn.Module, tokens: int, device: torch.device, dtype: torch.dtype, chooser: Chooser) -> None:
    """Run the base matmuls of the decoder layers in fp8. Generation does too, so it samples the model that trains."""
    modules = _fp8_modules(model)
    if not modules:
        raise UserError(
            f"--fp8: {type(model).__name__} has no linear module whose sizes are multiples of {fp8.ALIGNMENT}."
        )
    quantizer = _choose_quantizer(modules, tokens, device, dtype, chooser)
    for module in modules:
        vars(module)[_TO_FP8] = quantizer


def use_own_matmuls(model: nn.Module, checkpointed_layers: int, for_fp8: bool) -> None:
    """Give the linear modules a forward that suits ZeRO-3, gradient checkpointing and, once it is turned on, fp8."""
    in_fp8: set[nn.Module] = set()
    if for_fp8:
        in_fp8.update(_fp8_modules(model))
    checkpointed: set[nn.Module] = set()
    for layer in decoder_layers(model)[:checkpointed_layers]:
        checkpointed.update(layer.modules())
    for module in model.modules():
        if not isinstance(module, nn.Linear):
            continue
        if module in in_fp8:
            patches.replace_forward(module, _projected, module)
        elif quantized.is_quantized(module.weight):
            patches.replace_forward(module, quantized.releasing_forward, module)
        elif type(module) is nn.Linear and module in checkpointed:
            patches.replace_forward(module, _plain, module)
