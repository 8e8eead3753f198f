"""The gated delta rule in plain PyTorch, for where the fla package does not run.

It is the chunked form of Yang et al., "Gated Delta Networks" (2024). Each token decays the state S by exp(g), and adds
k u', where u = beta (v - S' k) corrects what S has stored for the key. One triangular solve gives a chunk's u.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_CHUNK = {"cpu": 32}
"""Smaller chunks take fewer FLOPs and more calls."""
_DEFAULT_CHUNK = 64


def _unit(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The outputs and the final state for [sequences, tokens, heads, ...] inputs. It normalizes queries and keys."""
    count, length, heads, _ = value.shape
    dtype = value.dtype
    size = _CHUNK.get(value.device.type, _DEFAULT_CHUNK)

    def in_chunks(tensor: Tensor) -> Tensor:
        """[sequences, tokens, heads, width] -> [chunks, sequences x heads, size, width]"""
        padded = F.pad(tensor.float(), (0, 0, 0, 0, 0, -length % size)).unflatten(1, (-1, size))
        by_chunk = padded.permute(1, 0, 3, 2, 4)  # [chunks, sequences, heads, size, width]
        # Queries and keys may have fewer heads than values, and each of theirs then serves a group.
        groups = heads // tensor.shape[2]
        repeated = by_chunk[:, :, :, None].expand(-1, -1, -1, groups, -1, -1)
        return repeated.contiguous().flatten(1, 3)

    query = _unit(query.float()) * query.shape[-1] ** -0.5
    key = _unit(key.float())
    # The gates get a width of 1, so that all five inputs have the same layout.
    log_decay = log_decay[..., None]
    beta = beta[..., None]
    query = in_chunks(query)
    key = in_chunks(key)
    value = in_chunks(value)
    log_decay = in_chunks(log_decay)
    beta = in_chunks(beta)

    total = log_decay.cumsum(-2)
    is_later = torch.ones(size, size, dtype=torch.bool, device=value.device).triu(1)
    # Entry [i, j] is the decay from token j to token i. The mask comes before exp, which could overflow for j > i.
    between = (total - total.mT).masked_fill(is_later, -torch.inf).exp()
    # Each u depends on the earlier ones in its chunk. This [size, size] matrix resolves that for all of them at once.
    correct = torch.linalg.solve_triangular(
        key @ key.mT * between * beta, beta[..., 0].diag_embed(), upper=False, unitriangular=True
    )

    if state is not None:
        state = state.flatten(0, 1)  # [sequences x heads, key size, value size]
    outputs = []
    # Iterating takes all chunks apart at once. Indexing would allocate a whole gradient for each.
    per_chunk = (query, key, value, correct, query @ key.mT * between, total.exp(), between[:, :, -1, :, None])
    for queries, keys, values, solve, scores, since_start, until_end in zip(*per_chunk, strict=True):
        if state is None:
            # The state starts at zero, so the three matmuls that read it are left out.
            updates = solve @ values
            outputs.append(scores @ updates)
            state = keys.mT @ (updates * until_end)
        else:
            updates = solve @ torch.addcmul(values, since_start, keys @ state, value=-1)
            output = scores @ updates
            written = keys.mT @ (updates * until_end)
            outputs.append(torch.addcmul(output, since_start, queries @ state))
            state = torch.addcmul(written, since_start[:, -1:], state)
    assert state is not None
    output = torch.cat([chunk.unflatten(0, (count, heads)).transpose(1, 2) for chunk in outputs], 1)
    return output[:, :length].to(dtype), state.unflatten(0, (count, heads))
