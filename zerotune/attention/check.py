"""At start-up, prove that each attention back end computes what the definition says, gradients included."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from zerotune import console
from zerotune.attention.backends import BACKENDS, flash_backends
from zerotune.attention.base import QKV, AttentionVariant
from zerotune.attention.tree import tree_attention
from zerotune.errors import UserError, first_line
from zerotune.kernels.choice import close
from zerotune.packing.schedule import AttentionSchedule
from zerotune.packing.tree import Branch, place

_VARIANTS = (AttentionVariant(0.2), AttentionVariant(0.2, window=3), AttentionVariant(0.2, softcap=1.0))


def _probe() -> list[Branch]:
    """Two trees, each with a prefix that is copied and one that is not."""
    tails = ([1, 1, 1], [1, 2], [2, 2, 2], [3])
    sequences = [np.array([root] * length + tail, np.int32) for root, length in ((7, 9), (8, 11)) for tail in tails]
    return place(sequences, "tree").branches


def _by_definition(operands: QKV, branches: Sequence[Branch], variant: AttentionVariant) -> Tensor:
    visible = np.zeros((len(operands.query),) * 2, bool)
    for path, _ in branches:
        for position, slot in enumerate(path):
            visible[slot, path[: position + 1][-(variant.window or len(path)) :]] = True
    query, key, value = (
        part.float().repeat_interleave(operands.query.shape[1] // part.shape[1], 1) for part in operands
    )
    logits = torch.einsum("qhd,khd->hqk", query, key) * variant.scale
    logits = (logits / variant.softcap).tanh() * variant.softcap if variant.softcap else logits
    weights = logits.masked_fill(~torch.from_numpy(visible).to(logits.device), -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, value).to(operands.value.dtype)


@torch.enable_grad()
def backend_agrees(name: str, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the back end matches one masked softmax on a small tree, with GQA, a window and soft-capping."""
    backend, branches, generator = BACKENDS[name], _probe(), torch.Generator().manual_seed(0)
    schedule, tokens = AttentionSchedule.of(branches).to(device), sum(branch.tokens for branch in branches)
    upstream, *tensors = (
        torch.randn(tokens, heads, 64, generator=generator).to(device, dtype) for heads in (4, 4, 2, 2)
    )
    operands = QKV(*(tensor.requires_grad_() for tensor in tensors))
    for variant in _VARIANTS:
        if backend.accepts(operands, variant):
            outputs = tree_attention(backend, operands, schedule, variant), _by_definition(operands, branches, variant)
            ours, theirs = ([output, *torch.autograd.grad(output, operands, upstream)] for output in outputs)
            if not all(map(close, ours, theirs)):
                return False
    return True


def choose_backends(allowed: Sequence[str], device: torch.device, dtype: torch.dtype) -> tuple[str, ...]:
    """The back ends that are allowed, run on this device and pass the check, best first. The last is always eager."""
    flash, passed = flash_backends(device, dtype) if "flash" in allowed else [], []
    for name in (*flash, "sdpa"):
        try:
            if backend_agrees(name, device, dtype):
                passed.append(name)
            else:
                console.notice(f"{name} attention gives wrong results on this device, and is not used")
        except Exception as error:
            console.notice(f"{name} attention does not run here, and is not used: {first_line(error)}")
    if "sdpa" not in allowed and not set(flash) & set(passed):
        raise UserError("--attention flash needs bf16 or fp16 on an NVIDIA GPU from Ampere on. Use --attention auto.")
    return (*passed, "eager")
