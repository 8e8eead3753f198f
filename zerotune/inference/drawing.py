"""Draw tokens from logits, on their device and without reading anything back.

The noise is a hash of a completion's seed and of the token's index in it. So a completion depends neither on its
neighbours in the batch nor on the rank that samples it.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from zerotune.data.needs import Sampling

Noise = Callable[[Tensor, Tensor, int], Tensor]
"""Given each row's seed and the index of its next token, it returns [rows, 2, count] standard Gumbel variates."""


def as_int64(number: int) -> int:
    """The signed number with the same 64 bits, which a tensor can hold."""
    return (number + (1 << 63)) % (1 << 64) - (1 << 63)


# These are the constants of SplitMix64 (Steele et al. 2014).
_INCREMENT = as_int64(0x9E3779B97F4A7C15)
_MULTIPLIERS = (as_int64(0xBF58476D1CE4E5B9), as_int64(0x94D049BB133111EB))
_UNIFORM_BITS = 52


def _shifted(bits: Tensor, count: int) -> Tensor:
    """A logical shift to the right. PyTorch's own repeats the sign bit."""
    return (bits >> count) & ((1 << (64 - count)) - 1)


def _mixed(bits: Tensor) -> Tensor:
    bits = (bits ^ _shifted(bits, 30)) * _MULTIPLIERS[0]
    bits = (bits ^ _shifted(bits, 27)) * _MULTIPLIERS[1]
    return bits ^ _shifted(bits, 31)


def counted_noise(seeds: Tensor, indices: Tensor, count: int) -> Tensor:
    """See `Noise`."""
    counters = indices[:, None] * (2 * count) + torch.arange(1, 2 * count + 1, device=seeds.device)
    bits = _mixed(_mixed(seeds)[:, None] + counters * _INCREMENT)
    uniform = (_shifted(bits, 64 - _UNIFORM_BITS).double() + 0.5) / (1 << _UNIFORM_BITS)  # It is never 0 or 1.
    return -(-uniform.log()).log().float().view(-1, 2, count)


class Drawn(NamedTuple):
    """One token for each row."""

    tokens: Tensor
    logps: Tensor
    entropies: Tensor

    def stacked(self) -> Tensor:
        """[rows, 3], so that one transfer brings all to the host. fp32 holds an id up to 16 million exactly."""
        return torch.stack([self.tokens.float(), self.logps, self.entropies], 1)


def _gumbel_max(logits: Tensor, seeds: Tensor, indices: Tensor, noise: Noise) -> Tensor:
    """The Gumbel-max trick, applied to blocks of the vocabulary and then within the block.

    That needs only 2 sqrt(vocab) random numbers. Unlike a cumulative sum, it is hardly ever swayed by rounding.
    """
    row_count, vocabulary = logits.shape
    side = math.isqrt(vocabulary - 1) + 1  # This is the square root, rounded up.
    gumbels = noise(seeds, indices, side)
    # The padding has probability zero, so it is never drawn.
    padded = F.pad(logits, (0, side * side - vocabulary), value=-math.inf)
    blocks = padded.view(-1, side, side)  # [rows, blocks, tokens per block]
    block = (blocks.logsumexp(-1) + gumbels[:, 0]).argmax(-1)  # [rows]
    rows = torch.arange(row_count, device=logits.device)
    offset = (blocks[rows, block] + gumbels[:, 1]).argmax(-1)  # [rows]
    return block * side + offset


def draw(
    logits: Tensor, sampling: Sampling, seeds: Tensor, indices: Tensor, vocabulary: int | None, noise: Noise
) -> Drawn:
    """No token from `vocabulary` on is drawn. The log-probs are those before that cut, a ban, top-k and top-p."""
    logits = logits.float() / (sampling.temperature or 1)
    logps = logits.log_softmax(-1)
    # A model may mask tokens with minus infinity, whose product with their probability of 0 is NaN.
    entropies = -(logps.exp() * logps).nansum(-1)
    if sampling.banned is not None:
        logits[:, sampling.banned : sampling.banned + 1].fill_(-math.inf)
    logits = logits[:, :vocabulary]
    if not sampling.temperature:
        tokens = logits.argmax(-1)
    else:
        if sampling.top_k:
            logits = TopKLogitsWarper(sampling.top_k)(None, logits)
        if sampling.top_p < 1:
            logits = TopPLogitsWarper(sampling.top_p)(None, logits)
        tokens = _gumbel_max(logits, seeds, indices, noise)
    return Drawn(tokens, logps.gather(1, tokens[:, None])[:, 0], entropies)
