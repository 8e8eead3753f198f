"""Choose the attention kernels for Hopper and Blackwell, by trying them on the shapes that the model's layers have."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from zerotune.attention import backends
from zerotune.attention.backends import BACKENDS, DENSE_BACKENDS, first_accepting
from zerotune.attention.base import QKV
from zerotune.attention.interface import AttentionUse
from zerotune.attention.tree import tree_attention
from zerotune.kernels.choice import Chooser
from zerotune.packing import dense
from zerotune.packing.schedule import AttentionSchedule
from zerotune.packing.tree import place

_LONGEST_IN_BLOCKS = 8


def _tree(tokens: int, length: int) -> AttentionSchedule:
    """Sequences of this length. One tree has a long prefix, which is not copied, and one a short prefix, which is."""
    branch = max(1, length // 8)
    sequences = [[0] * max(1, length - branch) + [1 + index] * branch for index in range(8)]
    sequences += [[1, 1] + [index] * max(1, length - 2) for index in range(max(2, tokens // length // 2))]
    return AttentionSchedule.of(place([np.array(ids, np.int32) for ids in sequences], "tree").branches)


class _Trials:
    """Attention and its gradients on one tree, once for each kind of layer."""

    def __init__(
        self, uses: Sequence[AttentionUse], tokens: int, length: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.uses = uses
        self.schedule = _tree(tokens, length).to(device)
        self.device = device
        self.dtype = dtype
        self.shapes = [tokens, length, [[use.variant, use.shapes] for use in uses]]

    @functools.cached_property
    def inputs(self) -> list[tuple[QKV, Tensor]]:
        generator = torch.Generator(self.device).manual_seed(0)
        tokens = sum(branch.tokens for branch in self.schedule.branches)

        def random(heads: int, size: int) -> Tensor:
            values = torch.randn(tokens, heads, size, generator=generator, device=self.device, dtype=self.dtype)
            return values.requires_grad_()

        inputs = []
        for use in self.uses:
            query, key, value = (random(*shape) for shape in use.shapes)
            inputs.append((QKV(query, key, value), random(query.shape[1], value.shape[2]).detach()))
        return inputs

    @torch.enable_grad()
    def run(self, names: Sequence[str], dense_name: str | None = None) -> list[Tensor]:
        results = []
        for use, (operands, upstream) in zip(self.uses, self.inputs, strict=True):
            # The inputs have unit variance. A model's own scale may expect smaller ones, and would magnify rounding.
            variant = use.variant._replace(scale=operands.query.shape[-1] ** -0.5)
            backend = BACKENDS[first_accepting(names, operands, variant)]
            dense_backend = DENSE_BACKENDS[dense_name] if dense_name else None
            output = tree_attention(backend, operands, self.schedule, variant, dense_backend=dense_backend)
            results += [output.detach(), *torch.autograd.grad(output, operands, upstream)]
        return results


def _is_of_use(backend: backends.Backend, uses: Sequence[AttentionUse]) -> bool:
    return any(backend.accepts(QKV(*(torch.empty(0, *shape) for shape in use.shapes)), use.variant) for use in uses)


def choose_attention(
    checked: tuple[str, ...],
    uses: Sequence[AttentionUse],
    tokens: int,
    longest: int,
    device: torch.device,
    dtype: torch.dtype,
    chooser: Chooser,
) -> tuple[tuple[str, ...], str | None]:
    """The back ends, best first, and the one for long dense spans. `checked` are those that the self-check ran on."""
    length = min(longest, _LONGEST_IN_BLOCKS * dense.BLOCK)
    chosen = checked

    newer = [name for name in backends.newer_flash_backends(device, dtype) if _is_of_use(BACKENDS[name], uses)]
    if newer:
        trials = _Trials(uses, tokens, length, device, dtype)
        orders = {checked[0]: checked} | {name: (name, *checked) for name in newer}
        runs = {name: functools.partial(trials.run, order) for name, order in orders.items()}
        chosen = orders[chooser.choose("attention", trials.shapes, runs)]

    for_dense = [name for name in backends.dense_backends(device, dtype) if _is_of_use(DENSE_BACKENDS[name], uses)]
    if not for_dense or length < 2 * dense.BLOCK + 2:
        return chosen, None
    trials = _Trials(uses, tokens, length, device, dtype)
    runs = {chosen[0]: functools.partial(trials.run, chosen)}
    runs |= {name: functools.partial(trials.run, chosen, name) for name in for_dense}
    winner = chooser.choose("long spans", trials.shapes, runs)
    return chosen, winner if winner in for_dense else None
