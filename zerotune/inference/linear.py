"""The linear layers of decoding, where each matmul has only a few rows."""

from collections import Counter

import torch
from torch import Tensor, nn

PASSES_BEFORE_PACKING = 32
"""Packing a weight costs about as much as it saves in this many passes."""
_TYPICAL_ROWS = 8


class DecodingLinear:
    """Stands in for `F.linear` while the weights are whole and do not change.

    It avoids ZeRO-3's version, whose Python takes longer than a small matmul. A CPU's matmul also rearranges the whole
    weight in every call, so there a long rollout gets a copy of each weight in oneDNN's own layout.
    """

    def __init__(self) -> None:
        self.passes: Counter[Tensor] = Counter()
        self.packed: dict[Tensor, Tensor] = {}

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """The same result as `F.linear`, up to rounding."""
        is_plain = type(weight) is nn.Parameter and weight.dim() == 2 and input.numel()
        if weight.is_cpu and is_plain and weight.dtype == input.dtype == torch.float32:
            self.passes[weight] += 1
            if self.passes[weight] == PASSES_BEFORE_PACKING + 1 and torch.backends.mkldnn.is_available():
                self.packed[weight] = torch.ops.mkldnn._reorder_linear_weight(weight.data, _TYPICAL_ROWS)
            packed = self.packed.get(weight)
            if packed is not None:
                # The last three arguments ask for no fused activation.
                return torch.ops.mkldnn._linear_pointwise(input, packed, bias, "none", [], "")
        # `F.linear` itself has been replaced by this object, so the function behind it is called.
        return torch._C._nn.linear(input, weight, bias)
