"""The attention back ends. Each computes one `Call` of a schedule, on [tokens, heads, size] tensors.

They are used below autograd, because merging several calls needs the log-sum-exp of the forward pass, and the backward
pass must be given the merged one. The public functions of PyTorch and of flash-attn allow neither.
"""

import importlib.metadata
import importlib.util
from collections.abc import Sequence

import torch
from torch import Tensor

from zerotune.attention.base import QKV, Attended, AttentionVariant, Backend, Gradients
from zerotune.attention.cudnn import Cudnn
from zerotune.attention.tiled import Eager, Sdpa
from zerotune.distributed import patches
from zerotune.packing.schedule import Call

# These are major compute capabilities.
_AMPERE = 8
_HOPPER = 9
_BLACKWELL = 10

_NO_LIMIT = -1
"""What flash-attn takes for a side of the window that is open."""


def _fits_flash(operands: QKV) -> bool:
    size = operands.query.shape[-1]
    return size == operands.value.shape[-1] and size <= 256 and size % 8 == 0


def _varlen(call: Call) -> tuple[Tensor, Tensor, int, int]:
    # With at most one query per span, the kernels take a path for decoding, which reshapes the log-sum-exp.
    max_seqlen_q = max(2, *call.query_lengths)
    max_seqlen_k = max(call.key_lengths)
    return call.cu_seqlens_q, call.cu_seqlens_k, max_seqlen_q, max_seqlen_k


class FlashAttn:
    """The varlen kernel of the flash-attn package, from version 2.7 on."""

    def accepts(self, operands: QKV, variant: AttentionVariant) -> bool:
        """It cannot combine soft-capping with dropout."""
        return _fits_flash(operands) and not (variant.softcap and variant.dropout)

    @staticmethod
    def _settings(call: Call, variant: AttentionVariant) -> dict[str, object]:
        window_left = _NO_LIMIT
        window_right = _NO_LIMIT
        if variant.window:
            window_left = variant.window - 1  # Our window counts the query's own token, and the kernel's does not.
            window_right = 0
        return {
            "dropout_p": variant.dropout,
            "softmax_scale": variant.scale,
            "causal": call.causal,
            "window_size_left": window_left,
            "window_size_right": window_right,
            "softcap": variant.softcap or 0.0,
            "alibi_slopes": None,
        }

    def forward(self, operands: QKV, call: Call, variant: AttentionVariant) -> Attended:
        """See `Backend`."""
        from flash_attn.flash_attn_interface import _flash_attn_varlen_forward

        output, lse, _, rng = _flash_attn_varlen_forward(*operands, *_varlen(call), **self._settings(call, variant))
        # The kernel's log-sum-exp is [heads, queries].
        return Attended(output, lse.T, [rng])

    def backward(
        self, upstream: Tensor, operands: QKV, merged: Attended, call: Call, variant: AttentionVariant
    ) -> Gradients:
        """See `Backend`."""
        from flash_attn.flash_attn_interface import _flash_attn_varlen_backward

        gradients = QKV(*map(torch.empty_like, operands))
        _flash_attn_varlen_backward(
            upstream,
            *operands,
            merged.output,
            merged.lse.T.contiguous(),
            *gradients,
            *_varlen(call),
            **self._settings(call, variant),
            deterministic=False,
            rng_state=merged.rng[0],
        )
        return gradients


class TorchFlash:
    """PyTorch's varlen flash operators. They run its own FlashAttention-2, or the package for "FA3" or "FA4"."""

    def __init__(self, implementation: str | None = None) -> None:
        self.implementation = implementation

    def accepts(self, operands: QKV, variant: AttentionVariant) -> bool:
        """The operators have no soft-capping, and only FlashAttention-2 has dropout."""
        return _fits_flash(operands) and not variant.softcap and not (variant.dropout and self.implementation)

    @staticmethod
    def _settings(variant: AttentionVariant) -> dict[str, object]:
        settings: dict[str, object] = {"scale": variant.scale}
        if variant.window:
            settings["window_size_left"] = variant.window - 1
            settings["window_size_right"] = 0
        return settings

    def forward(self, operands: QKV, call: Call, variant: AttentionVariant) -> Attended:
        """See `Backend`."""
        # The setting holds for the whole process, in which another layer or model may have another back end.
        patches.activate_flash_attention(self.implementation)
        output, lse, *rng, _ = torch.ops.aten._flash_attention_forward(
            *operands, *_varlen(call), variant.dropout, call.causal, return_debug_mask=False, **self._settings(variant)
        )
        return Attended(output, lse.T, rng)

    def backward(
        self, upstream: Tensor, operands: QKV, merged: Attended, call: Call, variant: AttentionVariant
    ) -> Gradients:
        """See `Backend`."""
        patches.activate_flash_attention(self.implementation)
        return torch.ops.aten._flash_attention_backward(
            upstream,
            *operands,
            merged.output,
            merged.lse.T.contiguous(),
            *_varlen(call),
            variant.dropout,
            call.causal,
            *merged.rng,
            **self._settings(variant),
        )


BACKENDS: dict[str, Backend] = {
    "flash-attn-4": TorchFlash("FA4"),
    "flash-attn-3": TorchFlash("FA3"),
    "flash-attn": FlashAttn(),
    "torch-flash": TorchFlash(),
    "sdpa": Sdpa(),
    "eager": Eager(),
}
DENSE_BACKENDS: dict[str, Backend] = {"cudnn": Cudnn()}
"""These take only the dense calls of a schedule."""


def _generation(device: torch.device, dtype: torch.dtype) -> int:
    """The major compute capability, or 0 where no flash kernel can run."""
    if device.type != "cuda" or dtype == torch.float32:
        return 0
    return torch.cuda.get_device_capability(device)[0]


def _is_installed(distribution: str) -> bool:
    """flash-attn and flash-attn-4 share the folder `flash_attn`, so finding that would not tell them apart."""
    return any(True for _ in importlib.metadata.distributions(name=distribution))


def flash_backends(device: torch.device, dtype: torch.dtype) -> list[str]:
    """The FlashAttention-2 back ends that can run on this device, best first."""
    if _generation(device, dtype) < _AMPERE:
        return []
    if _is_installed("flash-attn"):
        return ["flash-attn", "torch-flash"]
    return ["torch-flash"]


def newer_flash_backends(device: torch.device, dtype: torch.dtype) -> list[str]:
    """FlashAttention-3 on Hopper, and -4 on Hopper and Blackwell, if they are installed."""
    generation = _generation(device, dtype)
    names = []
    if generation == _HOPPER and importlib.util.find_spec("flash_attn_interface"):
        names.append("flash-attn-3")
    if generation in (_HOPPER, _BLACKWELL) and _is_installed("flash-attn-4"):
        names.append("flash-attn-4")
    return names


def dense_backends(device: torch.device, dtype: torch.dtype) -> list[str]:
    """Before Hopper, cuDNN is no faster than FlashAttention-2."""
    if _generation(device, dtype) < _HOPPER:
        return []
    return list(DENSE_BACKENDS)


def first_accepting(names: Sequence[str], operands: QKV, variant: AttentionVariant) -> str:
    """The first of these back ends that can compute a layer's attention. The eager one can compute any."""
    for name in names:
        if BACKENDS[name].accepts(operands, variant):
            return name
    return "eager"
