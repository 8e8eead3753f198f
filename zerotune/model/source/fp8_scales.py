"""Apply the scales of a tensor that is stored in FP8."""

import math

import torch
from torch import Tensor

from zerotune.formats import Json

_DEFAULT_BLOCK = (128, 128)


def is_fp8(tensor: Tensor) -> bool:
    """Whether the tensor has one of the 8-bit floating-point types."""
    return tensor.is_floating_point() and tensor.element_size() == 1


def scale_names(key: str) -> list[str]:
    """The names under which checkpoints store the scales of this tensor."""
    module = key.removesuffix(".weight")
    return [f"{key}_scale_inv", f"{key}_scale", f"{module}.scale", f"{module}.qscale_weight"]


def declared_blocks(quantization: Json) -> list[tuple[int, ...]]:
    """The block sizes in a `quantization_config`, in transformers' own format or that of compressed-tensors."""
    groups = (quantization.get("config_groups") or {}).values()
    blocks = [(group.get("weights") or {}).get("block_structure") for group in groups]
    blocks.append(quantization.get("weight_block_size"))
    return [tuple(block) for block in blocks if block] or [_DEFAULT_BLOCK]


def _grid(shape: torch.Size, scales: Tensor) -> tuple[int, ...]:
    """The shape of the scales with as many dimensions as the values. A vector has one scale for each row."""
    return (*scales.shape, *[1] * (len(shape) - scales.dim()))


def block_size(shape: torch.Size, scales: Tensor, declared: list[tuple[int, ...]]) -> tuple[int, ...] | None:
    """The rows and columns that share a scale, or None if the scales fit no block size.

    A declared size may leave a partial last block. Like transformers, any other size must divide the matrix evenly.
    """
    grid = _grid(shape, scales)
    if len(shape) < 2 or len(grid) > len(shape) or 0 in grid:
        return None
    if any(count not in (1, size) for count, size in zip(grid[:-2], shape[:-2], strict=True)):
        return None
    rows, columns = shape[-2:]
    for block in declared:
        if grid[-2:] == (math.ceil(rows / block[0]), math.ceil(columns / block[1])):
            return block
    if rows % grid[-2] or columns % grid[-1]:
        return None
    return rows // grid[-2], columns // grid[-1]


def scaled(values: Tensor, scales: Tensor, block: tuple[int, ...]) -> Tensor:
    """Each value times the scale of its block, in fp32."""
    if scales.dtype == torch.uint8:  # These bytes are exponents.
        scales = scales.view(torch.float8_e8m0fnu)
    scales = scales.float().reshape(_grid(values.shape, scales))
    for dim in (-2, -1):
        if scales.shape[dim] > 1:
            scales = scales.repeat_interleave(block[dim], dim).narrow(dim, 0, values.shape[dim])
    return values.float().mul_(scales)
