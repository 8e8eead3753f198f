"""4-bit weights under ZeRO-3: each is sharded as soon as it is quantized, and no gathered copy outlives its layer."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig

from zerotune.distributed import parameters, patches
from zerotune.formats import Json

if TYPE_CHECKING:
    from bitsandbytes.nn import Linear4bit, Params4bit


def nf4_config(dtype: torch.dtype) -> BitsAndBytesConfig:
    """NF4 with double quantization, for a model that computes in `dtype`."""
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        bnb_4bit_quant_storage=dtype,  # ZeRO-3 gathers a layer as one buffer of one type.
    )


def is_quantized(parameter: Tensor | None) -> bool:
    """Whether the parameter holds packed 4-bit weights."""
    return getattr(parameter, "quant_state", None) is not None


@contextlib.contextmanager
def sharded_on_arrival(deepspeed_config: Json) -> Iterator[None]:
    """Shard each 4-bit weight when `from_pretrained` puts it into the model, so that no rank ever holds them all.

    transformers does not use `zero.Init` for a quantized model, but it quantizes one tensor at a time, in the same
    order on every rank.
    """

    def shard(module: nn.Module, _: str, parameter: nn.Parameter | None) -> None:
        if parameter is not None and is_quantized(parameter) and not isinstance(module, nn.ParameterList):
            parameters.shard(parameter, deepspeed_config)

    with (
        nn.modules.module.register_module_parameter_registration_hook(shard),
        patches.without_allocator_warmup(),
    ):
        yield


class _Matmul(torch.autograd.Function):
    """bitsandbytes' own function keeps a view of the gathered weight for as long as the graph exists. This one keeps
    the parameter, which ZeRO-3 empties after the forward pass and gathers again for the backward pass."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: "Params4bit", bias: Tensor | None) -> Tensor:
        import bitsandbytes

        ctx.weight = weight
        return bitsandbytes.matmul_4bit(hidden, weight.data, weight.quant_state, bias=bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        from bitsandbytes.functional import dequantize_4bit

        to_hidden, _, to_bias = ctx.needs_input_grad
        return (
            upstream @ dequantize_4bit(ctx.weight.data, ctx.weight.quant_state) if to_hidden else None,
            None,
            upstream.flatten(0, -2).sum(0) if to_bias else None,
        )


def _forward(module: "Linear4bit", hidden: Tensor) -> Tensor:
    return _Matmul.apply(hidden.to(module.compute_dtype), module.weight, module.bias).to(hidden.dtype)


def use_releasing_matmul(model: nn.Module) -> None:
    """Replace the forward of each 4-bit linear module. On a CPU, its own would also repack the weight for good."""
    for module in model.modules():
        if is_quantized(module._parameters.get("weight")):
            patches.replace_forward(module, _forward, module)
