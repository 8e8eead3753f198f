"""Cross-entropy on one chunk of logits, as a single kernel.

It reads the logits in their own precision twice: once for the maximum and the sum together, which is the online
softmax (Milakov and Gimelshein 2018), and once to write the gradient. No fp32 copy of them ever exists.
"""

import torch
from torch import Tensor

from zerotune.kernels.compiled import run_compiled


def _transformed(logits: Tensor, scale: float, softcap: float | None) -> Tensor:
    logits = logits.float() * scale
    if softcap:
        return (logits / softcap).tanh() * softcap
    return logits


def _logps(
    logits: Tensor, targets: Tensor, vocabulary: int, scale: float, softcap: float | None, with_gradients: bool
) -> tuple[Tensor, Tensor | None]:
    columns = torch.arange(logits.shape[1], device=logits.device)
    capped = _transformed(logits, scale, softcap)
    final = capped.masked_fill(columns >= vocabulary, -torch.inf)
    # Inductor recognizes the online softmax in exactly this form.
    peak = final.amax(-1, keepdim=True)
    total = (final - peak).exp().sum(-1, keepdim=True)
    log_total = peak + total.log()
    logps = _transformed(logits.gather(1, targets), scale, softcap) - log_total
    if not with_gradients:
        return logps.squeeze(1), None
    # This is softmax - onehot. At the target that is p - 1, and expm1 keeps it accurate where p is close to 1.
    gradients = torch.where(columns == targets, logps.expm1(), (final - log_total).exp())
    if softcap:
        # The derivative of cap * tanh(x / cap) is 1 - tanh^2.
        gradients = gradients * (1 - (capped / softcap).square())
    return logps.squeeze(1), gradients.to(logits.dtype)


def target_logps(
    logits: Tensor, targets: Tensor, vocabulary: int, scale: float, softcap: float | None, with_gradients: bool
) -> tuple[Tensor, Tensor | None]:
    """The log-prob of each row's target and, `with_gradients`, -d log-prob / d (scale x logit).

    `targets` is a column of ids. The logits' columns from `vocabulary` on are padding.
    """
    return run_compiled(_logps, logits, targets, vocabulary, scale, softcap, with_gradients)
