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
_QUERY_HEADS = 4
_KEY_HEADS = 2
_HEAD_SIZE = 64


def _probe() -> list[Branch]:
    """Two trees, each with a prefix that is copied and one that is not."""
    tails = ([1, 1, 1], [1, 2], [2, 2, 2], [3])
    sequences = []
    for root, length in ((7, 9), (8, 11)):
        for tail in tails:
            sequences.append(np.array([root] * length + tail, np.int32))
    return place(sequences, "tree").branches


def _by_definition(operands: QKV, branches: Sequence[Branch], variant: AttentionVariant) -> Tensor:
    tokens, heads, _ = operands.query.shape
    visible = np.zeros((tokens, tokens), bool)  # [queries, keys]
    for path, _ in branches:
        window = variant.window or len(path)
        for position, slot in enumerate(path[:]):
            so_far = path[: position + 1]
            visible[slot, so_far[-window:]] = True

    def for_each_query_head(operand: Tensor) -> Tensor:
        return operand.float().repeat_interleave(heads // operand.shape[1], 1)

    query, key, value = map(for_each_query_head, operands)
    logits = torch.einsum("qhd,khd->hqk", query, key) * variant.scale
    if variant.softcap:
        logits = (logits / variant.softcap).tanh() * variant.softcap
    is_hidden = ~torch.from_numpy(visible).to(logits.device)
    weights = logits.masked_fill(is_hidden, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, value).to(operands.value.dtype)


@torch.enable_grad()
def backend_agrees(name: str, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the back end matches one masked softmax on a small tree, with GQA, a window and soft-capping."""
    backend = BACKENDS[name]
    branches = _probe()
    schedule = AttentionSchedule.of(branches).to(device)
    tokens = sum(branch.tokens for branch in branches)
    generator = torch.Generator().manual_seed(0)

    def random(heads: int) -> Tensor:
        return torch.randn(tokens, heads, _HEAD_SIZE, generator=generator).to(device, dtype)

    upstream = random(_QUERY_HEADS)
    operands = QKV(random(_QUERY_HEADS), random(_KEY_HEADS), random(_KEY_HEADS))
    for operand in operands:
        operand.requires_grad_()

    for variant in _VARIANTS:
        if not backend.accepts(operands, variant):
            continue
        output = tree_attention(backend, operands, schedule, variant)
        expected_output = _by_definition(operands, branches, variant)
        results = [output, *torch.autograd.grad(output, operands, upstream)]
        expected = [expected_output, *torch.autograd.grad(expected_output, operands, upstream)]
        if not all(map(close, results, expected)):
            return False
    return True


def choose_backends(allowed: Sequence[str], device: torch.device, dtype: torch.dtype) -> tuple[str, ...]:
    """The back ends that are allowed, run on this device and pass the check, best first. The last is always eager."""
    flash = []
    if "flash" in allowed:
        flash = flash_backends(device, dtype)
    passed = []
    for name in (*flash, "sdpa"):
        try:
            if backend_agrees(name, device, dtype):
                passed.append(name)
            else:
                console.notice(f"{name} attention gives wrong results on this device, and is not used")
        except Exception as error:
            console.notice(f"{name} attention does not run here, and is not used: {first_line(error)}")
    has_flash = any(name in passed for name in flash)
    if "sdpa" not in allowed and not has_flash:
        raise UserError("--attention flash needs bf16 or fp16 on an NVIDIA GPU from Ampere on. Use --attention auto.")
    return (*passed, "eager")
