"""An MoE's fused experts with LoRA, in 4 bits, or both.

peft would add the adapter's product to every expert's weights in each pass, and compute their full gradient. Here the
adapter is two narrow grouped matmuls on the routed tokens, which also allows dropout.
"""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations.moe import _grouped_mm as grouped_mm

from zerotune.distributed import patches
from zerotune.model.structure.quantized import is_quantized, plain_values
from zerotune.model.structure.skeleton import fused_weights

_ALIGNMENT = 8
"""A grouped matmul needs rows of a multiple of 16 bytes, so an adapter's rank is padded to a multiple of this."""


def _matrices(weight: Tensor, is_transposed: bool) -> Tensor:
    """[experts, inputs, outputs]"""
    plain = plain_values(weight)
    return plain if is_transposed else plain.mT


class _QuantizedMatmul(torch.autograd.Function):
    """Keeps the 4-bit parameter for the backward pass, and not its dequantized copy."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, ends: Tensor, is_transposed: bool) -> Tensor:
        ctx.weight = weight
        ctx.ends = ends
        ctx.is_transposed = is_transposed
        return grouped_mm(hidden, _matrices(weight, is_transposed), ends)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        to_hidden = grouped_mm(upstream.contiguous(), _matrices(ctx.weight, ctx.is_transposed).mT, ctx.ends)
        return to_hidden, None, None, None


def _low_rank(adapter: Any, hidden: Tensor, ends: Tensor) -> Tensor:
    """peft stores A as [experts x rank, inputs] and B as [outputs, rank x experts]."""
    expert_count = len(ends)
    down = adapter.lora_A["default"].weight.unflatten(0, (expert_count, -1))  # [experts, rank, inputs]
    up = adapter.lora_B["default"].weight.unflatten(1, (-1, expert_count)).permute(2, 1, 0)  # [experts, rank, outputs]
    rank_padding = (0, 0, 0, -down.shape[1] % _ALIGNMENT)
    down = F.pad(down, rank_padding).contiguous()
    up = F.pad(up, rank_padding).contiguous()
    narrow = grouped_mm(adapter.lora_dropout["default"](hidden), down.mT, ends)  # [routed tokens, rank]
    return grouped_mm(narrow * adapter.scaling["default"], up, ends)


def _routed(
    experts: Any, adapters: dict[str, Any], hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """For experts that follow transformers' experts interface."""
    # A grouped matmul needs each expert's tokens side by side, and the row at which each expert's tokens end.
    owners, order = top_k_index.flatten().sort(stable=True)  # [tokens x top k]
    ends = torch.searchsorted(owners, torch.arange(experts.num_experts, device=owners.device), right=True).int()

    def linear(name: str, inputs: Tensor) -> Tensor:
        weight = getattr(experts, name)
        if is_quantized(weight):
            outputs = _QuantizedMatmul.apply(inputs, weight, ends, experts.is_transposed)
        else:
            outputs = grouped_mm(inputs, _matrices(weight, experts.is_transposed), ends)
        if name in adapters:
            outputs = outputs + _low_rank(adapters[name], inputs, ends)
        if experts.has_bias:
            return outputs + getattr(experts, f"{name}_bias")[owners]
        return outputs

    top_k = top_k_index.shape[-1]
    routed = hidden.index_select(0, order // top_k)  # [tokens x top k, hidden]
    if experts.has_gate:
        routed = linear("down_proj", experts._apply_gate(linear("gate_up_proj", routed)))
    else:
        routed = linear("down_proj", experts.act_fn(linear("up_proj", routed)))
    if experts.has_post_expert_norm:
        routed = experts._apply_post_expert_norm(routed, owners)
    # The argsort of a permutation is its inverse.
    by_token = routed.index_select(0, order.argsort()).unflatten(0, top_k_index.shape)  # [tokens, top k, hidden]
    return (by_token * top_k_weights[..., None]).sum(1).to(hidden.dtype)


def _with_plain_weights(experts: nn.Module, adapters: dict[str, Any], *args: object, **kwargs: object) -> object:
    """For any other experts, their own forward gets the dequantized weights with the adapter added."""
    weights: dict[str, Any] = dict(experts.named_parameters(recurse=False))
    weights = {name: plain_values(weight) for name, weight in weights.items()}
    for name, adapter in adapters.items():
        left, right, scale = adapter.get_delta_factors("default")
        weights[name] = torch.baddbmm(weights[name], left, right, alpha=scale)
    # A shallow copy takes the weights, so that the module keeps the parameters that ZeRO-3 knows.
    stand_in = copy.copy(experts)
    stand_in._parameters = weights
    return type(experts).forward(stand_in, *args, **kwargs)


def _unwrapped(module: nn.Module) -> tuple[nn.Module, dict[str, Any]]:
    """The module inside peft's wrappers, and the wrappers by parameter name. Each adapted parameter has one."""
    adapters = {}
    while hasattr(module, "parameter_name"):
        adapters[str(module.parameter_name)] = module
        module = module.get_submodule("base_layer")
    return module, adapters


def use_own_forward(model: nn.Module) -> None:
    """Take over the experts that have an adapter or 4-bit weights."""
    seen: set[nn.Module] = set()
    for outermost in model.modules():
        experts, adapters = _unwrapped(outermost)
        names = fused_weights(experts)
        # A wrapper is visited before what it wraps, and only the outermost one gets the new forward.
        if experts in seen or not names:
            continue
        seen.add(experts)
        if adapters or any(is_quantized(getattr(experts, name)) for name in names):
            is_standard = hasattr(experts, "has_gate") and set(adapters) <= set(names)
            forward = _routed if is_standard else _with_plain_weights
            patches.replace_forward(outermost, forward, experts, adapters)
