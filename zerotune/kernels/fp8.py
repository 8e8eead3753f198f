"""Matmuls in fp8, with one scale for each token and one for each output channel.

No scale spans several tokens, so a token's result does not depend on what it is packed with. Weights stay in the run's
precision, and are quantized each time they are used. So they may be sharded, in 4 bits, or trained.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from zerotune.kernels.compiled import run_compiled

ALIGNMENT = 16
"""CUDA's fp8 matmul needs both of a weight's dimensions to be multiples of this."""
EMULATED_ON = {"cpu"}
"""The devices that have no fp8 matmul. They give the same result, more slowly than without fp8."""
_DTYPE = torch.float8_e4m3fn
_LARGEST = torch.finfo(_DTYPE).max

Quantizer = Callable[[Tensor], tuple[Tensor, Tensor]]


def quantize(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The rows in fp8, and a column with the fp32 scale of each."""
    rows = rows.float()
    # The clamp keeps a row of zeros from being divided by zero.
    scales = rows.abs().amax(1, keepdim=True).clamp(min=1e-30) / _LARGEST
    # Rounding in the division may exceed the largest value, and this format has no infinity to saturate to.
    scaled = (rows / scales).clamp(-_LARGEST, _LARGEST)
    return scaled.to(_DTYPE).contiguous(), scales


def fused_quantize(rows: Tensor) -> tuple[Tensor, Tensor]:
    """`quantize` as one kernel."""
    return run_compiled(quantize, rows)


def matmul(rows: tuple[Tensor, Tensor], weight: tuple[Tensor, Tensor], out: Tensor) -> Tensor:
    """Write `rows @ weight.T` to `out`. Both operands come from a quantizer."""
    row_values, row_scales = rows
    weight_values, weight_scales = weight
    if out.device.type not in EMULATED_ON:
        return torch._scaled_mm(row_values, weight_values.T, row_scales, weight_scales.T, out_dtype=out.dtype, out=out)
    # The product of two fp8 numbers is exact in fp32, so this emulation differs only in the order of the sum.
    return out.copy_(row_values.float() @ weight_values.float().T * row_scales * weight_scales.T)
