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
    blocks = []
    for group in groups:
        weights = group.get("weights") or {}
        blocks.append(weights.get("block_structure"))
    blocks.append(quantization.get("weight_block_size"))
    declared = [tuple(block) for block in blocks if block]
    return declared or [_DEFAULT_BLOCK]


def _grid(shape: torch.Size, scales: Tensor) -> tuple[int, ...]:
    """The shape of the scales with as many dimensions as the values. A vector has one scale for each row."""
    missing_dimensions = len(shape) - scales.dim()
    return tuple(scales.shape) + (1,) * missing_dimensions


def block_size(shape: torch.Size, scales: Tensor, declared: list[tuple[int, ...]]) -> tuple[int, ...] | None:
    """The rows and columns that share a scale, or None if the scales fit no block size.

    A declared size may leave a partial last block. Like transformers, any other size must divide the matrix evenly.
    """
    grid = _grid(shape, scales)
    if len(shape) < 2 or len(grid) > len(shape) or 0 in grid:
        return None
    # A leading dimension, such as that of the experts, has one scale for all its entries or one for each.
    for scale_count, size in zip(grid[:-2], shape[:-2], strict=True):
        if scale_count not in (1, size):
            return None
    rows, columns = shape[-2:]
    scale_rows, scale_columns = grid[-2:]
    for block in declared:
        if scale_rows == math.ceil(rows / block[0]) and scale_columns == math.ceil(columns / block[1]):
            return block
    if rows % scale_rows or columns % scale_columns:
        return None
    return rows // scale_rows, columns // scale_columns


def scaled(values: Tensor, scales: Tensor, block: tuple[int, ...]) -> Tensor:
    """Each value times the scale of its block, in fp32."""
    if scales.dtype == torch.uint8:  # These bytes are exponents.
        scales = scales.view(torch.float8_e8m0fnu)
    scales = scales.float().reshape(_grid(values.shape, scales))
    for dim in (-2, -1):
        if scales.shape[dim] > 1:  # A single scale broadcasts by itself.
            scales = scales.repeat_interleave(block[dim], dim)
            scales = scales.narrow(dim, 0, values.shape[dim])  # The last block may be partial.
    return values.float().mul_(scales)
