"""The attention back ends. Each computes one `Call` of a schedule, on [tokens, heads, size] tensors.

They are used below autograd, because merging several calls needs the log-sum-exp of the forward pass, and the backward
pass must be given the merged one. The public functions of PyTorch and of flash-attn allow neither.
"""

import importlib.util
from collections.abc import Sequence

import torch
from torch import Tensor

from zerotune.attention.base import Attended, AttentionVariant, Backend, Gradients, Operands
from zerotune.attention.tiled import Eager, Sdpa
from zerotune.packing.schedule import Call


def _fits_flash(operands: Operands) -> bool:
    size = operands.query.shape[-1]
    return size == operands.value.shape[-1] and size <= 256 and size % 8 == 0


def _varlen(call: Call) -> tuple[Tensor, Tensor, int, int]:
    # With at most one query per span, the kernels take a path for decoding, which reshapes the log-sum-exp.
    return call.cu_seqlens_q, call.cu_seqlens_k, max(2, *call.query_lengths), max(call.key_lengths)


class FlashAttn:
    """The varlen kernel of the flash-attn package, from version 2.7 on."""

    def accepts(self, operands: Operands, variant: AttentionVariant) -> bool:
        """It cannot combine soft-capping with dropout."""
        return _fits_flash(operands) and not (variant.softcap and variant.dropout)

    @staticmethod
    def _settings(call: Call, variant: AttentionVariant) -> dict[str, object]:
        return {
            "dropout_p": variant.dropout,
            "softmax_scale": variant.scale,
            "causal": call.causal,
            "window_size_left": variant.window - 1 if variant.window else -1,
            "window_size_right": 0 if variant.window else -1,
            "softcap": variant.softcap or 0.0,
            "alibi_slopes": None,
        }

    def forward(self, operands: Operands, call: Call, variant: AttentionVariant) -> Attended:
        """See `Backend`."""
        from flash_attn.flash_attn_interface import _flash_attn_varlen_forward

        output, lse, _, rng = _flash_attn_varlen_forward(*operands, *_varlen(call), **self._settings(call, variant))
        return Attended(output, lse.T, [rng])

    def backward(
        self, upstream: Tensor, operands: Operands, merged: Attended, call: Call, variant: AttentionVariant
    ) -> Gradients:
        """See `Backend`."""
        from flash_attn.flash_attn_interface import _flash_attn_varlen_backward

        gradients = Operands(*map(torch.empty_like, operands))
        _flash_attn_varlen_backward(
            *(upstream, *operands, merged.output, merged.lse.T.contiguous(), *gradients, *_varlen(call)),
            **self._settings(call, variant),
            deterministic=False,
            rng_state=merged.rng[0],
        )
        return gradients


class TorchFlash:
    """The varlen flash kernel that ships with PyTorch."""

    def accepts(self, operands: Operands, variant: AttentionVariant) -> bool:
        """It has no soft-capping."""
        return _fits_flash(operands) and not variant.softcap

    @staticmethod
    def _settings(variant: AttentionVariant) -> dict[str, object]:
        window = {"window_size_left": variant.window - 1, "window_size_right": 0} if variant.window else {}
        return {"scale": variant.scale, **window}

    def forward(self, operands: Operands, call: Call, variant: AttentionVariant) -> Attended:
        """See `Backend`."""
        output, lse, *rng, _ = torch.ops.aten._flash_attention_forward(
            *operands, *_varlen(call), variant.dropout, call.causal, return_debug_mask=False, **self._settings(variant)
        )
        return Attended(output, lse.T, rng)

    def backward(
        self, upstream: Tensor, operands: Operands, merged: Attended, call: Call, variant: AttentionVariant
    ) -> Gradients:
        """See `Backend`."""
        return torch.ops.aten._flash_attention_backward(
            *(upstream, *operands, merged.output, merged.lse.T.contiguous(), *_varlen(call)),
            *(variant.dropout, call.causal, *merged.rng),
            **self._settings(variant),
        )


BACKENDS: dict[str, Backend] = {
    "flash-attn": FlashAttn(),
    "torch-flash": TorchFlash(),
    "sdpa": Sdpa(),
    "eager": Eager(),
}


def flash_backends(device: torch.device, dtype: torch.dtype) -> list[str]:
    """The flash back ends that can run on this device, best first."""
    if device.type != "cuda" or dtype == torch.float32 or torch.cuda.get_device_capability(device) < (8, 0):
        return []
    return ["flash-attn", "torch-flash"] if importlib.util.find_spec("flash_attn") else ["torch-flash"]


def first_accepting(names: Sequence[str], operands: Operands, variant: AttentionVariant) -> str:
    """The first of these back ends that can compute a layer's attention. The eager one can compute any."""
    return next((name for name in names if BACKENDS[name].accepts(operands, variant)), "eager")
