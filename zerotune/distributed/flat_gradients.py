"""ZeRO-1 in bf16, with a few kernels where DeepSpeed launches several for every tensor.

An adapter has hundreds of small tensors. Launching a kernel for each takes longer than running it, and at the end of a
step the GPU has nothing else to do. DeepSpeed already keeps the fp32 gradients in one flat buffer for each group.
"""

from typing import Any

import torch
from torch import Tensor

ATTRIBUTES = ("bf16_groups", "fp32_groups_actual_gradients_flat", "update_hp_grads", "get_grads_for_norm")
LARGEST = 1 << 28
"""The most trained parameters for which the temporary copy of their gradients is worth its memory."""


@torch.no_grad()
def accumulate(zero: Any, clear_lp_grads: bool = False) -> None:
    """Add a micro-batch's bf16 gradients to the fp32 ones, and drop them."""
    for parameters, total in zip(zero.bf16_groups, zero.fp32_groups_actual_gradients_flat, strict=True):
        gradients = []
        for parameter in parameters:
            gradients.append(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)
            parameter.grad = None
        total.add_(torch.cat([gradient.reshape(-1) for gradient in gradients]))


def for_norm(zero: Any, for_clipping: bool = False) -> list[Tensor] | tuple[list[Tensor], dict[str, list[Tensor]]]:
    """The gradients whose norm is taken and clipped. For the norm, DeepSpeed also asks for those of its own experts."""
    gradients = list(zero.fp32_groups_actual_gradients_flat)
    return gradients if for_clipping else (gradients, {})
