"""4-bit weights under ZeRO-3: each is sharded as soon as it is quantized, and no gathered copy outlives its layer."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig

from zerotune.distributed import parameters, patches
from zerotune.formats import Json
from zerotune.model.structure.skeleton import decoder_layers, fused_weights, weight_shape

if TYPE_CHECKING:
    from bitsandbytes.nn import Params4bit


def nf4_config(dtype: torch.dtype, skipped: list[str] | None = None) -> BitsAndBytesConfig:
    """NF4 with double quantization, for a model that computes in `dtype`. `skipped` replaces the default, the head."""
    return BitsAndBytesConfig(
        load_in_4bit=True,
        llm_int8_skip_modules=skipped,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        bnb_4bit_quant_storage=dtype,  # ZeRO-3 gathers a layer as one buffer of one type.
    )


def is_quantized(parameter: Tensor | None) -> bool:
    """Whether the parameter holds packed 4-bit weights."""
    return getattr(parameter, "quant_state", None) is not None


def dequantized(weight: Any) -> Tensor:
    """A 4-bit parameter's values, in the shape that the model knows it by."""
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(weight.data, weight.quant_state)


def plain_values(weight: Any) -> Tensor:
    """The parameter itself, or its dequantized values if it is in 4 bits."""
    return dequantized(weight) if is_quantized(weight) else weight


def _quantize(weight: Tensor, dtype: torch.dtype) -> "Params4bit":
    from bitsandbytes.nn import Params4bit

    unpacked = Params4bit(weight.data.to(dtype), requires_grad=False, quant_type="nf4", quant_storage=dtype)
    return unpacked.to(weight.device)  # bitsandbytes quantizes a parameter when it is moved to a device.


def _compute_in(dtype: torch.dtype, weight: Any) -> None:
    """Weights that were stored in 4 bits keep their values, but must be packed and unpacked as the run's are."""
    packed_bytes = weight.numel() * weight.element_size()
    if packed_bytes % dtype.itemsize == 0:
        # The same bytes are seen as another type, in the [elements, 1] shape that bitsandbytes packs them in.
        weight.data = weight.data.view(-1).view(dtype)[:, None]
        weight.quant_storage = dtype
    weight.quant_state.dtype = dtype


@dataclass
class Arrivals:
    """Quantizes and shards each of the layers' matrices as `from_pretrained` puts it into the model.

    It stands in for `zero.Init`, which transformers does not use for a quantized model. Tensors load one at a time, in
    the same order on every rank, so no rank ever holds them all.
    """

    dtype: torch.dtype
    quantizes_experts: bool
    deepspeed_config: Json | None
    """None if nothing is sharded."""
    in_layers: set[nn.Module] = field(default_factory=set)

    def expect(self, model: nn.Module) -> None:
        """Call this once the model is built."""
        self.in_layers = set()
        for layer in decoder_layers(model):
            self.in_layers.update(layer.modules())

    def _receive(self, module: nn.Module, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
        if parameter is None or parameter.is_meta or parameter.dim() < 2 or parameters.is_sharded(parameter):
            return None
        # `parameters.shard` registers the parameter in a ParameterList, which calls this hook again.
        if is_quantized(parameter) and not isinstance(module, nn.ParameterList):
            _compute_in(self.dtype, parameter)
        elif module not in self.in_layers:
            return None
        elif self.quantizes_experts and name in fused_weights(module):
            parameter = _quantize(parameter, self.dtype)
            vars(parameter)["_is_hf_initialized"] = True  # transformers would otherwise initialize it anew.
        else:
            parameter.data = parameter.data.to(self.dtype)
        if self.deepspeed_config:
            parameters.shard(parameter, self.deepspeed_config)
        return parameter

    @contextlib.contextmanager
    def receiving(self) -> Iterator[None]:
        """Wraps `from_pretrained`."""
        hook: Any = self._receive  # PyTorch's annotation leaves out that a hook may return a replacement.
        with (
            nn.modules.module.register_module_parameter_registration_hook(hook),
            patches.without_allocator_warmup(),
            patches.one_tensor_at_a_time(),
        ):
            yield


@contextlib.contextmanager
def with_true_shapes(model: nn.Module) -> Iterator[None]:
    """peft reads the sizes of fused experts from their parameter, so 4-bit ones get a stand-in that takes no memory."""
    packed = []
    for module in model.modules():
        for name in fused_weights(module):
            weight = module.get_parameter(name)
            if is_quantized(weight):
                packed.append((module, name, weight))
    for module, name, weight in packed:
        stand_in = weight.data.new_zeros(()).expand(weight_shape(weight))
        module.register_parameter(name, nn.Parameter(stand_in, requires_grad=False))
    yield
    for module, name, weight in packed:
        module.register_parameter(name, weight)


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
        needs_hidden_gradient, _, needs_bias_gradient = ctx.needs_input_grad
        hidden_gradient = None
        bias_gradient = None
        if needs_hidden_gradient:
            hidden_gradient = upstream @ dequantized(ctx.weight)  # [..., outputs] @ [outputs, inputs]
        if needs_bias_gradient:
            bias_gradient = upstream.flatten(0, -2).sum(0)  # [outputs]
        return hidden_gradient, None, bias_gradient


def releasing_forward(module: Any, hidden: Tensor) -> Tensor:
    """The forward of a 4-bit linear module. On a CPU, its own would also repack the weight for good."""
    compute_dtype = module.weight.quant_state.dtype
    return _Matmul.apply(hidden.to(compute_dtype), module.weight, module.bias).to(hidden.dtype)
