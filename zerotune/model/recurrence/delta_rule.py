"""The gated delta rule in plain PyTorch, for where the fla package does not run.

It is the chunked form of Yang et al., "Gated Delta Networks" (2024). Each token decays the state S by exp(g), and adds
k u', where u = beta (v - S' k) corrects what S has stored for the key. One triangular solve gives a chunk's u.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_CHUNK = {"cpu": 32}
"""Smaller chunks take fewer FLOPs and more calls. Any other device has chunks of 64."""


def _unit(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The outputs and the final state for [sequences, tokens, heads, ...] inputs. It normalizes queries and keys."""
    (count, length, heads, _), dtype, size = value.shape, value.dtype, _CHUNK.get(value.device.type, 64)

    def in_chunks(tensor: Tensor) -> Tensor:  # [chunks, sequences x heads, size, width]
        padded = F.pad(tensor.float(), (0, 0, 0, 0, 0, -length % size)).unflatten(1, (-1, size))
        repeated = padded.permute(1, 0, 3, 2, 4)[:, :, :, None].expand(-1, -1, -1, heads // tensor.shape[2], -1, -1)
        return repeated.contiguous().flatten(1, 3)

    query, key = _unit(query.float()) * query.shape[-1] ** -0.5, _unit(key.float())
    query, key, value, log_decay, beta = map(in_chunks, (query, key, value, log_decay[..., None], beta[..., None]))
    total = log_decay.cumsum(-2)
    is_later = torch.ones(size, size, dtype=torch.bool, device=value.device).triu(1)
    between = (total - total.mT).masked_fill(is_later, -torch.inf).exp()
    correct = torch.linalg.solve_triangular(
        key @ key.mT * between * beta, beta[..., 0].diag_embed(), upper=False, unitriangular=True
    )
    state, outputs = None if state is None else state.flatten(0, 1), []
    # Iterating takes all chunks apart at once. Indexing would allocate a whole gradient for each.
    per_chunk = (query, key, value, correct, query @ key.mT * between, total.exp(), between[:, :, -1, :, None])
    for queries, keys, values, solve, scores, since_start, until_end in zip(*per_chunk, strict=True):
        updates = solve @ (values if state is None else torch.addcmul(values, since_start, keys @ state, value=-1))
        output, written = scores @ updates, keys.mT @ (updates * until_end)
        outputs.append(output if state is None else torch.addcmul(output, since_start, queries @ state))
        state = written if state is None else torch.addcmul(written, since_start[:, -1:], state)
    assert state is not None
    output = torch.cat([chunk.unflatten(0, (count, heads)).transpose(1, 2) for chunk in outputs], 1)
    return output[:, :length].to(dtype), state.unflatten(0, (count, heads))
